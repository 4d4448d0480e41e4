//! Moves tensors between the host and a device.

use candle_core::{Device, Result, Tensor};

/// A result that a device may not have computed yet. Calling it waits.
pub type Pending<T> = Box<dyn FnOnce() -> Result<T> + Send>;

/// Use this in place of `Tensor::to_device`, which copies all the storage that a view is part of.
#[expect(clippy::disallowed_methods, reason = "the copy has a storage of its own")]
pub fn moved(tensor: &Tensor, device: &Device) -> Result<Tensor> {
    if tensor.device().same_device(device) {
        return Ok(tensor.clone());
    }
    tensor.force_contiguous()?.to_device(device)
}
