//! Lets llguidance spell forced text in the tokens that the model knows it by.
//!
//! Otherwise any tokens with the right bytes would do. A model that is led through `{`, `"`, `t`,
//! `hing` is far from all that it was trained on, and goes on with junk.

use std::sync::Arc;

use llguidance::toktrie::{TokTrie, TokenizerEnv};

use crate::prompt::Vocabulary;

/// All the forced text is spelt again for each token, and only its first token is used. So the
/// tokenizer, which is slow, gets no more than this.
const BYTES_FOR_TOKENIZER: usize = 256;

pub struct Speller {
    pub trie: TokTrie,
    pub vocabulary: Arc<Vocabulary>,
}

impl Speller {
    /// `None` if the tokenizer changes the text, as by normalising it.
    fn usual_tokens(&self, text: &str) -> Option<Vec<u32>> {
        // Some tokenizers put a space before any text. A line end in front takes it, and joins nothing.
        ["", "\n"].into_iter().find_map(|lead| {
            let mut tokens = self.vocabulary.encode_text(&[lead, text].concat()).ok()?;
            let mut length = 0;
            let start = tokens.iter().rposition(|&token| {
                length += self.trie.token(token).len();
                length >= text.len()
            })?;
            let tokens = tokens.split_off(start);
            tokens
                .iter()
                .flat_map(|&token| self.trie.token(token))
                .eq(text.as_bytes())
                .then_some(tokens)
        })
    }
}

impl TokenizerEnv for Speller {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        let (start, rest) = bytes.split_at(bytes.len().min(BYTES_FOR_TOKENIZER));
        let longest_tokens = |bytes: &[u8]| self.trie.greedy_tokenize(bytes);
        let spell =
            |text: &str| self.usual_tokens(text).unwrap_or_else(|| longest_tokens(text.as_bytes()));
        [self.trie.tokenize_with_greedy_fallback(start, spell), longest_tokens(rest)].concat()
    }
}
