//! One square of a fixed size, whatever the picture and the detail.

use image::{RgbImage, imageops};

use super::resize::{Resampling, resize, resize_and_crop};
use super::{Arrangement, Cut, ImageLayout, Size};
use crate::prompt::{Detail, PictureError};

pub struct Square {
    pub side: u32,
    pub tokens: usize,
    pub fit: Fit,
}

#[derive(Clone, Copy)]
pub enum Fit {
    Stretch,
    /// The short side fills the square, and the ends of the long one are lost.
    Crop,
    /// The long side fills the square. The short one is rounded, or truncated, and centred.
    Pad {
        background: [u8; 3],
        shortest: u32,
        truncate: bool,
    },
}

impl ImageLayout for Square {
    fn arrange(
        &self,
        picture: &RgbImage,
        _: Detail,
        placeholder: &str,
    ) -> Result<Arrangement, PictureError> {
        let side = self.side;
        let (width, height) = picture.dimensions();
        let pixels = match self.fit {
            Fit::Stretch => resize(picture, (side, side), Resampling::Bicubic).into_owned(),
            Fit::Crop => {
                let scale = |length: u32| {
                    (u64::from(side) * u64::from(length) / u64::from(width.min(height))) as u32
                };
                resize_and_crop(
                    picture,
                    (scale(width), scale(height)),
                    (side, side),
                    Resampling::Bicubic,
                )
                .into_owned()
            }
            Fit::Pad { background, shortest, truncate } => {
                let long = f64::from(width.max(height));
                let full = f64::from(side);
                let scale = |length: u32| {
                    let length = f64::from(length);
                    let scaled = if truncate {
                        length / long * full
                    } else {
                        (length * (full / long)).round_ties_even()
                    };
                    (scaled as u32).max(shortest).clamp(1, side)
                };
                let scaled = resize(picture, (scale(width), scale(height)), Resampling::Bicubic);
                let mut square = RgbImage::from_pixel(side, side, background.into());
                let margin = |length: u32| i64::from((side - length) / 2);
                imageops::replace(
                    &mut square,
                    &*scaled,
                    margin(scaled.width()),
                    margin(scaled.height()),
                );
                square
            }
        };
        Ok(Arrangement::whole(Cut::new(pixels, self.tokens, None), placeholder))
    }

    fn useful_scale(&self, (width, height): Size, _: Detail) -> f64 {
        let filled = if let Fit::Crop = self.fit { width.min(height) } else { width.max(height) };
        f64::from(self.side) / f64::from(filled)
    }

    fn between_parts(&self) -> Option<&'static str> {
        None
    }
}
