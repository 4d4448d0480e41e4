//! Products of bytes on a CPU with no VNNI, at two instructions each.
//!
//! `vpmaddubsw` gives 16-bit results, and widening each one would double the work. So a piece of
//! 64 values is added up in 16 bits. Each half of a word takes two bytes of every four, which is
//! 32 products. Two limits make sure that no sum is wrong:
//!
//! - An input's level is within ±64, so one instruction's two products cannot saturate.
//! - On each side, the 32 levels that are summed in one half form a vector of limited length. Their
//!   dot product is at most the product of those lengths, which fits 16 bits.
//!
//! To make up for the coarser levels, each piece of the inputs has a step of its own.

use std::sync::Arc;

use bytemuck::AnyBitPattern;
use candle_core::Result;

use super::super::int4::{self, Bytes, Nibbles};
use super::super::int8::{
    DEPTH, Levels, Piece, ROUND, Slab, WEIGHT_OFFSET, larger, set_column, transform_row,
};
use super::super::layout::{Line, SIDE, each_line};
use super::super::microkernel::Operands;
use super::super::multiplier::{Multiplier, Packer, Scale, Scratch};
use super::super::paths::{InstructionSet, IntegerPath};
use super::super::pool::Pool;
use super::vector::Halves;
use crate::kernels::{Arithmetic, Linear, Projection};

/// What one side's levels stay within.
struct Limits {
    level: f32,
    length: f32,
}

const INPUTS: Limits = Limits { level: 64.0, length: 150.0 };
const WEIGHTS: Limits = Limits { level: 127.0, length: 218.0 };
const _: () = assert!(INPUTS.length * WEIGHTS.length <= i16::MAX as f32);

impl Limits {
    /// The finest step that keeps a piece within these limits.
    #[inline(always)]
    fn step(&self, set: impl InstructionSet, piece: &Piece) -> f32 {
        // Rounding 32 values makes their vector longer by at most half the root of 32.
        const ROUNDING: f32 = 2.83;
        // Values this small have squares that f32 cannot hold.
        const FINEST: f32 = 1e-18;
        let [first, second] = piece.squares(set);
        let for_length = first.max(second).sqrt() * (self.length - ROUNDING).recip();
        let for_level = piece.largest(set) * self.level.recip();
        larger(for_level, for_length.max(FINEST))
    }
}

/// One piece of a row of inputs.
#[derive(Clone, Copy, AnyBitPattern)]
#[repr(C)]
pub struct ScaledLevels {
    levels: Levels,
    /// What each half's sum begins at, to cancel the weights' offset. The sum may wrap around on
    /// its way, and still ends right.
    starts: [i16; 2],
    step: f32,
}

pub struct Pairs;

impl<V: Halves> Operands<V> for Pairs {
    type Left = ScaledLevels;
    type Right = Slab;
    const DRAINS: bool = true;
    const IS_UNROLLED: bool = V::WORDS == 8;

    #[inline(always)]
    unsafe fn dot(sum: V, left: V, right: V) -> V {
        // SAFETY: passed on to the caller.
        unsafe { sum.dot_halves(left, right) }
    }

    #[inline(always)]
    unsafe fn start(left: &ScaledLevels) -> V {
        // SAFETY: passed on to the caller.
        unsafe { V::splat(bytemuck::cast(left.starts)) }
    }

    #[inline(always)]
    unsafe fn drain(total: V, sum: V, left: &ScaledLevels, _: [V; 2]) -> V {
        // SAFETY: passed on to the caller.
        unsafe { total.mul_add(sum.join_halves(), V::splat(left.step)) }
    }
}

impl<V: Halves> Bytes<V> for Pairs {
    #[inline(always)]
    unsafe fn floats(sums: V) -> V {
        // SAFETY: passed on to the caller.
        unsafe { sums.join_halves() }
    }
}

#[derive(Clone, Copy)]
pub struct ShortSums<I>(I);

impl<I: IntegerPath<Pairs, Vector: Halves>> Multiplier for ShortSums<I> {
    const DEPTH: usize = DEPTH;
    type Set = I;
    type Inputs = ScaledLevels;
    type Weights = Slab;

    #[inline(always)]
    fn pack_inputs(
        path: I,
        left: &mut [ScaledLevels],
        rows: usize,
        row: usize,
        values: &[f32],
        pieces: &mut Scratch,
    ) -> Scale {
        transform_row(path, values, pieces);
        // In one loop, each piece's long chain of dependent instructions would leave the CPU idle.
        for (index, piece) in pieces.iter().enumerate() {
            left[index * rows + row].step = INPUTS.step(path, piece);
        }
        for (index, piece) in pieces.iter().enumerate() {
            let packed = &mut left[index * rows + row];
            let (levels, sums) = piece.levels(path, packed.step);
            let start = |sum: f32| sum.mul_add(-f32::from(WEIGHT_OFFSET), ROUND).to_bits() as i16;
            (packed.levels, packed.starts) = (levels, sums.map(start));
        }
        Scale::default()
    }

    #[inline(always)]
    fn product(
        path: I,
        (left, _): (&[ScaledLevels], &[Scale]),
        (right, &Line(steps)): (&[Slab], &Line<f32>),
        sums: &mut [Line<f32>],
    ) {
        path.multiply(left, right, sums);
        for sums in each_line(sums) {
            for column in 0..SIDE {
                sums[column] *= steps[column];
            }
        }
    }
}

impl<I: IntegerPath<Pairs, Vector: Halves> + IntegerPath<Nibbles<Pairs>>> Packer for ShortSums<I> {
    const ARITHMETIC: Arithmetic = Arithmetic::Int8;
    const HAS_STEP_FOR_EACH_PIECE: bool = true;

    #[inline(always)]
    fn pack_weights(
        path: I,
        panel: &mut [Slab],
        column: usize,
        values: &[f32],
        pieces: &mut Scratch,
    ) -> f32 {
        transform_row(path, values, pieces);
        let mut step = 0.0;
        for piece in pieces.iter() {
            step = larger(step, WEIGHTS.step(path, piece));
        }
        set_column(path, panel, column, pieces, step);
        step
    }

    fn of_nibbles(
        path: I,
        pool: &Arc<Pool>,
        weights: &Projection,
    ) -> Result<Option<Box<dyn Linear>>> {
        int4::linear::<I, Pairs>(path, pool, weights)
    }
}
