//! A device, with the memory that kernels write to.

use std::sync::{Mutex, MutexGuard};

use bytemuck::Pod;
use candle_core::{CpuStorage, DType, Device, Result, Shape, Storage, Tensor, bail};

use super::launch::{Address, Gemm, Launch, NULL};
use crate::kernels::Pending;

pub type Replay = Box<dyn Fn() -> Result<()> + Send>;

/// One stream of a GPU. Work runs in the order that it is queued, and so do frees.
pub trait Driver: Send + Sync + 'static {
    fn device(&self) -> &Device;

    /// How many thread blocks of this kernel the whole device runs at the same time.
    fn thread_blocks_at_once(&self, kernel: &str, threads: u32) -> Result<usize>;

    /// A tensor whose contents are not initialised.
    fn allocate(&self, len: usize, dtype: DType) -> Result<Tensor>;

    /// The address at which the tensor's storage starts, ignoring any offset of a view.
    fn base_address(&self, tensor: &Tensor) -> Result<Address>;

    /// # Safety
    /// `args` must be the kernel's struct, and all that it makes the kernel touch must be live.
    unsafe fn launch(&self, kernel: &str, grid: [u32; 3], threads: u32, args: &[u8]) -> Result<()>;

    /// # Safety
    /// The three matrices must be live, and as large as `gemm` says.
    unsafe fn multiply(&self, gemm: Gemm, dtype: DType) -> Result<()>;

    /// Records what `work` queues, in place of running it.
    ///
    /// # Safety
    /// All the memory that `work` touches must outlive the replays.
    unsafe fn record(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Replay>;

    /// Queues a copy to the device. `bytes` may change as soon as this returns.
    ///
    /// # Safety
    /// `to` must be live, and as long as `bytes`.
    unsafe fn write(&self, to: Address, bytes: &[u8]) -> Result<()>;

    /// Copies from the device. The result waits for the work queued so far, and not for any queued
    /// later.
    ///
    /// # Safety
    /// `len` bytes at `from` must stay live until the result has been waited for, or dropped.
    unsafe fn read(&self, from: Address, len: usize) -> Result<Pending<Vec<u8>>>;
}

/// The storage of a tensor in host memory.
pub fn host_bytes(storage: &Storage) -> Result<&[u8]> {
    Ok(match storage {
        Storage::Cpu(CpuStorage::U8(values)) => values,
        Storage::Cpu(CpuStorage::U32(values)) => bytemuck::cast_slice(values),
        Storage::Cpu(CpuStorage::BF16(values)) => bytemuck::cast_slice(values),
        Storage::Cpu(CpuStorage::F16(values)) => bytemuck::cast_slice(values),
        Storage::Cpu(CpuStorage::F32(values)) => bytemuck::cast_slice(values),
        _ => bail!("no CUDA kernel reads {:?} on {:?}", storage.dtype(), storage.device()),
    })
}

pub struct Gpu {
    pub driver: Box<dyn Driver>,
    pub dtype: DType,
    /// Set while a graph is measured or recorded.
    arena: Mutex<Option<Arena>>,
}

/// Hands out parts of one allocation in turn, so that a graph's addresses stay valid. Each array
/// has an entry for the 16-bit type, and then one for f32.
#[derive(Clone, Default)]
pub struct Arena {
    /// With `None`, outputs are allocated as usual, and the arena only adds up their sizes.
    pub stores: Option<[Tensor; 2]>,
    pub used: [usize; 2],
}

/// In elements. cuBLAS picks slower kernels for matrices that are aligned to under 256 bytes.
const ALIGNMENT: usize = 128;

impl Gpu {
    pub fn new(driver: impl Driver, dtype: DType) -> Self {
        Self { driver: Box::new(driver), dtype, arena: Mutex::default() }
    }

    /// A tensor for a kernel to fill.
    pub fn output(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        let shape = shape.into();
        let len = shape.elem_count();
        let which = usize::from(dtype == DType::F32);
        if let Some(Arena { stores, used }) = &mut *self.arena() {
            let start = used[which];
            used[which] += len.next_multiple_of(ALIGNMENT);
            if let Some(stores) = stores {
                return stores[which].narrow(0, start, len)?.reshape(shape);
            }
        }
        self.driver.allocate(len, dtype)?.reshape(shape)
    }

    /// Takes `work`'s outputs from `arena`, and returns how much of it they took.
    pub fn within<T>(
        &self,
        arena: Arena,
        work: impl FnOnce() -> Result<T>,
    ) -> Result<(T, [usize; 2])> {
        *self.arena() = Some(arena);
        let result = work();
        let used = self.arena().take().map(|arena| arena.used).unwrap_or_default();
        Ok((result?, used))
    }

    fn arena(&self) -> MutexGuard<'_, Option<Arena>> {
        self.arena.lock().expect("no kernel runs after one has panicked")
    }

    /// Uploads a weight, and converts it to the kernels' type on the device, which is much faster
    /// than on the host.
    pub fn place(&self, tensor: &Tensor) -> Result<Tensor> {
        self.upload_tensor(tensor)?.to_dtype(self.dtype)
    }

    /// Uploads `items` as a tensor of 32-bit words.
    pub fn upload<T: Pod>(&self, items: &[T]) -> Result<Tensor> {
        let words = self.driver.allocate(size_of_val(items) / size_of::<u32>(), DType::U32)?;
        self.write(&words, bytemuck::cast_slice(items))?;
        Ok(words)
    }

    /// For a view, only the view's own values are copied, and not the rest of its storage.
    pub fn upload_tensor(&self, host: &Tensor) -> Result<Tensor> {
        let host = host.contiguous()?;
        let (storage, layout) = host.storage_and_layout();
        let start = layout.start_offset() * host.dtype().size_in_bytes();
        let copy = self.driver.allocate(host.elem_count(), host.dtype())?;
        self.write(&copy, &host_bytes(&storage)?[start..][..byte_len(&host)])?;
        copy.reshape(host.shape())
    }

    /// Overwrites the start of `tensor`.
    pub fn write(&self, tensor: &Tensor, bytes: &[u8]) -> Result<()> {
        if bytes.len() > byte_len(tensor) {
            bail!("{} bytes do not fit {tensor:?}", bytes.len());
        }
        // SAFETY: the tensor is live, and has room.
        unsafe { self.driver.write(self.address(tensor)?, bytes) }
    }

    pub fn download(&self, tensor: &Tensor) -> Result<Pending<Tensor>> {
        let tensor = tensor.contiguous()?;
        // SAFETY: the result keeps the tensor.
        let bytes = unsafe { self.driver.read(self.address(&tensor)?, byte_len(&tensor))? };
        Ok(Box::new(move || {
            Tensor::from_raw_buffer(&bytes()?, tensor.dtype(), tensor.dims(), &Device::Cpu)
        }))
    }

    pub fn address(&self, tensor: &Tensor) -> Result<Address> {
        if !tensor.is_contiguous() {
            bail!("a CUDA kernel needs contiguous values, not {tensor:?}");
        }
        let offset = tensor.layout().start_offset() * tensor.dtype().size_in_bytes();
        Ok(self.driver.base_address(tensor)? + offset as u64)
    }

    /// As `address`, but fails unless the tensor has this size and the kernels' type.
    pub fn matrix(&self, tensor: &Tensor, rows: usize, width: usize) -> Result<Address> {
        if tensor.dims() != [rows, width] || tensor.dtype() != self.dtype {
            bail!("a CUDA kernel needs {rows} x {width} {:?} values, not {tensor:?}", self.dtype);
        }
        self.address(tensor)
    }

    pub fn optional(&self, tensor: &Option<Tensor>) -> Result<Address> {
        tensor.as_ref().map_or(Ok(NULL), |tensor| self.address(tensor))
    }

    pub fn thread_blocks_at_once<Args>(&self, launch: &Launch<Args>) -> Result<usize> {
        self.driver.thread_blocks_at_once(&self.full_name(launch.kernel), launch.threads as u32)
    }

    /// # Safety
    /// All that `launch` makes its kernel touch must be live.
    pub unsafe fn run<Args: Pod>(
        &self,
        Launch { kernel, grid, threads, args }: Launch<Args>,
    ) -> Result<()> {
        let name = self.full_name(kernel);
        let grid = grid.map(|size| size as u32);
        // SAFETY: a `Launch` pairs each kernel with its struct. The caller vouches for the rest.
        unsafe { self.driver.launch(&name, grid, threads as u32, bytemuck::bytes_of(&args)) }
    }

    /// Each kernel is compiled once for each type.
    fn full_name(&self, kernel: &str) -> String {
        format!("{kernel}_{}", self.dtype.as_str())
    }
}

fn byte_len(tensor: &Tensor) -> usize {
    tensor.elem_count() * tensor.dtype().size_in_bytes()
}
