//! A model on Hugging Face's hub, whose files are fetched as they are needed.

mod cache;
mod client;
mod download;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, bail, ensure};

use cache::Cache;
use client::{Client, Listing};

/// Every checkpoint has this file, so asking for it tells which commit a revision is.
const FIRST_FILE: &str = "config.json";

/// One commit of a model.
pub struct Snapshot {
    cache: Cache,
    commit: String,
    /// `None` when `HF_HUB_OFFLINE` is set.
    client: Option<Client>,
}

impl Snapshot {
    /// A model that is already in the cache is used as it is, with no request to the hub.
    pub fn open(name: &str, revision: Option<&str>) -> Result<Self> {
        let is_hub_name = name.split('/').count() == 2 && name.starts_with(char::is_alphanumeric);
        ensure!(is_hub_name, "it is neither a folder nor a hub name like OWNER/MODEL");
        let cache = Cache::new(name);
        let revision = revision.unwrap_or("main");
        let client = (!is_offline()).then(|| Client::new(name)).transpose()?;
        let is_cached = |commit: &String| cache.snapshot(commit).join(FIRST_FILE).exists();
        if let Some(commit) = Some(cache.commit_of(revision)).filter(is_cached) {
            return Ok(Self { cache, commit, client });
        }
        let client = client.context("it is not in the cache, and HF_HUB_OFFLINE is set")?;
        let Listing::Present(first) = client.look_up(revision, FIRST_FILE).map_err(advise)? else {
            bail!(client::REFUSED);
        };
        download::fetch(&client, &cache, &first).map_err(advise)?;
        cache.name_commit(revision, &first.commit).map_err(advise)?;
        Ok(Self { cache, commit: first.commit, client: Some(client) })
    }

    /// The folder with the files that have been fetched so far.
    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    pub fn can_fetch(&self, name: &str) -> Result<bool> {
        Ok(self.look_up(name)?.is_some())
    }

    /// Returns whether the hub has the file.
    pub fn fetch(&self, name: &str) -> Result<bool> {
        let fetch = || {
            let Some((client, file)) = self.look_up(name)? else { return Ok(false) };
            download::fetch(client, &self.cache, &file).map_err(advise)?;
            anyhow::Ok(true)
        };
        fetch().with_context(|| format!("cannot fetch {name}"))
    }

    fn look_up(&self, name: &str) -> Result<Option<(&Client, client::RemoteFile)>> {
        // The cache remembers what the hub does not have, so a second start needs no network.
        let is_absent = self.cache.is_absent(&self.commit, name);
        let Some(client) = self.client.as_ref().filter(|_| !is_absent) else { return Ok(None) };
        match client.look_up(&self.commit, name).map_err(advise)? {
            Listing::Present(file) => return Ok(Some((client, file))),
            Listing::NotInCommit => self.cache.mark_absent(&self.commit, name),
            Listing::NotFound => {}
        }
        Ok(None)
    }
}

pub fn is_offline() -> bool {
    is_set("HF_HUB_OFFLINE")
}

/// Python's library takes an empty variable for one that is not set.
fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// As in Python's library, a leading `~` is the home folder. No shell expands one in a `.env` file.
fn path_in(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(variable(name)?);
    let in_home = path.strip_prefix("~").ok().zip(std::env::home_dir());
    Some(in_home.map(|(rest, home)| home.join(rest)).unwrap_or(path))
}

fn is_set(flag: &str) -> bool {
    variable(flag).is_some_and(|value| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase()))
}

/// Rewords a failure of the network or the disk as one line, which ends with what to do.
fn advise(error: anyhow::Error) -> anyhow::Error {
    let network = error.chain().find_map(|cause| cause.downcast_ref::<reqwest::Error>());
    let is_of_disk = error.root_cause().is::<std::io::Error>();
    let advice = match network {
        Some(failure) if failure.is_connect() => {
            "The hub cannot be reached. Check the network, or give --model a folder"
        }
        Some(_) => "It was cut short. Start again, and it goes on from there",
        None if is_of_disk => {
            "Make room on the disk, or set HF_HOME to a folder that can be written"
        }
        None => return error,
    };
    anyhow!("the download failed: {}. {advice}", error.root_cause())
}
