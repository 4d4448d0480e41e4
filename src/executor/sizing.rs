//! How much a device is given to hold, and to do in one step.

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

use super::Profile;
use super::rehearsal::rehearse_largest_step;
use crate::kernels::{self, BLOCK_TOKENS, Kernels, Memory};
use crate::model::{Model, SizeCheck};
use crate::prompt::Prompter;

/// On a CPU the default KV cache has this size, or more if it needs that to hold the context, up to
/// `DEFAULT_CACHE_TOKENS`.
const DEFAULT_CACHE: ByteSize = ByteSize::mib(768);
const DEFAULT_CACHE_TOKENS: usize = 8192;

/// That cache also has room for this many states, which is enough for the widest beam search.
const DEFAULT_STATES: usize = 16;

/// A model is refused if the GPU's cache would hold neither this many tokens nor the context.
const FEWEST_TOKENS: usize = 2048;

/// With a very small model, more blocks would only burden the host, which keeps a record of each.
const MOST_DEFAULT_BLOCKS: usize = 1 << 18;

/// Drafts may fill this many rows, however few sequences may run.
const ROWS_FOR_DRAFTS: usize = 8;

#[derive(Clone, Copy, Debug)]
pub struct Limits {
    pub blocks: usize,
    /// `None` for a model with no recurrent layers.
    pub states: Option<usize>,
    /// Sequences that run at once. A method's further strands are not counted.
    pub sequences: usize,
    pub step_tokens: usize,
    /// Tiles encoded in one step, so that a new photo does not freeze other streams.
    pub step_tiles: usize,
    /// About how many further rows would double the time of a step of one. Zero turns drafts off.
    pub spare_rows: usize,
    /// The size of the image cache, which keeps encoded tiles.
    pub image_bytes: usize,
}

impl Limits {
    /// Drafts take a step up to this many rows at most, and a GPU has graphs for as many.
    pub fn decode_rows(&self) -> usize {
        let for_drafts = if self.spare_rows > 0 { ROWS_FOR_DRAFTS } else { 0 };
        self.sequences.max(for_drafts).min(self.step_tokens)
    }
}

/// What the user has asked for. The device decides the rest.
pub struct RequestedLimits {
    pub context_length: Option<usize>,
    pub kv_cache_size: Option<ByteSize>,
    pub image_cache_size: ByteSize,
    pub sequences: usize,
    pub step_tokens: Option<usize>,
    pub step_tiles: Option<usize>,
    pub speculates: bool,
    /// The fraction of a GPU's memory that the process may use.
    pub memory_fraction: f64,
}

impl RequestedLimits {
    pub fn limits(&self, model: &Model, prompter: &Prompter) -> Result<Limits> {
        let device = model.kernels().device();
        let profile = Profile::of(device)?;
        let limits = Limits {
            blocks: 1,
            states: None,
            sequences: self.sequences,
            step_tokens: self.step_tokens.unwrap_or(profile.step_tokens),
            step_tiles: self.step_tiles.unwrap_or(profile.step_tiles),
            // A recurrent state cannot be cut back to before a wrong draft.
            spare_rows: match self.speculates && model.state_bytes() == 0 {
                true => model.kernels().spare_rows(),
                false => 0,
            },
            image_bytes: self.image_cache_size.0 as usize,
        };
        let size = match kernels::memory(device)? {
            None => self.cache_on_host(model, prompter.context_length),
            Some(_) => self.cache_on_device(model, prompter, limits)?,
        };
        let least = cache_size(model, BLOCK_TOKENS, 1);
        // A token's slot in the cache is numbered with 32 bits.
        let most = cache_size(model, u32::MAX as usize / BLOCK_TOKENS * BLOCK_TOKENS, 1);
        ensure!(
            (least..=most).contains(&size),
            "--kv-cache-size must be from {least} to {most} for this model"
        );
        let size = size.0 as usize;
        let states = (size / 2).checked_div(model.state_bytes());
        let for_blocks = if states.is_some() { size / 2 } else { size };
        Ok(Limits { blocks: for_blocks / block_bytes(model), states, ..limits })
    }

    fn cache_on_host(&self, model: &Model, context: usize) -> ByteSize {
        let tokens = self.context_length.unwrap_or(context.min(DEFAULT_CACHE_TOKENS));
        self.kv_cache_size.unwrap_or(DEFAULT_CACHE.max(cache_size(model, tokens, DEFAULT_STATES)))
    }

    fn cache_on_device(
        &self,
        model: &Model,
        prompter: &Prompter,
        limits: Limits,
    ) -> Result<ByteSize> {
        let context = prompter.context_length;
        let _held = rehearse_largest_step(model, prompter.largest_tile()?, limits, context)
            .context(
                "the GPU cannot run the largest step. \
                 Lower --step-tokens, --step-tiles, --max-model-len, --max-sequences or --max-image-pixels",
            )?;
        let mut memory = kernels::memory(model.kernels().device())?
            .context("the GPU does not report its memory")?;
        memory.free = memory.free.saturating_sub(self.image_cache_size.0);
        memory.ours = memory.ours.saturating_add(self.image_cache_size.0);
        let least = cache_size(model, context.min(FEWEST_TOKENS), 1);
        let size = gpu_cache_size(memory, self.memory_fraction, self.kv_cache_size, least)?;
        let most = cache_size(model, MOST_DEFAULT_BLOCKS * BLOCK_TOKENS, 1);
        Ok(self.kv_cache_size.unwrap_or(size.min(most)))
    }
}

/// A check that a model's weights fit the GPU. `None` for a device that uses the host's memory.
pub fn weights_must_fit(kernels: &dyn Kernels, fraction: f64) -> Result<Option<SizeCheck>> {
    let Some(memory) = kernels::memory(kernels.device())? else { return Ok(None) };
    let room = ByteSize(room(memory, fraction));
    Ok(Some(Box::new(move |bytes| {
        let needed = ByteSize(bytes);
        ensure!(
            needed <= room,
            "its weights take {needed}, and the GPU has room for {room} within --gpu-memory-fraction"
        );
        Ok(())
    })))
}

fn block_bytes(model: &Model) -> usize {
    model.identity.shape.block_bytes(model.kernels().storage_dtype())
}

/// The size of the smallest cache that holds this many tokens and states. With recurrent layers,
/// half of a cache is blocks and half is states.
fn cache_size(model: &Model, tokens: usize, states: usize) -> ByteSize {
    let blocks = block_bytes(model) * tokens.div_ceil(BLOCK_TOKENS);
    let bytes = match states * model.state_bytes() {
        0 => blocks,
        states => 2 * blocks.max(states),
    };
    ByteSize(bytes as u64)
}

/// How much more this process may take, if it keeps to `fraction` of the total.
fn room(memory: Memory, fraction: f64) -> u64 {
    let allowed = (memory.total as f64 * fraction) as u64;
    // Some is left free, since the driver and cuBLAS load their code as it is first used.
    let reserve = memory.total / 50;
    allowed.saturating_sub(memory.ours).min(memory.free.saturating_sub(reserve))
}

/// `memory` was measured after rehearsing the largest step.
fn gpu_cache_size(
    memory: Memory,
    fraction: f64,
    asked: Option<ByteSize>,
    least: ByteSize,
) -> Result<ByteSize> {
    let room = ByteSize(room(memory, fraction));
    let needed = asked.unwrap_or(least);
    ensure!(
        needed <= room,
        "the model does not fit the GPU. It takes {} with its largest step and --image-cache-size, and its KV cache needs {needed} more. \
         Of the GPU's {}, {} is free, and --gpu-memory-fraction {fraction} leaves {room}",
        ByteSize(memory.ours),
        ByteSize(memory.total),
        ByteSize(memory.free)
    );
    Ok(asked.unwrap_or(room))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_keeps_to_the_fraction_and_to_what_others_leave() {
        let room = |free, ours| room(Memory { total: 1000, free, ours }, 0.9);
        assert_eq!(room(790, 200), 700);
        assert_eq!(room(300, 200), 280);
        assert_eq!(room(50, 950), 0);
        assert_eq!(room(10, 0), 0);
    }

    #[test]
    fn a_gpus_cache_fills_what_is_left_or_the_model_is_refused() {
        let gib = |count| ByteSize::gib(count);
        let memory = Memory { total: gib(80).0, free: gib(63).0, ours: gib(16).0 };
        let size = |fraction, asked| gpu_cache_size(memory, fraction, asked, gib(1));
        assert_eq!(size(0.9, None).unwrap(), gib(56));
        assert_eq!(size(0.9, Some(gib(4))).unwrap(), gib(4));
        assert!(size(0.9, Some(gib(57))).is_err());
        let refusal = size(0.2, None).unwrap_err().to_string();
        for figure in
            ["takes 16.0 GiB", "needs 1.0 GiB", "GPU's 80.0 GiB", "63.0 GiB is free", "leaves 0 B"]
        {
            assert!(refusal.contains(figure), "{refusal}");
        }
    }
}
