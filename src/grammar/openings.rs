//! Keeps the start of a JSON value in one token where the tokenizer has one, as in ` ["`.
//!
//! A model that would like to break the line after ` [` picks that token, and must then open a
//! string with a lone `"`, which its tokenizer never does there. What follows is junk.

use std::sync::Arc;

use anyhow::Result;
use llguidance::toktrie::{SimpleVob, TokTrie};

/// All that can follow a space or an opening bracket, outside a string.
const FOLLOWERS: &[u8] = b"\"[]{}-0123456789tfn";

#[derive(Clone)]
pub struct Openings {
    all: Arc<[Opening]>,
}

/// A token of punctuation that ends in a space or an opening bracket.
struct Opening {
    token: u32,
    /// For each follower its own token, and the token of both together if there is one.
    followers: Vec<(u32, Option<u32>)>,
}

impl Openings {
    pub fn new(trie: &TokTrie) -> Self {
        let all = (0..trie.vocab_size() as u32).filter_map(|token| {
            let bytes = trie.token(token);
            let is_opening =
                b" [{".contains(bytes.last()?) && bytes.iter().all(|byte| b" [{:,".contains(byte));
            let followers = FOLLOWERS.iter().map(|&byte| {
                Some((trie.token_id(&[byte])?, trie.token_id(&[bytes, &[byte]].concat())))
            });
            Some(Opening {
                token,
                followers: is_opening.then(|| followers.collect::<Option<_>>())??,
            })
        });
        Self { all: all.collect() }
    }

    /// Rules out each opening for which a longer token is allowed, whatever follows. So no text
    /// is ruled out, provided that the text so far ends outside a string.
    pub fn restrict(
        &self,
        parser: &mut llguidance::Matcher,
        allowed: &mut SimpleVob,
    ) -> Result<()> {
        let mut needless = Vec::new();
        for opening in self.all.iter().filter(|opening| allowed.is_allowed(opening.token)) {
            if opening.is_needless(parser, allowed)? {
                needless.push(opening.token);
            }
        }
        needless.into_iter().for_each(|token| allowed.disallow_token(token));
        Ok(())
    }
}

impl Opening {
    fn is_needless(&self, parser: &mut llguidance::Matcher, allowed: &SimpleVob) -> Result<bool> {
        let (joined, apart): (Vec<_>, Vec<_>) = self
            .followers
            .iter()
            .partition(|(_, both)| both.is_some_and(|both| allowed.is_allowed(both)));
        if joined.is_empty() {
            return Ok(false);
        }
        for &(follower, _) in apart {
            if parser.validate_tokens(&[self.token, follower])? == 2 {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
