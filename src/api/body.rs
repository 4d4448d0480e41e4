//! A request's body, within the limits on its size, time and nesting.

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use futures_util::StreamExt;
use serde_json::{Map, Value};

use super::Settings;
use super::admission::Ticket;
use super::error::ApiError;

pub async fn receive(
    body: Body,
    ticket: &mut Ticket,
    limits: &Settings,
) -> Result<Vec<u8>, ApiError> {
    let Settings { max_body_size, request_timeout, .. } = limits;
    let check_size = |size: u64| match size <= max_body_size.0 {
        true => Ok(()),
        false => Err(ApiError::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format!("the request's body is larger than {max_body_size}"),
        )),
    };
    check_size(body.size_hint().lower())?;
    let all = async {
        let (mut chunks, mut bytes) = (body.into_data_stream(), Vec::new());
        while let Some(chunk) = chunks.next().await {
            let chunk = chunk.map_err(|error| refuse(format!("cannot be read: {error}")))?;
            check_size((bytes.len() + chunk.len()) as u64)?;
            ticket.add(chunk.len())?;
            bytes.extend_from_slice(&chunk);
        }
        Ok(bytes)
    };
    (tokio::time::timeout(*request_timeout, all).await)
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
    serde_json::from_slice(body).map_err(|error| {
        refuse(format!("is not a JSON object: {error}")).logged_as("the body is not a JSON object")
    })
}

fn refuse(cause: String) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, format!("the body {cause}"))
}

#[derive(Debug, PartialEq)]
pub struct Extent {
    pub depth: usize,
    /// An empty list or object counts twice.
    pub values: usize,
}

/// It builds nothing, because two bytes of JSON can take a hundred once they are parsed.
pub fn measure(json: &[u8]) -> Extent {
    let (mut extent, mut depth, mut in_string) = (Extent { depth: 0, values: 1 }, 0usize, false);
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
