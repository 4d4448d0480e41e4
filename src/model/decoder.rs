//! The language model of every family: a Llama-style decoder over a paged cache.

use std::sync::Arc;

use anyhow::ensure;
use candle_core::{DType, Device, Result, Tensor};
use serde::Deserialize;

use super::Batch;
use super::files::Weights;
use super::hook::LayerOutput;
use super::layers::{Layer, LayerShape, norm, optional_norm, place};
use super::rope::{Rope, RopeConfig};
use crate::kernels::{
    Activation, Affine, CacheShape, Kernels, KvCache, Linear, Norm, OpenAttention, Pass,
    Projection, Rotation,
};

/// What the weights' shapes do not tell. Configs leave out the defaults of `LlamaConfig`.
#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Config {
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub num_hidden_layers: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    pub rope_theta: f32,
    pub rope_scaling: Option<RopeConfig>,
    pub rope_parameters: Option<RopeConfig>,
    /// Past this many tokens, queries grow with the logarithm of their position.
    #[serde(skip)]
    pub logn_length: Option<usize>,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            num_attention_heads: 32,
            num_key_value_heads: None,
            head_dim: None,
            num_hidden_layers: 32,
            max_position_embeddings: 2048,
            rms_norm_eps: 1e-6,
            rope_theta: 1e4,
            rope_scaling: None,
            rope_parameters: None,
            logn_length: None,
        }
    }
}

impl Config {
    pub fn rope(&mut self) -> &mut RopeConfig {
        self.rope_parameters.get_or_insert_with(|| self.rope_scaling.take().unwrap_or_default())
    }

    fn layer_shape(&self, width: usize) -> anyhow::Result<LayerShape> {
        let heads = self.num_attention_heads;
        let kv_heads = self.num_key_value_heads.unwrap_or(heads);
        let head_dim = self.head_dim.unwrap_or(width / heads.max(1));
        ensure!(
            ![heads, head_dim, self.num_hidden_layers].contains(&0)
                && heads.is_multiple_of(kv_heads)
                && head_dim.is_multiple_of(2),
            "its decoder cannot have {heads} heads of {head_dim} over {kv_heads} KV heads"
        );
        Ok(LayerShape {
            width,
            heads,
            kv_heads,
            head_dim,
            eps: self.rms_norm_eps,
            activation: Activation::Identity,
        })
    }
}

/// Of each query head, and of each key head.
type HeadNorms = [Box<dyn Norm>; 2];

pub struct Decoder {
    pub fingerprint: String,
    pub width: usize,
    pub vocab_size: usize,
    shape: LayerShape,
    rope: Rope,
    logn_length: Option<usize>,
    embeddings: Tensor,

    layers: Vec<(Layer, Option<HeadNorms>)>,
    norm: Box<dyn Norm>,
    head: Box<dyn Linear>,
    kernels: Arc<dyn Kernels>,
}

impl Decoder {
    /// Reads `text.*` and `lm_head`. With no `lm_head`, the embeddings serve as one.
    pub fn load(mut config: Config, checkpoint: &Weights) -> anyhow::Result<Self> {
        let (weights, kernels) = (checkpoint.at("text"), checkpoint.kernels().clone());
        let [vocab_size, width] = weights.dims("embed_tokens.weight")?;
        let (shape, theta) = (config.layer_shape(width)?, config.rope_theta);
        let rope = Rope::new(config.rope(), theta, shape.head_dim)?;
        let layer = |index: usize| {
            let weights = weights.at("layers").at(index);
            let optional =
                |name| optional_norm(&weights.at("attn"), name, shape.head_dim, shape.eps);
            let head_norms = optional("q_norm")?.zip(optional("k_norm")?).map(Into::into);
            anyhow::Ok((Layer::load(&weights, shape)?, head_norms))
        };
        let embeddings = weights.get("embed_tokens.weight", &[vocab_size, width])?;
        let head = match checkpoint.has("lm_head") {
            true => checkpoint.get("lm_head.weight", &[vocab_size, width])?,
            false => embeddings.clone(),
        };
        Ok(Self {
            fingerprint: fingerprint(&weights.at("layers.0.attn"), width)?,
            head: kernels.linear(Projection::Dense(
                Affine { weight: head, bias: None },
                Activation::Identity,
            ))?,
            embeddings: kernels.upload(&embeddings.to_dtype(kernels.storage_dtype())?)?,
            layers: (0..config.num_hidden_layers).map(layer).collect::<anyhow::Result<_>>()?,
            norm: norm(weights.at("norm"), width, shape.eps)?,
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
            layers: self.layers.len(),
            kv_heads: self.shape.kv_heads,
            head_dim: self.shape.head_dim,
        }
    }

    pub fn heads(&self) -> usize {
        self.shape.heads
    }

    pub fn forward(&self, batch: &Batch, cache: &mut dyn KvCache) -> Result<Option<Tensor>> {
        let (x, rotation) = (self.embed(batch)?, self.rope.rotation(&batch.positions));
        let query_scales = self.query_scales(batch)?;
        let layers = |x: &Tensor, pass: &mut dyn Pass| {
            self.run_layers(x, pass, batch, &rotation, query_scales.as_ref())
        };
        if batch.is_decoding() && query_scales.is_none() {
            let whole =
                |x: &Tensor, pass: &mut dyn Pass| self.head.forward(&layers(x, pass)?, None);
            return cache.decode(&batch.segments, &rotation, &x, &whole).map(Some);
        }
        let x = layers(&x, &mut *cache.begin(&batch.segments, &rotation)?)?;
        if batch.logit_rows.is_empty() {
            return Ok(None);
        }
        let rows = self.kernels.upload(&Tensor::new(&batch.logit_rows[..], &Device::Cpu)?)?;
        self.head.forward(&x.index_select(&rows, 0)?, None).map(Some)
    }

    fn embed(&self, batch: &Batch) -> Result<Tensor> {
        self.embeddings.index_select(&batch.tokens, 0)?.to_dtype(self.kernels.activation_dtype())
    }

    /// Ends with the final norm.
    fn run_layers(
        &self,
        x: &Tensor,
        pass: &mut dyn Pass,
        batch: &Batch,
        rotation: &Rotation,
        query_scales: Option<&Tensor>,
    ) -> Result<Tensor> {
        let mut state = [x.clone(), x.clone()];
        for (index, (layer, head_norms)) in self.layers.iter().enumerate() {
            if self.insert_images(&state[0], batch, index)? || index == 0 {
                state[1] = layer.attention_norm.forward(&state[0])?;
            }
            let attend = |qkv: &Tensor| {
                let qkv = self.adjust_heads(qkv, head_norms.as_ref(), query_scales)?;
                let attended = pass.attend(index, &qkv)?;
                for hooked in &batch.hooked {
                    let (segment, rows, heads) =
                        (&batch.segments[hooked.segment], hooked.rows.clone(), self.shape.heads);
                    let open = OpenAttention {
                        layer: index,
                        pass: &*pass,
                        heads,
                        qkv: &qkv,
                        rotation,
                        segment,
                        rows,
                    };
                    hooked.apply(&attended, |hook, notes| hook.attention(&open, notes))?;
                }
                Ok(attended)
            };
            let next =
                self.layers.get(index + 1).map_or(&self.norm, |(next, _)| &next.attention_norm);
            let mixed = layer.mix(&state, attend)?;
            state = layer.finish(&mixed, &**next)?;
            for hooked in &batch.hooked {
                let own = LayerOutput {
                    index,
                    before_mlp: hooked.rows_of(&mixed[0])?,
                    output: hooked.rows_of(&state[0])?,
                };
                if hooked.apply(&state[0], |hook, notes| hook.layer(&own, notes))? {
                    state[1].slice_set(&next.forward(&own.output)?, 0, hooked.rows.start)?;
                }
            }
        }
        let [_, normed] = state;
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

    fn adjust_heads(
        &self,
        qkv: &Tensor,
        norms: Option<&HeadNorms>,
        query_scales: Option<&Tensor>,
    ) -> Result<Tensor> {
        let (LayerShape { heads, kv_heads, head_dim, .. }, mut qkv) = (self.shape, qkv.clone());
        if let Some([queries, keys]) = norms {
            qkv = queries.of_heads(&qkv, 0..heads, head_dim)?;
            qkv = keys.of_heads(&qkv, heads..heads + kv_heads, head_dim)?;
        }
        if let Some(scales) = query_scales {
            let queries = qkv.narrow(1, 0, heads * head_dim)?.broadcast_mul(scales)?;
            let rest = qkv.narrow(1, heads * head_dim, 2 * kv_heads * head_dim)?;
            qkv = Tensor::cat(&[queries, rest], 1)?.contiguous()?;
        }
        Ok(qkv)
    }
}

/// A hash of the first layer's value weights, which fine-tuning changes even with an adapter.
fn fingerprint(attention: &Weights, width: usize) -> anyhow::Result<String> {
    let name = if attention.has("qkv") { "qkv.weight" } else { "v_proj.weight" };
    let values =
        attention.table(name, width)?.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
    Ok(blake3::hash(bytemuck::cast_slice(&values)).to_hex()[..32].into())
}
