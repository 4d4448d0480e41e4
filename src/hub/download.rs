//! Brings one file into the cache, whole and checked, however often the connection fails.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use bytesize::ByteSize;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use reqwest::StatusCode;
use reqwest::blocking::Response;
use sha1::Sha1;
use sha2::{Digest, Sha256};

use super::cache::Cache;
use super::client::{Client, RemoteFile};
use crate::support::retry::{PATIENTLY, Setback, with_retries};

const BUFFER_BYTES: usize = 1 << 20;

/// A file with the wrong hash is fetched afresh, in case it was damaged on its way or on the disk.
const ATTEMPTS: usize = 2;

pub fn fetch(client: &Client, cache: &Cache, file: &RemoteFile) -> Result<()> {
    let _lock = cache.lock(&file.etag, &file.name)?;
    let blob = cache.blob(&file.etag)?;
    if !blob.exists() {
        let partial = blob.with_added_extension("incomplete");
        download_checked(client, file, &partial)?;
        fs::rename(partial, blob)?;
    }
    cache.add_to_snapshot(&file.commit, &file.name, &file.etag)
}

fn download_checked(client: &Client, file: &RemoteFile, path: &Path) -> Result<()> {
    for _ in 0..ATTEMPTS {
        Download::resume(client, file, path)?.finish()?;
        if has_hash(path, &file.etag)? {
            return Ok(());
        }
        tracing::warn!("{} is damaged, and is thrown away", file.name);
        fs::remove_file(path)?;
    }
    bail!("what arrived does not have the hash that the hub gives. Check HF_ENDPOINT and any proxy")
}

struct Download<'a> {
    client: &'a Client,
    file: &'a RemoteFile,
    partial: File,
    /// The bar's position doubles as the length of `partial`.
    bar: ProgressBar,
}

impl<'a> Download<'a> {
    fn resume(client: &'a Client, file: &'a RemoteFile, path: &Path) -> Result<Self> {
        let partial = File::options().append(true).create(true).open(path)?;
        if Some(partial.metadata()?.len()) > file.size {
            partial.set_len(0)?;
        }
        let held = partial.metadata()?.len();
        let template = "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left";
        let bar = ProgressBar::new(file.size.unwrap_or_default())
            .with_style(ProgressStyle::with_template(template).expect("a valid template"))
            .with_message(file.name.clone())
            .with_position(held)
            .with_finish(ProgressFinish::AndClear);
        // The bar shows only on a terminal, and a log should not go silent for minutes.
        let left = file.size.map(|size| format!(" ({})", ByteSize(size.saturating_sub(held))));
        let verb = if held == 0 { "downloading" } else { "downloading the rest of" };
        tracing::info!("{verb} {}{}", file.name, left.unwrap_or_default());
        Ok(Self { client, file, partial, bar })
    }

    fn finish(mut self) -> Result<()> {
        let mut is_whole = Some(self.bar.position()) == self.file.size;
        while !is_whole {
            let before = self.bar.position();
            is_whole = with_retries(PATIENTLY, || match self.fetch_rest() {
                // Any progress resets the count of retries, so a large file survives many cuts.
                Err(Setback::Passing(..)) if self.bar.position() > before => Ok(false),
                outcome => outcome.map(|()| true),
            })?;
        }
        Ok(self.partial.sync_all()?)
    }

    /// A proxy's error page may come as a success. It must neither replace nor join what has
    /// arrived.
    fn fetch_rest(&mut self) -> Result<(), Setback> {
        let held = self.bar.position();
        // With no size to go by, a range could begin past the end.
        let asked = self.file.size.map_or(0, |_| held);
        let mut response = self.client.get(self.file, asked)?;
        let start = if response.status() == StatusCode::PARTIAL_CONTENT { asked } else { 0 };
        self.check_size(response.content_length().map(|length| start + length))?;
        io::copy(&mut (&mut response).take(held - start), &mut io::sink()).map_err(cut_short)?;
        self.append(response)?;
        let outcome = self.check_size(Some(self.bar.position()));
        if outcome.is_err() {
            self.partial.set_len(held).map_err(anyhow::Error::from)?;
            self.bar.set_position(held);
        }
        outcome
    }

    fn append(&mut self, mut response: Response) -> Result<(), Setback> {
        let mut buffer = vec![0; BUFFER_BYTES];
        loop {
            let count = response.read(&mut buffer).map_err(cut_short)?;
            if count == 0 {
                return Ok(());
            }
            if self.file.size.is_some_and(|size| self.bar.position() + count as u64 > size) {
                return Err(anyhow!("the hub sends more than the size that it gave").into());
            }
            self.partial.write_all(&buffer[..count]).map_err(anyhow::Error::from)?;
            self.bar.inc(count as u64);
        }
    }

    fn check_size(&self, actual: Option<u64>) -> Result<(), Setback> {
        match actual.zip(self.file.size) {
            Some((actual, size)) if actual != size => {
                let cause = anyhow!("the hub sent {actual} bytes of a file that has {size}");
                Err(Setback::Passing(cause, None))
            }
            _ => Ok(()),
        }
    }
}

fn cut_short(error: io::Error) -> Setback {
    let cause =
        anyhow!("the download was cut short: {error}. Start again, and it goes on from there");
    Setback::Passing(cause, None)
}

/// The hub names a large file by its SHA-256, and a small one by git's hash. A mirror may use a
/// plain SHA-1, or something that cannot be checked.
fn has_hash(path: &Path, etag: &str) -> Result<bool> {
    let is_hex = etag.chars().all(|c| c.is_ascii_hexdigit());
    let is_named = |hash: String| hash.eq_ignore_ascii_case(etag);
    Ok(match etag.len() {
        64 if is_hex => is_named(hash::<Sha256>("", path)?),
        40 if is_hex => {
            let git_header = format!("blob {}\0", path.metadata()?.len());
            is_named(hash::<Sha1>(&git_header, path)?) || is_named(hash::<Sha1>("", path)?)
        }
        _ => true,
    })
}

fn hash<H: Digest + Write>(prefix: &str, path: &Path) -> Result<String> {
    let mut hasher = H::new_with_prefix(prefix);
    io::copy(&mut File::open(path)?, &mut hasher)?;
    Ok(hasher.finalize().iter().map(|byte| format!("{byte:02x}")).collect())
}
