//! The check of a recurrence: two sequences begin, go on in another order, and take one token each.

use candle_core::{Device, Result, Tensor};

use super::layers::compare;
use super::{Outcome, random, to_host, to_kernels};
use crate::kernels::{Kernels, Operation, RecurrenceShape, RecurrenceWeights, Segment, Span};

pub fn recurrence(kernels: &dyn Kernels, shape: RecurrenceShape) -> Outcome {
    let RecurrenceShape { heads, key_heads, key_dim, value_dim, taps } = shape;
    let name = format!("{heads} heads of {key_dim} x {value_dim} over {key_heads}, {taps} taps");
    compare(Operation::Recurrence, name, kernels, |kernels| {
        let recurrence = kernels.recurrence(weights(shape)?)?;
        // The states start as noise, which a new sequence must ignore. State 1 is unused, and must
        // not change.
        let states = kernels.upload(&random(1, &[3, shape.state_len()], 1.0)?)?;
        let steps = [[(2, 0..5), (0, 0..1)], [(0, 1..3), (2, 5..7)], [(2, 7..8), (0, 3..4)]];
        let mut results = Vec::new();
        for (seed, step) in (10..).zip(steps) {
            let segments = step.map(|(state, tokens)| Segment { tokens, blocks: &[], state });
            let rows = segments.iter().map(|segment| segment.tokens.len()).sum();
            let x = to_kernels(&random(seed, &[rows, shape.inputs()], 2.0)?, kernels)?;
            let spans = kernels.upload(&Span::to_words(&Span::of(&segments), &Device::Cpu)?)?;
            results.push(to_host(&recurrence.forward(&x, &states, &spans)?)?);
        }
        results.push(to_host(&states)?);
        Ok(results)
    })
}

fn weights(shape: RecurrenceShape) -> Result<RecurrenceWeights> {
    let for_each_head = |seed| -> Result<Tensor> { random(seed, &[shape.heads], 0.5) };
    Ok(RecurrenceWeights {
        filters: random(2, &[shape.heads, shape.taps, shape.head_channels()], 1.0)?,
        decay_rates: (for_each_head(3)? + 0.6)?,
        step_biases: for_each_head(4)?,
        scale: random(5, &[shape.value_dim], 2.0)?,
        eps: 0.001,
        shape,
    })
}
