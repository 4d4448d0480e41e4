//! What the model is asked along with each photo.

use std::path::PathBuf;

use anyhow::{Context, Result};
use image::RgbImage;

use super::documents::Document;
use super::endings::Length;
use crate::eval::Item;
use crate::prompt::{Detail, Message, unpack_picture};

/// These alternate with the user's own prompt, so that the directions are not tied to one prompt.
const LONG_PROMPTS: [(&str, Length); 3] = [
    ("Describe this image in detail.", Length::Detailed),
    ("Write a detailed description of this photo.", Length::Detailed),
    ("Describe this image.", Length::Open),
];

/// Each with the fewest and the most sentences that it allows.
const SHORT_PROMPTS: [(&str, usize, usize); 7] = [
    ("Describe this image in one sentence.", 1, 1),
    ("Describe this photo in one or two sentences.", 1, 2),
    ("What is in this picture?", 1, 4),
    ("Write three sentences about this picture.", 3, 3),
    ("In two sentences at most, say what the image shows.", 1, 2),
    ("Describe the image briefly.", 1, 3),
    ("Give a description of the picture in 1-2 sentences.", 1, 2),
];

/// The answers to these are to stay as they are.
const OTHER_PROMPTS: [&str; 11] = [
    "What text can you read in the image?",
    "Is there a person in the image?",
    "How many people are there?",
    "What are the main colours?",
    "Is there a chair in the image?",
    "Where was this taken?",
    "Give this picture a title.",
    "Is there a car in the image?",
    "What is on the left?",
    "Is there a bottle in the image?",
    "What time of day is it, and how can you tell?",
];

/// For the user's own documents.
const READING_PROMPTS: [&str; 7] = [
    "What is the total?",
    "What is the date?",
    "Who is this from?",
    "Transcribe the text.",
    "What is the address?",
    "What is the name at the top?",
    "What is the final amount?",
];

/// One photo in this many comes with each kind of exercise.
const SHORT_EVERY: usize = 3;
const OTHER_EVERY: usize = 5;
const DRAWN_EVERY: usize = 5;
const OWN_DOCUMENT_EVERY: usize = 9;

/// One photo in this many is read at another `detail`, since clients differ.
const OTHER_DETAIL_EVERY: usize = 7;

const SHORT_TOKENS: usize = 96;
const OTHER_TOKENS: usize = 32;

/// Longer than a description, so that a transcript does not learn to end where those do.
const DRAWN_TOKENS: usize = 200;

pub struct Exercise {
    pub picture: RgbImage,
    pub detail: Detail,
    pub prompt: String,
    /// With none, the fit's own limit holds.
    pub max_tokens: Option<usize>,
    pub aim: Aim,
}

pub enum Aim {
    /// To be truer, and of this length.
    Improve(Length),
    /// To stay as the plain model's answer.
    Keep,
}

/// The exercises of the fit's `number`th photo. The first is a description of it.
pub fn exercises(
    item: &Item,
    number: usize,
    detail: Detail,
    own_documents: &[PathBuf],
) -> Result<Vec<Exercise>> {
    let turn = |every: usize| number.is_multiple_of(every).then_some(number / every);
    let photo = unpack_picture(&std::fs::read(&item.photo)?)?;
    let detail = match ((number + 1).is_multiple_of(OTHER_DETAIL_EVERY), detail) {
        (false, _) => detail,
        (true, Detail::Auto) => Detail::Low,
        (true, _) => Detail::Auto,
    };
    let of_photo = |prompt: &str, max_tokens, aim| Exercise {
        picture: photo.clone(),
        detail,
        prompt: prompt.into(),
        max_tokens,
        aim,
    };
    let kept = |picture, detail, prompt: &str, max_tokens| Exercise {
        picture,
        detail,
        prompt: prompt.into(),
        max_tokens: Some(max_tokens),
        aim: Aim::Keep,
    };

    let (prompt, length) = match (number.is_multiple_of(2), &*item.question) {
        (true, Message::DESCRIBE) => (Message::DESCRIBE, Length::Detailed),
        (true, prompt) => (prompt, Length::Unknown),
        (false, _) => cycled(&LONG_PROMPTS, number / 2),
    };
    let mut exercises = vec![of_photo(prompt, None, Aim::Improve(length))];
    if let Some(turn) = turn(SHORT_EVERY) {
        let (prompt, fewest, most) = cycled(&SHORT_PROMPTS, turn);
        let length = Length::Sentences(fewest..=most);
        exercises.push(of_photo(prompt, Some(SHORT_TOKENS), Aim::Improve(length)));
    }
    if let Some(turn) = turn(OTHER_EVERY) {
        exercises.push(of_photo(cycled(&OTHER_PROMPTS, turn), Some(OTHER_TOKENS), Aim::Keep));
    }
    if let Some(Document { picture, prompt }) = turn(DRAWN_EVERY).map(Document::new) {
        exercises.push(kept(picture, Detail::Low, prompt, DRAWN_TOKENS));
    }
    if let Some(turn) = turn(OWN_DOCUMENT_EVERY).filter(|_| !own_documents.is_empty()) {
        let path = &own_documents[turn % own_documents.len()];
        let read = || anyhow::Ok(unpack_picture(&std::fs::read(path)?)?);
        let picture = read().with_context(|| format!("cannot read {}", path.display()))?;
        exercises.push(kept(picture, Detail::Auto, cycled(&READING_PROMPTS, turn), OTHER_TOKENS));
    }
    Ok(exercises)
}

fn cycled<T: Clone>(items: &[T], turn: usize) -> T {
    items[turn % items.len()].clone()
}
