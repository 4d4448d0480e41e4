//! Rewords libraries' errors, which name Rust's types or their own insides.

use std::sync::LazyLock;

use regex::Regex;

/// Patterns for the end of serde's "invalid type: string "hot", expected f64", with plain forms.
const EXPECTED: [(&str, &str); 11] = [
    ("u8", "a whole number from 0 to 255"),
    ("u16", "a whole number from 0 to 65535"),
    ("u32", "a whole number from 0 to 4294967295"),
    ("u64|usize", "a whole number, 0 or more"),
    (r"a nonzero u\w+", "a whole number, 1 or more"),
    ("i8|i16|i32|i64|isize", "a whole number"),
    ("f32|f64", "a number"),
    ("a boolean", "true or false"),
    (r"a sequence|a tuple|an array|tuple struct \w+(?: with \d+ elements?)?", "a list"),
    (r"a map|struct \w+(?: with \d+ elements?)?", "an object"),
    (
        r"enum \w+|variant identifier|string or map|string only|map with a single key|unit",
        "a string",
    ),
];

/// Patterns for any other part of a message, with plain forms.
const PHRASES: [(&str, &str); 13] = [
    // Every flag's range includes its end.
    (r"is not in (\d+)\.\.=(\d+)", "is not from $1 to $2"),
    ("invalid (?:value|type): map,", "invalid type: an object,"),
    ("invalid type: sequence,", "invalid type: a list,"),
    ("invalid type: floating point `", "invalid type: number `"),
    ("invalid type: unit value,", "invalid type: null,"),
    ("invalid type: unit variant,", "invalid type,"),
    (r"wanted exactly 1 element, (?:more than 1 element|found 0 elements)", "expected a string"),
    ("unknown variant `", "unknown value `"),
    ("number too large to fit in target type", "it is too large"),
    ("cannot parse (?:integer|float) from empty string", "it is empty"),
    ("invalid digit found in string", "it must be a whole number, 0 or more"),
    ("invalid float literal", "it must be a number"),
    ("number would be zero for non-zero type", "it must be 1 or more"),
];

static RULES: LazyLock<Vec<(Regex, String)>> = LazyLock::new(|| {
    let rule = |pattern: &str, plain| (Regex::new(pattern).expect("it is fixed"), plain);
    let expected = EXPECTED.map(|(types, plain)| {
        rule(&format!(r"expected (?:{types})\b"), format!("expected {plain}"))
    });
    let phrases = PHRASES.map(|(pattern, plain)| rule(pattern, plain.into()));
    expected.into_iter().chain(phrases).collect()
});

pub fn plain(message: &str) -> String {
    let mut message = message.to_owned();
    for (pattern, plain) in RULES.iter() {
        message = pattern.replace_all(&message, plain).into_owned();
    }
    message
}

/// An error and all its causes, in plain words.
pub fn plain_error(error: &anyhow::Error) -> String {
    plain(&format!("{error:#}"))
}

/// Why a request could not be sent. The outer causes only name the HTTP client's layers, and the
/// URL may hold a password.
pub fn network_cause(error: reqwest::Error) -> String {
    anyhow::Error::new(error.without_url()).root_cause().to_string()
}
