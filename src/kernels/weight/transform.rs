//! The Walsh-Hadamard transform, in its portable form. Done to both sides of a product, it spreads
//! each large value over its neighbours, and leaves the product as it was.

pub const TRANSFORM_WIDTH: usize = 64;

/// What a value is first multiplied by. Without the fixed pattern of signs, values that share a sign
/// would add up to one large output.
#[inline(always)]
pub fn transform_factor(index: usize) -> f32 {
    const SIGNS: u64 = 0x9e37_79b9_7f4a_7c15;
    if SIGNS >> index & 1 == 1 { 0.125 } else { -0.125 }
}

pub fn apply(values: &mut [f32; TRANSFORM_WIDTH]) {
    flip_signs(values);
    add_and_subtract(values);
}

pub fn undo(values: &mut [f32; TRANSFORM_WIDTH]) {
    add_and_subtract(values);
    flip_signs(values);
}

fn flip_signs(values: &mut [f32; TRANSFORM_WIDTH]) {
    values.iter_mut().enumerate().for_each(|(index, value)| *value *= transform_factor(index));
}

fn add_and_subtract(values: &mut [f32; TRANSFORM_WIDTH]) {
    butterflies(values, 1);
    butterflies(values, 2);
    butterflies(values, 4);
    butterflies(values, 8);
    butterflies(values, 16);
    butterflies(values, 32);
}

#[inline(always)]
fn butterflies(values: &mut [f32; TRANSFORM_WIDTH], span: usize) {
    for run in values.chunks_exact_mut(2 * span) {
        let (first, second) = run.split_at_mut(span);
        for (a, b) in first.iter_mut().zip(second) {
            (*a, *b) = (*a + *b, *a - *b);
        }
    }
}
