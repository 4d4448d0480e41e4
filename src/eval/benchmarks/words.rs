//! Splits text as NLTK's tokeniser does, which the published scorers count by.

use std::collections::HashMap;
use std::ops::Range;

/// Words and punctuation. Hyphens and slashes join, and an ending such as `'s` stands apart.
pub fn tokens(text: &str) -> Vec<Range<usize>> {
    let is_word = |c: char| c.is_alphanumeric() || "-/_".contains(c);
    let mut tokens = Vec::<Range<usize>>::new();
    let mut at = 0;
    while let Some(first) = text[at..].chars().next() {
        let rest = &text[at..];
        let follows_word = text[..at].ends_with(char::is_alphanumeric);
        let word_from = |start: usize| {
            rest[start..].find(|c| !is_word(c)).map_or(rest.len(), |end| start + end)
        };
        let length = match first {
            '\'' if follows_word => word_from(1),
            _ if is_word(first) => word_from(0),
            _ => first.len_utf8(),
        };
        tokens.extend((!first.is_whitespace()).then_some(at..at + length));
        at += length;
    }
    tokens
}

/// The index of the token at which a run of eight words comes for the third time.
pub fn loop_end(text: &str, tokens: &[Range<usize>]) -> Option<usize> {
    let words = (0..).zip(tokens).map(|(index, span)| (index, &text[span.clone()]));
    let (indexes, words): (Vec<usize>, Vec<_>) =
        words.filter(|(_, word)| word.contains(char::is_alphabetic)).unzip();
    let mut seen = HashMap::<&[&str], usize>::new();
    let third = words
        .windows(8)
        .position(|run| *seen.entry(run).and_modify(|times| *times += 1).or_insert(1) == 3)?;
    Some(indexes[third + 7])
}

/// Whether the word before is a determiner. If so, a word that could be a verb is taken for a noun.
pub fn follows_determiner(previous: Option<&str>) -> bool {
    let determiners = "a an the this some its his her their each one two three several many of";
    previous.is_some_and(|word| {
        determiners.split(' ').any(|determiner| determiner.eq_ignore_ascii_case(word))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn text_splits_as_in_nltk() {
        let text = "A café's hot-dog (red),\n\nand two TVs.";
        let split = Vec::from_iter(tokens(text).into_iter().map(|span| &text[span]));
        assert_eq!(split.join("|"), "A|café|'s|hot-dog|(|red|)|,|and|two|TVs|.");
    }

    #[test]
    fn a_loop_needs_a_third_time() {
        let loops = |text: &str| loop_end(text, &tokens(text));
        let sentence = "There is a cup on the small table. ";
        assert_eq!(loops(&sentence.repeat(2)), None);
        assert_eq!(loops(&sentence.repeat(5)), Some(25));
        assert_eq!(loops(&"very, ".repeat(10)), Some(18));
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]

        #[test]
        fn tokens_cover_all_but_white_space(text in "[a' é.🐕\n-]{0,12}") {
            let joined: String = tokens(&text).into_iter().map(|span| &text[span]).collect();
            prop_assert_eq!(joined, text.replace(char::is_whitespace, ""));
        }
    }
}
