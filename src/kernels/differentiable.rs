//! Kernels that a gradient can go back through, to a decoder's cache. The weights get none.

use std::ops::Range;
use std::sync::Arc;

use candle_core::backend::BackendStorage;
use candle_core::{
    CpuStorage, CudaStorage, CustomOp2, D, DType, Device, Layout, Result, Shape, Tensor, Var,
};

use super::portable::Scan;
use super::{
    Activation, Affine, Arithmetic, Bits, CacheShape, Kernels, KvCache, Linear, Norm, NormWeights,
    Projection, Recurrence, RecurrenceWeights, Weight, WindowAttention,
};

/// `inner` does the products of both the forward and the backward pass, so each weight is held a
/// second time, transposed.
pub fn differentiable(inner: Arc<dyn Kernels>) -> Arc<dyn Kernels> {
    Arc::new(Differentiable(inner))
}

/// Tells candle's autograd that `output`, which was computed outside it, depends on `input`.
/// `backward` turns the gradient of the output into that of the input.
pub(super) fn with_gradient(
    input: &Tensor,
    output: Tensor,
    backward: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static,
) -> Result<Tensor> {
    if !input.track_op() {
        return Ok(output);
    }
    input.apply_op2(&output.force_contiguous()?, Tie(backward))
}

/// An operation whose result is its second argument.
struct Tie<F>(F);

impl<F: Fn(&Tensor) -> Result<Tensor>> CustomOp2 for Tie<F> {
    fn name(&self) -> &'static str {
        "tie"
    }

    fn cpu_fwd(
        &self,
        _: &CpuStorage,
        _: &Layout,
        output: &CpuStorage,
        layout: &Layout,
    ) -> Result<(CpuStorage, Shape)> {
        Ok((output.try_clone(layout)?, layout.shape().clone()))
    }

    fn cuda_fwd(
        &self,
        _: &CudaStorage,
        _: &Layout,
        output: &CudaStorage,
        layout: &Layout,
    ) -> Result<(CudaStorage, Shape)> {
        Ok((output.try_clone(layout)?, layout.shape().clone()))
    }

    fn bwd(
        &self,
        _: &Tensor,
        _: &Tensor,
        _: &Tensor,
        gradient: &Tensor,
    ) -> Result<(Option<Tensor>, Option<Tensor>)> {
        Ok((Some(self.0(&gradient.contiguous()?)?), None))
    }
}

struct Differentiable(Arc<dyn Kernels>);

impl Differentiable {
    fn product(&self, affine: Affine) -> Result<Product> {
        let mut weight = Weight::Floats(affine.weight.floats()?.t()?.contiguous()?);
        // A model that only fits quantised has no room for a copy in floats.
        if affine.weight.quantized().is_some() {
            weight = self.arithmetic().rounded(weight, Bits::Eight)?;
        }
        let transposed = Affine { weight, bias: None };
        let load = |affine| self.0.linear(Projection::Dense(affine, Activation::Identity));
        Ok(Product { forward: load(affine)?, backward: load(transposed)?.into() })
    }
}

impl Kernels for Differentiable {
    fn name(&self) -> &'static str {
        self.0.name()
    }

    fn device(&self) -> &Device {
        self.0.device()
    }

    fn storage_dtype(&self) -> DType {
        self.0.storage_dtype()
    }

    fn arithmetic(&self) -> Arithmetic {
        self.0.arithmetic()
    }

    fn activation_dtype(&self) -> DType {
        self.0.activation_dtype()
    }

    fn linear(&self, weights: Projection) -> Result<Box<dyn Linear>> {
        Ok(match weights {
            Projection::Dense(affine, Activation::Identity) => Box::new(self.product(affine)?),
            Projection::Gated { gate, up } => {
                Box::new(Gated { gate: self.product(gate)?, up: self.product(up)? })
            }
            // Only towers have these, and no gradient reaches a tower.
            activated @ Projection::Dense(..) => self.0.linear(activated)?,
        })
    }

    fn norm(&self, weights: NormWeights) -> Result<Box<dyn Norm>> {
        // Only towers have a LayerNorm.
        if weights.bias.is_some() {
            return self.0.norm(weights);
        }
        let scale = self.upload(&weights.scale.to_dtype(DType::F32)?)?;
        Ok(Box::new(RmsNorm { scale, eps: weights.eps.into(), inner: self.0.norm(weights)? }))
    }

    fn window_attention(&self, heads: usize, head_dim: usize) -> Result<Box<dyn WindowAttention>> {
        self.0.window_attention(heads, head_dim)
    }

    fn recurrence(&self, weights: RecurrenceWeights) -> Result<Box<dyn Recurrence>> {
        let portable = Arc::new(Scan::new(&weights, self.device())?);
        Ok(Box::new(Rescanned { portable, inner: self.0.recurrence(weights)? }))
    }

    fn kv_cache(&self, shape: CacheShape, heads: usize, blocks: usize) -> Result<Box<dyn KvCache>> {
        self.0.kv_cache(shape, heads, blocks)
    }
}

struct Product {
    forward: Box<dyn Linear>,
    backward: Arc<dyn Linear>,
}

impl Linear for Product {
    fn forward(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let backward = self.backward.clone();
        let y = self.forward.forward(&x.detach(), None)?;
        add(with_gradient(x, y, move |gradient| backward.forward(gradient, None))?, residual)
    }
}

struct Gated {
    gate: Product,
    up: Product,
}

impl Linear for Gated {
    fn forward(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let gate = self.gate.forward(x, None)?.silu()?;
        add((gate * self.up.forward(x, None)?)?, residual)
    }
}

fn add(x: Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
    match residual {
        Some(residual) => x + residual,
        None => Ok(x),
    }
}

/// A recurrence that is computed again in the backward pass, one layer at a time. Keeping its
/// memory after every token would take gigabytes.
struct Rescanned {
    inner: Box<dyn Recurrence>,
    portable: Arc<Scan>,
}

impl Recurrence for Rescanned {
    /// The gradient is right only for a batch of one sequence, which continues from the only state
    /// in `states`.
    fn forward(&self, x: &Tensor, states: &Tensor, spans: &Tensor) -> Result<Tensor> {
        let input = x.detach();
        let before = states.force_contiguous()?;
        let portable = self.portable.clone();
        with_gradient(x, self.inner.forward(&input, states, spans)?, move |gradient| {
            let input = Var::from_tensor(&input)?;
            let [outputs, _] = portable.run(&input, &before)?;
            let gradients = (outputs * gradient.detach())?.sum_all()?.backward()?;
            Ok(gradients.get(&input).expect("the outputs depend on it").detach())
        })
    }
}

struct RmsNorm {
    inner: Box<dyn Norm>,
    /// In f32.
    scale: Tensor,
    eps: f64,
}

impl Norm for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let input = x.detach();
        let scale = self.scale.clone();
        let eps = self.eps;
        with_gradient(x, self.inner.forward(&input)?, move |gradient| {
            let x = input.to_dtype(DType::F32)?;
            let scaled = gradient.to_dtype(DType::F32)?.broadcast_mul(&scale)?;
            let mean_square = (x.sqr()?.mean_keepdim(D::Minus1)? + eps)?;
            // The norm undoes any change along `x`, so that part of the gradient is taken out.
            let along = ((&scaled * &x)?.mean_keepdim(D::Minus1)? / &mean_square)?;
            let across = (scaled - x.broadcast_mul(&along)?)?;
            across.broadcast_div(&mean_square.sqrt()?)?.to_dtype(input.dtype())
        })
    }

    /// Builds a new tensor, because candle's autograd would not see a write in place.
    fn of_heads(&self, x: &Tensor, heads: Range<usize>, head_dim: usize) -> Result<Tensor> {
        let all = x.reshape((x.dim(0)?, (), head_dim))?;
        let chosen = all.narrow(1, heads.start, heads.len())?.force_contiguous()?;
        let normed = self.forward(&chosen.flatten_to(1)?)?.reshape(chosen.shape())?;
        let place = [0..all.dim(0)?, heads, 0..head_dim];
        all.slice_assign(&place, &normed)?.reshape(x.shape())
    }
}
