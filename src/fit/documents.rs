//! Drawn signs, receipts, pages and screenshots. Few photos show text, and a fit on photos alone
//! harms the model's reading.

use font8x8::legacy::BASIC_LEGACY;
use image::{Rgb, RgbImage, imageops};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const WORDS: [&str; 24] = [
    "Open", "Travel", "Exit", "Coffee", "Monday", "Sale", "Ticket", "North", "Bread", "Invoice",
    "Room", "Water", "Stop", "Salad", "Friday", "Paper", "Garden", "Menu", "Bus", "Hotel", "Juice",
    "Closed", "Gate", "Lemon",
];

const VERBS: [&str; 6] = ["is near", "needs", "follows", "is not", "comes with", "was by"];

/// The side of a letter, and that of the picture, in pixels.
const LETTER: u32 = 8;
const SIDE: u32 = 512;

pub struct Document {
    pub picture: RgbImage,
    pub prompt: &'static str,
}

struct Text {
    lines: Vec<String>,
    /// How many letters would fit across the picture.
    columns: u32,
    prompts: &'static [&'static str],
    has_title_bar: bool,
}

impl Document {
    /// The four kinds come in turn.
    pub fn new(number: usize) -> Self {
        let random = &mut ChaCha8Rng::seed_from_u64(number as u64);
        let text = [sign, receipt, page, screenshot][number % 4](random);
        Self { prompt: pick(text.prompts, random), picture: draw(&text, random) }
    }
}

fn sign(random: &mut ChaCha8Rng) -> Text {
    let lines = (0..random.random_range(2..=4)).map(|_| pick(&WORDS, random).into()).collect();
    let prompts =
        &["What text can you read in the image?", "What does it say?", "Describe this image."];
    Text { lines, columns: 16, prompts, has_title_bar: false }
}

fn receipt(random: &mut ChaCha8Rng) -> Text {
    let shop = format!("{} {} Ltd", pick(&WORDS, random), pick(&WORDS, random));
    let [day, month, year] = [1..29, 1..13, 2010..2030].map(|range| random.random_range(range));
    let mut lines = vec![shop.to_uppercase(), format!("Date: {day:02}/{month:02}/{year}")];
    let mut total = 0.0;
    for _ in 0..random.random_range(3..=8) {
        let price = f64::from(random.random_range(100..5000)) / 100.0;
        lines.push(format!("{:<12}{price:>8.2}", pick(&WORDS, random)));
        total += price;
    }
    lines.push(format!("{:<12}{total:>8.2}", "TOTAL"));
    let prompts = &[
        "How much was paid?",
        "When was this bought?",
        "Which shop is this from?",
        "Transcribe the text.",
    ];
    Text { lines, columns: 28, prompts, has_title_bar: false }
}

fn page(random: &mut ChaCha8Rng) -> Text {
    let sentence = |_| {
        let [subject, object] = [(); 2].map(|()| pick(&WORDS, random));
        format!("{subject} {} the {}.", pick(&VERBS, random), object.to_lowercase())
    };
    let lines = (0..20).map(sentence).collect();
    let prompts =
        &["Transcribe the text.", "Write out every line of this page.", "What is the first line?"];
    Text { lines, columns: 36, prompts, has_title_bar: false }
}

fn screenshot(random: &mut ChaCha8Rng) -> Text {
    let mut lines = vec![format!("{} Settings", pick(&WORDS, random)), String::new()];
    for _ in 0..random.random_range(3..=8) {
        lines.push(format!(
            "{:<14}{}",
            pick(&WORDS, random),
            pick(&["[On]", "[Off]", ">"], random)
        ));
    }
    lines.extend([String::new(), "[ Cancel ]  [ Save ]".into()]);
    let prompts =
        &["What is on this screen?", "Which buttons are there?", "What is the window's title?"];
    Text { lines, columns: 28, prompts, has_title_bar: true }
}

fn pick(words: &[&'static str], random: &mut ChaCha8Rng) -> &'static str {
    words.choose(random).expect("no list is empty")
}

fn draw(text: &Text, random: &mut ChaCha8Rng) -> RgbImage {
    let mut colour = |range: std::ops::RangeInclusive<u8>| {
        Rgb([(); 3].map(|()| random.random_range(range.clone())))
    };
    let [paper, bar, ink] = [colour(220..=255), colour(150..=210), colour(0..=70)];
    let line_height = LETTER * 3 / 2;
    let side = text.columns * LETTER;
    let [left, top] = [(); 2].map(|()| random.random_range(LETTER..2 * LETTER));
    let background = |_, y| if text.has_title_bar && y < top + line_height { bar } else { paper };
    let mut small = RgbImage::from_fn(side, side, background);
    for (row, line) in (0..).zip(&text.lines) {
        for (column, letter) in (0..).zip(line.bytes()) {
            for (x, y) in inked_pixels(letter) {
                small.put_pixel(left + column * LETTER + x, top + row * line_height + y, ink);
            }
        }
    }
    imageops::resize(&small, SIDE, SIDE, imageops::FilterType::Triangle)
}

/// A glyph has a byte for each row, whose lowest bit is the leftmost pixel.
fn inked_pixels(letter: u8) -> impl Iterator<Item = (u32, u32)> {
    let glyph = BASIC_LEGACY[usize::from(letter)];
    let pixels = (0..LETTER).flat_map(|y| (0..LETTER).map(move |x| (x, y)));
    pixels.filter(move |&(x, y)| (glyph[y as usize] >> x) & 1 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_letter_is_upright_and_not_mirrored() {
        let pixels = Vec::from_iter(inked_pixels(b'L'));
        assert!(pixels.contains(&(1, 0)) && pixels.contains(&(6, 6)));
        assert!(!pixels.contains(&(6, 0)));
    }

    #[test]
    fn every_document_has_room_for_its_dark_text() {
        let is_ink = |pixel: &Rgb<u8>| pixel[0] < 128;
        for number in 0..200 {
            let Document { picture, .. } = Document::new(number);
            assert!(picture.pixels().any(is_ink), "{number}");
            let mut edge = (0..SIDE).flat_map(|along| [(along, SIDE - 1), (SIDE - 1, along)]);
            assert!(!edge.any(|pixel| is_ink(&picture[pixel])), "{number}");
        }
    }
}
