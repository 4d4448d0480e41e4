//! Captions as other tools read them, in files beside the photos. A file that this program did not
//! write, or that has been changed since, is never replaced.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::ffi::OsStr;
use std::path::{Path, PathBuf};

use anyhow::Result;
use minijinja::{Environment, context};
use serde_json::json;

use super::photos::spelt;
use crate::storage::files;

/// In each folder: the name and digest of every sidecar that was written there.
const LEDGER: &str = ".pti-sidecars.json";

const METADATA: &str = "metadata.jsonl";

#[derive(Clone, Copy, PartialEq)]
pub enum Sidecar {
    Text,
    Xmp,
    /// One file for each folder, as Hugging Face's `imagefolder` loads it.
    Metadata,
}

pub struct Sidecars<'a> {
    pub kinds: &'a [Sidecar],
    /// The paths that the user named.
    pub roots: &'a [PathBuf],
}

pub(super) struct Captioned<'a> {
    pub photo: &'a Path,
    pub caption: String,
    /// Those that the check supported.
    pub objects: Vec<String>,
}

impl Sidecars<'_> {
    pub(super) fn write(&self, all: &[Captioned]) -> Result<()> {
        let mut wanted = Vec::new();
        // `imagefolder` would not use a list above the folders `train` and `test`.
        let mut lists = BTreeMap::<_, String>::new();
        let folders = Vec::from_iter(self.roots.iter().filter(|root| root.is_dir()));
        for captioned @ Captioned { photo, caption, .. } in all {
            if self.kinds.contains(&Sidecar::Text) {
                wanted.push((photo.with_extension("txt"), format!("{caption}\n")));
            }
            if self.kinds.contains(&Sidecar::Xmp) {
                // Photo tools take ours in place of one with the shorter name, which may hold ratings.
                let others = ["xmp", "XMP"].map(|suffix| photo.with_extension(suffix));
                let other = others.into_iter().find(|other| other.exists());
                wanted.push((other.unwrap_or(photo.with_added_extension("xmp")), xmp(captioned)?));
            }
            // A photo that is named alone must not shorten its folder's list.
            if self.kinds.contains(&Sidecar::Metadata)
                && folders.iter().any(|folder| photo.starts_with(folder))
                && let Some(name) = photo.file_name().and_then(OsStr::to_str)
            {
                let line = json!({"file_name": name, "text": caption});
                *lists.entry(photo.with_file_name(METADATA)).or_default() += &format!("{line}\n");
            }
        }
        wanted.extend(lists);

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

fn xmp(Captioned { caption, objects, .. }: &Captioned) -> Result<String> {
    // The user may have corrected the caption since it was checked.
    let lowered = caption.to_lowercase();
    let keywords = objects.iter().map(|object| object.to_lowercase());
    let keywords = BTreeSet::from_iter(keywords.filter(|keyword| lowered.contains(keyword)));
    // XML cannot hold these, even escaped.
    let is_forbidden =
        |c: char| c.is_control() && c != '\n' || matches!(c, '\u{fffe}' | '\u{ffff}');
    let description = caption.replace(is_forbidden, " ");
    // minijinja escapes because the name ends in `.xml`.
    let template = include_str!("sidecar.xml");
    Ok(Environment::new().render_named_str(
        "sidecar.xml",
        template,
        context!(description, keywords),
    )?)
}
