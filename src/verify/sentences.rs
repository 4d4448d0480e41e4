//! Where an answer's sentences end.

use std::ops::Range;

/// What may follow a sentence's full stop.
const CLOSERS: [char; 8] = ['"', '\'', '”', '’', ')', ']', '*', '_'];

const QUOTE_BYTES: usize = 200;

/// Whether `sentence` is whole, given the text that comes `next`. White space goes with the
/// sentence after it, so that leaving a sentence out leaves no blank lines.
pub fn ends_sentence(sentence: &str, next: &str) -> bool {
    let has_stop = || sentence.trim_end_matches(CLOSERS).ends_with(['.', '!', '?']);
    let ends = sentence.ends_with(['\n', '。', '！', '？'])
        || next.starts_with(['\n', '\r'])
        || next.starts_with(char::is_whitespace) && has_stop() && !is_in_quotes(sentence);
    // A list item's number, such as "1.", is not a sentence.
    ends && sentence.contains(char::is_alphabetic)
}

/// As after the first stop of `It reads "St. Mary"`. A quote that is never closed holds for a while.
fn is_in_quotes(sentence: &str) -> bool {
    let end = &sentence[sentence.ceil_char_boundary(sentence.len().saturating_sub(QUOTE_BYTES))..];
    let Some(at) = end.rfind(['"', '“', '”']) else { return false };
    end[at..].starts_with('“') || end[at..].starts_with('"') && end[..at].ends_with([' ', '('])
}

/// The bytes of each sentence of a whole text.
pub fn sentences(text: &str) -> Vec<Range<usize>> {
    let mut spans = Vec::new();
    let mut start = 0;
    // Known here, so that a long stretch with no letters is not searched at every step.
    let mut has_letter = false;
    for (at, letter) in text.char_indices() {
        if has_letter && ends_sentence(&text[start..at], &text[at..]) {
            spans.push(std::mem::replace(&mut start, at)..at);
            has_letter = false;
        }
        has_letter |= letter.is_alphabetic();
    }
    spans.push(start..text.len());
    spans
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sentences_end_at_stops_and_lines() {
        for (tokens, expected) in [
            ("A| cat|.| A| dog|!| Hi", "A cat.| A dog!| Hi"),
            ("It| is| 2|.|5| m|.|\n|\n|1|.| Cup|\n|2|.| Jar", "It is 2.5 m.|\n\n1. Cup|\n2. Jar"),
            ("It| says| \"|Stop|.\"| Next", "It says \"Stop.\"| Next"),
            ("Yes|.\n\n|More", "Yes.\n\n|More"),
        ] {
            let mut sentences = vec![String::new()];
            for token in tokens.split('|') {
                if ends_sentence(sentences.last().unwrap(), token) {
                    sentences.push(String::new());
                }
                *sentences.last_mut().unwrap() += token;
            }
            assert_eq!(sentences.join("|"), expected);
        }
    }
}
