//! Guesses from earlier answers: what most often followed the same few tokens in them.

use std::hash::{BuildHasher, RandomState};

use bytemuck::Zeroable;

use super::Guess;

/// By the length of the run, from one token up. These fit how often such a guess is right in captions.
const DOUBTS: [f32; 4] = [3.5, 2.0, 1.6, 1.3];

/// This is 16 MB, and holds the runs of about a thousand captions. A new run replaces an old one.
const ENTRIES: usize = 1 << 20;

/// What is known of one run of tokens.
#[derive(Clone, Copy, Zeroable)]
struct Entry {
    /// The part of the run's hash that its place in the table does not show.
    check: u32,
    /// The token that has followed it most often, and how often.
    follower: u32,
    votes: u16,
    /// How often any token has followed it.
    cases: u16,
    /// How often its last token has followed those before it.
    times_ended: u16,
}

/// A run is found by a hash of its tokens and of the request's cache salt, so one API key's answers
/// never draft for another's.
pub struct EarlierAnswers {
    entries: Vec<Entry>,
    hasher: RandomState,
}

impl EarlierAnswers {
    pub fn new() -> Self {
        Self { entries: bytemuck::zeroed_vec(ENTRIES), hasher: RandomState::new() }
    }

    /// One for each run that ends `tokens`, and has come before.
    pub fn guesses(&self, salt: Option<&str>, tokens: &[u32]) -> impl Iterator<Item = Guess> {
        last_runs(tokens).zip(DOUBTS).filter_map(move |(run, doubt)| {
            let (place, check) = self.find(salt, run);
            let Entry { follower, votes, cases, .. } = self.entries[place];
            let is_known = self.entries[place].check == check && cases > 0;
            is_known.then(|| Guess::of(follower, votes.into(), cases.into(), doubt))
        })
    }

    pub fn add(&mut self, salt: Option<&str>, tokens: &[u32], follower: u32) {
        for run in last_runs(tokens) {
            let longer = self.entry(salt, &[run, &[follower]].concat());
            longer.times_ended = longer.times_ended.saturating_add(1);
            let votes = longer.times_ended;
            let entry = self.entry(salt, run);
            entry.cases = entry.cases.saturating_add(1);
            if votes >= entry.votes {
                // The longer run may have outlasted an earlier entry for this one.
                (entry.follower, entry.votes) = (follower, votes.min(entry.cases));
            }
            if entry.cases == u16::MAX {
                *entry = Entry::zeroed();
            }
        }
    }

    fn entry(&mut self, salt: Option<&str>, run: &[u32]) -> &mut Entry {
        let (place, check) = self.find(salt, run);
        let entry = &mut self.entries[place];
        if entry.check != check {
            *entry = Entry { check, ..Entry::zeroed() };
        }
        entry
    }

    fn find(&self, salt: Option<&str>, run: &[u32]) -> (usize, u32) {
        let hash = self.hasher.hash_one((salt, run));
        (hash as usize % ENTRIES, (hash >> u32::BITS) as u32)
    }
}

/// The shortest first.
fn last_runs(tokens: &[u32]) -> impl Iterator<Item = &[u32]> {
    (1..=DOUBTS.len().min(tokens.len())).map(|length| &tokens[tokens.len() - length..])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_commonest_follower_is_guessed_under_its_own_salt_alone() {
        let mut earlier = EarlierAnswers::new();
        [7, 8, 7, 9].into_iter().for_each(|token| earlier.add(Some("a"), &[1], token));
        let guesses = |salt| Vec::from_iter(earlier.guesses(salt, &[5, 1]));
        assert_eq!(guesses(Some("a")), [Guess::of(7, 2, 4, DOUBTS[0])]);
        assert_eq!([guesses(Some("b")), guesses(None)], [[], []]);
    }
}
