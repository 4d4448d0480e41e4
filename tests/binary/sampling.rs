//! Each sampling and stopping field does what it says.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::harness::{
    CASES, Server, assert_refused, bytes_of, cache_of, streamed_text, text_of, tokens_of, user,
    with,
};

/// The tiny tokenizer's ids.
const END_OF_TURN: u32 = 296;
const LETTER_A: u32 = 64;

fn reason(response: &Value) -> &Value {
    &response["choices"][0]["finish_reason"]
}

#[test]
fn a_seed_repeats_and_choices_differ() {
    let server = Server::tiny("");
    let request =
        with(&CASES["stored"].request(), json!({"temperature": 1.5, "n": 4, "logprobs": false}));
    let texts = |seed: Value| -> Vec<Value> {
        let response = server.chat(&with(&request, json!({"seed": seed})));
        response["choices"]
            .as_array()
            .unwrap()
            .iter()
            .map(|c| c["message"]["content"].clone())
            .collect()
    };
    assert_eq!(texts(json!(-7)), texts(json!(-7)));
    let all = [json!(-7), json!(-1), json!(-1), Value::Null].map(texts).concat();
    assert_eq!(all.iter().collect::<HashSet<_>>().len(), 16);
}

#[test]
fn each_filter_at_its_tightest_is_greedy() {
    let server = Server::tiny("");
    let case = &CASES["text alone"];
    let hot = with(&case.request(), json!({"temperature": 2, "seed": 1}));
    let bytes = |fields| -> Vec<_> {
        tokens_of(&server.chat(&with(&hot, fields))).into_iter().map(|t| t.0).collect()
    };
    for filter in [json!({"top_k": 1}), json!({"top_p": 0}), json!({"min_p": 1})] {
        assert_eq!(bytes(filter), case.bytes);
    }
    assert_ne!(bytes(json!({"top_k": -1})), case.bytes);
}

#[test]
fn each_penalty_cuts_repeats() {
    let server = Server::tiny("");
    let request = with(&CASES["text alone"].request(), json!({"max_tokens": 150}));
    let distinct = |fields| {
        let tokens = tokens_of(&server.chat(&with(&request, fields)));
        tokens.into_iter().map(|token| token.0).collect::<HashSet<_>>().len()
    };
    for penalty in ["presence_penalty", "frequency_penalty", "repetition_penalty"] {
        assert!(distinct(json!({penalty: 2})) > distinct(json!({})), "{penalty}");
    }
}

#[test]
fn no_run_of_the_given_size_comes_twice() {
    let server = Server::tiny("");
    // Two favoured tokens have four pairs, and eight triples.
    let bias = json!({LETTER_A.to_string(): 90, (LETTER_A + 1).to_string(): 60});
    let request =
        with(&CASES["text alone"].request(), json!({"logit_bias": bias, "max_tokens": 5}));
    for (size, expected) in [(0, "aaaaa"), (3, "aaaba"), (4, "aaaab")] {
        let response = server.chat(&with(&request, json!({"no_repeat_ngram_size": size})));
        assert_eq!(text_of(&response), expected);
    }
    let constrained = json!({"no_repeat_ngram_size": 2, "ignore_eos": null, "structured_outputs": {"choice": ["zzzz"]}});
    assert_eq!(text_of(&server.chat(&with(&request, constrained))), "zzzz");
}

#[test]
fn repeat_penalty_looks_only_so_far_back() {
    let server = Server::tiny("");
    let request = with(&CASES["text alone"].request(), json!({"max_tokens": 200}));
    let bytes = |fields| bytes_of(&server.chat(&with(&request, fields)));
    let within = |window| bytes(json!({"repeat_penalty": 3, "repeat_last_n": window}));
    assert_eq!(within(-1), bytes(json!({"repetition_penalty": 3})));
    assert_eq!(within(0), bytes(json!({})));
    assert_eq!(within(64), bytes(json!({"repeat_penalty": 3})));
    assert!(within(64) != within(-1) && within(64) != within(0));
}

#[test]
fn a_field_of_another_server_works_or_is_refused_unless_it_asks_for_nothing() {
    let server = Server::tiny("");
    let ask =
        |name: &str, value: &Value| server.ask(&with(&user(json!("Hi")), json!({name: value})));
    for (name, idle, effective) in [
        ("logprob_token_ids", json!([]), json!([5])),
        ("return_token_ids", json!(false), json!(true)),
        ("repetition_detection", json!(null), json!({"max_pattern_size": 4})),
        ("documents", json!([]), json!([{"text": "a"}])),
        ("priority", json!(0), json!(-1)),
        ("typical_p", json!(1.0), json!(0.5)),
        ("dry_multiplier", json!(0.0), json!(0.8)),
        ("mirostat", json!(0), json!(2)),
        ("grammar", json!(""), json!("root ::= x")),
        ("n_probs", json!(0), json!(3)),
        ("repeat_penalty", json!(1), json!(-1)),
        ("repeat_last_n", json!(-1), json!(-2)),
    ] {
        assert_eq!(ask(name, &idle).0, 200, "{name}");
        assert_refused(ask(name, &effective), 400, name);
    }
    let limited = json!({"max_tokens": null, "n_predict": 3, "ignore_eos": true});
    assert_eq!(server.chat(&with(&user(json!("Hi")), limited))["usage"]["completion_tokens"], 3);
}

#[test]
fn a_loop_is_ended_unless_the_request_says_how_long_it_may_go_on() {
    let server = Server::tiny("");
    let request = with(
        &user(json!("Hi")),
        json!({"logit_bias": {LETTER_A.to_string(): 100}, "max_tokens": null}),
    );
    let length = |fields| {
        let response = server.chat(&with(&request, fields));
        assert_eq!(reason(&response), "length");
        text_of(&response).len()
    };
    for fields in
        [json!({}), json!({"num_beams": 2}), json!({"structured_outputs": {"regex": "a+"}})]
    {
        assert!((200..250).contains(&length(fields)));
    }
    let forced =
        server.chat(&with(&request, json!({"structured_outputs": {"choice": ["a".repeat(400)]}})));
    assert_eq!((text_of(&forced).len(), reason(&forced)), (400, &json!("stop")));
    assert_eq!(length(json!({"min_tokens": 300})), 300);
    assert_eq!(length(json!({"max_tokens": 400})), 400);
    assert!(length(json!({"max_tokens": -1})) > 900);
}

#[test]
fn the_end_of_turn_stops_unless_told_not_to() {
    let server = Server::tiny("");
    let bias = json!({END_OF_TURN.to_string(): 100, LETTER_A.to_string(): 60});
    let fields = json!({"logit_bias": bias, "ignore_eos": null, "max_tokens": 5});
    let request = with(&CASES["text alone"].request(), fields);
    for (fields, text, why, tokens) in [
        (json!({}), "", "stop", 1),
        (json!({"min_tokens": 3}), "aaa", "stop", 4),
        (json!({"ignore_eos": true}), "", "length", 5),
        (json!({"min_tokens": 2, "max_completion_tokens": 2}), "aa", "length", 2),
        (
            json!({"logit_bias": {LETTER_A.to_string(): 100}, "stop_token_ids": [LETTER_A]}),
            "",
            "stop",
            1,
        ),
    ] {
        let response = server.chat(&with(&request, fields.clone()));
        assert_eq!((text_of(&response), reason(&response)), (text, &json!(why)), "{fields}");
        assert_eq!(response["usage"]["completion_tokens"], tokens, "{fields}");
    }
}

#[test]
fn with_no_limit_an_answer_runs_to_the_end_of_the_context() {
    // The second cache cuts the context.
    for (flags, context) in [("", 1024), (&cache_of(3), 96)] {
        let request = with(&CASES["low"].request(), json!({"max_tokens": null, "n": 2}));
        let response = Server::tiny(flags).chat(&request);
        assert_eq!(reason(&response), "length");
        assert_eq!(
            response["usage"]["completion_tokens"],
            2 * (context - CASES["low"].prompt_tokens)
        );
    }
}

#[test]
fn a_stop_string_never_leaks() {
    let server = Server::tiny("");
    let request = CASES["text alone"].request();
    let whole = text_of(&server.chat(&request)).to_owned();
    let stop: String = whole.chars().skip(9).take(6).collect();
    let near_miss = whole.chars().take(3).chain("\u{1234}".chars()).collect::<String>();
    let request = with(&request, json!({"stop": [near_miss, stop, ""]}));
    let response = server.chat(&request);
    let expected = whole.split(&stop).next().unwrap();
    assert_eq!((text_of(&response), reason(&response)), (expected, &json!("stop")));
    assert_eq!(streamed_text(&server.stream(&request), 0), expected);
}
