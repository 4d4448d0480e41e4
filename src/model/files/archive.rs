//! Reads tensors from one safetensors or PyTorch file, one at a time.
//!
//! Kernels keep their own packed copy of each weight. A mapping of the whole file would count
//! against the process a second time.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufReader, Read, Seek, SeekFrom};
use std::path::Path;
use std::sync::LazyLock;

use anyhow::{Context, Result, bail, ensure};
use bytemuck::Pod;
use candle_core::{Device, Tensor, WithDType};
use half::{bf16, f16};
use safetensors::Dtype;
use safetensors::tensor::Metadata;

use super::pickle;

pub struct Archive {
    /// `None` for `--random-weights`, whose tensors are noise.
    file: Option<File>,
    pub entries: HashMap<String, Entry>,
}

/// Where a tensor lies in its file. The file has been checked to be long enough.
pub struct Entry {
    pub dims: Vec<usize>,
    /// `None` for a type of PyTorch's files that we do not read.
    pub(super) dtype: Option<Dtype>,
    pub(super) start: u64,
    /// Its dimensions in the order that they are stored in, outermost first.
    pub(super) order: Vec<usize>,
}

impl Archive {
    pub fn open(path: &Path) -> Result<Self> {
        let open = || {
            let file = File::open(path)?;
            let entries = match path.extension().is_some_and(|extension| extension == "safetensors")
            {
                true => safetensors_index(&file)?,
                false => pickle::index(&file)?,
            };
            anyhow::Ok(Self { file: Some(file), entries })
        };
        open().with_context(|| format!("cannot read {}", path.display()))
    }

    pub fn of_noise(shapes: HashMap<String, Vec<usize>>) -> Self {
        let entry = |dims| Entry { dims, dtype: Some(Dtype::BF16), start: 0, order: Vec::new() };
        Self {
            file: None,
            entries: shapes.into_iter().map(|(name, dims)| (name, entry(dims))).collect(),
        }
    }

    /// The tensor, in host memory and in the type that it is stored in.
    pub fn read(&self, name: &str) -> Result<Tensor> {
        let Entry { dims, dtype, start, order } =
            self.entries.get(name).with_context(|| format!("it has no tensor `{name}`"))?;
        let Some(dtype @ (Dtype::F32 | Dtype::BF16 | Dtype::F16)) = *dtype else {
            bail!("`{name}` is quantised, where f32, bf16 or f16 is needed");
        };
        let Some(mut file) = self.file.as_ref() else { return noise(dims) };
        file.seek(SeekFrom::Start(*start))?;
        let stored: Vec<usize> = order.iter().map(|&dim| dims[dim]).collect();
        let mut back: Vec<usize> = (0..order.len()).collect();
        back.sort_by_key(|&place| order[place]);
        let read = match dtype {
            Dtype::BF16 => |file, dims| read_values(file, dims, bf16::is_finite),
            Dtype::F16 => |file, dims| read_values(file, dims, f16::is_finite),
            _ => |file, dims| read_values(file, dims, f32::is_finite),
        };
        let tensor = read(file, &stored).with_context(|| format!("cannot use `{name}`"))?;
        Ok(tensor.permute(back)?.contiguous()?)
    }

    /// The bits of a tensor that is stored as `dtype`, which has the size of `T`.
    pub fn read_bits<T: Pod>(&self, name: &str, dtype: Dtype) -> Result<Vec<T>> {
        let entry = &self.entries[name];
        let file = self.file.as_ref().filter(|_| entry.dtype == Some(dtype));
        let mut file =
            file.with_context(|| format!("`{name}` is not {dtype} in a safetensors file"))?;
        let mut values = bytemuck::zeroed_vec(entry.dims.iter().product());
        file.seek(SeekFrom::Start(entry.start))?;
        file.read_exact(bytemuck::cast_slice_mut(&mut values))?;
        Ok(values)
    }
}

fn read_values<T: WithDType + Pod>(
    mut file: &File,
    dims: &[usize],
    is_finite: impl Fn(T) -> bool,
) -> Result<Tensor> {
    let mut values = bytemuck::zeroed_vec::<T>(dims.iter().product());
    file.read_exact(bytemuck::cast_slice_mut(&mut values))?;
    // A fold has no early exit, and so vectorises.
    let are_finite = values.iter().fold(true, |all, &value| all & is_finite(value));
    ensure!(
        are_finite,
        "it holds NaN or infinite values, so the file is damaged or its training diverged"
    );
    Ok(Tensor::from_vec(values, dims, &Device::Cpu)?)
}

/// Random weights, copied in pieces from one random buffer, as drawing billions of numbers would
/// take minutes. A tensor of one dimension gets larger values, since most are a norm's scale.
fn noise(dims: &[usize]) -> Result<Tensor> {
    static STRETCH: LazyLock<Vec<bf16>> = LazyLock::new(|| {
        (0..1 << 20).map(|_| bf16::from_f32(rand::random_range(-0.03..0.03))).collect()
    });
    let count = dims.iter().product();
    let mut values = Vec::new();
    values.try_reserve_exact(count)?;
    while values.len() < count {
        let start = rand::random_range(0..STRETCH.len());
        values.extend_from_slice(&STRETCH[start..STRETCH.len().min(start + count - values.len())]);
    }
    let tensor = Tensor::from_vec(values, dims, &Device::Cpu)?;
    Ok(if dims.len() == 1 { (tensor * 20.0)? } else { tensor })
}

fn safetensors_index(mut file: &File) -> Result<HashMap<String, Entry>> {
    let file_size = file.metadata()?.len();
    ensure!(file_size >= 8, "it is cut short");
    let mut header_size = [0; 8];
    file.read_exact(&mut header_size)?;
    let header_size = u64::from_le_bytes(header_size);
    ensure!(header_size <= file_size - 8, "it is not a safetensors file");
    let index: Metadata = serde_json::from_reader(BufReader::new(file.take(header_size)))?;
    let data_start = 8 + header_size;
    ensure!(index.data_len() as u64 <= file_size - data_start, "it is cut short");
    let entries = index.tensors().into_iter().map(|(name, info)| {
        let start = data_start + info.data_offsets.0 as u64;
        let order = (0..info.shape.len()).collect();
        (name, Entry { dims: info.shape.clone(), dtype: Some(info.dtype), start, order })
    });
    Ok(entries.collect())
}
