//! What the `image` crate leaves out of TIFF: pages after the first, inks, and scanners' JPEG colours.

use std::io::{BufReader, Cursor, Read, Seek, SeekFrom};

use image::codecs::tiff::TiffDecoder;
use image::error::DecodingError;
use image::metadata::Orientation;
use image::{ColorType, ImageDecoder, ImageError, ImageFormat, ImageResult};
use tiff::TiffError;
use tiff::decoder::ifd::Value;
use tiff::decoder::{Decoder, DecodingResult, Limits};
use tiff::tags::{ByteOrder, CompressionMethod, PhotometricInterpretation, Tag};

use super::profile::Inks;
use super::{MOST_PAGES, PictureError};

pub const RAW: &str = "a camera's raw file";

const SUB_DIRECTORIES: u16 = 330;
const DNG_VERSION: u16 = 50706;

/// The bits of `NewSubfileType` that mark a smaller copy of a page, and a mask.
const NOT_A_PAGE: u32 = 0b101;

/// A file's header, changed to lead to one of its pages.
#[derive(Clone)]
pub struct Page(Vec<u8>);

pub fn is_tiff(bytes: &[u8]) -> bool {
    [b"II*\0", b"MM\0*"].iter().any(|mark| bytes.starts_with(*mark)) || is_big(bytes)
}

/// BigTIFF has offsets of 64 bits.
fn is_big(bytes: &[u8]) -> bool {
    [b"II+\0", b"MM\0+"].iter().any(|mark| bytes.starts_with(*mark))
}

/// The file's pages, without thumbnails and masks. If it has only those, the first stands in.
pub fn pages(bytes: &[u8]) -> Result<Vec<Page>, PictureError> {
    let mut file = Decoder::new(Cursor::new(bytes)).map_err(damaged)?;
    let mut pages = Vec::new();
    let mut copies = Vec::new();
    let mut next = file.ifd_pointer();
    let mut bytes_read = 0;
    while let Some(pointer) = next {
        let directory = file.read_directory(pointer).map_err(damaged)?;
        bytes_read += file.inner().position() - pointer.0;
        if bytes_read > bytes.len() as u64 {
            return Err(PictureError::Damaged("its pages overlap, or lead in a circle"));
        }
        let kind = file.read_directory_tags(&directory).find_tag_unsigned(Tag::NewSubfileType);
        let is_page = kind.map_err(damaged)?.is_none_or(|bits: u32| bits & NOT_A_PAGE == 0);
        // A raw file begins with a thumbnail, and keeps the sensor's data below that.
        let has = |tag| directory.contains(Tag::from_u16_exhaustive(tag));
        let is_canons = bytes.get(8..11) == Some(b"CR\x02");
        if has(DNG_VERSION) || is_canons || pages.is_empty() && !is_page && has(SUB_DIRECTORIES) {
            return Err(PictureError::OtherFormat(RAW));
        }
        let page = Page::at(pointer.0, bytes, file.byte_order());
        if is_page {
            pages.push(page)
        } else {
            copies.push(page)
        }
        if pages.len() + copies.len() > MOST_PAGES {
            return Err(PictureError::Pages(MOST_PAGES));
        }
        next = directory.next();
    }
    copies.truncate(1);
    Ok(if pages.is_empty() { copies } else { pages })
}

impl Page {
    fn at(offset: u64, bytes: &[u8], order: ByteOrder) -> Self {
        // The header's second half is the offset of the first page.
        let half = if is_big(bytes) { 8 } else { 4 };
        let offset = match order {
            ByteOrder::LittleEndian => &offset.to_le_bytes()[..half],
            ByteOrder::BigEndian => &offset.to_be_bytes()[8 - half..],
        };
        Self([&bytes[..half], offset].concat())
    }

    fn reader<'a>(&'a self, bytes: &'a [u8]) -> BufReader<WithHeader<'a>> {
        BufReader::new(WithHeader { header: &self.0, file: Cursor::new(bytes) })
    }

    /// `None` if the page is not in CMYK. Its size has been checked.
    pub fn inks(&self, bytes: &[u8]) -> Option<Inks> {
        let mut page = Decoder::new(self.reader(bytes)).ok()?.with_limits(Limits::unlimited());
        let tiff::ColorType::CMYK(_) = page.colortype().ok()? else { return None };
        let (width, height) = page.dimensions().ok()?;
        let inks = match page.read_image().ok()? {
            DecodingResult::U8(inks) => inks,
            DecodingResult::U16(inks) => inks.iter().map(|ink| (ink >> 8) as u8).collect(),
            _ => return None,
        };
        Inks::from_raw(width, height, inks)
    }

    /// How many times as high as wide a pixel is, if that is more than once, as in a standard fax.
    pub fn pixel_height(&self, bytes: &[u8]) -> Option<u32> {
        let mut page = Decoder::new(self.reader(bytes)).ok()?;
        let mut resolution = |tag| match page.get_tag(tag).ok()? {
            Value::Rational(dots, inches) => Some(f64::from(dots) / f64::from(inches)),
            _ => None,
        };
        let height = (resolution(Tag::XResolution)? / resolution(Tag::YResolution)?).round();
        (2.0..=4.0).contains(&height).then_some(height as u32)
    }

    pub fn decoder<'a>(
        &'a self,
        bytes: &'a [u8],
    ) -> Result<Box<dyn ImageDecoder + 'a>, PictureError> {
        let mut page = Decoder::new(self.reader(bytes)).map_err(damaged)?;
        let mut tag = |tag| page.find_tag_unsigned::<u16>(tag).map_err(damaged);
        let compression = tag(Tag::Compression)?.and_then(CompressionMethod::from_u16);
        let colours =
            tag(Tag::PhotometricInterpretation)?.and_then(PhotometricInterpretation::from_u16);
        let orientation =
            tag(Tag::Orientation)?.and_then(|code| Orientation::from_exif(code as u8));
        let is_interleaved = tag(Tag::PlanarConfiguration)? != Some(2);
        let unreadable = match (compression, colours) {
            (Some(CompressionMethod::Huffman | CompressionMethod::Fax3), _) => {
                "a TIFF file with Group 3 fax compression"
            }
            (Some(CompressionMethod::JPEG), _) => {
                "a TIFF file with the old kind of JPEG compression"
            }
            (_, Some(PhotometricInterpretation::RGBPalette)) => "a TIFF file with a palette",
            (Some(CompressionMethod::ModernJPEG), Some(PhotometricInterpretation::YCbCr))
                if is_interleaved && page.colortype().ok() == Some(tiff::ColorType::YCbCr(8)) =>
            {
                let dimensions = page.dimensions().map_err(damaged)?;
                return Ok(Box::new(YCbCr { page, dimensions, orientation }));
            }
            _ => match TiffDecoder::new(self.reader(bytes)) {
                Err(ImageError::Unsupported(_)) => "a TIFF file of a rare colour type",
                decoder => return Ok(Box::new(decoder?)),
            },
        };
        Err(PictureError::OtherFormat(unreadable))
    }
}

/// A file, read as if it began with another header.
struct WithHeader<'a> {
    header: &'a [u8],
    file: Cursor<&'a [u8]>,
}

impl Read for WithHeader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let replaced = self.header.get(self.file.position() as usize..).unwrap_or_default();
        let count = self.file.read(buffer)?;
        let overlap = count.min(replaced.len());
        buffer[..overlap].copy_from_slice(&replaced[..overlap]);
        Ok(count)
    }
}

impl Seek for WithHeader<'_> {
    fn seek(&mut self, to: SeekFrom) -> std::io::Result<u64> {
        self.file.seek(to)
    }
}

/// A page of brightness and two colour differences, as JPEG stores them.
struct YCbCr<'a> {
    page: Decoder<BufReader<WithHeader<'a>>>,
    dimensions: (u32, u32),
    orientation: Option<Orientation>,
}

impl ImageDecoder for YCbCr<'_> {
    fn dimensions(&self) -> (u32, u32) {
        self.dimensions
    }

    fn color_type(&self) -> ColorType {
        ColorType::Rgb8
    }

    fn orientation(&mut self) -> ImageResult<Orientation> {
        Ok(self.orientation.unwrap_or(Orientation::NoTransforms))
    }

    fn icc_profile(&mut self) -> ImageResult<Option<Vec<u8>>> {
        Ok(self.page.get_tag_u8_vec(Tag::IccProfile).ok())
    }

    fn read_image(mut self, buffer: &mut [u8]) -> ImageResult<()> {
        self.page.read_image_bytes(buffer).map_err(damaged)?;
        for pixel in buffer.as_chunks_mut::<3>().0 {
            let [brightness, blue, red] = pixel.map(f32::from);
            let blue = blue - 128.0;
            let red = red - 128.0;
            // The factors are those of ITU-T T.871.
            let changes = [1.402 * red, -0.344_136 * blue - 0.714_136 * red, 1.772 * blue];
            *pixel = changes.map(|change| (brightness + change).round() as u8);
        }
        Ok(())
    }

    fn read_image_boxed(self: Box<Self>, buffer: &mut [u8]) -> ImageResult<()> {
        // The box's own `read_image` would lead back here.
        (*self).read_image(buffer)
    }
}

fn damaged(cause: TiffError) -> ImageError {
    ImageError::Decoding(DecodingError::new(ImageFormat::Tiff.into(), cause))
}
