//! Who runs, who gives way, and in what order a step serves them.
//!
//! A client's *share* is how many of its groups are running. The smallest share is admitted first,
//! and the largest gives way first, so that one client's many choices cannot keep another out.

use std::collections::HashMap;

use super::paging::{blocks_needed, release};
use super::{Choices, Scheduler, states};
use crate::engine::sequence::{ClientId, Group, TileEncoding};

/// A group that waits for room in the cache lets this many smaller ones by. With no limit, a large
/// prompt might never start.
const MOST_PASSES: usize = 32;

pub struct Waiting<T> {
    pub group: Group<T>,
    /// The request's further choices. Each is made only when the one before it starts.
    rest: Choices<T>,
    /// A preempted group may await a token that the device is still drawing, so it cannot start
    /// again in the same step.
    preempted_in_step: Option<u64>,
    times_passed: usize,
}

impl<T> Waiting<T> {
    pub fn new(group: Group<T>, rest: Choices<T>) -> Self {
        Self { group, rest, preempted_in_step: None, times_passed: 0 }
    }
}

/// An amount of the cache.
#[derive(Clone, Copy)]
struct Room {
    blocks: usize,
    states: usize,
}

struct Shares(HashMap<ClientId, usize>);

impl Shares {
    fn of<T>(&self, group: &Group<T>) -> usize {
        self.0.get(&group.client).copied().unwrap_or(0)
    }

    /// A stalled group, or else the youngest group of the client with the largest share. So the
    /// oldest group always finishes.
    fn first_to_give_way<T>(&self, running: &[Group<T>]) -> Option<usize> {
        let rank = |group: &Group<T>| (group.is_stalled, self.of(group), group.admitted);
        (0..running.len()).max_by_key(|&index| rank(&running[index]))
    }

    /// The running group's client must lead by two. With a lead of one, the two clients would
    /// preempt each other for ever.
    fn gives_way<T>(&self, running: &Group<T>, waiting: &Group<T>) -> bool {
        running.is_stalled || self.of(running) >= self.of(waiting) + 2
    }
}

impl<T: 'static> Scheduler<T> {
    pub(super) fn admit(&mut self) {
        while let Some(place) = self.next_in_line()
            && self.waiting[place].preempted_in_step != Some(self.steps)
            && let Some(place) = self.make_way_for(place)
        {
            self.start(place);
        }
    }

    /// Preempts the groups that must give way to the one at `place` in the line. Returns the place
    /// of the group that can then start, which may be a newcomer that passes it.
    fn make_way_for(&mut self, mut place: usize) -> Option<usize> {
        let mut has_seat = self.has_seat(&self.waiting[place].group);
        while !has_seat || !self.fits(&self.waiting[place].group, self.spare()) {
            let shares = self.shares();
            let next = &self.waiting[place].group;
            match shares.first_to_give_way(&self.running) {
                Some(index) if shares.gives_way(&self.running[index], next) => self.preempt(index),
                _ => return self.pass(place),
            }
            // The preempted one went to the front of the line.
            place += 1;
            has_seat = true;
        }
        Some(place)
    }

    /// The place of a newcomer that fits the cache, where the group at `blocked` does not.
    fn pass(&mut self, blocked: usize) -> Option<usize> {
        if self.waiting[blocked].times_passed == MOST_PASSES {
            return None;
        }
        let shares = self.shares();
        let spare = self.spare();
        let place = self.waiting.iter().position(|Waiting { group, .. }| {
            let is_newcomer = shares.of(group) == 0 && group.preemptions == 0 && !group.is_stalled;
            is_newcomer && self.has_seat(group) && self.fits(group, spare)
        })?;
        self.waiting[blocked].times_passed += 1;
        Some(place)
    }

    fn shares(&self) -> Shares {
        let mut shares = HashMap::new();
        self.running.iter().for_each(|group| *shares.entry(group.client).or_default() += 1);
        Shares(shares)
    }

    fn next_in_line(&self) -> Option<usize> {
        let shares = self.shares();
        let richest = shares.first_to_give_way(&self.running).map(|index| &self.running[index]);
        let could_start = |group: &Group<T>| {
            let can_take_seat = richest.is_some_and(|other| shares.gives_way(other, group));
            !group.is_stalled && (self.has_seat(group) || can_take_seat)
        };
        let groups = self.waiting.iter().map(|waiting| &waiting.group).enumerate();
        let candidates = groups.filter(|(_, group)| could_start(group));
        candidates.min_by_key(|(_, group)| shares.of(group)).map(|(place, _)| place)
    }

    /// Whether the limit on running groups lets this one start. The limit is doubled for a
    /// follow-up, which would otherwise wait for the very answers that are waiting for it.
    fn has_seat(&self, group: &Group<T>) -> bool {
        self.running.len() < self.limits.sequences * if group.goes_first { 2 } else { 1 }
    }

    /// What the group still needs for its known tokens. Room for tokens not yet generated is not
    /// reserved, since most answers end long before their limit.
    fn needed_by(&self, group: &Group<T>) -> Room {
        let mut needed = Room { blocks: 0, states: 0 };
        for sequence in &group.sequences {
            needed.blocks += blocks_needed(&self.pools.blocks, sequence);
            needed.states +=
                self.pools.states.as_ref().map_or(0, |pool| states::needed(pool, sequence));
        }
        needed
    }

    /// The room that running groups neither hold nor still need for their known tokens.
    fn spare(&self) -> Room {
        let mut spare = Room {
            blocks: self.pools.blocks.available(),
            states: self.pools.states.as_ref().map_or(0, |pool| pool.available()),
        };
        for promised in self.running.iter().map(|group| self.needed_by(group)) {
            spare.blocks = spare.blocks.saturating_sub(promised.blocks);
            spare.states = spare.states.saturating_sub(promised.states);
        }
        spare
    }

    /// A quarter of the states are left for snapshots, or running sequences would evict them all.
    /// Follow-ups may take half of that quarter, since they may run beyond the usual limit.
    fn fits(&self, group: &Group<T>, spare: Room) -> bool {
        let needed = self.needed_by(group);
        let states = self.limits.states.filter(|_| !self.running.is_empty()).unwrap_or(0);
        let for_snapshots = states / if group.goes_first { 8 } else { 4 };
        needed.blocks <= spare.blocks && needed.states + for_snapshots <= spare.states
    }

    fn start(&mut self, place: usize) {
        let Waiting { mut group, rest, .. } = self.waiting.remove(place).expect("it is in line");
        self.admissions += 1;
        group.admitted = self.admissions;
        self.add(group.client, group.goes_first, rest);
        self.running.push(group);
    }

    pub(super) fn first_to_give_way(&self) -> Option<usize> {
        self.shares().first_to_give_way(&self.running)
    }

    pub(super) fn preempt(&mut self, index: usize) {
        let mut group = self.running.remove(index);
        for sequence in group.sequences.iter_mut().rev() {
            release(&mut self.pools, sequence);
            sequence.is_past_stem = false;
            sequence.encoding = TileEncoding::Absent;
        }
        group.preemptions += 1;
        let waiting = Waiting::new(group, Box::new(std::iter::empty()));
        self.waiting.push_front(Waiting { preempted_in_step: Some(self.steps), ..waiting });
    }

    /// One answer of each client is first to get its next token. The rest of the step goes to the
    /// oldest groups, so that none starves. But every other step it goes to the clients with the
    /// fewest tokens, so that a small request does not wait for a large one.
    pub(super) fn order_groups(&mut self) {
        self.running.sort_by_key(|group| group.admitted);
        let mut streams = HashMap::new();
        let mut sizes = HashMap::<ClientId, usize>::new();
        for group in &self.running {
            if group.needs_one_token() {
                streams.entry(group.client).or_insert(group.id);
            }
            *sizes.entry(group.client).or_default() += group.tokens();
        }
        // Steps that can start a tile are counted apart, so that tiles too go to old and to small
        // requests in turn, however many steps run during a tile.
        let count = if self.is_tower_busy { self.steps } else { self.steps_with_tower };
        let favours_small = count.is_multiple_of(2);
        self.running.sort_by_cached_key(|group| {
            let is_stream = streams.get(&group.client) == Some(&group.id);
            (group.is_stalled, !is_stream, favours_small.then(|| sizes[&group.client]))
        });
    }
}
