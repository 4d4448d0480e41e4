//! Methods that work while decoding, alone or on top of the shift. Each is one file, behind
//! [`Method`].

mod opera;
mod pai;
mod vcd;
mod vista;
pub mod vti;

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::engine::{Method, Output, Request};
use crate::kernels::likeliest;
use crate::prompt::{Message, Prompt, PromptError, Prompter};

/// A request's `decoding` field. What it leaves out is as the method's authors set it.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Spec {
    Vcd(vcd::Vcd),
    Pai(pai::Pai),
    Vista(vista::Vista),
    Vti(vti::Vti),
    Opera(opera::Opera),
}

/// What the methods need to know of the loaded model.
pub struct Methods {
    pub layers: usize,
    /// Whether some of the layers keep a state, in place of attending.
    pub is_recurrent: bool,
    pub vti: Option<Arc<vti::Directions>>,
}

/// A request with at least one picture.
pub struct Subject<'a> {
    pub prompt: &'a Arc<Prompt>,
    pub messages: &'a [Message],
    pub prompter: &'a Prompter,
    pub seed: u64,
}

impl Subject<'_> {
    fn blind(&self) -> Result<Arc<Prompt>, PromptError> {
        self.prompter.without_pictures(self.messages).map(Arc::new)
    }
}

impl Spec {
    /// The field is neither `null` nor `false`.
    pub fn parse(mut value: Value) -> Result<Self> {
        let mut named = value.as_object_mut().into_iter().flat_map(|object| object.values_mut());
        match (named.next(), named.next()) {
            (Some(Value::Object(settings)), None) => settings.retain(|_, value| !value.is_null()),
            _ => bail!(
                r#"it must be like {{"vcd": {{}}}}, with one of vcd, pai, vista, vti and opera"#
            ),
        }
        Ok(serde_path_to_error::deserialize(value)?)
    }

    /// The default number of beams, for a method that always searches by beams.
    pub fn beams(&self) -> Option<usize> {
        if let Self::Opera(settings) = self { settings.beams() } else { None }
    }
}

impl Methods {
    /// The digests of the photos that VTI's directions were made from.
    pub fn vti_photos(&self) -> impl Iterator<Item = &str> {
        self.vti.iter().flat_map(|directions| &directions.photos).map(String::as_str)
    }

    pub fn check(&self, spec: &Spec) -> Result<()> {
        match spec {
            Spec::Pai(_) if self.is_recurrent => bail!(
                "`pai` strengthens each layer's attention to the picture, and this model's recurrent layers have no attention"
            ),
            Spec::Opera(_) if self.is_recurrent => bail!(
                "`opera` takes tokens back, and this model's recurrent layers cannot forget a token"
            ),
            Spec::Vcd(settings) => settings.check(),
            Spec::Pai(settings) => settings.check(self.layers),
            Spec::Vista(settings) => settings.check(self.layers),
            Spec::Vti(settings) => settings.check(self.vti.is_some()),
            Spec::Opera(settings) => settings.check(),
        }
    }

    /// `spec` must have passed [`Methods::check`].
    pub fn start(&self, spec: &Spec, subject: &Subject) -> Result<Arc<dyn Method>, PromptError> {
        Ok(match spec {
            Spec::Vcd(settings) => Arc::new(settings.start(subject)),
            Spec::Pai(settings) => Arc::new(settings.start(subject, self.layers)?),
            Spec::Vista(settings) => Arc::new(settings.start(subject, self.layers)?),
            Spec::Vti(settings) => {
                Arc::new(settings.start(subject, self.vti.as_ref().expect("it was checked")))
            }
            Spec::Opera(settings) => Arc::new(settings.start(subject, self.layers)),
        })
    }
}

fn within<T: PartialOrd + Display>(key: &str, value: T, range: RangeInclusive<T>) -> Result<()> {
    ensure!(
        range.contains(&value),
        "`{key}` must be from {} to {}, not {value}",
        range.start(),
        range.end()
    );
    Ok(())
}

/// The first and the last layer of a range, counted from 0. `None` means the method's default.
pub type Layers = Option<[usize; 2]>;

fn check_layers(layers: Layers, count: usize) -> Result<()> {
    let fits = layers.is_none_or(|[first, last]| first <= last && last < count);
    ensure!(fits, "`layers` must be the first and the last, from 0 to {}", count - 1);
    Ok(())
}

/// The given `layers`, or else the authors' range in their model of 32 layers, scaled to `count`.
fn layer_range(layers: Layers, [first, last]: [usize; 2], count: usize) -> RangeInclusive<usize> {
    let edge = |of_32: usize| (of_32 * count + 16) / 32;
    let [first, last] = layers.unwrap_or([edge(first).min(edge(last + 1) - 1), edge(last + 1) - 1]);
    first..=last
}

/// `first + weight · (first − other)`, among the tokens that are at least `beta` times as likely as the
/// best. `other` is the second strand, if there is one.
fn contrast(request: &Request, mut strands: Vec<Output>, weight: f32, beta: f32) -> Output {
    let mut output = strands.remove(0);
    let logits = &mut output.logits;
    let other = strands.first().map(|strand| &strand.logits);
    // These constraints may forbid every token that passes the cut. So the cut is then finite, and
    // the best of the other tokens can still be chosen.
    let is_constrained = request.guide.is_some() || request.stopping.min_tokens > 0;
    let floor = likeliest(logits).1 + beta.ln();
    let cut = if is_constrained { -1e4 } else { f32::NEG_INFINITY };
    for (token, logit) in logits.iter_mut().enumerate() {
        let gain = other.map_or(0.0, |other| weight * (*logit - other[token]));
        *logit += if *logit < floor { cut } else { gain };
    }
    output
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn default_layers_keep_their_share_of_the_depth() {
        let ranges = |count| [[2, 31], [25, 30]].map(|authors| layer_range(None, authors, count));
        assert_eq!(ranges(32), [2..=31, 25..=30]);
        assert_eq!(ranges(64), [4..=63, 50..=61]);
        assert_eq!(ranges(1), [0..=0, 0..=0]);
    }
}
