//! Which device and kernels run a model, and the defaults that suit each kind of device.

use std::collections::BTreeSet;
use std::str::FromStr;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Device};

use crate::kernels::check::Guard;
use crate::kernels::{self, Arithmetic, Kernels, Precision};

/// With no type asked for, a device takes the first of these that it has tuned kernels for.
const FASTEST_FIRST: [Arithmetic; 2] = [Arithmetic::Int8, Arithmetic::Float(DType::BF16)];

/// The defaults for one kind of device.
pub struct Profile {
    pub name: &'static str,
    pub step_tokens: usize,
    pub step_tiles: usize,
    /// The numbers of clients that `pti bench` times by default, from idle to full.
    pub client_counts: &'static [usize],
    /// The type in which candle's own operations are fastest.
    portable_dtype: DType,
    /// How rounded weights are multiplied.
    rounded: Arithmetic,
}

const CPU: Profile = Profile {
    name: "cpu",
    step_tokens: 256,
    step_tiles: 1,
    client_counts: &[1, 8],
    portable_dtype: DType::F32,
    rounded: Arithmetic::Int8,
};

const CUDA: Profile = Profile {
    name: "cuda",
    step_tokens: 2048,
    step_tiles: 16,
    client_counts: &[1, 8, 64],
    portable_dtype: DType::BF16,
    rounded: Arithmetic::Float(DType::BF16),
};

impl Profile {
    pub fn of(device: &Device) -> Result<&'static Self> {
        match device {
            Device::Cpu => Ok(&CPU),
            Device::Cuda(_) => Ok(&CUDA),
            Device::Metal(_) => bail!("Metal is not supported"),
        }
    }
}

#[derive(Clone, Copy)]
pub enum DeviceChoice {
    Auto,
    Cpu,
    Cuda(usize),
}

impl FromStr for DeviceChoice {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => (text.strip_prefix("cuda:").and_then(|index| index.parse().ok()))
                .map(Self::Cuda)
                .ok_or("it must be auto, cpu, cuda or cuda:N"),
        }
    }
}

/// Where and in what type the user wants a model to run.
pub struct Placement {
    pub device: DeviceChoice,
    pub precision: Precision,
    pub threads: usize,
}

impl Placement {
    pub fn open(&self) -> Result<Device> {
        let cuda = |index| {
            kernels::open_cuda(index).with_context(|| format!("cannot open CUDA device {index}"))
        };
        match self.device {
            DeviceChoice::Auto if cfg!(feature = "cuda") => Ok(cuda(0).unwrap_or_else(|error| {
                tracing::warn!("using the CPU: {error:#}");
                Device::Cpu
            })),
            DeviceChoice::Auto | DeviceChoice::Cpu => Ok(Device::Cpu),
            DeviceChoice::Cuda(index) => cuda(index),
        }
    }

    /// `None` if the fastest is wanted.
    pub fn arithmetic(&self, device: &Device) -> Result<Option<Arithmetic>> {
        Ok(match self.precision {
            Precision::Fastest => None,
            Precision::Float(dtype) => Some(Arithmetic::Float(dtype)),
            Precision::Rounded(_) => Some(Profile::of(device)?.rounded),
        })
    }

    /// `name` is the value of `--kernels`. Tuned kernels are checked as the model loads.
    pub fn kernels(&self, name: &str) -> Result<Arc<dyn Kernels>> {
        let device = self.open()?;
        let profile = Profile::of(&device)?;
        let wanted = self.arithmetic(&device)?;
        if name != "portable" {
            let candidates = wanted.as_ref().map_or(&FASTEST_FIRST[..], std::slice::from_ref);
            let mut tuned = Vec::new();
            for &arithmetic in candidates {
                tuned.extend(kernels::tuned(&device, arithmetic, self.threads)?);
            }
            if let Some(chosen) =
                tuned.iter().find(|kernels| name == "auto" || name == kernels.name())
            {
                return Ok(Arc::new(Guard::new(chosen.clone())));
            }
            let names =
                BTreeSet::from_iter(tuned.iter().map(|kernels| kernels.name()).chain(["portable"]));
            ensure!(
                name == "auto",
                "this device has no {name} kernels for {}. It has: {}",
                Vec::from_iter(candidates.iter().map(|arithmetic| arithmetic.name())).join(" or "),
                Vec::from_iter(names).join(", ")
            );
        }
        Ok(match wanted {
            Some(Arithmetic::Int8) => kernels::portable_int8(),
            Some(Arithmetic::Float(dtype)) => kernels::portable(device, dtype),
            None => kernels::portable(device, profile.portable_dtype),
        })
    }
}
