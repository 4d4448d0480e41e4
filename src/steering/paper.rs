//! Tells print on paper from a photo. Fitted directions are learned on photos, and a model reads
//! worse under them.

use image::RgbImage;

/// The picture is cut into this many cells each way.
const CELLS: usize = 32;

/// The least shares of cells that show paper, and that show ink on it. Snow and sky have no ink.
const PAPER_CELLS: f32 = 0.8;
const INKED_CELLS: f32 = 0.1;

/// The least share of a cell that is blank, if it shows paper.
const BLANK_PIXELS: f32 = 0.3;

/// In levels of 255: a blank pixel is light and has little colour, and ink stands out from it.
const LIGHT: u8 = 190;
const MOST_COLOUR: u8 = 30;
const INK_CONTRAST: u8 = 64;

#[derive(Clone, Copy)]
struct Cell {
    pixels: u32,
    blank: u32,
    darkest: u8,
    lightest: u8,
}

pub fn looks_like_paper(picture: &RgbImage) -> bool {
    let mut cells = [Cell { pixels: 0, blank: 0, darkest: u8::MAX, lightest: 0 }; CELLS * CELLS];
    let place = |at: u32, length: u32| at as usize * CELLS / length as usize;
    for (x, y, pixel) in picture.enumerate_pixels() {
        let [red, green, blue] = pixel.0;
        let (low, high) = (red.min(green).min(blue), red.max(green).max(blue));
        let cell = &mut cells[place(y, picture.height()) * CELLS + place(x, picture.width())];
        cell.pixels += 1;
        cell.blank += u32::from(low >= LIGHT && high - low <= MOST_COLOUR);
        cell.darkest = cell.darkest.min(low);
        cell.lightest = cell.lightest.max(low);
    }
    let paper = cells.iter().filter(|cell| cell.blank as f32 > BLANK_PIXELS * cell.pixels as f32);
    let inked = paper.clone().filter(|cell| cell.lightest - cell.darkest >= INK_CONTRAST);
    let share = |count: usize| count as f32 / cells.len() as f32;
    share(paper.count()) >= PAPER_CELLS && share(inked.count()) >= INKED_CELLS
}
