//! Finds what a text claims of its pictures. Each kind of claim has a file.

mod colours;
mod fields;
mod objects;
mod pictures;
mod premises;
mod quotes;

use std::ops::Range;
use std::sync::Arc;

use super::sentences::sentences;
use super::{Finder, Name, Names};
pub use fields::{Field, Inquiry, Rereading};
pub use premises::{Premise, premises};
pub use quotes::is_written;

pub struct Claim {
    pub kind: Kind,
    /// In bytes.
    pub span: Range<usize>,
    /// The answer is yes if the claim is true.
    pub question: String,
    /// The index of the picture that the text says it is about, if it says.
    pub picture: Option<usize>,
}

pub enum Kind {
    Object(Arc<Name>),
    Colour,
    Quote,
    Field(Field),
    /// A quotation, or a field's path, that is too long even to be listed.
    TooLong,
}

/// What is needed to find the claims of one request's answers.
pub struct Reader<'a> {
    /// The names of objects. Of two lists with the same name, the earlier decides.
    pub names: &'a [&'a Names],
    pub pictures: usize,
}

impl Reader<'_> {
    /// `lead_in` is the end of any text that `text` goes on from. After "There is no", "cat" is no
    /// object.
    pub fn in_prose(&self, lead_in: &str, text: &str) -> Vec<Claim> {
        let mut claims = Vec::new();
        for span in sentences(text) {
            let lead_in = if span.start == 0 { lead_in } else { "" };
            let sentence = &text[span.clone()];
            let mut of_sentence = objects::find(&Finder(self.names), lead_in, sentence);
            of_sentence.extend(colours::find(self.names, sentence));
            of_sentence.extend(quotes::find(sentence));
            of_sentence.sort_by_key(|claim| claim.span.start);
            pictures::assign(&mut of_sentence, sentence, self.pictures);
            claims.extend(of_sentence.into_iter().map(|claim| claim.moved(span.start)));
        }
        claims
    }

    /// Each field, followed by what its text claims. A key claims nothing.
    pub fn in_json(&self, text: &str) -> Vec<Claim> {
        let mut claims = Vec::new();
        for field in fields::find(&Finder(self.names), text) {
            let (start, prose) = (field.span.start, fields::as_prose(&field, text));
            claims.push(field);
            claims.extend(self.in_prose("", &prose).into_iter().map(|claim| claim.moved(start)));
        }
        claims
    }
}

impl Claim {
    fn new(kind: Kind, span: Range<usize>, question: String) -> Self {
        Self { kind, span, question, picture: None }
    }

    fn moved(self, by: usize) -> Self {
        Self { span: self.span.start + by..self.span.end + by, ..self }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Each claim's text, with the picture that it names.
    fn listed(text: &str, is_wanted: fn(&Kind) -> bool) -> String {
        let reader = Reader { names: &[Names::built_in()], pictures: 3 };
        let claims =
            if text.starts_with('{') { reader.in_json(text) } else { reader.in_prose("", text) };
        let entries = claims.into_iter().filter(|claim| is_wanted(&claim.kind)).map(|claim| {
            let picture = claim.picture.map(|index| format!(" @{index}")).unwrap_or_default();
            format!("{}{picture}", &text[claim.span])
        });
        Vec::from_iter(entries).join("; ")
    }

    #[test]
    fn colours_and_quoted_text_are_found() {
        for (text, expected) in [
            ("A red car by a dark blue wooden door.", "red car; dark blue wooden door"),
            (
                "A red and white bus. A black-and-white cat.",
                "red and white bus; black-and-white cat",
            ),
            (
                "His shirt is green, and the sky is mostly grey.",
                "shirt is green; sky is mostly grey",
            ),
            ("An orange wall, and an orange on a plate.", "orange wall"),
            ("The car is not red. There is no blue bus.", ""),
            ("The kite is red and the dog sleeps.", "kite is red"),
            ("He is dressed in black, holding skis.", ""),
            (r#"A sign reads "STOP," and a tag says “No 5”."#, "STOP; No 5"),
            (r#"A sign reads "St. Mary Road". Fine."#, "St. Mary Road"),
            (r#"She takes a "selfie"."#, ""),
        ] {
            assert_eq!(listed(text, |kind| matches!(kind, Kind::Colour | Kind::Quote)), expected);
        }
    }

    #[test]
    fn a_claim_is_about_the_picture_that_its_clause_names() {
        for (text, expected) in [
            ("There is a horse in the first photo. A dog too.", "horse @0; dog"),
            ("Image 2 has a cat, while the last picture has a cow.", "cat @1; cow @2"),
            ("A kite is in the first image and a horse in the second.", "kite @0; horse @1"),
            ("In the third image, a man and a dog sit.", "man @2; dog @2"),
            ("The first and second photos have a bus.", "bus"),
            ("The first man is in the ninth photo.", "man"),
        ] {
            assert_eq!(listed(text, |kind| matches!(kind, Kind::Object(_))), expected);
        }
    }

    #[test]
    fn keys_and_print_in_capitals_name_no_objects() {
        for (text, expected) in [
            (r#"{"dog": false, "has_cat": {"cow": "a\nhorse"}, "shop": "BOOK LTD"}"#, "horse"),
            ("```json\n{\"dog\": false,\n \"pet\": \"cat\"}", "cat"),
        ] {
            assert_eq!(listed(text, |kind| matches!(kind, Kind::Object(_))), expected);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]

        #[test]
        fn any_text_gives_claims_within_it(text in r#"(red|İ|cat|is|says|first|photo|and|[-"“” .,\n\\🐕]){0,14}"#) {
            listed(&text, |_| true);
            listed(&serde_json::json!({"a": [text]}).to_string(), |_| true);
        }
    }
}
