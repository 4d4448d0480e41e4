//! A decoder's layer that keeps keys and values for each token.

use candle_core::{Result, Tensor};

use super::Context;
use crate::kernels::{Activation, Affine, Gate, Linear, Norm, OpenAttention, Pass, Projection};
use crate::model::files::Weights;
use crate::model::layers::{Layer, LayerShape, affine, join};

pub struct Attention {
    /// Its index in the KV cache, which has no layers for the recurrent ones.
    cache_layer: usize,
    shape: LayerShape,
    /// The norm for each query head, and the norm for each key head.
    head_norms: Option<[Box<dyn Norm>; 2]>,
    /// The product that computes gates from the layer's input, and the operation that applies them
    /// to attention's output.
    gating: Option<(Box<dyn Linear>, Box<dyn Gate>)>,
}

impl Attention {
    pub fn load(
        weights: &Weights,
        shape: LayerShape,
        has_gates: bool,
        cache_layer: usize,
    ) -> anyhow::Result<(Layer, Self)> {
        let attn = weights.at("attn");
        let head_norm = |name| shape.norm(attn.at(name), shape.head_dim);
        let head_norms = match attn.has("q_norm") {
            true => Some([head_norm("q_norm")?, head_norm("k_norm")?]),
            false => None,
        };
        let mut attention = Self { cache_layer, shape, head_norms, gating: None };
        if !has_gates {
            return Ok((Layer::load(weights, shape)?, attention));
        }
        let part = |name: &str| affine(&attn.at(name), shape.width);
        let [queries, gates] = part_gates(&part("q_proj")?, shape)?;
        let gates = weights.product(Projection::Dense(gates, Activation::Identity))?;
        attention.gating = Some((gates, weights.kernels().gate()));
        let qkv = join(&[queries, part("k_proj")?, part("v_proj")?])?;
        Ok((Layer::attending(weights, shape, qkv)?, attention))
    }

    /// `qkv` is the projection of `normed`.
    pub fn forward(
        &self,
        normed: &Tensor,
        qkv: &Tensor,
        pass: &mut dyn Pass,
        context: &Context,
    ) -> Result<Tensor> {
        let qkv = self.adjust_heads(qkv, context.query_scales.as_ref())?;
        let attended = pass.attend(self.cache_layer, &qkv)?;
        for hooked in &context.batch.hooked {
            let open = OpenAttention {
                layer: self.cache_layer,
                pass: &*pass,
                heads: self.shape.heads,
                qkv: &qkv,
                rotation: context.rotation,
                segment: &context.batch.segments[hooked.segment],
                rows: hooked.rows.clone(),
            };
            hooked.apply(&attended, |hook, notes| hook.attention(&open, notes))?;
        }
        match &self.gating {
            Some((gates, gate)) => gate.forward(&attended, &gates.forward(normed, None)?),
            None => Ok(attended),
        }
    }

    fn adjust_heads(&self, qkv: &Tensor, query_scales: Option<&Tensor>) -> Result<Tensor> {
        let LayerShape { heads, kv_heads, head_dim, .. } = self.shape;
        let mut qkv = qkv.clone();
        if let Some([queries, keys]) = &self.head_norms {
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

/// Splits a projection that gives each head's query and then its gate into one for all queries and
/// one for all gates.
fn part_gates(both: &Affine, shape: LayerShape) -> anyhow::Result<[Affine; 2]> {
    let LayerShape { heads, head_dim, .. } = shape;
    anyhow::ensure!(
        both.outputs()? == 2 * heads * head_dim,
        "its attention's weights do not fit {heads} gated heads of {head_dim}"
    );
    let half = |which: usize| {
        let rows = |all: &Tensor| {
            let mut dims = all.dims().to_vec();
            dims[0] /= 2;
            all.reshape((heads, 2, ()))?.narrow(1, which, 1)?.reshape(dims)
        };
        both.rows(rows)
    };
    Ok([half(0)?, half(1)?])
}
