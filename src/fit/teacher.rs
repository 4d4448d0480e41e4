//! Makes lessons from the model's own answers, under the directions as they are so far.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use futures_util::future::try_join_all;
use tokio::sync::Semaphore;

use super::Lesson;
use super::endings::{Answered, Length};
use super::exercises::{Aim, Exercise, exercises};
use super::rewards::Spotter;
use crate::engine::FinishReason;
use crate::eval::Item;
use crate::eval::answering::Asking;
use crate::eval::benchmarks::Chair;
use crate::kernels::Logprobs;
use crate::prompt::{Detail, Message, Picture};
use crate::service::{Conversation, Limit, Options, Preferences, Said, Service, Steering};
use crate::steering::Shift;

/// What a caption's divergence from the plain model costs, and what that of another answer does.
const CAPTION_PULL: f64 = 0.03;
const OTHER_PULL: f64 = 0.3;

/// How many of the likeliest tokens at each place can be rewarded.
const ALTERNATIVES: usize = 20;

/// A gradient's memory grows with the square of a lesson's tokens.
const MOST_TOKENS: usize = 512;

pub struct Teacher<'a> {
    pub service: &'a Arc<Service>,
    pub labels: Option<&'a Chair>,
    pub asking: Asking,
    /// The user's pictures whose reading must not change.
    pub documents: &'a [PathBuf],
}

/// One photo's part of a round.
pub struct Sitting<'a> {
    pub item: &'a Item,
    /// How many sittings came before this one in the whole fit. That decides its exercises.
    pub number: usize,
    pub shift: &'a Shift,
}

/// An exercise whose picture has been read.
struct Task {
    conversation: Conversation,
    options: Options,
    aim: Aim,
}

impl Teacher<'_> {
    /// The photo is unpacked while one of the `permits` is held, which limits the memory in use.
    pub async fn lessons(&self, sitting: &Sitting<'_>, permits: &Semaphore) -> Result<Vec<Lesson>> {
        let permit = permits.acquire().await;
        let exercises =
            exercises(sitting.item, sitting.number, self.asking.detail, self.documents)?;
        let tasks = exercises.into_iter().map(|exercise| self.task(sitting, exercise));
        let tasks = tasks.collect::<Result<Vec<_>>>()?;
        drop(permit);
        try_join_all(tasks.into_iter().map(|task| self.lesson(sitting.item, task))).await
    }

    fn task(&self, sitting: &Sitting, exercise: Exercise) -> Result<Task> {
        let Exercise { picture, detail, prompt, max_tokens, aim } = exercise;
        let shift = matches!(aim, Aim::Improve(_)).then(|| sitting.shift.clone());
        let usual = self.asking.preferences(sitting.item);
        let asked = Preferences {
            steering: Some(Steering::exactly(shift)),
            detail: Some(detail),
            limit: max_tokens.map(Limit::Tokens).or(usual.limit),
            seed: usual.seed.map(|seed| seed ^ sitting.number as u64),
            ..usual
        };
        let mut options = self.service.catalog().settle(asked, None)?;
        options.sampling.top_logprobs = Some(ALTERNATIVES);
        let message = Message::about(Picture::Pixels(picture), Detail::Auto, &prompt);
        Ok(Task { conversation: self.service.read(vec![message], &options)?, options, aim })
    }

    async fn lesson(
        &self,
        item: &Item,
        Task { conversation, options, aim }: Task,
    ) -> Result<Lesson> {
        let job = self.service.prepare(&conversation, options, &self.service.catalog())?;
        let Said { text, logprobs: mut draws, finish, .. } =
            job.start_alone().gather().await?.remove(0);
        let turn_end = self.service.prompter.vocabulary.turn_ends[0];
        // The token that ends a turn is not reported, and when to end is to be learned too.
        let has_ended = matches!(finish, Some(FinishReason::Stop));
        draws.extend(has_ended.then(|| Logprobs { chosen: (turn_end, 0.0), top: Vec::new() }));

        let prompt = conversation.prompt.clone();
        let cache = self.service.image_cache();
        let lesson = Lesson {
            encodings: prompt.tiles.iter().map(|tile| cache.encoding(tile)).collect(),
            answer: draws.iter().map(|draw| draw.chosen.0).collect(),
            rewards: Vec::new(),
            endings: Vec::new(),
            pull: OTHER_PULL,
            prompt,
            text,
            turn_end,
        };
        match aim {
            Aim::Keep => Ok(lesson),
            Aim::Improve(length) => self.marked(lesson, item, &conversation, &draws, &length).await,
        }
    }

    /// Adds to the lesson what is to change in its answer.
    async fn marked(
        &self,
        mut lesson: Lesson,
        item: &Item,
        conversation: &Conversation,
        draws: &[Logprobs],
        length: &Length,
    ) -> Result<Lesson> {
        let catalog = self.service.catalog();
        let vocabulary = &self.service.prompter.vocabulary;
        let labels = self.labels.map(|labels| (labels, item));
        let namings = Spotter { labels, names: &catalog.checks.names, vocabulary }.read(draws);
        let confidences = self.service.confidences(conversation, namings.questions()).await?;
        let answered = Answered {
            spellings: &Vec::from_iter(
                lesson.answer.iter().map(|&token| vocabulary.text(token).into()),
            ),
            earnings: &namings.earnings(&confidences),
            has_ended: lesson.answer.last() == Some(&lesson.turn_end),
        };
        let (endings, needed) = answered.endings(length);
        let needed = needed.min(MOST_TOKENS);
        lesson.answer.truncate(needed);
        Ok(Lesson {
            rewards: namings
                .rewards(&confidences)
                .into_iter()
                .filter(|reward| reward.place < needed)
                .collect(),
            endings: endings.into_iter().filter(|ending| ending.place < needed).collect(),
            pull: CAPTION_PULL,
            ..lesson
        })
    }
}
