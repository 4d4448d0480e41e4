//! Rewords what parsers say about a wrong value, which names Rust's types.

use std::sync::LazyLock;

use regex::{Captures, Regex};

/// The end of serde's "invalid type: string "hot", expected f64".
static EXPECTED: LazyLock<Regex> = LazyLock::new(|| {
    let types =
        r"[uif](?:8|16|32|64|size)|a nonzero u\w+|(?:tuple )?struct \w+(?: with \d+ elements?)?";
    let others = r"enum \w+|variant identifier|string or map|a sequence|a map|a boolean|a tuple|an array|string only|map with a single key|unit";
    Regex::new(&format!(r"expected ({types}|{others})\b")).expect("it is fixed")
});

/// The end of clap's "70000 is not in 0..=65535". Every flag's range includes its end.
static RANGE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"is not in (\d+)\.\.=(\d+)").expect("it is fixed"));

/// Each with its plain form.
const PHRASES: [(&str, &str); 13] = [
    ("invalid value: map,", "invalid type: an object,"),
    ("invalid type: unit variant,", "invalid type,"),
    ("number too large to fit in target type", "it is too large"),
    ("cannot parse integer from empty string", "it is empty"),
    ("cannot parse float from empty string", "it is empty"),
    ("invalid type: map,", "invalid type: an object,"),
    ("invalid type: sequence,", "invalid type: a list,"),
    ("invalid type: floating point `", "invalid type: number `"),
    ("invalid type: unit value,", "invalid type: null,"),
    ("unknown variant `", "unknown value `"),
    ("invalid digit found in string", "it must be a whole number, 0 or more"),
    ("invalid float literal", "it must be a number"),
    ("number would be zero for non-zero type", "it must be 1 or more"),
];

pub fn plain(message: &str) -> String {
    let expected = |found: &Captures| format!("expected {}", kind_of_value(&found[1]));
    let message = EXPECTED.replace_all(message, expected);
    let message = RANGE.replace_all(&message, "is not from $1 to $2").into_owned();
    PHRASES.iter().fold(message, |message, (phrase, plain)| message.replace(phrase, plain))
}

fn kind_of_value(rust_type: &str) -> &'static str {
    match rust_type {
        "u8" => "a whole number from 0 to 255",
        "u16" => "a whole number from 0 to 65535",
        "u32" => "a whole number from 0 to 4294967295",
        "u64" | "usize" => "a whole number, 0 or more",
        "i8" | "i16" | "i32" | "i64" | "isize" => "a whole number",
        "f32" | "f64" => "a number",
        "a boolean" => "true or false",
        "a sequence" | "a tuple" | "an array" => "a list",
        "variant identifier"
        | "string or map"
        | "string only"
        | "map with a single key"
        | "unit" => "a string",
        _ if rust_type.starts_with("enum") => "a string",
        _ if rust_type.starts_with("a nonzero") => "a whole number, 1 or more",
        _ if rust_type.starts_with("tuple") => "a list",
        _ => "an object",
    }
}
