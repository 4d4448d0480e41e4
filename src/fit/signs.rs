//! Drawn pictures of words and prices. Few photos show text, and a fit on photos alone harms the
//! model's reading.

use font8x8::legacy::BASIC_LEGACY;
use image::{Rgb, RgbImage, imageops};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const WORDS: [&str; 24] = [
    "Open", "Total", "Exit", "Coffee", "Monday", "Sale", "Ticket", "North", "Bread", "Invoice",
    "Room", "Water", "Stop", "Salad", "Friday", "Tax", "Garden", "Menu", "Bus", "Hotel", "Juice",
    "Closed", "Gate", "Lemon",
];

const PROMPTS: [&str; 4] = [
    "What text can you read in the image?",
    "What does it say?",
    "Transcribe the text.",
    "Describe this image.",
];

/// The side of a letter and that of the sign, in the font's dots.
const LETTER_DOTS: u32 = 8;
const SIGN_DOTS: u32 = 128;

/// The side of the picture.
const PIXELS: u32 = 512;

pub struct Sign {
    pub picture: RgbImage,
    pub prompt: String,
}

impl Sign {
    pub fn new(seed: u64) -> Self {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let line_count = random.random_range(2..=4);
        let words = Vec::from_iter(WORDS.choose_multiple(&mut random, line_count).copied());
        let has_prices = random.random_bool(0.5);
        let mut lines = Vec::from_iter(words.iter().map(|word| word.to_string()));
        if has_prices {
            for line in &mut lines {
                *line += &format!(" {:.2}", random.random_range(1.0..99.0));
            }
        }
        let asks_a_price = has_prices && random.random_bool(0.5);
        let prompt = match asks_a_price {
            true => {
                format!("What number is next to {}?", words[random.random_range(0..line_count)])
            }
            false => PROMPTS[random.random_range(0..PROMPTS.len())].into(),
        };
        Self { picture: draw(&lines, &mut random), prompt }
    }
}

fn draw(lines: &[String], random: &mut ChaCha8Rng) -> RgbImage {
    let paper = Rgb([(); 3].map(|()| random.random_range(200..=255)));
    let ink = Rgb([(); 3].map(|()| random.random_range(0..80)));
    let mut dots = RgbImage::from_pixel(SIGN_DOTS, SIGN_DOTS, paper);
    let left = random.random_range(2..2 * LETTER_DOTS);
    let top = random.random_range(LETTER_DOTS..SIGN_DOTS / 2);
    for (row, line) in (0..).zip(lines) {
        for (column, letter) in (0..).zip(line.bytes()) {
            for (x, y) in inked_dots(letter) {
                dots.put_pixel(
                    left + column * LETTER_DOTS + x,
                    top + 2 * row * LETTER_DOTS + y,
                    ink,
                );
            }
        }
    }
    imageops::resize(&dots, PIXELS, PIXELS, imageops::FilterType::Triangle)
}

/// A glyph has a byte for each row, whose lowest bit is the leftmost dot.
fn inked_dots(letter: u8) -> impl Iterator<Item = (u32, u32)> {
    let glyph = BASIC_LEGACY[usize::from(letter)];
    let dots = (0..LETTER_DOTS).flat_map(|y| (0..LETTER_DOTS).map(move |x| (x, y)));
    dots.filter(move |&(x, y)| (glyph[y as usize] >> x) & 1 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_letter_is_upright_and_not_mirrored() {
        let dots = Vec::from_iter(inked_dots(b'L'));
        assert!(dots.contains(&(1, 0)) && dots.contains(&(6, 6)));
        assert!(!dots.contains(&(6, 0)));
    }

    #[test]
    fn every_sign_has_room_for_its_dark_text() {
        let is_ink = |pixel: &Rgb<u8>| pixel[0] < 128;
        for seed in 0..200 {
            let Sign { picture, .. } = Sign::new(seed);
            assert!(picture.pixels().any(is_ink), "{seed}");
            let mut edge = (0..PIXELS).flat_map(|along| [(along, PIXELS - 1), (PIXELS - 1, along)]);
            assert!(!edge.any(|dot| is_ink(&picture[dot])), "{seed}");
        }
    }
}
