//! Captions as other tools read them, in files beside the photos. A file that this program did not
//! write, or that has been changed since, is never replaced.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use anyhow::Result;
use minijinja::{Environment, context};
use serde_json::json;

use super::Row;
use super::photos::spelt;
use crate::storage::files;

/// In each folder: the name and digest of every sidecar that was written there.
const LEDGER: &str = ".pti-sidecars.json";

const METADATA: &str = "metadata.jsonl";

#[derive(Clone, Copy, PartialEq)]
pub enum Sidecar {
    Text,
    Xmp,
    /// One file for a whole folder, as Hugging Face's `imagefolder` loads it.
    Metadata,
}

pub struct Sidecars<'a> {
    pub kinds: &'a [Sidecar],
    /// The paths that the user named.
    pub roots: &'a [PathBuf],
}

pub(super) struct Captioned<'a> {
    pub photo: &'a Path,
    pub row: Row,
    /// A row from an earlier run has no keywords, so its XMP sidecar is better than a new one.
    pub is_new: bool,
}

impl Sidecars<'_> {
    pub(super) fn write(&self, rows: &[Captioned]) -> Result<()> {
        let mut wanted = Vec::new();
        for Captioned { photo, row, is_new } in rows {
            if self.kinds.contains(&Sidecar::Text) {
                wanted.push((photo.with_extension("txt"), format!("{}\n", row.caption.trim())));
            }
            if !self.kinds.contains(&Sidecar::Xmp) {
                continue;
            }
            // Photo tools take ours in place of one with the shorter name, which may hold ratings.
            let other = photo.with_extension("xmp");
            let path = if other.exists() { other } else { photo.with_added_extension("xmp") };
            if *is_new || !path.exists() {
                wanted.push((path, xmp(row)?));
            }
        }
        let folders = self
            .roots
            .iter()
            .filter(|root| root.is_dir() && self.kinds.contains(&Sidecar::Metadata));
        wanted.extend(folders.map(|folder| (folder.join(METADATA), metadata(folder, rows))));

        let mut by_folder = BTreeMap::<_, Vec<_>>::new();
        for (path, text) in &wanted {
            by_folder.entry(path.with_file_name(LEDGER)).or_default().push((&**path, &**text));
        }
        by_folder.iter().try_for_each(|(ledger, sidecars)| write_ours(ledger, sidecars))
    }
}

fn write_ours(ledger_path: &Path, sidecars: &[(&Path, &str)]) -> Result<()> {
    let mut ledger: BTreeMap<String, String> =
        if ledger_path.exists() { files::read_json(ledger_path)? } else { BTreeMap::new() };
    let mut seen = HashSet::new();
    let written = sidecars.iter().try_for_each(|&(path, text)| {
        let name = spelt(Path::new(path.file_name().unwrap_or_default()));
        let is_ours =
            || std::fs::read(path).is_ok_and(|now| ledger.get(&name) == Some(&files::digest(&now)));
        if !seen.insert(path) {
            tracing::warn!("two photos would share {}, which is the first one's", path.display());
        } else if path.symlink_metadata().is_ok() && !is_ours() {
            tracing::warn!("{} is kept, since it is not as this program wrote it", path.display());
        } else {
            files::write(path, text.as_bytes())?;
            ledger.insert(name, files::digest(text.as_bytes()));
        }
        Ok(())
    });
    files::write(ledger_path, &serde_json::to_vec(&ledger)?).and(written)
}

/// The keywords are the supported objects.
fn xmp(Row { caption, verification, .. }: &Row) -> Result<String> {
    let supported =
        verification.objects.iter().filter(|object| object.verdict.supported == Some(true));
    let keywords = BTreeSet::from_iter(supported.map(|object| object.text.to_lowercase()));
    // XML cannot hold these, even escaped.
    let is_forbidden =
        |c: char| c.is_control() && c != '\n' || matches!(c, '\u{fffe}' | '\u{ffff}');
    let description = caption.trim().replace(is_forbidden, " ");
    // minijinja escapes because the name ends in `.xml`.
    let template = include_str!("sidecar.xml");
    Ok(Environment::new().render_named_str(
        "sidecar.xml",
        template,
        context!(description, keywords),
    )?)
}

fn metadata(folder: &Path, rows: &[Captioned]) -> String {
    let line = |Captioned { photo, row, .. }: &Captioned| {
        let name = photo.strip_prefix(folder).ok()?.to_str()?;
        Some(format!("{}\n", json!({"file_name": name, "text": row.caption.trim()})))
    };
    rows.iter().filter_map(line).collect()
}
