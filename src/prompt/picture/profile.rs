//! Converts a picture's colours from its own profile to sRGB, which is what models were trained on.
//! As in a viewer, a profile that is damaged, or is for other inks than the picture's, is ignored.

use image::{RgbImage, RgbaImage};
use moxcms::{ColorProfile, DataColorSpace, Layout, TransformOptions};

/// A profile that leaves these as they are is sRGB's own, and is not worth a pass over the picture.
const PROBES: [u8; 15] = [220, 30, 30, 30, 220, 30, 30, 30, 220, 128, 128, 128, 24, 24, 24];

/// Cyan, magenta, yellow and black, from none to full.
pub type Inks = RgbaImage;

pub struct Profile(ColorProfile);

impl Profile {
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        ColorProfile::new_from_slice(bytes).ok().map(Self)
    }

    pub fn is_for_inks(&self) -> bool {
        self.0.color_space == DataColorSpace::Cmyk
    }

    pub fn print(&self, inks: &Inks) -> Option<RgbImage> {
        let mut picture = RgbImage::new(inks.width(), inks.height());
        self.converter(Layout::Rgba)?(inks, &mut picture).map(|()| picture)
    }

    pub fn convert_to_srgb(&self, picture: &mut RgbImage) -> Option<()> {
        let (layout, step) = match self.0.color_space {
            DataColorSpace::Rgb => (Layout::Rgb, 1),
            DataColorSpace::Gray if picture.pixels().all(|pixel| pixel.0 == [pixel[0]; 3]) => {
                (Layout::Gray, 3)
            }
            _ => return None,
        };
        let converter = self.converter(layout)?;
        let convert =
            |row: &mut [u8]| converter(&Vec::from_iter(row.iter().copied().step_by(step)), row);
        let mut probed = PROBES;
        convert(&mut probed)?;
        if probed.iter().zip(PROBES).all(|(after, before)| after.abs_diff(before) <= 1) {
            return None;
        }
        let row_bytes = 3 * picture.width() as usize;
        picture.chunks_mut(row_bytes).try_for_each(convert)
    }

    fn converter(&self, from: Layout) -> Option<impl Fn(&[u8], &mut [u8]) -> Option<()>> {
        let (srgb, options) = (ColorProfile::new_srgb(), TransformOptions::default());
        let transform = self.0.create_transform_8bit(from, &srgb, Layout::Rgb, options).ok()?;
        Some(move |given: &[u8], converted: &mut [u8]| transform.transform(given, converted).ok())
    }
}
