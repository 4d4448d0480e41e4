//! That some text is to be read in the picture.

use std::sync::LazyLock;

use regex::Regex;

use super::{Claim, Kind};
use crate::verify::words::words;

/// Without one of these in the sentence, quotes more often mark a term than copy from the picture.
const OF_WRITING: &str = "read reads reading say says saying text texts word words written writing \
                          letter letters lettering number numbers name named title titled label \
                          labels labeled labelled sign signs logo printed inscribed inscription \
                          caption heading headline message phrase displays displaying displayed \
                          shows marked states stating spelling brand";

const LONGEST: usize = 256;

static QUOTATION: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r#"["“]([^"“”\n]*)["”]"#).expect("it is fixed"));

pub fn find(sentence: &str) -> Vec<Claim> {
    let outside = QUOTATION.replace_all(sentence, " ");
    if !words(&outside).iter().any(|word| word.is_in(OF_WRITING)) {
        return Vec::new();
    }
    let claim = |quoted: regex::Match| {
        // American style puts the sentence's own punctuation inside.
        let text = quoted.as_str().trim_end_matches(['.', ',', ' ']);
        let span = quoted.start()..quoted.start() + text.len();
        let kind = if text.len() > LONGEST { Kind::TooLong } else { Kind::Quote };
        text.contains(char::is_alphanumeric).then(|| Claim::new(kind, span, is_written(text)))
    };
    QUOTATION.captures_iter(sentence).filter_map(|found| claim(found.get(1)?)).collect()
}

/// The question of whether a text is in the picture.
pub fn is_written(text: &str) -> String {
    format!(r#"Is "{text}" written in the image? Answer yes or no."#)
}
