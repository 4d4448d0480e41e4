//! Pinned host memory, through which the driver uploads. A copy from ordinary memory may make the
//! host wait for the work that is queued before it.

use std::sync::Arc;

use candle_core::cuda::cudarc::driver::{
    CudaEvent, CudaStream, DriverError, PinnedHostSlice, result,
};

use super::launch::Address;

/// The buffers hold a few steps' pictures in all, so the host seldom waits for one to be free.
const BUFFERS: usize = 8;
const BUFFER_BYTES: usize = 4 << 20;

/// Buffers that are filled in turn.
pub struct Staging {
    stream: Arc<CudaStream>,
    /// The first is being filled.
    buffers: Vec<Buffer>,
    filled: usize,
}

struct Buffer {
    memory: PinnedHostSlice<u8>,
    /// Recorded after the last copy out of this buffer, so that the host can wait before refilling
    /// it.
    copied: CudaEvent,
}

impl Staging {
    pub fn new(stream: Arc<CudaStream>) -> Result<Self, DriverError> {
        let context = stream.context();
        let buffer = |_| {
            // SAFETY: each byte is written before it is read.
            let memory = unsafe { context.alloc_pinned(BUFFER_BYTES)? };
            Ok(Buffer { memory, copied: context.new_event(None)? })
        };
        let buffers = (0..BUFFERS).map(buffer).collect::<Result<_, DriverError>>()?;
        Ok(Self { stream, buffers, filled: 0 })
    }

    /// # Safety
    /// `to` must be live, and as long as `bytes`.
    pub unsafe fn write(&mut self, to: Address, bytes: &[u8]) -> Result<(), DriverError> {
        self.stream.context().bind_to_thread()?;
        for (address, piece) in (to..).step_by(BUFFER_BYTES).zip(bytes.chunks(BUFFER_BYTES)) {
            if self.filled + piece.len() > BUFFER_BYTES {
                self.take_next_buffer()?;
            }
            let staged = &mut self.buffers[0].memory.as_mut_slice()?[self.filled..][..piece.len()];
            staged.copy_from_slice(piece);
            // SAFETY: the caller vouches for the address, and `staged` stays as it is until its
            // buffer's event has passed.
            unsafe { result::memcpy_htod_async(address, staged, self.stream.cu_stream())? };
            self.filled += piece.len();
        }
        Ok(())
    }

    fn take_next_buffer(&mut self) -> Result<(), DriverError> {
        self.buffers[0].copied.record(&self.stream)?;
        self.buffers.rotate_left(1);
        self.filled = 0;
        self.buffers[0].copied.synchronize()
    }
}

impl Drop for Staging {
    /// Queued copies may still read the buffers.
    fn drop(&mut self) {
        let _ = self.stream.synchronize();
    }
}
