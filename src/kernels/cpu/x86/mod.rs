//! The instruction sets of x86-64, each with the microkernel sizes that fit its registers.

mod short_sums;
mod vector;

use std::arch::is_x86_feature_detected as is_detected;
use std::arch::x86_64::{__m256, __m512};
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
use short_sums::{Pairs, ShortSums};

/// The instruction set that every CPU with tuned kernels has.
#[cfg(test)]
pub(super) type Plainest = Avx2<f32>;

/// Fastest first, with `None` for those that this CPU cannot run.
pub fn candidates(pool: &Arc<Pool>) -> Vec<Option<Arc<dyn Kernels>>> {
    vec![
        Tuned::<Avx512Bf16>::detect("avx512-bf16", pool),
        Tuned::<Avx512Bf16, LongSums<Avx512Vnni>>::detect("avx512-bf16", pool),
        Tuned::<Avx512<bf16>>::detect("avx512", pool),
        Tuned::<Avx512<f16>>::detect("avx512", pool),
        Tuned::<Avx512<f32>>::detect("avx512", pool),
        Tuned::<Avx512<bf16>, LongSums<Avx512Vnni>>::detect("avx512", pool),
        Tuned::<Avx512<bf16>, ShortSums<Avx512<bf16>>>::detect("avx512", pool),
        Tuned::<Avx2<bf16>, LongSums<Avx2Vnni>>::detect("avx2-vnni", pool),
        Tuned::<Avx2<bf16>>::detect("avx2", pool),
        Tuned::<Avx2<f16>>::detect("avx2", pool),
        Tuned::<Avx2<f32>>::detect("avx2", pool),
        Tuned::<Avx2<bf16>, ShortSums<Avx2<bf16>>>::detect("avx2", pool),
    ]
}

/// Multiplies bf16 pairs directly, at twice the rate of f32.
#[derive(Clone, Copy)]
struct Avx512Bf16(PhantomData<bf16>);

impl InstructionSet for Avx512Bf16 {
    features!(__m512, rows: 12, needs: "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512bf16");
}

impl Path for Avx512Bf16 {
    float_path!(bf16, bf16, (1 x 2, 2 x 2, 3 x 2, 4 x 2, 5 x 2, 6 x 2, 7 x 2, 8 x 2, 9 x 2, 10 x 2, 11 x 2, 12 x 2));
}

/// Multiplies in f32, widening the right side in registers if it has 16 bits.
#[derive(Clone, Copy)]
struct Avx512<R>(PhantomData<R>);

impl<R: Element> InstructionSet for Avx512<R> {
    features!(__m512, rows: 12, needs: "avx512f", "avx512bw", "avx512dq", "avx512vl");
}

impl<R: Element> Path for Avx512<R> {
    float_path!(f32, R, (1 x 2, 2 x 2, 3 x 2, 4 x 2, 5 x 2, 6 x 2, 7 x 2, 8 x 2, 9 x 2, 10 x 2, 11 x 2, 12 x 2));
}

integer_paths!(Avx512<bf16>, Pairs, (1 x 2, 2 x 2, 3 x 2, 4 x 2, 5 x 2, 6 x 2, 7 x 2, 8 x 2, 9 x 2, 10 x 2, 11 x 2, 12 x 2));

/// As [`Avx512`], with a quarter of the room in registers.
#[derive(Clone, Copy)]
pub(super) struct Avx2<R>(PhantomData<R>);

impl<R: Element> InstructionSet for Avx2<R> {
    features!(__m256, rows: 6, needs: "avx2", "fma", "f16c");
}

impl<R: Element> Path for Avx2<R> {
    float_path!(f32, R, (1 x 4, 2 x 4, 3 x 2, 4 x 2, 5 x 2, 6 x 2));
}

integer_paths!(Avx2<bf16>, Pairs, (1 x 4, 2 x 4, 3 x 2, 4 x 2, 5 x 2, 6 x 2));

/// Multiplies four bytes to a word, at four times the rate of f32.
#[derive(Clone, Copy)]
struct Avx512Vnni(PhantomData<i8>);

impl InstructionSet for Avx512Vnni {
    features!(__m512, rows: 12, needs: "avx512f", "avx512bw", "avx512dq", "avx512vl", "avx512vnni");
}

integer_paths!(Avx512Vnni, Quads, (1 x 2, 2 x 2, 3 x 2, 4 x 2, 5 x 2, 6 x 2, 7 x 2, 8 x 2, 9 x 2, 10 x 2, 11 x 2, 12 x 2));

/// As [`Avx512Vnni`], in 256-bit registers, for CPUs that have VNNI without AVX-512.
#[derive(Clone, Copy)]
struct Avx2Vnni(PhantomData<i8>);

impl InstructionSet for Avx2Vnni {
    features!(__m256, rows: 6, needs: "avx2", "fma", "f16c", "avxvnni");
}

integer_paths!(Avx2Vnni, Quads, (1 x 4, 2 x 4, 3 x 2, 4 x 2, 5 x 2, 6 x 2));
