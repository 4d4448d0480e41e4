//! What the `image` crate leaves out of JPEG: noticing a missing end, and decoding at a smaller size.

use std::io::Cursor;

use image::RgbImage;
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::{DecoderOptions, JpegScale};

use super::PictureError;

/// [`reduced`] divides each side by this.
pub const REDUCTION: u32 = 4;

pub fn is_jpeg(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\xff\xd8\xff")
}

/// The full picture is never held.
pub fn reduced(bytes: &[u8]) -> Result<RgbImage, PictureError> {
    let options = DecoderOptions::default()
        .set_strict_mode(false)
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX)
        .jpeg_set_out_colorspace(ColorSpace::RGB)
        .jpeg_set_scale(JpegScale::Quarter);
    let mut decoder = JpegDecoder::new_with_options(Cursor::new(bytes), options);
    let decoded = decoder.decode().ok().zip(decoder.output_dimensions());
    decoded
        .and_then(|(pixels, (width, height))| {
            RgbImage::from_raw(width as u32, height as u32, pixels)
        })
        .ok_or(PictureError::Damaged(
            "it is damaged, or of a kind that cannot be read at this size",
        ))
}

/// Whether a JPEG file has its end marker. The image decoder would paint a missing part grey.
/// Segments are stepped over, because a thumbnail in one has its own end marker. Checking the last
/// bytes would not do, because other data may follow the marker.
pub fn has_end(mut bytes: &[u8]) -> bool {
    loop {
        let skip = match *bytes {
            [] => return false,
            [0xff, 0xd9, ..] => return true,
            [0xff, 0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => {
                2 + usize::from(u16::from_be_bytes([high, low]))
            }
            _ => 1,
        };
        bytes = bytes.get(skip..).unwrap_or_default();
    }
}
