//! What hayro would leave out of a PDF without a word, since it draws whatever it can.

use std::io::ErrorKind;

use flate2::read::DeflateDecoder;
use hayro::hayro_interpret::font::{Glyph, GlyphRun};
use hayro::hayro_interpret::hayro_cmap::BfString;
use hayro::hayro_interpret::util::RectExt;
use hayro::hayro_interpret::{
    BlendMode, ClipPath, Context, Device, DrawMode, DrawProps, Image, ImageDrawProps,
    InterpreterCache, InterpreterSettings, SoftMask, interpret_page,
};
use hayro::hayro_syntax::object::{self, Array, Dict, Name, Stream};
use hayro::hayro_syntax::page::Page;
use hayro::hayro_syntax::{Filter, Pdf};
use hayro::kurbo::{Affine, BezPath};

use super::Fault;

/// The annotations that write on a page. Links, and the icons of notes, add nothing to read.
const MARKUP: &str =
    "FreeText Highlight Underline Squiggly StrikeOut Ink Line PolyLine Polygon Square Circle";

/// An annotation's flags Hidden and NoView.
const UNSEEN: u32 = 2 | 32;

const ZLIB_HEADER_BYTES: usize = 2;

pub fn check_file(pdf: &Pdf) -> Result<(), Fault> {
    // Each revision has an end of its own, and some files are padded after the last.
    let last = |mark: &[u8]| pdf.data().as_ref().windows(mark.len()).rposition(|at| at == mark);
    if last(b"%%EOF").max(last(b"startxref")) < last(b" 0 obj") {
        return Err(Fault::CutShort);
    }
    let catalog = catalog(pdf);
    let count = catalog.get::<Dict>("Pages").and_then(|pages| pages.get::<usize>("Count"));
    if count > Some(pdf.pages().len()) {
        return Err(Fault::Damaged);
    }
    // The pages of such an XFA form only ask for another viewer.
    if catalog.get("NeedsRendering") == Some(true) { Err(Fault::Form) } else { Ok(()) }
}

pub fn check_page(pdf: &Pdf, page: &Page) -> Result<(), Fault> {
    let parts = page.raw().get::<Array>("Contents").unwrap_or_default();
    if parts.filter_iter().chain(page.raw().get("Contents")).any(is_corrupt) {
        return Err(Fault::Damaged);
    }
    let form = catalog(pdf).get::<Dict>("AcroForm").unwrap_or_default();
    let viewer_redraws = form.get("NeedAppearances") == Some(true);
    let annotations = page.raw().get::<Array>("Annots").unwrap_or_default();
    annotations.filter_iter().try_for_each(|annotation| check_drawn(annotation, viewer_redraws))
}

fn catalog(pdf: &Pdf) -> Dict<'_> {
    pdf.xref().get(pdf.xref().root_id()).unwrap_or_default()
}

/// Many sound files end a stream carelessly, so its end and its checksum do not count.
fn is_corrupt(contents: Stream) -> bool {
    let data = contents.raw_data();
    let mut inflated = DeflateDecoder::new(data.get(ZLIB_HEADER_BYTES..).unwrap_or_default());
    matches!(contents.filters()[..], [Filter::FlateDecode])
        && std::io::copy(&mut inflated, &mut std::io::sink())
            .is_err_and(|error| error.kind() != ErrorKind::UnexpectedEof)
}

/// Some programs fill in a form or mark a page, and leave the drawing to the viewer.
fn check_drawn(annotation: Dict, viewer_redraws: bool) -> Result<(), Fault> {
    if annotation.get::<u32>("F").is_some_and(|flags| flags & UNSEEN != 0) {
        return Ok(());
    }
    let Some(drawings) = annotation.get::<Dict>("AP") else {
        let kind = annotation.get::<Name>("Subtype");
        return match kind.is_some_and(|kind| MARKUP.split(' ').any(|name| name == kind.as_str())) {
            true => Err(Fault::Markup),
            false if is_filled(&annotation) => Err(Fault::Form),
            false => Ok(()),
        };
    };
    let has_text = || {
        let drawing = drawings.get::<Stream>("N").and_then(|drawing| drawing.decoded().ok());
        drawing.unwrap_or_default().windows(2).any(|at| matches!(at, b"Tj" | b"TJ" | b"Do"))
    };
    if viewer_redraws && is_filled(&annotation) && !has_text() { Err(Fault::Form) } else { Ok(()) }
}

fn is_filled(field: &Dict) -> bool {
    let value = field.get("V").or_else(|| field.get::<Dict>("Parent")?.get("V"));
    // The two highest bytes are those of a byte-order mark.
    let is_letter = |byte: &u8| (b'!'..0xfe).contains(byte);
    value.is_some_and(|text: object::String| text.as_bytes().iter().any(is_letter))
}

/// The fonts that stand in for missing ones have only the letters of western Europe.
pub fn has_blank_letters(page: &Page) -> bool {
    let (cache, settings) = (InterpreterCache::new(), InterpreterSettings::default());
    let area = page.intersected_crop_box().to_kurbo();
    let mut context = Context::new(Affine::IDENTITY, area, &cache, page.xref(), settings);
    let mut finder = BlankLetters { is_found: false };
    interpret_page(page, &mut context, &mut finder);
    finder.is_found
}

struct BlankLetters {
    is_found: bool,
}

fn is_blank_letter(glyph: &Glyph) -> bool {
    let is_letter = match glyph.as_unicode() {
        Some(BfString::Char(letter)) => letter.is_alphanumeric(),
        Some(BfString::String(letters)) => letters.contains(char::is_alphanumeric),
        // A code of two bytes is no control character.
        None => glyph.char_code() > u8::MAX.into(),
    };
    is_letter && matches!(glyph, Glyph::Outline(glyph) if glyph.outline().is_empty())
}

impl Device<'_> for BlankLetters {
    fn draw_glyph_run(&mut self, run: &GlyphRun, _: DrawProps, mode: &DrawMode) {
        // A scan's recognised text is invisible.
        self.is_found |= !matches!(mode, DrawMode::Invisible)
            && run.glyphs().iter().any(|glyph| is_blank_letter(glyph));
    }

    fn draw_path(&mut self, _: &BezPath, _: DrawProps, _: &DrawMode) {}
    fn draw_image(&mut self, _: Image, _: ImageDrawProps) {}
    fn push_clip_path(&mut self, _: &ClipPath) {}
    fn pop_clip(&mut self) {}
    fn push_transparency_group(
        &mut self,
        _: f32,
        _: Option<SoftMask>,
        _: BlendMode,
        _: bool,
        _: bool,
    ) {
    }
    fn pop_transparency_group(&mut self) {}
}
