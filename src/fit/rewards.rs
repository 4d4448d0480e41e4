//! Rewards for the tokens that the model chose or nearly chose, by the objects that they name.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use crate::eval::Item;
use crate::eval::benchmarks::Chair;
use crate::kernels::Logprobs;
use crate::prompt::Vocabulary;
use crate::verify::{Finder, Name, Names};

/// The rewards for naming a real object and an invented one. Without the first, saying less would
/// win. A real object that the model judges is worth more than a labelled one, since the model's
/// doubt always costs it a share of the penalty.
const LABELLED_REAL: f32 = 0.3;
const JUDGED_REAL: f32 = 0.5;
const INVENTED: f32 = -1.0;

/// Naming an object again costs this share of its penalty, and earns no reward.
const AGAIN: f32 = 0.2;

/// After "There is also a", any object may be wrong. So the words before a name get this share of
/// its reward, less with each token between them.
const LEAD_IN: f32 = 0.7;
const LEAD_IN_DECAY: f32 = 0.8;

/// The penalty for each token that completes a run of `RUN` tokens that has come before.
const REPEATING: f32 = -0.02;
const RUN: usize = 7;

/// The penalty for ending the turn, at any place in an answer of more than `LONG_ANSWER` tokens.
/// Otherwise the model would learn to avoid later penalties by stopping early.
const ENDING: f32 = -0.3;
const LONG_ANSWER: usize = 60;

/// The model is not asked about an object that it was less likely than this to name.
const LEAST_CHANCE_TO_ASK: f32 = 0.08;

/// How much of the text before a token can bear on what it names.
const CONTEXT_BYTES: usize = 48;

pub struct Reward {
    /// The token's index in the answer.
    pub place: usize,
    pub token: u32,
    pub amount: f32,
}

/// Finds objects, and knows of the labelled ones whether they are in one photo.
pub struct Spotter<'a> {
    pub labels: Option<(&'a Chair, &'a Item)>,
    pub names: &'a Names,
    pub vocabulary: &'a Vocabulary,
}

#[derive(Clone)]
enum Object {
    Labelled {
        class: usize,
        is_real: bool,
    },
    /// Only the model can say whether it is there.
    Judged(Arc<Name>),
}

/// A token that names an object, or begins to.
struct Naming {
    place: usize,
    token: u32,
    object: Object,
    is_said: bool,
}

/// An answer, with the objects that it named and those that it came close to naming.
pub struct Namings<'a> {
    draws: &'a [Logprobs],
    turn_ends: &'a [u32],
    namings: Vec<Naming>,
}

impl<'a> Spotter<'a> {
    pub fn read(&self, draws: &'a [Logprobs]) -> Namings<'a> {
        let mut text = String::new();
        let mut starts = Vec::new();
        for draw in draws {
            starts.push(text.len());
            text += &self.vocabulary.text(draw.chosen.0);
        }
        let mut namings = Vec::new();
        for (span, object) in self.objects(&text) {
            let place = starts.partition_point(|&start| start <= span.start) - 1;
            namings.push(Naming { place, token: draws[place].chosen.0, object, is_said: true });
        }
        for (place, (draw, start)) in draws.iter().zip(starts).enumerate() {
            let context =
                &text[text.ceil_char_boundary(start.saturating_sub(CONTEXT_BYTES))..start];
            for &(token, logprob) in draw.top.iter().filter(|(token, _)| *token != draw.chosen.0) {
                let is_wanted = |object: &Object| {
                    matches!(object, Object::Labelled { .. }) || logprob.exp() > LEAST_CHANCE_TO_ASK
                };
                let object = self.named_by(token, context).filter(is_wanted);
                namings.extend(object.map(|object| Naming {
                    place,
                    token,
                    object,
                    is_said: false,
                }));
            }
        }
        Namings { draws, turn_ends: &self.vocabulary.turn_ends, namings }
    }

    fn named_by(&self, token: u32, context: &str) -> Option<Object> {
        let text = [context, &self.vocabulary.text(token)].concat();
        let is_own = |(span, _): &(Range<usize>, _)| span.end > context.len();
        self.objects(&text).into_iter().find(is_own).map(|(_, object)| object)
    }

    /// Objects that only `verify` knows count too, or the directions would learn just to avoid the
    /// labelled words.
    fn objects(&self, text: &str) -> Vec<(Range<usize>, Object)> {
        let mut objects = Vec::new();
        if let Some((chair, item)) = self.labels {
            let labelled = |(span, class, is_real)| (span, Object::Labelled { class, is_real });
            objects.extend(chair.mentions(item, text).map(labelled));
        }
        for mention in Finder(&[self.names, Names::built_in()]).find(text) {
            let Range { start, end } = mention.span;
            if objects.iter().all(|(other, _)| other.end <= start || end <= other.start) {
                objects.push((mention.span, Object::Judged(mention.name)));
            }
        }
        objects
    }
}

impl Object {
    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Labelled { class, .. }, Self::Labelled { class: other, .. }) => class == other,
            (Self::Judged(name), Self::Judged(other)) => name.singular == other.singular,
            _ => false,
        }
    }

    fn worth(&self, confidences: &HashMap<String, f64>) -> f32 {
        match self {
            Self::Labelled { is_real: true, .. } => LABELLED_REAL,
            Self::Labelled { is_real: false, .. } => INVENTED,
            Self::Judged(name) => {
                let confidence = confidences[&name.question()] as f32;
                confidence * JUDGED_REAL + (1.0 - confidence) * INVENTED
            }
        }
    }
}

impl Namings<'_> {
    /// The questions that the model must answer about the photo, one for each unlabelled object.
    pub fn questions(&self) -> HashSet<String> {
        let question = |naming: &Naming| match &naming.object {
            Object::Judged(name) => Some(name.question()),
            Object::Labelled { .. } => None,
        };
        self.namings.iter().filter_map(question).collect()
    }

    /// `confidences` has one for each of the questions.
    pub fn rewards(&self, confidences: &HashMap<String, f64>) -> Vec<Reward> {
        let reward = |naming: &Naming| {
            let &Naming { place, token, ref object, .. } = naming;
            let is_earlier =
                |own: &Naming| own.is_said && own.place < place && own.object.is(object);
            let worth = object.worth(confidences);
            let is_again = self.namings.iter().any(is_earlier);
            Reward { place, token, amount: if is_again { AGAIN * worth.min(0.0) } else { worth } }
        };
        let mut rewards = Vec::from_iter(self.namings.iter().map(reward));
        rewards.extend(self.lead_ins(&rewards));
        rewards.extend(self.against_repeating());
        rewards.extend(self.against_ending());
        rewards
    }

    fn lead_ins(&self, of_names: &[Reward]) -> Vec<Reward> {
        let mut expected = vec![0.0; self.draws.len()];
        for &Reward { place, token, amount } in of_names {
            let scored = self.draws[place].top.iter().find(|(own, _)| *own == token);
            expected[place] += scored.map_or(0.0, |(_, logprob)| logprob.exp() * amount);
        }
        let mut rewards = Vec::new();
        let mut ahead = 0.0;
        for (place, draw) in self.draws.iter().enumerate().rev() {
            rewards.push(Reward { place, token: draw.chosen.0, amount: LEAD_IN * ahead });
            ahead = expected[place] + LEAD_IN_DECAY * ahead;
        }
        rewards
    }

    fn against_repeating(&self) -> Vec<Reward> {
        let tokens = Vec::from_iter(self.draws.iter().map(|draw| draw.chosen.0));
        let mut seen = HashSet::new();
        let repeated = (RUN - 1..).zip(tokens.windows(RUN)).filter(|&(_, run)| !seen.insert(run));
        repeated
            .map(|(place, _)| Reward { place, token: tokens[place], amount: REPEATING })
            .collect()
    }

    fn against_ending(&self) -> Vec<Reward> {
        if self.draws.len() <= LONG_ANSWER {
            return Vec::new();
        }
        let at = |place| {
            self.turn_ends.iter().map(move |&token| Reward { place, token, amount: ENDING })
        };
        (0..self.draws.len()).flat_map(at).collect()
    }
}
