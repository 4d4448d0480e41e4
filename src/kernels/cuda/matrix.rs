//! A product's weights on the device, as floats or as levels.

use candle_core::{DType, Result, Tensor, bail};

use super::gpu::Gpu;
use super::launch::{Expand, Gemm, Levels, Project, Transform};
use super::plan::MOST_GRAPH_ROWS;
use crate::kernels::weight::{TRANSFORM_WIDTH, transform_factor};
use crate::kernels::{Bits, GROUP, Projection, Quantized};

/// In a gated product, the rows of `gate` are followed by those of `up`, so that one call computes
/// both.
pub enum Matrix {
    Floats(Tensor),
    Levels(LevelMatrix),
}

pub struct LevelMatrix {
    bits: Bits,
    levels: Tensor,
    /// `[outputs, groups, 2]`
    grids: Tensor,
    /// The factors of the transform, if the inputs need it.
    transform: Option<Tensor>,
}

impl Matrix {
    pub fn new(gpu: &Gpu, weights: &Projection) -> Result<Self> {
        if let Some(parts) = weights.quantized() {
            return LevelMatrix::new(gpu, &Quantized::join(&parts)?).map(Self::Levels);
        }
        let parts = weights.parts().into_iter().map(|part| gpu.place(&part.weight.floats()?));
        Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0).map(Self::Floats)
    }

    /// `x · weightsᵀ`
    pub fn multiply(&self, gpu: &Gpu, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::Floats(weights) => multiply_floats(gpu, weights, x),
            Self::Levels(matrix) => matrix.multiply(gpu, x),
        }
    }
}

fn multiply_floats(gpu: &Gpu, weights: &Tensor, x: &Tensor) -> Result<Tensor> {
    let (rows, (outputs, inputs)) = (x.dim(0)?, weights.dims2()?);
    let product = gpu.output((rows, outputs), gpu.dtype)?;
    // A row-major matrix is its transpose to cuBLAS, so `x · weightsᵀ` is `weightsᵀ · x`.
    let (a, b, c) = (gpu.address(weights)?, gpu.matrix(x, rows, inputs)?, gpu.address(&product)?);
    // SAFETY: the sizes are those of the three tensors.
    unsafe { gpu.driver.multiply(Gemm { a, b, c, m: outputs, n: rows, k: inputs }, gpu.dtype)? };
    Ok(product)
}

impl LevelMatrix {
    fn new(gpu: &Gpu, Quantized { form, levels, scales, zeros }: &Quantized) -> Result<Self> {
        let mut bytes = levels.flatten_all()?.to_vec1::<u8>()?;
        if form.bits == Bits::Four {
            bytes = bytes.as_chunks().0.iter().map(|[low, high]| low | high << 4).collect();
        }
        let factors: [f32; TRANSFORM_WIDTH] = std::array::from_fn(transform_factor);
        Ok(Self {
            bits: form.bits,
            levels: gpu.upload(&bytes)?,
            grids: gpu.upload_tensor(&Tensor::stack(&[scales, zeros], 2)?.to_dtype(DType::F16)?)?,
            transform: form.is_transformed.then(|| gpu.upload(&factors)).transpose()?,
        })
    }

    /// A batch that a graph can hold reads the levels directly. A larger one is bound by arithmetic,
    /// so the weights are expanded for cuBLAS.
    fn multiply(&self, gpu: &Gpu, x: &Tensor) -> Result<Tensor> {
        let (rows, (outputs, groups, _)) = (x.dim(0)?, self.grids.dims3()?);
        let inputs = groups * GROUP;
        let x = self.transformed(gpu, x, inputs)?;
        let matrix = Levels {
            levels: gpu.address(&self.levels)?,
            grids: gpu.address(&self.grids)?,
            outputs: outputs as u32,
            groups: groups as u32,
        };
        if rows > MOST_GRAPH_ROWS {
            let weights = gpu.output((outputs, inputs), gpu.dtype)?;
            // SAFETY: `weights` has the matrix's size.
            unsafe { gpu.run(Expand { matrix, out: gpu.address(&weights)? }.of(self.bits))? };
            return multiply_floats(gpu, &weights, &x);
        }
        let product = gpu.output((rows, outputs), gpu.dtype)?;
        let project = Project {
            matrix,
            x: gpu.matrix(&x, rows, inputs)?,
            out: gpu.address(&product)?,
            rows: rows as u32,
            _pad: 0,
        };
        if !project.x.is_multiple_of(16) {
            bail!("a CUDA kernel needs aligned values, not {x:?}");
        }
        // SAFETY: `x` and `product` have `rows`, and fit the matrix.
        unsafe { gpu.run(project.of(self.bits))? };
        Ok(product)
    }

    fn transformed(&self, gpu: &Gpu, x: &Tensor, inputs: usize) -> Result<Tensor> {
        let Some(factors) = &self.transform else { return Ok(x.clone()) };
        let rows = x.dim(0)?;
        let out = gpu.output((rows, inputs), gpu.dtype)?;
        let transform = Transform {
            x: gpu.matrix(x, rows, inputs)?,
            factors: gpu.address(factors)?,
            out: gpu.address(&out)?,
            width: inputs as u32,
            _pad: 0,
        };
        // SAFETY: both tensors have `rows` of `inputs`, which is a multiple of the transform's width.
        unsafe { gpu.run(transform.over(rows))? };
        Ok(out)
    }
}
