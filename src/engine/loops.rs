//! Notices that an answer has come to do nothing but repeat itself.
//!
//! Tables, forms and code repeat rightly, so the bar is high: a loop is a long stretch in which
//! every run has come twice before.

use std::collections::{HashMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

/// The lengths of a run and of a loop, in units.
const RUN: usize = 24;
const LOOP: usize = 200;

/// How many of the latest numbers one may count on from.
const NUMBERS_KEPT: usize = 4;

/// Longer numbers are taken in parts.
const NUMBER_LIMIT: u64 = 1_000_000_000;

#[derive(Clone, Copy, Hash)]
enum Unit {
    Token(u32),
    Number(u64),
    /// A number that is one more than a recent one, as in a list whose items are all the same.
    Counter,
}

#[derive(Clone, Default)]
pub struct LoopWatch {
    run: VecDeque<Unit>,
    /// By the hash of a run.
    times_seen: HashMap<u64, u32>,
    unfinished_number: Option<u64>,
    numbers: VecDeque<u64>,
    stretch: Stretch,
}

/// The latest units, each of which has completed a run that had come twice before.
#[derive(Clone, Default)]
struct Stretch {
    units: usize,
    has_counter: bool,
    has_letters: bool,
}

impl LoopWatch {
    pub fn push(&mut self, token: u32, spelling: &[u8]) {
        if spelling.is_empty() || !spelling.iter().all(u8::is_ascii_digit) {
            self.end_number();
            self.stretch.has_letters |=
                spelling.iter().any(|byte| byte.is_ascii_alphabetic() || !byte.is_ascii());
            return self.add(Unit::Token(token));
        }
        for digit in spelling {
            let number = self.unfinished_number.get_or_insert(0);
            *number = 10 * *number + u64::from(digit - b'0');
            // Zeros would never reach the limit.
            if *number == 0 || *number >= NUMBER_LIMIT {
                self.end_number();
            }
        }
    }

    /// Counting is no loop unless words are repeated with it.
    pub fn is_looping(&self) -> bool {
        let Stretch { units, has_counter, has_letters } = self.stretch;
        units >= LOOP && (has_letters || !has_counter)
    }

    fn end_number(&mut self) {
        let Some(number) = self.unfinished_number.take() else { return };
        let counts_on = self.numbers.iter().any(|earlier| earlier + 1 == number)
            && !self.numbers.contains(&number);
        self.stretch.has_counter |= counts_on;
        self.add(if counts_on { Unit::Counter } else { Unit::Number(number) });
        self.numbers.push_front(number);
        self.numbers.truncate(NUMBERS_KEPT);
    }

    fn add(&mut self, unit: Unit) {
        self.run.push_front(unit);
        self.run.truncate(RUN);
        let hash = BuildHasherDefault::<DefaultHasher>::default().hash_one(&self.run);
        let times = self.times_seen.entry(hash).or_default();
        *times += 1;
        match *times {
            ..=2 => self.stretch = Stretch::default(),
            _ => self.stretch.units += 1,
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Each byte is a token.
    fn loops(text: &str) -> bool {
        let mut watch = LoopWatch::default();
        text.bytes().any(|byte| {
            watch.push(byte.into(), &[byte]);
            watch.is_looping()
        })
    }

    fn lines(line: impl Fn(usize) -> String) -> String {
        (1..300).map(|number| line(number) + "\n").collect()
    }

    #[test]
    fn repeats_are_loops_even_if_they_are_numbered() {
        for text in [
            lines(|_| "There is a cup.".into()),
            lines(|number| format!("{number}. A cup, 5.00")),
            lines(|number| format!("- **Object {number}**: a chair")),
            "0".repeat(999),
            "7".repeat(9999),
            "\n".repeat(999),
        ] {
            assert!(loops(&text), "{}", &text[..40]);
        }
    }

    #[test]
    fn tables_counting_and_a_second_copy_are_not() {
        let page = lines(|number| format!("Word{}", number * number));
        for text in [
            lines(|number| number.to_string()),
            lines(|number| {
                format!("| Rice | 1 | {}.{:02} | SR |", number * 7 % 53, number * 31 % 100)
            }),
            page.repeat(2),
            "| Signature |   |   |\n".repeat(8),
        ] {
            assert!(!loops(&text), "{}", &text[..40]);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(200))]

        #[test]
        fn any_text_that_goes_round_is_noticed(start in "[a-z0-9 .]{0,50}", round in "[a-z][a-z0-9 .\n]{0,60}") {
            prop_assert!(loops(&(start + &round.repeat(3 * LOOP))));
        }
    }
}
