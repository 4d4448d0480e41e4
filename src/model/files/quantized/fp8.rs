//! Weights of eight-bit floats, with a scale for each block. They are no grid of levels, so they
//! are read as floats.

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use safetensors::Dtype;
use serde::Deserialize;

use super::super::Weights;
use super::parts::{Scales, of_floats};
use crate::kernels::Weight;

#[derive(Clone, Deserialize)]
pub struct Fp8 {
    fmt: Option<String>,
    weight_block_size: Option<[usize; 2]>,
}

impl Fp8 {
    pub fn checked(self) -> Result<Self> {
        let kind = self.fmt.as_deref().unwrap_or("e4m3");
        ensure!(kind == "e4m3", "its floats are {kind}, and only e4m3 is read");
        Ok(self)
    }

    pub fn read(&self, layer: &Weights, inputs: usize) -> Result<Weight> {
        // Despite its name, that scale multiplies.
        let name = if layer.has("weight_scale") { "weight_scale" } else { "weight_scale_inv" };
        read(layer, name, inputs, self.weight_block_size.as_slice())
    }
}

pub fn is_stored(layer: &Weights) -> bool {
    layer.entry("weight").is_ok_and(|entry| entry.dtype == Some(Dtype::F8_E4M3))
}

pub fn read(layer: &Weights, scales: &str, inputs: usize, blocks: &[[usize; 2]]) -> Result<Weight> {
    let [outputs, _] = layer.dims("weight")?;
    let bytes = layer.bits::<u8>("weight", Dtype::F8_E4M3, &[outputs, inputs])?;
    let scales = Scales::read(layer, scales, [outputs, inputs], blocks)?;
    let every_byte = Vec::from_iter(0..=u8::MAX);
    let values = Tensor::from_raw_buffer(&every_byte, DType::F8E4M3, &[256], &Device::Cpu)?;
    let values = values.to_dtype(DType::F32)?.to_vec1::<f32>()?;
    let value = |byte: u8| values[usize::from(byte)];
    ensure!(
        !bytes.iter().any(|&byte| value(byte).is_nan()),
        "it holds NaN, so the file is damaged"
    );
    of_floats(outputs, inputs, |output, input| {
        value(bytes[output * inputs + input]) * scales.at(output, scales.group_of_input[input])
    })
}
