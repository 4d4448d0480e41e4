//! Turns tokens' bytes into text that is safe to send.

/// Holds back the start of a character, and text that may turn out to be a stop string.
#[derive(Clone, Default)]
pub struct TextStream {
    bytes: Vec<u8>,
    text: String,
}

impl TextStream {
    pub fn is_empty(&self) -> bool {
        self.bytes.is_empty() && self.text.is_empty()
    }

    /// Returns the text that is now settled, and whether a stop string ended it.
    pub fn push(&mut self, bytes: &[u8], stops: &[String], is_last: bool) -> (String, bool) {
        self.bytes.extend(bytes);
        let whole = self.bytes.len() - if is_last { 0 } else { unfinished_character(&self.bytes) };
        self.text += &String::from_utf8_lossy(self.bytes.drain(..whole).as_slice());

        if let Some(start) = stops.iter().filter_map(|stop| self.text.find(stop)).min() {
            return (self.text[..start].to_owned(), true);
        }
        let may_begin_stop =
            |&at: &usize| !is_last && stops.iter().any(|stop| stop.starts_with(&self.text[at..]));
        let held = self.text.char_indices().map(|(at, _)| at).find(may_begin_stop);
        (self.text.drain(..held.unwrap_or(self.text.len())).collect(), false)
    }
}

/// How many bytes at the end are the start of a character.
fn unfinished_character(bytes: &[u8]) -> usize {
    let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
    match std::str::from_utf8(tail) {
        Err(error) if error.error_len().is_none() => tail.len(),
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(5000))]

        /// The bytes make `a`, `b`, `é`, an emoji, and every broken piece of the last two.
        #[test]
        fn the_pieces_join_into_the_whole_text_up_to_a_stop(
            tokens in prop::collection::vec(
                prop::collection::vec(prop::sample::select("aaabbé😀".as_bytes()), 0..4),
                1..20,
            ),
            stop in "[abé]{1,4}",
        ) {
            let mut stream = TextStream::default();
            let mut joined = String::new();
            let mut stopped = false;
            for (index, token) in tokens.iter().enumerate() {
                let (text, met) = stream.push(token, std::slice::from_ref(&stop), index + 1 == tokens.len());
                joined += &text;
                stopped = met;
                if met {
                    break;
                }
            }
            let whole = String::from_utf8_lossy(&tokens.concat()).into_owned();
            prop_assert_eq!(Some(&*joined), whole.split(&stop).next());
            prop_assert_eq!(stopped, whole.contains(&stop));
        }
    }

    #[test]
    fn text_is_held_no_longer_than_needed() {
        let mut stream = TextStream::default();
        let stops = ["END".to_owned()];
        let mut push = |bytes: &[u8]| stream.push(bytes, &stops, false).0;
        assert_eq!(
            [push(b"an E"), push(b"N"), push(b"T \xf0\x9f"), push(b"\x98\x80")],
            ["an ", "", "ENT ", "😀"]
        );
    }
}
