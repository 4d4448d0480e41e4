//! The driver of a real GPU. The emulator runs all but this file and `staging`.

use std::collections::HashMap;
use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex};

use candle_core::cuda::cudarc::cublas::{self, CudaBlas};
use candle_core::cuda::cudarc::driver::{
    CudaContext, CudaFunction, CudaGraph, CudaModule, CudaSlice, CudaStream, DevicePtr,
    DriverError, result, sys,
};
use candle_core::cuda::cudarc::nvrtc::Ptx;
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, DType, Device, Result, Storage, Tensor, bail};

use super::gpu::{Driver, Replay};
use super::launch::{Address, Gemm};
use super::requirements;
use super::staging::Staging;
use crate::kernels::{Memory, Pending};

const KERNELS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/kernels.fatbin"));

/// What NVIDIA recommends for Hopper. Given a workspace, cuBLAS allocates nothing in a graph.
const WORKSPACE_BYTES: usize = 32 << 20;

/// Opens a GPU with one stream, which every thread uses.
pub fn open(ordinal: usize) -> Result<Device> {
    let mut driver = 0;
    // SAFETY: it writes one integer.
    unsafe { sys::cuDriverGetVersion(&raw mut driver).result().w()? };
    requirements::check_driver(driver as u32, sys::CUDA_VERSION)?;
    requirements::check_capability(CudaContext::new(ordinal).w()?.compute_capability().w()?)?;
    // The default stream cannot be recorded.
    let device = Device::new_cuda_with_stream(ordinal)?;
    let gpu = device.as_cuda_device()?;
    // SAFETY: tensors are used on this stream alone, except in downloads, which wait for it.
    unsafe { gpu.disable_event_tracking() };
    // After a fault, closing candle's library handles would panic and hide the fault's message.
    std::mem::forget(device.clone());
    // Otherwise the pool returns its memory at every wait, and maps it again in every step.
    let mut keep = u64::MAX;
    let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
    if let Some(pool) = pool(gpu)? {
        // SAFETY: this attribute is a u64.
        unsafe { result::mem_pool::set_attribute(pool, attribute, (&raw mut keep).cast()).w()? };
    }
    Ok(device)
}

/// Where tensors are allocated, if the GPU has pools.
fn pool(gpu: &CudaDevice) -> Result<Option<sys::CUmemoryPool>> {
    let context = gpu.cuda_stream().context().clone();
    context.bind_to_thread().w()?;
    // SAFETY: the context keeps its device open.
    let pool = || unsafe { result::device::get_mem_pool(context.cu_device()) };
    context.has_async_alloc().then(pool).transpose().w()
}

/// `None` for a CPU.
pub fn memory(device: &Device) -> Result<Option<Memory>> {
    let Device::Cuda(gpu) = device else { return Ok(None) };
    device.synchronize()?;
    let (free, total) = gpu.cuda_stream().context().mem_get_info().w()?;
    let mut ours = (total - free) as u64;
    if let Some(pool) = pool(gpu)? {
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
        // SAFETY: this attribute is a u64.
        unsafe { result::mem_pool::get_attribute(pool, attribute, (&raw mut ours).cast()).w()? };
    }
    Ok(Some(Memory { total: total as u64, free: free as u64, ours }))
}

pub struct Hardware {
    device: Device,
    stream: Arc<CudaStream>,
    staging: Mutex<Staging>,
    /// Downloads use this stream, so that they do not wait for the steps queued after them.
    side_stream: Arc<CudaStream>,
    multiprocessors: usize,
    /// An error in loading is kept, so that each kernel fails its check and is replaced.
    module: std::result::Result<Arc<CudaModule>, DriverError>,
    functions: Mutex<HashMap<String, CudaFunction>>,
    /// Never closed, as that panics after a fault.
    blas: ManuallyDrop<CudaBlas>,
    _workspace: CudaSlice<u8>,
}

impl Hardware {
    pub fn new(gpu: &CudaDevice) -> Result<Self> {
        let stream = gpu.cuda_stream();
        let context = stream.context();
        let blas = CudaBlas::new(stream.clone()).w()?;
        let workspace = stream.alloc_zeros::<u8>(WORKSPACE_BYTES).w()?;
        let address = workspace.device_ptr(&stream).0 as *mut c_void;
        let f32_sums = cublas::sys::cublasMath_t::CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION;
        // SAFETY: the handle is open, and is not used once the workspace is dropped.
        unsafe {
            cublas::sys::cublasSetWorkspace_v2(*blas.handle(), address, WORKSPACE_BYTES)
                .result()
                .w()?;
            cublas::sys::cublasSetMathMode(*blas.handle(), f32_sums).result().w()?;
        }
        let count = sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT;
        Ok(Self {
            device: Device::Cuda(gpu.clone()),
            staging: Mutex::new(Staging::new(stream.clone()).w()?),
            side_stream: context.new_stream().w()?,
            multiprocessors: context.attribute(count).w()? as usize,
            module: context.load_module(Ptx::from_binary(KERNELS.into())),
            functions: Mutex::default(),
            blas: ManuallyDrop::new(blas),
            _workspace: workspace,
            stream,
        })
    }

    fn function(&self, name: &str) -> Result<CudaFunction> {
        let mut functions = self.functions.lock().expect("no kernel runs after one has panicked");
        if !functions.contains_key(name) {
            functions.insert(name.into(), self.module.clone().w()?.load_function(name).w()?);
        }
        Ok(functions[name].clone())
    }
}

struct OwnedGraph(CudaGraph);

// SAFETY: CUDA forbids only using a graph from two threads at once, and this is not `Sync`.
unsafe impl Send for OwnedGraph {}

impl OwnedGraph {
    fn launch(&self) -> Result<()> {
        self.0.launch().w()
    }
}

impl Driver for Hardware {
    fn device(&self) -> &Device {
        &self.device
    }

    fn thread_blocks_at_once(&self, kernel: &str, threads: u32) -> Result<usize> {
        let function = self.function(kernel)?;
        self.stream.context().bind_to_thread().w()?;
        let each = function.occupancy_max_active_blocks_per_multiprocessor(threads, 0, None).w()?;
        Ok(each as usize * self.multiprocessors)
    }

    fn allocate(&self, len: usize, dtype: DType) -> Result<Tensor> {
        // SAFETY: any bits in device memory are valid numbers.
        unsafe { Tensor::empty(len, dtype, &self.device) }
    }

    fn base_address(&self, tensor: &Tensor) -> Result<Address> {
        let (storage, _) = tensor.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else { bail!("{tensor:?} is not on the GPU") };
        Ok(match &storage.slice {
            CudaStorageSlice::BF16(slice) => slice.device_ptr(&self.stream).0,
            CudaStorageSlice::F16(slice) => slice.device_ptr(&self.stream).0,
            CudaStorageSlice::F32(slice) => slice.device_ptr(&self.stream).0,
            CudaStorageSlice::U8(slice) => slice.device_ptr(&self.stream).0,
            CudaStorageSlice::U32(slice) => slice.device_ptr(&self.stream).0,
            _ => bail!("no CUDA kernel reads {tensor:?}"),
        })
    }

    unsafe fn launch(&self, kernel: &str, grid: [u32; 3], threads: u32, args: &[u8]) -> Result<()> {
        let function = self.function(kernel)?.cu_function();
        let stream = self.stream.cu_stream();
        self.stream.context().bind_to_thread().w()?;
        let parameters = &mut [args.as_ptr().cast_mut().cast()];
        // SAFETY: the driver only copies `args`, and the caller vouches for them.
        unsafe {
            result::launch_kernel(function, grid.into(), (threads, 1, 1), 0, stream, parameters).w()
        }
    }

    unsafe fn multiply(&self, Gemm { a, b, c, m, n, k }: Gemm, dtype: DType) -> Result<()> {
        use cublas::sys::{cublasComputeType_t, cublasGemmAlgo_t, cublasOperation_t, cudaDataType};
        let kind = match dtype {
            DType::BF16 => cudaDataType::CUDA_R_16BF,
            _ => cudaDataType::CUDA_R_16F,
        };
        let [m, n, k] = [m, n, k].map(|size| size as i32);
        let one = 1f32;
        let zero = 0f32;
        self.stream.context().bind_to_thread().w()?;
        // SAFETY: the caller vouches for the matrices, and f32 sums take f32 factors.
        unsafe {
            cublas::result::gemm_ex(
                *self.blas.handle(),
                cublasOperation_t::CUBLAS_OP_T,
                cublasOperation_t::CUBLAS_OP_N,
                m,
                n,
                k,
                (&raw const one).cast(),
                a as *const c_void,
                kind,
                k,
                b as *const c_void,
                kind,
                k,
                (&raw const zero).cast(),
                c as *mut c_void,
                kind,
                m,
                cublasComputeType_t::CUBLAS_COMPUTE_32F,
                cublasGemmAlgo_t::CUBLAS_GEMM_DEFAULT,
            )
            .w()
        }
    }

    unsafe fn record(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Replay> {
        self.stream.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED).w()?;
        // The recording has to end even if the work fails.
        let worked = work();
        let graph = self.stream.end_capture(sys::CUgraphInstantiate_flags_enum(0));
        worked?;
        let Some(graph) = graph.w()?.map(OwnedGraph) else { bail!("the graph is empty") };
        Ok(Box::new(move || graph.launch()))
    }

    unsafe fn write(&self, to: Address, bytes: &[u8]) -> Result<()> {
        let mut staging = self.staging.lock().expect("no kernel runs after one has panicked");
        // SAFETY: passed on to the caller.
        unsafe { staging.write(to, bytes).w() }
    }

    unsafe fn read(&self, from: Address, len: usize) -> Result<Pending<Vec<u8>>> {
        let computed = self.stream.record_event(None).w()?;
        let side = self.side_stream.clone();
        Ok(Box::new(move || {
            let mut bytes = vec![0u8; len];
            computed.synchronize().w()?;
            // SAFETY: the caller vouches for the source, and the copy ends before `bytes` moves.
            unsafe { result::memcpy_dtoh_async(&mut bytes, from, side.cu_stream()).w()? };
            side.synchronize().w()?;
            Ok(bytes)
        }))
    }
}
