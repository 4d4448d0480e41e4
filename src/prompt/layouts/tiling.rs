//! Idefics3's layout: a grid of square tiles, then the whole picture squeezed into one more.

use std::fmt::Write;

use image::RgbImage;

use super::resize::{Resampling::Lanczos, resize};
use super::{Arrangement, Cut, ImageLayout, Size};
use crate::prompt::{Detail, PictureError};

const AROUND: &str = "<fake_token_around_image>";

pub struct Tiling {
    pub tile_side: u32,
    /// The picture's long side at high detail.
    pub longest_side: u32,
    pub tokens_per_tile: usize,
    /// If not, every picture is read as at low detail.
    pub splits: bool,
}

impl ImageLayout for Tiling {
    fn arrange(
        &self,
        picture: &RgbImage,
        detail: Detail,
        placeholder: &str,
    ) -> Result<Arrangement, PictureError> {
        let side = self.tile_side;
        let detail = if self.splits { detail } else { Detail::Low };
        let positions = placeholder.repeat(self.tokens_per_tile);
        let (scaled, (width, height)) = self.sizes(picture.dimensions(), detail);
        let scaled = resize(picture, scaled, Lanczos);
        let whole = resize(&scaled, (width, height), Lanczos);

        let mut text = String::new();
        let mut tiles = Vec::new();
        if (width, height) != (side, side) {
            for row in 0..height / side {
                for column in 0..width / side {
                    let _ = write!(text, "{AROUND}<row_{}_col_{}>{positions}", row + 1, column + 1);
                    tiles.push(crop(&whole, column * side, row * side, side));
                }
                text.push('\n');
            }
            text.push('\n');
        }
        let _ = write!(text, "{AROUND}<global-img>{positions}{AROUND}");
        tiles.push(resize(&whole, (side, side), Lanczos).into_owned());
        let cut = |pixels| Cut::new(pixels, self.tokens_per_tile, None);
        Ok(Arrangement { text, cuts: tiles.into_iter().map(cut).collect() })
    }

    fn useful_scale(&self, (width, height): Size, detail: Detail) -> f64 {
        let most = f64::from(self.longest_side) / f64::from(width.max(height));
        match detail == Detail::Low || !self.splits {
            true => most.min(f64::from(self.tile_side) / f64::from(width.min(height))),
            false => most,
        }
    }

    fn between_parts(&self) -> Option<&'static str> {
        Some("")
    }
}

impl Tiling {
    /// The two sizes that the reference processor resizes to in turn, with its rounding.
    fn sizes(&self, picture: Size, detail: Detail) -> (Size, Size) {
        let whole_tiles = |side: u32| side.max(1).next_multiple_of(self.tile_side);
        let long_side = match detail {
            Detail::Auto => whole_tiles(picture.0.max(picture.1)).min(self.longest_side),
            Detail::Pixels { fewest, most } => {
                let area = f64::from(picture.0) * f64::from(picture.1);
                let scale = (area.max(fewest.into()).min(most.into()) / area).sqrt();
                whole_tiles(
                    (f64::from(picture.0.max(picture.1)) * scale).min(self.longest_side.into())
                        as u32,
                )
            }
            Detail::Low | Detail::High => self.longest_side,
        };
        let scaled = with_long_side(picture, long_side, |short| short.next_multiple_of(2).max(1));
        match detail {
            Detail::Low => (scaled, (self.tile_side, self.tile_side)),
            _ => (scaled, with_long_side(scaled, whole_tiles(long_side), whole_tiles)),
        }
    }
}

/// Scales a size, truncating the short side and then passing it through `round`.
fn with_long_side((width, height): Size, long: u32, round: impl Fn(u32) -> u32) -> Size {
    let aspect = f64::from(width) / f64::from(height);
    match width >= height {
        true => (long, round((f64::from(long) / aspect) as u32)),
        false => (round((f64::from(long) * aspect) as u32), long),
    }
}

fn crop(picture: &RgbImage, left: u32, top: u32, side: u32) -> RgbImage {
    let rows = picture.chunks(3 * picture.width() as usize).skip(top as usize).take(side as usize);
    let rows: Vec<_> = rows.map(|row| &row[3 * left as usize..][..3 * side as usize]).collect();
    RgbImage::from_raw(side, side, rows.concat()).expect("a square of this side")
}
