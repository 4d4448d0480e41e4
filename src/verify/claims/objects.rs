//! That an object is there.

use std::sync::LazyLock;

use regex::Regex;

use super::{Claim, Kind};
use crate::verify::{Finder, Mention};

/// Models write JSON in free text too, and `"dog": false` claims no dog.
static KEY: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"(^|[{,])\s*"[^"\n]*"\s*:"#).expect("it is fixed"));

pub fn find(finder: &Finder, lead_in: &str, sentence: &str) -> Vec<Claim> {
    let keys = Vec::from_iter(KEY.find_iter(sentence).map(|key| key.range()));
    let is_in_key = |at: usize| {
        keys.get(keys.partition_point(|key| key.end <= at)).is_some_and(|key| key.contains(&at))
    };
    let claim = |Mention { name, span }| {
        let question = name.question();
        Claim::new(Kind::Object(name), span, question)
    };
    let mentions = finder.find_after(lead_in, sentence).into_iter();
    mentions.filter(|mention| !is_in_key(mention.span.start)).map(claim).collect()
}
