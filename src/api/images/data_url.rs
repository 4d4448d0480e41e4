//! The bytes of a `data:` URL (RFC 2397).

use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &STANDARD,
    GeneralPurposeConfig::new()
        .with_decode_padding_mode(DecodePaddingMode::Indifferent)
        .with_decode_allow_trailing_bits(true),
);

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum DataUrlError {
    #[error("the data URL has no comma before its data")]
    NoComma,
    #[error("the data URL's base64 is cut short, or has a character that does not belong")]
    Base64(#[from] base64::DecodeError),
}

/// Takes what follows `data:`. The media type is ignored, since clients often get it wrong and the
/// bytes show the format.
pub fn decode(rest: &str) -> Result<Vec<u8>, DataUrlError> {
    let (header, data) = rest.split_once(',').ok_or(DataUrlError::NoComma)?;
    let data = percent_encoding::percent_decode_str(data);
    if !header.rsplit(';').next().is_some_and(|last| last.trim().eq_ignore_ascii_case("base64")) {
        return Ok(data.collect());
    }
    // Clients wrap lines, and some use the URL-safe alphabet.
    let standard = data.filter(|byte| !byte.is_ascii_whitespace()).map(|byte| match byte {
        b'-' => b'+',
        b'_' => b'/',
        other => other,
    });
    Ok(BASE64.decode(standard.collect::<Vec<u8>>())?)
}

#[cfg(test)]
mod tests {
    use base64::prelude::*;
    use percent_encoding::{NON_ALPHANUMERIC, percent_encode};
    use proptest::prelude::*;

    use super::*;
    use crate::api::images::Image;

    fn read(url: &str) -> Result<Vec<u8>, String> {
        Image::new(url, String::new())
            .map(|image| image.bytes)
            .map_err(|error| error.body().to_string())
    }

    #[test]
    fn every_spelling_gives_the_same_bytes() {
        for url in [
            "data:image/png;base64,+/8gQQ==",
            " DATA:;BASE64,+/8gQQ",
            "data:image/png;name=a.png;base64,-_8g\r\nQQ==\n",
            "data:image/png;base64,%2B%2F8gQQ%3D%3D",
            "data:image/png,%FB%ff%20A",
        ] {
            assert_eq!(read(url).as_deref(), Ok(&b"\xfb\xff A"[..]), "{url}");
        }
    }

    #[test]
    fn faults_are_told_apart() {
        assert_eq!(decode("image/png;base64"), Err(DataUrlError::NoComma));
        assert!(matches!(decode(";base64,é"), Err(DataUrlError::Base64(_))));
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(3000))]

        #[test]
        fn any_bytes_come_back_from_any_spelling(
            bytes: Vec<u8>,
            media_type in "([a-z]{1,5}/[a-z+]{1,5})?(;[a-z]{1,3}=[a-z0-9]{1,6}){0,2}",
            alphabet in prop::sample::select(vec![BASE64_STANDARD, BASE64_STANDARD_NO_PAD, BASE64_URL_SAFE, BASE64_URL_SAFE_NO_PAD]),
            line in 1..80usize,
        ) {
            let lines = Vec::from_iter(alphabet.encode(&bytes).as_bytes().chunks(line).map(Vec::from)).join(&b"\r\n"[..]);
            for data in [
                format!(";base64,{}", String::from_utf8_lossy(&lines)),
                format!(";base64,{}", percent_encode(&lines, NON_ALPHANUMERIC)),
                format!(",{}", percent_encode(&bytes, NON_ALPHANUMERIC)),
            ] {
                prop_assert_eq!(read(&format!("data:{media_type}{data}")), Ok(bytes.clone()));
            }
        }

        #[test]
        fn no_text_gives_more_bytes_than_it_has(url in "(data:|http:)?(;base64|[,;%=A/é ]|\\PC){0,12}") {
            prop_assert!(read(&url).unwrap_or_default().len() <= url.len());
        }
    }
}
