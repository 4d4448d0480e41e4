//! How finely weights are kept, and in what type they are multiplied.

use candle_core::{DType, Result};

use super::Weight;

/// What `--dtype` chooses.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Precision {
    #[default]
    Fastest,
    Float(DType),
    /// The decoder's weights are rounded as they load.
    Rounded(Bits),
}

/// The size of a quantised weight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bits {
    Four = 4,
    Eight = 8,
}

/// The type in which kernels multiply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arithmetic {
    Float(DType),
    /// Products round their inputs to bytes, and any weights that come as floats. Only CPUs have it.
    Int8,
}

impl Precision {
    /// What the decoder's floats are rounded to. A checkpoint is quantised so that it fits, so by
    /// default none of its weights grows past a byte.
    pub fn rounding(self, is_checkpoint_quantized: bool) -> Option<Bits> {
        match self {
            Self::Fastest => is_checkpoint_quantized.then_some(Bits::Eight),
            Self::Float(_) => None,
            Self::Rounded(bits) => Some(bits),
        }
    }
}

impl Bits {
    pub fn of_count(count: u64) -> Option<Self> {
        [Self::Four, Self::Eight].into_iter().find(|&bits| bits as u64 == count)
    }

    pub fn highest_level(self) -> u8 {
        u8::MAX >> (8 - self as u8)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Four => "int4",
            Self::Eight => "int8",
        }
    }
}

impl Arithmetic {
    /// Kernels that multiply bytes round floats to eight bits in a way of their own.
    pub fn rounded(self, weight: Weight, bits: Bits) -> Result<Weight> {
        if (self, bits) == (Self::Int8, Bits::Eight) { Ok(weight) } else { weight.rounded(bits) }
    }

    /// The value of `--dtype` that gives this arithmetic with this rounding.
    pub fn name_with(self, rounding: Option<Bits>) -> &'static str {
        rounding.map_or(self.name(), Bits::name)
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Float(dtype) => dtype.as_str(),
            Self::Int8 => "int8",
        }
    }
}
