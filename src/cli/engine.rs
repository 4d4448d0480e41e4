//! The flags that size the engine, and its start.

use std::num::NonZeroUsize;

use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;

use crate::engine::{Ended, Engine};
use crate::executor::{Executor, RequestedLimits};
use crate::kernels::BLOCK_TOKENS;
use crate::model::Model;
use crate::prompt::Prompter;

#[derive(clap::Args)]
pub struct EngineArgs {
    /// The most tokens in a prompt and its answer [default: the model's context, or what the cache holds]
    #[arg(long, env = "PTI_MAX_MODEL_LEN", value_name = "N")]
    max_model_len: Option<NonZeroUsize>,

    /// Memory for keys and values, such as 512MiB or 4GB [default: on a CPU, 768MiB or more]
    #[arg(long, env = "PTI_KV_CACHE_SIZE", value_name = "BYTES")]
    kv_cache_size: Option<ByteSize>,

    /// Memory for encoded images, so that a known photo under another prompt skips the tower
    #[arg(long, env = "PTI_IMAGE_CACHE_SIZE", value_name = "BYTES", default_value = "128MiB")]
    image_cache_size: ByteSize,

    /// Answers that are generated at once. More wait their turn
    #[arg(long, env = "PTI_MAX_SEQUENCES", value_name = "N", default_value = "64")]
    max_sequences: NonZeroUsize,

    /// Tokens computed in one step [default: 256 on a CPU, 2048 on a GPU]
    #[arg(long, env = "PTI_STEP_TOKENS", value_name = "N")]
    step_tokens: Option<NonZeroUsize>,

    /// Image tiles encoded in one step [default: 1 on a CPU, 16 on a GPU]
    #[arg(long, env = "PTI_STEP_TILES", value_name = "N")]
    step_tiles: Option<NonZeroUsize>,

    /// Whether a step also tries guesses of the next tokens. That is faster, and changes no answer
    #[arg(long, env = "PTI_SPECULATE", value_name = "WHETHER", default_value = "on")]
    speculate: Speculate,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Speculate {
    On,
    Off,
}

impl EngineArgs {
    /// Starts the engine, and cuts the prompter's context to what the KV cache can hold.
    pub fn start(
        &self,
        model: Model,
        prompter: &mut Prompter,
        gpu_memory_fraction: f64,
    ) -> Result<(Engine, Ended)> {
        let wanted = self.max_model_len.map_or(prompter.context_length, NonZeroUsize::get);
        ensure!(
            wanted <= prompter.context_length,
            "--max-model-len is above the model's {} tokens",
            prompter.context_length
        );
        prompter.context_length = wanted;
        let limits = self.requested_limits(gpu_memory_fraction).limits(&model, prompter)?;
        let cache_tokens = limits.blocks * BLOCK_TOKENS;
        if cache_tokens < wanted {
            ensure!(
                self.max_model_len.is_none(),
                "the KV cache holds {cache_tokens} tokens, which is less than --max-model-len"
            );
            tracing::warn!(
                "the context is cut from {wanted} to the {cache_tokens} tokens that the KV cache holds"
            );
            prompter.context_length = cache_tokens;
        }
        let states = limits.states.map(|count| format!(" and {count} states"));
        tracing::info!("the KV cache holds {cache_tokens} tokens{}", states.unwrap_or_default());
        let executor = Executor::new(model, limits)
            .with_context(|| format!("cannot start with a KV cache of {cache_tokens} tokens"))?;
        Engine::start(executor, prompter.vocabulary.clone())
    }

    fn requested_limits(&self, memory_fraction: f64) -> RequestedLimits {
        RequestedLimits {
            context_length: self.max_model_len.map(NonZeroUsize::get),
            kv_cache_size: self.kv_cache_size,
            image_cache_size: self.image_cache_size,
            sequences: self.max_sequences.get(),
            step_tokens: self.step_tokens.map(NonZeroUsize::get),
            step_tiles: self.step_tiles.map(NonZeroUsize::get),
            speculates: self.speculate == Speculate::On,
            memory_fraction,
        }
    }
}
