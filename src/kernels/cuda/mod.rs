//! Tuned kernels for NVIDIA GPUs, in bf16 and f16 with f32 sums.
//!
//! The kernels are in `device/`, and products of floats go to cuBLAS. All that touches a real GPU is behind
//! [`Driver`], so the tests run everything else, the kernels' source included, on an emulator.

mod attention;
mod cache;
#[cfg(test)]
pub mod emulator;
mod gpu;
mod graphs;
#[cfg(feature = "cuda")]
pub mod hardware;
mod launch;
mod matrix;
mod plan;
mod recurrence;
mod requirements;
mod rows;
mod sampler;
#[cfg(feature = "cuda")]
mod staging;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use candle_core::{DType, Device, Result, Tensor};

use super::{
    CacheShape, Gate, Kernels, KvCache, Linear, Lookup, Norm, NormWeights, Pending, PixelValues,
    Projection, Recurrence, RecurrenceWeights, Sampler, WindowAttention,
};
use gpu::{Driver, Gpu};

pub fn kernels(driver: impl Driver, dtype: DType) -> Arc<dyn Kernels> {
    Arc::new(Cuda(Arc::new(Gpu::new(driver, dtype))))
}

struct Cuda(Arc<Gpu>);

impl Kernels for Cuda {
    fn name(&self) -> &'static str {
        "cuda"
    }

    fn device(&self) -> &Device {
        self.0.driver.device()
    }

    fn storage_dtype(&self) -> DType {
        self.0.dtype
    }

    fn activation_dtype(&self) -> DType {
        self.0.dtype
    }

    /// A GPU of today multiplies over a hundred rows in the time that it takes to read the weights.
    fn spare_rows(&self) -> usize {
        64
    }

    fn upload(&self, tensor: &Tensor) -> Result<Tensor> {
        self.0.upload_tensor(tensor)
    }

    fn download(&self, tensor: &Tensor) -> Result<Pending<Tensor>> {
        self.0.download(tensor)
    }

    /// The bytes go up as they are, so the host does no arithmetic and sends a quarter as much.
    fn normalize_pixels(&self, pixels: &[u8], table: &PixelValues) -> Result<Tensor> {
        let bytes = self.upload(&Tensor::from_slice(pixels, ((), 3), &Device::Cpu)?)?;
        let table = self.upload(&Tensor::new(table.as_flattened(), &Device::Cpu)?)?;
        let channel_starts = self.0.upload(&[0u32, 256, 512])?;
        let indices = bytes.to_dtype(DType::U32)?.broadcast_add(&channel_starts)?;
        table.index_select(&indices.flatten_all()?, 0)?.reshape(bytes.shape())
    }

    fn linear(&self, weights: Projection) -> Result<Box<dyn Linear>> {
        Ok(Box::new(rows::Product::new(self.0.clone(), weights)?))
    }

    fn norm(&self, weights: NormWeights) -> Result<Box<dyn Norm>> {
        Ok(Box::new(rows::RowNorm::new(self.0.clone(), weights)?))
    }

    fn window_attention(&self, heads: usize, head_dim: usize) -> Result<Box<dyn WindowAttention>> {
        let heads = attention::Heads { queries: heads, keys: heads, head_dim };
        Ok(Box::new(attention::Windows { gpu: self.0.clone(), heads }))
    }

    fn recurrence(&self, weights: RecurrenceWeights) -> Result<Box<dyn Recurrence>> {
        Ok(Box::new(recurrence::BlockScan::new(self.0.clone(), &weights)?))
    }

    fn gate(&self) -> Box<dyn Gate> {
        Box::new(rows::RowGate(self.0.clone()))
    }

    fn lookup(&self) -> Box<dyn Lookup> {
        Box::new(rows::RowLookup(self.0.clone()))
    }

    fn kv_cache(&self, shape: CacheShape, heads: usize, blocks: usize) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(cache::PagedCache::new(self.0.clone(), shape, heads, blocks)?))
    }

    fn sampler(&self, _: usize) -> Result<Box<dyn Sampler>> {
        Ok(Box::new(sampler::DeviceSampler(self.0.clone())))
    }
}
