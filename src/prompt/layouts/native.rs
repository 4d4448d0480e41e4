//! Qwen2-VL's layout: the whole picture, at about its own size, in whole tokens.

use image::RgbImage;

use super::resize::{Resampling, resize};
use super::{Arrangement, Cut, ImageLayout, Size};
use crate::prompt::{Detail, PictureError};

/// The largest ratio of the long side to the short one that the reference processor accepts.
const THINNEST: u32 = 200;

/// What `low` means in OpenAI's API.
const LOW_DETAIL_PIXELS: u64 = 512 * 512;

pub struct Native {
    /// The side of the square of pixels that one token covers.
    pub token_side: u32,
    pub fewest_pixels: u64,
    pub most_pixels: u64,
}

impl ImageLayout for Native {
    fn arrange(
        &self,
        picture: &RgbImage,
        detail: Detail,
        placeholder: &str,
    ) -> Result<Arrangement, PictureError> {
        let (width, height) = picture.dimensions();
        if width.max(height) > THINNEST * width.min(height) {
            return Err(PictureError::TooThin(THINNEST));
        }
        let (columns, rows) = self.tokens((width, height), detail);
        let pixels = resize(
            picture,
            (columns * self.token_side, rows * self.token_side),
            Resampling::Bicubic,
        );
        let (columns, rows) = (columns as usize, rows as usize);
        Ok(Arrangement::whole(
            Cut::new(pixels.into_owned(), columns * rows, Some(columns)),
            placeholder,
        ))
    }

    fn useful_scale(&self, (width, height): Size, detail: Detail) -> f64 {
        (self.bounds(detail)[1] / f64::from(width) / f64::from(height)).sqrt()
    }

    fn between_parts(&self) -> Option<&'static str> {
        Some("<|vision_end|><|vision_start|>")
    }
}

impl Native {
    /// The fewest pixels and the most.
    fn bounds(&self, detail: Detail) -> [f64; 2] {
        let (fewest, most) = match detail {
            Detail::Low => (self.fewest_pixels, LOW_DETAIL_PIXELS),
            Detail::Pixels { fewest: 0, most } => (self.fewest_pixels, most.into()),
            Detail::Pixels { fewest, most } => (fewest.into(), most.into()),
            Detail::Auto | Detail::High => (self.fewest_pixels, self.most_pixels),
        };
        let most = most.min(self.most_pixels);
        [fewest.min(most), most].map(|pixels| pixels as f64)
    }

    fn tokens(&self, (width, height): Size, detail: Detail) -> Size {
        let sides = [width, height].map(f64::from);
        let token = f64::from(self.token_side);
        let [fewest, most] = self.bounds(detail);
        let rounded = sides.map(|side| (side / token).round_ties_even());
        let area = sides[0] * sides[1];
        let rounded_area = rounded[0] * rounded[1] * token * token;
        let tokens = if rounded_area > most {
            sides.map(|side| (side / (area / most).sqrt() / token).floor())
        } else if rounded_area < fewest {
            sides.map(|side| (side * (fewest / area).sqrt() / token).ceil())
        } else {
            rounded
        };
        tokens.map(|count| (count as u32).max(1)).into()
    }
}
