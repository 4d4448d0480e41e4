//! compressed-tensors, with integers or eight-bit floats. Its scales for activations and for the KV
//! cache are not needed, since those stay finer here.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use safetensors::Dtype;
use serde::Deserialize;
use serde_json::Value;

use super::super::Weights;
use super::fp8;
use super::parts::{Axis, Scales, Words, assemble, bits_of, listed_groups, supported_bits};
use crate::kernels::{Bits, Grid, Weight};

const LAYOUTS: [&str; 4] =
    ["pack-quantized", "int-quantized", "float-quantized", "naive-quantized"];

#[derive(Deserialize)]
pub struct Config {
    format: String,
    #[serde(default)]
    config_groups: BTreeMap<String, Scheme>,
    #[serde(default)]
    transform_config: Value,
    #[serde(default)]
    sparsity_config: Value,
}

#[derive(Deserialize)]
struct Scheme {
    format: Option<String>,
    weights: Option<WeightScheme>,
}

#[derive(Deserialize)]
struct WeightScheme {
    num_bits: u64,
    symmetric: Option<bool>,
    group_size: Option<i64>,
    /// A list, or text such as `128x128`.
    #[serde(default)]
    block_structure: Value,
}

#[derive(Clone)]
pub struct Compressed {
    blocks: Vec<[usize; 2]>,
    /// Whether every layer must have zeros.
    is_asymmetric: bool,
}

impl Compressed {
    pub fn new(config: Config) -> Result<Self> {
        let has_transforms = config.transform_config.as_object().is_some_and(|all| !all.is_empty());
        ensure!(!has_transforms, "it has transforms of its activations");
        let sparsity = config.sparsity_config["format"].as_str().unwrap_or("dense");
        ensure!(sparsity == "dense", "it is sparse, as {sparsity}");
        let mut compressed = Self { blocks: Vec::new(), is_asymmetric: true };
        for Scheme { format, weights } in config.config_groups.values() {
            let Some(weights) = weights else { continue };
            let layout = format.as_ref().unwrap_or(&config.format);
            ensure!(
                LAYOUTS.contains(&&**layout),
                "its layout is {layout}, and only {} are read",
                LAYOUTS.join(", ")
            );
            supported_bits(weights.num_bits)?;
            let group = weights.group_size.and_then(|size| Some([1, size.try_into().ok()?]));
            let block: Option<[usize; 2]> = match weights.block_structure.as_str() {
                Some(text) => serde_json::from_str(&format!("[{}]", text.replace('x', ",")))?,
                None => Deserialize::deserialize(&weights.block_structure)?,
            };
            compressed.blocks.extend(block.or(group));
            compressed.is_asymmetric &= weights.symmetric == Some(false);
        }
        Ok(compressed)
    }

    pub fn read(&self, layer: &Weights, inputs: usize) -> Result<Option<Weight>> {
        if layer.has("weight_packed") {
            self.read_packed(layer, inputs).map(Some)
        } else if fp8::is_stored(layer) {
            fp8::read(layer, "weight_scale", inputs, &self.blocks).map(Some)
        } else if layer.entry("weight")?.dtype == Some(Dtype::I8) {
            self.read_bytes(layer, inputs).map(Some)
        } else {
            Ok(None)
        }
    }

    /// Levels and zeros are stored with half of their range added.
    fn read_packed(&self, layer: &Weights, inputs: usize) -> Result<Weight> {
        let [outputs, words] = layer.dims("weight_packed")?;
        let bits = bits_of(inputs, words)?;
        if layer.entry("weight_shape").is_ok_and(|entry| entry.dtype == Some(Dtype::I64)) {
            let shape = layer.bits::<u64>("weight_shape", Dtype::I64, &[2])?;
            ensure!(
                shape == [outputs as u64, inputs as u64],
                "its `weight_shape` is {shape:?}, where [{outputs}, {inputs}] would fit the rest"
            );
        }
        let levels = Words::read(layer, "weight_packed", [outputs, inputs], bits, Axis::Across)?;
        let scales = self.scales(layer, outputs, inputs)?;
        let zeros = || {
            Words::read(layer, "weight_zero_point", [scales.rows, scales.groups], bits, Axis::Down)
        };
        let zeros = self.has_zeros(layer).then(zeros).transpose()?;
        let middle = bits.highest_level() / 2 + 1;
        let grid = |output, group| Grid {
            scale: scales.at(output, group),
            zero: zeros.as_ref().map_or(middle, |zeros| zeros.at(scales.row(output), group)).into(),
        };
        assemble(
            bits,
            outputs,
            &scales.group_of_input,
            |output, input| levels.at(output, input),
            grid,
        )
    }

    fn read_bytes(&self, layer: &Weights, inputs: usize) -> Result<Weight> {
        let [outputs, _] = layer.dims("weight")?;
        let levels = layer.bits::<i8>("weight", Dtype::I8, &[outputs, inputs])?;
        let scales = self.scales(layer, outputs, inputs)?;
        let zeros =
            || layer.bits::<i8>("weight_zero_point", Dtype::I8, &layer.entry("weight_scale")?.dims);
        let zeros = self.has_zeros(layer).then(zeros).transpose()?;
        let unsigned = |level: i8| level.wrapping_sub(i8::MIN) as u8;
        let grid = |output, group| Grid {
            scale: scales.at(output, group),
            zero: unsigned(
                zeros.as_ref().map_or(0, |zeros| zeros[scales.row(output) * scales.groups + group]),
            )
            .into(),
        };
        let level = |output, input| unsigned(levels[output * inputs + input]);
        assemble(Bits::Eight, outputs, &scales.group_of_input, level, grid)
    }

    fn has_zeros(&self, layer: &Weights) -> bool {
        self.is_asymmetric || layer.has("weight_zero_point")
    }

    fn scales(&self, layer: &Weights, outputs: usize, inputs: usize) -> Result<Scales> {
        let mut scales = Scales::read(layer, "weight_scale", [outputs, inputs], &self.blocks)?;
        if layer.has("weight_g_idx") {
            scales.group_of_input = listed_groups(layer, "weight_g_idx", inputs, scales.groups)?;
        }
        Ok(scales)
    }
}
