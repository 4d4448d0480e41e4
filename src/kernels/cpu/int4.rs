//! Products with [quantised](Quantized) weights of four bits. The microkernel spreads them to bytes
//! in its registers, and adds up one group at a time. Each group of the inputs is rounded to bytes,
//! with a step of its own.

use std::marker::PhantomData;
use std::sync::Arc;

use bytemuck::{AnyBitPattern, Zeroable};
use candle_core::Result;
use half::f16;

use super::int8::{ROUND, larger, transform_row};
use super::layout::{Line, SIDE};
use super::linear::{PackedLinear, Panels};
use super::memory::values;
use super::microkernel::{Operands, PREFETCH_BYTES};
use super::multiplier::{Multiplier, Scale, Scratch};
use super::paths::IntegerPath;
use super::pool::Pool;
use super::vector::Vector;
use crate::kernels::{Bits, Form, GROUP, Linear, Projection, Quantized, Weight};

const HIGHEST_INPUT: u8 = 127;

// Where sums have 16 bits, each takes half of a group's products.
const _: () = assert!(GROUP / 2 * HIGHEST_INPUT as usize * 15 <= i16::MAX as usize);

/// `None` unless all the weights are in four bits, and of one form.
pub fn linear<I: IntegerPath<Nibbles<B>>, B: Bytes<I::Vector>>(
    path: I,
    pool: &Arc<Pool>,
    weights: &Projection,
) -> Result<Option<Box<dyn Linear>>> {
    let pack = |weight: &Weight, panels: Panels<Int4<I, B, false>>| {
        pack_weights(pool, weight.quantized().expect("all of them are"), panels)
    };
    Ok(match weights.quantized().map(|parts| parts[0].form) {
        Some(Form { bits: Bits::Four, is_transformed: true }) => {
            Some(Box::new(PackedLinear::<Int4<I, B, true>>::new(path, pool, weights, pack)?))
        }
        Some(Form { bits: Bits::Four, is_transformed: false }) => {
            Some(Box::new(PackedLinear::<Int4<I, B, false>>::new(path, pool, weights, pack)?))
        }
        _ => None,
    })
}

/// One group of weights for each of [`SIDE`] outputs.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
pub struct GroupOfWeights {
    /// A word holds eight levels of one output: four in its low nibbles, and the next four above them.
    levels: [[u32; SIDE]; GROUP / 8],
    scales: [f16; SIDE],
    zeros: [f16; SIDE],
}

#[derive(Clone, Copy, AnyBitPattern)]
#[repr(C)]
pub struct GroupOfInputs {
    levels: [i8; GROUP],
    /// Times the weights' zero, this is what their levels added too much.
    negated_sum: f32,
    step: f32,
}

/// Operands that multiply bytes.
pub trait Bytes<V: Vector>: Operands<V> + 'static {
    /// # Safety
    /// The CPU must have the instructions of `V`.
    unsafe fn floats(sums: V) -> V;
}

pub struct Nibbles<B>(PhantomData<B>);

impl<V: Vector, B: Bytes<V>> Operands<V> for Nibbles<B> {
    type Left = GroupOfInputs;
    type Right = GroupOfWeights;
    const STEPS: usize = GROUP / 8;
    const PASSES: usize = 2;
    const DRAINS: bool = true;
    const IS_UNROLLED: bool = true;

    #[inline(always)]
    unsafe fn load(groups: *const u8, pass: usize) -> V {
        // SAFETY: passed on to the caller.
        unsafe { groups.cast::<V>().read().nibbles(pass == 1) }
    }

    #[inline(always)]
    unsafe fn dot(sum: V, left: V, right: V) -> V {
        // SAFETY: passed on to the caller.
        unsafe { B::dot(sum, left, right) }
    }

    #[inline(always)]
    unsafe fn start(_: &GroupOfInputs) -> V {
        // SAFETY: passed on to the caller.
        unsafe { V::splat(0.0) }
    }

    #[inline(always)]
    unsafe fn factors(weights: &GroupOfWeights, first: usize) -> [V; 2] {
        let (scales, zeros) = (weights.scales[first..].as_ptr(), weights.zeros[first..].as_ptr());
        if first == 0 {
            V::prefetch(scales.wrapping_byte_add(PREFETCH_BYTES).cast());
            V::prefetch(zeros.wrapping_byte_add(PREFETCH_BYTES).cast());
        }
        // SAFETY: the caller has the instructions, and asks for a whole register of columns.
        unsafe { [V::load_f16(scales.cast()), V::load_f16(zeros.cast())] }
    }

    #[inline(always)]
    unsafe fn drain(total: V, sum: V, inputs: &GroupOfInputs, [scales, zeros]: [V; 2]) -> V {
        // SAFETY: passed on to the caller.
        unsafe {
            let centred = B::floats(sum).mul_add(zeros, V::splat(inputs.negated_sum));
            // Adding −0 changes nothing, so this compiles to a plain product.
            total.mul_add(V::splat(-0.0).mul_add(centred, scales), V::splat(inputs.step))
        }
    }
}

struct Int4<I, B, const IS_TRANSFORMED: bool>(PhantomData<(I, B)>);

impl<I: IntegerPath<Nibbles<B>>, B: Bytes<I::Vector>, const IS_TRANSFORMED: bool> Multiplier
    for Int4<I, B, IS_TRANSFORMED>
{
    const DEPTH: usize = GROUP;
    type Set = I;
    type Inputs = GroupOfInputs;
    type Weights = GroupOfWeights;

    #[inline(always)]
    fn pack_inputs(
        path: I,
        left: &mut [GroupOfInputs],
        rows: usize,
        row: usize,
        values: &[f32],
        pieces: &mut Scratch,
    ) -> Scale {
        let values = if IS_TRANSFORMED {
            transform_row(path, values, pieces);
            bytemuck::cast_slice(pieces)
        } else {
            values
        };
        for (index, group) in values.as_chunks().0.iter().enumerate() {
            // Or the compiler would vectorise across the groups.
            left[index * rows + row] = round_inputs(std::hint::black_box(group));
        }
        Scale::default()
    }

    #[inline(always)]
    fn product(
        path: I,
        (left, _): (&[GroupOfInputs], &[Scale]),
        (right, _): (&[GroupOfWeights], &Line<f32>),
        sums: &mut [Line<f32>],
    ) {
        path.multiply(left, right, sums);
    }
}

#[inline(always)]
fn round_inputs(values: &[f32; GROUP]) -> GroupOfInputs {
    let mut largest = 0.0;
    for value in values {
        largest = larger(largest, value.abs());
    }
    let step = largest / f32::from(HIGHEST_INPUT);
    let factor = step.max(1e-30).recip();
    let (mut levels, mut sum) = ([0; GROUP], 0);
    for (level, value) in levels.iter_mut().zip(values) {
        *level = value.mul_add(factor, ROUND).to_bits() as i8;
        sum += i32::from(*level);
    }
    GroupOfInputs { levels, negated_sum: -sum as f32, step }
}

fn pack_weights(
    pool: &Pool,
    weights: &Quantized,
    panels: Vec<(&mut [GroupOfWeights], &mut Line<f32>)>,
) -> Result<()> {
    let (outputs, groups) = weights.scales.dims2()?;
    let [levels, scales, zeros] =
        [&weights.levels, &weights.scales, &weights.zeros].map(|part| part.contiguous());
    let (levels, scales, zeros) = (levels?, scales?, zeros?);
    let (levels, scales, zeros) = (&*values::<u8>(&levels)?, &*values(&scales)?, &*values(&zeros)?);
    pool.run_each(panels.into_iter().enumerate(), |(index, (panel, _))| {
        for (column, output) in (index * SIDE..outputs).take(SIDE).enumerate() {
            for (packed, group) in panel.iter_mut().zip(output * groups..) {
                let (quads, _) = levels[group * GROUP..][..GROUP].as_chunks();
                for (words, &[low, high]) in packed.levels.iter_mut().zip(quads.as_chunks().0) {
                    words[column] = u32::from_le_bytes(low) | u32::from_le_bytes(high) << 4;
                }
                packed.scales[column] = f16::from_f32(scales[group]);
                packed.zeros[column] = f16::from_f32(zeros[group]);
            }
        }
    });
    Ok(())
}
