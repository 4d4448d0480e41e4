//! AWQ, in the layout that it calls GEMM.

use anyhow::{Result, ensure};
use serde::Deserialize;

use super::super::Weights;
use super::parts::{Axis, Words, assemble, floats, groups_in_order};
use crate::kernels::{Bits, Grid, Weight};

/// Where in its word each of eight neighbouring outputs is.
const PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

#[derive(Clone, Deserialize)]
pub struct Awq {
    bits: u64,
    group_size: i64,
    version: Option<String>,
    format: Option<String>,
}

impl Awq {
    pub fn checked(self) -> Result<Self> {
        ensure!(self.bits == 4, "it has {} bits, and only 4 are read", self.bits);
        for layout in self.version.iter().chain(&self.format) {
            ensure!(
                layout.eq_ignore_ascii_case("gemm"),
                "its layout is {layout}, and only gemm is read"
            );
        }
        Ok(self)
    }

    pub fn read(&self, layer: &Weights, inputs: usize) -> Result<Weight> {
        let outputs = layer.dims::<2>("qweight")?[1] * PLACES.len();
        let group_of_input = groups_in_order(inputs, self.group_size);
        let groups = group_of_input[inputs - 1] + 1;
        let levels = Words::read(layer, "qweight", [inputs, outputs], Bits::Four, Axis::Across)?;
        let zeros = Words::read(layer, "qzeros", [groups, outputs], Bits::Four, Axis::Across)?;
        let scales = floats(layer, "scales", &[groups, outputs])?;
        let place = |output: usize| output / 8 * 8 + PLACES[output % 8];
        let level = |output, input| levels.at(input, place(output));
        let grid = |output, group| Grid {
            scale: scales[group * outputs + output],
            zero: zeros.at(group, place(output)).into(),
        };
        assemble(Bits::Four, outputs, &group_of_input, level, grid)
    }
}
