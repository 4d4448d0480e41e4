//! One file for each family: where its config and weights are, and how its parts connect.

mod deepseek;
mod llava;
mod qwen2_vl;
mod qwen3_5;
mod qwen_vl;
mod smolvlm;
#[cfg(test)]
mod tests;

use anyhow::{Result, bail};

use super::ImageEncoder;
use super::decoder::Decoder;
use super::source::Source;
use crate::prompt::Prompter;

const SUPPORTED: &str = "The supported models are SmolVLM (`idefics3`), SmolVLM2 (`smolvlm`), \
    LLaVA-1.5 from llava-hf (`llava`), \
    Qwen-VL-Chat (`qwen`), DeepSeek-VL (`multi_modality`, `deepseek_vl`, `deepseek_vl_hybrid`), \
    Qwen2.5-VL (`qwen2_5_vl`), the dense Qwen3-VL (`qwen3_vl`) and the dense Qwen3.5 (`qwen3_5`)";

pub(super) struct Family {
    pub decoder: Decoder,
    pub encoder: Box<dyn ImageEncoder>,
    pub prompter: Prompter,
}

pub(super) fn load(source: &Source) -> Result<Family> {
    let config = &source.config;
    let text = |pointer: &str| config.pointer(pointer).and_then(|value| value.as_str());
    // Different models share some `model_type`s, so their decoders and towers are checked too.
    let kind = text("/model_type").unwrap_or("unnamed");
    let decoder = text("/text_config/model_type");
    let has_llama = decoder.is_none_or(|decoder| decoder == "llama");
    match kind {
        "idefics3" | "smolvlm" if has_llama => smolvlm::load(source),
        "llava" if has_llama && text("/vision_config/model_type") == Some("clip_vision_model") => {
            llava::load(source)
        }
        "qwen" if config["visual"].is_object() => qwen_vl::load(source),
        "multi_modality" if config["gen_vision_config"].is_null() => {
            deepseek::load_original(source)
        }
        "deepseek_vl" | "deepseek_vl_hybrid" => deepseek::load_port(source),
        "qwen2_5_vl" | "qwen3_vl" => qwen2_vl::load(source),
        "qwen3_5" => qwen3_5::load(source),
        "idefics3" | "smolvlm" | "llava" | "qwen" | "multi_modality" => {
            bail!("it is a `{kind}` model with another decoder or tower than ours. {SUPPORTED}")
        }
        _ => bail!("its architecture is `{kind}`. {SUPPORTED}"),
    }
}
