//! Finds and reads the photos that a user names.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use bytesize::ByteSize;
use walkdir::{DirEntry, WalkDir};

const PHOTOS: &str = "jpg jpeg jpe jfif png webp gif bmp tif tiff heic heif hif";

/// Only PDF can be read. The others are listed so that such a file's row says so.
const OTHER_PICTURES: &str = "pdf avif jxl jp2 psd svg tga exr pbm pgm ppm \
    dng crw cr2 cr3 nef nrw arw srf sr2 raf orf rw2 rwl pef srw mrw 3fr iiq x3f";

/// Where storage boxes and systems keep thumbnails, old versions and deleted files.
const NOT_THE_USERS: [&str; 10] = [
    "@eaDir",
    "#recycle",
    "#snapshot",
    "@Recycle",
    "@Recently-Snapshot",
    "@__thumb",
    "$RECYCLE.BIN",
    "RECYCLER",
    "System Volume Information",
    "__MACOSX",
];

/// In a library of Apple's Photos.
const APPLE_THUMBNAILS: &str = "resources/derivatives";

const LARGEST_FILE: ByteSize = ByteSize::mib(512);

/// Takes each file as given, and each folder's pictures in order of name, with its subfolders'.
pub fn find_pictures(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    find(paths, &[PHOTOS, OTHER_PICTURES].join(" "))
}

/// The same, with only the kinds that can be read as one photo.
pub fn find_photos(paths: &[PathBuf]) -> Result<Vec<PathBuf>> {
    find(paths, PHOTOS)
}

fn find(paths: &[PathBuf], suffixes: &str) -> Result<Vec<PathBuf>> {
    let mut photos = Vec::new();
    let mut skipped = 0;
    for path in paths {
        if !path.is_dir() {
            photos.push(path.clone());
            continue;
        }
        let before = photos.len();
        let entries = WalkDir::new(path).min_depth(1).follow_links(true).sort_by_file_name();
        for entry in entries.into_iter().filter_entry(|entry| !is_hidden(entry)) {
            match entry {
                Ok(entry) if has_suffix(&entry, suffixes) => photos.push(entry.into_path()),
                Ok(entry) => skipped += usize::from(!entry.file_type().is_dir()),
                // Keep the path, so that reading it fails later and its row has the error.
                Err(error) => photos.extend(error.path().map(Path::to_owned)),
            }
        }
        if photos.len() == before {
            tracing::warn!("{} has no photos", path.display());
        }
    }
    ensure!(!photos.is_empty(), "there are no photos. Their names must end in one of: {suffixes}");
    if skipped > 0 {
        tracing::info!("skipped {skipped} files of other kinds");
    }
    Ok(photos)
}

/// Hidden files are skipped, since they are mostly thumbnails or the `._` files of macOS.
fn is_hidden(entry: &DirEntry) -> bool {
    let name = entry.file_name();
    name.as_encoded_bytes().starts_with(b".")
        || entry.path().ends_with(APPLE_THUMBNAILS)
        || NOT_THE_USERS.iter().any(|other| name.eq_ignore_ascii_case(other))
}

fn has_suffix(entry: &DirEntry, suffixes: &str) -> bool {
    let suffix = entry.path().extension().unwrap_or_default();
    entry.file_type().is_file()
        && suffixes.split(' ').any(|known| suffix.eq_ignore_ascii_case(known))
}

pub fn read(path: &Path) -> Result<Vec<u8>> {
    ensure!(path.metadata()?.len() <= LARGEST_FILE.as_u64(), "it is larger than {LARGEST_FILE}");
    Ok(std::fs::read(path)?)
}

/// A path as text. A byte that is not UTF-8 is written as a shell's `$'…'` takes it, such as `\xE9`.
pub fn spelt(path: &Path) -> String {
    let chunks = path.as_os_str().as_encoded_bytes().utf8_chunks();
    let escaped =
        |bytes: &[u8]| String::from_iter(bytes.iter().map(|byte| format!("\\x{byte:02X}")));
    chunks.map(|chunk| chunk.valid().to_owned() + &escaped(chunk.invalid())).collect()
}
