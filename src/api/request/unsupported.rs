//! Fields of OpenAI's, vLLM's or llama.cpp's that, if ignored, would give an answer that was not asked for.

use serde_json::{Map, Value, json};

use crate::api::error::ApiError;

pub const OLD_FUNCTIONS: &str = "this is the old form of tool calls. Use `tools` and `tool_calls`";
const NO_HISTORY: &str =
    "this server stores nothing of a request's input, so send the whole conversation each time";

pub fn refuse(fields: &Map<String, Value>) -> Result<(), ApiError> {
    const NOT_OFFERED: &str = "this server does not offer it";
    const NO_SUCH_SAMPLER: &str =
        "this server samples by `temperature`, `top_k`, `top_p` and `min_p`";
    // The fields, their values that ask for nothing, and the reason for refusing the rest.
    let unsupported: [(&str, &[Value], &str); 21] = [
        ("functions", &[json!([])], OLD_FUNCTIONS),
        ("function_call", &[json!("none"), json!("auto")], OLD_FUNCTIONS),
        (
            "guided_choice guided_regex guided_json guided_grammar guided_whitespace_pattern",
            &[],
            "use its successor `structured_outputs`, with `choice`, `regex` or `json` in it",
        ),
        ("modalities audio", &[json!(["text"])], "this server answers in text only"),
        ("previous_response_id conversation background", &[json!(false)], NO_HISTORY),
        ("use_beam_search", &[json!(false)], "ask for beams with `num_beams`"),
        (
            "web_search_options echo include_stop_str_in_output \
             prompt_logprobs chat_template truncate_prompt_tokens \
             return_tokens_as_token_ids return_token_ids return_prompt_text return_tokens \
             post_sampling_probs watermarking prompt_embeds structural_tag",
            &[json!(false)],
            NOT_OFFERED,
        ),
        (
            "bad_words allowed_token_ids mm_processor_kwargs media_io_kwargs documents \
             logits_processors vllm_xargs kv_transfer_params ec_transfer_params lora response_fields",
            &[json!([]), json!({})],
            NOT_OFFERED,
        ),
        ("reasoning_format", &[json!("auto"), json!("deepseek")], "a thought has its own field"),
        ("truncation", &[json!("disabled")], "this server never cuts a prompt"),
        ("best_of", &[json!(1)], NOT_OFFERED),
        ("n_cmpl", &[json!(1)], "ask for several answers with `n`"),
        ("logprob_token_ids n_probs", &[json!(0), json!([])], "ask for `top_logprobs`"),
        ("grammar json_schema", &[json!("")], "ask for a format with `response_format`"),
        ("add_special_tokens", &[json!(false)], "the chat template adds the special tokens"),
        ("priority", &[json!(0)], "this server takes requests in turn"),
        ("repetition_detection", &[json!({})], "an answer with no `max_tokens` ends if it loops"),
        ("typical_p tfs_z", &[json!(1)], NO_SUCH_SAMPLER),
        ("min_keep", &[json!(0), json!(1)], NO_SUCH_SAMPLER),
        (
            "dynatemp_range dry_multiplier xtc_probability mirostat top_n_sigma adaptive_target samplers",
            &[json!(0), json!(-1), json!([])],
            NO_SUCH_SAMPLER,
        ),
        ("n_indent t_max_predict_ms", &[json!(0), json!(-1)], NOT_OFFERED),
    ];
    for (names, harmless, reason) in unsupported {
        let has_effect =
            |value: &Value| !value.is_null() && !harmless.iter().any(|other| is_same(value, other));
        if let Some(name) = names.split(' ').find(|&name| fields.get(name).is_some_and(has_effect))
        {
            return Err(ApiError::against_rule(name, reason));
        }
    }
    Ok(())
}

/// Clients write 1 as 1.0 too.
fn is_same(one: &Value, other: &Value) -> bool {
    one == other || one.is_number() && one.as_f64() == other.as_f64()
}
