//! Finds the objects that English text says are there. It goes by the words around a name, and does
//! not parse the sentence.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, LazyLock};

use super::names::{Name, Names, entries};
use super::words::{Word, join, words};
use crate::labels::plural;

pub(super) const DETERMINERS: &str = "a an the this these those some its his her their each one two three four \
                           five several many few multiple various other another";

/// What can follow a noun, and seldom follows an adjective.
pub(super) const AFTER_NOUNS: &str = "is are was were has have appears appear can in on at by with near next \
                           beside behind under above of to from for that which while";

const DENIALS: &str = "no not without neither nor absence lack lacks devoid cannot never";

/// A denial reaches no further than these.
const CLAUSE_ENDS: &str = ". ! ? ; : \n ( ) but while although though however except besides only \
                           than because so suggesting indicating due";

/// A denial also stops at these, which start to say what something does or where it is.
const PHRASE_ENDS: &str = "is are has on in at near next beside behind under above";

/// After a denial, these show that it is not about what is there, as in "not only" and "not far".
const NOT_DENYING: &str = "only just far";

static NOT_OBJECTS: LazyLock<HashSet<String>> = LazyLock::new(|| {
    let phrases = entries(include_str!("not_objects.txt"));
    let spellings = |phrase: &str| match phrase.starts_with("_ ") {
        // The plural could be a verb, as in "the bus stops", so the list spells out the safe ones.
        true => vec![phrase.to_owned()],
        false => {
            let singular = join(&words(phrase));
            vec![plural(&singular), singular]
        }
    };
    phrases.flat_map(spellings).collect()
});

/// The most words in a phrase of `NOT_OBJECTS`.
const LONGEST_PHRASE: usize = 3;

pub struct Mention {
    pub name: Arc<Name>,
    /// In bytes.
    pub span: Range<usize>,
}

/// Looks for the names in some lists. If two lists have the same name, the earlier one decides.
pub struct Finder<'a>(pub &'a [&'a Names]);

impl Finder<'_> {
    /// The mentions that end in `text`, with `lead_in` read as the words before it.
    pub fn find_after(&self, lead_in: &str, text: &str) -> Vec<Mention> {
        let within_text = |Mention { name, span }| {
            let [start, end] = [span.start, span.end].map(|at| at.saturating_sub(lead_in.len()));
            (end > 0).then_some(Mention { name, span: start..end })
        };
        self.find(&[lead_in, text].concat()).into_iter().filter_map(within_text).collect()
    }

    pub fn find(&self, text: &str) -> Vec<Mention> {
        let words = words(text);
        let mut mentions = Vec::new();
        let mut is_denied = false;
        let mut at = 0;
        while at < words.len() {
            let (before, rest) = words.split_at(at);
            let name = self.longest_name(rest);
            let name_length = name.map_or(0, |(length, _)| length);
            if let Some(length) = harmless_phrase(rest).filter(|&length| length > name_length) {
                at += length;
            } else if let Some((length, name)) = name {
                let (of_name, after) = rest.split_at(length);
                let is_plural = join(of_name).replace('-', " ") != name.singular.replace('-', " ");
                let is_noun = !name.is_ambiguous
                    || is_noun(is_plural, before, after)
                    || is_plural && goes_on_list(mentions.last(), before, after);
                let is_modifier = !is_plural && self.is_modified(after);
                if is_noun && !is_modifier && !is_denied && !is_denied_by(after) {
                    let span = of_name[0].span.start..of_name[length - 1].span.end;
                    mentions.push(Mention { name: name.clone(), span });
                }
                at += length;
            } else {
                is_denied = starts_denial(rest) || is_denied && !ends_denial(rest);
                at += 1;
            }
        }
        mentions
    }

    /// The longest name at the start of `words`, with its length in words.
    fn longest_name(&self, words: &[Word]) -> Option<(usize, &Arc<Name>)> {
        let longest = self.0.iter().map(|names| names.longest).max()?.min(words.len());
        (1..=longest).rev().find_map(|length| {
            let form = join(&words[..length]);
            Some((length, self.0.iter().find_map(|names| names.get(&form))?))
        })
    }

    /// Whether a name before these words only describes them, as in "pizza box" and "bus stop".
    fn is_modified(&self, words: &[Word]) -> bool {
        let Some(first) = words.first() else { return false };
        // In "a man watches" and "a dog can", what follows is a verb.
        let is_name = self.longest_name(words).is_some_and(|(_, name)| !name.is_ambiguous);
        is_name || NOT_OBJECTS.contains(&format!("_ {}", first.text))
    }
}

/// The length of a phrase at the start of `words` that names no object, though part of it would.
fn harmless_phrase(words: &[Word]) -> Option<usize> {
    let lengths = 2..=LONGEST_PHRASE.min(words.len());
    lengths.rev().find(|&length| NOT_OBJECTS.contains(&join(&words[..length])))
}

/// Tells "an orange on a plate" from "an orange wall" and "it is orange".
fn is_noun(is_plural: bool, before: &[Word], after: &[Word]) -> bool {
    let determiner = before.iter().rev().take(3).position(|word| word.is_in(DETERMINERS));
    let is_in_list = before.last().is_some_and(|word| word.is_in(", and of with including"));
    let is_in_phrase = determiner.is_some_and(|gap| {
        let between = &before[before.len() - gap..];
        between.iter().all(|word| !word.is_in(AFTER_NOUNS) && !word.is_in("and or ,"))
    });
    let ends_phrase = match after {
        [] => true,
        // "An orange and white cat" goes on with an adjective.
        [joiner, next, ..] if joiner.is_in(", and or") => is_plural || next.is_in(DETERMINERS),
        [next, ..] => next.is_punctuation() || next.is_in(AFTER_NOUNS) || next.is_participle(),
    };
    (is_in_phrase || is_plural && is_in_list) && ends_phrase
}

/// Tells "apples and oranges lie" from "holds a cup and watches the game".
fn goes_on_list(last: Option<&Mention>, before: &[Word], after: &[Word]) -> bool {
    let (Some(last), [.., item, joiner]) = (last, before) else { return false };
    let has_object = after.first().is_some_and(|next| next.is_in(DETERMINERS));
    last.span.end == item.span.end && joiner.is_in(", and") && !has_object
}

fn starts_denial(words: &[Word]) -> bool {
    let is_denial = words[0].is_in(DENIALS) || words[0].text.ends_with("n't");
    is_denial && !words.get(1).is_some_and(|next| next.is_in(NOT_DENYING))
}

/// "No cars, buses or vans" is one denial. "No cars, and a man" is not.
fn ends_denial(words: &[Word]) -> bool {
    let starts_clause = |word: &Word| word.is_in("a an the there it he she they his her their");
    words[0].is_in(CLAUSE_ENDS)
        || words[0].is_in(PHRASE_ENDS)
        || words[0].is_in(", and as") && words.get(1).is_some_and(starts_clause)
}

/// Whether the words after a name deny it, as in "the driver is not visible".
fn is_denied_by(after: &[Word]) -> bool {
    let phrase = join(&after[..after.len().min(3)]);
    let rest = ["is not ", "are not ", "isn't ", "aren't "].map(|verb| phrase.strip_prefix(verb));
    let is_about_presence = |rest: &str| {
        ["visible", "present", "shown", "seen"].iter().any(|word| rest.starts_with(word))
    };
    rest.into_iter().flatten().any(is_about_presence)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn found(lists: &[&Names], text: &str) -> String {
        let mentions = Finder(lists).find(text);
        Vec::from_iter(mentions.into_iter().map(|mention| &text[mention.span])).join(", ")
    }

    #[test]
    fn only_objects_that_are_said_to_be_there_are_found() {
        for (text, expected) in [
            // Plurals, and names of two words.
            ("Two Women, some knives and three people.", "Women, knives, people"),
            ("Hot dogs by a dog's teddy bear.", "Hot dogs, dog, teddy bear"),
            ("A cell-phone, and fruit including oranges.", "cell-phone, oranges"),
            ("A scarlet carpet, and a cat-like shape.", ""),
            // Denials.
            ("There are no cars, buses or vans, but a bicycle leans there.", "bicycle"),
            ("It doesn’t show any people, and the bench is empty.", "bench"),
            ("A desk without a laptop. A lamp stands by.", "desk, lamp"),
            ("The driver is not visible in the truck.", "truck"),
            ("A man without a shirt is holding a frisbee near a dog.", "man, frisbee, dog"),
            ("The cat is not moving and sits on a chair.", "cat, chair"),
            ("A No Parking notice stands next to a car.", "car"),
            ("Not only a cat is here.", "cat"),
            // Words with another meaning.
            ("An orange wall, and a door that is orange.", ""),
            ("An orange and white cat sniffs an orange.", "cat, orange"),
            ("Apples and oranges lie on a glass table.", "Apples, oranges, table"),
            ("A man can see a can of soda, and watches a dog.", "man, can, dog"),
            ("He holds a cup and watches the game.", "cup"),
            ("A baseball player at a baseball game holds a baseball.", "player, baseball"),
            ("She is facing the camera in a tank top.", ""),
            // Names that describe something else.
            ("A pizza box at the train station, near train tracks.", "box"),
            ("A bus stop, where a bus stops. Give children pizza.", "bus, children, pizza"),
            ("A baby elephant behind home plate.", "elephant"),
            // Lists and Markdown.
            (
                "1. **Chair**: red\n2. _Coffee table_\n- cup\n- bowl",
                "Chair, Coffee table, cup, bowl",
            ),
            ("The 'sofa' is red.", "sofa"),
            ("### No text\n* A vase", "vase"),
        ] {
            assert_eq!(found(&[Names::built_in()], text), expected, "in {text:?}");
        }
    }

    #[test]
    fn own_names_come_before_the_built_in_rules() {
        let added = ["Pallet Jack", "tank top"].map(|name| Name::parse(name).unwrap());
        let added = Names::from_iter(added);
        let text = "Two pallet jacks, and a tank top.";
        assert_eq!(found(&[&added, Names::built_in()], text), "pallet jacks, tank top");
    }

    #[test]
    fn a_lead_in_bears_on_the_text_and_is_not_reported() {
        let spans = |lead_in, text| {
            let mentions = Finder(&[Names::built_in()]).find_after(lead_in, text);
            Vec::from_iter(
                mentions.into_iter().map(|mention| (mention.name.singular.clone(), mention.span)),
            )
        };
        assert_eq!(spans("A dog, but no", " cat."), []);
        assert_eq!(spans("A cat and a hot", " dog."), [("hot dog".into(), 0..4)]);
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]

        #[test]
        fn any_text_gives_mentions_in_order(text in "(cat|İ|no|n|t|s|orange|an|[-'’ *.,\n🐕]){0,14}") {
            let spans = Finder(&[Names::built_in()]).find(&text).into_iter().map(|mention| mention.span);
            let spans = Vec::from_iter(spans);
            prop_assert!(spans.is_sorted_by(|a, b| a.end <= b.start));
            prop_assert!(spans.into_iter().all(|span| text.get(span).is_some()));
        }
    }
}
