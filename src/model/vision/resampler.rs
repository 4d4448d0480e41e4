//! Qwen-VL's connector: learned queries attend once to the tower's output.

use anyhow::ensure;
use candle_core::{Result, Tensor};

use super::Vit;
use super::vit::fit_square;
use crate::kernels::{Activation, Affine, Linear, Norm, Projection, WindowAttention};
use crate::model::files::Weights;
use crate::model::layers::{affine, linear, norm, place};

const HEAD_DIM: usize = 128;
const EPS: f32 = 1e-6;

pub struct Resampler {
    pub tokens: usize,
    widen: Box<dyn Linear>,
    input_norm: Box<dyn Norm>,
    positions: Tensor,
    /// The learned queries, already projected. They are padded with rows of zeros, because the
    /// tower's attention takes as many queries as keys.
    queries: Tensor,
    keys: Box<dyn Linear>,
    values: Box<dyn Linear>,
    mix: Box<dyn Linear>,
    output_norm: Box<dyn Norm>,
    output: Box<dyn Linear>,
    attention: Box<dyn WindowAttention>,
}

impl Resampler {
    /// `weights` holds `attn_pool`, `ln_post` and `proj`.
    pub fn load(weights: &Weights, tower: &Vit, width: usize) -> anyhow::Result<Self> {
        let pool = weights.at("attn_pool");
        let kernels = weights.kernels().clone();
        let patches = tower.grid.pow(2);
        let table = |name| anyhow::Ok(place(pool.table(name, width)?, &*kernels)?);
        let learned = table("query")?;
        let positions = table("pos_embed")?;
        let tokens = learned.dim(0)?;
        ensure!(
            width.is_multiple_of(HEAD_DIM) && tokens <= patches,
            "its resampler does not fit its tower"
        );

        let dense = |affine| kernels.linear(Projection::Dense(affine, Activation::Identity));
        let all_three = affine(&pool.at("attn.in_proj"), width)?;
        let third =
            |index: usize| dense(all_three.rows(|all| all.narrow(0, index * width, width))?);
        let queries = (norm(pool.at("ln_q"), width, EPS)?.forward(&learned)? + &positions)?;
        Ok(Self {
            tokens,
            widen: linear(pool.at("kv_proj"), tower.width, width, Activation::Identity)?,
            input_norm: norm(pool.at("ln_kv"), width, EPS)?,
            positions: fit_square(&positions, tower.grid)?,
            queries: third(0)?.forward(&queries, None)?.pad_with_zeros(0, 0, patches - tokens)?,
            keys: third(1)?,
            values: third(2)?,
            mix: linear(pool.at("attn.proj"), width, width, Activation::Identity)?,
            output_norm: norm(weights.at("ln_post"), width, EPS)?,
            output: dense(Affine {
                weight: weights.get("proj", &[width, width])?.t()?.contiguous()?.into(),
                bias: None,
            })?,
            attention: kernels.window_attention(width / HEAD_DIM, HEAD_DIM)?,
        })
    }

    pub fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let x = self.input_norm.forward(&self.widen.forward(x, None)?)?;
        let keys = self.keys.forward(&(&x + &self.positions)?, None)?;
        let values = self.values.forward(&x, None)?;

        let qkv = Tensor::cat(&[&self.queries, &keys, &values], 1)?;
        let pooled = self.attention.forward(&qkv, &[x.dim(0)?], None)?;
        let pooled = self.mix.forward(&pooled.narrow(0, 0, self.tokens)?, None)?;
        self.output.forward(&self.output_norm.forward(&pooled)?, None)
    }
}
