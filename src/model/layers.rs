//! The pieces that decoders and towers are loaded from. Sizes come from the weights themselves.

use anyhow::{Result, ensure};
use candle_core::Tensor;

use super::files::Weights;
use super::hook::{LayerOutput, TowerHook};
use crate::kernels::{Activation, Affine, Kernels, Linear, Norm, NormWeights, Projection};

/// Puts a tensor where the kernels read it beside activations.
pub fn place(tensor: Tensor, kernels: &dyn Kernels) -> candle_core::Result<Tensor> {
    kernels.upload(&tensor.to_dtype(kernels.activation_dtype())?)
}

/// A linear layer's weight, and its bias if it has one.
pub fn affine(weights: &Weights, inputs: usize) -> Result<Affine> {
    let [outputs, _] = weights.dims("weight")?;
    let bias = weights.has("bias").then(|| weights.get("bias", &[outputs])).transpose()?;
    Ok(Affine { weight: weights.get("weight", &[outputs, inputs])?, bias })
}

/// A linear layer whose size is known.
pub fn linear(
    weights: Weights,
    inputs: usize,
    outputs: usize,
    activation: Activation,
) -> Result<Box<dyn Linear>> {
    let [own, _] = weights.dims("weight")?;
    ensure!(own == outputs, "a layer has {own} outputs, where {outputs} would fit the rest");
    Ok(weights.kernels().linear(Projection::Dense(affine(&weights, inputs)?, activation))?)
}

pub fn norm(weights: Weights, width: usize, eps: f32) -> Result<Box<dyn Norm>> {
    let bias = weights.has("bias").then(|| weights.get("bias", &[width])).transpose()?;
    Ok(weights.kernels().norm(NormWeights {
        scale: weights.get("weight", &[width])?,
        bias,
        eps,
    })?)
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
    /// A gated one always uses SiLU, whatever `activation` is.
    pub fn load(
        weights: Weights,
        inputs: usize,
        outputs: usize,
        activation: Activation,
    ) -> Result<Self> {
        let part = |name: &str| affine(&weights.at(name), inputs);
        let (expand, hidden) = if weights.has("gate_proj") {
            let (gate, up) = (part("gate_proj")?, part("up_proj")?);
            ensure!(gate.weight.dims() == up.weight.dims(), "a gate does not fit its partner");
            let hidden = up.weight.dim(0)?;
            (Projection::Gated { gate, up }, hidden)
        } else {
            (Projection::Dense(part("fc1")?, activation), weights.dims::<2>("fc1.weight")?[0])
        };
        Ok(Self {
            expand: weights.kernels().linear(expand)?,
            contract: linear(weights.at("fc2"), hidden, outputs, Activation::Identity)?,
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
    pub activation: Activation,
}

impl LayerShape {
    /// Every head has keys and values of its own, and the heads fill the width.
    pub fn tower(width: usize, heads: usize, eps: f32, activation: Activation) -> Result<Self> {
        ensure!(width.is_multiple_of(heads), "a tower {width} wide cannot have {heads} heads");
        Ok(Self { width, heads, kv_heads: heads, head_dim: width / heads, eps, activation })
    }
}

/// A pre-norm transformer layer: `norm1`, `attn`, `norm2` and `mlp`. The caller supplies the
/// attention between its projections.
pub struct Layer {
    pub attention_norm: Box<dyn Norm>,
    qkv: Box<dyn Linear>,
    attention_out: Box<dyn Linear>,
    mlp_norm: Box<dyn Norm>,
    mlp: Mlp,
}

impl Layer {
    pub fn load(weights: &Weights, shape: LayerShape) -> Result<Self> {
        let LayerShape { width, heads, head_dim, eps, activation, .. } = shape;
        let qkv = Projection::Dense(qkv(&weights.at("attn"), shape)?, Activation::Identity);
        Ok(Self {
            attention_norm: norm(weights.at("norm1"), width, eps)?,
            qkv: weights.kernels().linear(qkv)?,
            attention_out: linear(
                weights.at("attn.proj"),
                heads * head_dim,
                width,
                Activation::Identity,
            )?,
            mlp_norm: norm(weights.at("norm2"), width, eps)?,
            mlp: Mlp::load(weights.at("mlp"), width, width, activation)?,
        })
    }

    /// For a tower, whose hook knows it as the layer at `index`.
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
        hook.layer(&layer)?.unwrap_or(layer.output).to_dtype(x.dtype())
    }

    /// The MLP, with the norm fused. It returns its output, and that output's norm by `next`.
    pub fn finish(
        &self,
        [x, normed]: &[Tensor; 2],
        next: &dyn Norm,
    ) -> candle_core::Result<[Tensor; 2]> {
        next.after(&*self.mlp.contract, &self.mlp.expand.forward(normed, None)?, x)
    }

    /// All before the MLP. It takes and returns rows with their norm.
    pub fn mix(
        &self,
        [x, normed]: &[Tensor; 2],
        attend: impl FnOnce(&Tensor) -> candle_core::Result<Tensor>,
    ) -> candle_core::Result<[Tensor; 2]> {
        self.mlp_norm.after(&*self.attention_out, &attend(&self.project(normed)?)?, x)
    }

    /// The queries, keys and values of rows that are already normalised.
    pub fn project(&self, x: &Tensor) -> candle_core::Result<Tensor> {
        self.qkv.forward(x, None)
    }
}

/// All queries, all keys and all values as one product, however the checkpoint stores them.
fn qkv(
    weights: &Weights,
    LayerShape { width, heads, kv_heads, head_dim, .. }: LayerShape,
) -> Result<Affine> {
    let by_head = weights.has("qkv_by_head");
    let names: &[&str] = match () {
        _ if by_head => &["qkv_by_head"],
        _ if weights.has("qkv") => &["qkv"],
        _ => &["q_proj", "k_proj", "v_proj"],
    };
    let parts =
        names.iter().map(|name| affine(&weights.at(name), width)).collect::<Result<Vec<_>>>()?;
    let rows = (heads + 2 * kv_heads) * head_dim;
    let join = |tensors: Vec<&Tensor>| {
        let joined = Tensor::cat(&tensors, 0)?;
        ensure!(
            joined.dim(0)? == rows,
            "its attention's weights do not fit {heads} heads of {head_dim}"
        );
        match by_head {
            true => Ok(joined.reshape((heads, 3, ()))?.transpose(0, 1)?.reshape(joined.shape())?),
            false => Ok(joined),
        }
    };
    let biases: Vec<_> = parts.iter().flat_map(|part| &part.bias).collect();
    Ok(Affine {
        weight: join(parts.iter().map(|part| &part.weight).collect())?,
        bias: (!biases.is_empty()).then(|| join(biases)).transpose()?,
    })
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
