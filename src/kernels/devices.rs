//! What each device offers.

use std::sync::Arc;

use candle_core::{DType, Device, Result};

use super::portable::Portable;
use super::{Arithmetic, Kernels};

/// A GPU's memory, in bytes.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub total: u64,
    pub free: u64,
    /// The most that this process has held. What it frees stays in its pool.
    pub ours: u64,
}

#[cfg(feature = "cuda")]
pub use super::cuda::hardware::{memory, open as open_cuda};

#[cfg(not(feature = "cuda"))]
pub fn open_cuda(_ordinal: usize) -> Result<Device> {
    Err(candle_core::Error::Msg("this build has no CUDA. Build it with --features cuda".into()))
}

#[cfg(not(feature = "cuda"))]
pub fn memory(_: &Device) -> Result<Option<Memory>> {
    Ok(None)
}

/// The tuned kernels that `device` can run at `arithmetic`, fastest first, and unchecked.
pub fn tuned(
    device: &Device,
    arithmetic: Arithmetic,
    threads: usize,
) -> Result<Vec<Arc<dyn Kernels>>> {
    match (device, arithmetic, threads) {
        #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
        (Device::Cpu, ..) => Ok(super::cpu::available(arithmetic, threads)?.collect()),
        #[cfg(feature = "cuda")]
        (Device::Cuda(gpu), Arithmetic::Float(dtype @ (DType::BF16 | DType::F16)), _) => {
            Ok(vec![super::cuda::kernels(super::cuda::hardware::Hardware::new(gpu)?, dtype)])
        }
        _ => Ok(Vec::new()),
    }
}

pub fn portable(device: Device, dtype: DType) -> Arc<dyn Kernels> {
    Arc::new(Portable { device, dtype, storage_dtype: dtype, quantizes: false })
}

/// Portable kernels with the activation type of `tuned`, so that the two can be mixed. The cache's
/// type is the same too, so that a replaced cache takes the memory that was planned.
pub fn portable_beside(tuned: &dyn Kernels) -> Arc<dyn Kernels> {
    Arc::new(Portable {
        device: tuned.device().clone(),
        dtype: tuned.activation_dtype(),
        storage_dtype: tuned.storage_dtype(),
        quantizes: false,
    })
}

pub fn portable_int8() -> Arc<dyn Kernels> {
    Arc::new(Portable {
        device: Device::Cpu,
        dtype: DType::F32,
        storage_dtype: DType::F32,
        quantizes: true,
    })
}
