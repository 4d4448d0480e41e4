//! Quantised checkpoints. A config's list of the layers that were left in floats is often wrong, so
//! each layer's tensors decide.

mod awq;
mod compressed;
mod fp8;
mod gptq;
mod parts;

use anyhow::{Context, Result, bail};
use serde::Deserialize;
use serde_json::Value;

use super::Weights;
use crate::kernels::Weight;

const SUPPORTED: &str = "The supported methods are awq, gptq, compressed-tensors and fp8. \
    Or name the model that it was made from, with --dtype int4";

#[derive(Clone)]
pub enum Format {
    Awq(awq::Awq),
    Gptq(gptq::Gptq),
    Compressed(compressed::Compressed),
    Fp8(fp8::Fp8),
}

impl Format {
    /// `None` for a checkpoint of floats. `config` is the whole of `config.json`.
    pub fn of(config: &Value) -> Result<Option<Self>> {
        let places = [
            "/quantization_config",
            "/text_config/quantization_config",
            "/compression_config",
            "/quantization",
        ];
        let mut sections = places.into_iter().filter_map(|place| config.pointer(place));
        let Some(section) = sections.find(|section| !section.is_null()) else { return Ok(None) };
        let method = section["quant_method"].as_str().unwrap_or("an unnamed method");
        let format = match &*method.to_ascii_lowercase() {
            "awq" => parse(section).and_then(awq::Awq::checked).map(Self::Awq),
            "gptq" => parse(section).and_then(gptq::Gptq::checked).map(Self::Gptq),
            "compressed-tensors" => {
                parse(section).and_then(compressed::Compressed::new).map(Self::Compressed)
            }
            "fp8" => parse(section).and_then(fp8::Fp8::checked).map(Self::Fp8),
            _ => bail!("it is quantised with {method}. {SUPPORTED}"),
        };
        format.map(Some).with_context(|| format!("its {method} quantisation is not supported"))
    }

    /// `None` if the layer was left in floats.
    pub(super) fn read(&self, layer: &Weights, inputs: usize) -> Result<Option<Weight>> {
        match self {
            Self::Awq(awq) => layer.has("qweight").then(|| awq.read(layer, inputs)),
            Self::Gptq(gptq) => layer.has("qweight").then(|| gptq.read(layer, inputs)),
            Self::Compressed(compressed) => return compressed.read(layer, inputs),
            Self::Fp8(fp8) => fp8::is_stored(layer).then(|| fp8.read(layer, inputs)),
        }
        .transpose()
    }
}

fn parse<'a, T: Deserialize<'a>>(section: &'a Value) -> Result<T> {
    Ok(serde_path_to_error::deserialize(section)?)
}
