//! Drafts make answers faster, and change none.

use serde_json::{Value, json};

use crate::harness::{CASES, Server, cache_of, pti, status_and_json, user, wait_until, with};

const DRAFTED: &str = "vllm:spec_decode_num_draft_tokens_total";
const ACCEPTED: &str = "vllm:spec_decode_num_accepted_tokens_total";

/// What a metric has gained by the time that the engine is done with `work`.
fn gain(server: &Server, metric: &str, work: impl FnOnce()) -> f64 {
    let before = server.metric(metric);
    work();
    wait_until(|| server.metric("vllm:num_requests_running") == 0.0);
    server.metric(metric) - before
}

fn long(fields: Value) -> Value {
    let case = CASES.values().find(|case| case.request()["pti"].is_object()).unwrap();
    with(&with(&case.request(), json!({"max_tokens": 70, "top_logprobs": 2})), fields)
}

#[test]
fn every_kind_of_answer_is_as_it_is_without_them() {
    let plain = Server::tiny("--speculate off");
    let text = plain.chat(&long(json!({})))["choices"][0]["message"]["content"].clone();
    let stop = String::from_iter(text.as_str().unwrap().chars().skip(40).take(3));
    let schema = json!({"type": "array", "minItems": 4, "maxItems": 4, "items": {
        "type": "object", "properties": {"is a long key": {"type": "boolean"}},
        "required": ["is a long key"], "additionalProperties": false}});
    let format = json!({"type": "json_schema", "json_schema": {"name": "a", "schema": schema}});
    let requests = [
        json!({}),
        json!({"pti": false, "max_tokens": 33}),
        json!({"temperature": 0.3, "seed": 5, "n": 2}),
        json!({"temperature": 0.2, "seed": 6, "frequency_penalty": 0.1, "repetition_penalty": 1.1}),
        json!({"no_repeat_ngram_size": 4}),
        json!({"stop": stop}),
        json!({"response_format": format, "ignore_eos": false}),
        json!({"verify": "rewrite", "logprobs": false, "top_logprobs": null, "ignore_eos": false}),
    ]
    .map(long);
    let expected = requests.each_ref().map(|request| plain.chat(request)["choices"].clone());
    assert_eq!(plain.metric(DRAFTED), 0.0);

    let server = Server::tiny("");
    for (request, expected) in requests.iter().zip(&expected) {
        // Later answers have the earlier ones to draft from.
        let ask = || (0..3).for_each(|_| assert_eq!(server.chat(request)["choices"], *expected));
        assert!(gain(&server, ACCEPTED, ask) > 0.0, "{expected}");
    }
    assert!(server.metric(DRAFTED) > server.metric(ACCEPTED), "no draft was wrong");

    let cramped = Server::tiny(&cache_of(11));
    std::thread::scope(|scope| {
        for (request, expected) in requests.iter().zip(&expected).take(6).cycle().take(18) {
            scope.spawn(|| assert_eq!(cramped.chat(request)["choices"], *expected));
        }
    });
    assert!(cramped.metric("vllm:num_preemptions_total") > 0.0);
}

#[test]
fn one_keys_answers_never_draft_for_another_key_or_salt() {
    let server = Server::tiny("--api-key first --api-key second");
    // No token comes twice, so an answer cannot draft for itself.
    let fields =
        json!({"max_tokens": 25, "ignore_eos": true, "no_repeat_ngram_size": 1, "temperature": 0});
    let accepted = |key: &str, salt: Option<&str>| {
        let request = with(&with(&user(json!("Hi")), fields.clone()), json!({"cache_salt": salt}));
        gain(&server, ACCEPTED, || {
            let post = server.agent.post(server.url("/v1/chat/completions"));
            let response =
                post.header("Authorization", format!("Bearer {key}")).send_json(&request);
            assert_eq!(status_and_json(response.unwrap()).0, 200);
        })
    };
    assert_eq!(accepted("first", None), 0.0);
    assert!(accepted("first", None) > 5.0);
    assert_eq!([accepted("second", None), accepted("first", Some("salt"))], [0.0; 2]);
}

#[test]
fn a_full_batch_and_a_recurrent_model_get_none() {
    let same_token = json!({"max_tokens": 30, "logit_bias": {"70": 100}, "temperature": 0});
    let request = with(&user(json!("Hi")), same_token);
    let drafted =
        |server: &Server, request: &Value| gain(server, DRAFTED, || _ = server.chat(request));
    let server = Server::tiny("--max-sequences 8");
    let alone = drafted(&server, &request);
    assert!(alone > 15.0);
    // Only the first choice gets ahead of the others, while they wait for its prompt.
    assert!(drafted(&server, &with(&request, json!({"n": 8}))) < alone);
    let recurrent = Server::start(&mut pti("serve --model families/qwen3.5 --port 0")).unwrap();
    assert_eq!(drafted(&recurrent, &request), 0.0);
}
