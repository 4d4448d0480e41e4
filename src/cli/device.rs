//! The flags that choose a device and its kernels.

use std::num::NonZeroU16;

use anyhow::Result;
use candle_core::DType;
use clap::ValueEnum;

use crate::executor::{DeviceChoice, Placement};
use crate::kernels::{Bits, Precision};

#[derive(Clone, clap::Args)]
pub struct DeviceArgs {
    /// auto, cpu, cuda or cuda:N
    #[arg(long, env = "PTI_DEVICE", default_value = "auto")]
    device: DeviceChoice,

    /// The type of the weights and the KV cache
    #[arg(long, env = "PTI_DTYPE", default_value = "auto")]
    dtype: DTypeChoice,

    /// Threads of the tuned CPU kernels [default: one for each core, within a container's quota]
    #[arg(long, env = "PTI_THREADS")]
    threads: Option<NonZeroU16>,
}

impl DeviceArgs {
    pub fn in_f32(&self) -> Self {
        Self { dtype: DTypeChoice::F32, ..*self }
    }

    /// Takes the type of this name in place of `auto`.
    pub fn or_dtype(&self, name: Option<&str>) -> Self {
        let named = name.and_then(|name| DTypeChoice::from_str(name, true).ok());
        match (self.dtype, named) {
            (DTypeChoice::Auto, Some(dtype)) => Self { dtype, ..*self },
            _ => self.clone(),
        }
    }

    pub fn placement(&self) -> Result<Placement> {
        Ok(Placement { device: self.device, precision: self.precision(), threads: self.threads()? })
    }

    fn precision(&self) -> Precision {
        match self.dtype {
            DTypeChoice::Auto => Precision::Fastest,
            DTypeChoice::F32 => Precision::Float(DType::F32),
            DTypeChoice::Bf16 => Precision::Float(DType::BF16),
            DTypeChoice::F16 => Precision::Float(DType::F16),
            DTypeChoice::Int8 => Precision::Rounded(Bits::Eight),
            DTypeChoice::Int4 => Precision::Rounded(Bits::Four),
        }
    }

    fn threads(&self) -> Result<usize> {
        Ok(match self.threads {
            Some(threads) => threads.get().into(),
            None => std::thread::available_parallelism()?.get(),
        })
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum DTypeChoice {
    /// int8 on most CPUs, and bf16 on a GPU. A quantised checkpoint stays quantised
    Auto,
    F32,
    Bf16,
    F16,
    /// Weights are rounded to eight bits as they load
    Int8,
    /// The decoder's weights are rounded to four bits: the least memory, and a little less exact
    Int4,
}
