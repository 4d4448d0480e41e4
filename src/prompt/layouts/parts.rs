//! A long or wide picture, such as a scrolled screenshot, is read in parts. As a whole it would be
//! shrunk until nothing in it could be read.

use image::{RgbImage, imageops};

use super::{Arrangement, ImageLayout, Size};
use crate::prompt::{Detail, PictureError};

/// A picture is cut only if it is longer than this in pixels, and than so many times its short side,
/// and would be shrunk to less than half.
const LONGEST_WHOLE: u32 = 4096;
const THINNEST_WHOLE: u32 = 4;
const LEAST_SCALE: f64 = 0.5;

/// A picture that is narrower has no room for text.
const NARROWEST: u32 = 200;

/// A part is this many times as long as the short side, and shares some of that with the next, so
/// that each line of text is whole in one.
const PART: f64 = 2.8;
const OVERLAP: f64 = 0.1;

/// The size of each part, if the picture is to be cut.
fn part_size(
    layout: &dyn ImageLayout,
    size @ (width, height): Size,
    detail: Detail,
) -> Option<Size> {
    let (short, long) = (width.min(height), width.max(height));
    let is_long = short >= NARROWEST && long > LONGEST_WHOLE && long / THINNEST_WHOLE >= short;
    let is_cut =
        is_long && detail != Detail::Low && layout.useful_scale(size, detail) < LEAST_SCALE;
    let length = ((f64::from(short) * PART) as u32).max(LONGEST_WHOLE / 2);
    is_cut.then_some((width.min(length), height.min(length)))
}

/// The scale at which to draw a page of this nominal size.
pub fn scale_for_page(layout: &dyn ImageLayout, size: Size, detail: Detail) -> f64 {
    match part_size(layout, size, detail) {
        // At any other, it might no longer count as long.
        Some(_) => 1.0,
        None => layout.useful_scale(size, detail),
    }
}

pub fn arrange_in_parts(
    layout: &dyn ImageLayout,
    picture: &RgbImage,
    detail: Detail,
    placeholder: &str,
    most_tokens: usize,
) -> Result<Arrangement, PictureError> {
    let (width, height) = picture.dimensions();
    let Some((part_width, part_height)) = part_size(layout, (width, height), detail) else {
        return layout.arrange(picture, detail, placeholder);
    };
    let between = layout.between_parts().ok_or(PictureError::TooLong)?;
    let stride = f64::from(part_width.max(part_height)) - OVERLAP * f64::from(width.min(height));
    let rest = [width - part_width, height - part_height];
    let steps = (f64::from(rest[0] + rest[1]) / stride).ceil() as u32;
    let detail = match detail {
        Detail::Pixels { fewest, most } => {
            let [fewest, most] = [fewest, most].map(|pixels| pixels.div_ceil(steps + 1));
            Detail::Pixels { fewest, most }
        }
        other => other,
    };
    let mut whole = Arrangement { text: String::new(), cuts: Vec::new() };
    for step in 0..=steps {
        let [left, top] = rest.map(|rest| rest * step / steps);
        let part = imageops::crop_imm(picture, left, top, part_width, part_height).to_image();
        let Arrangement { text, cuts } = layout.arrange(&part, detail, placeholder)?;
        whole.text.extend([if step > 0 { between } else { "" }, &text]);
        whole.cuts.extend(cuts);
        if whole.tokens() >= most_tokens {
            return Err(PictureError::TooLong);
        }
    }
    Ok(whole)
}
