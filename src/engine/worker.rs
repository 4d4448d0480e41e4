//! The engine's loop: it carries out the scheduler's steps on the model.
//!
//! A GPU draws plain tokens itself. While every sequence decodes, the next step is queued before
//! those tokens come back, so the GPU does not wait for the host.

use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Instant;

use candle_core::{DType, Result, Tensor};

use tokio::sync::watch;

use super::images::ImageCache;
use super::scheduler::{Chunk, Scheduler, Step};
use super::sequence::Sequence;
use super::state::{State, group};
use super::{Load, Next, Submission, search};
use crate::executor::{Limits, prepare_replay};
use crate::kernels::{Drawn, KvCache, Sampler, Segment};
use crate::model::{Batch, Model};
use crate::prompt::Vocabulary;

pub struct Worker {
    pub load: watch::Sender<Load>,
    model: Model,
    vocabulary: Arc<Vocabulary>,
    cache: Box<dyn KvCache>,
    sampler: Box<dyn Sampler>,
    images: ImageCache,
    scheduler: Scheduler<State>,
    /// The last step's draws, until they are collected.
    drawn: Option<Drawn>,
}

impl Worker {
    pub fn new(model: Model, vocabulary: Arc<Vocabulary>, limits: Limits) -> Result<Self> {
        let (mut cache, sampler) = (model.kv_cache(limits.blocks)?, model.sampler()?);
        prepare_replay(&model, &mut *cache, limits.sequences.min(limits.blocks));
        // A fault in one of the checks spoils the device, and shows here.
        model.kernels().device().synchronize()?;
        Ok(Self {
            model,
            vocabulary,
            cache,
            sampler,
            images: ImageCache::new(limits.image_bytes),
            scheduler: Scheduler::new(limits),
            drawn: None,
            load: watch::Sender::default(),
        })
    }

    pub fn run(&mut self, queue: &Receiver<Submission>) -> Result<()> {
        loop {
            if self.scheduler.is_idle() {
                let Ok(submission) = queue.recv() else { return Ok(()) };
                self.accept(submission);
            }
            queue.try_iter().for_each(|submission| self.accept(submission));
            self.step()?;
        }
    }

    fn accept(&mut self, (request, events): Submission) {
        let request = Arc::new(request);
        for search in search::start(&request) {
            group(&request, &events, request.method.clone(), Some(search))
                .into_iter()
                .for_each(|sequence| self.scheduler.add(sequence));
        }
    }

    fn step(&mut self) -> Result<()> {
        self.scheduler.remove(|state| state.search.is_none() || state.events.is_closed());
        let step = self.scheduler.schedule();
        self.publish_load();
        let decodes = |chunk: &Chunk| chunk.samples && chunk.tokens.len() == 1;
        // A longer step would hold the last tokens back.
        if step.chunks.is_empty() || !step.chunks.iter().all(decodes) {
            self.collect()?;
        }
        if step.chunks.is_empty() {
            return Ok(());
        }
        self.copy_and_shift(&step)?;
        let logits = self.forward(&step)?;
        self.scheduler.complete(&step);
        logits.map_or(Ok(()), |logits| self.pick_tokens(&step, &logits))
    }

    fn publish_load(&self) {
        // A request's sequences are neighbours.
        let requests =
            self.scheduler.running.chunk_by(|a, b| Arc::ptr_eq(&a.state.request, &b.state.request));
        self.load.send_replace(Load {
            running: requests.count(),
            cache_usage: self.scheduler.cache_usage(),
            tiles_encoded: self.images.misses,
        });
    }

    fn pick_tokens(&mut self, step: &Step, logits: &Tensor) -> Result<()> {
        self.collect()?;
        let (mut rows, mut plain, mut searched) = (Vec::new(), Vec::new(), Vec::new());
        for (row, chunk) in (0..).zip(step.chunks.iter().filter(|chunk| chunk.samples)) {
            let State { request, search, method, .. } =
                &mut self.scheduler.running[chunk.sequence].state;
            match search.as_mut().map(|search| search.as_plain(request)) {
                Some(Some(_)) => {
                    rows.push(row as usize);
                    plain.push(chunk.sequence);
                }
                None if method.is_none() => {}
                _ => searched.push((row, chunk)),
            }
        }
        let states = self.scheduler.running.iter_mut().enumerate();
        let states = states.filter(|(index, _)| plain.contains(index));
        let mut draws = Vec::new();
        for ((_, sequence), row) in states.zip(rows) {
            let State { request, search, .. } = &mut sequence.state;
            let sampled = search.as_mut().and_then(|search| search.as_plain(request));
            draws.push(sampled.expect("it is plain").draw(request, row));
        }
        let drawn = (!draws.is_empty()).then(|| self.sampler.draw(logits, &draws)).transpose()?;
        self.drawn = drawn;
        (0..).zip(plain).for_each(|(draw, index)| self.await_token(index, draw));
        if self.drawn.as_ref().is_some_and(|drawn| drawn.on_device.is_none()) {
            self.collect()?;
        }
        for (row, chunk) in searched {
            self.scheduler.running[chunk.sequence].output(chunk.branch).logits =
                logits.get(row as usize)?.to_dtype(DType::F32)?.to_vec1()?;
        }
        // From the last, since a successor may have fewer lanes.
        (0..self.scheduler.running.len()).rev().try_for_each(|index| self.search(index))
    }

    fn await_token(&mut self, index: usize, draw: u32) {
        let Sequence { branches, prompt, state, .. } = &mut self.scheduler.running[index];
        state.awaited = Some(draw);
        if branches[0].tokens.len() + 1 < prompt.tokens.len() + state.request.stopping.max_tokens {
            self.scheduler.grow(index, &[(0, 0)]);
        }
    }

    /// Waits for the last step's draws, and hands them out.
    fn collect(&mut self) -> Result<()> {
        let Some(drawn) = self.drawn.take() else { return Ok(()) };
        let mut picks = Vec::from_iter((drawn.picks)()?.into_iter().map(Some));
        for sequence in self.scheduler.started() {
            let State { request, search, awaited, .. } = &mut sequence.state;
            // One that ended a step ago has had a token too many drawn.
            let (Some(draw), Some(search)) = (awaited.take(), search) else { continue };
            let sampled = search.as_plain(request).expect("a plain search stays so");
            let pick = picks[draw as usize].take().expect("a draw has one owner");
            let progress = sampled.accept(request, &self.vocabulary, pick);
            if let Next::Grow(next) = sequence.report(progress)
                && let [(_, token)] = next[..]
            {
                *sequence.branches[0].tokens.last_mut().expect("it has the stand-in") = token;
            }
        }
        Ok(())
    }

    /// Takes a search a step further, if all its branches in all its lanes have their outputs.
    fn search(&mut self, owner: usize) -> Result<()> {
        let members = self.scheduler.group(owner);
        let lanes = &mut self.scheduler.running[members.clone()];
        let is_ready =
            |lane: &Sequence<State>| lane.is_caught_up() && !lane.state.outputs.is_empty();
        if lanes[0].state.search.is_none() || !lanes.iter().all(is_ready) {
            return Ok(());
        }
        let mut by_branch = vec![Vec::new(); lanes[0].branches.len()];
        for lane in lanes.iter_mut() {
            by_branch
                .iter_mut()
                .zip(lane.state.outputs.drain(..))
                .for_each(|(all, own)| all.push(own));
        }
        let State { request, events, method, search, .. } = &mut lanes[0].state;
        let outputs = match method {
            None => by_branch.into_iter().flatten().collect(),
            Some(method) => match method.successor(&by_branch[0])? {
                None => by_branch.into_iter().map(|lanes| method.combine(request, lanes)).collect(),
                successor => {
                    let sequences = group(request, events, successor, search.take());
                    self.scheduler.replace(owner, sequences);
                    return Ok(());
                }
            },
        };
        let progress =
            search.as_mut().expect("it is not over").step(request, &self.vocabulary, outputs);
        match lanes[0].report(progress) {
            Next::Grow(next) => members.for_each(|index| self.scheduler.grow(index, &next)),
            Next::Rewind(answers) => {
                members.for_each(|index| self.scheduler.rewind(index, &answers))
            }
            Next::End => {}
        }
        Ok(())
    }

    fn copy_and_shift(&mut self, step: &Step) -> Result<()> {
        let start = Instant::now();
        if !step.copies.is_empty() {
            self.cache.copy_blocks(&step.copies)?;
        }
        for &index in &step.shifts {
            let sequence = &self.scheduler.running[index];
            let shift =
                sequence.state.request.shift.as_ref().expect("only these are marked steered");
            shift.apply(&mut *self.cache, &sequence.prompt, &sequence.trunk().blocks)?;
        }
        if !step.shifts.is_empty() {
            tracing::debug!(sequences = step.shifts.len(), took = ?start.elapsed(), "shifted");
        }
        Ok(())
    }

    fn forward(&mut self, step: &Step) -> Result<Option<Tensor>> {
        let drawn = self.drawn.as_ref().and_then(|drawn| drawn.on_device.clone());
        let mut batch = Batch { drawn, ..Batch::default() };
        for (segment, chunk) in step.chunks.iter().enumerate() {
            self.scheduler.running[chunk.sequence].join(
                &mut batch,
                segment,
                chunk,
                &self.model,
                &mut self.images,
            )?;
        }
        batch.segments.extend(step.chunks.iter().map(|chunk| Segment {
            tokens: chunk.tokens.clone(),
            blocks: &self.scheduler.running[chunk.sequence].branches[chunk.branch].blocks,
        }));
        let logits = self.model.forward(&batch, &mut *self.cache)?;
        for hooked in batch.hooked {
            let chunk = &step.chunks[hooked.segment];
            if chunk.samples {
                self.scheduler.running[chunk.sequence].output(chunk.branch).notes =
                    hooked.notes.take();
            }
        }
        Ok(logits)
    }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;
    use crate::engine::{Request, Stopping};
    use crate::prompt::Prompt;
    use crate::{kernels, model};

    #[test]
    fn a_client_that_leaves_is_freed_within_a_step() -> anyhow::Result<()> {
        let tiny = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tiny");
        let (model, prompter) = model::load(
            &model::Options { name: tiny.into(), ..Default::default() },
            kernels::portable(Device::Cpu, DType::F32),
        )?;
        let limits =
            Limits { blocks: 16, sequences: 2, step_tokens: 32, step_tiles: 1, image_bytes: 0 };
        let mut worker = Worker::new(model, prompter.vocabulary, limits)?;
        // It leaves while queued, in prefill, and while two choices decode and a third waits.
        for (steps, has_tokens) in [(0, false), (1, false), (8, true)] {
            let (events, client) = tokio::sync::mpsc::channel(300);
            let prompt = Prompt { tokens: vec![steps; 70], tiles: Vec::new(), stretch: 1 };
            let request =
                Request { choices: 3, ..Request::greedy(prompt, None, Stopping::after(100)) };
            worker.accept((request, events));
            (0..steps).try_for_each(|_| worker.step())?;
            assert!(!worker.scheduler.is_idle() && client.is_empty() != has_tokens);
            drop(client);
            worker.step()?;
            assert!(worker.scheduler.is_idle());
        }
        Ok(())
    }
}
