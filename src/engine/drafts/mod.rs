//! Guesses an answer's next tokens, so that one step can try several.
//!
//! A step of few rows spends its time reading the weights, so further rows cost little. A *draft*
//! is a guessed token that gets such a row. Each token is still drawn as it would be with no drafts,
//! and a draft's row is used only if the draw before it gave that very token.

mod earlier;
mod repeats;

use super::Request;
use earlier::EarlierAnswers;

/// The most drafts for one answer in one step.
pub const MOST_DRAFTS: usize = 7;

/// A draft with a lower chance is not worth a row, however idle the device is.
const LEAST_CHANCE: f32 = 0.2;

/// How much of a [`Record`] outlasts each token.
const MEMORY: f32 = 0.95;

/// A new [`Record`] counts as having this many hits, all of which were expected.
const PRIOR_HITS: f32 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq)]
struct Guess {
    token: u32,
    chance: f32,
}

impl Guess {
    /// The token came in `votes` of `cases`. `doubt` counts as further cases in which it did not.
    fn of(token: u32, votes: usize, cases: usize, doubt: f32) -> Self {
        Self { token, chance: votes as f32 / (cases as f32 + doubt) }
    }
}

/// Totals since the engine started.
#[derive(Clone, Copy, Default)]
pub struct DraftCounts {
    /// How often an answer has had any drafts in a step.
    pub tries: u64,
    pub drafted: u64,
    /// By a draft's place among those of its step.
    pub accepted: [u64; MOST_DRAFTS],
}

/// How the guesses for one answer have fared of late, whether or not they became drafts.
#[derive(Default)]
pub struct Record {
    hits: f32,
    expected_hits: f32,
    /// The share of tokens that a draft would have saved a step.
    pub gain: f32,
}

impl Record {
    /// Guesses that hit less often than their chances say are believed less.
    fn trust(&self) -> f32 {
        ((self.hits + PRIOR_HITS) / (self.expected_hits + PRIOR_HITS)).min(1.0)
    }

    fn add(&mut self, guess: Option<Guess>, token: u32) {
        let Guess { token: guessed, chance } = guess.unwrap_or(Guess { token, chance: 0.0 });
        let is_hit = guess.is_some() && guessed == token;
        let saves_step = is_hit && chance * self.trust() > LEAST_CHANCE;
        self.hits = MEMORY * self.hits + f32::from(is_hit);
        self.expected_hits = MEMORY * self.expected_hits + chance;
        self.gain = MEMORY * self.gain + (1.0 - MEMORY) * f32::from(saves_step);
    }
}

pub struct Drafter {
    pub counts: DraftCounts,
    earlier: EarlierAnswers,
    spare_rows: usize,
}

impl Drafter {
    /// `spare_rows` is as in [`crate::executor::Limits`].
    pub fn new(spare_rows: usize) -> Self {
        Self { counts: DraftCounts::default(), earlier: EarlierAnswers::new(), spare_rows }
    }

    /// The chance at which one more row pays for itself, in a step that has these already. It nears
    /// one as the batch fills.
    pub fn chance_needed(&self, rows: usize) -> f32 {
        (rows as f32 / (rows + self.spare_rows) as f32).max(LEAST_CHANCE)
    }

    /// The token that is likeliest to follow `tokens`, of those in the mask, and its chance.
    pub fn next(
        &self,
        request: &Request,
        tokens: &[u32],
        allowed: Option<&[u32]>,
        record: &Record,
    ) -> Option<(u32, f32)> {
        if let Some(forced) = allowed.and_then(super::guide::forced_by) {
            return Some((forced, 1.0));
        }
        let guess = self.guess(request, tokens, allowed)?;
        Some((guess.token, guess.chance * record.trust()))
    }

    /// Takes note that an answer has gone on from `tokens` with `token`.
    pub fn learn(&mut self, request: &Request, tokens: &[u32], token: u32, record: &mut Record) {
        record.add(self.guess(request, tokens, None), token);
        self.earlier.add(request.cache_salt.as_deref(), tokens, token);
    }

    fn guess(&self, request: &Request, tokens: &[u32], allowed: Option<&[u32]>) -> Option<Guess> {
        let earlier = self.earlier.guesses(request.cache_salt.as_deref(), tokens);
        let is_allowed = |&Guess { token, .. }: &Guess| {
            allowed.is_none_or(|mask| crate::kernels::is_in_mask(mask, token as usize))
        };
        let guesses = earlier.chain(repeats::guess(tokens)).filter(is_allowed);
        guesses.max_by(|a, b| a.chance.total_cmp(&b.chance))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn guesses_that_miss_lose_trust_and_hits_win_it_back() {
        let sure = Some(Guess { token: 1, chance: 0.8 });
        let mut record = Record::default();
        (0..20).for_each(|_| record.add(sure, 2));
        assert!(0.8 * record.trust() < LEAST_CHANCE && record.gain == 0.0);
        (0..20).for_each(|_| record.add(sure, 1));
        assert!(record.trust() > 0.8 && record.gain > 0.5);
    }
}
