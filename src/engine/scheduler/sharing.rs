//! Who runs, who gives way, and in what order a step serves them.
//!
//! A client's *share* is how many of its groups are running. The smallest share is admitted first,
//! and the largest gives way first, so that one client's many choices cannot keep another out.

use std::collections::HashMap;

use super::paging::{blocks_needed, release_blocks};
use super::{Choices, Scheduler};
use crate::engine::sequence::{ClientId, Group};

pub struct Waiting<T> {
    pub group: Group<T>,
    /// The request's further choices. Each is made only when the one before it starts.
    pub rest: Choices<T>,
    /// It may still await a token that the device is drawing, and so must miss this step.
    pub preempted_in_step: Option<u64>,
}

struct Shares(HashMap<ClientId, usize>);

impl Shares {
    fn of<T>(&self, group: &Group<T>) -> usize {
        self.0.get(&group.client).copied().unwrap_or(0)
    }

    /// With a lead of only one, the two would swap places for ever.
    fn gives_way<T>(&self, running: &Group<T>, waiting: &Group<T>) -> bool {
        running.is_stalled || self.of(running) >= self.of(waiting) + 2
    }
}

impl<T: 'static> Scheduler<T> {
    /// Where the next in line does not fit, none passes it, or a large prompt would never start.
    pub(super) fn admit(&mut self) {
        while let Some(mut place) = self.next_in_line()
            && self.waiting[place].preempted_in_step != Some(self.steps)
        {
            let mut has_seat = self.has_seat(&self.waiting[place].group);
            while !(has_seat && self.fits_cache(&self.waiting[place].group)) {
                let (shares, next) = (self.shares(), &self.waiting[place].group);
                match self.first_to_give_way() {
                    Some(index) if shares.gives_way(&self.running[index], next) => {
                        self.preempt(index)
                    }
                    _ => return,
                }
                // The preempted one went to the front of the line.
                place += 1;
                has_seat = true;
            }
            self.start(place);
        }
    }

    fn shares(&self) -> Shares {
        let mut shares = HashMap::new();
        self.running.iter().for_each(|group| *shares.entry(group.client).or_default() += 1);
        Shares(shares)
    }

    fn next_in_line(&self) -> Option<usize> {
        let shares = self.shares();
        let richest = self.first_to_give_way().map(|index| &self.running[index]);
        let could_start = |group: &Group<T>| {
            let can_take_seat = richest.is_some_and(|other| shares.gives_way(other, group));
            !group.is_stalled && (self.has_seat(group) || can_take_seat)
        };
        let groups = self.waiting.iter().map(|own| &own.group).enumerate();
        let candidates = groups.filter(|(_, group)| could_start(group));
        candidates.min_by_key(|(_, group)| shares.of(group)).map(|(place, _)| place)
    }

    /// A follow-up has further seats, or it would wait for the answers that are waiting for it.
    fn has_seat(&self, group: &Group<T>) -> bool {
        self.running.len() < self.limits.sequences * if group.goes_first { 2 } else { 1 }
    }

    /// With all known tokens. Room for tokens not yet generated is not reserved, since most answers
    /// end long before their limit.
    fn fits_cache(&self, next: &Group<T>) -> bool {
        let sequences = self.running.iter().chain([next]).flat_map(|group| &group.sequences);
        let needed: usize = sequences.map(|own| blocks_needed(&self.pool, own)).sum();
        needed <= self.pool.available()
    }

    fn start(&mut self, place: usize) {
        let Waiting { mut group, rest, .. } = self.waiting.remove(place).expect("it is in line");
        self.admissions += 1;
        group.admitted = self.admissions;
        self.add(group.client, group.goes_first, rest);
        self.running.push(group);
    }

    /// A stalled group, or else the youngest of the largest share. So the oldest always finishes.
    pub(super) fn first_to_give_way(&self) -> Option<usize> {
        let shares = self.shares();
        let rank = |group: &Group<T>| (group.is_stalled, shares.of(group), group.admitted);
        (0..self.running.len()).max_by_key(|&index| rank(&self.running[index]))
    }

    pub(super) fn preempt(&mut self, index: usize) {
        let mut group = self.running.remove(index);
        for sequence in group.sequences.iter_mut().rev() {
            release_blocks(&mut self.pool, sequence);
            (sequence.sealed, sequence.holds_tile) = (false, false);
        }
        group.preemptions += 1;
        let rest = Box::new(std::iter::empty());
        self.waiting.push_front(Waiting { group, rest, preempted_in_step: Some(self.steps) });
    }

    /// One answer of each client is first to get its next token. The rest of the step goes to the
    /// oldest groups, so that none starves. But every other step it goes to the clients with the
    /// fewest tokens, so that a small request does not wait for a large one.
    pub(super) fn order_turns(&mut self) {
        self.running.sort_by_key(|group| group.admitted);
        let mut streams = HashMap::new();
        let mut sizes = HashMap::<ClientId, usize>::new();
        for group in &self.running {
            if group.needs_one_token() {
                streams.entry(group.client).or_insert(group.id);
            }
            *sizes.entry(group.client).or_default() += group.tokens();
        }
        let favours_small = self.steps.is_multiple_of(2);
        self.running.sort_by_cached_key(|group| {
            let is_stream = streams.get(&group.client) == Some(&group.id);
            (group.is_stalled, !is_stream, favours_small.then(|| sizes[&group.client]))
        });
    }
}
