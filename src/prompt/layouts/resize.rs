//! Resizing as close to Pillow's as our resizer gets.

use std::borrow::Cow;

use fast_image_resize::images::{Image, ImageRef};
use fast_image_resize::{FilterType, PixelType, ResizeAlg, ResizeOptions, Resizer};
use image::RgbImage;

use super::Size;

/// Deserialised from Pillow's filter numbers, which image configs use.
#[derive(Clone, Copy, serde::Deserialize)]
#[serde(try_from = "u8")]
pub enum Resampling {
    Lanczos,
    Bilinear,
    Bicubic,
}

impl TryFrom<u8> for Resampling {
    type Error = String;

    fn try_from(number: u8) -> Result<Self, String> {
        match number {
            1 => Ok(Self::Lanczos),
            2 => Ok(Self::Bilinear),
            3 => Ok(Self::Bicubic),
            _ => Err(format!("resampling filter {number} is not supported")),
        }
    }
}

pub fn resize(picture: &RgbImage, size: Size, resampling: Resampling) -> Cow<'_, RgbImage> {
    resize_and_crop(picture, size, size, resampling)
}

/// The centre, of size `kept`, of the picture as resized to `scaled`. The rest is never computed,
/// since for a thin picture it would be huge.
pub fn resize_and_crop(
    picture: &RgbImage,
    scaled: Size,
    kept: Size,
    resampling: Resampling,
) -> Cow<'_, RgbImage> {
    // The start and length of the kept part along one side, in the original's pixels.
    let span = |original: u32, scaled: u32, kept: u32| {
        let in_own_pixels =
            |length: u32| f64::from(length) * f64::from(original) / f64::from(scaled);
        let start = in_own_pixels((scaled - kept) / 2);
        (start, in_own_pixels(kept).min(f64::from(original) - start))
    };
    let (width, height) = picture.dimensions();
    let (left, across) = span(width, scaled.0, kept.0);
    let (top, down) = span(height, scaled.1, kept.1);
    let filter = match resampling {
        Resampling::Lanczos => FilterType::Lanczos3,
        Resampling::Bilinear => FilterType::Bilinear,
        Resampling::Bicubic => FilterType::CatmullRom,
    };
    let options = ResizeOptions::new().resize_alg(ResizeAlg::Convolution(filter));
    // Across and then down, because Pillow rounds to 8 bits between the two, in that order.
    let mut picture = Cow::Borrowed(picture);
    if (width, width) != (scaled.0, kept.0) {
        picture = Cow::Owned(pass(
            &picture,
            (kept.0, height),
            options.crop(left, 0.0, across, height.into()),
        ));
    }
    if (height, height) != (scaled.1, kept.1) {
        picture = Cow::Owned(pass(&picture, kept, options.crop(0.0, top, kept.0.into(), down)));
    }
    picture
}

fn pass(picture: &RgbImage, (width, height): Size, options: ResizeOptions) -> RgbImage {
    let from = ImageRef::new(picture.width(), picture.height(), picture, PixelType::U8x3);
    let mut to = Image::new(width, height, PixelType::U8x3);
    (Resizer::new().resize(&from.expect("a whole image"), &mut to, &options))
        .expect("the pixel types are the same, and the crop is inside");
    RgbImage::from_raw(width, height, to.into_vec()).expect("its own size")
}
