//! Many clients at once, some of them badly behaved, on a cache that is too small for them.

use std::io::Read;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::harness::{
    CASES, Server, assert_has, image_part, streamed_text, text_of, tokens_of, user, wait_until,
    with,
};
use crate::structured::{assert_sightings, sighting};

const CLIENTS: u64 = 64;

/// A greedy request, and what it gets on a server of its own.
struct Known {
    request: Value,
    alone: Value,
    /// How many tokens come before the first close call.
    certain: usize,
}

fn known(rng: &mut ChaCha8Rng) -> Vec<Known> {
    let server = Server::tiny("");
    let cases = Vec::from_iter(CASES.values());
    let one = |index: usize| {
        let strengths =
            json!({"key": rng.random_range(-1.0..1.0), "value": rng.random_range(-1.0..1.0)});
        let pti = [json!(false), json!(true), strengths].choose(rng).cloned();
        let fields = json!({"pti": pti, "max_tokens": rng.random_range(1..100), "top_logprobs": 2});
        let request = with(&cases[index % cases.len()].request(), fields);
        let alone = server.chat(&with(&request, json!({"cache_salt": index.to_string()})));
        let is_clear = |token: &&Value| {
            let logprob = |rank: usize| token["top_logprobs"][rank]["logprob"].as_f64().unwrap();
            logprob(0) - logprob(1) > 0.0001
        };
        let certain = alone["choices"][0]["logprobs"]["content"]
            .as_array()
            .unwrap()
            .iter()
            .take_while(is_clear)
            .count();
        Known { request, alone, certain }
    };
    (0..60).map(one).collect()
}

fn act(server: &Server, Known { request, alone, certain }: &Known, rng: &mut ChaCha8Rng) {
    let salt = json!({"cache_salt": rng.random_range(0..3).to_string()});
    let request = with(request, salt.clone());
    let is_certain = *certain == tokens_of(alone).len();
    match rng.random_range(0..14) {
        0 => {
            let bad = [
                json!({"pti": {"value": 9}}),
                json!({"max_tokens": 9999}),
                json!({"messages": 1}),
                user(json!([image_part(&rng.random::<[u8; 30]>(), "low")])),
            ];
            assert_eq!(server.ask(&with(&request, bad.choose(rng).unwrap().clone())).0, 400);
        }
        1 => {
            let _leaves =
                server.begin(&with(&request, json!({"n": 2, "stream": rng.random::<bool>()})));
            std::thread::sleep(Duration::from_millis(rng.random_range(0..400)));
        }
        2 => {
            let mut slow = server.begin(&with(&request, json!({"stream": true})));
            let mut text = Vec::new();
            while (&mut slow).take(4096).read_to_end(&mut text).unwrap() > 0 {
                std::thread::sleep(Duration::from_millis(20));
            }
            assert_has(&String::from_utf8_lossy(&text), "data: [DONE]");
        }
        3 => {
            let format = json!({"response_format": {"type": "json_object"}, "ignore_eos": null, "temperature": 1});
            assert!(text_of(&server.chat(&with(&request, format))).starts_with('{'));
        }
        6 => {
            let action = *["mark", "rewrite"].choose(rng).unwrap();
            let verify = json!({"action": action, "objects": ["a", "e", "the"], "threshold": 0.5});
            let fields =
                json!({"verify": verify, "max_tokens": 20, "logprobs": null, "top_logprobs": null});
            let response = server.chat(&with(&with(&CASES["low"].request(), fields), salt));
            assert!(response["choices"][0]["verification"].is_object());
        }
        7 => {
            let method = *["vcd", "pai", "vista", "opera"].choose(rng).unwrap();
            let fields = json!({"decoding": {method: {}}, "max_tokens": 8});
            server.chat(&with(&with(&CASES["low"].request(), fields), salt));
        }
        8 => {
            let ways = [
                json!({"num_beams": 3}),
                json!({"n": 9, "temperature": 1, "repetition_penalty": 2}),
            ];
            let request = with(&sighting(&CASES["low"].request()), json!({"max_tokens": 120}));
            assert_sightings(&server.chat(&with(&request, ways.choose(rng).unwrap().clone())));
        }
        9 => {
            let request = json!({"input": "Hi", "max_output_tokens": 9});
            assert_eq!(server.post_to("/v1/responses", &request.to_string()).status(), 200);
        }
        4 | 5 => {
            let text = streamed_text(
                &server.stream(&with(&request, json!({"logprobs": null, "top_logprobs": null}))),
                0,
            );
            assert!(text == text_of(alone) || !is_certain);
        }
        _ => {
            let bytes = |response| {
                Vec::from_iter(tokens_of(response).into_iter().take(*certain).map(|token| token.0))
            };
            assert_eq!(bytes(&server.chat(&request)), bytes(alone));
        }
    }
}

/// Returns the server's memory after a quarter of the requests, and at the end.
fn soak(requests: usize) -> [u64; 2] {
    let known = known(&mut ChaCha8Rng::seed_from_u64(CLIENTS));
    // 48 blocks.
    let server = Server::tiny("--kv-cache-size 768KiB");
    let sent = AtomicUsize::new(0);
    let warm = OnceLock::new();
    std::thread::scope(|scope| {
        for mut rng in (0..CLIENTS).map(ChaCha8Rng::seed_from_u64) {
            let server = &server;
            let known = &known;
            let sent = &sent;
            let warm = &warm;
            scope.spawn(move || {
                while let Some(number) =
                    Some(sent.fetch_add(1, Relaxed)).filter(|&number| number < requests)
                {
                    act(server, known.choose(&mut rng).unwrap(), &mut rng);
                    if number >= requests / 4 {
                        warm.get_or_init(|| server.memory("VmRSS"));
                    }
                }
            });
        }
    });
    for gauge in ["vllm:num_requests_", "vllm:kv_cache_usage_perc", "pti:queued_bytes"] {
        wait_until(|| server.metric(gauge) == 0.0);
    }
    let preemptions = server.metric("vllm:num_preemptions_total");
    assert!(preemptions > 0.0);
    let with_status = |status| {
        server.metric(&format!(
            "pti:http_responses_total{{engine=\"0\",model_name=\"tiny\",status=\"{status}"
        ))
    };
    assert_eq!(with_status(200) + with_status(400), server.metric("pti:http_responses_total"));
    let memory = [*warm.wait(), server.memory("VmRSS")];
    println!("{requests} requests, {preemptions} preemptions, memory in kB {memory:?}");
    memory
}

#[test]
fn briefly() {
    soak(400);
}

#[test]
#[ignore = "it takes minutes"]
fn ten_thousand_requests() {
    let [warm, last] = soak(10_000).map(|memory| memory as f64);
    assert!(last < 1.15 * warm);
}
