//! A *piece* is a run of values that are transformed and rounded together. The code uses vector
//! registers directly, because the compiler does not find the shuffles itself.

use bytemuck::{AnyBitPattern, Pod, Zeroable};

use super::super::paths::InstructionSet;
use super::super::vector::Vector;
use crate::kernels::weight::{TRANSFORM_WIDTH, transform_factor};

pub const DEPTH: usize = TRANSFORM_WIDTH;

/// Adding this to a small number leaves the nearest integer in the low bits.
pub const ROUND: f32 = 12_582_912.0;

/// [`DEPTH`] values, after the transform.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub struct Piece(pub [f32; DEPTH]);

#[derive(Clone, Copy, AnyBitPattern)]
#[repr(C, align(4))]
pub struct Levels(pub [i8; DEPTH]);

/// A sum over values 0 and 1 of every four, and one over values 2 and 3.
pub type ByHalf = [f32; 2];

impl Piece {
    /// The Walsh-Hadamard transform of up to [`DEPTH`] values.
    #[inline(always)]
    pub fn transform(set: impl InstructionSet, values: &[f32]) -> Self {
        let mut piece = Self::zeroed();
        for (index, (to, value)) in piece.0.iter_mut().zip(values).enumerate() {
            *to = value * transform_factor(index);
        }
        piece.butterflies::<_, 1>(set);
        piece.butterflies::<_, 2>(set);
        piece.butterflies::<_, 4>(set);
        piece.butterflies::<_, 8>(set);
        piece.butterflies::<_, 16>(set);
        piece.butterflies::<_, 32>(set);
        piece
    }

    /// Replaces each two values that are `SPAN` apart by their sum and their difference.
    #[inline(always)]
    fn butterflies<S: InstructionSet, const SPAN: usize>(&mut self, set: S) {
        let signs = const {
            let mut signs = Self([1.0; DEPTH]);
            let mut index = 0;
            while index < DEPTH {
                signs.0[index] = if index & SPAN == 0 { 1.0 } else { -1.0 };
                index += 1;
            }
            signs
        };
        let copy = *self;
        let before = copy.registers(set);
        for (index, (&register, &sign)) in before.iter().zip(signs.registers(set)).enumerate() {
            // SAFETY: holding the instruction set proves that the CPU has it. The piece has a
            // register at each index of its copy.
            unsafe {
                let partner = match SPAN / S::Vector::WORDS {
                    0 => register.swap_words(SPAN),
                    registers_apart => before[index ^ registers_apart],
                };
                self.0
                    .as_mut_ptr()
                    .cast::<S::Vector>()
                    .add(index)
                    .write(partner.mul_add(register, sign));
            }
        }
    }

    /// The largest magnitude, or a NaN if there is one.
    #[inline(always)]
    pub fn largest<S: InstructionSet>(&self, set: S) -> f32 {
        // SAFETY: holding the instruction set proves that the CPU has it.
        unsafe {
            let mut largest = S::Vector::splat(0.0);
            for &values in self.registers(set) {
                largest = largest.larger_magnitude(values);
            }
            largest.fold_words(
                [1, 2, 4, 8],
                #[inline(always)]
                |a, b| a.larger_magnitude(b),
            )[0]
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[inline(always)]
    pub fn squares<S: InstructionSet>(&self, set: S) -> ByHalf {
        // SAFETY: holding the instruction set proves that the CPU has it.
        unsafe {
            let mut sums = S::Vector::splat(0.0);
            for &values in self.registers(set) {
                sums = sums.mul_add(values, values);
            }
            by_half(set, sums)
        }
    }

    /// The nearest whole numbers of `step`, which must fit a byte, and their sums.
    #[inline(always)]
    pub fn levels<S: InstructionSet>(&self, set: S, step: f32) -> (Levels, ByHalf) {
        let mut levels = Levels([0; DEPTH]);
        // SAFETY: holding the instruction set proves that the CPU has it. There is a level for
        // each word of each register.
        unsafe {
            let factor = S::Vector::splat(step.max(1e-30).recip());
            let mut sums = S::Vector::splat(0.0);
            for (index, &values) in self.registers(set).iter().enumerate() {
                let rounded = S::Vector::splat(ROUND).mul_add(values, factor);
                rounded.store_low_bytes(levels.0.as_mut_ptr().add(index * S::Vector::WORDS));
                sums = sums.add(rounded.add(S::Vector::splat(-ROUND)));
            }
            (levels, by_half(set, sums))
        }
    }

    #[inline(always)]
    fn registers<S: InstructionSet>(&self, _: S) -> &[S::Vector] {
        // SAFETY: a piece is aligned for any register, and any bits make one.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), DEPTH / S::Vector::WORDS) }
    }
}

#[inline(always)]
fn by_half<S: InstructionSet>(_: S, sums: S::Vector) -> ByHalf {
    // SAFETY: holding the instruction set proves that the CPU has it.
    let words = unsafe {
        sums.fold_words(
            [1, 4, 8],
            #[inline(always)]
            |a, b| a.add(b),
        )
    };
    [words[0], words[2]]
}
