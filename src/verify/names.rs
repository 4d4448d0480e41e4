//! The names of objects that a check looks for, and the question that it asks about each.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::{Arc, LazyLock};

use anyhow::{Result, ensure};

use super::words::words;
use crate::labels::plural;
use crate::storage::files::read_lines;

pub struct Name {
    pub singular: String,
    /// Whether the word is often a verb or an adjective.
    pub is_ambiguous: bool,
    quantity: Quantity,
}

#[derive(Clone, Copy, PartialEq)]
enum Quantity {
    Countable,
    /// Like "broccoli".
    Uncountable,
    /// Like "scissors".
    Pair,
}

impl Name {
    /// The most bytes in a name.
    pub const LONGEST: usize = 64;

    /// Parses one entry, written as the top of `objects.txt` describes.
    pub fn parse(entry: &str) -> Result<Self> {
        ensure!(entry.len() <= Self::LONGEST, "a name takes up to {} bytes", Self::LONGEST);
        let entry = entry.trim().to_lowercase();
        let (quantity, name) = match (entry.strip_prefix("some "), entry.strip_prefix("pair of ")) {
            (Some(name), _) => (Quantity::Uncountable, name),
            (_, Some(name)) => (Quantity::Pair, name),
            _ => (Quantity::Countable, &*entry),
        };
        let words = words(name.trim_end_matches('?'));
        ensure!(
            !words.is_empty() && words.iter().all(|word| !word.is_punctuation()),
            "`{entry}` is not one name. A name has only letters, digits, hyphens and spaces"
        );
        let singular = Vec::from_iter(words.into_iter().map(|word| word.text)).join(" ");
        Ok(Self { singular, is_ambiguous: name.ends_with('?'), quantity })
    }

    pub fn question(&self) -> String {
        let name = &self.singular;
        let sounds_like_vowel = name.starts_with(['a', 'e', 'i', 'o', 'u'])
            && !["uni", "uk", "ur", "eu"].iter().any(|start| name.starts_with(start));
        let article = match self.quantity {
            Quantity::Countable if sounds_like_vowel => "an",
            Quantity::Countable => "a",
            Quantity::Uncountable => "any",
            Quantity::Pair => "a pair of",
        };
        format!("Does the image contain {article} {name}?")
    }

    /// The singular, and any plural.
    pub fn forms(&self) -> Vec<String> {
        let mut forms = vec![self.singular.clone()];
        if self.quantity == Quantity::Countable {
            forms.push(plural(&self.singular));
        }
        let irregular = [
            ("person", "people"),
            ("ox", "oxen"),
            ("cactus", "cacti"),
            ("mango", "mangoes"),
            ("mosquito", "mosquitoes"),
            ("buffalo", "buffaloes"),
        ];
        let matching = irregular.into_iter().filter(|(singular, _)| *singular == self.singular);
        forms.extend(matching.map(|(_, plural)| plural.into()));
        forms
    }
}

#[derive(Default)]
pub struct Names {
    by_form: HashMap<String, Arc<Name>>,
    /// The most words in a name.
    pub longest: usize,
}

static BUILT_IN: LazyLock<Names> = LazyLock::new(|| Names::listed(include_str!("objects.txt")));

impl Names {
    pub fn built_in() -> &'static Self {
        &BUILT_IN
    }

    /// From one of our own lists.
    pub(super) fn listed(list: &str) -> Self {
        entries(list).map(|entry| Name::parse(entry).expect("the list is tested")).collect()
    }

    pub fn read(path: &Path) -> Result<Self> {
        let parse = |line: &str| entries(line).map(Name::parse).collect::<Result<Vec<_>>>();
        Ok(read_lines(path, parse)?.into_iter().flatten().collect())
    }

    pub fn questions(&self) -> BTreeSet<String> {
        self.by_form.values().map(|name| name.question()).collect()
    }

    /// `form` is in lower case. It may have hyphens for spaces, as in "cell-phone".
    pub fn get(&self, form: &str) -> Option<&Arc<Name>> {
        self.by_form.get(form).or_else(|| self.by_form.get(&form.replace('-', " ")))
    }
}

impl FromIterator<Name> for Names {
    fn from_iter<T: IntoIterator<Item = Name>>(names: T) -> Self {
        let mut all = Self::default();
        for name in names.into_iter().map(Arc::new) {
            all.longest = all.longest.max(name.singular.split(' ').count());
            all.by_form.extend(name.forms().into_iter().map(|form| (form, name.clone())));
        }
        all
    }
}

/// A list's entries, which commas or line ends separate. Lines that start with `#` are skipped.
pub fn entries(list: &str) -> impl Iterator<Item = &str> {
    let lines = list.lines().filter(|line| !line.starts_with('#'));
    lines.flat_map(|line| line.split(',')).map(str::trim).filter(|entry| !entry.is_empty())
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn the_list_has_over_a_thousand_names_and_none_twice() {
        let mut seen = HashSet::new();
        for entry in entries(include_str!("objects.txt")) {
            assert!(seen.insert(Name::parse(entry).unwrap().singular), "{entry}");
        }
        assert!(seen.len() > 1000);
    }

    #[test]
    fn questions_are_good_english() {
        for (form, thing) in [
            ("knives", "a knife"),
            ("people", "a person"),
            ("umbrellas", "an umbrella"),
            ("ottomans", "an ottoman"),
            ("mosquitoes", "a mosquito"),
            ("unicycle", "a unicycle"),
            ("broccoli", "any broccoli"),
            ("scissors", "a pair of scissors"),
        ] {
            let question = Names::built_in().get(form).unwrap().question();
            assert_eq!(question, format!("Does the image contain {thing}?"));
        }
    }
}
