//! Recognises a model by its weights, under any name, and in a quantised copy too.

use std::fmt;

use anyhow::Result;
use candle_core::{DType, Tensor};

/// The first rows of the embeddings hold enough values near 0 for any training to flip a sign.
const SIGN_ROWS: usize = 4096;

/// Both hashes of the models that have built-in files, which record only the first.
const PUBLISHED: [(&str, &str); 3] = [
    ("b0560b0d48821f46902edbd159b5ea6f", "72d0e57d01968ed2e7f5f5e491256cae"),
    ("2273c80d08439384477f97b8f04e8c9f", "8a3e5074489e541c9657470adf1d03d5"),
    ("263057876227cafd9d0d1c351f61c3a4", "47638f9d7a5e730b23d3e99ceb74488d"),
];

/// It is stored as its two hashes, with a hyphen between them.
#[derive(Clone, Debug)]
pub struct Fingerprint {
    /// A hash of the first attention's value weights, which fine-tuning changes even with an adapter.
    pub values: String,
    /// A hash of the embeddings' signs. Quantising leaves the embeddings alone, but for a change of
    /// float type. AWQ does change the norms.
    signs: String,
    is_quantized: bool,
}

impl Fingerprint {
    pub fn new(values: &Tensor, embeddings: &Tensor, is_quantized: bool) -> Result<Self> {
        let floats = |matrix: &Tensor| matrix.flatten_all()?.to_dtype(DType::F32)?.to_vec1::<f32>();
        let hash = |bytes: &[u8]| blake3::hash(bytes).to_hex()[..32].to_owned();
        let first_rows = floats(&embeddings.narrow(0, 0, embeddings.dim(0)?.min(SIGN_ROWS))?)?;
        let signs =
            Vec::from_iter(first_rows.iter().map(|value| u8::from(value.is_sign_negative())));
        Ok(Self {
            values: hash(bytemuck::cast_slice(&floats(values)?)),
            signs: hash(&signs),
            is_quantized,
        })
    }

    /// Whether `stored` is of this model, or of the one that it was quantised from.
    pub fn matches(&self, stored: &str) -> bool {
        let published = || PUBLISHED.into_iter().find(|(values, _)| *values == stored);
        let (values, signs) = stored.split_once('-').or_else(published).unwrap_or((stored, ""));
        values == self.values || self.is_quantized && signs == self.signs
    }
}

impl fmt::Display for Fingerprint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.values, self.signs)
    }
}
