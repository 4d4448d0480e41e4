//! The pieces that decoders and towers are loaded from. Sizes come from the weights themselves.

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};

use super::files::Weights;
use super::hook::{LayerOutput, TowerHook};
use crate::kernels::{Activation, Affine, Kernels, Linear, Norm, NormWeights, Projection, Weight};

/// Puts a tensor on the device, in the type of the activations.
pub fn place(tensor: Tensor, kernels: &dyn Kernels) -> candle_core::Result<Tensor> {
    kernels.upload(&tensor.to_dtype(kernels.activation_dtype())?)
}

/// A linear layer's weight, and its bias if it has one.
pub fn affine(weights: &Weights, inputs: usize) -> Result<Affine> {
    let weight = weights.matrix(inputs)?;
    Ok(Affine { bias: weights.bias(weight.dims()?.0)?, weight })
}

/// Joins `parts` into one product, which gives their outputs one after another.
pub fn join(parts: &[Affine]) -> Result<Affine> {
    let biases = Vec::from_iter(parts.iter().flat_map(|part| &part.bias));
    ensure!(
        biases.is_empty() || biases.len() == parts.len(),
        "a layer has only some of its biases"
    );
    Ok(Affine {
        weight: Weight::join(&Vec::from_iter(parts.iter().map(|part| &part.weight)))?,
        bias: (!biases.is_empty()).then(|| Tensor::cat(&biases, 0)).transpose()?,
    })
}

/// A linear layer whose size is known.
pub fn linear(
    weights: Weights,
    inputs: usize,
    outputs: usize,
    activation: Activation,
) -> Result<Box<dyn Linear>> {
    let dense = affine(&weights, inputs)?;
    let height = dense.outputs()?;
    ensure!(
        height == outputs,
        "`{}` has {height} outputs, where {outputs} would fit the rest",
        weights.name()
    );
    weights.product(Projection::Dense(dense, activation))
}

pub fn norm(weights: Weights, width: usize, eps: f32) -> Result<Box<dyn Norm>> {
    Ok(weights.kernels().norm(norm_weights(&weights, width, eps)?)?)
}

fn norm_weights(weights: &Weights, width: usize, eps: f32) -> Result<NormWeights> {
    let bias = weights.bias(width)?;
    Ok(NormWeights { scale: weights.get("weight", &[width])?, bias, eps })
}

/// The norm of this name, if the checkpoint has one.
pub fn optional_norm(
    weights: &Weights,
    name: &str,
    width: usize,
    eps: f32,
) -> Result<Option<Box<dyn Norm>>> {
    weights.has(name).then(|| norm(weights.at(name), width, eps)).transpose()
}

/// `fc1` with an activation, or else `gate_proj` and `up_proj`, and then `fc2`.
pub struct Mlp {
    expand: Box<dyn Linear>,
    contract: Box<dyn Linear>,
}

impl Mlp {
    /// A gated MLP always uses SiLU, whatever `activation` is.
    pub fn load(
        weights: Weights,
        inputs: usize,
        outputs: usize,
        activation: Activation,
    ) -> Result<Self> {
        let part = |name: &str| affine(&weights.at(name), inputs);
        let expand = if weights.has("gate_proj") {
            let (gate, up) = (part("gate_proj")?, part("up_proj")?);
            ensure!(gate.outputs()? == up.outputs()?, "a gate does not fit its partner");
            Projection::Gated { gate, up }
        } else {
            Projection::Dense(part("fc1")?, activation)
        };
        let hidden = expand.parts()[0].outputs()?;
        Ok(Self {
            expand: weights.product(expand)?,
            // Its inputs have the largest outliers, which magnify each error in the weights.
            contract: linear(weights.at("fc2").sensitive(), hidden, outputs, Activation::Identity)?,
        })
    }

    pub fn forward(&self, x: &Tensor, residual: Option<&Tensor>) -> candle_core::Result<Tensor> {
        self.contract.forward(&self.expand.forward(x, None)?, residual)
    }
}

#[derive(Clone, Copy)]
pub struct LayerShape {
    pub width: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub eps: f32,
    /// What is added to a norm's stored scale.
    pub norm_offset: f64,
    pub activation: Activation,
}

impl LayerShape {
    /// A tower's shape: every head has keys and values of its own, and the heads fill the width.
    pub fn tower(width: usize, heads: usize, eps: f32, activation: Activation) -> Result<Self> {
        ensure!(width.is_multiple_of(heads), "a tower {width} wide cannot have {heads} heads");
        let head_dim = width / heads;
        Ok(Self { width, heads, kv_heads: heads, head_dim, eps, norm_offset: 0.0, activation })
    }

    pub fn norm(self, weights: Weights, width: usize) -> Result<Box<dyn Norm>> {
        let stored = norm_weights(&weights, width, self.eps)?;
        let scale = (stored.scale.to_dtype(DType::F32)? + self.norm_offset)?;
        Ok(weights.kernels().norm(NormWeights { scale, ..stored })?)
    }
}

/// A pre-norm transformer layer: `norm1`, `attn`, `norm2` and `mlp`. The caller supplies the
/// attention between its projections, or what takes the place of attention.
pub struct Layer {
    pub attention_norm: Box<dyn Norm>,
    attention_in: Box<dyn Linear>,
    attention_out: Box<dyn Linear>,
    mlp_norm: Box<dyn Norm>,
    mlp: Mlp,
}

impl Layer {
    pub fn load(weights: &Weights, shape: LayerShape) -> Result<Self> {
        Self::attending(weights, shape, qkv(&weights.at("attn"), shape)?)
    }

    /// `qkv` gives all queries, all keys and then all values.
    pub fn attending(weights: &Weights, shape: LayerShape, qkv: Affine) -> Result<Self> {
        let LayerShape { width, heads, kv_heads, head_dim, .. } = shape;
        ensure!(
            qkv.outputs()? == (heads + 2 * kv_heads) * head_dim,
            "its attention's weights do not fit {heads} heads of {head_dim}"
        );
        let output =
            linear(weights.at("attn.proj"), heads * head_dim, width, Activation::Identity)?;
        Self::around(weights, shape, qkv, output)
    }

    /// A layer with `input` and `output` as the projections around its attention or recurrence.
    pub fn around(
        weights: &Weights,
        shape: LayerShape,
        input: Affine,
        output: Box<dyn Linear>,
    ) -> Result<Self> {
        let LayerShape { width, activation, .. } = shape;
        Ok(Self {
            attention_norm: shape.norm(weights.at("norm1"), width)?,
            attention_in: weights.product(Projection::Dense(input, Activation::Identity))?,
            attention_out: output,
            mlp_norm: shape.norm(weights.at("norm2"), width)?,
            mlp: Mlp::load(weights.at("mlp"), width, width, activation)?,
        })
    }

    /// Runs the whole layer, for a tower. `index` is the layer's number, for the hook.
    pub fn forward(
        &self,
        x: &Tensor,
        attend: impl FnOnce(&Tensor) -> candle_core::Result<Tensor>,
        index: usize,
        hook: &dyn TowerHook,
    ) -> candle_core::Result<Tensor> {
        let [before_mlp, normed] =
            self.mix(&[x.clone(), self.attention_norm.forward(x)?], attend)?;
        let layer = LayerOutput {
            index,
            output: self.mlp.forward(&normed, Some(&before_mlp))?,
            before_mlp,
        };
        hook.pause()?;
        hook.layer(&layer)?.unwrap_or(layer.output).to_dtype(x.dtype())
    }

    /// Runs the MLP on what [`Self::mix`] returned. Returns the layer's output, and that output
    /// normalised by `next`, which a GPU fuses with adding the residual.
    pub fn finish(
        &self,
        [x, normed]: &[Tensor; 2],
        next: &dyn Norm,
    ) -> candle_core::Result<[Tensor; 2]> {
        next.after(&*self.mlp.contract, &self.mlp.expand.forward(normed, None)?, x)
    }

    /// Runs the part before the MLP. It takes and returns the residual stream with its normed copy.
    pub fn mix(
        &self,
        [x, normed]: &[Tensor; 2],
        attend: impl FnOnce(&Tensor) -> candle_core::Result<Tensor>,
    ) -> candle_core::Result<[Tensor; 2]> {
        self.mlp_norm.after(&*self.attention_out, &attend(&self.project(normed)?)?, x)
    }

    /// The queries, keys and values of rows that are already normalised.
    pub fn project(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.attention_in.forward(x, None)
    }
}

/// All queries, all keys and all values as one product, however the checkpoint stores them.
fn qkv(weights: &Weights, LayerShape { width, heads, .. }: LayerShape) -> Result<Affine> {
    let part = |name: &str| affine(&weights.at(name), width);
    if weights.has("qkv") {
        return part("qkv");
    }
    if !weights.has("qkv_by_head") {
        return join(&[part("q_proj")?, part("k_proj")?, part("v_proj")?]);
    }
    let by_part = |all: &Tensor| all.reshape((heads, 3, ()))?.transpose(0, 1)?.reshape(all.shape());
    Ok(part("qkv_by_head")?.rows(by_part)?)
}

/// From the names that transformers gives the parts of a Llama, CLIP or SigLIP layer.
pub const TRANSFORMERS_NAMES: [(&str, &str); 8] = [
    (".mlp.down_proj.", ".mlp.fc2."),
    (".input_layernorm.", ".norm1."),
    (".post_attention_layernorm.", ".norm2."),
    (".layer_norm1.", ".norm1."),
    (".layer_norm2.", ".norm2."),
    (".self_attn.", ".attn."),
    (".attn.o_proj.", ".attn.proj."),
    (".attn.out_proj.", ".attn.proj."),
];
