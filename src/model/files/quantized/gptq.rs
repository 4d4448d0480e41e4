//! GPTQ, in both of its versions.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::super::Weights;
use super::parts::{
    Axis, Words, assemble, bits_of, floats, groups_in_order, listed_groups, supported_bits,
};
use crate::kernels::{Grid, Weight};

#[derive(Clone, Deserialize)]
pub struct Gptq {
    bits: u64,
    group_size: i64,
    #[serde(default)]
    desc_act: bool,
    checkpoint_format: Option<String>,
    format: Option<String>,
}

impl Gptq {
    pub fn checked(self) -> Result<Self> {
        supported_bits(self.bits)?;
        let layout = self.layout();
        ensure!(
            ["gptq", "gptq_v2"].contains(&&*layout),
            "its layout is {layout}, and only gptq and gptq_v2 are read"
        );
        Ok(self)
    }

    fn layout(&self) -> String {
        self.checkpoint_format
            .as_deref()
            .or(self.format.as_deref())
            .unwrap_or("gptq")
            .to_ascii_lowercase()
    }

    pub fn read(&self, layer: &Weights, inputs: usize) -> Result<Weight> {
        let [words, outputs] = layer.dims("qweight")?;
        let bits = bits_of(inputs, words)?;
        let (group_of_input, groups) = if layer.has("g_idx") || self.desc_act {
            let [groups, _] = layer.dims("scales")?;
            (listed_groups(layer, "g_idx", inputs, groups)?, groups)
        } else {
            let in_order = groups_in_order(inputs, self.group_size);
            let groups = in_order[inputs - 1] + 1;
            (in_order, groups)
        };
        let levels = Words::read(layer, "qweight", [inputs, outputs], bits, Axis::Down)?;
        let zeros = Words::read(layer, "qzeros", [groups, outputs], bits, Axis::Across)?;
        let scales = floats(layer, "scales", &[groups, outputs])?;
        // The first version stores each zero less one.
        let missing = f32::from(self.layout() == "gptq");
        let grid = |output, group| Grid {
            scale: scales[group * outputs + output],
            zero: f32::from(zeros.at(group, output)) + missing,
        };
        assemble(bits, outputs, &group_of_input, |output, input| levels.at(input, output), grid)
    }
}
