//! HEIC files, as phones save them. All but [`is_heic`] runs in the child process.

use anyhow::{Context, Error, Result, anyhow};
use heifer::heifer_isobmff::HeifFile;
use image::{RgbImage, RgbaImage, imageops};

use super::over_white;
use crate::prompt::layouts::Size;

/// AVIF has the same container, and may have the same first brand.
pub fn is_heic(bytes: &[u8]) -> bool {
    let Some((length, rest)) = bytes.split_first_chunk() else { return false };
    let Some(brands) = rest.strip_prefix(b"ftyp") else { return false };
    let count = (u32::from_be_bytes(*length) as usize / 4).saturating_sub(2);
    let mut brands = brands.as_chunks::<4>().0.iter().take(count);
    brands.any(|brand| brand.starts_with(b"hei") || brand.starts_with(b"hev"))
}

/// That of the file's main picture, before it is cropped or turned.
pub fn size(file: &[u8]) -> Result<Size> {
    let size = HeifFile::parse(file).and_then(|file| file.image_size(file.primary_id));
    size.map_err(|cause| explained(cause.into()))?.context("the HEIC file gives no size")
}

/// Upright, and in sRGB. Each side is divided by `reduction`.
pub fn decode(file: &[u8], reduction: u32) -> Result<RgbImage> {
    // The header's size is what the limits were checked against. Tiles may reach past its edges.
    let (width, height) = size(file)?;
    let max_pixels = (u64::from(width) + 1024) * (u64::from(height) + 1024);
    let options = heifer::Options { max_pixels, ..Default::default() };
    let decoded = heifer::decode_srgb_rgba8(file, &options).map_err(explained)?;
    let (width, height) = (decoded.width, decoded.height);
    let mut picture =
        RgbaImage::from_raw(width, height, decoded.data).context("the HEIC file is damaged")?;
    if reduction > 1 {
        let [width, height] = [width, height].map(|side| side.div_ceil(reduction));
        picture = imageops::thumbnail(&picture, width, height);
    }
    Ok(over_white(picture.into()))
}

fn explained(cause: heifer::Error) -> Error {
    match cause {
        heifer::Error::Unsupported(what) => {
            anyhow!("this kind of HEIC file is not read here ({what}). Convert it to JPEG or PNG")
        }
        _ => anyhow!("the HEIC file is damaged or cut short ({cause})"),
    }
}
