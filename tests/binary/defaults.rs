//! What a request gets where it says nothing.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::fit::{desk, direction_file};
use crate::harness::{
    CASES, Server, assert_has, bytes_of, copy_of, finish, image_part, pti, text_of, user, with,
};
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

#[test]
fn with_no_sampling_field_one_choice_is_greedy_and_several_differ() {
    let case = &CASES["text alone"];
    let request = with(&case.request(), json!({"temperature": null, "seed": 1, "pti": null}));
    // The second is as Qwen2.5-VL's, which says greedy in another way.
    for generation in [
        "{}",
        r#"{"do_sample": true, "top_k": 1, "temperature": 0.1}"#,
        r#"{"do_sample": false, "top_p": 0.5}"#,
    ] {
        let folder = copy_of("tiny");
        std::fs::write(folder.path().join("generation_config.json"), generation).unwrap();
        let server =
            Server::start(pti("serve --port 0 --dtype f32 --model").arg(folder.path())).unwrap();
        let bytes = |fields| bytes_of(&server.chat(&with(&request, fields)));
        assert_eq!(bytes(json!({})), case.bytes, "{generation}");
        assert_eq!(bytes(json!({"top_p": 1, "top_k": -1})), case.bytes);
        // A filter would have no effect on a greedy answer.
        assert_eq!(bytes(json!({"top_p": 0.9})), bytes(json!({"top_p": 0.9, "temperature": 1})));
        assert_ne!(bytes(json!({"temperature": 1})), case.bytes);
        let several = server.chat(&with(&request, json!({"n": 3})))["choices"].take();
        let texts = several.as_array().unwrap().iter().map(|choice| &choice["message"]);
        assert_eq!(texts.collect::<HashSet<_>>().len(), 3);
    }
}

#[test]
fn for_the_same_choices_every_command_asks_the_engine_the_same() {
    const ASKING: &str = "answering with ";
    for (generation, flags, detail, max_tokens, part) in [
        ("{}", "", "auto", None, "temperature 0, top_p 1"),
        ("{}", "--detail low --max-tokens 9", "low", Some(9), "1 tiles"),
        (
            r#"{"temperature": 0.6, "top_k": 5, "repetition_penalty": 1.1}"#,
            "--max-tokens 5",
            "auto",
            Some(5),
            "temperature 0.6, top_p 1, top_k 5",
        ),
    ] {
        let desk = desk(40);
        desk.copy_model().write("copy/generation_config.json", generation);
        desk.write("fitted.safetensors", direction_file("2"));
        let start = |command: &str| {
            let mut command =
                pti(&format!("{command} --model copy --directions fitted.safetensors"));
            command.current_dir(desk.path("")).env("RUST_LOG", "pti_server=debug");
            command
        };
        let server = Server::start(&mut start("serve --port 0")).unwrap();
        let picture = image_part(&std::fs::read(desk.path("photos/0.png")).unwrap(), detail);
        let question = user(json!([picture, {"type": "text", "text": "Well?"}]));
        server.chat(&with(&question, json!({"max_tokens": max_tokens})));
        let line = server.log_line_with(ASKING);
        let served = &line[line.find(ASKING).unwrap()..];
        assert_has(served, part);
        assert_has(served, "fitted at image_key 1");

        for command in [
            "caption photos/0.png",
            "eval chair --images photos --samples 1 --out run",
            "fit --images photos --rounds 1 --out mine",
        ] {
            let running = Server::spawn(&mut start(&format!("{command} --prompt Well? {flags}")));
            // An evaluation and a fit ask other things too, in any order.
            let mut lines = std::iter::from_fn(|| running.log_line());
            assert!(lines.any(|line| line.ends_with(served)), "{command} is not {served}");
        }
    }
}

#[test]
fn a_cpu_runs_in_int8_if_it_has_tuned_kernels_for_that() {
    let log = |flags: &str| {
        Server::start(&mut pti(&format!("serve --port 0 --model tiny --device cpu {flags}")))
            .unwrap()
            .startup_log
            .clone()
    };
    let has_tuned_int8 = !log("--dtype int8").contains("portable");
    assert_eq!(log("").contains("int8"), has_tuned_int8);
    assert_has(&log("--kernels portable"), "f32");
}
