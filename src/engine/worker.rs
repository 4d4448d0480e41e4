//! The engine's loop. It gives the scheduler's plans to the executor, and tokens to their answers.

use std::collections::{HashMap, HashSet};
use std::sync::mpsc::Receiver;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use candle_core::Result;
use tokio::sync::watch;

use super::answering::{Answering, Searched, start_strands};
use super::drafts::Drafter;
use super::scheduler::{Piece, Plan, Scheduler};
use super::search::{self, Picker};
use super::{Load, Next, Output, StepWatcher, Submission};
use crate::executor::{Executor, Outcome, Step};
use crate::model::Notes;
use crate::prompt::{Tile, Vocabulary};

/// While every answer is stalled, the loop checks this often whether a client has read on.
const STALLED_PAUSE: Duration = Duration::from_millis(1);

/// A GPU idles while the host waits for tokens to draft from. That is worth it if drafts save at
/// least this share of the steps.
const GAIN_WORTH_WAITING_FOR: f32 = 0.1;

pub struct Worker {
    pub load: watch::Sender<Load>,
    pub step_watcher: Arc<OnceLock<StepWatcher>>,
    executor: Executor,
    scheduler: Scheduler<Answering>,
    drafter: Option<Drafter>,
    vocabulary: Arc<Vocabulary>,
}

/// A branch whose next token can be picked from a row of the step's logits.
struct Ready<'a> {
    piece: &'a Piece,
    row: usize,
    notes: Notes,
}

impl Worker {
    pub fn new(executor: Executor, vocabulary: Arc<Vocabulary>) -> Self {
        let spare_rows = executor.limits.spare_rows;
        Self {
            drafter: (spare_rows > 0).then(|| Drafter::new(spare_rows)),
            load: watch::Sender::default(),
            step_watcher: Arc::default(),
            scheduler: Scheduler::new(executor.limits),
            executor,
            vocabulary,
        }
    }

    pub fn run(&mut self, queue: &mut Receiver<Submission>) -> Result<()> {
        loop {
            if self.scheduler.is_idle() {
                let Ok(submission) = queue.recv() else { return Ok(()) };
                self.accept(submission);
            }
            let has_stepped = self.accept_and_step(queue)?;
            let has_worked = self.encode_between_steps(queue)? || has_stepped;
            if !has_worked && let Ok(submission) = queue.recv_timeout(STALLED_PAUSE) {
                self.accept(submission);
            }
        }
    }

    fn accept_and_step(&mut self, queue: &Receiver<Submission>) -> Result<bool> {
        queue.try_iter().for_each(|submission| self.accept(submission));
        self.step()
    }

    /// Encodes the tile that a sequence awaits, while the other sequences go on taking steps.
    /// Returns whether there was such a tile.
    pub fn encode_between_steps(&mut self, queue: &mut Receiver<Submission>) -> Result<bool> {
        let Some(index) = self.scheduler.begin_tile() else { return Ok(false) };
        self.scheduler.running[index.group].answer.began.get_or_insert_with(Instant::now);
        let job = self.scheduler.running[index.group].tile_job(index.strand, &mut self.executor);
        let worker = &mut *self;
        let held = job.run(move || worker.accept_and_step(queue).map(drop))?;
        if let Some(index) = self.scheduler.finish_tile() {
            self.scheduler.running[index.group].answer.strands[index.strand].held_tile = Some(held);
        }
        Ok(true)
    }

    pub fn accept(&mut self, (request, events): Submission) {
        let request = Arc::new(request);
        let client = match request.is_one_off {
            true => Arc::as_ptr(&request).addr(),
            false => Arc::as_ptr(&request.ticket).addr(),
        };
        let goes_first = request.goes_first;
        let choices = search::start(request.clone()).map(move |picker| {
            let (sequences, strands) = start_strands(&request, request.method.as_deref());
            (
                sequences,
                Answering {
                    request: request.clone(),
                    events: events.clone(),
                    picker,
                    strands,
                    began: None,
                    start_logprobs: Vec::new(),
                },
            )
        });
        self.scheduler.add(client, goes_first, Box::new(choices));
    }

    /// A GPU gets this step before the host has the last one's tokens. While it computes, the host
    /// takes those tokens, and so knows the masks and penalties that this step's draws need.
    /// Returns whether there was anything to compute.
    pub fn step(&mut self) -> Result<bool> {
        self.scheduler.remove(Answering::is_over);
        self.scheduler.mark_stalled(Answering::is_stalled);
        let is_encoded =
            |answer: &Answering, tile: &Tile| self.executor.has_encoded(tile, answer.cache_salt());
        let plan = self.scheduler.schedule(&is_encoded);
        for piece in &plan.pieces {
            self.scheduler.running[piece.of.group].answer.began.get_or_insert_with(Instant::now);
        }
        self.publish_load();
        let drafts = self.draft(&plan);
        if let Some(watcher) = self.step_watcher.get().filter(|_| !plan.pieces.is_empty()) {
            watcher(plan.tokens() + drafts);
        }
        let ready = self.compute(&plan)?;
        self.collect()?;
        self.draw(&ready)?;
        if !self.executor.runs_ahead() || drafts > 0 || self.are_drafts_promising() {
            self.collect()?;
        }
        self.search(ready)?;
        Ok(!plan.pieces.is_empty())
    }

    /// Fills the step's spare rows with drafts. Returns how many there are.
    fn draft(&mut self, plan: &Plan) -> usize {
        let Some(drafter) = &mut self.drafter else { return 0 };
        let planned = plan.tokens();
        let chance_needed = drafter.chance_needed(planned);
        let mut rows = planned;
        for piece in plan.pieces.iter().filter(|piece| piece.samples) {
            let most = self.executor.limits.decode_rows().saturating_sub(rows);
            let group = &mut self.scheduler.running[piece.of.group];
            let count = group.draft(drafter, &self.vocabulary, most, chance_needed);
            drafter.counts.tries += u64::from(count > 0);
            drafter.counts.drafted += count as u64;
            rows += count;
        }
        rows - planned
    }

    fn are_drafts_promising(&self) -> bool {
        let groups = &self.scheduler.running;
        let gains: f32 = groups.iter().map(|group| group.answer.gain_from_drafts()).sum();
        2 * groups.len() <= self.executor.limits.decode_rows()
            && gains > GAIN_WORTH_WAITING_FOR * groups.len() as f32
    }

    fn publish_load(&self) {
        let requests = self.scheduler.running.iter().map(|group| &group.answer.request);
        let tickets: HashSet<_> =
            requests.map(|request| Arc::as_ptr(&request.ticket).addr()).collect();
        self.load.send_replace(Load {
            running: tickets.len(),
            cache_usage: self.scheduler.cache_usage(),
            tiles_encoded: self.executor.tiles_encoded(),
            drafts: self.drafter.as_ref().map(|drafter| drafter.counts).unwrap_or_default(),
        });
    }

    fn compute<'a>(&mut self, plan: &'a Plan) -> Result<Vec<Ready<'a>>> {
        let groups = &self.scheduler.running;
        let outcomes = self.executor.compute(&Step {
            copies: &plan.copies,
            state_copies: &plan.state_copies,
            shifts: plan
                .shifts
                .iter()
                .map(|index| groups[index.group].shifted_stem(index.strand))
                .collect(),
            chunks: plan.pieces.iter().map(|piece| groups[piece.of.group].chunk(piece)).collect(),
        })?;
        self.scheduler.complete(plan);
        let mut ready = Vec::new();
        for (piece, outcome) in plan.pieces.iter().zip(outcomes) {
            let Outcome { rows, notes, held_tile } = outcome;
            let group = &mut self.scheduler.running[piece.of.group];
            group.answer.strands[piece.of.strand].held_tile = held_tile;
            if group.scores(piece) {
                // One at a time, since a long text's rows together take gigabytes.
                for (position, row) in piece.tokens.clone().zip(rows.clone()) {
                    group.score(position, &self.executor.read_logits(&[row])?[0]);
                }
            }
            let drafts = group.answer.drafts().len();
            ready.extend(piece.samples.then(|| Ready { piece, row: rows.end - drafts - 1, notes }));
        }
        Ok(ready)
    }

    /// Waits for the tokens that have been drawn, and hands them out.
    fn collect(&mut self) -> Result<()> {
        let mut picks = self.executor.collect()?;
        for group in self.scheduler.started() {
            if let Some(picks) = picks.remove(&group.id) {
                group.accept(picks, &self.vocabulary, self.drafter.as_mut());
            }
        }
        Ok(())
    }

    fn draw(&mut self, ready: &[Ready]) -> Result<()> {
        let rows: HashMap<_, _> =
            ready.iter().map(|branch| (branch.piece.of.group, branch.row)).collect();
        let mut ids = Vec::new();
        let mut draws = Vec::new();
        for (index, group) in self.scheduler.running.iter_mut().enumerate() {
            let id = group.id;
            draws.extend(rows.get(&index).map(|&row| group.draws(row)).unwrap_or_default());
            ids.resize(draws.len(), id);
        }
        self.executor.draw(ids, &draws)
    }

    /// Brings logits to the searches that need them on the host.
    fn search(&mut self, mut ready: Vec<Ready>) -> Result<()> {
        let groups = &mut self.scheduler.running;
        ready.retain(|branch| {
            matches!(groups[branch.piece.of.group].answer.picker, Picker::Searches(..))
        });
        let rows = Vec::from_iter(ready.iter().map(|branch| branch.row));
        for (branch, logits) in ready.into_iter().zip(self.executor.read_logits(&rows)?) {
            groups[branch.piece.of.group]
                .set_output(branch.piece, Output { logits, notes: branch.notes });
        }
        for index in 0..groups.len() {
            match self.scheduler.running[index].search(&self.vocabulary)? {
                Searched::Next(Next::Grow(next)) => self.scheduler.grow(index, &next),
                Searched::Next(Next::Rewind(answers)) => self.scheduler.rewind(index, &answers),
                Searched::Restarted(sequences) => self.scheduler.replace(index, sequences),
                Searched::Next(Next::End) | Searched::NotReady => {}
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use candle_core::{DType, Device};

    use super::*;
    use crate::engine::{Request, Stopping};
    use crate::executor::Limits;
    use crate::prompt::Prompt;
    use crate::{kernels, model};

    #[test]
    fn a_client_that_leaves_is_freed_within_a_step() -> anyhow::Result<()> {
        let tiny = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tiny");
        let (model, prompter) = model::load(
            &model::Options { name: tiny.into(), ..Default::default() },
            kernels::portable(Device::Cpu, DType::F32),
        )?;
        let limits = Limits {
            blocks: 16,
            states: None,
            sequences: 2,
            step_tokens: 32,
            step_tiles: 1,
            spare_rows: 0,
            image_bytes: 0,
        };
        let mut worker = Worker::new(Executor::new(model, limits)?, prompter.vocabulary);
        // It leaves while queued, in prefill, and while two choices decode and a third waits.
        for (steps, has_tokens) in [(0, false), (1, false), (8, true)] {
            let (events, client) = tokio::sync::mpsc::channel(300);
            let prompt = Prompt { tokens: vec![steps; 70], tiles: Vec::new(), stretch: 1 };
            let request =
                Request { choices: 3, ..Request::greedy(prompt, None, Stopping::after(100)) };
            worker.accept((request, events));
            (0..steps).try_for_each(|_| worker.step().map(drop))?;
            assert!(!worker.scheduler.is_idle() && client.is_empty() != has_tokens);
            drop(client);
            worker.step()?;
            assert!(worker.scheduler.is_idle());
        }
        Ok(())
    }
}
