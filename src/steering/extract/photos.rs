//! Finds what is wrong with labelled photos before the model loads.

use anyhow::{Context, Result, bail, ensure};

use crate::labels::Photo;
use crate::prompt::ImageFile;

/// `by_boxes` says that boxes are to be used even where there are masks.
pub fn check_photos(photos: &[Photo], by_boxes: bool) -> Result<()> {
    if let Some(missing) = photos.iter().find(|photo| !photo.path.is_file()) {
        bail!("{} is labelled, but there is no such file", missing.path.display());
    }
    let mut rotated = 0;
    for photo in photos {
        let is_rotated = check(photo, by_boxes)
            .with_context(|| format!("cannot use {}", photo.path.display()))?;
        rotated += usize::from(is_rotated);
    }
    if rotated > 0 {
        tracing::warn!(
            "the labels give {rotated} photos' sizes from before they were turned upright. Their objects are taken to be on the upright photos, as Label Studio's are"
        );
    }
    Ok(())
}

/// Returns whether the labels have the photo's size from before it was turned upright.
fn check(photo: &Photo, by_boxes: bool) -> Result<bool> {
    let file = ImageFile::open(std::fs::read(&photo.path)?, ImageFile::MOST_PIXELS)?;
    let size @ (width, height) = file.unpack()?.dimensions();
    photo.covered(size, by_boxes)?;
    let is_rotated = photo.is_rotated(size);
    ensure!(
        !is_rotated || file.stored_size != size,
        "its width and height are {width} and {height}, and its labels swap them"
    );
    Ok(is_rotated)
}
