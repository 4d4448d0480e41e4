//! What a request changes in the logits before a token is picked.

use bytemuck::{Pod, Zeroable};

/// The adjustments apply in the order of these fields. No list names a token twice.
#[derive(Default)]
pub struct Adjustments<'a> {
    pub biases: &'a [Bias],
    pub penalties: Vec<Penalty>,
    pub banned: Vec<u32>,
    /// A bit for each token that may be picked. Tokens past its end may not.
    pub allowed: Option<&'a [u32]>,
}

/// CUDA's kernel reads it as it is.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Bias {
    pub token: u32,
    pub added: f32,
}

/// CUDA's kernel reads it as it is.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Penalty {
    pub token: u32,
    /// A positive logit is divided by this, and a negative one multiplied.
    pub factor: f32,
    pub subtracted: f32,
}

#[inline]
pub fn is_in_mask(mask: &[u32], token: usize) -> bool {
    mask.get(token / 32).is_some_and(|bits| bits >> (token % 32) & 1 == 1)
}

impl Adjustments<'_> {
    pub fn apply(&self, logits: &mut [f32]) {
        for &Bias { token, added } in self.biases {
            logits[token as usize] += added;
        }
        for &Penalty { token, factor, subtracted } in &self.penalties {
            let logit = &mut logits[token as usize];
            *logit = if *logit > 0.0 { *logit / factor } else { *logit * factor };
            *logit -= subtracted;
        }
        for &token in &self.banned {
            logits[token as usize] = f32::NEG_INFINITY;
        }
        let Some(allowed) = self.allowed else { return };
        for (token, logit) in logits.iter_mut().enumerate() {
            if !is_in_mask(allowed, token) {
                *logit = f32::NEG_INFINITY;
            }
        }
    }

    /// Every token that a list names.
    #[cfg(any(feature = "cuda", test))]
    pub fn tokens(&self) -> impl Iterator<Item = u32> {
        let biased = self.biases.iter().map(|bias| bias.token);
        let penalised = self.penalties.iter().map(|penalty| penalty.token);
        biased.chain(penalised).chain(self.banned.iter().copied())
    }
}
