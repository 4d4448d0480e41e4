//! What every format is read with.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use rayon::prelude::*;
use safetensors::Dtype;

use super::super::Weights;
use crate::kernels::{Bits, Form, GROUP, Grid, Quantized, Weight};

pub fn supported_bits(count: u64) -> Result<Bits> {
    Bits::of_count(count).with_context(|| format!("it has {count} bits, and only 4 and 8 are read"))
}

/// The bits of a layer that packs this many inputs into this many words. They may differ by layer.
pub fn bits_of(inputs: usize, words: usize) -> Result<Bits> {
    let fits = |&bits: &Bits| (inputs * bits as usize).div_ceil(32) == words;
    let fitting = [Bits::Four, Bits::Eight].into_iter().find(fits);
    fitting.with_context(|| format!("{words} words do not hold {inputs} weights of 4 or 8 bits"))
}

/// The group of each input, where a size below 1 stands for all of them.
pub fn groups_in_order(inputs: usize, size: i64) -> Vec<usize> {
    let size = usize::try_from(size).ok().filter(|&size| size > 0).unwrap_or(inputs);
    (0..inputs).map(|input| input / size).collect()
}

/// The group of each input, from the tensor that lists them.
pub fn listed_groups(
    layer: &Weights,
    name: &str,
    inputs: usize,
    count: usize,
) -> Result<Vec<usize>> {
    let groups = layer.bits::<u32>(name, Dtype::I32, &[inputs])?;
    ensure!(
        groups.iter().all(|&group| (group as usize) < count),
        "its `{name}` names a group that it lacks"
    );
    Ok(groups.into_iter().map(|group| group as usize).collect())
}

/// A matrix of levels, several to a word, from its lowest bits up.
pub struct Words {
    words: Vec<u32>,
    columns: usize,
    bits: Bits,
    axis: Axis,
}

/// The direction in which a word's levels are neighbours.
#[derive(Clone, Copy)]
pub enum Axis {
    Down,
    Across,
}

impl Words {
    /// `rows` and `columns` count levels.
    pub fn read(
        layer: &Weights,
        name: &str,
        [rows, columns]: [usize; 2],
        bits: Bits,
        axis: Axis,
    ) -> Result<Self> {
        let packed = |levels: usize| (levels * bits as usize).div_ceil(32);
        let dims = match axis {
            Axis::Down => [packed(rows), columns],
            Axis::Across => [rows, packed(columns)],
        };
        Ok(Self { words: layer.bits(name, Dtype::I32, &dims)?, columns: dims[1], bits, axis })
    }

    #[inline]
    pub fn at(&self, row: usize, column: usize) -> u8 {
        let bits = self.bits as usize;
        let (index, bit) = match self.axis {
            Axis::Down => (row * bits / 32 * self.columns + column, row * bits),
            Axis::Across => (row * self.columns + column * bits / 32, column * bits),
        };
        (self.words[index] >> (bit % 32)) as u8 & self.bits.highest_level()
    }
}

pub fn floats(layer: &Weights, name: &str, dims: &[usize]) -> Result<Vec<f32>> {
    Ok(layer.get(name, dims)?.flatten_all()?.to_dtype(DType::F32)?.to_vec1()?)
}

/// A scale for the whole matrix, or for each row, group or block of it.
pub struct Scales {
    values: Vec<f32>,
    pub rows: usize,
    pub groups: usize,
    /// How many outputs share a row of scales.
    height: usize,
    pub group_of_input: Vec<usize>,
}

impl Scales {
    /// `blocks` are the heights and widths that the config gives. A last block may be smaller, so
    /// their number alone does not tell their size.
    pub fn read(
        layer: &Weights,
        name: &str,
        [outputs, inputs]: [usize; 2],
        blocks: &[[usize; 2]],
    ) -> Result<Self> {
        let dims = &layer.entry(name)?.dims;
        let [rows, groups] = match dims[..] {
            [] => [1, 1],
            [rows] => [rows, 1],
            [rows, groups] => [rows, groups],
            _ => [0, 0],
        };
        let fits = |&[height, width]: &[usize; 2]| {
            height.min(width) > 0
                && [outputs.div_ceil(height), inputs.div_ceil(width)] == [rows, groups]
        };
        let known = blocks.iter().copied().chain([[1, inputs], [outputs, inputs]]);
        let [height, width] = known.filter(fits).min().with_context(|| {
            format!("its `{name}` is {dims:?}, which does not fit {outputs} x {inputs} weights")
        })?;
        Ok(Self {
            height,
            group_of_input: groups_in_order(inputs, width as i64),
            values: floats(layer, name, dims)?,
            rows,
            groups,
        })
    }

    pub fn row(&self, output: usize) -> usize {
        output / self.height
    }

    pub fn at(&self, output: usize, group: usize) -> f32 {
        self.values[self.row(output) * self.groups + group]
    }
}

/// `level` takes an output and an input, and `grid` an output and a group. Groups that are not runs
/// of whole [`GROUP`]s, as after GPTQ's reordering, give floats.
pub fn assemble(
    bits: Bits,
    outputs: usize,
    group_of_input: &[usize],
    level: impl Fn(usize, usize) -> u8 + Sync,
    grid: impl Fn(usize, usize) -> Grid + Sync,
) -> Result<Weight> {
    let inputs = group_of_input.len();
    let is_one_group = |run: &[usize]| run == [run[0]; GROUP];
    if !group_of_input.chunks(GROUP).all(is_one_group) {
        return of_floats(outputs, inputs, |output, input| {
            let Grid { scale, zero } = grid(output, group_of_input[input]);
            (f32::from(level(output, input)) - zero) * scale
        });
    }
    let grids =
        table(outputs, inputs / GROUP, |output, run| grid(output, group_of_input[run * GROUP]));
    let form = Form { bits, is_transformed: false };
    Ok(Weight::Quantized(Quantized::new(form, inputs, table(outputs, inputs, level), &grids)?))
}

pub fn of_floats(
    outputs: usize,
    inputs: usize,
    weight: impl Fn(usize, usize) -> f32 + Sync,
) -> Result<Weight> {
    Ok(Tensor::from_vec(table(outputs, inputs, weight), (outputs, inputs), &Device::Cpu)?.into())
}

fn table<T: Clone + Default + Send>(
    rows: usize,
    columns: usize,
    at: impl Fn(usize, usize) -> T + Sync,
) -> Vec<T> {
    let mut table = vec![T::default(); rows * columns];
    table.par_chunks_mut(columns).enumerate().for_each(|(row, values)| {
        values.iter_mut().enumerate().for_each(|(column, value)| *value = at(row, column));
    });
    table
}
