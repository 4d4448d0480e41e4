//! The two requests that the hub gets: what a file is, and its bytes.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use reqwest::blocking::{RequestBuilder, Response};
use reqwest::header::{CONTENT_LENGTH, ETAG, LOCATION, RANGE};
use reqwest::redirect::{Attempt, Policy};
use reqwest::{Method, StatusCode};
use url::Url;

use super::{cache, is_set, path_in, variable};
use crate::support::retry::{BRIEFLY, Setback, with_retries};

pub const REFUSED: &str = "the hub refused it. Check the name and revision. For a gated or private \
    model, accept its terms on the hub and set HF_TOKEN";

const COMMIT: &str = "x-repo-commit";
const LONGEST_SILENCE: Duration = Duration::from_secs(30);
const MOST_REDIRECTS: usize = 10;

pub struct Client {
    model: Url,
    token: Option<String>,
    /// The hub refuses an expired token even for a public model, which needs none.
    is_token_refused: AtomicBool,
    /// For look-ups. It does not follow a redirect to a file store, whose headers say less than the
    /// hub's own.
    asker: reqwest::blocking::Client,
    fetcher: reqwest::blocking::Client,
}

pub enum Listing {
    Present(RemoteFile),
    NotInCommit,
    /// Either the file or the commit is missing, or a mirror does not say which.
    NotFound,
}

pub struct RemoteFile {
    pub name: String,
    pub commit: String,
    /// On the hub itself, a hash of the contents. It is safe to use as a file's name.
    pub etag: String,
    pub size: Option<u64>,
}

impl Client {
    pub fn new(model: &str) -> Result<Self> {
        let endpoint = variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into());
        let model = Url::parse(&format!("{}/{model}", endpoint.trim_end_matches('/')));
        let model = model.ok().filter(Url::has_host).context("HF_ENDPOINT is not a URL")?;
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse().ok());
        let silence = seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        // A blocking client's limit holds for each read, and not for the whole body.
        let client = |redirects| {
            reqwest::blocking::Client::builder()
                .user_agent(concat!("pti-server/", env!("CARGO_PKG_VERSION")))
                .timeout(silence.unwrap_or(LONGEST_SILENCE))
                .redirect(redirects)
                .build()
        };
        Ok(Self {
            model,
            token: token(),
            is_token_refused: false.into(),
            asker: client(Policy::custom(within_the_hub))?,
            fetcher: client(Policy::limited(MOST_REDIRECTS))?,
        })
    }

    pub fn look_up(&self, revision: &str, name: &str) -> Result<Listing> {
        let response = with_retries(BRIEFLY, || {
            let ask = || send(self.request(&self.asker, Method::HEAD, revision, name));
            let mut response = ask()?;
            if response.status() == StatusCode::UNAUTHORIZED && self.drop_token() {
                response = ask()?;
            }
            let response = self.past_mirrors(response)?;
            let status = response.status();
            match status.is_redirection() || status == StatusCode::NOT_FOUND {
                true => Ok(response),
                false => successful(response),
            }
        })?;
        let header = |name: &str| response.headers().get(name)?.to_str().ok();
        let commit = header(COMMIT).filter(|commit| is_plain(commit));
        if response.status() == StatusCode::NOT_FOUND {
            return Ok(if commit.is_some() { Listing::NotInCommit } else { Listing::NotFound });
        }
        let etag = header("x-linked-etag").or(header(ETAG.as_str()));
        let (commit, etag) = commit.zip(etag).with_context(|| {
            format!("what answered for {name} is not a model hub. Check HF_ENDPOINT and any proxy")
        })?;
        let etag = etag.trim_start_matches("W/").trim_matches('"');
        let own_length = header(CONTENT_LENGTH.as_str()).filter(|_| response.status().is_success());
        Ok(Listing::Present(RemoteFile {
            name: name.into(),
            commit: commit.into(),
            etag: if is_plain(etag) {
                etag.into()
            } else {
                crate::storage::files::digest(etag.as_bytes())
            },
            size: header("x-linked-size").or(own_length).and_then(|text| text.parse().ok()),
        }))
    }

    /// Returns whether there was a token to drop.
    fn drop_token(&self) -> bool {
        let was_sent = self.token.is_some() && !self.is_token_refused.swap(true, Relaxed);
        if was_sent {
            tracing::warn!("the hub refused the token, which may have expired. Trying without it");
        }
        was_sent
    }

    /// A mirror may send us on to the hub, and then says nothing of the file. The token is for the
    /// mirror alone.
    fn past_mirrors(&self, mut response: Response) -> Result<Response, Setback> {
        for _ in 0..MOST_REDIRECTS {
            let headers = response.headers();
            let is_sent_on = response.status().is_redirection() && !headers.contains_key(COMMIT);
            let location = headers.get(LOCATION).filter(|_| is_sent_on);
            let next =
                location.and_then(|location| response.url().join(location.to_str().ok()?).ok());
            let Some(next) = next else { break };
            response = send(self.asker.head(next))?;
        }
        Ok(response)
    }

    /// A server may ignore `start`, and then its status is not 206.
    pub fn get(&self, file: &RemoteFile, start: u64) -> Result<Response, Setback> {
        let request = self.request(&self.fetcher, Method::GET, &file.commit, &file.name);
        let request = match start {
            0 => request,
            _ => request.header(RANGE, format!("bytes={start}-")),
        };
        successful(send(request)?)
    }

    /// reqwest drops the token if a redirect leaves the hub, so a file store never sees it.
    fn request(
        &self,
        client: &reqwest::blocking::Client,
        method: Method,
        revision: &str,
        name: &str,
    ) -> RequestBuilder {
        let mut url = self.model.clone();
        url.path_segments_mut().expect("it has a host").extend(["resolve", revision, name]);
        let request = client.request(method, url);
        self.token
            .iter()
            .filter(|_| !self.is_token_refused.load(Relaxed))
            .fold(request, RequestBuilder::bearer_auth)
    }
}

fn token() -> Option<String> {
    if is_set("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
        return None;
    }
    let file = path_in("HF_TOKEN_PATH").unwrap_or_else(|| cache::home().join("token"));
    let token = variable("HF_TOKEN").or_else(|| std::fs::read_to_string(file).ok())?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty())
}

fn within_the_hub(redirect: Attempt) -> reqwest::redirect::Action {
    let is_within = redirect.url().origin() == redirect.previous()[0].origin();
    match is_within && redirect.previous().len() <= MOST_REDIRECTS {
        true => redirect.follow(),
        false => redirect.stop(),
    }
}

fn send(request: RequestBuilder) -> Result<Response, Setback> {
    request.send().map_err(|error| Setback::Passing(error.without_url().into(), None))
}

fn successful(response: Response) -> Result<Response, Setback> {
    let cause = match response.status() {
        status if status.is_success() => return Ok(response),
        StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN => anyhow!(REFUSED),
        status => anyhow!("the hub answered {status}. Try again later"),
    };
    Err(Setback::of_status(response.status(), response.headers(), cause))
}

/// Whether `text` is safe as a file's name: it cannot lead out of its folder.
fn is_plain(text: &str) -> bool {
    (1..=128).contains(&text.len()) && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '-')
}
