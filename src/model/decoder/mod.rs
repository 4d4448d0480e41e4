//! The language model of every family: a Llama-style decoder over a paged cache.

mod attention;
mod config;
mod recurrent;

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};

use super::files::Weights;
use super::fingerprint::Fingerprint;
use super::hook::LayerOutput;
use super::layers::{Layer, LayerShape, place};
use super::rope::Rope;
use super::{Batch, Cache};
use crate::kernels::{
    Activation, Affine, CacheShape, Kernels, Linear, Lookup, Norm, Pass, Projection, Recurrence,
    RecurrenceShape, Rotation, States,
};
use attention::Attention;
pub use config::Config;

/// How a layer's tokens learn of those before them.
enum Mixer {
    Attention(Attention),
    /// The number is the layer's index in [`States`].
    Recurrence(usize, Box<dyn Recurrence>),
}

/// What the layers of one forward pass share.
struct Context<'a> {
    batch: &'a Batch<'a>,
    rotation: &'a Rotation,
    query_scales: Option<Tensor>,
    states: &'a States,
}

pub struct Decoder {
    pub fingerprint: Fingerprint,
    pub width: usize,
    pub vocab_size: usize,
    /// The shape of each recurrent layer.
    pub recurrences: Vec<RecurrenceShape>,
    shape: LayerShape,
    rope: Rope,
    logn_length: Option<usize>,
    embeddings: Tensor,
    lookup: Box<dyn Lookup>,
    layers: Vec<(Layer, Mixer)>,
    norm: Box<dyn Norm>,
    head: Box<dyn Linear>,
    kernels: Arc<dyn Kernels>,
}

impl Decoder {
    /// Reads `text.*` and `lm_head`. With no `lm_head`, the embeddings serve as one. `config` must
    /// have passed [`Config::check`].
    pub fn load(config: Config, checkpoint: &Weights) -> anyhow::Result<Self> {
        let [vocab_size, width] = checkpoint.dims("text.embed_tokens.weight")?;
        let checkpoint = checkpoint.for_decoder(width);
        let weights = checkpoint.at("text");
        let kernels = checkpoint.kernels().clone();
        let shape = config.layer_shape(width)?;
        let rope = config.make_rope(shape.head_dim)?;
        let first = (0..).find(|&index| config.recurrence_of(index).is_none());
        let first_attention = weights.at("layers").at(first.expect("one attends")).at("attn");
        let embeddings = weights.get("embed_tokens.weight", &[vocab_size, width])?;
        let head = match checkpoint.has("lm_head") {
            true => checkpoint.at("lm_head").matrix(width)?,
            false => embeddings.clone().into(),
        };
        anyhow::ensure!(head.dims()?.0 == vocab_size, "its `lm_head` does not fit its embeddings");
        let values = if first_attention.has("qkv") { "qkv" } else { "v_proj" };
        let values = first_attention.at(values).matrix(width)?.floats()?;
        let depth = config.num_hidden_layers;
        Ok(Self {
            fingerprint: Fingerprint::new(&values, &embeddings, checkpoint.is_quantized())?,
            head: checkpoint.sensitive().product(Projection::Dense(
                Affine { weight: head, bias: None },
                Activation::Identity,
            ))?,
            embeddings: kernels.upload(&embeddings.to_dtype(kernels.storage_dtype())?)?,
            lookup: kernels.lookup(),
            layers: load_layers(&weights.at("layers"), &config, shape)?,
            recurrences: (0..depth).filter_map(|index| config.recurrence_of(index)).collect(),
            norm: shape.norm(weights.at("norm"), width)?,
            logn_length: config.logn_length,
            width,
            vocab_size,
            shape,
            rope,
            kernels,
        })
    }

    pub fn cache_shape(&self) -> CacheShape {
        CacheShape {
            layers: self.depth() - self.recurrences.len(),
            kv_heads: self.shape.kv_heads,
            head_dim: self.shape.head_dim,
        }
    }

    pub fn heads(&self) -> usize {
        self.shape.heads
    }

    pub fn rotated_pairs(&self) -> usize {
        self.rope.pairs()
    }

    pub fn depth(&self) -> usize {
        self.layers.len()
    }

    pub fn forward(&self, batch: &Batch, cache: &mut Cache) -> Result<Option<Tensor>> {
        let Cache { kv, states } = cache;
        check_states(batch, states)?;
        let x = self.embed(batch)?;
        let rotation = &self.rope.rotation(&batch.positions);
        let context = Context { batch, rotation, query_scales: self.query_scales(batch)?, states };
        let layers = |x: &Tensor, pass: &mut dyn Pass| self.run_layers(x, pass, &context);
        if batch.is_decoding() && context.query_scales.is_none() {
            let whole =
                |x: &Tensor, pass: &mut dyn Pass| self.head.forward(&layers(x, pass)?, None);
            return kv.decode(&batch.segments, rotation, &x, &whole).map(Some);
        }
        let x = layers(&x, &mut *kv.begin(&batch.segments, rotation)?)?;
        if batch.logit_rows.is_empty() {
            return Ok(None);
        }
        let rows = self.kernels.upload(&Tensor::new(&batch.logit_rows[..], &Device::Cpu)?)?;
        self.head.forward(&self.lookup.rows(&x, &rows)?, None).map(Some)
    }

    fn embed(&self, batch: &Batch) -> Result<Tensor> {
        self.lookup.rows(&self.embeddings, &batch.tokens)?.to_dtype(self.kernels.activation_dtype())
    }

    /// Ends with the final norm.
    fn run_layers(&self, x: &Tensor, pass: &mut dyn Pass, context: &Context) -> Result<Tensor> {
        let batch = context.batch;
        // The residual stream, and its norm.
        let mut stream = [x.clone(), x.clone()];
        for (index, (layer, mixer)) in self.layers.iter().enumerate() {
            if self.insert_images(&stream[0], batch, index)? || index == 0 {
                stream[1] = layer.attention_norm.forward(&stream[0])?;
            }
            let mix = |projected: &Tensor| match mixer {
                Mixer::Attention(attention) => {
                    attention.forward(&stream[1], projected, pass, context)
                }
                Mixer::Recurrence(place, recurrence) => {
                    recurrence.forward(projected, &context.states.0[*place], &pass.spans()?)
                }
            };
            let next =
                self.layers.get(index + 1).map_or(&self.norm, |(next, _)| &next.attention_norm);
            let mixed = layer.mix(&stream, mix)?;
            stream = layer.finish(&mixed, &**next)?;
            for hooked in &batch.hooked {
                let of_layer = LayerOutput {
                    index,
                    before_mlp: hooked.rows_of(&mixed[0])?,
                    output: hooked.rows_of(&stream[0])?,
                };
                if hooked.apply(&stream[0], |hook, notes| hook.layer(&of_layer, notes))? {
                    stream[1].slice_set(&next.forward(&of_layer.output)?, 0, hooked.rows.start)?;
                }
            }
        }
        let [_, normed] = stream;
        for hooked in &batch.hooked {
            let row = normed.narrow(0, hooked.rows.end - 1, 1)?.to_dtype(DType::F32)?;
            hooked.apply(&normed, |hook, notes| hook.before_head(&row, notes))?;
        }
        Ok(normed)
    }

    /// An image's first `width` columns replace its tokens' embeddings. Any further ones are added
    /// before the next layers in turn, which is DeepStack. Returns whether `x` has changed.
    fn insert_images(&self, x: &Tensor, batch: &Batch, layer: usize) -> Result<bool> {
        let mut changed = false;
        for (row, image) in &batch.images {
            if image.dim(1)? > layer * self.width {
                let mut rows = image.narrow(1, layer * self.width, self.width)?.contiguous()?;
                if layer > 0 {
                    rows = (x.narrow(0, *row, rows.dim(0)?)? + rows)?;
                }
                x.slice_set(&rows, 0, *row)?;
                changed = true;
            }
        }
        Ok(changed)
    }

    fn query_scales(&self, batch: &Batch) -> Result<Option<Tensor>> {
        let counts = || batch.positions.iter().map(|position| position.axes[0] as usize + 1);
        let Some(length) = self.logn_length.filter(|&length| counts().any(|count| count > length))
        else {
            return Ok(None);
        };
        let scales = counts().map(|count| (count as f32).log(length as f32).max(1.0));
        place(Tensor::from_iter(scales, &Device::Cpu)?.unsqueeze(1)?, &*self.kernels).map(Some)
    }
}

fn load_layers(
    weights: &Weights,
    config: &Config,
    shape: LayerShape,
) -> anyhow::Result<Vec<(Layer, Mixer)>> {
    let mut layers = Vec::new();
    let mut attending = 0;
    for index in 0..config.num_hidden_layers {
        let weights = weights.at(index);
        if let Some(recurrence) = config.recurrence_of(index) {
            let (layer, recurrence) = recurrent::load(&weights, shape, recurrence)?;
            layers.push((layer, Mixer::Recurrence(index - attending, recurrence)));
        } else {
            let (layer, attention) = Attention::load(&weights, shape, config.has_gates, attending)?;
            layers.push((layer, Mixer::Attention(attention)));
            attending += 1;
        }
    }
    Ok(layers)
}

/// A GPU's kernel does no bounds checks, so state ids are checked here.
fn check_states(batch: &Batch, states: &States) -> Result<()> {
    let Some(layer) = states.0.first() else { return Ok(()) };
    let count = layer.dim(0)?;
    if batch.segments.iter().any(|segment| segment.state as usize >= count) {
        bail!("a state is outside the cache");
    }
    Ok(())
}
