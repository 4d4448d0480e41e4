//! What the `image` crate leaves out of JPEG: noticing a missing end, inks, and a smaller size.

use std::io::Cursor;

use image::{ImageBuffer, Pixel, RgbImage};
use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::{DecoderOptions, JpegScale};

use super::profile::Inks;
use super::{PictureError, REDUCTION};

pub fn is_jpeg(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\xff\xd8\xff")
}

/// Each side is divided by [`REDUCTION`], and the full picture is never held.
pub fn reduced(bytes: &[u8]) -> Result<RgbImage, PictureError> {
    const _: () = assert!(REDUCTION == 4);
    decode(bytes, ColorSpace::RGB, Some(JpegScale::Quarter)).ok_or(PictureError::Damaged(
        "it is damaged, or of a kind that cannot be read at this size",
    ))
}

/// `None` if the file is not in CMYK.
pub fn inks(bytes: &[u8]) -> Option<Inks> {
    let mut inks: Inks = decode(bytes, ColorSpace::CMYK, None)?;
    // JPEG files store how much of each ink is left out.
    inks.iter_mut().for_each(|ink| *ink = !*ink);
    Some(inks)
}

fn decode<P: Pixel<Subpixel = u8>>(
    bytes: &[u8],
    colours: ColorSpace,
    scale: Option<JpegScale>,
) -> Option<ImageBuffer<P, Vec<u8>>> {
    let options = DecoderOptions::default()
        .set_strict_mode(false)
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX)
        .jpeg_set_out_colorspace(colours);
    let options = scale.map_or(options, |scale| options.jpeg_set_scale(scale));
    let mut decoder = JpegDecoder::new_with_options(Cursor::new(bytes), options);
    let (pixels, (width, height)) = decoder.decode().ok().zip(decoder.output_dimensions())?;
    ImageBuffer::from_raw(width as u32, height as u32, pixels)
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
