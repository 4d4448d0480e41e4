//! PDF files. All but [`is_pdf`] runs in the child process.

use std::sync::{Arc, OnceLock};

use hayro::hayro_interpret::font::FontQuery;
use hayro::hayro_interpret::hayro_cmap::CidFamily;
use hayro::hayro_interpret::{InterpreterSettings, InterpreterWarning};
use hayro::hayro_syntax::object::{self, Array, Dict};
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
    #[error("the PDF has more than {MOST_PAGES} pages")]
    TooLong,
    #[error("a picture in the PDF cannot be decoded")]
    Picture,
    #[error("the PDF needs a font that it does not hold. Save it with its fonts embedded")]
    Font,
    #[error("the PDF's form has values that are not drawn in it. Print it to a new PDF")]
    Form,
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
    if has_undrawn_value(page) {
        return Err(Fault::Form);
    }
    let fault = Arc::new(OnceLock::new());
    let (of_warnings, of_fonts) = (fault.clone(), fault.clone());
    let usual = InterpreterSettings::default();
    let usual_font = usual.font_resolver.clone();
    let settings = InterpreterSettings {
        warning_sink: Arc::new(move |warning| {
            if let InterpreterWarning::ImageDecodeFailure = warning {
                let _ = of_warnings.set(Fault::Picture);
            }
        }),
        font_resolver: Arc::new(move |query| {
            if is_east_asian(query) {
                let _ = of_fonts.set(Fault::Font);
            }
            usual_font(query)
        }),
        ..usual
    };
    let (own_width, own_height) = page.render_dimensions();
    // The scaled size is rounded down, so a little more is asked for.
    let [x_scale, y_scale] = [(width, own_width), (height, own_height)]
        .map(|(pixels, points)| (pixels as f32 + 0.25) / points);
    let size = PixmapSettings { x_scale, y_scale, bg_color: WHITE };
    let drawn =
        hayro::render(page, &RenderCache::new(), &settings, &RenderSettings::default(), &size);
    if let Some(&fault) = fault.get() {
        return Err(fault);
    }
    let pixels = drawn.data().iter().flat_map(|pixel| [pixel.r, pixel.g, pixel.b]);
    RgbImage::from_raw(width, height, pixels.collect()).ok_or(Fault::Damaged)
}

/// The fonts that stand in for missing ones have no Chinese, Japanese or Korean letters.
fn is_east_asian(query: &FontQuery) -> bool {
    use CidFamily::{AdobeCNS1, AdobeGB1, AdobeJapan1, AdobeKorea1};
    let FontQuery::Fallback(font) = query else { return false };
    let family = font.character_collection.as_ref().map(|collection| &collection.family);
    matches!(family, Some(AdobeJapan1 | AdobeGB1 | AdobeCNS1 | AdobeKorea1))
}

/// Some programs fill in a form's text and leave it to the viewer to draw, which this one does not.
fn has_undrawn_value(page: &Page) -> bool {
    let is_undrawn = |field: Dict| {
        let value =
            |field: &Dict| field.get::<object::String>("V").map(|text| !text.as_bytes().is_empty());
        let is_filled = value(&field).or_else(|| value(&field.get("Parent")?));
        is_filled == Some(true) && !field.contains_key("AP")
    };
    page.raw().get::<Array>("Annots").is_some_and(|all| all.filter_iter::<Dict>().any(is_undrawn))
}
