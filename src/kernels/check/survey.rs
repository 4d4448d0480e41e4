//! Every check, on shapes chosen to be awkward, and on those of real models.

use candle_core::Result;

use super::cache::{CacheCase, cache};
use super::recurrence::recurrence;
use super::sampling::sampling;
use super::{Outcome, layers, random};
use crate::kernels::{Activation, Affine, Bits, Kernels, Projection, RecurrenceShape, Weight};

/// `large` adds the real models' shapes.
pub fn survey(kernels: &dyn Kernels, large: bool) -> Result<Vec<Outcome>> {
    fn shapes<T>(small: Vec<T>, real: Vec<T>, large: bool) -> impl Iterator<Item = T> {
        small.into_iter().chain(real.into_iter().filter(move |_| large))
    }

    let mut outcomes = Vec::new();
    // Small products get every row count that a CPU's microkernel has. Large ones get enough rows
    // to be split among tasks.
    let every_height = Vec::from_iter(1..=13);
    let bands = vec![1, 301];
    // A GPU has one kernel for several tiles of rows, and another way for more rows than a graph has.
    let every_route = [&every_height[..], &[41, 257]].concat();
    let [four, eight] = [Bits::Four, Bits::Eight].map(Some);
    let products = shapes(
        vec![
            (1, 1, None, &every_height),
            (45, 70, None, &every_height),
            (96, 21, four, &every_route),
            (1088, 40, four, &every_route),
            (160, 21, eight, &every_route),
        ],
        vec![
            (999, 300, None, &bands),
            (4096, 1024, None, &bands),
            (4096, 1024, four, &bands),
            (4096, 1024, eight, &bands),
        ],
        large,
    );
    for (inputs, outputs, bits, rows) in products {
        let affine = |seed: u64| {
            let scale = 2.0 / usize::isqrt(inputs).next_power_of_two() as f32;
            let bias = (seed > 1).then(|| random(seed + 10, &[outputs], 1.0)).transpose()?;
            let mut weight = Weight::Floats(random(seed + 20, &[outputs, inputs], scale)?);
            if let Some(bits) = bits {
                weight = weight.rounded(bits)?;
            }
            Result::Ok(Affine { weight, bias })
        };
        let mut projections = vec![
            Projection::Dense(affine(1)?, Activation::Identity),
            Projection::Gated { gate: affine(5)?, up: affine(6)? },
        ];
        // An activation is the same code whatever the weights' form.
        if bits.is_none() {
            projections.extend([
                Projection::Dense(affine(2)?, Activation::Gelu),
                Projection::Dense(affine(3)?, Activation::GeluTanh),
                Projection::Dense(affine(4)?, Activation::QuickGelu),
            ]);
        }
        for weights in projections {
            outcomes.push(layers::product(
                kernels,
                &kernels.linear(weights.clone()),
                &weights,
                rows,
            ));
        }
    }
    for (width, rows) in
        shapes(vec![(7, 1), (101, 33), (1100, 2)], vec![(128, 70), (4096, 70)], large)
    {
        outcomes.extend([false, true].map(|has_bias| layers::norm(kernels, width, has_bias, rows)));
    }
    let towers = shapes(
        vec![(1, 8, vec![1]), (2, 12, vec![17, 3]), (2, 72, vec![33, 4, 65]), (1, 104, vec![130])],
        vec![(16, 64, vec![577]), (12, 64, vec![1100]), (16, 80, vec![64, 64, 16])],
        large,
    );
    outcomes.extend(towers.map(|(heads, head_dim, windows)| {
        layers::tower_attention(kernels, heads, head_dim, &windows)
    }));
    let caches = shapes(
        vec![(6, 2, 64, 64), (2, 2, 128, 127), (5, 1, 12, 40), (1, 1, 24, 300), (2, 1, 256, 75)],
        vec![
            (15, 5, 64, 900),
            (32, 32, 128, 625),
            (28, 4, 128, 1023),
            (8, 1, 128, 2500),
            (8, 2, 256, 900),
        ],
        large,
    );
    for (heads, kv_heads, head_dim, context) in caches {
        outcomes.extend(cache(kernels, &CacheCase { heads, kv_heads, head_dim, context }, &[]));
    }
    let recurrences = shapes(
        vec![(6, 2, 12, 40, 3), (1, 1, 40, 7, 2), (2, 1, 128, 128, 4)],
        vec![(16, 16, 128, 128, 4), (48, 16, 128, 128, 4)],
        large,
    );
    outcomes.extend(recurrences.map(|(heads, key_heads, key_dim, value_dim, taps)| {
        recurrence(kernels, RecurrenceShape { heads, key_heads, key_dim, value_dim, taps })
    }));
    outcomes.extend([layers::gate(kernels), layers::lookup(kernels)]);
    let vocabularies = shapes(vec![5, 1100], vec![32_064, 49_280, 151_936, 248_320], large);
    outcomes.extend(vocabularies.map(|vocabulary| sampling(kernels, vocabulary)));
    Ok(outcomes)
}
