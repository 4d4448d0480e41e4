//! That a thing has a colour, as in "a red car" and "the car is red".

use std::sync::LazyLock;

use super::{Claim, Kind};
use crate::verify::finder::{AFTER_NOUNS, DETERMINERS};
use crate::verify::words::{Word, around, join, words};
use crate::verify::{Finder, Mention, Names};

const COLOURS: &str = "red orange yellow green blue purple violet pink brown black white gray grey \
                       beige tan silver gold golden maroon teal turquoise";
const SHADES: &str = "light dark bright pale deep navy";
const BEFORE_COLOURS: &str = "painted mostly mainly primarily predominantly also";

/// Of a list of colours, with its commas.
const MOST_WORDS: usize = 10;

/// As "wooden" in "a red wooden door".
const MOST_WORDS_BETWEEN: usize = 1;

/// Things that are too often denied to be checked as objects, but whose colours can be.
static OTHER_THINGS: LazyLock<Names> =
    LazyLock::new(|| Names::listed(include_str!("coloured.txt")));

pub fn find(names: &[&Names], sentence: &str) -> Vec<Claim> {
    let words = words(sentence);
    let claim = |Mention { span, .. }| {
        let (before, after) = around(&words, &span);
        let (colours, whole) = match colours_before(before) {
            Some(colours) => (colours, colours[0].span.start..span.end),
            None => {
                let colours = colours_after(after)?;
                (colours, span.start..colours.last()?.span.end)
            }
        };
        let question = format!(
            "Is the {} {}? Answer yes or no.",
            sentence[span].to_lowercase(),
            join(colours).replace('-', " ").replace(" ,", ",")
        );
        Some(Claim::new(Kind::Colour, whole, question))
    };
    Finder(&[names, &[&*OTHER_THINGS]].concat())
        .find(sentence)
        .into_iter()
        .filter_map(claim)
        .collect()
}

fn is_colour(word: &Word) -> bool {
    let is_in = |list: &str, part| list.split(' ').any(|listed| listed == part);
    let mut parts = word.text.split('-');
    parts.clone().any(|part| is_in(COLOURS, part))
        && parts.all(|part| {
            [COLOURS, SHADES, "and colored coloured"].iter().any(|list| is_in(list, part))
        })
}

fn is_of_colours(word: &Word) -> bool {
    is_colour(word) || word.is_in(SHADES) || word.is_in("and ,")
}

/// Drops the joining words at either end.
fn trimmed(run: &[Word]) -> Option<&[Word]> {
    let start = run.iter().position(|word| !word.is_in("and ,"))?;
    run.get(start..=run.iter().rposition(is_colour)?)
}

fn colours_before(before: &[Word]) -> Option<&[Word]> {
    let between = before.iter().rev().take(MOST_WORDS_BETWEEN + 1).position(is_colour)?;
    let (before, between) = before.split_at(before.len() - between);
    let is_adjective = |word: &Word| {
        !word.is_punctuation()
            && !word.text.ends_with("ing")
            && ![AFTER_NOUNS, DETERMINERS, "and or"].iter().any(|list| word.is_in(list))
    };
    let length =
        before.iter().rev().take(MOST_WORDS).take_while(|word| is_of_colours(word)).count();
    trimmed(&before[before.len() - length..]).filter(|_| between.iter().all(is_adjective))
}

fn colours_after(after: &[Word]) -> Option<&[Word]> {
    let (_, rest) = after.split_first().filter(|(verb, _)| verb.is_in("is are"))?;
    let rest = &rest[usize::from(rest.first()?.is_in(BEFORE_COLOURS))..];
    trimmed(&rest[..rest.iter().take(MOST_WORDS).take_while(|word| is_of_colours(word)).count()])
}
