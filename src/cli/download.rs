//! A file that a flag names by its path or its URL.

use std::io::Read;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytesize::ByteSize;
use tempfile::NamedTempFile;
use url::Url;

use crate::support::wording::network_cause;

/// The authors' directions for a model of 7B take 1 MB.
const LARGEST: ByteSize = ByteSize::mib(256);

const LONGEST_SILENCE: Duration = Duration::from_secs(60);

pub struct LocalFile {
    pub path: PathBuf,
    /// The file's name in errors and provenance. It has no local folder, password or query, since a
    /// direction file may be shared.
    pub origin: String,
    /// A downloaded copy, which is deleted when this is dropped.
    _download: Option<NamedTempFile>,
}

impl LocalFile {
    pub fn from_path_or_url(given: PathBuf) -> Result<Self> {
        let url = given.to_str().and_then(|text| Url::parse(text).ok());
        let Some(url) = url.filter(|url| matches!(url.scheme(), "http" | "https")) else {
            let origin = given.file_name().unwrap_or_default().to_string_lossy().into_owned();
            return Ok(Self { path: given, origin, _download: None });
        };
        let origin = url.origin().ascii_serialization() + url.path();
        let file = download(url).with_context(|| format!("cannot download {origin}"))?;
        Ok(Self { path: file.path().into(), origin, _download: Some(file) })
    }
}

fn download(url: Url) -> Result<NamedTempFile> {
    let client = reqwest::blocking::Client::builder().timeout(LONGEST_SILENCE).build()?;
    let response = client.get(url).send().map_err(|error| anyhow!(network_cause(error)))?;
    ensure!(response.status().is_success(), "the server answered {}", response.status());
    let mut file = NamedTempFile::new()?;
    let size = std::io::copy(&mut response.take(LARGEST.as_u64() + 1), &mut file)?;
    ensure!(size <= LARGEST.as_u64(), "it is larger than {LARGEST}");
    Ok(file)
}
