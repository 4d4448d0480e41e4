//! That a field of a JSON answer has its value.

use std::ops::Range;
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde_json::Value;

use super::{Claim, Kind, is_written};
use crate::values::{Scalar, Scanner, Step, pointer, spelling};
use crate::verify::Finder;

/// A longer value is prose, and is not checked as a whole.
const LONGEST_VALUE: usize = 256;

/// A field with a longer JSON Pointer is not reported.
const LONGEST_PATH: usize = 1024;

/// A longer item of a list is no tag.
const MOST_WORDS_IN_A_TAG: usize = 4;

static ESCAPE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\\(u[0-9a-fA-F]{4}|.)").expect("it is fixed"));
static WORD_START: LazyLock<Regex> =
    LazyLock::new(|| Regex::new("([a-z])([A-Z])").expect("it is fixed"));

pub struct Field {
    pub path: Vec<Step>,
    pub value: Value,
    /// The value's bytes with any quotes, which its claim leaves out.
    pub whole: Range<usize>,
    pub inquiry: Inquiry,
}

/// How a field is judged.
pub enum Inquiry {
    /// A thing in a list, by the claim's question.
    Tag,
    /// By the claim's question, which asks whether the value should be `true`.
    Boolean(bool),
    /// By how sure the model is of its tokens, whether it is written in the picture, and whether a
    /// second reading agrees. A value in a list cannot be asked for by name, and gets none.
    Read(Option<Rereading>),
    Empty,
    TooLong,
}

/// Asks for one value by its name.
pub struct Rereading {
    pub question: String,
    /// It ends by opening a quote, so that the reply is the bare value.
    pub reply_start: String,
    /// Whether the picture has such a field, as something to see and as something to read.
    pub is_there: [String; 2],
}

pub fn find(finder: &Finder, text: &str) -> Vec<Claim> {
    let mut claims = Vec::new();
    Scanner::scan(text, |Scalar { path, span: whole, value }| {
        let length = |step: &Step| if let Step::Key(key) = step { 1 + key.len() } else { 2 };
        if value.is_null() {
            return;
        }
        if path.iter().map(length).sum::<usize>() > LONGEST_PATH {
            return claims.push(Claim::new(Kind::TooLong, whole, String::new()));
        }
        let quote = usize::from(value.is_string());
        let span = whole.start + quote..whole.end - quote;
        let (inquiry, question) = inquiry(finder, path, &value);
        let field = Field { path: path.into(), value, whole, inquiry };
        claims.push(Claim::new(Kind::Field(field), span, question));
    });
    claims
}

fn inquiry(finder: &Finder, path: &[Step], value: &Value) -> (Inquiry, String) {
    let text = spelling(value);
    let label = label(path);
    let object_question = |text: &str| match &finder.find(text)[..] {
        [mention] if mention.span.len() == text.len() => Some(mention.name.question()),
        _ => None,
    };
    match (value, path.last()) {
        (&Value::Bool(value), _) => {
            let thing =
                ["has ", "contains ", "shows "].iter().find_map(|verb| label.strip_prefix(verb));
            let question = object_question(thing.unwrap_or(&label))
                .unwrap_or_else(|| format!(r#"Is "{label}" true of the image? Answer yes or no."#));
            (Inquiry::Boolean(value), question)
        }
        _ if text.trim().is_empty() => (Inquiry::Empty, String::new()),
        _ if text.len() > LONGEST_VALUE => (Inquiry::TooLong, String::new()),
        (Value::String(_), Some(Step::Index(_))) if is_tag(finder, &text) => {
            let general = || format!("Does the image contain {}?", text.to_lowercase());
            (Inquiry::Tag, object_question(&text).unwrap_or_else(general))
        }
        _ => {
            let has_name =
                !label.is_empty() && path.iter().all(|step| matches!(step, Step::Key(_)));
            let rereading = has_name.then(|| Rereading {
                question: format!("What is the {label}? Copy it exactly as it is written."),
                reply_start: format!(r#"The {label} is ""#),
                is_there: [
                    format!("Does the image show any {label}? Answer yes or no."),
                    format!("Is the {label} written in the image? Answer yes or no."),
                ],
            });
            (Inquiry::Read(rereading), is_written(&text))
        }
    }
}

/// What is copied from a picture tends to have digits, capitals or marks, and a tag none.
fn is_tag(finder: &Finder, text: &str) -> bool {
    let is_plain = text.chars().all(|c| c.is_ascii_lowercase() || " -".contains(c));
    let is_words = text.chars().all(|c| c.is_alphabetic() || " -".contains(c));
    text.split_whitespace().count() <= MOST_WORDS_IN_A_TAG
        && (is_plain || is_words && !is_in_capitals(text) && !finder.find(text).is_empty())
}

fn is_in_capitals(text: &str) -> bool {
    !text.contains(char::is_lowercase)
}

/// The last two keys as words, as in "seller tax id" for `/seller/taxId`.
fn label(path: &[Step]) -> String {
    let keys = Vec::from_iter(path.iter().filter_map(Step::key));
    let keys = keys[keys.len().saturating_sub(2)..].join(" ");
    let spaced = WORD_START.replace_all(&keys, "$1 $2").to_lowercase();
    Vec::from_iter(spaced.split(|c: char| !c.is_alphanumeric()).filter(|word| !word.is_empty()))
        .join(" ")
}

/// The claim's text with its escapes blanked, so that each word keeps its place. Print in capitals,
/// such as a shop's name, describes nothing, and gives no text.
pub fn as_prose(claim: &Claim, json: &str) -> String {
    let blank = |escape: &Captures| match &escape[0] {
        r"\n" => " \n".into(),
        r#"\""# => " \"".into(),
        other => " ".repeat(other.len()),
    };
    let prose = ESCAPE.replace_all(&json[claim.span.clone()], blank);
    if is_in_capitals(&prose) { String::new() } else { prose.into() }
}

impl Field {
    pub fn pointer(&self) -> String {
        pointer(&self.path)
    }
}
