//! Converts a picture's colours from its own profile to sRGB, which is what models were trained on.

use image::RgbImage;
use moxcms::{ColorProfile, DataColorSpace, Layout, TransformOptions};

/// A profile that leaves these as they are is sRGB's own, and is not worth a pass over the picture.
const PROBES: [u8; 15] = [220, 30, 30, 30, 220, 30, 30, 30, 220, 128, 128, 128, 24, 24, 24];

/// As in a viewer, a profile that is damaged, or is for other inks than the picture's, is ignored.
pub fn convert_to_srgb(picture: &mut RgbImage, profile: &[u8]) -> Option<()> {
    let profile = ColorProfile::new_from_slice(profile).ok()?;
    let (layout, step) = match profile.color_space {
        DataColorSpace::Rgb => (Layout::Rgb, 1),
        DataColorSpace::Gray if picture.pixels().all(|pixel| pixel.0 == [pixel[0]; 3]) => {
            (Layout::Gray, 3)
        }
        _ => return None,
    };
    let (srgb, options) = (ColorProfile::new_srgb(), TransformOptions::default());
    let transform = profile.create_transform_8bit(layout, &srgb, Layout::Rgb, options).ok()?;
    let convert = |row: &mut [u8]| {
        let given = Vec::from_iter(row.iter().copied().step_by(step));
        transform.transform(&given, row).ok()
    };
    let mut probed = PROBES;
    convert(&mut probed)?;
    if probed.iter().zip(PROBES).all(|(after, before)| after.abs_diff(before) <= 1) {
        return None;
    }
    let row_bytes = 3 * picture.width() as usize;
    picture.chunks_mut(row_bytes).try_for_each(convert)
}
