//! What the worker keeps with each group of sequences.

use std::sync::Arc;
use std::time::Instant;

use candle_core::Result;
use tokio::sync::mpsc::Sender;

use super::drafts::{Drafter, MOST_DRAFTS};
use super::scheduler::Piece;
use super::search::Picker;
use super::sequence::{Group, Sequence};
use super::{Event, Method, Next, Output, Progress, Request, Strand, most_unread};
use crate::executor::{Chunk, Executor, HeldTile, ShiftedStem, TileJob, Tokens};
use crate::kernels::{Draw, Pick, log_softmax};
use crate::prompt::Vocabulary;
use crate::steering::Shift;

pub struct Answering {
    pub request: Arc<Request>,
    pub events: Sender<Event>,
    pub picker: Picker,
    /// One for each of the group's sequences.
    pub strands: Vec<StrandWork>,
    /// When its first step was planned.
    pub began: Option<Instant>,
    /// Those found so far, if the request `scores_start`.
    pub start_logprobs: Vec<f32>,
}

pub struct StrandWork {
    strand: Strand,
    pub held_tile: Option<HeldTile>,
    /// The outputs that a search needs, one for each branch. They may take several steps to arrive.
    outputs: Vec<Output>,
}

impl Answering {
    pub fn cache_salt(&self) -> &str {
        self.request.cache_salt.as_deref().unwrap_or_default()
    }

    pub fn is_stalled(&self) -> bool {
        let unread = self.events.max_capacity() - self.events.capacity();
        unread >= most_unread(self.request.choices)
    }

    /// Those of the step that is under way.
    pub fn drafts(&self) -> &[u32] {
        if let Picker::Draws(sampled) = &self.picker { &sampled.drafts } else { &[] }
    }

    /// The share of its latest tokens for which a draft would have saved a step.
    pub fn gain_from_drafts(&self) -> f32 {
        if let Picker::Draws(sampled) = &self.picker { sampled.record.gain } else { 0.0 }
    }

    pub fn is_over(&self) -> bool {
        matches!(self.picker, Picker::Over) || self.events.is_closed()
    }
}

/// The sequences that `method` needs for one answer, and the state of each.
pub fn start_strands(
    request: &Request,
    method: Option<&dyn Method>,
) -> (Vec<Sequence>, Vec<StrandWork>) {
    let strands = method.map_or_else(|| vec![Strand::plain(&request.prompt)], Method::strands);
    let start = |strand: Strand| {
        let steered = strand.is_shifted && request.shift.as_ref().is_some_and(Shift::has_effect);
        let mut sequence = Sequence {
            is_private: strand.is_private(),
            answer_id: request.answer_id,
            is_one_off: request.is_one_off,
            // A hook is given whole chunks, and may not be meant to see the stem.
            pauses_after_stem: steered || strand.decoder.is_some(),
            ..Sequence::new(strand.prompt.clone(), steered, request.cache_salt.as_deref())
        };
        sequence.branches[0].tokens.extend(&request.answer_start);
        (sequence, StrandWork { strand, held_tile: None, outputs: Vec::new() })
    };
    strands.into_iter().map(start).unzip()
}

/// What comes of trying to take a search a step further.
pub enum Searched {
    NotReady,
    Next(Next),
    /// Its method has handed over to another, which has these sequences.
    Restarted(Vec<Sequence>),
}

impl Group<Answering> {
    pub fn shifted_stem(&self, strand: usize) -> ShiftedStem<'_> {
        let sequence = &self.sequences[strand];
        ShiftedStem {
            shift: self.answer.request.shift.as_ref().expect("only these are marked steered"),
            prompt: &sequence.prompt,
            blocks: &sequence.trunk().blocks,
        }
    }

    pub fn chunk(&self, piece: &Piece) -> Chunk<'_> {
        let sequence = &self.sequences[piece.of.strand];
        let StrandWork { strand, held_tile, .. } = &self.answer.strands[piece.of.strand];
        let branch = &sequence.branches[piece.branch];
        Chunk {
            prompt: &sequence.prompt,
            blocks: &branch.blocks,
            state: branch.state,
            positions: piece.tokens.clone(),
            // A branch that awaits a token has computed all before it.
            tokens: match branch.awaits_token {
                true => Tokens::DrawnBy(self.id),
                false => Tokens::Known(&branch.tokens[piece.tokens.clone()]),
            },
            drafts: self.answer.drafts(),
            logit_rows: if self.scores(piece) { piece.tokens.len() } else { piece.samples.into() },
            hook: strand.decoder.as_ref().filter(|_| sequence.is_past_stem || strand.hooks_stem),
            tower_hooks: &strand.tower,
            cache_salt: self.answer.cache_salt(),
            held_tile: held_tile.as_ref(),
        }
    }

    /// Whether the piece's logits score the answer's start, which never shares a step with the stem.
    pub fn scores(&self, piece: &Piece) -> bool {
        let request = &self.answer.request;
        request.scores_start && piece.tokens.start >= request.prompt.stem_len()
    }

    /// Takes the logits at `position`, which come again after a preemption.
    pub fn score(&mut self, position: usize, logits: &[f32]) {
        let Answering { request, start_logprobs, .. } = &mut self.answer;
        let index = position - request.prompt.stem_len();
        if let Some(&token) = request.answer_start.get(index) {
            start_logprobs.truncate(index);
            start_logprobs.push(log_softmax(logits)[token as usize]);
        }
    }

    /// The job of encoding the tile that holds the strand's next token.
    pub fn tile_job(&self, strand: usize, executor: &mut Executor) -> TileJob {
        let sequence = &self.sequences[strand];
        let hooks = &self.answer.strands[strand].strand.tower;
        let position = sequence.trunk().computed;
        executor.tile_job(sequence.prompt.clone(), position, hooks, self.answer.cache_salt())
    }

    /// For a step that computes the group's last token. Returns how many drafts it has made.
    pub fn draft(
        &mut self,
        drafter: &Drafter,
        vocabulary: &Vocabulary,
        most: usize,
        chance_needed: f32,
    ) -> usize {
        let Answering { request, picker: Picker::Draws(sampled), .. } = &mut self.answer else {
            return 0;
        };
        let most = most.min(MOST_DRAFTS).min(self.sequences[0].room_for_drafts());
        let tokens = &mut self.sequences[0].branches[0].tokens;
        sampled.draft((request, vocabulary), drafter, tokens, (most, chance_needed));
        sampled.drafts.len()
    }

    /// The draws of the group's next tokens, from `row` of the logits on. There are none if the
    /// group uses a search, or if its answer ended while this step was queued.
    pub fn draws(&mut self, row: usize) -> Vec<Draw<'_>> {
        let Answering { request, picker: Picker::Draws(sampled), .. } = &mut self.answer else {
            return Vec::new();
        };
        // The scheduler may plan a step for the drawn token, unless `max_tokens` makes it the last.
        let Sequence { branches, prompt, .. } = &mut self.sequences[0];
        let given = prompt.tokens.len() + request.answer_start.len();
        let generated = branches[0].tokens.len() - given;
        branches[0].awaits_token = generated + 1 < request.stopping.max_tokens;
        sampled.draws(request, row)
    }

    /// Takes the picks of one step, up to the first that differs from its draft.
    pub fn accept(
        &mut self,
        picks: Vec<Pick>,
        vocabulary: &Vocabulary,
        mut drafter: Option<&mut Drafter>,
    ) {
        for (place, pick) in picks.into_iter().enumerate() {
            let Answering { request, picker: Picker::Draws(sampled), .. } = &mut self.answer else {
                return;
            };
            let trunk = &mut self.sequences[0].branches[0];
            let was_drafted = sampled.drafts.get(place) == Some(&pick.token);
            if let Some(drafter) = &mut drafter {
                drafter.learn(request, &trunk.tokens, pick.token, &mut sampled.record);
                if was_drafted {
                    drafter.counts.accepted[place] += 1;
                }
            }
            trunk.push(pick.token);
            match was_drafted {
                true => trunk.keep_draft(),
                false => sampled.drafts.clear(),
            }
            let progress = sampled.accept(request, vocabulary, pick);
            self.report(progress);
            if !was_drafted {
                return;
            }
        }
    }

    pub fn set_output(&mut self, piece: &Piece, output: Output) {
        let outputs = &mut self.answer.strands[piece.of.strand].outputs;
        outputs.resize(self.sequences[piece.of.strand].branches.len(), Output::default());
        outputs[piece.branch] = output;
    }

    /// A search goes on once all its branches in all its strands have their outputs.
    pub fn search(&mut self, vocabulary: &Vocabulary) -> Result<Searched> {
        let Answering { request, picker: Picker::Searches(search, method), strands, .. } =
            &mut self.answer
        else {
            return Ok(Searched::NotReady);
        };
        let has_outputs = strands.iter().all(|strand| !strand.outputs.is_empty());
        if !has_outputs || !self.sequences.iter().all(Sequence::is_caught_up) {
            return Ok(Searched::NotReady);
        }
        let by_branch = take_outputs_by_branch(strands);
        let outputs = match method {
            None => by_branch.into_iter().flatten().collect(),
            Some(method) => {
                if let Some(successor) = method.successor(&by_branch[0])? {
                    let (sequences, new_strands) = start_strands(request, Some(&*successor));
                    *strands = new_strands;
                    *method = successor;
                    return Ok(Searched::Restarted(sequences));
                }
                by_branch.into_iter().map(|strands| method.combine(request, strands)).collect()
            }
        };
        let progress = search.step(request, vocabulary, outputs);
        Ok(Searched::Next(self.report(progress)))
    }

    /// Sends the settled tokens to the client, and marks the answer as over if it has ended.
    fn report(&mut self, progress: Progress) -> Next {
        for (choice, token) in progress.settled {
            // The channel has room for every token, so this fails only if the client has left.
            let _ = self.answer.events.try_send(Event {
                choice,
                token,
                start_logprobs: std::mem::take(&mut self.answer.start_logprobs),
                cached_tokens: self.sequences[0].cached_tokens,
                preemptions: self.preemptions,
                began: self.answer.began.unwrap_or_else(Instant::now),
                at: Instant::now(),
            });
        }
        if let Next::End = progress.next {
            self.answer.picker = Picker::Over;
        }
        progress.next
    }
}

fn take_outputs_by_branch(strands: &mut [StrandWork]) -> Vec<Vec<Output>> {
    let mut by_branch = vec![Vec::new(); strands[0].outputs.len()];
    for strand in strands {
        for (all, output) in by_branch.iter_mut().zip(strand.outputs.drain(..)) {
            all.push(output);
        }
    }
    by_branch
}
