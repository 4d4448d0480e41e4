//! Steps that are run before any request, to check graph replay and to measure memory.

use candle_core::{Result, Tensor};

use super::Limits;
use super::tiles::Tiles;
use crate::kernels::{
    Adjustments, BLOCK_TOKENS, BlockId, Draw, Filters, Operation, Segment, check,
};
use crate::model::{Batch, Cache, Model};
use crate::prompt::Position;
use crate::prompt::layouts::Cut;

/// Only this many of each row's logits are compared, so that checking a large batch stays quick.
const LOGITS_COMPARED: usize = 512;

/// Records a graph for each size of batch up to `rows`, and keeps them only if all give what plain
/// launches give. The cache has at least `rows` blocks and states, and none is in use.
pub fn prepare_replay(model: &Model, cache: &mut Cache, rows: usize) {
    let error = replay_error(model, cache, rows);
    if !check::Outcome::new(Operation::GraphReplay, "this model", model.kernels(), error).accept() {
        cache.kv.allow_replay(0);
    }
}

fn replay_error(model: &Model, cache: &mut Cache, rows: usize) -> Result<f32> {
    let mut worst = 0f32;
    // The largest graph first, since it sizes the memory that all the graphs share.
    for size in cache.kv.allow_replay(rows).into_iter().rev() {
        let replayed = decode_twice(model, cache, size)?;
        cache.kv.allow_replay(0);
        let launched = decode_twice(model, cache, size)?;
        cache.kv.allow_replay(rows);
        worst = worst.max(check::error(&replayed, &launched)?);
    }
    Ok(worst)
}

/// Gives the second token's logits.
fn decode_twice(model: &Model, cache: &mut Cache, rows: usize) -> Result<Tensor> {
    let mut blocks = Vec::from_iter(0..rows as BlockId);
    decode_once(model, cache, &blocks, 0)?;
    // Other blocks, tokens and positions, so that a graph that kept its recorded inputs is caught.
    blocks.reverse();
    decode_once(model, cache, &blocks, 1)
}

/// Runs the step that takes the most memory: the largest tiles, and tokens at the ends of contexts.
/// Every token has logits, as it may when many beams run. Returns the cache that it used, with its
/// largest graph.
pub fn rehearse_largest_step(
    model: &Model,
    tile: Cut,
    limits: Limits,
    context_length: usize,
) -> Result<Cache> {
    let mut cache = model.cache(1, 1)?;
    // A step's tokens cover whole tiles, and may reach into one more at either end.
    let tiles = vec![&*tile.pixels; limits.step_tiles.min(limits.step_tokens / tile.tokens + 2)];
    let _encoded = Tiles::new(0).run_tower(model, &tiles, &())?;
    // Nobody reads the results, so one block and one state can stand for all.
    let blocks = vec![0; context_length.div_ceil(BLOCK_TOKENS)];
    let rows = limits.step_tokens;
    let segment = |start: usize| {
        let length = context_length.min(rows - start);
        Segment { tokens: context_length - length..context_length, blocks: &blocks, state: 0 }
    };
    let batch = Batch {
        positions: vec![position(0); rows],
        segments: (0..rows).step_by(context_length).map(segment).collect(),
        logit_rows: (0..rows as u32).collect(),
        ..Batch::new(model.upload_ids(&vec![0; rows])?)
    };
    let logits = model.forward(&batch, &mut cache)?.expect("every row wants logits");
    let greedy = |row| Draw {
        row,
        adjustments: Adjustments::default(),
        filters: Filters::default(),
        top_logprobs: None,
    };
    let draws = Vec::from_iter((0..rows.min(limits.decode_rows())).map(greedy));
    // The sampler gets only the rows that it draws from, since one on the host copies all it gets.
    (model.sampler()?.draw(&logits.narrow(0, 0, draws.len())?, &draws)?.picks)()?;
    if let Some(&size) = cache.kv.allow_replay(limits.decode_rows()).last() {
        // A graph that fails is reported by `prepare_replay`.
        let _ = decode_once(model, &mut cache, &vec![0; size], 0);
    }
    model.kernels().device().synchronize()?;
    Ok(cache)
}

/// Decodes one token at position `index` for each of `blocks`. Each row has one block, and the
/// state with the same number.
fn decode_once(
    model: &Model,
    cache: &mut Cache,
    blocks: &[BlockId],
    index: usize,
) -> Result<Tensor> {
    let rows = blocks.len();
    let vocabulary = model.vocab_size();
    let tokens = Vec::from_iter((0..rows).map(|row| ((2 * row + index + 100) % vocabulary) as u32));
    let batch = Batch {
        positions: vec![position(index); rows],
        segments: blocks
            .chunks(1)
            .map(|blocks| Segment { tokens: index..index + 1, blocks, state: blocks[0] })
            .collect(),
        logit_rows: (0..rows as u32).collect(),
        ..Batch::new(model.upload_ids(&tokens)?)
    };
    let logits = model.forward(&batch, cache)?.expect("every row wants logits");
    check::to_host(&logits.narrow(1, 0, vocabulary.min(LOGITS_COMPARED))?)
}

fn position(index: usize) -> Position {
    Position { axes: [index as u32; 3], stretch: 1 }
}
