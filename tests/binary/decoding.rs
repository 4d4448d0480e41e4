//! The decoding-time methods, against PyTorch forms of their definitions.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use crate::harness::{
    CASES, Case, Server, assert_has, assert_refused, assert_same_tokens, bytes_of, cache_of,
    finish, pti, streamed_text, tensor, text_of, tokens_of, wait_until, with,
};

const VTI: &str = "--vti-directions decoding/vti.safetensors";

fn cases() -> BTreeMap<String, Case> {
    serde_json::from_str(include_str!("../fixtures/decoding/answers.json")).unwrap()
}

pub fn at_zero() -> [Value; 5] {
    [
        json!({"decoding": {"vcd": {"alpha": 0, "beta": 0}}}),
        json!({"decoding": {"pai": {"alpha": 0, "gamma": 1, "beta": 0}}}),
        json!({"decoding": {"vista": {"lambda": 0, "mix": 0}}}),
        json!({"decoding": {"vti": {"image": 0, "text": 0}}}),
        json!({"decoding": {"opera": {"penalty": 0}}}),
    ]
}

#[test]
fn each_agrees_with_pytorch_alone_and_with_the_shift() {
    for flags in ["--kernels auto", "--kernels portable", "--step-tokens 7"] {
        let server = Server::tiny(&format!("{VTI} {flags}"));
        for (name, case) in cases() {
            case.assert_agrees(&server.chat(&case.request()), 0.005, &format!("{name}, {flags}"));
        }
    }
}

/// They share a prompt, so an altered block or tile that was shared would show.
#[test]
fn all_share_a_batch_with_ordinary_requests_through_preemption() {
    for (size, takes_opera) in [(cache_of(9), false), (cache_of(51), true)] {
        let server = Server::tiny(&format!("{VTI} {size} --step-tokens 16"));
        let mut cases = cases();
        let ordinary = with(&cases["vcd with pti"].request(), json!({"decoding": null}));
        let alone = bytes_of(&Server::tiny("--step-tokens 16").chat(&ordinary));
        cases.retain(|name, _| takes_opera || !name.contains("opera"));
        let server = &server;
        let ordinary = &ordinary;
        let alone = &alone;
        std::thread::scope(|scope| {
            for (name, case) in &cases {
                scope.spawn(move || {
                    (0..3).for_each(|_| {
                        case.assert_agrees(&server.chat(&case.request()), 0.005, name)
                    })
                });
                scope.spawn(move || {
                    (0..3).for_each(|_| {
                        assert_same_tokens(&bytes_of(&server.chat(ordinary)), alone, "ordinary");
                    })
                });
            }
        });
        assert!(server.metric("vllm:num_preemptions_total") > 0.0, "{size}");
    }
}

#[test]
fn at_zero_each_gives_the_plain_answer() {
    let server = Server::tiny(VTI);
    let case = &CASES["all four"];
    for fields in at_zero() {
        case.assert_agrees(
            &server.chat(&with(&case.request(), fields.clone())),
            0.005,
            &fields.to_string(),
        );
        let beams = |fields: Value| {
            text_of(&server.chat(&with(&with(&case.request(), fields), json!({"num_beams": 3}))))
                .to_owned()
        };
        assert_eq!(beams(fields), beams(json!({})));
    }
}

#[test]
fn they_stream_sample_search_and_keep_to_a_schema() {
    let server = Server::tiny(VTI);
    let cases = cases();
    let schema =
        json!({"type": "json_schema", "json_schema": {"schema": {"enum": ["dog", "cat"]}}});
    for name in ["vcd", "pai", "vista", "vti", "opera"] {
        let request = cases[name].request();
        assert_eq!(streamed_text(&server.stream(&request), 0), text_of(&server.chat(&request)));
        let fitted =
            server.chat(&with(&request, json!({"response_format": schema, "ignore_eos": false})));
        assert!(["\"dog\"", "\"cat\""].contains(&text_of(&fitted)), "{name}: {fitted}");
        let sampling = json!({"temperature": 1, "n": 2});
        for fields in [json!({"num_beams": 3, "n": 2})]
            .into_iter()
            .chain((name != "opera").then_some(sampling))
        {
            let choices = server.chat(&with(&request, fields))["choices"].take();
            assert_ne!(choices[0]["logprobs"], choices[1]["logprobs"], "{name}");
        }
    }
    let only_the_best = json!({"decoding": {"vcd": {"beta": 1}}, "num_beams": 3, "n": 3});
    let choices = server.chat(&with(&cases["vcd"].request(), only_the_best))["choices"].take();
    assert_eq!(choices[0]["message"], choices[2]["message"]);
    let noised_by = |seed| {
        tokens_of(&server.chat(&with(&cases["strong vcd"].request(), json!({"seed": seed}))))
    };
    assert_ne!(noised_by(1), noised_by(2));
}

#[test]
fn the_strands_of_an_answer_are_counted_and_cancelled_as_one() {
    let server = Server::tiny("--max-sequences 1");
    let client = server.begin(&with(
        &cases()["vcd"].request(),
        json!({"max_tokens": 900, "n": 128, "stream": true}),
    ));
    wait_until(|| server.metric("vllm:generation_tokens_total") > 0.0);
    assert_eq!(server.metric("vllm:num_requests_running"), 1.0);
    drop(client);
    assert_has(&server.log_line_with("/v1/chat"), "finished=false");
    wait_until(|| server.metric("vllm:kv_cache_usage_perc") == 0.0);
}

#[test]
fn a_preset_may_name_one() {
    let folder = tempfile::tempdir().unwrap();
    let cases = cases();
    let config = folder.path().join("config.toml");
    std::fs::write(&config, "[presets.attentive]\ndecoding.pai = {}").unwrap();
    let server =
        Server::start(pti("serve --model tiny --dtype f32 --port 0 --config").arg(config)).unwrap();
    let ask = |model, decoding| {
        server.chat(&with(
            &cases["pai"].request(),
            json!({"model": model, "pti": null, "decoding": decoding}),
        ))
    };
    cases["pai"].assert_agrees(&ask("tiny:attentive", Value::Null), 0.005, "the preset");
    assert_eq!(
        tokens_of(&ask("tiny:attentive", false.into())),
        tokens_of(&ask("tiny", Value::Null))
    );
}

#[test]
fn a_wrong_method_or_key_is_named() {
    let server = Server::tiny(&cache_of(12));
    let request = cases()["vcd"].request();
    for (decoding, cause) in [
        (json!({"vdc": {}}), "`vcd`, `pai`, `vista`, `vti`, `opera`"),
        (json!({"vcd": {"gamma": 1}}), "`alpha`, `beta`, `noise_step`"),
        (json!({"vcd": {}, "pai": {}}), "with one of vcd"),
        (json!("vcd"), "with one of vcd"),
        (json!({"vcd": {"beta": 2}}), "`beta` must be from 0 to 1"),
        (json!({"vcd": {"alpha": 1e300}}), "`alpha` must be from"),
        (json!({"pai": {"layers": [1, 2]}}), "from 0 to 1"),
        (json!({"opera": {"candidates": 0}}), "`candidates` must be from 1"),
        (json!({"vti": {}}), "pti extract --method vti"),
        (json!({"opera": {}}), "the KV cache has room for"),
    ] {
        assert_refused(server.ask(&with(&request, json!({"decoding": decoding}))), 400, cause);
    }
    assert_refused(
        server.ask(&with(&request, json!({"decoding": {"opera": {}}, "temperature": 1}))),
        400,
        "does not sample",
    );
    server.chat(&with(&request, json!({"decoding": {"vcd": {"alpha": null}}})));
    let opera = |fields| {
        server.ask(&with(
            &with(&request, json!({"decoding": {"opera": {"candidates": 6}}, "max_tokens": 1})),
            fields,
        ))
    };
    assert_refused(opera(json!({"num_beams": 16})), 400, "at most 80");
    assert_refused(
        opera(json!({"num_beams": 1, "min_tokens": 1, "stop_token_ids": Vec::from_iter(0..309)})),
        400,
        "every token is a stop token",
    );
    assert_eq!(
        opera(json!({"messages": [{"role": "user", "content": "Hi"}], "temperature": 1})).0,
        200
    );
}

#[test]
fn vti_directions_are_pytorchs() {
    let folder = tempfile::tempdir().unwrap();
    let out = folder.path().join("vti");
    let flags =
        "--pairs decoding/pairs.json --images pictures --detail auto --mask-ratio 1 --trials 2";
    finish(
        pti(&format!("extract --method vti --model tiny --dtype f32 {flags} --out")).arg(&out),
        0,
    );
    for name in ["image", "text"] {
        let actual = tensor(&out, name);
        let expected = tensor("decoding/vti.safetensors", name);
        assert_eq!(actual.len(), expected.len());
        assert!(
            actual.iter().zip(expected).all(|(actual, expected)| (actual - expected).abs() < 0.002),
            "{name}"
        );
    }
    let start = |model: &str, file: &str| {
        Server::start(&mut pti(&format!("serve --port 0 --model {model} --vti-directions {file}")))
    };
    start("tiny", "formats/vti-1.safetensors").unwrap();
    assert_has(
        &start("tiny", "directions/first.safetensors").err().unwrap(),
        "not from `pti extract --method vti`",
    );
    assert_has(
        &start("families/llava-5", "decoding/vti.safetensors").err().unwrap(),
        "this model needs",
    );
}
