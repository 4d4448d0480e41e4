//! Makes lessons from the model's own answers, under the directions as they are so far.

use std::sync::Arc;

use anyhow::Result;
use futures_util::future::try_join_all;
use tokio::sync::Semaphore;

use super::Lesson;
use super::rewards::Spotter;
use super::signs::Sign;
use crate::engine::{FinishReason, Sampling};
use crate::eval::Item;
use crate::eval::benchmarks::Chair;
use crate::kernels::Logprobs;
use crate::prompt::{Detail, Message, Picture, unpack_picture};
use crate::service::{Conversation, Options, Said, Service};
use crate::steering::Shift;

/// These alternate with the user's own prompt, so that the directions are not tied to one prompt.
const LONG_PROMPTS: [&str; 2] =
    ["Describe this image in detail.", "Write a detailed description of this photo."];
const SHORT_PROMPTS: [&str; 3] = [
    "Describe this image in one sentence.",
    "What is in this picture?",
    "Describe the image briefly.",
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

/// One photo in this many gets a short caption too, and one in this many another question.
const SHORT_EVERY: usize = 8;
const OTHER_EVERY: usize = 5;
const SHORT_TOKENS: usize = 32;

/// A sign is read along with one photo in this many. That answer is to stay as it is, too.
const SIGN_EVERY: usize = 3;

/// One photo in this many is read as the server reads it by default, which is slower than `low`.
const AUTO_EVERY: usize = 13;

/// What a caption's divergence from the plain model costs, and what that of another answer does.
const CAPTION_PULL: f64 = 0.03;
const OTHER_PULL: f64 = 0.3;

/// How many of the likeliest tokens at each place can be rewarded.
const ALTERNATIVES: usize = 20;

pub struct Teacher<'a> {
    pub service: &'a Arc<Service>,
    pub labels: Option<&'a Chair>,
    pub detail: Detail,
    pub max_tokens: usize,
}

/// One photo's part of a round.
pub struct Sitting<'a> {
    pub item: &'a Item,
    /// How many sittings came before this one in the whole fit. That decides its prompts and
    /// detail.
    pub number: usize,
    pub shift: &'a Shift,
}

enum Exercise<'a> {
    Caption { prompt: &'a str, max_tokens: usize },
    Other { prompt: &'a str },
    Reading(Sign),
}

impl Teacher<'_> {
    /// The photo is unpacked while one of the `permits` is held, which limits the memory in use.
    pub async fn lessons(&self, sitting: &Sitting<'_>, permits: &Semaphore) -> Result<Vec<Lesson>> {
        let exercises = self.exercises(sitting);
        let permit = permits.acquire().await;
        let conversations = self.read(sitting, &exercises)?;
        drop(permit);
        let lesson = async |(exercise, conversation): (Exercise, _)| match exercise {
            Exercise::Caption { max_tokens, .. } => {
                self.caption(sitting, &conversation, max_tokens).await
            }
            Exercise::Other { .. } | Exercise::Reading(_) => self.other(&conversation).await,
        };
        try_join_all(exercises.into_iter().zip(conversations).map(lesson)).await
    }

    fn read(&self, sitting: &Sitting, exercises: &[Exercise]) -> Result<Vec<Conversation>> {
        let pixels = unpack_picture(&std::fs::read(&sitting.item.photo)?)?;
        let is_auto = (sitting.number + 1).is_multiple_of(AUTO_EVERY);
        let detail = if is_auto { Detail::Auto } else { self.detail };
        let mut conversations = Vec::new();
        for exercise in exercises {
            let message = match exercise {
                Exercise::Caption { prompt, .. } | Exercise::Other { prompt } => {
                    Message::about(Picture::Pixels(pixels.clone()), detail, prompt)
                }
                Exercise::Reading(Sign { picture, prompt }) => {
                    Message::about(Picture::Pixels(picture.clone()), Detail::Low, prompt)
                }
            };
            conversations.push(self.service.read(vec![message])?);
        }
        Ok(conversations)
    }

    fn exercises<'a>(&self, &Sitting { item, number, .. }: &Sitting<'a>) -> Vec<Exercise<'a>> {
        let cycled = |prompts: &[&'a str], every: usize| prompts[number / every % prompts.len()];
        let prompt =
            if number.is_multiple_of(2) { &item.question } else { cycled(&LONG_PROMPTS, 2) };
        let mut exercises = vec![Exercise::Caption { prompt, max_tokens: self.max_tokens }];
        if number.is_multiple_of(SHORT_EVERY) {
            let prompt = cycled(&SHORT_PROMPTS, SHORT_EVERY);
            exercises.push(Exercise::Caption { prompt, max_tokens: SHORT_TOKENS });
        }
        if number.is_multiple_of(OTHER_EVERY) {
            exercises.push(Exercise::Other { prompt: cycled(&OTHER_PROMPTS, OTHER_EVERY) });
        }
        if number.is_multiple_of(SIGN_EVERY) {
            exercises.push(Exercise::Reading(Sign::new(number as u64)));
        }
        exercises
    }

    async fn caption(
        &self,
        sitting: &Sitting<'_>,
        conversation: &Conversation,
        max_tokens: usize,
    ) -> Result<Lesson> {
        let draws = self.answer(conversation, Some(sitting.shift), max_tokens).await?;
        let catalog = self.service.catalog();
        let spotter = Spotter {
            labels: self.labels.map(|labels| (labels, sitting.item)),
            names: &catalog.checks.names,
            vocabulary: &self.service.prompter.vocabulary,
        };
        let namings = spotter.read(&draws);
        let confidences = self.service.confidences(conversation, namings.questions()).await?;
        let rewards = namings.rewards(&confidences);
        Ok(Lesson { rewards, ..self.unrewarded(conversation, &draws, CAPTION_PULL) })
    }

    async fn other(&self, conversation: &Conversation) -> Result<Lesson> {
        let draws = self.answer(conversation, None, SHORT_TOKENS).await?;
        Ok(self.unrewarded(conversation, &draws, OTHER_PULL))
    }

    async fn answer(
        &self,
        conversation: &Conversation,
        shift: Option<&Shift>,
        max_tokens: usize,
    ) -> Result<Vec<Logprobs>> {
        let options = Options {
            shift: shift.cloned(),
            sampling: Sampling { top_logprobs: Some(ALTERNATIVES), ..Sampling::GREEDY },
            ..Options::GREEDY
        };
        let job = self.service.prepare(conversation, options, &self.service.catalog())?;
        let Said { mut logprobs, finish, .. } =
            job.start_up_to(max_tokens)?.gather().await?.remove(0);
        // The token that ends a turn is not reported, and when to end is to be learned too.
        if let Some(FinishReason::Stop) = finish {
            let end = self.service.prompter.vocabulary.turn_ends[0];
            logprobs.push(Logprobs { chosen: (end, 0.0), top: Vec::new() });
        }
        Ok(logprobs)
    }

    fn unrewarded(&self, conversation: &Conversation, draws: &[Logprobs], pull: f64) -> Lesson {
        let prompt = conversation.prompt.clone();
        let cache = self.service.image_cache();
        let encodings = prompt.tiles.iter().map(|tile| cache.encoding(tile)).collect();
        let answer = draws.iter().map(|draw| draw.chosen.0).collect();
        Lesson { prompt, encodings, answer, rewards: Vec::new(), pull }
    }
}
