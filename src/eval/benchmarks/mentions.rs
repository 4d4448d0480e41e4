//! Finds the objects that a caption names, by CHAIR's rules.

use std::ops::Range;

use super::words::{follows_determiner, tokens};
use crate::labels::{Objects, plural};

/// Pairs that count as one word and name no object, though one of their halves does. The last two
/// are COCO objects, and apply only where the labels have no such class.
const NOT_OBJECTS: [&str; 4] = ["home plate", "train track", "hot dog", "teddy bear"];

/// Before one of these words, "baby" or "adult" does not name a person.
const ANIMALS: &str = "bird cat dog horse sheep cow elephant bear zebra giraffe animal cub";

/// Names in CHAIR's own file that its scorer never matches as written.
const UNMATCHED: [&str; 6] =
    ["motor bike", "cheesecake", "iphone", "stove top oven", "men", "cheesecakes"];

/// Verbs that the published scorer reduces to the name of an object.
const VERBS: [(&str, &str); 15] = [
    ("seated", "seat"),
    ("seating", "seat"),
    ("skiing", "ski"),
    ("skateboarding", "skateboard"),
    ("snowboarding", "snowboard"),
    ("tied", "tie"),
    ("tying", "tie"),
    ("trained", "train"),
    ("bearing", "bear"),
    ("biking", "bike"),
    ("bowing", "bow"),
    ("monitoring", "monitor"),
    ("grooming", "groom"),
    ("boating", "boat"),
    ("kayaking", "kayak"),
];

pub struct Reader {
    pub objects: Objects,
    /// Whether to copy the published scorer's mistakes, so that figures compare with others'.
    pub is_official: bool,
}

pub struct Mention {
    pub object: usize,
    pub span: Range<usize>,
    /// How many words come before it.
    pub place: usize,
}

impl Reader {
    /// The mentions, and the length in words. Punctuation counts, and a name counts once.
    pub fn read(&self, text: &str) -> (Vec<Mention>, usize) {
        let spans = tokens(text);
        let words = Vec::from_iter(spans.iter().map(|span| text[span.clone()].to_lowercase()));
        let is = |word: &str, name: &str| word == name || word == plural(name);
        let has_toilet = words.iter().any(|word| is(word, "toilet"));
        let mut mentions = Vec::new();
        let mut length = 0;
        let mut at = 0;
        while at < words.len() {
            let word = &*words[at];
            let next = words.get(at + 1).map_or("", String::as_str);
            let is_qualifier = (is(word, "baby") || is(word, "adult"))
                && ANIMALS.split(' ').any(|animal| is(next, animal))
                || is(word, "passenger") && (is(next, "jet") || is(next, "train"));
            let (taken, name) = match self.longest_name(&words[at..]) {
                _ if is_qualifier => (2, next.into()),
                None | Some(1)
                    if NOT_OBJECTS.iter().any(|pair| is(&format!("{word} {next}"), pair)) =>
                {
                    (2, String::new())
                }
                _ if is(word, "toilet") && is(next, "seat") => (2, word.into()),
                Some(taken) => (taken, words[at..at + taken].join(" ")),
                None => {
                    (1, self.as_verb(word, at.checked_sub(1).map(|before| &*words[before])).into())
                }
            };
            if !(has_toilet && is(&name, "seat")) {
                let span = spans[at].start..spans[at + taken - 1].end;
                mentions.extend(self.objects.find(&name).map(|object| Mention {
                    object,
                    span,
                    place: length,
                }));
                length += 1;
            }
            at += taken;
        }
        (mentions, length)
    }

    fn longest_name(&self, words: &[String]) -> Option<usize> {
        (1..=words.len().min(self.objects.longest)).rev().find(|&count| {
            let name = words[..count].join(" ");
            self.objects.find(&name).is_some() && !(self.is_official && UNMATCHED.contains(&&*name))
        })
    }

    fn as_verb(&self, word: &str, previous: Option<&str>) -> &'static str {
        let stem = VERBS.iter().find(|(form, _)| *form == word).map(|(_, stem)| *stem);
        stem.filter(|_| self.is_official && !follows_determiner(previous)).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(reader: &Reader, text: &str) -> String {
        Vec::from_iter(
            reader.read(text).0.iter().map(|mention| &*reader.objects.names[mention.object]),
        )
        .join(", ")
    }

    #[test]
    fn pairs_and_qualifiers() {
        let reader = Reader { objects: Objects::common(), is_official: false };
        for (text, expected) in [
            ("Two Women eat hot dogs by a dog's bowl.", "person, hot dog, dog, bowl"),
            ("A baby, and baby elephants.", "person, elephant"),
            ("A passenger train on train tracks.", "train"),
            ("A teddy bear, a bear and knives.", "teddy bear, bear, knife"),
            ("A scarlet carpet, and men seated.", "person"),
        ] {
            assert_eq!(named(&reader, text), expected);
        }
        assert_eq!(reader.read("A hot dog, here.").1, 5);
    }

    #[test]
    fn the_published_scorers_quirks_come_with_its_file() {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(
            &file,
            "\u{feff}Person, man\r\n\r\nchair, seat\r\ntoilet\r\ncake,  cheesecake \r\n",
        )
        .unwrap();
        let reader = Reader { objects: Objects::read(file.path()).unwrap(), is_official: true };
        assert_eq!(named(&reader, "Men eat cheesecake. A man is seated."), "person, chair");
        assert_eq!(named(&reader, "The seat of a toilet."), "toilet");
    }

    #[test]
    fn only_the_labelled_categories_count() {
        let categories = ["person", "man", "fork lift truck"].map(String::from);
        let reader = Reader { objects: Objects::only(&categories), is_official: false };
        assert_eq!(
            named(&reader, "A girl, men, a dog and fork lift trucks"),
            "person, man, fork lift truck"
        );
        let reader = Reader { objects: Objects::only(&["dog".into()]), is_official: false };
        assert_eq!(named(&reader, "A puppy eats hot dogs"), "dog");
    }
}
