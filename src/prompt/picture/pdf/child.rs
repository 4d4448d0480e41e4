//! The child process. It reads a PDF from its input, and writes its pages' sizes or one page's pixels.

use std::io::{Read, Write};
use std::process::ExitCode;
use std::sync::{Arc, OnceLock};

use hayro::hayro_interpret::font::FontQuery;
use hayro::hayro_interpret::hayro_cmap::CidFamily;
use hayro::hayro_interpret::{InterpreterSettings, InterpreterWarning};
use hayro::hayro_syntax::object::{self, Array, Dict};
use hayro::hayro_syntax::page::Page;
use hayro::hayro_syntax::{LoadPdfError, Pdf};
use hayro::vello_cpu::color::palette::css::WHITE;
use hayro::{PixmapSettings, RenderCache, RenderSettings};
use rlimit::Resource;

use super::{ARGUMENT, FIRST_CODE, Fault, MOST_PAGES};

/// Processor time, to list the pages and to draw one.
const SECONDS_TO_LIST: u64 = 5;
const SECONDS_TO_DRAW: u64 = 20;

const MOST_BYTES: u64 = 2 << 30;

/// `None` unless this process was started as the child.
pub fn serve_parent() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    arguments.next().filter(|first| first == ARGUMENT)?;
    let numbers = Vec::from_iter(arguments.filter_map(|number| number.to_str()?.parse().ok()));
    Some(match answer(&numbers) {
        Ok(()) => ExitCode::SUCCESS,
        Err(fault) => (FIRST_CODE as u8 + fault as u8).into(),
    })
}

fn answer(numbers: &[u32]) -> Result<(), Fault> {
    let seconds = if numbers.is_empty() { SECONDS_TO_LIST } else { SECONDS_TO_DRAW };
    for (resource, most) in
        [(Resource::CORE, 0), (Resource::CPU, seconds), (Resource::DATA, MOST_BYTES)]
    {
        // It fails only where the limit is lower already, or the system has none of this kind.
        let _ = resource.get().and_then(|(soft, hard)| resource.set(most.min(soft), hard));
    }
    let mut file = Vec::new();
    std::io::stdin().read_to_end(&mut file).or(Err(Fault::Damaged))?;
    let pdf = Pdf::new(file).map_err(|cause| match cause {
        LoadPdfError::Decryption(_) => Fault::Locked,
        LoadPdfError::Invalid => Fault::Damaged,
    })?;
    let pages = pdf.pages();
    let output = match *numbers {
        [page, width, height] => {
            draw(pages.get(page as usize).ok_or(Fault::Damaged)?, width, height)?
        }
        _ if pages.is_empty() => return Err(Fault::Damaged),
        _ if pages.len() > MOST_PAGES => return Err(Fault::TooLong),
        _ => serde_json::Value::from_iter(
            pages.iter().map(|page| <[f32; 2]>::from(page.render_dimensions())),
        )
        .to_string()
        .into(),
    };
    let mut out = std::io::stdout().lock();
    out.write_all(&output).and_then(|()| out.flush()).or(Err(Fault::Damaged))
}

/// A page with something missing is refused, since the model would answer as if that were all.
fn draw(page: &Page, width: u32, height: u32) -> Result<Vec<u8>, Fault> {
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
    match fault.get() {
        Some(&fault) => Err(fault),
        None => Ok(drawn.data().iter().flat_map(|pixel| [pixel.r, pixel.g, pixel.b]).collect()),
    }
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
