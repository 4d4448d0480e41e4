//! How a product with weights packs its two sides, and what its sums then mean.

use std::sync::Arc;

use bytemuck::{AnyBitPattern, Zeroable};
use candle_core::{Result, WithDType};

use super::int8::Piece;
use super::layout::{Line, SIDE, Square, for_each_part, pack_row};
use super::paths::{InstructionSet, Path};
use super::pool::Pool;
use crate::kernels::{Arithmetic, Linear, Projection};

/// Room for one transformed row. It is reused, to spare an allocation for each row.
pub type Scratch = Vec<Piece>;

/// Turns a row's int8 levels back into values, where the whole row has one quantisation step.
#[derive(Clone, Copy, Default)]
pub struct Scale {
    pub step: f32,
    /// The sum of the row's levels, which is needed to cancel the offset of the weights.
    pub sum: i32,
}

pub trait Multiplier: 'static {
    /// How many values of a row are packed together.
    const DEPTH: usize;
    type Set: InstructionSet;
    type Inputs: AnyBitPattern + Send + Sync;
    /// `DEPTH` weights for each of [`SIDE`] outputs.
    type Weights: Copy + Zeroable + Send + Sync;

    /// Writes one row of a left side that is laid out as `[depth][rows]`.
    fn pack_inputs(
        set: Self::Set,
        left: &mut [Self::Inputs],
        rows: usize,
        row: usize,
        values: &[f32],
        scratch: &mut Scratch,
    ) -> Scale;

    /// `sums = left · right`, for as many rows as `sums` has.
    fn product(
        set: Self::Set,
        left: (&[Self::Inputs], &[Scale]),
        right: (&[Self::Weights], &Line<f32>),
        sums: &mut [Line<f32>],
    );
}

/// A multiplier that takes its weights as floats.
pub trait Packer: Multiplier + Send + Sync {
    const ARITHMETIC: Arithmetic;
    /// Whether each piece of an input row has its own quantisation step. Attention in int8 needs
    /// that: with one step for a row, a large softmax weight would round the small ones to zero.
    const HAS_STEP_FOR_EACH_PIECE: bool = false;

    /// Returns the scale of this output's weights.
    fn pack_weights(
        set: Self::Set,
        panel: &mut [Self::Weights],
        column: usize,
        values: &[f32],
        scratch: &mut Scratch,
    ) -> f32;

    /// The product, on the same instruction set, for weights that come in four bits.
    fn of_nibbles(_: Self::Set, _: &Arc<Pool>, _: &Projection) -> Result<Option<Box<dyn Linear>>> {
        Ok(None)
    }
}

/// Floats have no scales.
impl<P: Path> Multiplier for P {
    const DEPTH: usize = SIDE;
    type Set = P;
    type Inputs = Line<P::Left>;
    type Weights = Square<P::Right>;

    #[inline(always)]
    fn pack_inputs(
        _: P,
        left: &mut [Self::Inputs],
        rows: usize,
        row: usize,
        values: &[f32],
        _: &mut Scratch,
    ) -> Scale {
        pack_row(left, rows, row, values);
        Scale::default()
    }

    #[inline(always)]
    fn product(
        path: P,
        (left, _): (&[Self::Inputs], &[Scale]),
        (right, _): (&[Self::Weights], &Line<f32>),
        sums: &mut [Line<f32>],
    ) {
        path.multiply(left, right.iter(), sums);
    }
}

impl<P: Path> Packer for P {
    const ARITHMETIC: Arithmetic = Arithmetic::Float(P::Right::DTYPE);

    #[inline(always)]
    fn pack_weights(
        _: P,
        panel: &mut [Self::Weights],
        column: usize,
        values: &[f32],
        _: &mut Scratch,
    ) -> f32 {
        for_each_part(
            values,
            SIDE,
            #[inline(always)]
            |step, part| panel[step].set_column(column, part),
        );
        1.0
    }
}
