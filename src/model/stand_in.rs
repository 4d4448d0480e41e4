//! What stands in for a checkpoint's other files, when there is only its `config.json`.

use std::collections::HashMap;

use anyhow::{Context, Result, bail};
use serde_json::{Value, json};

use super::decoder;
use crate::kernels::RecurrenceShape;

pub fn template(placeholder: &str) -> String {
    format!(
        "{{% for message in messages %}}USER: {{% for part in message.content %}}\
         {{{{ part.text or '{placeholder}' }}}} {{% endfor %}}{{% endfor %}}ASSISTANT:"
    )
}

/// Image settings with the keys of several families at once. Each family reads those it needs.
pub fn image_config(config: &Value) -> Value {
    let side = config["vision_config"]["image_size"].as_u64().unwrap_or(224);
    let mut settings = json!({
        "image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5], "min_size": 14, "resample": 3,
        "size": {"shortest_edge": side, "longest_edge": 4 * side},
        "max_image_size": {"longest_edge": side},
        "do_normalize": true, "min_pixels": 0, "max_pixels": u32::MAX,
    });
    if config["high_res_vision_config"].is_object() {
        settings["high_res_image_mean"] = settings["image_mean"].clone();
        settings["high_res_image_std"] = settings["image_std"].clone();
    }
    settings
}

pub fn vocabulary_size(config: &Value) -> usize {
    number(text_config(config), "vocab_size").unwrap_or(32_000)
}

/// The shape of each tensor, under the names that our networks use.
pub fn tensors(config: &Value, text: &decoder::Config) -> Result<HashMap<String, Vec<usize>>> {
    let mut list = List::default();
    let vision = &config["vision_config"];
    let kind = config["model_type"].as_str().unwrap_or_default();
    let width = list.decoder(text_config(config), text, vocabulary_size(config), kind);
    match kind {
        "idefics3" | "smolvlm" => {
            let merged =
                list.vit(vision, false)? * number(config, "scale_factor").unwrap_or(2).pow(2);
            list.linear("model.connector.modality_projection.proj", merged, width, false);
        }
        "llava" | "deepseek_vl" => {
            let tower = list.vit(vision, kind == "llava")?;
            list.mlp(
                if kind == "llava" { "projector" } else { "aligner" },
                [tower, width, width],
                false,
                true,
            );
        }
        "deepseek_vl_hybrid" => {
            let low = list.vit(vision, false)?;
            let high = list.sam(&config["high_res_vision_config"])?;
            list.linear("aligner.low_up_proj", low, width / 2, true);
            list.linear("aligner.high_up_proj", high, width / 2, true);
            list.linear("aligner.fc2", width, width, true);
        }
        "qwen" => list.resampled_tower(&config["visual"], width)?,
        "qwen2_5_vl" | "qwen3_vl" | "qwen3_5" => list.native_tower(vision, width, kind)?,
        _ => {
            bail!("its config.json does not give its tower's sizes. Use deepseek-community's port")
        }
    }
    Ok(list.0)
}

fn text_config(config: &Value) -> &Value {
    if config["text_config"].is_object() { &config["text_config"] } else { config }
}

fn number(config: &Value, key: &str) -> Result<usize> {
    let size = config[key].as_u64().filter(|size| (1..1 << 20).contains(size));
    Ok(size
        .with_context(|| format!("its config.json gives no `{key}`, which random weights need"))?
        as usize)
}

fn numbers<const N: usize>(config: &Value, keys: [&str; N]) -> Result<[usize; N]> {
    let sizes = keys.iter().map(|key| number(config, key)).collect::<Result<Vec<_>>>()?;
    Ok(std::array::from_fn(|index| sizes[index]))
}

#[derive(Default)]
struct List(HashMap<String, Vec<usize>>);

impl List {
    fn add(&mut self, name: impl ToString, dims: &[usize]) {
        self.0.insert(name.to_string(), dims.into());
    }

    /// A weight, and a bias for its first dimension.
    fn part(&mut self, name: &str, dims: &[usize], has_bias: bool) {
        self.add(format!("{name}.weight"), dims);
        self.0.extend(has_bias.then(|| (format!("{name}.bias"), vec![dims[0]])));
    }

    fn linear(&mut self, name: &str, inputs: usize, outputs: usize, has_bias: bool) {
        self.part(name, &[outputs, inputs], has_bias);
    }

    fn mlp(
        &mut self,
        name: &str,
        [inputs, hidden, outputs]: [usize; 3],
        is_gated: bool,
        has_bias: bool,
    ) {
        for first in if is_gated { &["gate_proj", "up_proj"][..] } else { &["fc1"] } {
            self.linear(&format!("{name}.{first}"), inputs, hidden, has_bias);
        }
        self.linear(&format!("{name}.fc2"), hidden, outputs, has_bias);
    }

    /// A tower's layers. The gated kind has RMSNorm.
    fn blocks(&mut self, tower: &str, [count, width, hidden]: [usize; 3], is_gated: bool) {
        for block in (0..count).map(|index| format!("{tower}.blocks.{index}")) {
            self.part(&format!("{block}.norm1"), &[width], !is_gated);
            self.part(&format!("{block}.norm2"), &[width], !is_gated);
            self.linear(&format!("{block}.attn.qkv"), width, 3 * width, true);
            self.linear(&format!("{block}.attn.proj"), width, width, true);
            self.mlp(&format!("{block}.mlp"), [width, hidden, width], is_gated, true);
        }
    }

    /// Returns the decoder's width. As in transformers, sizes that a config leaves out are those of
    /// Llama-2-7B.
    fn decoder(
        &mut self,
        config: &Value,
        text: &decoder::Config,
        vocabulary: usize,
        kind: &str,
    ) -> usize {
        let size = |key, default| number(config, key).unwrap_or(default);
        let width = size("hidden_size", 4096);
        let hidden = size("intermediate_size", 11_008) / if kind == "qwen" { 2 } else { 1 };
        for index in 0..text.num_hidden_layers {
            let layer = format!("text.layers.{index}");
            self.part(&format!("{layer}.norm1"), &[width], false);
            self.part(&format!("{layer}.norm2"), &[width], false);
            self.mlp(&format!("{layer}.mlp"), [width, hidden, width], true, false);
            match text.recurrence_of(index) {
                Some(shape) => self.recurrence(&format!("{layer}.linear_attn"), shape, width),
                None => self.attention(&format!("{layer}.attn"), text, width, kind),
            }
        }
        self.add("text.embed_tokens.weight", &[vocabulary, width]);
        self.part("text.norm", &[width], false);
        width
    }

    fn attention(&mut self, name: &str, text: &decoder::Config, width: usize, kind: &str) {
        let heads = text.num_attention_heads;
        let head_dim = text.head_dim.unwrap_or(width / heads.max(1));
        let queries = heads * head_dim * if text.has_gates { 2 } else { 1 };
        let keys = text.num_key_value_heads.unwrap_or(heads) * head_dim;
        let has_bias = ["qwen", "qwen2_5_vl"].contains(&kind);
        for (part, outputs) in [("q_proj", queries), ("k_proj", keys), ("v_proj", keys)] {
            self.linear(&format!("{name}.{part}"), width, outputs, has_bias);
        }
        self.linear(&format!("{name}.proj"), heads * head_dim, width, false);
        if ["qwen3_vl", "qwen3_5"].contains(&kind) {
            self.part(&format!("{name}.q_norm"), &[head_dim], false);
            self.part(&format!("{name}.k_norm"), &[head_dim], false);
        }
    }

    fn recurrence(&mut self, name: &str, shape: RecurrenceShape, width: usize) {
        let heads = shape.heads;
        let inputs =
            [("qkv", shape.channels()), ("z", shape.outputs()), ("b", heads), ("a", heads)];
        for (part, outputs) in inputs {
            self.linear(&format!("{name}.in_proj_{part}"), width, outputs, false);
        }
        self.part(&format!("{name}.conv1d"), &[shape.channels(), 1, shape.taps], false);
        self.add(format!("{name}.A_log"), &[heads]);
        self.add(format!("{name}.dt_bias"), &[heads]);
        self.part(&format!("{name}.norm"), &[shape.value_dim], false);
        self.linear(&format!("{name}.out_proj"), shape.outputs(), width, false);
    }

    /// CLIP or SigLIP. Returns its width.
    fn vit(&mut self, config: &Value, is_clip: bool) -> Result<usize> {
        let [width, side, patch] = numbers(config, ["hidden_size", "image_size", "patch_size"])?;
        let count = number(config, "num_hidden_layers").unwrap_or(12);
        self.blocks(
            "vision",
            [count, width, number(config, "intermediate_size").unwrap_or(3072)],
            false,
        );
        self.part("vision.patch_embed.proj", &[width, 3, patch, patch], !is_clip);
        self.add("vision.pos_embed", &[(side / patch).pow(2) + usize::from(is_clip), width]);
        self.part("vision.norm", &[width], true);
        if is_clip {
            self.add("vision.class_embedding", &[width]);
            self.part("vision.pre_norm", &[width], true);
        }
        Ok(width)
    }

    /// Returns the width of its output.
    fn sam(&mut self, config: &Value) -> Result<usize> {
        let [count, width, heads, side, patch, window, neck] = numbers(
            config,
            [
                "num_hidden_layers",
                "hidden_size",
                "num_attention_heads",
                "image_size",
                "patch_size",
                "window_size",
                "output_channels",
            ],
        )?;
        self.blocks("sam", [count, width, 4 * width], false);
        for index in 0..count {
            let is_global = config["global_attn_indexes"]
                .as_array()
                .is_some_and(|all| all.contains(&json!(index)));
            let distances = 2 * if is_global { (side / patch).max(1) } else { window } - 1;
            for axis in ["h", "w"] {
                self.add(
                    format!("sam.blocks.{index}.attn.rel_pos_{axis}"),
                    &[distances, width / heads],
                );
            }
        }
        self.part("sam.patch_embed.proj", &[width, 3, patch, patch], true);
        self.add("sam.pos_embed", &[(side / patch).pow(2), width]);
        for name in ["sam.neck", "sam.neck_hd"] {
            self.part(&format!("{name}.0"), &[neck, width, 1, 1], false);
            self.part(&format!("{name}.1"), &[neck], true);
            self.part(&format!("{name}.2"), &[neck, neck, 3, 3], false);
            self.part(&format!("{name}.3"), &[neck], true);
        }
        self.part("sam.downsamples.0", &[2 * neck, neck, 3, 3], false);
        self.part("sam.downsamples.1", &[4 * neck, 2 * neck, 3, 3], false);
        self.add("sam.hd_alpha_downsamples", &[1]);
        Ok(4 * neck)
    }

    /// Qwen-VL-Chat's tower and resampler.
    fn resampled_tower(&mut self, config: &Value, outputs: usize) -> Result<()> {
        let [count, width, patch] = numbers(config, ["layers", "width", "patch_size"])?;
        let hidden = (width as f64 * config["mlp_ratio"].as_f64().unwrap_or(4.0)) as usize;
        let queries = number(config, "n_queries").unwrap_or(256);
        self.blocks("vision", [count, width, hidden], false);
        self.part("vision.patch_embed.proj", &[width, 3, patch, patch], false);
        self.add("vision.pos_embed", &[256, width]);
        self.part("vision.pre_norm", &[width], true);
        self.add("connector.attn_pool.query", &[queries, outputs]);
        self.add("connector.attn_pool.pos_embed", &[queries, outputs]);
        self.linear("connector.attn_pool.kv_proj", width, outputs, false);
        self.linear("connector.attn_pool.attn.in_proj", outputs, 3 * outputs, true);
        self.linear("connector.attn_pool.attn.proj", outputs, outputs, true);
        for norm in ["attn_pool.ln_q", "attn_pool.ln_kv", "ln_post"] {
            self.part(&format!("connector.{norm}"), &[outputs], true);
        }
        self.add("connector.proj", &[outputs, outputs]);
        Ok(())
    }

    /// The tower of Qwen2.5-VL and later.
    fn native_tower(&mut self, config: &Value, outputs: usize, kind: &str) -> Result<()> {
        let is_qwen3 = kind != "qwen2_5_vl";
        let [width, hidden] = numbers(config, ["hidden_size", "intermediate_size"])?;
        let size = |key, default| number(config, key).unwrap_or(default);
        let patch = size("patch_size", 14);
        let joined = width * size("spatial_merge_size", 2).pow(2);
        self.blocks("vision", [size("depth", 32), width, hidden], !is_qwen3);
        self.part("vision.patch_embed.proj", &[width, 3, patch, patch], is_qwen3);
        self.part("vision.merger.norm", &[width], is_qwen3);
        self.mlp("vision.merger", [joined, joined, outputs], false, true);
        if is_qwen3 {
            self.add("vision.pos_embed.weight", &[size("num_position_embeddings", 2304), width]);
            let usual = if kind == "qwen3_vl" { 3 } else { 0 };
            for index in 0..config["deepstack_visual_indexes"].as_array().map_or(usual, Vec::len) {
                let merger = format!("vision.deepstack_merger_list.{index}");
                self.part(&format!("{merger}.norm"), &[joined], true);
                self.mlp(&merger, [joined, joined, outputs], false, true);
            }
        }
        Ok(())
    }
}
