//! Prefill-Time Intervention: directions, strengths, and the shift that they make.

mod directions;
pub mod extract;
mod import;
mod library;
mod paper;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::kernels::{BlockId, CacheShape, KvCache, Nudge, Part, slot};
use crate::prompt::Prompt;
pub use directions::{
    Directions, FINGERPRINT, MOST_WEIGHT, PHOTOS, SCORES, TUNING, TUNING_PHOTOS, length,
};
pub use import::import;
pub use library::{Library, open};
pub use paper::looks_like_paper;

const STRONGEST: f64 = 4.0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Strengths {
    pub image_key: f64,
    pub image_value: f64,
    pub text_key: f64,
    pub text_value: f64,
}

impl Strengths {
    /// The strengths at which weighted directions are learned.
    pub const ONES: Self =
        Self { image_key: 1.0, image_value: 1.0, text_key: 1.0, text_value: 1.0 };
}

/// A request's `pti` object, which presets and arms share. What it leaves out stays as it was.
#[derive(Clone, Debug, Default, Deserialize, PartialEq)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// The name of a loaded direction file.
    pub directions: Option<String>,
    pub layers: Option<Layers>,
    key: Option<Strength>,
    value: Option<Strength>,
    image_key: Option<Strength>,
    image_value: Option<Strength>,
    text_key: Option<Strength>,
    text_value: Option<Strength>,
}

/// The first and the last layer that are shifted.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(expecting = "the first and the last layer, such as [8, 23]")]
pub struct Layers(pub usize, pub usize);

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(try_from = "f64")]
struct Strength(f64);

impl TryFrom<f64> for Strength {
    type Error = String;

    fn try_from(value: f64) -> Result<Self, String> {
        match value.abs() <= STRONGEST {
            true => Ok(Self(value)),
            false => {
                Err(format!("a strength must be from -{STRONGEST} to {STRONGEST}, not {value:?}"))
            }
        }
    }
}

impl Settings {
    pub fn with_directions(name: &str) -> Self {
        Self { directions: Some(name.into()), ..Self::default() }
    }

    /// Strengths and layers suit only their own directions, so settings that name some take
    /// nothing from `base`.
    pub fn over(self, base: Self) -> Self {
        if self.directions.is_some() {
            return self;
        }
        Self {
            directions: base.directions,
            layers: self.layers.or(base.layers),
            key: base.key,
            value: base.value,
            image_key: self.image_key.or(self.key).or(base.image_key),
            image_value: self.image_value.or(self.value).or(base.image_value),
            text_key: self.text_key.or(self.key).or(base.text_key),
            text_value: self.text_value.or(self.value).or(base.text_value),
        }
    }

    /// Those that it leaves out are as in `base`.
    pub fn strengths(&self, base: Strengths) -> Strengths {
        let pick = |single: Option<Strength>, both, base| single.or(both).map_or(base, |set| set.0);
        Strengths {
            image_key: pick(self.image_key, self.key, base.image_key),
            image_value: pick(self.image_value, self.value, base.image_value),
            text_key: pick(self.text_key, self.key, base.text_key),
            text_value: pick(self.text_value, self.value, base.text_value),
        }
    }
}

/// Strengths from a JSON object. Those that it leaves out are zero.
impl std::str::FromStr for Strengths {
    type Err = String;

    fn from_str(json: &str) -> Result<Self, String> {
        let parse = || {
            let object: serde_json::Map<_, _> = serde_json::from_str(json)?;
            let settings = Settings::deserialize(object)?;
            anyhow::ensure!(settings.directions.is_none(), "`directions` is not a strength");
            anyhow::ensure!(settings.layers.is_none(), "`layers` is not a strength");
            Ok(settings.strengths(Self::default()))
        };
        parse().map_err(|error| crate::support::wording::plain_error(&error))
    }
}

impl std::fmt::Display for Strengths {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let Self { image_key, image_value, text_key, text_value } = self;
        write!(f, "image_key {image_key}, image_value {image_value}, ")?;
        write!(f, "text_key {text_key}, text_value {text_value}")
    }
}

/// What one request does to its cache. It serialises as a response's `pti` field.
#[derive(Clone, Serialize)]
pub struct Shift {
    #[serde(rename = "directions")]
    pub name: String,
    #[serde(flatten)]
    pub strengths: Strengths,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub layers: Option<Layers>,
    /// These are zero outside `layers`.
    #[serde(skip)]
    pub directions: Arc<Directions>,
}

impl Shift {
    /// In every layer, at the strengths that the directions come with.
    pub fn stored(name: String, directions: Directions) -> Self {
        let strengths = directions.strengths;
        Self { name, strengths, layers: None, directions: Arc::new(directions) }
    }

    /// A shift toward random directions, for timing: it costs as much as a real one.
    pub fn random(shape: CacheShape) -> Self {
        let vector =
            |_| (0..shape.dims().iter().product()).map(|_| rand::random_range(-1.0..1.0)).collect();
        let strengths = Strengths::default();
        let name = String::from("random");
        let directions = Directions {
            shape,
            vectors: std::array::from_fn(vector),
            is_fitted: false,
            strengths,
            model: name.clone(),
            provenance: Default::default(),
        };
        Self::stored(name, directions)
    }

    pub fn at(&self, strengths: Strengths) -> Self {
        Self { strengths, ..self.clone() }
    }

    pub fn has_effect(&self) -> bool {
        self.strengths != Strengths::default()
    }

    /// The memory that it holds besides the loaded files: with `layers`, its own copy of the
    /// vectors.
    pub fn bytes(&self) -> usize {
        let vectors = self.directions.vectors.iter().filter(|_| self.layers.is_some());
        vectors.map(|vector| size_of_val(&**vector)).sum()
    }

    /// Shifts the last position of the stem, and then every image position.
    pub fn apply(
        &self,
        cache: &mut dyn KvCache,
        prompt: &Prompt,
        blocks: &[BlockId],
    ) -> candle_core::Result<()> {
        let text = [slot(blocks, prompt.stem_len() - 1)];
        let image: Vec<u32> = prompt.image_positions().map(|at| slot(blocks, at)).collect();
        let [image_key, image_value, text_key, text_value] = &self.directions.vectors;
        let strengths = self.strengths;
        let nudges = [
            (Part::Key, &text[..], text_key, strengths.text_key),
            (Part::Value, &text, text_value, strengths.text_value),
            (Part::Key, &image, image_key, strengths.image_key),
            (Part::Value, &image, image_value, strengths.image_value),
        ];
        let nudges = nudges.into_iter().filter(|&(.., strength)| strength != 0.0);
        cache.shift(&Vec::from_iter(nudges.map(|(part, slots, directions, strength)| Nudge {
            part,
            slots,
            directions,
            strength: strength as f32,
            is_weighted: self.directions.is_fitted,
        })))
    }
}
