//! A decoder's settings, and the refusal of those that we cannot run.

use anyhow::{Result, bail, ensure};
use serde::Deserialize;

use crate::kernels::{Activation, RecurrenceShape};
use crate::model::layers::LayerShape;
use crate::model::rope::{Rope, RopeConfig};

/// What the weights' shapes do not tell. Configs leave out the defaults of `LlamaConfig`.
#[derive(Clone, Deserialize)]
#[serde(default)]
pub struct Config {
    pub hidden_size: Option<usize>,
    pub num_attention_heads: usize,
    pub num_key_value_heads: Option<usize>,
    pub head_dim: Option<usize>,
    pub num_hidden_layers: usize,
    /// One for each layer. With `None`, every layer is an attention layer.
    pub layer_types: Option<Vec<String>>,
    /// With no `layer_types`, this says that the layers after the first `max_window_layers` attend
    /// within a sliding window.
    pub use_sliding_window: Option<bool>,
    pub max_window_layers: Option<usize>,
    pub hidden_act: String,
    #[serde(alias = "num_local_experts", alias = "n_routed_experts")]
    pub num_experts: Option<usize>,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    pub rope_theta: f32,
    pub rope_scaling: Option<RopeConfig>,
    pub rope_parameters: Option<RopeConfig>,
    /// How much of each head RoPE rotates.
    #[serde(skip)]
    pub rotated_share: f32,
    /// Past this many tokens, queries grow with the logarithm of their position.
    #[serde(skip)]
    pub logn_length: Option<usize>,
    /// The shape of the recurrent layers, if there are any.
    #[serde(skip)]
    pub recurrence: Option<RecurrenceShape>,
    /// Whether each head's query is followed by a gate for that head's output.
    #[serde(skip)]
    pub has_gates: bool,
    /// What is added to a norm's stored scale.
    #[serde(skip)]
    pub norm_offset: f64,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            hidden_size: None,
            num_attention_heads: 32,
            num_key_value_heads: None,
            head_dim: None,
            num_hidden_layers: 32,
            layer_types: None,
            use_sliding_window: None,
            max_window_layers: None,
            hidden_act: "silu".into(),
            num_experts: None,
            max_position_embeddings: 2048,
            rms_norm_eps: 1e-6,
            rope_theta: 1e4,
            rope_scaling: None,
            rope_parameters: None,
            rotated_share: 1.0,
            logn_length: None,
            recurrence: None,
            has_gates: false,
            norm_offset: 0.0,
        }
    }
}

impl Config {
    pub const ATTENDS: &str = "full_attention";
    pub const RECURS: &str = "linear_attention";

    pub fn rope(&mut self) -> &mut RopeConfig {
        self.rope_parameters.get_or_insert_with(|| self.rope_scaling.take().unwrap_or_default())
    }

    /// Makes every check that needs no weights, so that a model is refused before the download.
    pub fn check(&self) -> Result<()> {
        let activation = &self.hidden_act;
        ensure!(
            self.num_experts.unwrap_or(0) == 0,
            "it is a mixture of experts, which is not supported"
        );
        ensure!(activation == "silu", "its decoder's activation `{activation}` is not supported");
        self.check_layer_types()?;
        for rope in [&self.rope_scaling, &self.rope_parameters].into_iter().flatten() {
            rope.check()?;
        }
        if let Some(width) = self.hidden_size {
            self.make_rope(self.layer_shape(width)?.head_dim)?;
        }
        Ok(())
    }

    fn check_layer_types(&self) -> Result<()> {
        let Some(kinds) = &self.layer_types else {
            let slides = self.use_sliding_window == Some(true)
                && self.max_window_layers.is_some_and(|whole| whole < self.num_hidden_layers);
            ensure!(!slides, "its layers with a sliding window are not supported");
            return Ok(());
        };
        let is_known =
            |kind: &str| kind == Self::ATTENDS || kind == Self::RECURS && self.recurrence.is_some();
        if let Some(kind) = kinds.iter().find(|kind| !is_known(kind)) {
            bail!("its layers of the type `{kind}` are not supported");
        }
        ensure!(
            kinds.len() == self.num_hidden_layers,
            "its `layer_types` do not fit its {} layers",
            self.num_hidden_layers
        );
        ensure!(kinds.iter().any(|kind| kind == Self::ATTENDS), "none of its layers attends");
        Ok(())
    }

    /// `None` if that layer attends.
    pub fn recurrence_of(&self, layer: usize) -> Option<RecurrenceShape> {
        let kinds = self.layer_types.as_ref()?;
        self.recurrence.filter(|_| kinds[layer] == Self::RECURS)
    }

    fn rope_config(&self) -> RopeConfig {
        self.rope_parameters.clone().or(self.rope_scaling.clone()).unwrap_or_default()
    }

    pub(super) fn make_rope(&self, head_dim: usize) -> Result<Rope> {
        let rotated = (head_dim as f32 * self.rotated_share) as usize;
        ensure!(
            (2..=head_dim).contains(&rotated),
            "its RoPE cannot rotate {} of each head",
            self.rotated_share
        );
        Rope::new(&self.rope_config(), self.rope_theta, rotated)
    }

    pub(super) fn layer_shape(&self, width: usize) -> Result<LayerShape> {
        let heads = self.num_attention_heads;
        let kv_heads = self.num_key_value_heads.unwrap_or(heads);
        let head_dim = self.head_dim.unwrap_or(width / heads.max(1));
        ensure!(
            ![heads, head_dim, self.num_hidden_layers].contains(&0)
                && heads.is_multiple_of(kv_heads)
                && head_dim.is_multiple_of(2),
            "its decoder cannot have {heads} heads of {head_dim} over {kv_heads} KV heads"
        );
        Ok(LayerShape {
            width,
            heads,
            kv_heads,
            head_dim,
            eps: self.rms_norm_eps,
            norm_offset: self.norm_offset,
            activation: Activation::Identity,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sliding_window_is_refused_only_if_a_layer_uses_it() {
        let sliding_after = |layers| {
            Config {
                use_sliding_window: Some(true),
                max_window_layers: Some(layers),
                ..Config::default()
            }
            .check()
        };
        assert!(sliding_after(31).unwrap_err().to_string().contains("sliding window"));
        assert!(sliding_after(32).is_ok());
    }
}
