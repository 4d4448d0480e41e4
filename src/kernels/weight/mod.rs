//! A product's weights, in host memory, before a device takes them into its own layout.

mod rounding;
mod transform;

use candle_core::{DType, Device, Result, Tensor};

use super::Bits;
pub use transform::{TRANSFORM_WIDTH, transform_factor};

/// How many neighbouring inputs share a scale and a zero. A checkpoint's larger groups repeat them.
pub const GROUP: usize = 32;

/// `[outputs, inputs]`
#[derive(Clone)]
pub enum Weight {
    Floats(Tensor),
    Quantized(Quantized),
}

/// Each weight is `(level − zero) × scale`. The inputs are a whole number of groups.
#[derive(Clone)]
pub struct Quantized {
    pub form: Form,
    /// A byte for each weight.
    pub levels: Tensor,
    /// This and `zeros` are f32 `[outputs, groups]`. Kernels keep them in f16.
    pub scales: Tensor,
    pub zeros: Tensor,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Form {
    pub bits: Bits,
    /// Whether the rows went through the [`transform`], which the product's inputs then need too.
    pub is_transformed: bool,
}

/// The scale and the zero of one group.
#[derive(Clone, Copy, Default)]
pub struct Grid {
    pub scale: f32,
    pub zero: f32,
}

impl Weight {
    pub fn dims(&self) -> Result<(usize, usize)> {
        match self {
            Self::Floats(matrix) | Self::Quantized(Quantized { levels: matrix, .. }) => {
                matrix.dims2()
            }
        }
    }

    pub fn quantized(&self) -> Option<&Quantized> {
        if let Self::Quantized(quantized) = self { Some(quantized) } else { None }
    }

    pub fn floats(&self) -> Result<Tensor> {
        match self {
            Self::Floats(matrix) => Ok(matrix.clone()),
            Self::Quantized(quantized) => quantized.floats(),
        }
    }

    /// It stays as it is if it has no more bits than that, or if its rows are not whole groups.
    pub fn rounded(self, bits: Bits) -> Result<Self> {
        match self {
            Self::Floats(matrix) if matrix.dim(1)?.is_multiple_of(GROUP) => {
                rounding::round(&matrix, bits).map(Self::Quantized)
            }
            Self::Quantized(finer) if finer.form.bits as u8 > bits as u8 => {
                Self::Floats(finer.floats()?).rounded(bits)
            }
            other => Ok(other),
        }
    }

    /// `pick` chooses or reorders the rows of a matrix of any width.
    pub fn rows(&self, pick: impl Fn(&Tensor) -> Result<Tensor>) -> Result<Self> {
        Ok(match self {
            Self::Floats(matrix) => Self::Floats(pick(matrix)?),
            Self::Quantized(Quantized { form, levels, scales, zeros }) => {
                let (levels, scales, zeros) = (pick(levels)?, pick(scales)?, pick(zeros)?);
                Self::Quantized(Quantized { form: *form, levels, scales, zeros })
            }
        })
    }

    /// The rows of all the parts. Parts of different forms become floats.
    pub fn join(parts: &[&Self]) -> Result<Self> {
        if let Some(parts) = Self::of_one_form(parts) {
            return Quantized::join(&parts).map(Self::Quantized);
        }
        let mut floats = parts.iter().map(|part| part.floats()).collect::<Result<Vec<_>>>()?;
        if floats.iter().any(|part| part.dtype() != floats[0].dtype()) {
            floats = floats.iter().map(|part| part.to_dtype(DType::F32)).collect::<Result<_>>()?;
        }
        Tensor::cat(&floats, 0).map(Self::Floats)
    }

    /// `None` unless all are quantised alike.
    pub fn of_one_form<'a>(parts: &[&'a Self]) -> Option<Vec<&'a Quantized>> {
        let form = parts.first()?.quantized()?.form;
        parts.iter().map(|part| part.quantized().filter(|part| part.form == form)).collect()
    }
}

impl Quantized {
    pub fn new(form: Form, inputs: usize, levels: Vec<u8>, grids: &[Grid]) -> Result<Self> {
        let outputs = levels.len() / inputs;
        let by_group = |part: fn(&Grid) -> f32| {
            Tensor::from_iter(grids.iter().map(part), &Device::Cpu)?
                .reshape((outputs, inputs / GROUP))
        };
        Ok(Self {
            form,
            levels: Tensor::from_vec(levels, (outputs, inputs), &Device::Cpu)?,
            scales: by_group(|grid| grid.scale)?,
            zeros: by_group(|grid| grid.zero)?,
        })
    }

    /// The parts must have one form.
    pub fn join(parts: &[&Self]) -> Result<Self> {
        let join = |each: fn(&Self) -> &Tensor| {
            Tensor::cat(&Vec::from_iter(parts.iter().map(|part| each(part))), 0)
        };
        Ok(Self {
            form: parts[0].form,
            levels: join(|part| &part.levels)?,
            scales: join(|part| &part.scales)?,
            zeros: join(|part| &part.zeros)?,
        })
    }

    fn floats(&self) -> Result<Tensor> {
        let levels = self.levels.flatten_all()?.to_vec1::<u8>()?;
        let scales = self.scales.flatten_all()?.to_vec1::<f32>()?;
        let zeros = self.zeros.flatten_all()?.to_vec1::<f32>()?;
        let mut values = Vec::with_capacity(levels.len());
        for ((levels, scale), zero) in levels.chunks(GROUP).zip(scales).zip(zeros) {
            values.extend(levels.iter().map(|&level| (f32::from(level) - zero) * scale));
        }
        if self.form.is_transformed {
            values.as_chunks_mut().0.iter_mut().for_each(transform::undo);
        }
        Tensor::from_vec(values, self.levels.shape(), &Device::Cpu)
    }
}

impl From<Tensor> for Weight {
    fn from(matrix: Tensor) -> Self {
        Self::Floats(matrix)
    }
}
