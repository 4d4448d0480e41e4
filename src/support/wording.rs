//! Plain words for libraries' errors, which name Rust's types or their own insides. An error is
//! known by its type, and only its fixed words are replaced, so what it quotes stays as it was.

use std::error::Error;
use std::num::{IntErrorKind, ParseFloatError, ParseIntError};

/// An error and all its causes.
pub fn plain_error(error: &anyhow::Error) -> String {
    Vec::from_iter(error.chain().map(plain_cause)).join(": ")
}

pub fn plain_cause(error: &(dyn Error + 'static)) -> String {
    if let Some(error) = error.downcast_ref::<serde_path_to_error::Error<serde_json::Error>>() {
        let cause = plain_cause(error.inner());
        let has_path = error.path().iter().next().is_some();
        return if has_path { format!("{}: {cause}", error.path()) } else { cause };
    }
    let message = error.to_string();
    if let Some(error) = error.downcast_ref::<serde_json::Error>() {
        let place = format!(" at line {} column {}", error.line(), error.column());
        return match message.strip_suffix(&place) {
            Some(mismatch) => of_serde(mismatch) + &place,
            None => of_serde(&message),
        };
    }
    match error.downcast_ref::<ParseIntError>().map(ParseIntError::kind) {
        Some(IntErrorKind::Empty) => "it is empty".into(),
        Some(IntErrorKind::PosOverflow) => "it is too large".into(),
        Some(IntErrorKind::Zero) => "it must be 1 or more".into(),
        Some(_) => "it must be a whole number, 0 or more".into(),
        None if error.is::<ParseFloatError>() => "it must be a number".into(),
        None => message,
    }
}

/// serde words a mismatch as `FAULT, expected TYPE`, and quotes the input in the fault alone.
pub fn of_serde(message: &str) -> String {
    let Some((fault, expected)) = message.rsplit_once(", expected ") else {
        let is_no_variant = message.starts_with("wanted exactly 1 element, ");
        return if is_no_variant { "expected a string".into() } else { message.into() };
    };
    let fault = match fault {
        "invalid type: unit variant" => "invalid type".into(),
        "invalid type: map" | "invalid value: map" => "invalid type: an object".into(),
        "invalid type: sequence" => "invalid type: a list".into(),
        "invalid type: unit value" => "invalid type: null".into(),
        _ => with_start(fault, "unknown variant ", "unknown value ")
            .or(with_start(fault, "invalid type: floating point ", "invalid type: number "))
            .unwrap_or(fault.into()),
    };
    format!("{fault}, expected {}", plain_type(expected))
}

fn with_start(text: &str, old: &str, new: &str) -> Option<String> {
    text.strip_prefix(old).map(|rest| format!("{new}{rest}"))
}

fn plain_type(expected: &str) -> &str {
    match Vec::from_iter(expected.split(' '))[..] {
        ["u8"] => "a whole number from 0 to 255",
        ["u16"] => "a whole number from 0 to 65535",
        ["u32"] => "a whole number from 0 to 4294967295",
        ["u64" | "usize"] => "a whole number, 0 or more",
        ["a", "nonzero", _] => "a whole number, 1 or more",
        ["i8" | "i16" | "i32" | "i64" | "isize"] => "a whole number",
        ["f32" | "f64"] => "a number",
        ["a", "boolean"] => "true or false",
        ["a", "sequence"] | ["an", "array"] | ["tuple", "struct", ..] => "a list",
        ["a", "tuple", ..] | ["an", "array", "of", "length", _] => "a list of another length",
        ["a", "map"] | ["struct", ..] => "an object",
        ["enum", _]
        | ["variant", "identifier"]
        | ["string", ..]
        | ["map", "with", ..]
        | ["unit"] => "a string",
        _ => expected,
    }
}

/// Why a flag's value was refused. `None` if clap refused something else.
pub fn of_flag(error: &clap::Error) -> Option<String> {
    use clap::error::ContextKind::{InvalidArg, InvalidValue};
    let (flag, value) = (error.get(InvalidArg)?, error.get(InvalidValue)?);
    let mut cause = plain_cause(error.source()?);
    // Every flag's range includes its end.
    if let Some(range) = cause.strip_prefix(&format!("{value} is not in ")) {
        cause = format!("{value} is not from {}", range.replace("..=", " to "));
    }
    Some(format!("invalid value '{value}' for '{flag}': {cause}"))
}

/// Why a request could not be sent. The outer causes only name the HTTP client's layers, and the
/// URL may hold a password.
pub fn network_cause(error: reqwest::Error) -> String {
    anyhow::Error::new(error.without_url()).root_cause().to_string()
}
