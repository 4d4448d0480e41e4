//! What a request gets where it says nothing.

use serde_json::{Value, json};

use crate::harness::{CASES, Server, assert_has, copy_of, finish, pti, text_of, user, with};
use crate::responses::respond;

#[test]
fn a_request_beats_its_preset_which_beats_the_server_which_beats_the_checkpoint() {
    let folder = copy_of("tiny");
    let generation = folder.path().join("generation_config.json");
    let config = folder.path().join("pti.toml");
    std::fs::write(
        generation,
        r#"{"do_sample": true, "temperature": 0.7, "top_p": 0.8, "top_k": 4}"#,
    )
    .unwrap();
    std::fs::write(&config, "default_top_p = 0.9\n[presets.hot]\ntemperature = 2\nmax_tokens = 30")
        .unwrap();
    let flags = format!("--model {} --config {}", folder.path().display(), config.display());
    let flags = format!("serve --port 0 --served-model-name m --default-max-tokens 20 {flags}");
    let server = Server::start(&mut pti(&flags)).unwrap();
    let plain = Server::start(&mut pti("serve --port 0 --model tiny")).unwrap();

    let request =
        with(&user(json!("Hi")), json!({"seed": 1, "ignore_eos": true, "max_tokens": null}));
    let usual = json!({"temperature": 0.7, "top_p": 0.9, "top_k": 4, "max_tokens": 20});
    for (asked, differences) in [
        (json!({}), json!({})),
        (json!({"model": "m:hot"}), json!({"temperature": 2, "max_tokens": 30})),
        (
            json!({"model": "m:hot", "top_k": -1, "max_tokens": 40}),
            json!({"temperature": 2, "top_k": 0, "max_tokens": 40}),
        ),
        (json!({"max_tokens": -1}), json!({"max_tokens": null})),
    ] {
        let expected = plain.chat(&with(&with(&request, usual.clone()), differences));
        assert_eq!(text_of(&server.chat(&with(&request, asked))), text_of(&expected));
    }
    server.chat(&with(&request, json!({"num_beams": 2})));
    assert_eq!(respond(&server, &json!({"input": "Hi"})).1["temperature"], 0.7);
}

#[test]
fn the_operator_sets_detail_and_a_system_prompt_for_requests_without_them() {
    let server = Server::tiny("--default-detail low --default-system-prompt Brief.");
    let plain = Server::tiny("");
    let asked = |detail: &str, system: Option<&str>| {
        let text =
            CASES["low"].request().to_string().replace(r#""low""#, &json!(detail).to_string());
        let mut request: Value = text.parse().unwrap();
        if let Some(text) = system {
            request["messages"]
                .as_array_mut()
                .unwrap()
                .insert(0, json!({"role": "system", "content": text}));
        }
        request
    };
    for (given, meant) in [
        (asked("auto", None), asked("low", Some("Brief."))),
        (asked("high", Some("Long.")), asked("high", Some("Long."))),
    ] {
        let [given, meant] = [server.chat(&given), plain.chat(&meant)];
        assert_eq!(given["usage"]["prompt_tokens"], meant["usage"]["prompt_tokens"]);
        assert_eq!(text_of(&given), text_of(&meant));
    }
}

#[test]
fn a_default_out_of_range_stops_the_start_unless_it_is_the_checkpoints() {
    let printed = finish(&mut pti("serve --model tiny --default-presence-penalty -3"), 1);
    assert_has(&printed, "`presence_penalty`: it must be from -2 to 2");

    let folder = copy_of("tiny");
    std::fs::write(folder.path().join("generation_config.json"), r#"{"top_p": 7}"#).unwrap();
    let server =
        Server::start(&mut pti(&format!("serve --port 0 --model {}", folder.path().display())))
            .unwrap();
    assert_has(&server.startup_log, "not using the model's generation_config.json: `top_p`");
    server.chat(&user(json!("Hi")));
}
