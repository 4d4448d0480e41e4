//! The objects that a question takes for granted: "the dog", but not "a dog" or "how many dogs".

use std::collections::HashSet;
use std::sync::Arc;

use crate::verify::finder::AFTER_NOUNS;
use crate::verify::sentences::sentences;
use crate::verify::words::{Word, around, words};
use crate::verify::{Finder, Mention, Name};

/// Only the end of a long message is read, where its question is.
const BYTES_READ: usize = 8192;

const DEFINITE: &str = "the this that these those his her its their 's";
const INDEFINITE: &str = "a an my our any some no many each every and or what which image images picture \
                          pictures photo photos scene";

/// A sentence with one of these leaves it open whether its objects are there.
const SUPPOSING: &str = "if whether unless suppose imagine example";

/// As "small brown" in "the small brown dog".
const MOST_WORDS_BETWEEN: usize = 2;

pub struct Premise {
    pub text: String,
    pub name: Arc<Name>,
}

pub fn premises(finder: &Finder, message: &str) -> Vec<Premise> {
    let message = &message[message.ceil_char_boundary(message.len().saturating_sub(BYTES_READ))..];
    let mut seen = HashSet::new();
    let mut premises = Vec::new();
    for sentence in sentences(message).into_iter().map(|span| &message[span]) {
        let words = words(sentence);
        let supposes = words.iter().any(|word| word.is_in(SUPPOSING));
        for Mention { name, span } in finder.find(sentence) {
            // In "Is there a dog? What colour is the dog?", the dog was left open.
            let is_first = seen.insert(name.singular.clone());
            let is_plural = !sentence[span.clone()].eq_ignore_ascii_case(&name.singular);
            if is_first && !supposes && is_definite(around(&words, &span).0, is_plural) {
                premises.push(Premise { text: sentence[span].into(), name });
            }
        }
    }
    premises
}

fn is_definite(before: &[Word], is_plural: bool) -> bool {
    let is_adjective =
        |word: &&Word| !word.is_in(DEFINITE) && !word.is_in(INDEFINITE) && !word.is_in(AFTER_NOUNS);
    let mut nearest = before.iter().rev().take(MOST_WORDS_BETWEEN + 1);
    nearest
        .find(|word| word.is_punctuation() || !is_adjective(word))
        .is_some_and(|word| word.is_in(DEFINITE) && !(is_plural && word.is_in("this that")))
}

impl Premise {
    /// How an answer begins if the premise is false.
    pub fn denial(&self) -> String {
        format!("I see no {} in the picture.", self.text.to_lowercase())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verify::Names;

    #[test]
    fn only_what_is_taken_for_granted_is_a_premise() {
        for (message, expected) in [
            ("What colour is the dog?", "dog"),
            ("What is in the small brown boxes, and in the man's bag?", "boxes man bag"),
            ("Is her cat asleep on a sofa?", "cat"),
            ("Is there a dog? What colour is the dog?", ""),
            ("How many dogs are in the image? Are there any cats?", ""),
            ("Describe the dog, if there is one.", ""),
            ("Is this a dog? Does the image show cats?", ""),
            ("My dog ate it. Is it true that cats eat this apple?", "apple"),
            ("Please help me describe the image in detail.", ""),
        ] {
            let found = premises(&Finder(&[Names::built_in()]), message);
            assert_eq!(
                Vec::from_iter(found.into_iter().map(|premise| premise.text)).join(" "),
                expected
            );
        }
    }
}
