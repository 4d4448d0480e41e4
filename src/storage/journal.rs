//! Lines of JSON that are only added to, so that a kill costs at most an unfinished last one.

use std::fs::File;
use std::io::{Read, Write};
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

pub struct Journal(Mutex<File>);

impl Journal {
    pub fn open<T: DeserializeOwned>(path: &Path) -> Result<(Self, Vec<T>)> {
        let open = || {
            let mut file = File::options().read(true).append(true).create(true).open(path)?;
            let mut bytes = Vec::new();
            file.try_lock().context("another run is using it")?;
            file.read_to_end(&mut bytes)?;
            let whole = bytes.iter().rposition(|&byte| byte == b'\n').map_or(0, |at| at + 1);
            let (lines, rest) = bytes.split_at(whole);
            let entries: Vec<T> = serde_json::Deserializer::from_slice(lines)
                .into_iter()
                .collect::<Result<_, _>>()?;
            // Otherwise someone else's file of one line would be taken for an unfinished entry.
            let is_ours = !entries.is_empty()
                || rest.is_empty()
                || rest.starts_with(b"{")
                    && serde_json::from_slice::<T>(rest)
                        .map_or_else(|fault| fault.is_eof(), |_| true);
            ensure!(is_ours, "it is not a file that this command wrote");
            file.set_len(whole as u64)?;
            anyhow::Ok((Self(Mutex::new(file)), entries))
        };
        open().with_context(|| format!("cannot use {}", path.display()))
    }

    pub fn add(&self, entry: &impl Serialize) -> Result<()> {
        let line = serde_json::to_string(entry)? + "\n";
        self.0
            .lock()
            .expect("nothing panics while it is held")
            .write_all(line.as_bytes())
            .context("cannot save an answer")
    }
}
