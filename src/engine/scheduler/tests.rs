//! The scheduler and block pool under a fake model.
//!
//! The fake's cached value for a token is a hash of the token and of the value before it, and its
//! shift rehashes values with the strength. Whenever a branch samples, all its values are compared
//! with those computed alone. So any block that is stale, shifted twice, shifted by another request
//! or not shifted at all is found. Where the fake has states, each is a hash of all the values so
//! far as they were before any shift, and goes into the next value too.

use std::collections::{HashMap, HashSet};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use proptest::prelude::*;

use super::*;
use crate::engine::sequence::{AnswerId, Branch};
use crate::kernels::slot;
use crate::prompt::{Prompt, Tile};

const IMAGE_TOKEN: u32 = 99;

impl<T: Send + 'static> Scheduler<T> {
    /// Adds one group, as a client of its own.
    fn add_one(&mut self, goes_first: bool, sequences: Vec<Sequence>, answer: T) {
        self.add(
            self.groups_added as usize,
            goes_first,
            Box::new([(sequences, answer)].into_iter()),
        );
    }

    fn in_order_of_admission(&self) -> Vec<&T> {
        let mut groups = Vec::from_iter(&self.running);
        groups.sort_by_key(|group| group.admitted);
        groups.into_iter().map(|group| &group.answer).collect()
    }
}

#[derive(Clone, Debug)]
struct Job {
    /// Each part is a length, which text or photo fills it, and whether it is a tile.
    parts: Vec<(usize, u8, bool)>,
    strength: Option<u8>,
    salted: bool,
    /// The answer's length, counting the tokens of `answer_start`.
    answer_len: usize,
    /// How many answer tokens are given, and the token that fills those after the first 40.
    answer_start: (usize, u32),
    answer_id: Option<AnswerId>,
    branches: usize,
    /// Whether it is another strand of the job before it, with a prompt of its own.
    is_further_strand: bool,
    /// Whether it bypasses the prefix cache. Its values then differ from those of shared blocks.
    is_private: bool,
    /// Halfway through, its branches are cut back once to this many answer tokens.
    rewinds_to: Option<usize>,
    has_drafts: bool,
    arrives: usize,
    leaves: Option<usize>,
    /// With none, it has a client of its own.
    client: Option<ClientId>,
    /// The steps in which its client does not read.
    stalls: Range<usize>,
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

impl Job {
    fn new(parts: &[(usize, u8, bool)], strength: Option<u8>, arrives: usize) -> Self {
        Self {
            parts: parts.to_vec(),
            strength,
            salted: false,
            answer_len: 3,
            answer_start: (0, 0),
            answer_id: None,
            branches: 1,
            is_further_strand: false,
            is_private: false,
            rewinds_to: None,
            has_drafts: false,
            arrives,
            leaves: None,
            client: None,
            stalls: 0..0,
        }
    }

    fn prompt(&self) -> Prompt {
        let mut tokens = Vec::new();
        let mut tiles = Vec::new();
        for &(len, which, is_tile) in &self.parts {
            if is_tile {
                let positions = tokens.len()..tokens.len() + len;
                let hash = blake3::hash(&[which, len as u8]);
                tiles.push(Tile { positions, columns: None, pixels: Default::default(), hash });
            }
            tokens.extend(vec![if is_tile { IMAGE_TOKEN } else { which.into() }; len]);
        }
        tokens.push(7);
        Prompt { tokens, tiles, stretch: 1 }
    }

    fn sequence(&self) -> Sequence {
        let salt = self.salted.then_some("salt");
        let mut sequence = Sequence::new(Arc::new(self.prompt()), self.strength.is_some(), salt);
        let (given, later) = self.answer_start;
        sequence.branches[0].tokens.extend((0..given).map(|at| if at < 40 { 5 } else { later }));
        Sequence { is_private: self.is_private, answer_id: self.answer_id, ..sequence }
    }

    /// The salt is part of the value, so that a hit across salts shows.
    fn value(
        &self,
        prompt: &Prompt,
        tokens: &[u32],
        before: &[u64],
        state: &mut Option<u64>,
    ) -> u64 {
        let index = before.len();
        let tile = prompt.tiles.iter().find(|tile| tile.positions.contains(&index));
        let value = hash((
            before.last(),
            *state,
            tokens[index],
            tile.map(|tile| (tile.hash, tile.positions.start)),
            self.salted,
            self.is_private,
        ));
        *state = state.map(|old| hash((old, value)));
        value
    }

    /// The next branches, from the last cached value of each present one.
    fn pick(&self, values: &[u64]) -> Vec<(usize, u32)> {
        let picks = (0..self.branches).map(|branch| hash((values, branch)));
        picks.map(|pick| (pick as usize % values.len(), (pick >> 32) as u32)).collect()
    }

    /// A branch's cache, with no paging, chunking or sharing.
    fn values_alone(&self, prompt: &Prompt, tokens: &[u32], has_states: bool) -> Vec<u64> {
        let mut cache = Vec::new();
        let mut state = has_states.then_some(0);
        while cache.len() < tokens.len() {
            if let Some(strength) = self.strength.filter(|_| cache.len() == prompt.stem_len()) {
                shifted_positions(prompt).for_each(|at| cache[at] = hash((cache[at], strength)));
            }
            cache.push(self.value(prompt, tokens, &cache, &mut state));
        }
        cache
    }
}

fn shifted_positions(prompt: &Prompt) -> impl Iterator<Item = usize> {
    prompt.image_positions().chain([prompt.stem_len() - 1])
}

#[derive(Default)]
struct Outcome {
    /// The step in which each job was answered.
    answered: HashMap<usize, usize>,
    rewound: HashSet<usize>,
    tokens_computed: usize,
    tiles_encoded: usize,
    shifts: usize,
    preemptions: usize,
}

struct Simulation<'a> {
    jobs: &'a [Job],
    /// A group's state is the index of its first strand's job.
    scheduler: Scheduler<usize>,
    cache: Vec<u64>,
    states: Vec<u64>,
    /// For each job, the start of the tile that it has encoded and not used up.
    held_tiles: HashMap<usize, usize>,
    /// How many more steps the tower takes for its tile, if it has one.
    tower_steps: Option<usize>,
    /// For each job, the token that its branch awaits.
    drawn: HashMap<usize, u32>,
    outcome: Outcome,
}

impl Simulation<'_> {
    fn assert_private(&self, block: BlockId) {
        let sequences = self.scheduler.running.iter().flat_map(|group| &group.sequences);
        let branches = sequences.flat_map(|sequence| &sequence.branches);
        let holders = branches.filter(|branch| branch.blocks.contains(&block));
        assert_eq!(holders.count(), 1, "a block that is written to is shared");
    }

    fn execute(&mut self, plan: &Plan) {
        let running = &self.scheduler.running;
        let find = |SequenceIndex { group, strand }| {
            (&running[group].sequences[strand], running[group].answer + strand)
        };
        for &(from, to) in &plan.copies {
            let from = from as usize * BLOCK_TOKENS;
            self.cache.copy_within(from..from + BLOCK_TOKENS, to as usize * BLOCK_TOKENS);
        }
        for &(from, to) in &plan.state_copies {
            self.states[to as usize] = self.states[from as usize];
        }
        for &index in &plan.shifts {
            let (Sequence { prompt, branches, .. }, job) = find(index);
            let blocks = &branches[0].blocks;
            self.outcome.shifts += 1;
            for position in shifted_positions(prompt) {
                self.assert_private(blocks[position / BLOCK_TOKENS]);
                let value = &mut self.cache[slot(blocks, position) as usize];
                *value = hash((*value, self.jobs[job].strength.unwrap()));
            }
        }
        let mut tiles = 0;
        for piece in &plan.pieces {
            let (Sequence { prompt, branches, .. }, job) = find(piece.of);
            let Branch { tokens, blocks, awaits_token, state: id, .. } = &branches[piece.branch];
            let drawn = awaits_token.then(|| self.drawn[&job]);
            let tokens = &Vec::from_iter(tokens.iter().copied().chain(drawn));
            assert!(drawn.is_none() || piece.tokens == (tokens.len() - 1..tokens.len()));
            assert_eq!(piece.samples, piece.tokens.end == tokens.len());
            for tile in prompt.tiles_in(&piece.tokens) {
                tiles += usize::from(self.held_tiles.remove(&job) != Some(tile.positions.start));
                if tile.positions.end > piece.tokens.end {
                    self.held_tiles.insert(job, tile.positions.start);
                }
            }
            let cached = (0..piece.tokens.start).map(|at| self.cache[slot(blocks, at) as usize]);
            let mut values: Vec<u64> = cached.collect();
            let stored = id.map(|id| self.states[id as usize]);
            let mut state = stored.map(|stored| if values.is_empty() { 0 } else { stored });
            for position in piece.tokens.clone() {
                self.assert_private(blocks[position / BLOCK_TOKENS]);
                values.push(self.jobs[job].value(prompt, tokens, &values, &mut state));
                self.cache[slot(blocks, position) as usize] = values[position];
            }
            if let Some((id, state)) = id.zip(state) {
                self.states[id as usize] = state;
            }
            if piece.samples {
                let alone = self.jobs[job].values_alone(prompt, tokens, !self.states.is_empty());
                assert_eq!(values, alone, "job {job}");
            }
        }
        let tokens = plan.tokens();
        let limits = self.scheduler.limits;
        assert!(tokens <= limits.step_tokens && tiles <= limits.step_tiles);
        assert!(tiles == 0 || limits.step_tiles > 1);
        assert!(running.len() <= limits.sequences);
        self.outcome.tokens_computed += tokens;
        self.outcome.tiles_encoded += tiles;
    }

    fn run_tower(&mut self) {
        if self.tower_steps.is_none() && self.scheduler.begin_tile().is_some() {
            self.outcome.tiles_encoded += 1;
            self.tower_steps = Some(2);
        } else if let Some(steps) = self.tower_steps {
            self.tower_steps = Some(steps - 1).filter(|&left| left > 0);
            if self.tower_steps.is_none()
                && let Some(SequenceIndex { group, strand }) = self.scheduler.finish_tile()
            {
                let Group { sequences, answer, .. } = &self.scheduler.running[group];
                let next = sequences[strand].trunk().computed;
                let tile = sequences[strand].prompt.tiles_in(&(next..next + 1)).next().unwrap();
                self.held_tiles.insert(answer + strand, tile.positions.start);
            }
        }
    }

    fn step(&mut self, now: usize) {
        self.run_tower();
        let jobs = self.jobs;
        let mut index = 0;
        for strands in jobs.chunk_by(|_, next| next.is_further_strand) {
            if strands[0].arrives == now {
                let group = (strands.iter().map(Job::sequence).collect(), index);
                self.scheduler.add(
                    strands[0].client.unwrap_or(index),
                    false,
                    Box::new([group].into_iter()),
                );
            }
            index += strands.len();
        }
        let has_left = |job: &Job| job.leaves.is_some_and(|wait| job.arrives + wait <= now);
        self.scheduler
            .remove(|job| has_left(&jobs[*job]) || self.outcome.answered.contains_key(job));
        if self.scheduler.is_idle() {
            return assert_eq!(self.scheduler.cache_usage(), 0.0, "a leak");
        }

        let is_stalled = |job: &usize| jobs[*job].stalls.contains(&now);
        self.scheduler.mark_stalled(is_stalled);
        let plan = self.scheduler.schedule(&|_, _| false);
        let served = plan.pieces.iter().map(|piece| &self.scheduler.running[piece.of.group].answer);
        assert!(!served.into_iter().any(is_stalled));
        self.execute(&plan);
        self.scheduler.complete(&plan);
        for group in self.scheduler.started() {
            if let Some(token) = self.drawn.remove(&group.answer) {
                group.sequences[0].branches[0].push(token);
            }
        }
        (0..self.scheduler.running.len()).for_each(|group| self.pick_tokens(group, now));
    }

    fn pick_tokens(&mut self, group: usize, now: usize) {
        let Group { sequences, answer: index, preemptions, .. } =
            &mut self.scheduler.running[group];
        if !sequences.iter().all(Sequence::is_caught_up) {
            return;
        }
        let is_alone = sequences.len() == 1;
        let Sequence { prompt, branches, .. } = &mut sequences[0];
        let job = &self.jobs[*index];
        let length = branches[0].len() + 1 - prompt.tokens.len();
        let back = job.rewinds_to.filter(|_| self.states.is_empty());
        let back = back.filter(|&kept| kept < length && 2 * length > job.answer_len);
        if length == job.answer_len {
            self.outcome.answered.insert(*index, now);
            self.outcome.preemptions += *preemptions;
        } else if let Some(kept) = back
            && self.outcome.rewound.insert(*index)
        {
            let answer = |branch: &Branch| branch.tokens[prompt.tokens.len()..][..kept].to_vec();
            let answers = Vec::from_iter(branches.iter().rev().map(answer));
            self.scheduler.rewind(group, &answers);
        } else {
            let last =
                |branch: &Branch| self.cache[slot(&branch.blocks, branch.computed - 1) as usize];
            let mut next = job.pick(&Vec::from_iter(branches.iter().map(last)));
            let is_single = is_alone && job.branches == 1 && job.rewinds_to.is_none();
            if is_single && job.has_drafts && self.states.is_empty() {
                // Some drafts are right, and a wrong one after them leaves rubbish in the cache.
                let room = sequences[0].room_for_drafts().min(job.answer_len - length);
                let Sequence { prompt, branches, .. } = &mut sequences[0];
                let trunk = &mut branches[0];
                for place in 0..room.min(1 + now % 4) {
                    let at = slot(&trunk.blocks, trunk.computed) as usize;
                    self.cache[at] = 0;
                    if place == now % 4 {
                        break;
                    }
                    trunk.push(next[0].1);
                    trunk.keep_draft();
                    let values = job.values_alone(prompt, &trunk.tokens, false);
                    self.cache[at] = values[values.len() - 1];
                    next = job.pick(&[self.cache[at]]);
                }
                if trunk.len() + 1 - prompt.tokens.len() == job.answer_len {
                    self.outcome.answered.insert(*index, now);
                    return;
                }
            }
            let branches = &mut sequences[0].branches;
            // Half of those that can do so get their token only after the next step is planned.
            if is_alone && job.branches == 1 && index.is_multiple_of(2) {
                branches[0].awaits_token = true;
                self.drawn.insert(*index, next[0].1);
            } else {
                self.scheduler.grow(group, &next);
            }
        }
    }
}

/// Runs the jobs to their end, checking each step.
fn simulate(jobs: &[Job], limits: Limits) -> Outcome {
    let mut simulation = Simulation {
        jobs,
        scheduler: Scheduler::new(limits),
        cache: vec![0; limits.blocks * BLOCK_TOKENS],
        states: vec![1; limits.states.unwrap_or(0)],
        held_tiles: HashMap::new(),
        tower_steps: None,
        drawn: HashMap::new(),
        outcome: Outcome::default(),
    };
    let last_arrival = jobs.iter().map(|job| job.arrives).max().unwrap();
    // The bound catches a job that is starved, or is preempted for ever.
    for now in 0..20_000 {
        simulation.step(now);
        if now >= last_arrival && simulation.scheduler.is_idle() {
            break;
        }
    }
    for (index, job) in jobs.iter().enumerate() {
        assert!(
            simulation.outcome.answered.contains_key(&index)
                || job.is_further_strand
                || job.leaves.is_some(),
            "job {index} was never answered"
        );
    }
    simulation.outcome
}

/// Few lengths and few contents, so that prompts often share a prefix or a block edge.
fn jobs() -> impl Strategy<Value = Vec<Job>> {
    let part = (prop::sample::select(vec![1, 20, 32, 44]), 0..2u8, any::<bool>());
    let prompts = prop::collection::vec(prop::collection::vec(part, 1..5), 1..4);
    let seldom = || prop::bool::weighted(0.15);
    let strand = (any::<prop::sample::Index>(), prop::option::of(0..3u8), seldom(), seldom());
    let life = (
        1..80usize,
        prop::sample::select(vec![1, 1, 2, 4]),
        prop::option::weighted(0.2, 1..40usize),
        0..30usize,
        prop::option::weighted(0.15, 0..40usize),
        seldom(),
        prop::option::weighted(0.6, 100..102usize),
        prop::option::weighted(0.15, 0..60usize),
    );
    (prompts, prop::collection::vec((strand, life), 1..12)).prop_map(|(prompts, drawn)| {
        let mut jobs = Vec::<Job>::new();
        for ((prompt, strength, is_private, is_further_strand), life) in drawn {
            let parts = prompt.get(&prompts).clone();
            let (answer_len, branches, rewinds_to, arrives, leaves, salted, client, stalls) = life;
            jobs.push(
                match jobs.last().filter(|owner| is_further_strand && !owner.is_further_strand) {
                    Some(owner) => {
                        Job { parts, strength, is_private, is_further_strand, ..owner.clone() }
                    }
                    None => Job {
                        parts,
                        strength,
                        is_private,
                        is_further_strand: false,
                        salted,
                        answer_len,
                        answer_start: (0, 0),
                        answer_id: None,
                        branches,
                        rewinds_to,
                        has_drafts: answer_len.is_multiple_of(2),
                        arrives,
                        leaves,
                        client,
                        stalls: stalls.map_or(0..0, |start| start..start + 20),
                    },
                },
            );
        }
        jobs
    })
}

/// Requests for two answers to one prompt, whose starts agree in part.
fn retries() -> impl Strategy<Value = Vec<Job>> {
    let retry = (0..2usize, 0..130usize, 5..7u32, 1..50usize, 0..30usize);
    let text = prop::sample::select(vec![1, 10, 11, 12]);
    (text, prop::collection::vec(retry, 1..8)).prop_map(|(text, drawn)| {
        let answers = [(None, AnswerId::unique()), (Some(1), AnswerId::unique())];
        let job = |(answer, given, later, more, arrives): (usize, _, _, usize, _)| Job {
            answer_len: given + more,
            answer_start: (given, later),
            answer_id: Some(answers[answer].1),
            has_drafts: more.is_multiple_of(2),
            ..Job::new(&[(20, 0, true), (text, 0, false)], answers[answer].0, arrives)
        };
        drawn.into_iter().map(job).collect()
    })
}

proptest! {
    #![proptest_config(crate::seeded_cases(4000))]

    #[test]
    fn any_mix_gives_the_answers_given_alone(
        jobs in prop_oneof![3 => jobs(), 1 => retries()],
        spare_blocks in 0..12usize,
        spare_states in prop::option::of(0..12usize),
        sequences in 1..9usize,
        step_tokens in 1..100usize,
        step_tiles in 1..3usize,
    ) {
        let groups = jobs.chunk_by(|_, next| next.is_further_strand);
        let widest = groups.map(|strands| strands.len() * strands[0].branches).max().unwrap();
        let states = spare_states.map(|spare| widest + spare);
        let limits = |blocks| Limits { blocks, states, sequences, step_tokens, step_tiles, ..ROOMY };
        let fits = |&blocks: &usize| {
            jobs.chunk_by(|_, next| next.is_further_strand).all(|strands| {
                strands.iter().all(|job| limits(blocks).longest_answer(&job.prompt(), strands.len(), job.branches) >= job.answer_len)
            })
        };
        simulate(&jobs, limits((1..).find(fits).unwrap() + spare_blocks));
    }
}

const PHOTO: [(usize, u8, bool); 4] = [(5, 0, false), (64, 0, true), (64, 1, true), (9, 1, false)];
const STEM: usize = 142;
const ROOMY: Limits = Limits {
    blocks: 64,
    states: None,
    sequences: 8,
    step_tokens: 50,
    step_tiles: 1,
    spare_rows: 0,
    image_bytes: 0,
};
const WITH_STATES: Limits = Limits { states: Some(12), ..ROOMY };

#[test]
fn other_strengths_cost_no_encoding_and_no_prefill() {
    for (second_arrives, third_arrives) in [(0, 0), (1, 2), (50, 100)] {
        let jobs = [
            Job::new(&PHOTO, Some(1), 0),
            Job::new(&PHOTO, Some(2), second_arrives),
            Job::new(&PHOTO, None, third_arrives),
        ];
        for limits in [ROOMY, WITH_STATES] {
            let outcome = simulate(&jobs, limits);
            assert_eq!((outcome.tiles_encoded, outcome.tokens_computed), (2, STEM + 3 * 3));
        }
    }
}

#[test]
fn prompts_of_unequal_length_prefill_their_common_part_once() {
    let job = |text, length| Job::new(&[(640, 0, false), (length, text, false)], None, 0);
    let outcome = simulate(&[job(1, 90), job(2, 10)], ROOMY);
    assert_eq!(outcome.tokens_computed, 640 + (90 + 3) + (10 + 3));
}

#[test]
fn more_choices_than_there_are_states_prefill_once() {
    let jobs = vec![Job { client: Some(100), ..Job::new(&PHOTO, Some(1), 0) }; 20];
    let outcome = simulate(&jobs, Limits { states: Some(4), ..ROOMY });
    assert_eq!(outcome.tokens_computed, STEM + 20 * 3);
}

#[test]
fn other_questions_go_on_from_the_snapshot_after_the_picture() {
    let job =
        |question, arrives| Job::new(&[PHOTO[0], PHOTO[1], (40, question, false)], None, arrives);
    let outcome = simulate(&[job(1, 0), job(2, 0), job(3, 50)], WITH_STATES);
    assert_eq!(outcome.tokens_computed, 64 + 3 * (5 + 40 + 3));
}

#[test]
fn a_next_turn_goes_on_from_the_last_whole_block() {
    let first = Job::new(&[(100, 0, false)], None, 0);
    let next = Job::new(&[(100, 0, false), (20, 1, false)], None, 50);
    assert_eq!(simulate(&[first, next], WITH_STATES).tokens_computed, (100 + 3) + (120 - 96 + 3));
}

#[test]
fn a_common_opening_gets_a_snapshot_when_it_comes_again() {
    let job =
        |text: u8| Job::new(&[(320, 0, false), (40, text, false)], None, 50 * usize::from(text));
    let outcome = simulate(&[1, 2, 3, 4].map(job), WITH_STATES);
    assert_eq!(outcome.tokens_computed, 2 * 320 + 4 * (40 + 3));
}

#[test]
fn a_retry_computes_only_the_ends_of_the_text_that_it_keeps() {
    let first = Job {
        answer_id: Some(AnswerId::unique()),
        answer_len: 201,
        ..Job::new(&PHOTO, Some(1), 0)
    };
    let first = Job { answer_start: (200, 5), ..first };
    let retry = Job { arrives: 50, answer_start: (150, 5), answer_len: 151, ..first.clone() };
    let outcome = simulate(&[first, retry], ROOMY);
    // The cache has positions 160 to 287 of the retry's 293.
    assert_eq!(outcome.tokens_computed, (STEM + 201) + (160 - STEM) + (293 - 288));
}

#[test]
fn beside_a_stream_no_step_encodes_a_tile() {
    let mut scheduler = Scheduler::new(Limits { step_tokens: 256, ..ROOMY });
    let mut lengths = Vec::new();
    let mut awaited_at = Vec::new();
    for (parts, steps) in [(&[(3, 0, false)][..], 2), (&PHOTO, 5)] {
        scheduler.add_one(false, vec![Job::new(parts, Some(1), 0).sequence()], ());
        for _ in 0..steps {
            let plan = scheduler.schedule(&|_, _| false);
            scheduler.complete(&plan);
            if plan.pieces[0].samples {
                scheduler.grow(0, &[(0, 7)]);
            }
            lengths.extend(plan.pieces.get(1).map(|piece| piece.tokens.len()));
            if let Some(index) = scheduler.begin_tile() {
                awaited_at.push(scheduler.running[index.group].sequences[0].trunk().computed);
                assert_eq!(scheduler.finish_tile(), Some(index));
            }
        }
    }
    assert_eq!(lengths, [5, 64, 73]);
    assert_eq!(awaited_at, [5, 69]);
}

#[test]
fn large_and_small_requests_share_the_tower_however_many_steps_a_tile_takes() {
    for steps_in_a_tile in 1..=4 {
        let mut scheduler = Scheduler::new(Limits { blocks: 200, step_tokens: 256, ..ROOMY });
        for (name, photo, tiles) in [("large", 0, 20), ("small", 100, 10)] {
            let parts = Vec::from_iter((0..tiles).map(|tile| (64, photo + tile, true)));
            scheduler.add_one(false, vec![Job::new(&parts, None, 0).sequence()], name);
        }
        let step = |scheduler: &mut Scheduler<_>| {
            let plan = scheduler.schedule(&|_, _| false);
            scheduler.complete(&plan);
        };
        let mut served = Vec::new();
        while served.len() < 8 {
            step(&mut scheduler);
            if let Some(index) = scheduler.begin_tile() {
                served.push(scheduler.running[index.group].answer);
                (0..steps_in_a_tile).for_each(|_| step(&mut scheduler));
                scheduler.finish_tile();
            }
        }
        assert_eq!(served.iter().filter(|&&name| name == "small").count(), 4, "{served:?}");
    }
}

#[test]
fn questions_about_an_encoded_photo_share_a_step() {
    for (is_encoded, answered) in [(true, 5), (false, 0)] {
        let mut scheduler = Scheduler::new(Limits { step_tokens: 256, ..ROOMY });
        for question in 0..5 {
            let parts = [(5, 0, false), (20, 0, true), (9, question, false)];
            scheduler.add_one(false, vec![Job::new(&parts, None, 0).sequence()], ());
        }
        let plan = scheduler.schedule(&|_, _| is_encoded);
        assert_eq!(plan.pieces.iter().filter(|piece| piece.samples).count(), answered);
    }
}

#[test]
fn follow_ups_pass_those_that_wait_and_keep_their_own_order() {
    let mut scheduler = Scheduler::new(ROOMY);
    let sequences = |text| vec![Job::new(&[(3, text, false)], None, 0).sequence()];
    scheduler.add_one(false, sequences(0), "waiting");
    scheduler.add_one(true, sequences(1), "first");
    scheduler.add_one(true, sequences(2), "second");
    scheduler.schedule(&|_, _| false);
    assert_eq!(scheduler.in_order_of_admission(), [&"first", &"second", &"waiting"]);
}

#[test]
fn follow_ups_run_beside_a_full_set_of_answers() {
    let mut scheduler = Scheduler::new(Limits { sequences: 1, ..ROOMY });
    let sequences = |text| vec![Job::new(&[(3, text, false)], None, 0).sequence()];
    scheduler.add_one(false, sequences(0), "answer");
    scheduler.schedule(&|_, _| false);
    scheduler.add_one(true, sequences(1), "first");
    scheduler.add_one(true, sequences(2), "second");
    scheduler.schedule(&|_, _| false);
    assert_eq!(scheduler.in_order_of_admission(), [&"answer", &"first"]);
}

#[test]
fn only_a_shift_keeps_the_last_prompt_token_out_of_the_stems_step() {
    for (strength, tokens, samples) in [(None, 0..STEM + 1, true), (Some(1), 0..STEM, false)] {
        let mut scheduler = Scheduler::new(Limits { step_tokens: 256, step_tiles: 2, ..ROOMY });
        scheduler.add_one(false, vec![Job::new(&PHOTO, strength, 0).sequence()], ());
        let piece = scheduler.schedule(&|_, _| false).pieces.remove(0);
        assert_eq!((piece.tokens, piece.samples), (tokens, samples));
    }
}

#[test]
fn a_full_cache_preempts_and_resumes() {
    let job = |strength| Job { answer_len: 70, ..Job::new(&PHOTO, Some(strength), 0) };
    let outcome = simulate(&[job(1), job(2)], Limits { blocks: 11, ..ROOMY });
    assert!(outcome.preemptions > 0);
}

#[test]
fn branches_share_one_stem_and_one_shift() {
    let job = Job { branches: 16, ..Job::new(&PHOTO, Some(1), 0) };
    for states in [None, Some(16)] {
        let outcome =
            simulate(std::slice::from_ref(&job), Limits { blocks: 4 + 16, states, ..ROOMY });
        assert_eq!((outcome.shifts, outcome.tokens_computed), (1, STEM + 1 + 2 * 16));
    }
}

/// How many steps a small request takes, if it arrives while `others` keep the scheduler busy.
fn steps_for_a_newcomer(mut others: Vec<Job>, limits: Limits) -> usize {
    let newcomer = Job { answer_len: 1, ..Job::new(&[(12, 9, false)], None, 8) };
    others.push(newcomer);
    simulate(&others, limits).answered[&(others.len() - 1)] - 7
}

#[test]
fn a_newcomer_starts_within_two_steps() {
    let limits = Limits { blocks: 2000, sequences: 16, step_tokens: 64, ..ROOMY };
    let long = Job { answer_len: 60, ..Job::new(&[(3, 0, false)], None, 0) };
    let choices = vec![Job { client: Some(100), ..long.clone() }; 32];
    let large = |text| Job { answer_len: 60, ..Job::new(&[(300, text, false)], None, 0) };
    let cases = [
        ("one that waits for blocks", vec![large(0), large(1)], Limits { blocks: 16, ..limits }),
        ("every seat", choices.clone(), limits),
        ("the whole cache", choices.clone(), Limits { blocks: 8, ..limits }),
        ("a step of choices", choices, Limits { step_tokens: 16, ..limits }),
        ("a step of searches", vec![Job { branches: 8, ..long.clone() }; 11], limits),
        ("a long prompt", vec![Job::new(&[(3000, 0, false)], None, 0)], limits),
        ("unread streams", vec![Job { stalls: 4..500, ..long }; 16], limits),
    ];
    for (taken, others, limits) in cases {
        let steps = steps_for_a_newcomer(others, limits);
        assert!(steps <= 2, "{steps} steps beside {taken}");
    }
}

#[test]
fn a_long_prompt_goes_on_under_a_flood_of_short_ones() {
    let short = |index: usize| Job::new(&[(63, index as u8, false)], None, index / 2);
    let jobs = Vec::from_iter(
        [Job::new(&[(640, 255, false)], None, 0)].into_iter().chain((0..200).map(short)),
    );
    let limits = Limits { blocks: 200, step_tokens: 64, ..ROOMY };
    assert!(simulate(&jobs, limits).answered[&0] < 30);
}

#[test]
fn a_prompt_that_needs_the_whole_cache_starts_under_a_flood_of_short_ones() {
    let short = |index: usize| Job::new(&[(9, index as u8, false)], None, index);
    let mut jobs = vec![Job::new(&[(300, 255, false)], None, 5)];
    jobs.extend((0..200).map(short));
    assert!(simulate(&jobs, Limits { blocks: 10, ..ROOMY }).answered[&0] < 60);
}

#[test]
fn two_clients_end_up_with_equal_shares_and_choices_are_made_as_they_start() {
    let mut scheduler = Scheduler::new(ROOMY);
    let made = Arc::new(AtomicUsize::new(0));
    for client in [1, 2] {
        let made = made.clone();
        let choice = move |_| {
            made.fetch_add(1, Relaxed);
            (vec![Job::new(&[(3, 0, false)], None, 0).sequence()], client)
        };
        scheduler.add(client, false, Box::new((0..128).map(choice)));
        scheduler.schedule(&|_, _| false);
    }
    assert_eq!(scheduler.in_order_of_admission(), [&1, &1, &1, &1, &2, &2, &2, &2]);
    // Four were preempted, and each client has one more in line.
    assert_eq!(made.load(Relaxed), 8 + 4 + 2);
}
