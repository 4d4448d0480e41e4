//! Products, in floats or in candle's own 8-bit blocks.

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{Module, Result, Tensor};

use super::Portable;
use crate::kernels::{Activation, Affine, Linear, Projection};

pub enum Product {
    Dense(Matrix, Activation),
    Gated { gate: Matrix, up: Matrix },
}

pub struct Matrix {
    weight: QMatMul,
    bias: Option<Tensor>,
}

impl Product {
    pub fn new(kernels: &Portable, weights: Projection) -> Result<Self> {
        let matrix = |Affine { weight, bias }| {
            let weight = kernels.place(weight.floats()?)?;
            let weight = if kernels.quantizes
                && weight.dim(1)?.is_multiple_of(GgmlDType::Q8_0.block_size())
            {
                QMatMul::from_qtensor(QTensor::quantize(&weight, GgmlDType::Q8_0)?)?
            } else {
                QMatMul::Tensor(weight)
            };
            Result::Ok(Matrix { weight, bias: bias.map(|bias| kernels.place(bias)).transpose()? })
        };
        Ok(match weights {
            Projection::Dense(dense, activation) => Self::Dense(matrix(dense)?, activation),
            Projection::Gated { gate, up } => Self::Gated { gate: matrix(gate)?, up: matrix(up)? },
        })
    }
}

impl Linear for Product {
    fn forward(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let affine = |Matrix { weight, bias }: &Matrix| {
            let y = weight.forward(x)?;
            bias.as_ref().map_or(Ok(y.clone()), |bias| y.broadcast_add(bias))
        };
        let y = match self {
            Self::Dense(dense, Activation::Identity) => affine(dense)?,
            Self::Dense(dense, Activation::Gelu) => affine(dense)?.gelu_erf()?,
            Self::Dense(dense, Activation::GeluTanh) => affine(dense)?.gelu()?,
            Self::Dense(dense, Activation::QuickGelu) => {
                ((affine(dense)? * 1.702)?.silu()? / 1.702)?
            }
            Self::Gated { gate, up } => (affine(gate)?.silu()? * affine(up)?)?,
        };
        match residual {
            Some(residual) => y + residual,
            None => Ok(y),
        }
    }
}
