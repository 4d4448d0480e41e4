//! English text as a list of words.

use std::ops::Range;

/// A word, or one mark of punctuation. A line's end counts as a mark.
pub struct Word {
    /// In lower case.
    pub text: String,
    pub span: Range<usize>,
}

impl Word {
    pub fn is_punctuation(&self) -> bool {
        !self.text.starts_with(char::is_alphanumeric)
    }

    pub fn is_in(&self, list: &str) -> bool {
        list.split(' ').any(|word| word == self.text)
    }

    pub fn is_participle(&self) -> bool {
        self.text.len() > 5 && (self.text.ends_with("ing") || self.text.ends_with("ed"))
    }
}

pub fn join(words: &[Word]) -> String {
    Vec::from_iter(words.iter().map(|word| &*word.text)).join(" ")
}

/// Splits text into words. A hyphen between letters joins them, and `'s` stands apart. Markdown's
/// emphasis is left out.
pub fn words(text: &str) -> Vec<Word> {
    let mut words = Vec::new();
    let mut rest = text;
    while let Some(first) = rest.chars().next() {
        let length = match first {
            _ if first.is_alphanumeric() => word_length(rest),
            '\'' | '’' if is_lone_s(&rest[first.len_utf8()..]) => first.len_utf8() + 1,
            _ => first.len_utf8(),
        };
        let start = text.len() - rest.len();
        if first == '\n' || !(first.is_whitespace() || "*_`".contains(first)) {
            let spelling = rest[..length].to_lowercase().replace('’', "'");
            words.push(Word { text: spelling, span: start..start + length });
        }
        rest = &rest[length..];
    }
    words
}

fn is_lone_s(text: &str) -> bool {
    text.strip_prefix('s').is_some_and(|rest| !rest.starts_with(char::is_alphanumeric))
}

fn word_length(text: &str) -> usize {
    let goes_on = |at: usize, c: char| {
        let after = &text[at + c.len_utf8()..];
        match c {
            '-' => after.starts_with(char::is_alphanumeric),
            '\'' | '’' => text[..at].ends_with('n') && after.starts_with('t'),
            _ => c.is_alphanumeric(),
        }
    };
    text.char_indices().find(|&(at, c)| !goes_on(at, c)).map_or(text.len(), |(at, _)| at)
}

/// The words before a stretch of their text, and those after it.
pub fn around<'a>(words: &'a [Word], span: &Range<usize>) -> (&'a [Word], &'a [Word]) {
    let place = |byte: usize| words.partition_point(|word| word.span.start < byte);
    (&words[..place(span.start)], &words[place(span.end)..])
}
