//! The one step from a file's bytes to its pages, as upright sRGB pixels.

mod child;
mod heic;
mod jpeg;
mod pdf;
mod profile;
#[cfg(test)]
mod tests;
mod tiff;

use std::io::Cursor;
use std::panic::{UnwindSafe, catch_unwind};
use std::sync::Arc;

use image::imageops::FilterType;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits, RgbImage};

use super::layouts::Size;
use child::Job;
pub use child::serve_parent;
use heic::is_heic;
pub use pdf::is_pdf;
use profile::Profile;

const MOST_PAGES: usize = 4096;

/// A PDF's page is drawn with no more pixels.
const MOST_DRAWN_PIXELS: f64 = 32e6;

/// Only so small a page is stretched to make its pixels square, since the limits do not count that.
const MOST_FAX_PIXELS: u64 = 5_000_000;

/// Each side of a phone's largest photos is divided by this as they are decoded.
const REDUCTION: u32 = 4;

/// JPEG's own limit. The resizer's tables grow with a side, however thin the picture is.
const LONGEST_SIDE: u32 = 65_535;

#[derive(Debug, thiserror::Error)]
pub enum PictureError {
    #[error("it is not a JPEG, PNG, WebP, GIF, BMP, TIFF, HEIC or PDF file")]
    Format,
    #[error("it is {0}, which this server does not read. Convert it to JPEG or PNG")]
    OtherFormat(&'static str),
    #[error("it is {0} x {1}. The limits are {2} pixels, and 1 to {LONGEST_SIDE} a side")]
    Size(u32, u32, u64),
    #[error("one side is more than {0} times the other, which this model cannot read")]
    TooThin(u32),
    #[error("it is too long for this model to read. Cut it into parts, or send it at `detail` low")]
    TooLong,
    /// In the child process's words.
    #[error("{0}")]
    Refused(String),
    #[error("the process that reads PDF and HEIC files cannot be started: {0}")]
    NoChild(std::io::Error),
    #[error("the JPEG file is cut short")]
    CutShort,
    #[error("it has more pages than the {0} that can be read here")]
    Pages(usize),
    #[error("there is not enough memory to unpack it now")]
    OutOfMemory,
    #[error("it cannot be read: {0}")]
    Damaged(&'static str),
    #[error("it cannot be read: {0}")]
    Unreadable(#[from] ImageError),
}

/// A file, or one page of a TIFF or PDF file, whose header is sound and within the limits.
#[derive(Clone)]
pub struct ImageFile {
    /// As many as are unpacked.
    pub pixels: u64,
    /// Its width and height before it is turned upright.
    pub stored_size: (u32, u32),
    pub unpacked_bytes: u64,
    bytes: Arc<Vec<u8>>,
    source: Source,
    /// Whether it has more than [`ImageFile::MOST_PIXELS`], and so is decoded at a smaller size.
    is_reduced: bool,
}

#[derive(Clone)]
enum Source {
    Whole,
    Heic(Size),
    Tiff(tiff::Page),
    /// A page's index, and its nominal size.
    Pdf(usize, Size),
}

impl ImageFile {
    /// Above a 108-megapixel phone camera. A JPEG or HEIC file that has more counts as half, which lets
    /// in a 200-megapixel one.
    pub const MOST_PIXELS: u64 = 128_000_000;

    /// A file that has to be one picture.
    pub fn open(bytes: Vec<u8>, most_pixels: u64) -> Result<Self, PictureError> {
        let mut pages = Self::pages(bytes, most_pixels)?;
        match (pages.next(), pages.len()) {
            (Some(only), 0) => only,
            _ => Err(PictureError::Pages(1)),
        }
    }

    /// The file's pages, of which there is at least one. An animation counts as its first frame.
    pub fn pages(
        bytes: Vec<u8>,
        most_pixels: u64,
    ) -> Result<impl ExactSizeIterator<Item = Result<Self, PictureError>>, PictureError> {
        if jpeg::is_jpeg(&bytes) && !jpeg::has_end(&bytes) {
            return Err(PictureError::CutShort);
        }
        let sources = if tiff::is_tiff(&bytes) {
            guarded(|| tiff::pages(&bytes))?.into_iter().map(Source::Tiff).collect()
        } else if is_pdf(&bytes) {
            let sizes = Job::ListPdf.sizes(&bytes)?;
            (0..).zip(sizes).map(|(index, size)| Source::Pdf(index, size)).collect()
        } else if is_heic(&bytes) {
            Job::MeasureHeic.sizes(&bytes)?.into_iter().map(Source::Heic).collect()
        } else {
            vec![Source::Whole]
        };
        let bytes = Arc::new(bytes);
        let open = move |source| guarded(|| Self::read_header(bytes.clone(), source, most_pixels));
        Ok(sources.into_iter().map(open))
    }

    fn read_header(
        bytes: Arc<Vec<u8>>,
        source: Source,
        most_pixels: u64,
    ) -> Result<Self, PictureError> {
        let area = |(width, height): Size| u64::from(width) * u64::from(height);
        if let Source::Pdf(_, stored_size) = source {
            let pixels = area(drawn_size(stored_size, 1.0));
            let unpacked_bytes = 4 * pixels;
            return Ok(Self {
                pixels,
                stored_size,
                unpacked_bytes,
                bytes,
                source,
                is_reduced: false,
            });
        }
        let (stored_size @ (width, height), mut unpacked_bytes) = match source {
            Source::Heic(size) => (size, 4 * area(size)),
            _ => decoder(&bytes, &source)
                .map(|header| (header.dimensions(), header.total_bytes()))?,
        };
        let mut pixels = area(stored_size);
        let is_reduced = (jpeg::is_jpeg(&bytes) || is_heic(&bytes)) && pixels > Self::MOST_PIXELS;
        let sides_fit = [width, height].iter().all(|side| (1..=LONGEST_SIDE).contains(side));
        if !sides_fit || pixels >> u8::from(is_reduced) > most_pixels {
            return Err(PictureError::Size(width, height, most_pixels));
        }
        if is_reduced {
            pixels /= u64::from(REDUCTION.pow(2));
            // A progressive JPEG file's coefficients are still held whole.
            unpacked_bytes /= 2;
        }
        Ok(Self { pixels, stored_size, unpacked_bytes, bytes, source, is_reduced })
    }

    /// Whether even the file's header is read in a child process, which may take seconds.
    pub fn needs_child(bytes: &[u8]) -> bool {
        is_pdf(bytes) || is_heic(bytes)
    }

    /// For a page that has no pixels of its own, the size that a viewer might show it at.
    pub fn nominal_size(&self) -> Option<Size> {
        if let Source::Pdf(_, size) = self.source { Some(size) } else { None }
    }

    pub fn unpack(&self) -> Result<RgbImage, PictureError> {
        self.unpack_at(1.0)
    }

    /// Turns the picture upright, and blends transparent parts onto white. `scale` applies only to a
    /// nominal size.
    pub fn unpack_at(&self, scale: f64) -> Result<RgbImage, PictureError> {
        let job = match self.source {
            Source::Pdf(page, size) => Job::DrawPdf { page, size: drawn_size(size, scale) },
            Source::Heic(_) => {
                Job::DecodeHeic { reduction: if self.is_reduced { REDUCTION } else { 1 } }
            }
            Source::Whole | Source::Tiff(_) => {
                // Most allocations end the process if they fail, and the rest look like damage.
                self.check_memory()?;
                return guarded(|| self.unpack_unguarded())
                    .or_else(|fault| self.check_memory().and(Err(fault)));
            }
        };
        job.picture(&self.bytes)
    }

    /// There must be room for the picture, and for a turned or converted copy.
    fn check_memory(&self) -> Result<(), PictureError> {
        let bytes = 2 * self.unpacked_bytes.max(4 * self.pixels);
        let mut room = Vec::<u8>::new();
        room.try_reserve_exact(bytes as usize).map_err(|_| PictureError::OutOfMemory)?;
        // The compiler would drop an allocation that nothing uses.
        std::hint::black_box(room);
        Ok(())
    }

    fn unpack_unguarded(&self) -> Result<RgbImage, PictureError> {
        let mut decoder = decoder(&self.bytes, &self.source)?;
        // It is read first, since the TIFF decoder's limits would hide a large one in a small picture.
        let profile = decoder.icc_profile().ok().flatten().and_then(|icc| Profile::parse(&icc));
        let mut limits = Limits::default();
        if let Source::Tiff(_) = self.source {
            // The decoder's own limit is below ours.
            limits.max_alloc = limits.max_alloc.map(|most| most + 2 * self.unpacked_bytes);
            decoder.set_limits(limits)?;
        } else if self.bytes.starts_with(b"GIF") {
            // A frame has a size of its own, which the header does not limit.
            limits.max_alloc = Some(2 * self.unpacked_bytes);
            decoder.set_limits(limits)?;
        }
        let orientation = orientation(&mut decoder)?;
        let mut picture = match profile.as_ref().and_then(|profile| self.printed(profile)) {
            Some(printed) => printed.into(),
            None if self.is_reduced => jpeg::reduced(&self.bytes)?.into(),
            None => DynamicImage::from_decoder(decoder)?,
        };
        if let Source::Tiff(page) = &self.source
            && let Some(times) = page.pixel_height(&self.bytes)
            && self.pixels <= MOST_FAX_PIXELS
        {
            let (width, height) = self.stored_size;
            picture = picture.resize_exact(width, height * times, FilterType::Nearest);
        }
        picture.apply_orientation(orientation);
        let mut picture = over_white(picture);
        profile.and_then(|profile| profile.convert_to_srgb(&mut picture));
        Ok(picture)
    }

    /// The picture as its inks look on paper, if it is in CMYK and the profile is for that.
    fn printed(&self, profile: &Profile) -> Option<RgbImage> {
        profile.print(&match &self.source {
            _ if !profile.is_for_inks() || self.is_reduced => None,
            Source::Tiff(page) => page.inks(&self.bytes),
            _ => jpeg::inks(&self.bytes),
        }?)
    }
}

fn over_white(picture: DynamicImage) -> RgbImage {
    if !picture.has_alpha() {
        return picture.into_rgb8();
    }
    let picture = picture.into_rgba8();
    RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
        let [red, green, blue, alpha] = picture[(x, y)].0.map(u32::from);
        let blend = |colour: u32| ((colour * alpha + 255 * (255 - alpha) + 127) / 255) as u8;
        [red, green, blue].map(blend).into()
    })
}

/// A nominal size times `scale`, or less if that is past a limit.
fn drawn_size((width, height): Size, scale: f64) -> Size {
    let [width, height] = [width, height].map(f64::from);
    let scale = scale
        .min((MOST_DRAWN_PIXELS / (width * height)).sqrt())
        .min(f64::from(LONGEST_SIDE / 2) / width.max(height));
    [width, height].map(|side| ((side * scale).round() as u32).max(1)).into()
}

pub fn unpack_picture(bytes: &[u8]) -> Result<RgbImage, PictureError> {
    ImageFile::open(bytes.into(), ImageFile::MOST_PIXELS)?.unpack()
}

/// Image decoders panic on some files, so a panic is reported as a damaged file.
fn guarded<T>(
    work: impl FnOnce() -> Result<T, PictureError> + UnwindSafe,
) -> Result<T, PictureError> {
    let cause = "its layout is not one that is read here. Convert it to JPEG or PNG";
    catch_unwind(work).unwrap_or(Err(PictureError::Damaged(cause)))
}

fn orientation(decoder: &mut impl ImageDecoder) -> Result<Orientation, PictureError> {
    // Some programs copy JPEG's `Exif` prefix into other formats, whose decoders do not expect it.
    let exif = decoder.exif_metadata().ok().flatten().unwrap_or_default();
    match exif.strip_prefix(b"Exif\0\0").and_then(Orientation::from_exif_chunk) {
        Some(prefixed) => Ok(prefixed),
        None => Ok(decoder.orientation()?),
    }
}

fn decoder<'a>(
    bytes: &'a [u8],
    source: &'a Source,
) -> Result<Box<dyn ImageDecoder + 'a>, PictureError> {
    if let Source::Tiff(page) = source {
        return page.decoder(bytes);
    }
    let format = image::guess_format(bytes).ok().filter(|format| format.reading_enabled());
    let format = format.ok_or_else(|| {
        other_format(bytes).map_or(PictureError::Format, PictureError::OtherFormat)
    })?;
    Ok(Box::new(ImageReader::with_format(Cursor::new(bytes), format).into_decoder()?))
}

/// What people often send in place of a picture that we read.
fn other_format(bytes: &[u8]) -> Option<&'static str> {
    match bytes {
        [0xff, 0x0a, ..] => return Some("JPEG XL"),
        // Olympus's and Panasonic's.
        [b'I', b'I', b'R' | b'U', ..] => return Some(tiff::RAW),
        _ => {}
    }
    let start = &bytes[..bytes.len().min(1024)];
    let marks = [
        ("ftypcrx", tiff::RAW),
        ("FUJIFILMCCD-RAW", tiff::RAW),
        ("ftypjxl", "JPEG XL"),
        ("ftypavi", "AVIF"),
        ("ftypmif1", "a HEIF file that is not HEIC"),
        ("<html", "a web page"),
        ("<!DOCTYPE html", "a web page"),
        ("<svg", "SVG"),
    ];
    let has =
        |mark: &str| start.windows(mark.len()).any(|at| at.eq_ignore_ascii_case(mark.as_bytes()));
    marks.into_iter().find(|(mark, _)| has(mark)).map(|(_, name)| name)
}
