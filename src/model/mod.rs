//! Checkpoints, and the networks in them, written once over [`Kernels`].

mod decoder;
mod families;
mod files;
mod fingerprint;
mod hook;
mod layers;
mod rope;
mod source;
mod stand_in;
mod vision;

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use candle_core::{DType, Device, Result, Tensor};
use image::RgbImage;

use crate::kernels::{
    BLOCK_TOKENS, BlockId, CacheShape, Continuation, Kernels, KvCache, Part, Precision, Sampler,
    Segment, StateId, States,
};
use crate::prompt::{Position, Prompt, Prompter, Tile};
use decoder::Decoder;
use families::Family;
pub use files::Archive;
use fingerprint::Fingerprint;
pub use hook::{HiddenStates, Hook, Hooked, LayerOutput, Notes, TowerHook};
use source::Source;

#[derive(Default)]
pub struct Options {
    /// A hub name or a folder.
    pub name: String,
    pub revision: Option<String>,
    /// Replaces the checkpoint's own template.
    pub chat_template: Option<PathBuf>,
    /// For models that read a picture at its own size.
    pub max_image_pixels: Option<u64>,
    pub precision: Precision,
    /// Reads `config.json` alone, and makes up the rest. This is for timing: the model runs as fast
    /// as the real one.
    pub random_weights: bool,
    pub check_size: Option<SizeCheck>,
}

/// Is given the bytes that the weights will take, before any is read, and may refuse them.
pub type SizeCheck = Box<dyn Fn(u64) -> anyhow::Result<()>>;

pub struct Model {
    pub identity: Identity,
    /// The value of `--dtype` that loads it as it is.
    pub dtype_name: &'static str,
    kernels: Arc<dyn Kernels>,
    decoder: Decoder,
    encoder: Box<dyn ImageEncoder>,
}

/// What ties a direction file to a model.
#[derive(Clone, Debug)]
pub struct Identity {
    /// The hub name or folder that it was loaded by.
    pub name: String,
    pub fingerprint: Fingerprint,
    /// The checkpoint's files that loading used.
    pub files: Vec<PathBuf>,
    /// The KV cache's shape, which leaves out any recurrent layers.
    pub shape: CacheShape,
    /// The decoder's layers, including recurrent ones. `width` is the decoder's too.
    pub depth: usize,
    pub width: usize,
    pub tower: TowerShape,
}

/// The layers, rows and width that a [`TowerHook`] sees. Rows are 1 if their number varies.
pub type TowerShape = (usize, usize, usize);

/// A vision tower with its connector.
trait ImageEncoder: Send + Sync {
    /// For each tile, one row of decoder input for each of its tokens.
    fn encode(
        &self,
        tiles: &[&RgbImage],
        kernels: &dyn Kernels,
        hook: &dyn TowerHook,
    ) -> Result<Vec<Tensor>>;

    fn shape(&self) -> TowerShape;
}

/// What a decoder keeps of the tokens that it has read.
pub struct Cache {
    pub kv: Box<dyn KvCache>,
    pub states: States,
}

/// The cache of one prompt's stem, as plain tensors in f32.
pub struct Stem {
    /// This and `values` are `[layers, tokens, kv_heads, head_dim]`.
    pub keys: Tensor,
    pub values: Tensor,
    /// Holds one state: that after the stem's last token.
    pub states: States,
}

/// The new tokens of several sequences, one after another.
pub struct Batch<'a> {
    /// The tokens' ids, on the device.
    pub tokens: Tensor,
    pub positions: Vec<Position>,
    pub segments: Vec<Segment<'a>>,
    /// Rows that replace the tokens' embeddings, each with the batch row at which it starts.
    pub images: Vec<(usize, Tensor)>,
    /// The rows whose logits are wanted.
    pub logit_rows: Vec<u32>,
    pub hooked: Vec<Hooked>,
}

impl<'a> Batch<'a> {
    /// The caller then adds segments, which together must cover all of `tokens`.
    pub fn new(tokens: Tensor) -> Self {
        Self {
            tokens,
            positions: Vec::new(),
            segments: Vec::new(),
            images: Vec::new(),
            logit_rows: Vec::new(),
            hooked: Vec::new(),
        }
    }

    /// Returns the segment's rows. Its tokens may go on past the prompt.
    pub fn add(&mut self, prompt: &Prompt, segment: Segment<'a>) -> Range<usize> {
        let start = self.positions.len();
        self.positions.extend(segment.tokens.clone().map(|index| prompt.position(index)));
        self.segments.push(segment);
        start..self.positions.len()
    }

    /// Whether each sequence has one text token and no hook, and wants its logits.
    fn is_decoding(&self) -> bool {
        self.logit_rows.len() == self.positions.len()
            && self.segments.len() == self.positions.len()
            && self.images.is_empty()
            && self.hooked.is_empty()
    }
}

/// The checkpoint's `generation_config.json`, or an empty object if it has none.
pub fn generation_config(name: &str, revision: Option<&str>) -> anyhow::Result<serde_json::Value> {
    match files::Checkpoint::open(name, revision)?.first_of(&["generation_config.json"])? {
        Some(path) => crate::storage::files::read_json(&path),
        None => Ok(serde_json::json!({})),
    }
}

/// Loads a model, with what turns conversations into its prompts.
pub fn load(options: &Options, kernels: Arc<dyn Kernels>) -> anyhow::Result<(Model, Prompter)> {
    let load = || {
        let source = Source::open(options, kernels.clone())?;
        let Family { decoder, encoder, prompter } = families::load(&source)?;
        ensure!(
            prompter.vocabulary.len() <= decoder.vocab_size,
            "its tokenizer has more tokens than its weights"
        );
        let fingerprint = decoder.fingerprint.clone();
        let shape = decoder.cache_shape();
        let dtype_name = kernels.arithmetic().name_with(source.rounding());
        let identity = Identity {
            name: options.name.clone(),
            fingerprint,
            files: source.checkpoint.into_used_files(),
            shape,
            depth: decoder.depth(),
            width: decoder.width,
            tower: encoder.shape(),
        };
        Ok((Model { identity, dtype_name, kernels, decoder, encoder }, prompter))
    };
    load().with_context(|| format!("cannot load the model `{}`", options.name))
}

impl Model {
    pub fn kernels(&self) -> &dyn Kernels {
        &*self.kernels
    }

    /// How many pairs of a head's values RoPE rotates.
    pub fn rotated_pairs(&self) -> usize {
        self.decoder.rotated_pairs()
    }

    /// How many logits a row has, which may be more than the tokenizer has tokens.
    pub fn vocab_size(&self) -> usize {
        self.decoder.vocab_size
    }

    /// The size of one sequence's recurrent state. It is zero if no layer is recurrent.
    pub fn state_bytes(&self) -> usize {
        self.decoder.recurrences.iter().map(|shape| shape.state_len() * size_of::<f32>()).sum()
    }

    pub fn cache(&self, blocks: usize, states: usize) -> Result<Cache> {
        Ok(Cache {
            kv: self.kernels.kv_cache(self.identity.shape, self.decoder.heads(), blocks)?,
            states: States::new(&self.decoder.recurrences, states, self.kernels.device())?,
        })
    }

    pub fn sampler(&self) -> Result<Box<dyn Sampler>> {
        self.kernels.sampler(self.decoder.vocab_size)
    }

    /// The tiles go through the tower together. A hook other than `()` takes one tile alone.
    pub fn encode(&self, tiles: &[&RgbImage], hook: &dyn TowerHook) -> Result<Vec<Tensor>> {
        self.encoder.encode(tiles, &*self.kernels, hook)
    }

    pub fn encode_all(&self, prompt: &Prompt) -> Result<Vec<Tensor>> {
        let encode = |tile: &Tile| Ok(self.encode(&[&tile.pixels], &())?.remove(0));
        prompt.tiles.iter().map(encode).collect()
    }

    /// Computes the stem in one pass, for work that needs no scheduler. `tiles` are the prompt's
    /// own, encoded.
    pub fn prefill_stem(
        &self,
        prompt: &Prompt,
        tiles: &[Tensor],
        blocks: &[BlockId],
        state: StateId,
        cache: &mut Cache,
    ) -> Result<()> {
        let segment = Segment { tokens: 0..prompt.stem_len(), blocks, state };
        self.forward(&self.opening(prompt, tiles, segment)?, cache).map(drop)
    }

    /// A cache that holds this stem alone. Its blocks are in order, so a position is its own slot.
    pub fn cache_stem(&self, prompt: &Prompt, tiles: &[Tensor]) -> Result<Cache> {
        let blocks = Vec::from_iter(0..prompt.stem_len().div_ceil(BLOCK_TOKENS) as BlockId);
        let mut cache = self.cache(blocks.len(), 1)?;
        self.prefill_stem(prompt, tiles, &blocks, 0, &mut cache)?;
        Ok(cache)
    }

    pub fn read_stem(&self, prompt: &Prompt, tiles: &[Tensor]) -> Result<Stem> {
        let Cache { kv, states } = self.cache_stem(prompt, tiles)?;
        let slots = Vec::from_iter(0..prompt.stem_len() as u32);
        Ok(Stem {
            keys: kv.read(Part::Key, &slots)?,
            values: kv.read(Part::Value, &slots)?,
            states,
        })
    }

    /// The logits that each token of `answer` is drawn from, in f32, if the stem is as given.
    pub fn answer_logits(
        &self,
        prompt: &Prompt,
        answer: &[u32],
        stem: Continuation,
        states: &States,
    ) -> Result<Tensor> {
        let fed = [&prompt.tokens[prompt.stem_len()..], &answer[..answer.len() - 1]].concat();
        let mut batch = Batch::new(self.upload_ids(&fed)?);
        let tokens = prompt.stem_len()..prompt.stem_len() + fed.len();
        batch.add(prompt, Segment { tokens, blocks: &[], state: 0 });
        batch.logit_rows.extend(0..fed.len() as u32);
        let mut cache = Cache { kv: Box::new(stem), states: states.duplicate()? };
        self.forward(&batch, &mut cache)?.expect("it has logit rows").to_dtype(DType::F32)
    }

    /// `[layers, width]`, at the prompt's last token.
    pub fn hidden_states(&self, prompt: &Prompt, tiles: &[Tensor]) -> Result<Tensor> {
        let length = prompt.tokens.len();
        let blocks = Vec::from_iter(0..length.div_ceil(BLOCK_TOKENS) as BlockId);
        let hooked = Hooked {
            hook: Arc::new(HiddenStates),
            segment: 0,
            rows: 0..length,
            notes: Default::default(),
        };
        let segment = Segment { tokens: 0..length, blocks: &blocks, state: 0 };
        let batch = Batch { hooked: vec![hooked], ..self.opening(prompt, tiles, segment)? };
        self.forward(&batch, &mut self.cache(blocks.len(), 1)?)?;
        Tensor::cat(&batch.hooked[0].notes.take(), 0)
    }

    /// A batch of one prompt's first tokens.
    fn opening<'a>(
        &self,
        prompt: &Prompt,
        tiles: &[Tensor],
        segment: Segment<'a>,
    ) -> Result<Batch<'a>> {
        let mut batch = Batch::new(self.upload_ids(&prompt.tokens[segment.tokens.clone()])?);
        batch.add(prompt, segment);
        let starts = prompt.tiles.iter().map(|tile| tile.positions.start);
        batch.images.extend(starts.zip(tiles.to_vec()));
        Ok(batch)
    }

    pub fn upload_ids(&self, ids: &[u32]) -> Result<Tensor> {
        self.kernels.upload(&Tensor::new(ids, &Device::Cpu)?)
    }

    /// Adds the batch to `cache`, and returns the logits of its `logit_rows`, if it has any. The
    /// next call may overwrite them.
    pub fn forward(&self, batch: &Batch, cache: &mut Cache) -> Result<Option<Tensor>> {
        self.decoder.forward(batch, cache)
    }
}
