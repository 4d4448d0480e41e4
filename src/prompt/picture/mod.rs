//! Reads an image file as a viewer would show it.

#[cfg(test)]
mod tests;
mod tiff;

use std::io::Cursor;
use std::panic::{UnwindSafe, catch_unwind};
use std::sync::Arc;

use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits, RgbImage};

/// JPEG's own limit. The resizer's tables grow with a side, however thin the picture is.
const LONGEST_SIDE: u32 = 65_535;

#[derive(Debug, thiserror::Error)]
pub enum PictureError {
    #[error("it is not a JPEG, PNG, WebP, GIF, BMP or TIFF file")]
    Format,
    #[error("it is {0}, which this server does not read. Convert it to JPEG or PNG")]
    OtherFormat(&'static str),
    #[error("it is {0} x {1}. The limits are {2} pixels, and 1 to {LONGEST_SIDE} a side")]
    Size(u32, u32, u64),
    #[error("one side is more than {0} times the other, which this model cannot read")]
    TooThin(u32),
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

/// A file, or one page of a TIFF file, whose header is sound and within the limits.
#[derive(Clone)]
pub struct ImageFile {
    pub pixels: u64,
    /// Its width and height before it is turned upright.
    pub stored_size: (u32, u32),
    pub unpacked_bytes: u64,
    bytes: Arc<Vec<u8>>,
    page: Option<tiff::Page>,
}

impl ImageFile {
    /// Above a 108-megapixel phone camera.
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
        if bytes.starts_with(b"\xff\xd8\xff") && !jpeg_has_end(&bytes) {
            return Err(PictureError::CutShort);
        }
        let pages = match tiff::is_tiff(&bytes) {
            true => guarded(|| tiff::pages(&bytes))?.into_iter().map(Some).collect(),
            false => vec![None],
        };
        let bytes = Arc::new(bytes);
        let open = move |page| guarded(|| Self::read_header(bytes.clone(), page, most_pixels));
        Ok(pages.into_iter().map(open))
    }

    fn read_header(
        bytes: Arc<Vec<u8>>,
        page: Option<tiff::Page>,
        most_pixels: u64,
    ) -> Result<Self, PictureError> {
        let header = decoder(&bytes, page.as_ref())?;
        let (width, height) = header.dimensions();
        let unpacked_bytes = header.total_bytes();
        drop(header);
        let pixels = u64::from(width) * u64::from(height);
        let sides_fit = [width, height].iter().all(|side| (1..=LONGEST_SIDE).contains(side));
        if !sides_fit || pixels > most_pixels {
            return Err(PictureError::Size(width, height, most_pixels));
        }
        Ok(Self { pixels, stored_size: (width, height), unpacked_bytes, bytes, page })
    }

    /// Turns the picture upright, and blends transparent parts onto white.
    pub fn unpack(&self) -> Result<RgbImage, PictureError> {
        // Most allocations end the process if they fail, and the rest look like a damaged file.
        self.check_memory()?;
        guarded(|| self.unpack_unguarded()).or_else(|fault| self.check_memory().and(Err(fault)))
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
        let mut decoder = decoder(&self.bytes, self.page.as_ref())?;
        if self.bytes.starts_with(b"GIF") {
            // A frame has a size of its own, which the header does not limit.
            let mut limits = Limits::default();
            limits.max_alloc = Some(2 * self.unpacked_bytes);
            decoder.set_limits(limits)?;
        }
        let orientation = orientation(&mut decoder)?;
        let mut picture = DynamicImage::from_decoder(decoder)?;
        picture.apply_orientation(orientation);
        if !picture.has_alpha() {
            return Ok(picture.into_rgb8());
        }
        let picture = picture.into_rgba8();
        Ok(RgbImage::from_fn(picture.width(), picture.height(), |x, y| {
            let [red, green, blue, alpha] = picture[(x, y)].0.map(u32::from);
            let over_white =
                |colour: u32| ((colour * alpha + 255 * (255 - alpha) + 127) / 255) as u8;
            [red, green, blue].map(over_white).into()
        }))
    }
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
    page: Option<&'a tiff::Page>,
) -> Result<Box<dyn ImageDecoder + 'a>, PictureError> {
    if let Some(page) = page {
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
    let start = &bytes[..bytes.len().min(1024)];
    let marks = [
        ("ftypavi", "AVIF"),
        ("ftyphei", "HEIC"),
        ("ftypmif1", "HEIC"),
        ("%PDF-", "a PDF"),
        ("<html", "a web page"),
        ("<!DOCTYPE html", "a web page"),
        ("<svg", "SVG"),
    ];
    let has =
        |mark: &str| start.windows(mark.len()).any(|at| at.eq_ignore_ascii_case(mark.as_bytes()));
    marks.into_iter().find(|(mark, _)| has(mark)).map(|(_, name)| name)
}

/// Whether a JPEG file has its end marker. The image decoder would paint a missing part grey.
/// Segments are stepped over, because a thumbnail in one has its own end marker. Checking the last
/// bytes would not do, because other data may follow the marker.
fn jpeg_has_end(mut bytes: &[u8]) -> bool {
    loop {
        let skip = match *bytes {
            [] => return false,
            [0xff, 0xd9, ..] => return true,
            [0xff, 0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => {
                2 + usize::from(u16::from_be_bytes([high, low]))
            }
            _ => 1,
        };
        bytes = bytes.get(skip..).unwrap_or_default();
    }
}
