//! A request's body, within the limits on its size, time and nesting.

use std::io::{self, Read};
use std::time::{Duration, Instant};

use axum::body::{Body, HttpBody};
use axum::http::header::CONTENT_ENCODING;
use axum::http::{HeaderMap, StatusCode};
use flate2::read::{MultiGzDecoder, ZlibDecoder};
use futures_util::StreamExt;
use serde_json::{Map, Value};

use super::Settings;
use super::admission::Ticket;
use super::error::ApiError;

/// A body made of empty deflate blocks is slow to unpack, yet never reaches the limit on size. A
/// real body takes a tenth of this time.
const TIME_TO_UNPACK: Duration = Duration::from_secs(10);

/// Bytes that can be read only until a deadline.
struct Timed<'a>(&'a [u8], Instant);

impl Read for Timed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Self(bytes, deadline) = self;
        match Instant::now() < *deadline {
            true => bytes.read(buffer),
            false => Err(io::Error::other(format!("it takes more than {TIME_TO_UNPACK:?}"))),
        }
    }
}

#[derive(Clone, Copy)]
pub enum Compression {
    Gzip,
    Deflate,
}

impl Compression {
    pub fn of(headers: &HeaderMap) -> Result<Option<Self>, ApiError> {
        let name = headers.get(CONTENT_ENCODING).map(|name| name.as_bytes().to_ascii_lowercase());
        match &*name.unwrap_or_default() {
            b"" | b"identity" => Ok(None),
            b"gzip" | b"x-gzip" => Ok(Some(Self::Gzip)),
            b"deflate" => Ok(Some(Self::Deflate)),
            b"br" | b"zstd" | b"compress" => Err(ApiError::new(
                StatusCode::UNSUPPORTED_MEDIA_TYPE,
                "the body's `Content-Encoding` must be gzip or deflate",
            )),
            // Some clients put a character set here, and send plain JSON.
            _ => Ok(None),
        }
    }

    pub fn unpack(self, body: &[u8], limits: &Settings) -> Result<Vec<u8>, ApiError> {
        let body = Timed(body, Instant::now() + TIME_TO_UNPACK);
        let decoder: Box<dyn Read> = match self {
            Self::Gzip => Box::new(MultiGzDecoder::new(body)),
            Self::Deflate => Box::new(ZlibDecoder::new(body)),
        };
        let mut bytes = Vec::new();
        let read = decoder.take(limits.max_body_size.0.saturating_add(1)).read_to_end(&mut bytes);
        read.map_err(|error| refuse(format!("cannot be unpacked: {error}")))?;
        check_size(bytes.len() as u64, limits)?;
        Ok(bytes)
    }
}

pub async fn receive(
    body: Body,
    ticket: &mut Ticket,
    limits: &Settings,
) -> Result<Vec<u8>, ApiError> {
    let request_timeout = limits.request_timeout;
    check_size(body.size_hint().lower(), limits)?;
    let all = async {
        let mut chunks = body.into_data_stream();
        let mut bytes = Vec::new();
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| refuse(format!("cannot be read: {error}")))?;
            check_size((bytes.len() + chunk.len()) as u64, limits)?;
            ticket.add(chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    };
    (tokio::time::timeout(request_timeout, all).await)
        .map_err(|_| refuse(format!("did not arrive within {request_timeout:?}")))?
}

pub fn parse(body: &[u8], limits: &Settings) -> Result<Map<String, Value>, ApiError> {
    let Extent { depth, values } = measure(body);
    if depth > limits.max_json_depth.into() {
        return Err(refuse(format!("is nested more than {} deep", limits.max_json_depth)));
    }
    if values > limits.max_json_values {
        return Err(refuse(format!("has more than {} JSON values", limits.max_json_values)));
    }
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let mut fields: Map<String, Value> = serde_json::from_slice(body).map_err(|error| {
        let cause = crate::support::wording::plain_cause(&error);
        refuse(format!("is not a JSON object: {cause}")).logged_as("the body is not a JSON object")
    })?;
    for (name, field) in &mut fields {
        // Other objects, such as a tool's schema, reach the model as they are written.
        make_whole(field, ["pti", "decoding"].contains(&&**name));
    }
    Ok(fields)
}

/// Some languages have only floats, and write a count as `2.0`.
fn make_whole(field: &mut Value, enters_objects: bool) {
    const LARGEST_EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    let is_whole = |number: &f64| number.fract() == 0.0 && number.abs() <= LARGEST_EXACT;
    if let Value::Array(items) = field {
        items.iter_mut().for_each(|item| make_whole(item, enters_objects));
    } else if let Some(inner) = field.as_object_mut().filter(|_| enters_objects) {
        inner.values_mut().for_each(|value| make_whole(value, true));
    } else if let Some(number) = field.as_f64().filter(|number| field.is_f64() && is_whole(number))
    {
        *field = (number as i64).into();
    }
}

fn check_size(size: u64, Settings { max_body_size, .. }: &Settings) -> Result<(), ApiError> {
    if size <= max_body_size.0 {
        return Ok(());
    }
    let message = format!("the request's body is larger than {max_body_size}");
    Err(ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message))
}

fn refuse(cause: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, format!("the body {cause}"))
}

/// Roughly the memory that one parsed JSON value takes, beyond its text.
pub const VALUE_BYTES: usize = 100;

#[derive(Debug, PartialEq)]
pub struct Extent {
    pub depth: usize,
    /// An empty list or object counts twice.
    pub values: usize,
}

/// Measures JSON without parsing it, because two bytes of it can take a hundred once parsed.
pub fn measure(json: &[u8]) -> Extent {
    let mut extent = Extent { depth: 0, values: 1 };
    let mut depth = 0usize;
    let mut in_string = false;
    let mut bytes = json.iter();
    while let Some(byte) = bytes.next() {
        match (byte, in_string) {
            (b'"', _) => in_string = !in_string,
            (b'\\', true) => _ = bytes.next(),
            (b'[' | b'{', false) => {
                depth += 1;
                extent = Extent { depth: extent.depth.max(depth), values: extent.values + 1 };
            }
            (b']' | b'}', false) => depth = depth.saturating_sub(1),
            (b',', false) => extent.values += 1,
            _ => {}
        }
    }
    extent
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn extent(value: &Value) -> Extent {
        let children = match value {
            Value::Array(items) => Vec::from_iter(items.iter().map(extent)),
            Value::Object(fields) => Vec::from_iter(fields.values().map(extent)),
            _ => return Extent { depth: 0, values: 1 },
        };
        Extent {
            depth: 1 + children.iter().map(|child| child.depth).max().unwrap_or(0),
            values: 1 + children.iter().map(|child| child.values).sum::<usize>().max(1),
        }
    }

    fn json() -> impl Strategy<Value = Value> {
        const TEXT: &str = r#"[\[\]{},"\\a]{0,5}"#;
        TEXT.prop_map(Value::from).prop_recursive(6, 40, 4, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::from),
                prop::collection::vec((TEXT, inner), 0..4).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]

        #[test]
        fn the_text_measures_as_what_it_spells(value in json()) {
            prop_assert_eq!(measure(value.to_string().as_bytes()), extent(&value));
        }
    }
}
