//! MMHal-Bench: open questions, whose answers another model rates from 0 to 6.

use std::collections::{BTreeSet, HashMap};
use std::path::Path;
use std::sync::Mutex;

use anyhow::{Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::glossary::{self, Glossary};
use super::{Benchmark, Scores, named, percent, words};
use crate::eval::answering::Client;
use crate::eval::{Answers, Item};
use crate::storage::files::{digest, read_records};
use crate::storage::journal::Journal;
use crate::support::parallel::in_parallel;
use crate::support::progress::Progress;

const JUDGED_AT_ONCE: usize = 4;

pub struct Mmhal {
    records: Vec<Record>,
    kinds: Vec<String>,
    /// By record and answer. A failed judgement has none.
    ratings: HashMap<(usize, String), u8>,
}

#[derive(Deserialize)]
struct Record {
    question_type: String,
    image_src: String,
    image_content: Vec<String>,
    question: String,
    gt_answer: String,
}

pub struct Judge {
    pub client: Client,
    pub model: String,
    pub rubric: String,
}

#[derive(Serialize, Deserialize)]
struct Judgement {
    /// A digest of the judge and of all that it was sent.
    input: String,
    rating: u8,
    reply: String,
}

impl Mmhal {
    /// An id is the record's index, from 0. A photo has the name that its `image_src` ends in.
    pub fn read(path: &Path, images: &Path) -> Result<(Self, Vec<Item>)> {
        let records: Vec<Record> = read_records(path)?;
        let item = |(index, record): (usize, &Record)| {
            Item::new(
                index,
                images.join(record.image_src.rsplit('/').next().unwrap_or_default()),
                &record.question,
                index,
            )
        };
        let items = records.iter().enumerate().map(item).collect();
        let kinds =
            BTreeSet::from_iter(records.iter().map(|record| record.question_type.to_lowercase()));
        Ok((Self { records, kinds: kinds.into_iter().collect(), ratings: HashMap::new() }, items))
    }

    /// Judgements are kept in `journal`, so that a second run asks only for those that failed.
    pub fn judge(
        &mut self,
        judge: &Judge,
        items: &[Item],
        arms: &[Answers],
        journal: &Path,
    ) -> Result<()> {
        let (journal, known) = Journal::open::<Judgement>(journal)?;
        let known =
            HashMap::<_, _>::from_iter(known.into_iter().map(|entry| (entry.input, entry.rating)));
        let answers = arms
            .iter()
            .flat_map(|arm| items.iter().map(|item| item.truth).zip(arm.texts.iter().cloned()));
        let jobs = Vec::from_iter(BTreeSet::from_iter(answers));
        let progress = Progress::new(jobs.len(), "judgements");
        let ratings = Mutex::new(HashMap::new());
        in_parallel(&jobs, JUDGED_AT_ONCE, |job @ (index, answer)| {
            let prompt = judge.prompt(&self.records[*index], answer);
            let input =
                digest(json!([judge.client.address(), judge.model, prompt]).to_string().as_bytes());
            let rating = match known.get(&input) {
                Some(&rating) => Some(rating),
                None => match judge.ask(&prompt) {
                    Ok((rating, reply)) => {
                        journal.add(&Judgement { input, rating, reply }).map(|()| Some(rating))?
                    }
                    Err(error) => {
                        tracing::warn!("an answer to question {index} was not judged: {error:#}");
                        None
                    }
                },
            };
            ratings
                .lock()
                .expect("nothing panics while it is held")
                .extend(rating.map(|rating| (job.clone(), rating)));
            progress.advance();
            Ok(())
        })?;
        self.ratings = ratings.into_inner().expect("nothing panics while it is held");
        // Arms are compared on the same questions.
        let failed = BTreeSet::from_iter(
            jobs.iter().filter(|job| !self.ratings.contains_key(job)).map(|(index, _)| index),
        );
        self.ratings.retain(|(index, _), _| !failed.contains(index));
        anyhow::ensure!(!self.ratings.is_empty(), "every judgement failed. The answers are saved");
        Ok(())
    }
}

impl Judge {
    pub const RUBRIC: &str = include_str!("rubric.txt");

    /// What goes in is not searched again, so an answer that holds `{}` stays as it is.
    fn prompt(&self, record: &Record, answer: &str) -> String {
        let objects = record.image_content.join(", ");
        let fillings = [&*objects, &record.question, &record.gt_answer, answer.trim(), ""];
        self.rubric
            .splitn(5, "{}")
            .zip(fillings)
            .flat_map(|(text, filling)| [text, filling])
            .collect()
    }

    fn ask(&self, prompt: &str) -> Result<(u8, String)> {
        let (reply, _) = self.client.chat(&json!({"model": self.model, "temperature": 0, "messages": [{"role": "user", "content": prompt}]}))?;
        let plain = reply.to_lowercase().replace('*', "");
        let given = plain
            .split("rating: ")
            .skip(1)
            .filter_map(|rest| rest.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok());
        match Vec::from_iter(BTreeSet::<u8>::from_iter(given))[..] {
            [rating @ 0..=6] => Ok((rating, reply)),
            _ => bail!("the judge's reply does not have exactly one `Rating: N`, from 0 to 6"),
        }
    }
}

impl Benchmark for Mmhal {
    fn name(&self) -> &'static str {
        "MMHal-Bench (model-judged)"
    }

    fn glossary(&self) -> Glossary {
        glossary::MMHAL
    }

    /// Four counts, and then for each kind of question the number judged and their ratings.
    fn count(&self, answers: &[(&Item, &str)]) -> Vec<f64> {
        let mut counts = vec![0.0; 4 + 2 * self.kinds.len()];
        for &(item, answer) in answers {
            let rating = self.ratings.get(&(item.truth, answer.into())).copied();
            let kind = self.kinds.partition_point(|kind| {
                *kind < self.records[item.truth].question_type.to_lowercase()
            });
            counts[0] += 1.0;
            counts[1] += words::tokens(answer).len() as f64;
            counts[2] += f64::from(matches!(rating, Some(0..3)));
            counts[3] += f64::from(matches!(rating, Some(1 | 2 | 4..)));
            counts[4 + 2 * kind] += f64::from(rating.is_some());
            counts[5 + 2 * kind] += f64::from(rating.unwrap_or(0));
        }
        counts
    }

    fn scores(&self, counts: &[f64]) -> Scores {
        let (&[answers, words, faulty, informative], kinds) =
            counts.split_first_chunk().expect("its own counts");
        let kinds = kinds.as_chunks::<2>().0;
        let [judged, ratings] =
            [0, 1].map(|which| kinds.iter().map(|kind| kind[which]).sum::<f64>());
        let mut scores = named(
            "",
            [
                ("Rating", ratings / judged),
                ("Hallucinating", percent(faulty, judged)),
                ("Informative", percent(informative, judged)),
                ("Length", words / answers),
                ("Not judged", answers - judged),
            ],
        );
        scores.extend(
            self.kinds
                .iter()
                .zip(kinds)
                .map(|(kind, [judged, ratings])| (format!("{kind} Rating"), ratings / judged)),
        );
        scores
    }

    fn truth(&self, item: &Item) -> String {
        self.records[item.truth].gt_answer.clone()
    }

    fn axes(&self) -> Option<[&'static str; 2]> {
        Some(["Informative", "Hallucinating"])
    }
}
