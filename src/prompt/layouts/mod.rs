//! How each family cuts and resizes a picture, with its reference processor's rounding.

mod native;
mod parts;
mod resize;
mod square;
mod tiling;

use std::sync::Arc;

use image::RgbImage;

use super::{Detail, PictureError};
pub use native::Native;
pub use parts::{arrange_in_parts, scale_for_page};
pub use resize::{Resampling, resize};
pub use square::{Fit, Square};
pub use tiling::Tiling;

/// Width and height.
pub type Size = (u32, u32);

pub trait ImageLayout: Send + Sync + 'static {
    /// `placeholder` is the special token that stands for a picture in the chat template, and for
    /// each of its positions in the prompt.
    fn arrange(
        &self,
        picture: &RgbImage,
        detail: Detail,
        placeholder: &str,
    ) -> Result<Arrangement, PictureError>;

    /// The largest scale of a picture of this size that the model has any use for.
    fn useful_scale(&self, size: Size, detail: Detail) -> f64;

    /// What stands between the parts of a long picture. `None` if the model cannot read one in parts.
    fn between_parts(&self) -> Option<&'static str>;
}

pub struct Arrangement {
    /// What replaces the template's placeholder.
    pub text: String,
    pub cuts: Vec<Cut>,
}

/// A tile that has no place in a prompt yet.
#[derive(Clone)]
pub struct Cut {
    pub tokens: usize,
    /// This, `pixels` and `hash` are as in [`super::Tile`].
    pub columns: Option<usize>,
    pub pixels: Arc<RgbImage>,
    pub hash: blake3::Hash,
}

impl Arrangement {
    pub fn tokens(&self) -> usize {
        self.cuts.iter().map(|cut| cut.tokens).sum()
    }

    /// The last cut, which in every layout stands for the whole picture.
    pub fn overview(&self) -> &RgbImage {
        &self.cuts.last().expect("a picture has a cut").pixels
    }
}

impl Cut {
    fn new(pixels: RgbImage, tokens: usize, columns: Option<usize>) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&pixels.width().to_le_bytes()).update(pixels.as_raw());
        Self { tokens, columns, pixels: Arc::new(pixels), hash: hasher.finalize() }
    }
}

impl Arrangement {
    fn whole(cut: Cut, placeholder: &str) -> Self {
        Self { text: placeholder.repeat(cut.tokens), cuts: vec![cut] }
    }
}
