//! The operations that treat each row alone: products, norms, gates and lookups.

use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor, bail};

use super::gpu::Gpu;
use super::launch::{Attenuate, Finish, Gather, NULL, Normalize};
use super::matrix::Matrix;
use crate::kernels::{Activation, Affine, Gate, Linear, Lookup, Norm, NormWeights, Projection};

/// Matches the enum `Activation` in the kernels' source, value for value.
#[derive(Clone, Copy, PartialEq)]
enum Epilogue {
    Identity,
    Gelu,
    GeluTanh,
    QuickGelu,
    Gated,
}

pub struct Product {
    gpu: Arc<Gpu>,
    matrix: Matrix,
    bias: Option<Tensor>,
    epilogue: Epilogue,
}

impl Product {
    pub fn new(gpu: Arc<Gpu>, weights: Projection) -> Result<Self> {
        let epilogue = match weights {
            Projection::Dense(_, Activation::Identity) => Epilogue::Identity,
            Projection::Dense(_, Activation::Gelu) => Epilogue::Gelu,
            Projection::Dense(_, Activation::GeluTanh) => Epilogue::GeluTanh,
            Projection::Dense(_, Activation::QuickGelu) => Epilogue::QuickGelu,
            Projection::Gated { .. } => Epilogue::Gated,
        };
        let parts = weights.parts();
        let bias = |part: &&Affine| match &part.bias {
            Some(bias) => gpu.place(bias),
            None => gpu.place(&Tensor::zeros(part.outputs()?, DType::F32, &Device::Cpu)?),
        };
        let biases = || Tensor::cat(&parts.iter().map(bias).collect::<Result<Vec<_>>>()?, 0);
        let bias = parts.iter().any(|part| part.bias.is_some()).then(biases).transpose()?;
        Ok(Self { matrix: Matrix::new(&gpu, &weights)?, bias, epilogue, gpu })
    }
}

impl Linear for Product {
    fn forward(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let gpu = &self.gpu;
        let product = self.matrix.multiply(gpu, &x.contiguous()?)?;
        let (rows, outputs) = product.dims2()?;
        let out = match (self.epilogue, &self.bias, residual) {
            (Epilogue::Identity, None, None) => return Ok(product),
            (Epilogue::Gated, ..) => gpu.output((rows, outputs / 2), gpu.dtype)?,
            _ => product.clone(),
        };
        let width = out.dim(1)?;
        let residual = residual.map(Tensor::contiguous).transpose()?;
        let finish = Finish {
            product: gpu.address(&product)?,
            bias: gpu.optional(&self.bias)?,
            residual: residual
                .as_ref()
                .map_or(Ok(NULL), |residual| gpu.matrix(residual, rows, width))?,
            out: gpu.address(&out)?,
            width: width as u32,
            activation: self.epilogue as u32,
        };
        // SAFETY: `out` and the residual have `rows` of `width`, and the product and bias fit them.
        unsafe { gpu.run(finish.over(rows))? };
        Ok(out)
    }
}

pub struct RowNorm {
    gpu: Arc<Gpu>,
    weights: NormWeights,
}

impl RowNorm {
    pub fn new(gpu: Arc<Gpu>, NormWeights { scale, bias, eps }: NormWeights) -> Result<Self> {
        let bias = bias.map(|bias| gpu.place(&bias)).transpose()?;
        Ok(Self { weights: NormWeights { scale: gpu.place(&scale)?, bias, eps }, gpu })
    }

    /// Normalises these `vectors` of each row of `x` into `out`, after adding `residual` to `x`.
    fn run(
        &self,
        x: &Tensor,
        residual: Option<&Tensor>,
        out: &Tensor,
        vectors: Range<usize>,
    ) -> Result<()> {
        let gpu = &self.gpu;
        let (rows, stride) = x.dims2()?;
        let width = self.weights.scale.elem_count();
        if !stride.is_multiple_of(width) || vectors.end * width > stride {
            bail!("{x:?} does not fit a norm of {width}");
        }
        let first =
            |tensor| Ok(gpu.matrix(tensor, rows, stride)? + (2 * vectors.start * width) as u64);
        let normalize = Normalize {
            x: first(x)?,
            residual: residual.map_or(Result::Ok(NULL), first)?,
            scale: gpu.address(&self.weights.scale)?,
            bias: gpu.optional(&self.weights.bias)?,
            out: first(out)?,
            width: width as u32,
            row_stride: stride as u32,
            eps: self.weights.eps,
            _pad: 0,
        };
        // SAFETY: the three tensors have one shape, and the vectors lie within a row.
        unsafe { gpu.run(normalize.over(rows, vectors.len())) }
    }
}

impl Norm for RowNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let out = self.gpu.output(x.shape(), self.gpu.dtype)?;
        self.run(&x.contiguous()?, None, &out, 0..1).map(|()| out)
    }

    fn after(&self, linear: &dyn Linear, x: &Tensor, residual: &Tensor) -> Result<[Tensor; 2]> {
        let sum = linear.forward(x, None)?;
        let out = self.gpu.output(residual.shape(), self.gpu.dtype)?;
        self.run(&sum, Some(&residual.contiguous()?), &out, 0..1).map(|()| [sum, out])
    }

    fn of_heads(&self, x: &Tensor, heads: Range<usize>, _: usize) -> Result<Tensor> {
        self.run(x, None, x, heads).map(|()| x.clone())
    }
}

pub struct RowGate(pub Arc<Gpu>);

impl Gate for RowGate {
    fn forward(&self, x: &Tensor, gates: &Tensor) -> Result<Tensor> {
        let (rows, width) = x.dims2()?;
        let attenuate = Attenuate {
            x: self.0.matrix(x, rows, width)?,
            gates: self.0.matrix(gates, rows, width)?,
            width: width as u32,
            _pad: 0,
        };
        // SAFETY: both tensors have `rows` of `width`.
        unsafe { self.0.run(attenuate.over(rows))? };
        Ok(x.clone())
    }
}

/// candle's own uploads the tensors' shapes from pageable memory, for which the host may have to wait.
pub struct RowLookup(pub Arc<Gpu>);

impl Lookup for RowLookup {
    fn rows(&self, table: &Tensor, indices: &Tensor) -> Result<Tensor> {
        let gpu = &self.0;
        let ((height, width), rows) = (table.dims2()?, indices.dims1()?);
        if indices.dtype() != DType::U32 {
            bail!("a CUDA kernel needs u32 indices, not {indices:?}");
        }
        let out = gpu.output((rows, width), gpu.dtype)?;
        let gather = Gather {
            table: gpu.matrix(table, height, width)?,
            indices: gpu.address(indices)?,
            out: gpu.address(&out)?,
            height: height as u32,
            width: width as u32,
        };
        // SAFETY: there is an index for each row of `out`, and the kernel keeps each within the table.
        unsafe { gpu.run(gather.over(rows))? };
        Ok(out)
    }
}
