//! Arithmetic without branches or calls, so that loops over it vectorise.

use std::f32::consts::{FRAC_2_SQRT_PI, LN_2, LOG2_E, SQRT_2};

use super::layout::SIDE;
use crate::kernels::{Activation, Rotation};

/// `2^x`, to within a few units in the last place. It is exactly zero from -127 down.
#[inline(always)]
pub fn exp2(x: f32) -> f32 {
    // Taylor's series for e^(fraction · ln 2).
    let series = const {
        let mut terms = [1.0; 7];
        let mut power = 1;
        while power < terms.len() {
            terms[power] = terms[power - 1] * LN_2 / power as f32;
            power += 1;
        }
        terms
    };
    exp2_by(x.clamp(-127.0, 127.0), series)
}

/// `2^x` for `x` up to zero, to one part in 10,000, which is finer than bf16.
#[inline(always)]
pub fn rough_exp2(x: f32) -> f32 {
    exp2_by(
        if x < -127.0 { -127.0 } else { x },
        [0.999_928_1, 0.693_261, 0.242_611_1, 0.055_171_66],
    )
}

/// `series` gives `2^fraction`, for a fraction within ±0.5.
#[inline(always)]
fn exp2_by<const TERMS: usize>(x: f32, series: [f32; TERMS]) -> f32 {
    // Adding this leaves the nearest integer, with the exponent's bias, in the low bits.
    const ROUND: f32 = 12_582_912.0 + 127.0;
    let rounded = x + ROUND;
    let fraction = x - (rounded - ROUND);
    let mut sum = series[TERMS - 1];
    for power in (0..TERMS - 1).rev() {
        sum = sum.mul_add(fraction, series[power]);
    }
    sum * f32::from_bits(rounded.to_bits() << 23)
}

#[inline(always)]
pub fn activate(line: &mut [f32; SIDE], activation: Activation) {
    // The compiler makes a loop for each arm.
    for x in line {
        *x = match activation {
            Activation::Identity => *x,
            Activation::Gelu => gelu(*x),
            Activation::GeluTanh => gelu_tanh(*x),
            Activation::QuickGelu => quick_gelu(*x),
        };
    }
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    (1.0 + exp2(-LOG2_E * x)).recip()
}

#[inline(always)]
pub fn silu(x: f32) -> f32 {
    x / (1.0 + exp2(-LOG2_E * x))
}

#[inline(always)]
fn quick_gelu(x: f32) -> f32 {
    x / (1.0 + exp2(-1.702 * LOG2_E * x))
}

/// Uses formula 7.1.26 of Abramowitz and Stegun for the error function, which is good to 1.5e-7.
#[inline(always)]
fn gelu(x: f32) -> f32 {
    let t = x.abs().mul_add(0.327_591_1 / SQRT_2, 1.0).recip();
    let mut series = 1.061_405_4_f32;
    for term in [-1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6] {
        series = series.mul_add(t, term);
    }
    let tail = 0.5 * series * t * exp2(-0.5 * LOG2_E * x * x);
    x * if x < 0.0 { tail } else { 1.0 - tail }
}

/// Uses `(1 + tanh u) / 2 = sigmoid 2u`.
#[inline(always)]
fn gelu_tanh(x: f32) -> f32 {
    let twice_u = SQRT_2 * FRAC_2_SQRT_PI * x * (x * x).mul_add(0.044715, 1.0);
    x / (1.0 + exp2(-LOG2_E * twice_u))
}

/// Adds up `term(a[i], b[i])` in separate lanes, since the compiler may not reorder one sum.
#[inline(always)]
fn sum_pairs(a: &[f32], b: &[f32], term: impl Fn(f32, f32) -> f32) -> f32 {
    let (a, a_rest) = a.as_chunks::<SIDE>();
    let (b, b_rest) = b.as_chunks::<SIDE>();
    let mut lanes = [0.0; SIDE];
    for (a, b) in a.iter().zip(b) {
        for lane in 0..SIDE {
            lanes[lane] += term(a[lane], b[lane]);
        }
    }
    sum_lanes(lanes) + a_rest.iter().zip(b_rest).map(|(&a, &b)| term(a, b)).sum::<f32>()
}

#[inline(always)]
pub fn sum_lanes(mut lanes: [f32; SIDE]) -> f32 {
    for width in [16, 8, 4, 2, 1] {
        for lane in 0..width {
            lanes[lane] += lanes[lane + width];
        }
    }
    lanes[0]
}

#[inline(always)]
pub fn dot(a: &[f32], b: &[f32]) -> f32 {
    sum_pairs(a, b, |a, b| a * b)
}

#[inline(always)]
pub fn rms_norm(row: &mut [f32], scale: &[f32], eps: f32) {
    let factor = (dot(row, row) / row.len() as f32 + eps).sqrt().recip();
    row.iter_mut().zip(scale).for_each(|(x, scale)| *x = *x * factor * scale);
}

#[inline(always)]
pub fn layer_norm(row: &mut [f32], scale: &[f32], bias: &[f32], eps: f32) {
    let mean = sum_pairs(row, row, |x, _| x) / row.len() as f32;
    row.iter_mut().for_each(|x| *x -= mean);
    rms_norm(row, scale, eps);
    add(row, bias);
}

#[inline(always)]
pub fn add(to: &mut [f32], values: &[f32]) {
    to.iter_mut().zip(values).for_each(|(to, value)| *to += value);
}

/// RoPE, with the angles of `row`.
#[inline(always)]
pub fn rotate(head: &mut [f32], rotation: &Rotation, row: usize) {
    let (first, second) = head.split_at_mut(rotation.pairs);
    let (cos, sin) = (&rotation.cos[row * first.len()..], &rotation.sin[row * first.len()..]);
    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

/// Scales `x` to length one, and returns the length that it had. A zero vector stays zero.
#[inline(always)]
pub fn normalize(x: &mut [f32]) -> f32 {
    let length = dot(x, x).sqrt();
    let factor = length.max(1e-12).recip();
    x.iter_mut().for_each(|x| *x *= factor);
    length
}

/// The PTI shift of one vector. `toward` has length one, or is zero.
#[inline(always)]
pub fn nudge(x: &mut [f32], toward: &[f32], strength: f32) {
    let length = normalize(x);
    let push = strength * (1.0 + (-dot(x, toward)).max(0.0));
    x.iter_mut().zip(toward).for_each(|(x, toward)| *x += push * toward);
    normalize(x);
    x.iter_mut().for_each(|x| *x *= length);
}
