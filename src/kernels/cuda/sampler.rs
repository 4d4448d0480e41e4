//! Picks tokens on the device. A step's draws are uploaded in one copy, and its picks are
//! downloaded in another.

use std::sync::Arc;

use bytemuck::Pod;
use candle_core::{DType, Result, Tensor};

use super::gpu::Gpu;
use super::launch::{List, Order, Sample};
use crate::kernels::sampling::scores::best_first;
use crate::kernels::{Draw, Drawn, Logprobs, Pick, Sampler, Scored};

/// A token and its log-probability.
const SCORED_WORDS: usize = 2;

pub struct DeviceSampler(pub Arc<Gpu>);

impl Sampler for DeviceSampler {
    fn draw(&self, logits: &Tensor, draws: &[Draw]) -> Result<Drawn> {
        let gpu = &self.0;
        let (rows, vocabulary) = logits.dims2()?;
        for draw in draws {
            let is_inside = draw.adjustments.tokens().all(|token| (token as usize) < vocabulary);
            assert!(draw.row < rows && is_inside, "a draw is outside the logits");
        }
        let Packed { words, reports, result_words } = Packed::new(draws, vocabulary);
        let orders = gpu.upload(&words)?;
        let scores = gpu.driver.allocate(draws.len() * vocabulary, DType::F32)?;
        let results = gpu.driver.allocate(result_words, DType::U32)?;
        let sample = Sample {
            logits: gpu.matrix(logits, rows, vocabulary)?,
            orders: gpu.address(&orders)?,
            scores: gpu.address(&scores)?,
            results: gpu.address(&results)?,
            vocabulary: vocabulary as u32,
            _pad: 0,
        };
        // SAFETY: each order names a row and tokens of the logits, and has its places in the
        // scores and the results.
        unsafe { gpu.run(sample.over(draws.len()))? };
        let download = gpu.download(&results)?;
        Ok(Drawn {
            on_device: Some(results.narrow(0, 0, draws.len())?),
            picks: Box::new(move || Ok(unpack(&download()?.to_vec1()?, &reports))),
        })
    }
}

struct Packed {
    /// An order for each draw, then the lists that they point to.
    words: Vec<u32>,
    /// Where each draw's log-probabilities go in the results, which start with every draw's token.
    reports: Vec<List>,
    result_words: usize,
}

impl Packed {
    fn new(draws: &[Draw], vocabulary: usize) -> Self {
        let order_words = draws.len() * size_of::<Order>() / size_of::<u32>();
        let mut words = vec![0; order_words];
        let mut result_words = draws.len();
        let mut orders = Vec::new();
        for Draw { row, adjustments, filters, top_logprobs } in draws {
            // The chosen token, then the alternatives.
            let reported = top_logprobs.map_or(0, |count| 1 + count.min(vocabulary));
            orders.push(Order {
                row: *row as u32,
                filters: *filters,
                biases: append(&mut words, adjustments.biases),
                penalties: append(&mut words, &adjustments.penalties),
                banned: append(&mut words, &adjustments.banned),
                allowed: append(&mut words, adjustments.allowed.unwrap_or_default()),
                report: List { start: result_words as u32, count: reported as u32 },
            });
            result_words += reported * SCORED_WORDS;
        }
        words[..order_words].copy_from_slice(bytemuck::cast_slice(&orders));
        Self { words, reports: orders.iter().map(|order| order.report).collect(), result_words }
    }
}

fn append<T: Pod>(words: &mut Vec<u32>, items: &[T]) -> List {
    let list = List { start: words.len() as u32, count: items.len() as u32 };
    words.extend_from_slice(bytemuck::cast_slice(items));
    list
}

fn unpack(results: &[u32], reports: &[List]) -> Vec<Pick> {
    let logprobs = |report: &List| {
        let (pairs, _) = results[report.start as usize..].as_chunks::<SCORED_WORDS>();
        let mut scored = pairs[..report.count as usize]
            .iter()
            .map(|&[token, bits]| (token, f32::from_bits(bits)));
        let chosen = scored.next()?;
        // The kernel's threads write the alternatives in any order.
        let mut top: Vec<Scored> = scored.collect();
        top.sort_unstable_by(best_first);
        Some(Logprobs { chosen, top })
    };
    let pick = |(&token, report)| Pick { token, logprobs: logprobs(report) };
    results.iter().zip(reports).map(pick).collect()
}
