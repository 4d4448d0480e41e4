//! Gets the files that a request's image URLs stand for.

mod address;
mod data_url;
mod fetch;

use url::Url;

use super::Settings;
use super::error::ApiError;
use crate::prompt::ImageFile;
pub use fetch::Fetcher;

const LONGEST_URL: usize = 32 << 10;

/// A request's images together may have this many times `--max-input-pixels`.
const LARGEST_IMAGES: u64 = 4;

pub struct Image {
    /// Where it is in the request.
    param: String,
    /// Set while the image has yet to be fetched, and `bytes` is empty.
    url: Option<Url>,
    bytes: Vec<u8>,
}

impl Image {
    pub fn new(url: &str, param: String) -> Result<Self, ApiError> {
        let refuse = |cause: &dyn std::fmt::Display| ApiError::invalid(&param, cause);
        let (scheme, rest) = url.trim_start().split_once(':').unwrap_or_default();
        let is = |name| scheme.eq_ignore_ascii_case(name);
        let (url, bytes) = if is("data") {
            (None, data_url::decode(rest).map_err(|error| refuse(&error))?)
        } else if !is("http") && !is("https") {
            return Err(refuse(
                &"it must be an http or https URL, or like data:image/jpeg;base64,...",
            ));
        } else if url.len() > LONGEST_URL {
            return Err(refuse(&format!("the URL is longer than {LONGEST_URL} bytes")));
        } else {
            (Some(Url::parse(url).map_err(|error| refuse(&error))?), Vec::new())
        };
        Ok(Self { param, url, bytes })
    }

    pub fn needs_child(&self) -> bool {
        ImageFile::needs_child(&self.bytes)
    }
}

/// Splits each image into its pages, and checks the limits. Only headers are read.
pub fn open(images: Vec<Image>, limits: &Settings) -> Result<Vec<Vec<ImageFile>>, ApiError> {
    let most_pixels = limits.max_input_pixels.saturating_mul(LARGEST_IMAGES);
    let mut opened = Vec::new();
    let mut count = 0;
    let mut pixels = 0;
    for Image { param, bytes, .. } in images {
        let unreadable =
            |cause| ApiError::invalid(&param, cause).logged_as("an image cannot be read");
        let pages = ImageFile::pages(bytes, limits.max_input_pixels).map_err(unreadable)?;
        count += pages.len();
        if count > limits.max_images {
            let cause = format!("each page is an image, and the limit is {}", limits.max_images);
            return Err(ApiError::past_limit(&param, cause));
        }
        let mut files = Vec::new();
        for page in pages {
            let file = page.map_err(unreadable)?;
            pixels += file.pixels;
            if pixels > most_pixels {
                let cause =
                    format!("the request's images have more than {most_pixels} pixels in all");
                return Err(ApiError::past_limit(&param, cause));
            }
            files.push(file);
        }
        opened.push(files);
    }
    Ok(opened)
}
