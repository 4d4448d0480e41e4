//! Guesses from the prompt and the answer's own text: what followed its latest tokens before.

use super::Guess;

/// By the length of the match. These fit how often such a guess is right in captions.
const DOUBTS: [f32; 8] = [8.0, 5.0, 3.0, 2.0, 0.8, 0.5, 0.4, 0.2];

/// The search goes no further back, so that a long chat does not slow each step.
const TOKENS_SEARCHED: usize = 8192;

/// The token that followed the latest of the longest matches.
pub fn guess(tokens: &[u32]) -> Option<Guess> {
    let tokens = &tokens[tokens.len().saturating_sub(TOKENS_SEARCHED)..];
    let (&last, before) = tokens.split_last()?;
    let (mut longest, mut follower, mut votes, mut cases) = (0, 0, 0, 0);
    for (end, _) in before.iter().enumerate().rev().filter(|&(_, &token)| token == last) {
        let pairs = tokens[..=end].iter().rev().zip(tokens.iter().rev());
        let length = pairs.take(DOUBTS.len()).take_while(|(a, b)| a == b).count();
        if length > longest {
            (longest, follower, votes, cases) = (length, tokens[end + 1], 0, 0);
        }
        if length == longest {
            votes += usize::from(tokens[end + 1] == follower);
            cases += 1;
        }
    }
    Some(Guess::of(follower, votes, cases, DOUBTS[longest.checked_sub(1)?]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_longer_match_beats_a_later_one_and_is_surer() {
        assert_eq!(guess(&[1, 2, 3]), None);
        let short = guess(&[2, 7, 2, 8, 2]).unwrap();
        let long = guess(&[1, 2, 7, 2, 8, 1, 2]).unwrap();
        assert_eq!((short.token, long.token), (8, 7));
        assert!(short.chance < long.chance);
    }
}
