//! Limits the length of numbers. JSON allows any length, and a small model can write digits until
//! its tokens run out.

use std::sync::Arc;

use llguidance::toktrie::SimpleVob;

use crate::prompt::Vocabulary;
use crate::values::Quoting;

/// Enough for a 64-bit integer, and for all that a 64-bit float holds.
const MOST_IN_A_ROW: usize = 19;

/// In a string, one digit comes no more often than this in a row. A model that is asked for a field
/// that is not there tends to write zeros.
const MOST_ALIKE: usize = 32;

/// With a third digit, a number could be too large for a float.
const MOST_IN_AN_EXPONENT: usize = 2;

/// Follows a JSON text, and counts the digits at its end.
#[derive(Clone)]
pub struct Digits {
    beginnings: Arc<Beginnings>,
    in_a_row: usize,
    /// The last byte, and how often it has come in a row.
    repeated: (u8, usize),
    is_in_exponent: bool,
    quoting: Quoting,
}

/// Sets of tokens, by their first byte.
struct Beginnings {
    digit: SimpleVob,
    zero: SimpleVob,
    /// No number has an `x`, so where one is allowed, the digits are in the free text of an XML
    /// call and need no limit.
    x: SimpleVob,
}

impl Digits {
    /// `no_tokens` is an empty mask.
    pub fn new(vocabulary: &Vocabulary, no_tokens: &SimpleVob) -> Self {
        let [digit, zero, x] = [b'0'..=b'9', b'0'..=b'0', b'x'..=b'x'].map(|bytes| {
            let mut tokens = no_tokens.clone();
            for token in 0..vocabulary.len() as u32 {
                if vocabulary.bytes(token).first().is_some_and(|byte| bytes.contains(byte)) {
                    tokens.allow_token(token);
                }
            }
            tokens
        });
        Self {
            beginnings: Arc::new(Beginnings { digit, zero, x }),
            in_a_row: 0,
            repeated: (0, 0),
            is_in_exponent: false,
            quoting: Quoting::Outside,
        }
    }

    pub fn read(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            let is_digit = self.quoting == Quoting::Outside && byte.is_ascii_digit();
            if !is_digit && !b"+-".contains(&byte) {
                self.is_in_exponent = self.in_a_row > 0 && b"eE".contains(&byte);
            }
            self.in_a_row = if is_digit { self.in_a_row + 1 } else { 0 };
            self.repeated = (byte, 1 + if self.repeated.0 == byte { self.repeated.1 } else { 0 });
            self.quoting = self.quoting.after(byte);
        }
    }

    pub fn is_outside_string(&self) -> bool {
        self.quoting == Quoting::Outside
    }

    /// Rules out more digits once there are enough. A number that cannot end yet, such as `0.000`
    /// where it must be above zero, gets no more zeros.
    pub fn restrict(&self, allowed: &mut SimpleVob) {
        let most = if self.is_in_exponent { MOST_IN_AN_EXPONENT } else { MOST_IN_A_ROW };
        let Beginnings { digit, zero, x } = &*self.beginnings;
        let (last, times) = self.repeated;
        let is_stuck = !self.is_outside_string() && last.is_ascii_digit() && times >= MOST_ALIKE;
        if !is_stuck && (self.in_a_row < most || !allowed.and_is_zero(x)) {
            return;
        }
        for unwanted in [digit, zero] {
            let mut rest = allowed.clone();
            rest.sub(unwanted);
            if !rest.is_zero() {
                *allowed = rest;
                return;
            }
        }
    }
}
