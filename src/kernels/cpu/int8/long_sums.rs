//! Products on a CPU that adds products of bytes straight into 32 bits.
//!
//! A row of activations, and an output's weights, each have one quantisation step. So the
//! microkernel adds up the whole depth in integers.

use std::sync::Arc;

use candle_core::Result;

use super::super::int4::{self, Bytes, Nibbles};
use super::super::layout::{Line, SIDE, each_line};
use super::super::microkernel::Operands;
use super::super::multiplier::{Multiplier, Packer, Scale, Scratch};
use super::super::paths::{InstructionSet, IntegerPath};
use super::super::pool::Pool;
use super::super::vector::Vector;
use super::{DEPTH, Levels, Piece, Slab, WEIGHT_OFFSET, larger, set_column, transform_row};
use crate::kernels::{Arithmetic, Linear, Projection};

/// Operands of four bytes to a word. Their sums are `i32`s, kept as bits in f32 lanes.
pub struct Quads;

impl<V: Vector> Operands<V> for Quads {
    type Left = Levels;
    type Right = Slab;

    #[inline(always)]
    unsafe fn dot(sum: V, left: V, right: V) -> V {
        // SAFETY: passed on to the caller.
        unsafe { sum.dot_quads(left, right) }
    }
}

impl<V: Vector> Bytes<V> for Quads {
    #[inline(always)]
    unsafe fn floats(sums: V) -> V {
        // SAFETY: passed on to the caller.
        unsafe { sums.integers_as_floats() }
    }
}

#[derive(Clone, Copy)]
pub struct LongSums<I>(I);

impl<I: IntegerPath<Quads>> Multiplier for LongSums<I> {
    const DEPTH: usize = DEPTH;
    type Set = I;
    type Inputs = Levels;
    type Weights = Slab;

    #[inline(always)]
    fn pack_inputs(
        path: I,
        left: &mut [Levels],
        rows: usize,
        row: usize,
        values: &[f32],
        pieces: &mut Scratch,
    ) -> Scale {
        transform_row(path, values, pieces);
        let step = step_of(path, pieces);
        let mut sum = 0i32;
        for (index, piece) in pieces.iter().enumerate() {
            let (levels, [first, second]) = piece.levels(path, step);
            left[index * rows + row] = levels;
            sum = sum.wrapping_add((first + second) as i32);
        }
        Scale { step, sum }
    }

    #[inline(always)]
    fn product(
        path: I,
        (left, rows): (&[Levels], &[Scale]),
        (right, &Line(steps)): (&[Slab], &Line<f32>),
        sums: &mut [Line<f32>],
    ) {
        path.multiply(left, right, sums);
        for (sums, row) in each_line(sums).zip(rows) {
            let offset = row.sum.wrapping_mul(WEIGHT_OFFSET.into());
            for column in 0..SIDE {
                let levels = (sums[column].to_bits() as i32).wrapping_sub(offset);
                sums[column] = levels as f32 * (row.step * steps[column]);
            }
        }
    }
}

impl<I: IntegerPath<Quads> + IntegerPath<Nibbles<Quads>>> Packer for LongSums<I> {
    const ARITHMETIC: Arithmetic = Arithmetic::Int8;

    #[inline(always)]
    fn pack_weights(
        path: I,
        panel: &mut [Slab],
        column: usize,
        values: &[f32],
        pieces: &mut Scratch,
    ) -> f32 {
        transform_row(path, values, pieces);
        let step = step_of(path, pieces);
        set_column(path, panel, column, pieces, step);
        step
    }

    fn of_nibbles(
        path: I,
        pool: &Arc<Pool>,
        weights: &Projection,
    ) -> Result<Option<Box<dyn Linear>>> {
        int4::linear::<I, Quads>(path, pool, weights)
    }
}

#[inline(always)]
fn step_of(path: impl InstructionSet, pieces: &[Piece]) -> f32 {
    let mut largest = 0.0;
    for piece in pieces {
        largest = larger(largest, piece.largest(path));
    }
    largest / 127.0
}
