//! Fetches images, without letting clients reach the network that the server is in.

use std::net::IpAddr;
use std::sync::{Mutex, OnceLock};

use anyhow::{Result, anyhow, bail, ensure};
use futures_util::{StreamExt, TryStreamExt, stream};
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::ACCEPT;
use reqwest::{Client, redirect};
use tokio::time::{Instant, timeout_at};
use url::{Host, Url};

use super::Image;
use super::address::is_public;
use crate::api::admission::Ticket;
use crate::api::error::ApiError;
use crate::api::settings::Fetching;

/// How many of one request's images are fetched at once.
const AT_ONCE: usize = 8;

const NOT_PUBLIC: &str = "its address is not public, and its host is not in --fetch-hosts";

pub struct Fetcher {
    rules: Fetching,
    /// Made on first use, since making it reads the system's certificates.
    client: OnceLock<reqwest::Result<Client>>,
}

/// What one request has fetched so far.
struct Tally<'a> {
    bytes: u64,
    ticket: &'a mut Ticket,
}

impl Fetcher {
    pub fn new(rules: Fetching) -> Self {
        Self { rules, client: OnceLock::new() }
    }

    /// Fills in the bytes of each image that has a URL.
    pub async fn fetch_all(
        &self,
        images: &mut [Image],
        ticket: &mut Ticket,
    ) -> Result<(), ApiError> {
        let deadline = Instant::now() + self.rules.fetch_timeout;
        let tally = Mutex::new(Tally { bytes: 0, ticket });
        let fetches =
            Vec::from_iter(images.iter_mut().map(|image| self.fill(image, deadline, &tally)));
        stream::iter(fetches).buffer_unordered(AT_ONCE).try_collect().await
    }

    async fn fill(
        &self,
        image: &mut Image,
        deadline: Instant,
        tally: &Mutex<Tally<'_>>,
    ) -> Result<(), ApiError> {
        let Some(url) = image.url.take() else { return Ok(()) };
        let late = |_| Err(anyhow!("it did not arrive within {:?}", self.rules.fetch_timeout));
        let fetched = timeout_at(deadline, self.fetch(url, tally)).await.unwrap_or_else(late);
        image.bytes = fetched.map_err(|error| {
            error.downcast::<ApiError>().unwrap_or_else(|error| {
                ApiError::invalid(
                    &image.param,
                    format!("the image cannot be fetched: {}", error.root_cause()),
                )
                .logged_as("an image cannot be fetched")
            })
        })?;
        Ok(())
    }

    async fn fetch(&self, url: Url, tally: &Mutex<Tally<'_>>) -> Result<Vec<u8>> {
        check(&self.rules, &url)?;
        let client = self.client.get_or_init(|| client(self.rules.clone())).as_ref();
        let client = client.map_err(|error| {
            ApiError::internal(&format!("this server cannot fetch images: {error}"))
        })?;
        // Some hosts choose a format by `Accept`, and would otherwise send unreadable AVIF.
        let request =
            client.get(url).header(ACCEPT, "image/jpeg, image/png, image/webp, */*;q=0.1");
        let mut response = request.send().await?;
        ensure!(response.status().is_success(), "its host answered {}", response.status());
        let most = self.rules.max_fetch_size;
        let mut bytes = Vec::new();
        ensure!(response.content_length() <= Some(most.0), "it is larger than {most}");
        while let Some(chunk) = response.chunk().await? {
            let mut tally = tally.lock().expect("nothing panics while it is held");
            tally.bytes += chunk.len() as u64;
            ensure!(tally.bytes <= most.0, "the request's images are larger than {most}");
            tally.ticket.add(chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    }
}

fn client(rules: Fetching) -> reqwest::Result<Client> {
    let resolver = Resolver { only_public: rules.fetch_hosts.is_empty() };
    let redirects = redirect::Policy::custom(move |hop| match check(&rules, hop.url()) {
        _ if hop.previous().len() > rules.max_fetch_redirects => {
            hop.error(format!("it redirects more than {} times", rules.max_fetch_redirects))
        }
        Ok(()) => hop.follow(),
        Err(error) => hop.error(format!("after a redirect, {error}")),
    });
    Client::builder()
        // A proxy would resolve the name itself, and so bypass the check of its address.
        .no_proxy()
        .dns_resolver(resolver)
        .redirect(redirects)
        .referer(false)
        .user_agent(concat!("pti-server/", env!("CARGO_PKG_VERSION")))
        .build()
}

/// Checks what the URL alone shows. A host name's addresses are checked by [`Resolver`].
fn check(rules: &Fetching, url: &Url) -> Result<()> {
    ensure!(rules.fetch_images, "fetching is off. Send the bytes, as data:image/jpeg;base64,...");
    let Some(host) = url.host().filter(|_| ["http", "https"].contains(&url.scheme())) else {
        bail!("it is not an http or https URL");
    };
    if !rules.fetch_hosts.is_empty() {
        ensure!(rules.fetch_hosts.contains(&host.to_owned()), "{host} is not in --fetch-hosts");
        return Ok(());
    }
    let address: IpAddr = match host {
        Host::Domain(_) => return Ok(()),
        Host::Ipv4(address) => address.into(),
        Host::Ipv6(address) => address.into(),
    };
    ensure!(is_public(address), NOT_PUBLIC);
    Ok(())
}

/// Keeps only the allowed addresses of a name. The client connects to exactly these, so DNS cannot
/// give one answer for the check and another for the connection.
struct Resolver {
    only_public: bool,
}

impl Resolve for Resolver {
    fn resolve(&self, name: Name) -> Resolving {
        let only_public = self.only_public;
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let allowed =
                Vec::from_iter(found.filter(|found| !only_public || is_public(found.ip())));
            if allowed.is_empty() {
                Err(NOT_PUBLIC.into())
            } else {
                Ok(Box::new(allowed.into_iter()) as Addrs)
            }
        })
    }
}
