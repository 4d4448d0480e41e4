//! A stand-in for a GPU. Its memory is the host's, and its kernels are the real ones' source,
//! compiled with `shim.h`.

mod traffic;

use std::path::Path;
use std::process::Command;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, Mutex};

use candle_core::{DType, Device, Error, Result, Tensor, bail};
use libloading::Library;

use super::gpu::{Driver, Replay, host_bytes};
use super::launch::{Address, Gemm};
use crate::kernels::Pending;
use traffic::Meter;
pub use traffic::Traffic;

/// An environment variable with the path of compiled kernels to load, in place of a plain build.
pub const LIBRARY_VARIABLE: &str = "EMULATED_KERNELS";

/// The shim's threads and shared memory are static, so one kernel runs at a time.
static KERNELS: LazyLock<Mutex<Library>> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    let path = std::env::var_os(LIBRARY_VARIABLE)
        .map_or_else(|| compile(folder.path(), &[], None), Into::into);
    // SAFETY: loading it only initialises the shim's own variables.
    Mutex::new(unsafe { Library::new(path) }.unwrap())
});

/// Builds the kernels in `folder`. `planted` adds a bug, by replacing its first text in their
/// source with its second.
pub fn compile(folder: &Path, flags: &[&str], planted: Option<(&str, &str)>) -> std::path::PathBuf {
    let mut is_planted = planted.is_none();
    for part in ["device", "emulator"] {
        std::fs::create_dir(folder.join(part)).unwrap();
        let sources = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/kernels/cuda").join(part);
        for file in sources.read_dir().unwrap().map(|file| file.unwrap()) {
            let mut source = std::fs::read_to_string(file.path()).unwrap();
            if let Some((right, wrong)) = planted.filter(|(right, _)| source.contains(right)) {
                source = source.replace(right, wrong);
                is_planted = true;
            }
            std::fs::write(folder.join(part).join(file.file_name()), source).unwrap();
        }
    }
    assert!(is_planted, "the source has no {planted:?}");
    let build = "-x c++ -std=c++17 -O2 -march=native -fno-strict-aliasing -shared -fPIC -Wall -Werror -Wno-unknown-pragmas device/kernels.cu -o kernels.so";
    let status =
        Command::new("c++").args(build.split(' ')).args(flags).current_dir(folder).status();
    assert!(status.expect("the emulator needs a C++ compiler").success());
    folder.join("kernels.so")
}

type Work = Box<dyn Fn() -> Result<()> + Send>;

#[derive(Clone, Default)]
pub struct Emulator {
    /// Kernels whose names have this prefix fail to load.
    pub missing: Option<&'static str>,
    /// Kernels whose names have this prefix do nothing.
    pub idle: Option<&'static str>,
    /// Replays do nothing.
    pub idle_graphs: bool,
    /// Reports room for only one thread block at a time. Attention is then never split, and so
    /// rounds alike in any batch.
    pub is_serial: bool,
    /// Once set, waiting for tokens fails, as it does after a fault.
    pub faulted: Arc<AtomicBool>,
    pub meter: Arc<Mutex<Meter>>,
    pub recording: Arc<Mutex<Option<Vec<Work>>>>,
}

impl Emulator {
    pub fn take_traffic(&self) -> Traffic {
        std::mem::take(&mut self.meter.lock().unwrap().traffic)
    }

    fn queue(&self, work: Work) -> Result<()> {
        match &mut *self.recording.lock().unwrap() {
            Some(recorded) => recorded.push(work),
            None => {
                self.meter.lock().unwrap().launch();
                work()?;
            }
        }
        Ok(())
    }
}

impl Driver for Emulator {
    fn device(&self) -> &Device {
        &Device::Cpu
    }

    /// A low number, so that small tests run attention both split and whole.
    fn thread_blocks_at_once(&self, _: &str, _: u32) -> Result<usize> {
        Ok(if self.is_serial { 1 } else { 9 })
    }

    /// Fills the tensor with NaNs, so that reading what was never written shows.
    fn allocate(&self, len: usize, dtype: DType) -> Result<Tensor> {
        assert!(self.recording.lock().unwrap().is_none(), "a graph allocates");
        assert!(len > 0, "CUDA cannot allocate nothing");
        Tensor::from_raw_buffer(
            &vec![0xff; len * dtype.size_in_bytes()],
            dtype,
            &[len],
            &Device::Cpu,
        )
    }

    fn base_address(&self, tensor: &Tensor) -> Result<Address> {
        Ok(host_bytes(&tensor.storage_and_layout().0)?.as_ptr() as Address)
    }

    unsafe fn launch(&self, kernel: &str, grid: [u32; 3], threads: u32, args: &[u8]) -> Result<()> {
        type Entry = unsafe extern "C" fn(&[u32; 3], u32, *const u64, usize);
        let is = |prefix: Option<&str>| prefix.is_some_and(|prefix| kernel.starts_with(prefix));
        if is(self.missing) {
            bail!("{kernel} is not found");
        } else if is(self.idle) {
            return Ok(());
        }
        let kernel = kernel.to_owned();
        let args = bytemuck::pod_collect_to_vec::<u8, u64>(args);
        self.queue(Box::new(move || {
            let kernels = KERNELS.lock().unwrap();
            // SAFETY: the shim gives every kernel this signature. The caller vouches for `args`.
            unsafe {
                kernels.get::<Entry>(kernel.as_bytes()).map_err(Error::msg)?(
                    &grid,
                    threads,
                    args.as_ptr(),
                    8 * args.len(),
                )
            };
            Ok(())
        }))
    }

    unsafe fn multiply(&self, Gemm { a, b, c, m, n, k }: Gemm, dtype: DType) -> Result<()> {
        self.queue(Box::new(move || {
            // A column-major matrix of `columns` has them as a tensor's rows.
            let read = |address: Address, columns: usize| {
                // SAFETY: the caller vouches for the matrices.
                let bytes =
                    unsafe { std::slice::from_raw_parts(address as *const u8, 2 * k * columns) };
                Tensor::from_raw_buffer(bytes, dtype, &[columns, k], &Device::Cpu)?
                    .to_dtype(DType::F64)
            };
            // In f64, the order of the sums cannot show, so a row does not depend on its batch.
            let product = read(b, n)?.matmul(&read(a, m)?.t()?)?.to_dtype(dtype)?;
            // SAFETY: as above.
            product.write_bytes(&mut unsafe {
                std::slice::from_raw_parts_mut(c as *mut u8, 2 * m * n)
            })
        }))
    }

    unsafe fn record(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Replay> {
        *self.recording.lock().unwrap() = Some(Vec::new());
        let worked = work();
        let mut recorded = self.recording.lock().unwrap().take().unwrap();
        worked?;
        recorded.retain(|_| !self.idle_graphs);
        let meter = self.meter.clone();
        Ok(Box::new(move || {
            meter.lock().unwrap().replay();
            recorded.iter().try_for_each(|work| work())
        }))
    }

    unsafe fn write(&self, to: Address, bytes: &[u8]) -> Result<()> {
        assert!(self.recording.lock().unwrap().is_none(), "a graph uploads");
        self.meter.lock().unwrap().traffic.bytes_up += bytes.len();
        // SAFETY: the caller vouches for the address.
        unsafe { std::slice::from_raw_parts_mut(to as *mut u8, bytes.len()) }
            .copy_from_slice(bytes);
        Ok(())
    }

    /// The copy is made only when the result is waited for, which is as late as a GPU may make it,
    /// so that overwriting the source too soon shows.
    unsafe fn read(&self, from: Address, len: usize) -> Result<Pending<Vec<u8>>> {
        let place = self.meter.lock().unwrap().start_read(len);
        let Self { faulted, meter, .. } = self.clone();
        Ok(Box::new(move || {
            meter.lock().unwrap().finish_read(place);
            if faulted.load(Relaxed) {
                bail!("an illegal memory access");
            }
            // SAFETY: the caller vouches for the address.
            Ok(unsafe { std::slice::from_raw_parts(from as *const u8, len) }.to_vec())
        }))
    }
}
