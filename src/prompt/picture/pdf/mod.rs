//! PDF files. All but [`is_pdf`] runs in the child process.

mod omissions;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hayro::hayro_interpret::{InterpreterSettings, InterpreterWarning};
use hayro::hayro_syntax::page::Page;
use hayro::hayro_syntax::{LoadPdfError, Pdf};
use hayro::vello_cpu::color::palette::css::WHITE;
use hayro::{PixmapSettings, RenderCache, RenderSettings};
use image::RgbImage;

use super::MOST_PAGES;
use crate::prompt::layouts::Size;

/// A page's nominal size is at this many pixels to its unit, which makes 150 to the inch.
const PIXELS_TO_A_POINT: f32 = 150.0 / 72.0;

#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum Fault {
    #[error("the PDF is locked. Save a copy with no password")]
    Locked,
    #[error("the PDF is damaged")]
    Damaged,
    #[error("the PDF is cut short")]
    CutShort,
    #[error("the PDF has more than {MOST_PAGES} pages")]
    TooLong,
    #[error("a picture in the PDF cannot be decoded")]
    Picture,
    #[error("the PDF needs a font that it does not hold. Save it with its fonts embedded")]
    Font,
    #[error("the PDF's form has values that are not drawn in it. Print it to a new PDF")]
    Form,
    #[error("the PDF has notes or marks that are not drawn in it. Print it to a new PDF")]
    Markup,
}

/// Readers allow some bytes before the mark.
pub fn is_pdf(bytes: &[u8]) -> bool {
    let has_mark = bytes[..bytes.len().min(1024)].windows(5).any(|at| at == b"%PDF-");
    has_mark && image::guess_format(bytes).is_err()
}

fn open(file: Vec<u8>) -> Result<Pdf, Fault> {
    Pdf::new(file).map_err(|cause| match cause {
        LoadPdfError::Decryption(_) => Fault::Locked,
        LoadPdfError::Invalid => Fault::Damaged,
    })
}

/// The nominal size of each page, upright. There is at least one.
pub fn sizes(file: Vec<u8>) -> Result<Vec<Size>, Fault> {
    let pdf = open(file)?;
    omissions::check_file(&pdf)?;
    let pixels = |points: f32| ((points * PIXELS_TO_A_POINT) as u32).max(1);
    let size = |page: &Page| <[f32; 2]>::from(page.render_dimensions()).map(pixels).into();
    match pdf.pages().len() {
        0 => Err(Fault::Damaged),
        1..=MOST_PAGES => Ok(pdf.pages().iter().map(size).collect()),
        _ => Err(Fault::TooLong),
    }
}

/// A page with something missing is refused, since the model would answer as if that were all.
pub fn draw(file: Vec<u8>, index: usize, (width, height): Size) -> Result<RgbImage, Fault> {
    let pdf = open(file)?;
    let page = pdf.pages().get(index).ok_or(Fault::Damaged)?;
    omissions::check_page(&pdf, page)?;
    let [lacks_picture, lacks_font] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    let (of_warnings, of_fonts) = (lacks_picture.clone(), lacks_font.clone());
    let usual = InterpreterSettings::default();
    let stand_in = usual.font_resolver.clone();
    let settings = InterpreterSettings {
        warning_sink: Arc::new(move |warning| {
            if let InterpreterWarning::ImageDecodeFailure = warning {
                of_warnings.store(true, Relaxed);
            }
        }),
        font_resolver: Arc::new(move |query| {
            of_fonts.store(true, Relaxed);
            stand_in(query)
        }),
        ..usual
    };
    let (points_across, points_down) = page.render_dimensions();
    // The scaled size is rounded down, so a little more is asked for.
    let [x_scale, y_scale] = [(width, points_across), (height, points_down)]
        .map(|(pixels, points)| (pixels as f32 + 0.25) / points);
    let size = PixmapSettings { x_scale, y_scale, bg_color: WHITE };
    let drawn =
        hayro::render(page, &RenderCache::new(), &settings, &RenderSettings::default(), &size);
    if lacks_picture.load(Relaxed) {
        return Err(Fault::Picture);
    }
    if lacks_font.load(Relaxed) && omissions::has_blank_letters(page) {
        return Err(Fault::Font);
    }
    let pixels = drawn.data().iter().flat_map(|pixel| [pixel.r, pixel.g, pixel.b]);
    RgbImage::from_raw(width, height, pixels.collect()).ok_or(Fault::Damaged)
}
