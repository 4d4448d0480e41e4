//! A model with recurrent layers, whose state is kept in snapshots.

use serde_json::{Value, json};

use crate::families::{cases, serve};
use crate::harness::{
    assert_has, assert_refused, assert_same_tokens, bytes_of, copy_of, finish, pti, tuned_dtype,
    with,
};

fn cached(response: &Value) -> u64 {
    response["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

#[test]
fn new_strengths_choices_and_beams_cost_no_second_prefill() {
    let server = serve("qwen3.5", &format!("--dtype {}", tuned_dtype()));
    let cases = cases("qwen3.5");
    assert_eq!(cached(&server.chat(&cases["steered"].request())), 0);
    for name in ["unsteered", "steered"] {
        let case = &cases[name];
        let response = server.chat(&with(&case.request(), json!({"n": 3})));
        assert_eq!(cached(&response), case.prompt_tokens as u64 - 1);
        for choice in response["choices"].as_array().unwrap() {
            case.assert_agrees(&with(&response, json!({"choices": [choice]})), 0.005, name);
        }
    }
    let beams = with(&cases["steered"].request(), json!({"num_beams": 3}));
    let warm = server.chat(&beams);
    let cold = server.chat(&with(&beams, json!({"cache_salt": "cold"})));
    assert_eq!(cached(&warm), cases["steered"].prompt_tokens as u64 - 1);
    assert_same_tokens(&bytes_of(&warm), &bytes_of(&cold), "beams");
}

#[test]
fn another_question_goes_on_from_the_last_picture() {
    let server = serve("qwen3.5", &format!("--dtype {}", tuned_dtype()));
    let case = &cases("qwen3.5")["chat"];
    let mut other = case.request();
    other["messages"][3]["content"][1]["text"] =
        "Is there a dog, or is there none?".repeat(3).into();
    server.chat(&other);
    let response = server.chat(&case.request());
    assert!(cached(&response) + 64 > case.prompt_tokens as u64, "{}", response["usage"]);
    case.assert_agrees(&response, 0.005, "chat");
}

#[test]
fn a_chats_next_turn_goes_on_from_the_last_whatever_its_length() {
    let server = serve("qwen3.5", "");
    for length in 70..102 {
        let question = json!({"role": "user", "content": "7".repeat(length)});
        let ask = |messages| {
            let salt = length.to_string();
            server.chat(&json!({"messages": messages, "max_tokens": 1, "cache_salt": salt}))
        };
        let first = ask(json!([question]))["usage"]["prompt_tokens"].as_u64().unwrap();
        let next = ask(json!([question, {"role": "assistant", "content": "No"}, question]));
        assert!(cached(&next) + 36 >= first, "{length}: {}", next["usage"]);
    }
}

#[test]
fn answers_are_the_same_in_a_batch_and_through_preemption() {
    let size = if tuned_dtype() == "f32" { "448KiB" } else { "256KiB" };
    let server = serve("qwen3.5", &format!("--dtype {} --kv-cache-size {size}", tuned_dtype()));
    let cases = cases("qwen3.5");
    std::thread::scope(|scope| {
        for (name, case) in &cases {
            let server = &server;
            scope.spawn(move || {
                let request = with(&case.request(), json!({"n": 4, "max_tokens": 150}));
                let response = server.chat(&request);
                for choice in response["choices"].as_array().unwrap() {
                    let one = with(&response, json!({"choices": [choice]}));
                    case.assert_agrees(&one, 0.005, name);
                    assert_same_tokens(&bytes_of(&one), &bytes_of(&response), name);
                }
            });
        }
    });
    assert!(server.metric("vllm:num_preemptions_total") > 0.0);
}

#[test]
fn a_method_with_no_meaning_on_such_layers_is_refused() {
    let server = serve("qwen3.5", "");
    for method in ["pai", "opera"] {
        let request =
            with(&cases("qwen3.5")["steered"].request(), json!({"decoding": {method: {}}}));
        assert_refused(server.ask(&request), 400, "recurrent");
    }
}

#[test]
fn what_the_config_rules_out_is_refused_before_any_weights_are_looked_for() {
    for (section, key, value, cause) in [
        ("/text_config/rope_parameters", "rope_type", json!("yarn"), "yarn"),
        ("/text_config", "rope_scaling", json!({"rope_type": "yarn"}), "yarn"),
        ("/text_config", "layer_types", json!(["sliding_attention"]), "sliding_attention"),
        ("/text_config", "linear_num_key_heads", json!(3), "3 key heads"),
        ("", "model_type", json!("qwen3_5_moe"), "qwen3_5_moe"),
    ] {
        let folder = copy_of("families/qwen3.5");
        let file = folder.path().join("config.json");
        let mut config: Value = std::fs::read_to_string(&file).unwrap().parse().unwrap();
        config.pointer_mut(section).unwrap()[key] = value;
        std::fs::write(file, config.to_string()).unwrap();
        std::fs::remove_file(folder.path().join("model.safetensors")).unwrap();
        assert_has(&finish(pti("serve --port 0 --model").arg(folder.path()), 1), cause);
    }
}
