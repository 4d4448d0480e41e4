//! From a row of logits to a token. This is the portable form, which runs on the host.

mod adjustments;
mod filters;
pub(super) mod scores;

use candle_core::{DType, Device, Result, Tensor};

use super::{Pending, moved};
pub use adjustments::{Adjustments, Bias, Penalty, is_in_mask};
pub use filters::Filters;
pub use scores::{Scored, best, likeliest, log_softmax};

/// How to pick from one row of logits.
pub struct Draw<'a> {
    pub row: usize,
    pub adjustments: Adjustments<'a>,
    pub filters: Filters,
    /// How many alternatives to report, if log-probabilities are wanted at all.
    pub top_logprobs: Option<usize>,
}

/// What a draw gives.
pub struct Pick {
    pub token: u32,
    pub logprobs: Option<Logprobs>,
}

/// The model's own log-probabilities, before any bias, penalty or temperature.
#[derive(Clone)]
pub struct Logprobs {
    pub chosen: Scored,
    /// Best first.
    pub top: Vec<Scored>,
}

impl Logprobs {
    pub fn new(all: &[f32], chosen: u32, alternatives: usize) -> Self {
        Self { chosen: (chosen, all[chosen as usize]), top: best(all, alternatives) }
    }
}

impl Draw<'_> {
    pub fn pick(&self, mut logits: Vec<f32>) -> Pick {
        let reported = self.top_logprobs.map(|count| (log_softmax(&logits), count));
        self.adjustments.apply(&mut logits);
        let token = self.filters.pick(&logits);
        Pick { token, logprobs: reported.map(|(all, count)| Logprobs::new(&all, token, count)) }
    }
}

pub trait Sampler: Send + Sync {
    /// There is at least one draw.
    fn draw(&self, logits: &Tensor, draws: &[Draw]) -> Result<Drawn>;
}

/// A pick for each draw.
pub struct Drawn {
    /// The tokens in the device's memory, if the device picked them. The next step can use these
    /// without waiting for the download.
    pub on_device: Option<Tensor>,
    pub picks: Pending<Vec<Pick>>,
}

pub struct OnHost;

impl Sampler for OnHost {
    fn draw(&self, logits: &Tensor, draws: &[Draw]) -> Result<Drawn> {
        let logits = moved(logits, &Device::Cpu)?;
        let pick =
            |draw: &Draw| Ok(draw.pick(logits.get(draw.row)?.to_dtype(DType::F32)?.to_vec1()?));
        let picks = draws.iter().map(pick).collect::<Result<_>>()?;
        Ok(Drawn { on_device: None, picks: Box::new(|| Ok(picks)) })
    }
}
