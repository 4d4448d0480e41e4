//! Stands in for labels: the objects that `verify` found in some answers, and which of them the
//! model takes to be there.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;

use super::mentions::Mention;
use super::words::tokens;
use crate::eval::{Answers, Item};
use crate::labels::plural;
use crate::verify::{Checked, Names};

/// The confidence from which an object counts as present. Scoring needs the likelier of yes and no,
/// whereas `verify`'s own threshold is higher, to be cautious.
const EVEN_ODDS: f64 = 0.5;

#[derive(Default)]
pub struct Judged {
    /// Each object's name. Synonyms are separate objects.
    pub names: Vec<String>,
    /// By the text of an answer: each mention's object and bytes.
    mentions: HashMap<String, Vec<(usize, Range<usize>)>>,
}

impl Judged {
    /// Also returns each photo's truth: the objects that any arm names, and that the model does not
    /// deny.
    pub fn new(items: &[Item], arms: &[Answers]) -> (Self, Vec<BTreeSet<usize>>) {
        let mut judged = Self::default();
        let photos = items.iter().map(|item| item.truth + 1).max().unwrap_or(0);
        let mut truths = vec![BTreeSet::new(); photos];
        for arm in arms {
            let verifications = arm.verifications.iter().flatten();
            for ((item, text), verification) in items.iter().zip(&arm.texts).zip(verifications) {
                let mut mentions = Vec::new();
                for checked in &verification.objects {
                    let object = judged.object(checked);
                    mentions.push((object, checked.place.bytes_in(text)));
                    if checked.verdict.confidence.is_none_or(|confidence| confidence >= EVEN_ODDS) {
                        truths[item.truth].insert(object);
                    }
                }
                judged.mentions.insert(text.clone(), mentions);
            }
        }
        (judged, truths)
    }

    fn object(&mut self, checked: &Checked) -> usize {
        let form = checked.text.to_lowercase();
        let name = Names::built_in().get(&form).map_or(form, |name| name.singular.clone());
        // The singular of a name from `--verify-objects` is not known here, so its plural is
        // matched both ways.
        let is_same =
            |known: &String| *known == name || plural(known) == name || *known == plural(&name);
        self.names.iter().position(is_same).unwrap_or_else(|| {
            self.names.push(name);
            self.names.len() - 1
        })
    }

    /// The mentions in one of those answers, and its length in words and punctuation.
    pub fn read(&self, text: &str) -> (Vec<Mention>, usize) {
        let words = tokens(text);
        let mention = |(object, span): &(usize, Range<usize>)| {
            let place = words.partition_point(|word| word.end <= span.start);
            Mention { object: *object, span: span.clone(), place }
        };
        (self.mentions.get(text).into_iter().flatten().map(mention).collect(), words.len())
    }
}
