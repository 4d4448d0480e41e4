//! The instruction sets of 64-bit ARM. Of its 32 registers, a microkernel's sums take up to 24.

mod vector;

use std::arch::aarch64::float32x4_t;
use std::arch::is_aarch64_feature_detected as is_detected;
use std::marker::PhantomData;
use std::sync::Arc;

use half::{bf16, f16};

use super::Tuned;
use super::int4::Nibbles;
use super::int8::{LongSums, Quads};
use super::layout::{Element, Line, Square};
use super::microkernel::{self, Floats, Operands, Panel};
use super::paths::{
    InstructionSet, IntegerPath, Path, features, float_path, integer_paths, run_microkernel,
};
use super::pool::Pool;
use crate::kernels::Kernels;

/// The instruction set that every CPU with tuned kernels has.
#[cfg(test)]
pub(super) type Plainest = Neon<f32>;

/// Fastest first, with `None` for those that this CPU cannot run.
pub fn candidates(pool: &Arc<Pool>) -> Vec<Option<Arc<dyn Kernels>>> {
    vec![
        Tuned::<NeonBf16>::detect("neon-bf16", pool),
        Tuned::<NeonBf16, LongSums<NeonDot>>::detect("neon-bf16", pool),
        Tuned::<Neon<bf16>>::detect("neon", pool),
        Tuned::<Neon<f16>>::detect("neon", pool),
        Tuned::<Neon<f32>>::detect("neon", pool),
        Tuned::<Neon<bf16>, LongSums<NeonDot>>::detect("neon", pool),
    ]
}

/// Multiplies bf16 pairs directly.
#[derive(Clone, Copy)]
struct NeonBf16(PhantomData<bf16>);

impl InstructionSet for NeonBf16 {
    features!(float32x4_t, rows: 6, needs: "neon", "bf16");
}

impl Path for NeonBf16 {
    float_path!(bf16, bf16, (1 x 8, 2 x 8, 3 x 4, 4 x 4, 5 x 4, 6 x 4));
}

/// Multiplies in f32, widening the right side in registers if it has 16 bits.
#[derive(Clone, Copy)]
pub(super) struct Neon<R>(PhantomData<R>);

impl<R: Element> InstructionSet for Neon<R> {
    features!(float32x4_t, rows: 6, needs: "neon");
}

impl<R: Element> Path for Neon<R> {
    float_path!(f32, R, (1 x 8, 2 x 8, 3 x 4, 4 x 4, 5 x 4, 6 x 4));
}

/// Multiplies four bytes to a word.
#[derive(Clone, Copy)]
struct NeonDot(PhantomData<i8>);

impl InstructionSet for NeonDot {
    features!(float32x4_t, rows: 6, needs: "neon", "dotprod");
}

integer_paths!(NeonDot, Quads, (1 x 8, 2 x 8, 3 x 4, 4 x 4, 5 x 4, 6 x 4));
