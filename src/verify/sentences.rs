//! Where an answer's sentences end.

use std::ops::Range;

/// What may follow a sentence's full stop.
const CLOSERS: [char; 8] = ['"', '\'', '”', '’', ')', ']', '*', '_'];

/// Whether `sentence` is whole, given the text that comes `next`. White space goes with the
/// sentence after it, so that leaving a sentence out leaves no blank lines.
pub fn ends_sentence(sentence: &str, next: &str) -> bool {
    let has_stop = sentence.trim_end_matches(CLOSERS).ends_with(['.', '!', '?']);
    let ends = sentence.ends_with(['\n', '。', '！', '？'])
        || next.starts_with(['\n', '\r'])
        || has_stop && next.starts_with(char::is_whitespace);
    // A list item's number, such as "1.", is not a sentence.
    ends && sentence.contains(char::is_alphabetic)
}

/// The bytes of each sentence of a whole text.
pub fn sentences(text: &str) -> Vec<Range<usize>> {
    let mut spans = Vec::new();
    let mut start = 0;
    for (at, _) in text.char_indices() {
        if ends_sentence(&text[start..at], &text[at..]) {
            spans.push(std::mem::replace(&mut start, at)..at);
        }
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
