//! Where an answer should have ended, judged with hindsight.

use std::ops::RangeInclusive;

use crate::verify::ends_sentence;

/// What a token costs, beside the rewards for names. A real object pays for about 80.
const TOKEN_COST: f32 = 0.006;

/// A description is not ended before this many tokens, or it would no longer be "in detail".
const FEWEST_TOKENS: usize = 140;

/// The weights in the loss: of going on while too little has been said, and of ending.
const TOO_SOON: f32 = 0.2;
const TIME_TO_END: f32 = 0.2;

/// Ending at a stated length weighs more, or the many places where a description goes on outvote it.
const STATED_END: f32 = 0.8;

/// Going on for what comes later weighs as much as that earns, up to this.
const MOST_AT_STAKE: f32 = 0.4;

/// A lesson stops after this many places at which the answer should have ended. The rest costs time,
/// and will never be reached once the first is learned.
const MOST_MISSED_ENDS: usize = 3;

/// How long a prompt asks its answer to be.
#[derive(Clone)]
pub enum Length {
    /// A description goes on while new things are named, and is corrected if it ends too soon.
    Detailed,
    /// The same, but it may end soon.
    Open,
    /// The user's prompt may state any length, so only an answer that runs long is corrected.
    Unknown,
    Sentences(RangeInclusive<usize>),
}

/// The end of a sentence, at which the model chooses between ending its turn and going on.
#[derive(Debug, PartialEq)]
pub struct Ending {
    /// The index of the token that follows the sentence.
    pub place: usize,
    pub should_end: bool,
    pub weight: f32,
}

/// An answer, token by token. If it ended by itself, the last token is the end of its turn.
pub struct Answered<'a> {
    pub spellings: &'a [String],
    pub earnings: &'a [f32],
    pub has_ended: bool,
}

impl Answered<'_> {
    /// Also returns how many of the answer's tokens the lesson needs.
    pub fn endings(&self, length: &Length) -> (Vec<Ending>, usize) {
        let places = self.sentence_ends();
        let mut endings = Vec::new();
        let mut missed = 0;
        for (index, &place) in places.iter().enumerate() {
            let ends_here = self.has_ended && place + 1 == self.spellings.len();
            let verdict = match length {
                Length::Sentences(wanted) if index + 1 < *wanted.start() => Some((false, TOO_SOON)),
                Length::Sentences(wanted) => {
                    (index + 1 >= *wanted.end()).then_some((true, STATED_END))
                }
                Length::Detailed if place < FEWEST_TOKENS => Some((false, TOO_SOON)),
                Length::Open if place < FEWEST_TOKENS && !ends_here => Some((false, TOO_SOON)),
                // After the last sentence, nothing is known of what would have followed.
                _ if place < FEWEST_TOKENS || index + 1 == places.len() => None,
                _ => Some(match self.most_to_gain(&places[index..]) {
                    ..=0.0 => (true, TIME_TO_END),
                    gain => (false, gain.min(MOST_AT_STAKE)),
                }),
            };
            let Some((should_end, weight)) = verdict else { continue };
            endings.push(Ending { place, should_end, weight });
            missed += usize::from(should_end);
            if missed == MOST_MISSED_ENDS {
                return (endings, place + 1);
            }
        }
        (endings, self.spellings.len())
    }

    /// What is gained by going on from the first of `places` to the best of the others.
    fn most_to_gain(&self, places: &[usize]) -> f32 {
        let gain = |&end: &usize| {
            self.earnings[places[0]..end].iter().map(|earned| earned - TOKEN_COST).sum()
        };
        places[1..].iter().map(gain).fold(f32::MIN, f32::max)
    }

    /// Only full stops count, since an answer must not end with a heading.
    fn sentence_ends(&self) -> Vec<usize> {
        let mut places = Vec::new();
        let mut sentence = String::new();
        for (place, spelling) in self.spellings.iter().enumerate() {
            let is_end_of_turn = self.has_ended && place + 1 == self.spellings.len();
            if is_end_of_turn || ends_sentence(&sentence, spelling) {
                let has_stop =
                    sentence.trim_end_matches(['"', '”', ')']).ends_with(['.', '!', '?']);
                places.extend((has_stop || is_end_of_turn).then_some(place));
                sentence.clear();
            }
            sentence += spelling;
        }
        places
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each sentence has 50 tokens, and its first earns as given. The answer then ends.
    fn verdicts(earned: &[f32], length: Length) -> (String, usize) {
        let mut spellings = Vec::new();
        let mut earnings = Vec::new();
        for &amount in earned {
            spellings.extend([" word"; 49].into_iter().chain(["."]).map(String::from));
            earnings.extend([amount].into_iter().chain([0.0; 49]));
        }
        spellings.push("<end>".into());
        earnings.push(0.0);
        let (endings, needed) =
            Answered { spellings: &spellings, earnings: &earnings, has_ended: true }
                .endings(&length);
        let word = |ending: &Ending| {
            format!("{} {}", if ending.should_end { "end" } else { "on" }, ending.place)
        };
        (Vec::from_iter(endings.iter().map(word)).join(", "), needed)
    }

    #[test]
    fn a_description_goes_on_while_that_pays_and_its_filler_is_left_out_of_the_lesson() {
        let earned = [0.0, 0.0, 0.0, 0.5, -1.0, 0.5, 0.0, 0.0, 0.0, 0.0];
        let expected = "on 50, on 100, on 150, end 200, on 250, end 300, end 350";
        assert_eq!(verdicts(&earned, Length::Detailed), (expected.into(), 351));
    }

    #[test]
    fn a_short_answer_is_corrected_only_if_detail_was_asked_for() {
        assert_eq!(verdicts(&[0.0; 2], Length::Detailed).0, "on 50, on 100");
        assert_eq!(verdicts(&[0.0; 2], Length::Open).0, "on 50");
        assert_eq!(verdicts(&[0.0; 2], Length::Unknown).0, "");
    }

    #[test]
    fn a_stated_length_holds_whatever_is_left_to_name() {
        assert_eq!(verdicts(&[0.5; 4], Length::Sentences(2..=3)).0, "on 50, end 150, end 200");
    }
}
