//! Rewards for the tokens that the model chose or nearly chose, by the objects that they name.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::Arc;

use crate::eval::Item;
use crate::eval::benchmarks::{Chair, Claim, words};
use crate::kernels::Logprobs;
use crate::labels::{is_plural, is_vague};
use crate::prompt::Vocabulary;
use crate::verify::{Finder, Mention, Name, Names};

/// The rewards for naming a real object and an invented one. Without the first, saying less would
/// win.
const REAL: f32 = 0.5;
const INVENTED: f32 = -1.0;

/// A word such as "vehicle" is never wrong, so it would otherwise be the safest.
const VAGUE: f32 = -0.25;

/// Nor is "a person" ever wrong. It earns this where there is one, and that where there are several.
const PERSON: &str = "person";
const ONE_PERSON: f32 = 0.25;
const ONE_PERSON_FOR_SEVERAL: f32 = -0.6;

/// A plural for one thing is false, and would otherwise be the safest word for anything.
const SEVERAL_FOR_ONE: f32 = INVENTED;

/// A singular for several is true, but says too little. "A man" among others earns nothing.
const ONE_FOR_SEVERAL: f32 = 0.25;

/// Tells whether "a person" is true where no label does.
const ARE_THERE_SEVERAL: &str = "Does the image contain more than one person?";

/// Naming an object again costs this share of its penalty, and earns no reward.
const AGAIN: f32 = 0.2;

/// After "There is also a", any object may be wrong. So the words before a name get this share of
/// its reward, less with each token between them.
const LEAD_IN: f32 = 0.7;
const LEAD_IN_DECAY: f32 = 0.8;

/// The penalty for each token that completes a run of `RUN` tokens that has come before.
const REPEATING: f32 = -0.02;
const RUN: usize = 7;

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
    /// The worth is that of naming it for the first time.
    Labelled {
        class: usize,
        is_plural: bool,
        worth: f32,
    },
    /// Only the model can say whether it is there.
    Judged(Arc<Name>),
    /// "Person" or "people", where no label says how many there are.
    Uncounted {
        name: Arc<Name>,
        is_plural: bool,
    },
    Vague,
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
                    object.questions().is_empty() || logprob.exp() > LEAST_CHANCE_TO_ASK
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
        Namings { draws, namings }
    }

    fn named_by(&self, token: u32, context: &str) -> Option<Object> {
        let text = [context, &self.vocabulary.text(token)].concat();
        let is_own = |(span, _): &(Range<usize>, _)| span.end > context.len();
        self.objects(&text).into_iter().find(is_own).map(|(_, object)| object)
    }

    /// Objects that only `verify` knows count too, or the directions would learn just to avoid the
    /// labelled words.
    fn objects(&self, text: &str) -> Vec<(Range<usize>, Object)> {
        let is_vague = |word: &str| match self.labels {
            Some((chair, _)) => chair.is_vague(word),
            None => is_vague(&word.to_lowercase()),
        };
        let vague = words(text).into_iter().filter(|span| is_vague(&text[span.clone()]));
        let mut objects = Vec::from_iter(vague.map(|span| (span, Object::Vague)));
        if let Some((chair, item)) = self.labels {
            let labelled = |claim: Claim| {
                let worth =
                    labelled_worth(&claim, chair.name(claim.object), &text[claim.span.clone()]);
                (
                    claim.span,
                    Object::Labelled { class: claim.object, is_plural: claim.is_plural, worth },
                )
            };
            objects.extend(chair.claims(item, text).into_iter().map(labelled));
        }
        for Mention { name, span } in Finder(&[self.names, Names::built_in()]).find(text) {
            if objects.iter().all(|(other, _)| other.end <= span.start || span.end <= other.start) {
                let is_plural = is_plural(&text[span.clone()].to_lowercase());
                objects.push(match name.singular == PERSON {
                    true => (span, Object::Uncounted { name, is_plural }),
                    false => (span, Object::Judged(name)),
                });
            }
        }
        objects
    }
}

fn labelled_worth(claim: &Claim, class: &str, word: &str) -> f32 {
    let is_miscounted = claim.are_several == Some(!claim.is_plural);
    match (claim.is_real, is_miscounted) {
        (false, _) => INVENTED,
        (true, true) if word.eq_ignore_ascii_case(PERSON) => ONE_PERSON_FOR_SEVERAL,
        (true, false) if word.eq_ignore_ascii_case(PERSON) => ONE_PERSON,
        (true, true) if claim.is_plural => SEVERAL_FOR_ONE,
        (true, true) if class == PERSON => 0.0,
        (true, true) => ONE_FOR_SEVERAL,
        (true, false) => REAL,
    }
}

impl Object {
    /// Whether naming this adds nothing once `earlier` has been named. A plural adds to a singular.
    fn repeats(&self, earlier: &Self) -> bool {
        match (self, earlier) {
            (
                Self::Labelled { class, is_plural, .. },
                Self::Labelled { class: other, is_plural: was_plural, .. },
            ) => class == other && (!is_plural || *was_plural),
            (
                Self::Judged(name) | Self::Uncounted { name, .. },
                Self::Judged(other) | Self::Uncounted { name: other, .. },
            ) => name.singular == other.singular,
            _ => false,
        }
    }

    fn questions(&self) -> Vec<String> {
        match self {
            Self::Judged(name) => vec![name.question()],
            Self::Uncounted { name, .. } => vec![name.question(), ARE_THERE_SEVERAL.into()],
            Self::Labelled { .. } | Self::Vague => Vec::new(),
        }
    }

    fn worth(&self, confidences: &HashMap<String, f64>) -> f32 {
        let expected = |question: &str, if_yes: f32, if_no: f32| {
            let confidence = confidences[question] as f32;
            confidence * if_yes + (1.0 - confidence) * if_no
        };
        match self {
            Self::Labelled { worth, .. } => *worth,
            Self::Judged(name) => expected(&name.question(), REAL, INVENTED),
            Self::Uncounted { name, is_plural } => {
                let if_real = match is_plural {
                    true => expected(ARE_THERE_SEVERAL, REAL, SEVERAL_FOR_ONE),
                    false => expected(ARE_THERE_SEVERAL, ONE_PERSON_FOR_SEVERAL, ONE_PERSON),
                };
                expected(&name.question(), if_real, INVENTED)
            }
            Self::Vague => VAGUE,
        }
    }
}

impl Namings<'_> {
    /// The questions that the model must answer about the photo, one for each unlabelled object.
    pub fn questions(&self) -> HashSet<String> {
        self.namings.iter().flat_map(|naming| naming.object.questions()).collect()
    }

    /// `confidences` has one for each of the questions.
    pub fn rewards(&self, confidences: &HashMap<String, f64>) -> Vec<Reward> {
        let mut rewards =
            Vec::from_iter(self.namings.iter().map(|naming| self.reward(naming, confidences)));
        rewards.extend(self.lead_ins(&rewards));
        rewards.extend(self.against_repeating());
        rewards
    }

    /// For each token of the answer, what it earned by naming something.
    pub fn earnings(&self, confidences: &HashMap<String, f64>) -> Vec<f32> {
        let mut earnings = vec![0.0; self.draws.len()];
        for naming in self.namings.iter().filter(|naming| naming.is_said) {
            earnings[naming.place] += self.reward(naming, confidences).amount;
        }
        earnings
    }

    fn reward(&self, naming: &Naming, confidences: &HashMap<String, f64>) -> Reward {
        let &Naming { place, token, ref object, .. } = naming;
        let is_again = (self.namings.iter()).any(|earlier| {
            earlier.is_said && earlier.place < place && object.repeats(&earlier.object)
        });
        let worth = object.worth(confidences);
        Reward { place, token, amount: if is_again { AGAIN * worth.min(0.0) } else { worth } }
    }

    fn lead_ins(&self, of_names: &[Reward]) -> Vec<Reward> {
        let mut expected = vec![0.0; self.draws.len()];
        for &Reward { place, token, amount } in of_names {
            let scored = self.draws[place].top.iter().find(|(candidate, _)| *candidate == token);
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
}
