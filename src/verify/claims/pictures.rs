//! Which of several pictures a claim is about, as in "a horse in the first photo".

use std::collections::BTreeSet;

use super::Claim;
use crate::verify::words::{Word, words};

const PICTURE: &str = "image images photo photos picture pictures photograph page pages frame";
const ORDINALS: &str = "first second third fourth fifth sixth seventh eighth ninth tenth";
const CLAUSE_STARTS: &str = "and while whereas but ;";

/// A claim is about the one picture that its clause names, or else the one that its sentence does.
pub fn assign(claims: &mut [Claim], sentence: &str, pictures: usize) {
    let words = if pictures < 2 { Vec::new() } else { words(sentence) };
    if !words.iter().any(|word| word.is_in(PICTURE)) {
        return;
    }
    let named = |words: &[Word]| -> BTreeSet<usize> {
        (0..words.len()).filter_map(|at| named_at(&words[at..], pictures)).collect()
    };
    let only = |named: BTreeSet<usize>| named.first().copied().filter(|_| named.len() == 1);
    // "The first and second photos" is one clause.
    let are_in_one = |word: &Word, next: &Word| !next.is_in(CLAUSE_STARTS) || word.is_in(ORDINALS);
    let of_sentence = only(named(&words));
    for clause in words.chunk_by(are_in_one) {
        let picture = only(named(clause)).or(of_sentence);
        let first = claims.partition_point(|claim| claim.span.start < clause[0].span.start);
        let end = clause[clause.len() - 1].span.end;
        let of_clause = claims[first..].iter_mut().take_while(|claim| claim.span.start < end);
        of_clause.for_each(|claim| claim.picture = picture);
    }
}

/// The index of the picture that the first of these words names.
fn named_at(words: &[Word], pictures: usize) -> Option<usize> {
    let (word, next) = (&words[0], words.get(1));
    let stands_alone = next.is_none_or(|next| {
        next.is_in(PICTURE) || next.is_punctuation() || next.is_in("one and shows has is contains")
    });
    let index = match &*word.text {
        _ if word.is_in(PICTURE) => next?.text.parse::<usize>().ok()?.checked_sub(1),
        _ if !stands_alone => None,
        "last" => Some(pictures - 1),
        text => ORDINALS.split(' ').position(|ordinal| ordinal == text),
    };
    index.filter(|&index| index < pictures)
}
