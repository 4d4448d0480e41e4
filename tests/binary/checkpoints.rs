//! What a checkpoint's own files say is followed as transformers follows it.

use serde_json::{Value, json};

use crate::harness::{CASES, Server, assert_has, bytes_of, pti, user, with};
use crate::scoring::Desk;
use crate::thinking::prompt_of;

/// The tiny model, with these files added or replaced.
pub fn serve(files: &[(&str, String)]) -> Server {
    let desk = Desk::new();
    desk.copy_model();
    for (name, text) in files {
        desk.write(&format!("copy/{name}"), text);
    }
    Server::start(pti("serve --port 0 --dtype f32 --model").arg(desk.path("copy"))).unwrap()
}

#[test]
fn its_generation_config_names_tokens_that_end_an_answer() {
    let case = &CASES["text alone"];
    let end = case.tokens[3];
    let length = case.tokens.iter().position(|&token| token == end).unwrap();
    for ids in [json!(end), json!([99_999, end])] {
        let server = serve(&[("generation_config.json", json!({"eos_token_id": ids}).to_string())]);
        let response =
            server.chat(&with(&case.request(), json!({"ignore_eos": null, "pti": null})));
        assert_eq!(bytes_of(&response), case.bytes[..length]);
        assert_eq!(response["choices"][0]["finish_reason"], "stop");
    }
}

#[test]
fn a_processor_that_does_not_split_makes_one_tile() {
    let mut config: Value =
        Desk::new().copy_model().read("copy/processor_config.json").parse().unwrap();
    config["image_processor"]["do_image_splitting"] = false.into();
    let server = serve(&[("processor_config.json", config.to_string())]);
    let case = &CASES["low"];
    let request = with(&case.request(), json!({"pti": null})).to_string();
    for detail in ["auto", "high"] {
        let response =
            server.chat(&request.replace(r#""low""#, &json!(detail).to_string()).parse().unwrap());
        assert_eq!(response["usage"]["prompt_tokens"], case.prompt_tokens);
    }
}

#[test]
fn whole_weights_beat_a_stale_index_and_a_json_template_beats_the_other() {
    let server = serve(&[
        (
            "model.safetensors.index.json",
            json!({"weight_map": {"a": "gone.safetensors"}}).to_string(),
        ),
        ("chat_template.json", json!({"chat_template": "From JSON:"}).to_string()),
    ]);
    assert_has(&prompt_of(&server, &user(json!("Hi"))), "From JSON:");
}
