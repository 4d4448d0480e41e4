//! The tiny model gives PyTorch's answers, however the engine gets to them.

use serde_json::{Value, json};

use crate::harness::{
    CASES, Server, assert_has, cache_of, pti, tokens_of, tolerance, tuned_dtype, with,
};

/// The cases whose pictures are resized. Our resizer and Pillow differ by a level in some pixels.
const RESIZED: [&str; 4] = ["low", "auto", "high", "chat"];

#[track_caller]
fn assert_pytorchs(name: &str, response: &Value) {
    CASES[name].assert_agrees(response, if RESIZED.contains(&name) { 0.03 } else { 1e-4 }, name);
}

fn cached_tokens(response: &Value) -> &Value {
    &response["usage"]["prompt_tokens_details"]["cached_tokens"]
}

#[test]
fn alone_and_cold_whole_or_chunked() {
    for kernels in ["auto", "portable"] {
        for chunks in ["--step-tokens 1024 --step-tiles 64", "--step-tokens 7 --step-tiles 1"] {
            let server = Server::tiny(&format!("--kernels {kernels} {chunks}"));
            for (name, case) in CASES.iter() {
                let response = server.chat(&with(&case.request(), json!({"cache_salt": name})));
                assert_eq!(cached_tokens(&response), 0);
                assert_pytorchs(name, &response);
            }
        }
    }
}

#[test]
fn warm_and_after_other_strengths() {
    for kernels in ["auto", "portable"] {
        let server = Server::tiny(&format!("--kernels {kernels}"));
        for (name, case) in CASES.iter() {
            assert_pytorchs(name, &server.chat(&case.request()));
        }
        for (name, case) in CASES.iter().rev() {
            let response = server.chat(&case.request());
            assert_eq!(cached_tokens(&response), case.prompt_tokens - 1, "{name}");
            assert_pytorchs(name, &response);
        }
    }
}

#[test]
fn batched_with_mixed_strengths() {
    for kernels in ["auto", "portable"] {
        let server = Server::tiny(&format!("--kernels {kernels} --step-tokens 50"));
        std::thread::scope(|scope| {
            for (name, case) in CASES.iter() {
                // Long answers, so that they overlap.
                let request = with(&case.request(), json!({"max_tokens": 200}));
                let server = &server;
                scope.spawn(move || assert_pytorchs(name, &server.chat(&request)));
            }
        });
    }
}

#[test]
fn preempted_or_not() {
    // Three choices of 5 blocks start in 22, and each grows to 11.
    let tight = Server::tiny(&cache_of(22));
    let roomy = Server::tiny("");
    for name in ["all four", "text_key", "unsteered"] {
        let request = with(&CASES[name].request(), json!({"n": 3, "max_tokens": 200}));
        let preempted = tight.chat(&request);
        let calm = roomy.chat(&request);
        assert!(!tight.log_line().unwrap().contains("preemptions=0"));
        assert_has(&roomy.log_line().unwrap(), "preemptions=0");
        for choice in preempted["choices"].as_array().unwrap() {
            let response = with(&preempted, json!({"choices": [choice]}));
            assert_pytorchs(name, &response);
            for (actual, expected) in tokens_of(&response).iter().zip(tokens_of(&calm)) {
                assert!((actual.1 - expected.1).abs() < tolerance(1e-4), "{name}");
                if actual.0 != expected.0 {
                    assert_ne!(tuned_dtype(), "f32", "{name}: only 16 bits may turn a close call");
                    break;
                }
            }
        }
    }
}

#[test]
fn a_later_turn_reuses_the_unshifted_prefix() {
    let server = Server::tiny("");
    let request = CASES["chat"].request();
    let first_turn = &request["messages"].as_array().unwrap()[..2];
    server.chat(&with(&request, json!({"messages": first_turn, "pti": {"key": 2, "value": 2}})));
    let response = server.chat(&request);
    assert!(cached_tokens(&response).as_u64().unwrap() >= 320);
    assert_pytorchs("chat", &response);
}

#[test]
fn bf16_stays_close() {
    for kernels in ["auto", "portable"] {
        let server = Server::tiny(&format!("--dtype bf16 --kernels {kernels}"));
        for (name, case) in CASES.iter() {
            let error = case.first_error(&server);
            assert!(error < 0.2, "{name} on {kernels} is off by {error}");
        }
    }
}

#[test]
fn every_path_that_this_cpu_has_can_be_forced() {
    let start = |flags: &str| {
        Server::start(&mut pti(&format!(
            "serve --model tiny --directions directions --port 0 --device cpu {flags}"
        )))
    };
    for (dtype, tolerance) in [("f32", 1e-4), ("bf16", 0.2), ("int8", 0.3)] {
        let mut paths = 0;
        for kernels in
            ["avx512-bf16", "avx512", "avx2-vnni", "avx2", "neon-bf16", "neon", "portable"]
        {
            match start(&format!("--dtype {dtype} --kernels {kernels}")) {
                Ok(server) => {
                    assert_has(
                        &server.startup_log,
                        &format!("dtype={dtype:?} kernels={kernels:?}"),
                    );
                    for name in ["unsteered", "all four", "other photo"] {
                        let error = CASES[name].first_error(&server);
                        assert!(
                            error < tolerance,
                            "{name} in {dtype} on {kernels} is off by {error}"
                        );
                    }
                    paths += 1;
                }
                Err(log) => {
                    assert_has(&log, &format!("no {kernels} kernels for {dtype}. It has: "))
                }
            }
        }
        #[cfg(target_arch = "x86_64")]
        assert!(
            paths
                > usize::from(is_x86_feature_detected!("avx2"))
                    + usize::from(is_x86_feature_detected!("avx512vnni"))
        );
        assert!(paths > 0);
    }
}

#[test]
fn a_known_photo_under_another_prompt_skips_the_tower() {
    let case = &CASES["all four"];
    for (flags, salt, is_hit) in
        [("", "", true), ("", "other", false), ("--image-cache-size 0", "", false)]
    {
        let server = Server::tiny(flags);
        let mut earlier = with(&case.request(), json!({"cache_salt": salt}));
        earlier["messages"]
            .as_array_mut()
            .unwrap()
            .insert(0, json!({"role": "system", "content": "Be brief."}));
        server.chat(&earlier);
        let tiles = server.metric("pti:tiles_encoded_total");
        let response = server.chat(&case.request());
        case.assert_agrees(&response, 1e-4, flags);
        assert_eq!(response["usage"]["prompt_tokens_details"]["cached_tokens"], 0);
        assert!(tiles > 1.0);
        assert_eq!(
            server.metric("pti:tiles_encoded_total"),
            if is_hit { tiles } else { 2.0 * tiles }
        );
    }
}

#[test]
fn f16_batched_and_preempted_gives_pytorchs_tokens() {
    for (flags, logprobs) in [("", true), ("", false), ("--kv-cache-size 256KiB", false)] {
        let server = Server::tiny(&format!("--dtype f16 --step-tokens 50 {flags}"));
        std::thread::scope(|scope| {
            for name in ["all four", "text_key", "unsteered", "stored"] {
                let case = &CASES[name];
                let server = &server;
                let fields = json!({"n": 3, "max_tokens": 200, "logprobs": logprobs});
                scope.spawn(move || {
                    let response = server.chat(&with(&case.request(), fields));
                    let is_special =
                        |token: &[u8]| token.starts_with(b"<") && token.ends_with(b">");
                    let spoken = case.bytes.iter().filter(|token| !is_special(token)).flatten();
                    let expected =
                        String::from_utf8_lossy(&Vec::from_iter(spoken.copied())).into_owned();
                    for choice in response["choices"].as_array().unwrap() {
                        let text = choice["message"]["content"].as_str().unwrap();
                        assert!(
                            text.starts_with(expected.trim_end_matches('\u{fffd}')),
                            "{name}: {text:?} is not {expected:?}"
                        );
                    }
                    if logprobs {
                        case.assert_agrees(&response, 0.05, name);
                    }
                });
            }
        });
    }
}

#[test]
fn a_client_that_leaves_cancels_its_request() {
    let server = Server::tiny("--max-sequences 200");
    for stream in [true, false] {
        let leave_while_it_runs = |attempt: u32| {
            let id = format!("{stream}-{attempt}");
            let probe =
                with(&CASES["stored"].request(), json!({"cache_salt": id, "max_tokens": 1}));
            let body =
                with(&probe, json!({"n": 128, "max_tokens": 800, "stream": stream})).to_string();
            let _client = server
                .open(&format!("X-Request-Id: {id}\r\nContent-Length: {}", body.len()), &body);
            // A cache hit shows that the long request reached the engine first.
            (cached_tokens(&server.chat(&probe)) != 0).then_some(id)
        };
        let id = (0..100).find_map(leave_while_it_runs).unwrap();
        assert_has(&server.log_line_with(&id), "finished=false");
    }
    assert_pytorchs("stored", &server.chat(&CASES["stored"].request()));
}
