use std::collections::BTreeMap;

use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::{ExtendedColorType, ImageEncoder, ImageFormat};
use rand::{Rng, SeedableRng};

use super::*;

fn png(pixels: &[u8], width: u32, colour: ExtendedColorType, exif: Option<&[u8]>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut encoder = PngEncoder::new(&mut bytes);
    if let Some(exif) = exif {
        encoder.set_exif_metadata(exif.to_vec()).unwrap();
    }
    encoder.write_image(pixels, width, 1, colour).unwrap();
    bytes
}

#[test]
fn transparency_is_blended_onto_white() {
    let file =
        png(&[9, 9, 9, 0, 0, 100, 200, 128, 1, 2, 3, 255], 3, ExtendedColorType::Rgba8, None);
    // From Pillow's `alpha_composite`.
    assert_eq!(*unpack_picture(&file).unwrap(), [255, 255, 255, 127, 177, 227, 1, 2, 3]);
}

#[test]
fn orientation_six_turns_clockwise() {
    let exif = b"MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0";
    let upright = unpack_picture(&png(&[10, 20], 2, ExtendedColorType::L8, Some(exif))).unwrap();
    assert_eq!(upright.dimensions(), (1, 2));
    assert_eq!(*upright, [10, 10, 10, 20, 20, 20]);
}

#[test]
fn a_jpeg_is_refused_only_if_it_is_cut_short() {
    let picture = RgbImage::from_fn(40, 40, |x, y| [(x * y) as u8, 255, 0].into());
    let mut file = Vec::new();
    let mut encoder = JpegEncoder::new(&mut file);
    encoder.set_exif_metadata(b"a thumbnail's end: \xff\xd9".to_vec()).unwrap();
    encoder.encode_image(&picture).unwrap();
    for length in 3..file.len() {
        assert!(matches!(unpack_picture(&file[..length]), Err(PictureError::CutShort)));
    }
    file.extend(b"a motion photo's video");
    assert_eq!(unpack_picture(&file).unwrap().dimensions(), (40, 40));
}

const KINDS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/kinds");

/// Each file's name, and the colours of its four quarters.
fn kinds() -> BTreeMap<String, [[u8; 3]; 4]> {
    serde_json::from_slice(&std::fs::read(format!("{KINDS}.json")).unwrap()).unwrap()
}

fn first_page(name: &str) -> Result<RgbImage, PictureError> {
    let bytes = std::fs::read(format!("{KINDS}/{name}")).unwrap();
    ImageFile::pages(bytes, ImageFile::MOST_PIXELS)?.next().unwrap()?.unpack()
}

#[test]
fn where_one_picture_is_needed_a_second_page_is_not_dropped() {
    let file = std::fs::read(format!("{KINDS}/two-pages.tiff")).unwrap();
    assert!(matches!(unpack_picture(&file), Err(PictureError::Pages(1))));
}

#[test]
fn every_kind_of_file_reads_as_imagemagick_shows_it() {
    let is_wrong = |(name, quarters): (String, [[u8; 3]; 4])| {
        let picture = first_page(&name);
        let seen =
            picture.map(|picture| [(8, 8), (24, 8), (8, 24), (24, 24)].map(|at| picture[at].0));
        let is_close = |seen: &[[u8; 3]; 4]| {
            seen.as_flattened()
                .iter()
                .zip(quarters.as_flattened())
                .all(|(a, b)| a.abs_diff(*b) <= 3)
        };
        (!seen.as_ref().is_ok_and(is_close)).then(|| format!("{name}: {seen:?} for {quarters:?}"))
    };
    let mut kinds = kinds();
    for (name, cause) in [
        ("palette.tiff", "a palette"),
        ("fax-3.tiff", "Group 3 fax"),
        ("grey-4.tiff", "rare colour type"),
        ("grey-alpha.tiff", "rare colour type"),
        ("tiled-planar.tiff", "its layout is not one that is read here"),
    ] {
        kinds.remove(name);
        let refusal = first_page(name).unwrap_err().to_string();
        assert!(refusal.contains(cause), "{name}: {refusal}");
    }
    let wrong = Vec::from_iter(kinds.into_iter().filter_map(is_wrong));
    assert!(wrong.is_empty(), "{wrong:#?}");
}

#[test]
fn a_damaged_file_is_refused_or_has_the_size_that_its_header_gave() {
    let mut rng = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    for name in kinds().keys() {
        let whole = std::fs::read(format!("{KINDS}/{name}")).unwrap();
        for _ in 0..300 {
            let mut bytes = whole.clone();
            for _ in 0..rng.random_range(1..4) {
                bytes[rng.random_range(0..whole.len().min(400))] = rng.random();
            }
            let Ok(file) = ImageFile::open(bytes, 100_000) else { continue };
            if let Ok(picture) = file.unpack() {
                assert_eq!(picture.len() as u64, 3 * file.pixels, "{name}");
            }
        }
    }
}

#[test]
fn a_huge_picture_is_refused_from_its_header() {
    let gif_header = b"GIF89a\x80\x3e\x80\x3e\x80\0\0\0\0\0\xff\xff\xff,\0\0\0\0\x80\x3e\x80\x3e\0";
    assert!(matches!(unpack_picture(gif_header), Err(PictureError::Size(16000, 16000, _))));
    let mut gif = Cursor::new(Vec::new());
    RgbImage::new(500, 500).write_to(&mut gif, ImageFormat::Gif).unwrap();
    gif.get_mut()[6..10].copy_from_slice(&[8, 0, 8, 0]);
    assert!(matches!(
        unpack_picture(gif.get_ref()),
        Err(PictureError::Unreadable(ImageError::Limits(_)))
    ));
    let thread = png(&[0; 70_000], 70_000, ExtendedColorType::L8, None);
    assert!(matches!(unpack_picture(&thread), Err(PictureError::Size(70_000, 1, _))));
}

#[test]
fn a_colour_profile_is_converted_to_srgb() {
    let mut file = Vec::new();
    let mut encoder = PngEncoder::new(&mut file);
    encoder.set_icc_profile(moxcms::ColorProfile::new_pro_photo_rgb().encode().unwrap()).unwrap();
    // Little CMS gives these in ProPhoto for the colours below.
    encoder.write_image(&[150, 64, 33, 86, 134, 82], 2, 1, ExtendedColorType::Rgb8).unwrap();
    let seen = unpack_picture(&file).unwrap();
    let expected = [220, 30, 30, 40, 160, 90];
    assert!(seen.iter().zip(expected).all(|(a, b)| a.abs_diff(b) <= 6), "{seen:?}");
}

#[test]
fn a_raw_file_is_not_taken_for_its_thumbnail() {
    use ::tiff::encoder::{TiffEncoder, colortype::Gray8};
    use ::tiff::tags::Tag;
    for tags in [&[(50706, 1u32)][..], &[(254, 1), (330, 8)]] {
        let mut file = Cursor::new(Vec::new());
        let mut encoder = TiffEncoder::new(&mut file).unwrap();
        let mut thumbnail = encoder.new_image::<Gray8>(2, 2).unwrap();
        for &(tag, value) in tags {
            thumbnail.encoder().write_tag(Tag::from_u16_exhaustive(tag), value).unwrap();
        }
        thumbnail.write_data(&[0; 4]).unwrap();
        assert!(unpack_picture(file.get_ref()).unwrap_err().to_string().contains("raw file"));
    }
}

#[test]
fn a_standard_faxs_pixels_are_twice_as_high_as_wide() {
    use ::tiff::encoder::{Rational, TiffEncoder, colortype::Gray8};
    for (lines_to_an_inch, height) in [(98, 4), (196, 2)] {
        let mut file = Cursor::new(Vec::new());
        let mut encoder = TiffEncoder::new(&mut file).unwrap();
        let mut page = encoder.new_image::<Gray8>(4, 2).unwrap();
        page.x_resolution(Rational { n: 204, d: 1 });
        page.y_resolution(Rational { n: lines_to_an_inch, d: 1 });
        page.write_data(&[0; 8]).unwrap();
        assert_eq!(unpack_picture(file.get_ref()).unwrap().dimensions(), (4, height));
    }
}
