//! Finds and reads the photos that a user names.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use walkdir::{DirEntry, WalkDir};

/// HEIC, HEIF and AVIF cannot be read. They are listed so that such a photo's row says so.
const SUFFIXES: &str = "jpg jpeg jfif png webp gif bmp tif tiff heic heif avif";

const LARGEST_FILE: ByteSize = ByteSize::mib(512);

/// Takes each file as given, and each folder's pictures in order of name, with its subfolders'.
pub fn find_photos(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    let mut photos = Vec::new();
    for path in paths {
        if !path.is_dir() {
            photos.push(path.clone());
            continue;
        }
        let before = photos.len();
        let entries = WalkDir::new(path).min_depth(1).follow_links(true).sort_by_file_name();
        for entry in entries.into_iter().filter_entry(|entry| !is_hidden(entry)) {
            match entry {
                Ok(entry) if is_picture(&entry) => photos.push(entry.into_path()),
                Ok(_) => {}
                // Keep the path, so that reading it fails later and its row has the error.
                Err(error) => photos.extend(error.path().map(Path::to_owned)),
            }
        }
        if photos.len() == before {
            tracing::warn!("{} has no photos", path.display());
        }
    }
    ensure!(!photos.is_empty(), "there are no photos. Their names must end in one of: {SUFFIXES}");
    Ok(photos)
}

/// Hidden files are skipped, since they are mostly thumbnails or the `._` files of macOS.
fn is_hidden(entry: &DirEntry) -> bool {
    entry.file_name().as_encoded_bytes().starts_with(b".")
}

fn is_picture(entry: &DirEntry) -> bool {
    let suffix = entry.path().extension().unwrap_or_default();
    entry.file_type().is_file() && SUFFIXES.split(' ').any(|own| suffix.eq_ignore_ascii_case(own))
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    ensure!(path.metadata()?.len() <= LARGEST_FILE.as_u64(), "it is larger than {LARGEST_FILE}");
    Ok(std::fs::read(path)?)
}
