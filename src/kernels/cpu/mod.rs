//! Tuned kernels for x86-64 and 64-bit ARM.
//!
//! Weights and cached keys and values share one packed [`layout`], so that a single
//! [`microkernel`] does the arithmetic of both products and attention. A [`Path`] picks its
//! instructions. Everything around it is plain Rust, which the compiler vectorises inside
//! `vectorized`. Activations stay in f32. In [`int8`], products run the same microkernel over
//! integers, and the decoder's attention is as in bf16. Its weights may then come in [`int4`].

#[cfg(target_arch = "aarch64")]
mod arm;
mod attention;
mod cache;
mod int4;
mod int8;
mod layout;
mod linear;
mod math;
mod memory;
mod microkernel;
mod multiplier;
mod norm;
mod paths;
mod pool;
mod recurrence;
#[cfg(test)]
mod tests;
mod vector;
mod windows;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::sync::Arc;

use candle_core::{DType, Device, Result, WithDType};

use super::{
    Arithmetic, CacheShape, Kernels, KvCache, Linear, Norm, NormWeights, Projection, Recurrence,
    RecurrenceWeights, WindowAttention,
};
#[cfg(target_arch = "aarch64")]
use arm as architecture;
use linear::PackedLinear;
use multiplier::Packer;
use paths::{InstructionSet, Path};
use pool::Pool;
#[cfg(target_arch = "x86_64")]
use x86 as architecture;

/// The kernels that this CPU can run at `arithmetic`, fastest first.
pub fn available(
    arithmetic: Arithmetic,
    threads: usize,
) -> Result<impl Iterator<Item = Arc<dyn Kernels>>> {
    let pool = Arc::new(Pool::new(threads)?);
    let paths = architecture::candidates(&pool);
    Ok(paths.into_iter().flatten().filter(move |kernels| kernels.arithmetic() == arithmetic))
}

/// `M` does the products with weights and any int8 attention, and `P` all else.
struct Tuned<P, M: Packer = P> {
    name: &'static str,
    path: P,
    product_set: M::Set,
    pool: Arc<Pool>,
}

impl<P: Path, M: Packer> Tuned<P, M> {
    fn detect(name: &'static str, pool: &Arc<Pool>) -> Option<Arc<dyn Kernels>> {
        Some(Arc::new(Self {
            name,
            path: P::detect()?,
            product_set: M::Set::detect()?,
            pool: pool.clone(),
        }))
    }
}

impl<P: Path, M: Packer> Kernels for Tuned<P, M> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn arithmetic(&self) -> Arithmetic {
        M::ARITHMETIC
    }

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn storage_dtype(&self) -> DType {
        P::Right::DTYPE
    }

    fn activation_dtype(&self) -> DType {
        DType::F32
    }

    fn spare_rows(&self) -> usize {
        6
    }

    fn linear(&self, weights: Projection) -> Result<Box<dyn Linear>> {
        match M::of_nibbles(self.product_set, &self.pool, &weights)? {
            Some(linear) => Ok(linear),
            None => {
                Ok(Box::new(PackedLinear::<M>::of_floats(self.product_set, &self.pool, &weights)?))
            }
        }
    }

    fn norm(&self, weights: NormWeights) -> Result<Box<dyn Norm>> {
        Ok(Box::new(norm::RowNorm::new(self.path, self.pool.clone(), weights)?))
    }

    fn window_attention(&self, heads: usize, head_dim: usize) -> Result<Box<dyn WindowAttention>> {
        let pool = self.pool.clone();
        // A head of less than `int8::DEPTH` would be padded, and gain nothing from int8.
        if M::HAS_STEP_FOR_EACH_PIECE && head_dim >= int8::DEPTH {
            let set = self.product_set;
            return Ok(Box::new(int8::Int8Windows::<M> { set, pool, heads, head_dim }));
        }
        Ok(Box::new(windows::Windows::new(self.path, pool, heads, head_dim)))
    }

    fn recurrence(&self, weights: RecurrenceWeights) -> Result<Box<dyn Recurrence>> {
        Ok(Box::new(recurrence::HeadScan::new(self.path, self.pool.clone(), weights)?))
    }

    fn kv_cache(&self, shape: CacheShape, _: usize, blocks: usize) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(cache::PackedCache::new(self.path, self.pool.clone(), shape, blocks)?))
    }
}
