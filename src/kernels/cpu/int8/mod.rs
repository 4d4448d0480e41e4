//! The two sides of a product in 8 bits.
//!
//! A value is stored as a *level*, which is a whole number of quantisation *steps*, and many values
//! share one step size. One outlier would make that size coarse for all of them. So both sides
//! first go through the same [`Piece::transform`], which spreads outliers and leaves their product
//! as it was.

mod long_sums;
mod piece;
mod windows;

use bytemuck::Zeroable;

use super::layout::{SIDE, for_each_part};
use super::paths::InstructionSet;
pub use long_sums::{LongSums, Quads};
pub use piece::{DEPTH, Levels, Piece, ROUND};
pub use windows::Int8Windows;

/// What is added to each level of the weights. x86-64 takes one side of a product unsigned.
pub const WEIGHT_OFFSET: u8 = if cfg!(target_arch = "x86_64") { 128 } else { 0 };

/// [`DEPTH`] weights for each of [`SIDE`] outputs, as levels. A word holds four of one output's.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
pub struct Slab([[u32; SIDE]; DEPTH / 4]);

/// Stores one output's weights as whole numbers of `step`.
#[inline(always)]
pub fn set_column(
    set: impl InstructionSet,
    panel: &mut [Slab],
    column: usize,
    pieces: &[Piece],
    step: f32,
) {
    for (Slab(slab), piece) in panel.iter_mut().zip(pieces) {
        let (Levels(levels), _) = piece.levels(set, step);
        for (quads, quad) in slab.iter_mut().zip(bytemuck::cast::<_, [u32; DEPTH / 4]>(levels)) {
            quads[column % SIDE] = quad ^ u32::from_ne_bytes([WEIGHT_OFFSET; 4]);
        }
    }
}

/// Fills `pieces` with the transform of `row`.
#[inline(always)]
pub fn transform_row(set: impl InstructionSet, row: &[f32], pieces: &mut Vec<Piece>) {
    pieces.resize(row.len().div_ceil(DEPTH), Piece::zeroed());
    for_each_part(
        row,
        DEPTH,
        #[inline(always)]
        |index, part| pieces[index] = Piece::transform(set, part),
    );
}

/// The larger of two magnitudes, or a NaN if there is one, so that it reaches the result.
#[inline(always)]
pub fn larger(a: f32, b: f32) -> f32 {
    f32::from_bits(a.to_bits().max(b.to_bits()))
}
