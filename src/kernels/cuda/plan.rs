//! What the host works out for a step, as plain functions.

use std::collections::BTreeMap;

use super::launch::{Place, Task};
use crate::kernels::{BLOCK_TOKENS, Nudge, Rotation, Segment, Span, slot};

/// The most queries in one attention task, and the keys in one pass of its loop. The query heads
/// that share a KV head are *stacked*, which means that each counts as a query.
pub const SHEET: usize = 64;

/// The slot of a row that only pads a graph's batch.
pub const NO_SLOT: u32 = u32::MAX;

/// Larger batches get no graph, since their kernels run long enough to hide the cost of launches.
pub const MOST_GRAPH_ROWS: usize = 256;

const MOST_SPLITS: usize = 32;

/// All that a pass's kernels need to know, for one copy to the device.
pub struct Plan {
    pub layout: Layout,
    /// Cosines, sines, spans, slots, tasks, then block tables.
    pub words: Vec<u32>,
    pub longest_context: usize,
}

/// Where each part of a plan starts. For decode steps it depends only on the number of rows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Layout {
    pub rows: usize,
    pub task_count: usize,
    /// The angles in a row.
    pub pairs: usize,
    pub sin: usize,
    pub spans: usize,
    pub slots: usize,
    pub tasks: usize,
    pub tables: usize,
}

impl Plan {
    /// `group` query heads share a KV head. `padding` rows follow the segments', and do nothing.
    pub fn new(segments: &[Segment], rotation: &Rotation, group: usize, padding: usize) -> Self {
        let mut slots = Vec::new();
        let mut tasks = Vec::new();
        let mut tables = Vec::<u32>::new();
        for Segment { tokens, blocks, .. } in segments {
            let task = Task {
                first_row: slots.len() as u32,
                seen: tokens.start as u32 + 1,
                table: tables.len() as u32,
                ..Task::default()
            };
            tasks.extend(cut(task, tokens.len() * group));
            slots.extend(tokens.clone().map(|index| slot(blocks, index)));
            tables.extend(&blocks[..tokens.end.div_ceil(BLOCK_TOKENS)]);
        }
        assert_eq!(rotation.cos.len(), slots.len() * rotation.pairs);
        let rows = slots.len() + padding;
        slots.resize(rows, NO_SLOT);
        tasks.resize(tasks.len() + padding * group.div_ceil(SHEET), Task::default());
        let mut spans = Span::of(segments);
        spans.resize(segments.len() + padding, Span::default());

        let mut words = Vec::new();
        let mut append = |part: &[u32], len: usize| {
            let start = words.len();
            words.extend(part);
            words.resize(start + len.max(part.len()), 0);
            start
        };
        append(bytemuck::cast_slice(&rotation.cos), rows * rotation.pairs);
        let layout = Layout {
            rows,
            task_count: tasks.len(),
            pairs: rotation.pairs,
            sin: append(bytemuck::cast_slice(&rotation.sin), rows * rotation.pairs),
            spans: append(bytemuck::cast_slice(&spans), 0),
            slots: append(&slots, 0),
            tasks: append(bytemuck::cast_slice(&tasks), 0),
            tables: append(&tables, 0),
        };
        let longest_context = segments.iter().map(|segment| segment.tokens.end).max().unwrap_or(0);
        Self { layout, words, longest_context }
    }
}

/// Cuts this many stacked queries into tasks. The last queries go first, as they see the most keys.
fn cut(task: Task, queries: usize) -> impl Iterator<Item = Task> {
    let starts = (0..queries).step_by(SHEET).rev();
    starts.map(move |start| Task {
        start: start as u32,
        end: queries.min(start + SHEET) as u32,
        ..task
    })
}

pub fn window_tasks(windows: &[usize]) -> Vec<Task> {
    let mut tasks = Vec::new();
    let mut first_row = 0;
    for &len in windows {
        tasks.extend(cut(Task { first_row, seen: len as u32, ..Task::default() }, len));
        first_row += len as u32;
    }
    tasks
}

/// Into how many parts to cut each context, so that a few `thread_blocks` still fill the GPU.
pub fn splits(thread_blocks: usize, longest_context: usize, thread_blocks_at_once: usize) -> usize {
    (thread_blocks_at_once / thread_blocks)
        .min(longest_context.div_ceil(SHEET))
        .clamp(1, MOST_SPLITS)
}

/// The batch sizes that get a graph, if up to `rows` are needed.
pub fn graph_sizes(rows: usize) -> Vec<usize> {
    let sizes =
        [1, 2, 4].into_iter().chain((8..64).step_by(8)).chain((64..MOST_GRAPH_ROWS).step_by(32));
    let most = rows.min(MOST_GRAPH_ROWS);
    sizes.filter(|&size| size < most).chain((most > 0).then_some(most)).collect()
}

/// Each slot and part once, with the nudges that apply to it, so that one launch keeps their order.
pub fn places(nudges: &[Nudge]) -> Vec<Place> {
    let mut masks = BTreeMap::<_, u32>::new();
    for (index, nudge) in nudges.iter().enumerate() {
        nudge
            .slots
            .iter()
            .for_each(|&slot| *masks.entry((nudge.part, slot)).or_default() |= 1 << index);
    }
    masks
        .into_iter()
        .map(|((part, slot), nudges)| Place { slot, part: part as u32, nudges })
        .collect()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn decode_plan(lengths: &[usize], group: usize, padding: usize) -> Plan {
        let blocks = Vec::from_iter(0..100);
        let segments = Vec::from_iter(lengths.iter().map(|&len| Segment {
            tokens: len..len + 1,
            blocks: &blocks,
            state: 0,
        }));
        Plan::new(&segments, &Rotation::new(4, (0..lengths.len() * 4).map(|_| 1.0)), group, padding)
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(300))]

        #[test]
        fn a_padded_step_fits_its_graph_and_writes_nothing_more(
            lengths in prop::collection::vec(0..3000usize, 1..70),
            group in 1..80usize,
        ) {
            let rows = lengths.len();
            let size = graph_sizes(70).into_iter().find(|&size| size >= rows).unwrap();
            let Plan { layout, words, .. } = decode_plan(&lengths, group, size - rows);
            prop_assert!(size < rows + 8);
            prop_assert_eq!(layout, decode_plan(&vec![0; size], group, 0).layout);
            let expected = lengths.iter().map(|&len| len as u32).chain(vec![NO_SLOT; size - rows]);
            prop_assert_eq!(&words[layout.slots..layout.tasks], Vec::from_iter(expected));
            let tasks: &[Task] = bytemuck::cast_slice(&words[layout.tasks..layout.tables]);
            let queries: u32 = tasks.iter().map(|task| task.end - task.start).sum();
            prop_assert_eq!(queries as usize, rows * group);
        }
    }

    #[test]
    fn graphs_cover_what_is_allowed_and_no_more() {
        assert_eq!(graph_sizes(0), [0; 0]);
        assert_eq!(graph_sizes(20), [1, 2, 4, 8, 16, 20]);
        assert_eq!(graph_sizes(9999).last(), Some(&256));
    }

    #[test]
    fn only_a_long_context_in_a_small_batch_is_split() {
        // LLaVA-7B has 32 heads. Each of an H100's multiprocessors fits three thread blocks, and an
        // L4's two.
        let h100 = 132 * 3;
        let l4 = 58 * 2;
        assert_eq!(splits(32, 700, h100), 11);
        assert_eq!(splits(32, 4000, h100), 12);
        assert_eq!(splits(32, 4000, l4), 3);
        assert_eq!(splits(32, 64, h100), 1);
        assert_eq!(splits(64 * 32, 4000, h100), 1);
        assert_eq!(splits(1, usize::MAX, h100), 32);
    }
}
