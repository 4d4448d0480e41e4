//! Finds and reads the photos that a user names.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use walkdir::{DirEntry, WalkDir};

/// The last three cannot be read. They are taken so that their rows say so.
const SUFFIXES: &str = "jpg jpeg jfif png webp gif bmp tif tiff heic heif avif";

const LARGEST_FILE: ByteSize = ByteSize::mib(512);

/// Each file as it is, and each folder's pictures in order of name, with those in its subfolders.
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
                // Its row will have the cause.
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

/// Such as thumbnails, and the `._` files that macOS puts beside each photo.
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
