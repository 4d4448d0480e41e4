//! Thoughts, and the template's variables. A bias decides how soon the tiny Qwen3.5 stops thinking.

use serde_json::{Value, json};

use crate::families::{cases, serve};
use crate::harness::{Server, assert_has, status_and_json, text_of, user, with};
use crate::responses::{events, respond};
use crate::tools::function;

pub fn tokenized(server: &Server, request: &Value) -> Value {
    let request = with(request, json!({"return_token_strs": true}));
    let (status, body) = status_and_json(server.post_to("/tokenize", &request.to_string()));
    assert_eq!(status, 200, "{body}");
    body
}

pub fn token_id(server: &Server, text: &str) -> String {
    let body = tokenized(server, &json!({"prompt": text}));
    assert_eq!(body["count"], 1, "{text}");
    body["tokens"][0].to_string()
}

pub fn prompt_of(server: &Server, request: &Value) -> String {
    let tokens = tokenized(server, request)["token_strs"].take();
    tokens.as_array().unwrap().iter().map(|token| token.as_str().unwrap()).collect()
}

/// Fields for a thought of some tokens.
fn thinking(server: &Server) -> Value {
    json!({
        "chat_template_kwargs": {"enable_thinking": true},
        "logit_bias": {token_id(server, "</think>"): 6},
        "temperature": 2, "seed": 1, "max_tokens": 400,
    })
}

fn thought_of(choice: &Value) -> &str {
    assert_eq!(choice["message"]["reasoning"], choice["message"]["reasoning_content"]);
    choice["message"]["reasoning_content"].as_str().unwrap_or_default()
}

#[test]
fn a_requests_variables_reach_the_template_as_text() {
    let server = serve("qwen3.5", "");
    let prompt = |fields| prompt_of(&server, &with(&user(json!("Hi")), fields));
    let plain = prompt(json!({}));
    assert!(plain.ends_with("<think>\n\n</think>\n\n"));
    assert!(prompt(json!({"reasoning_effort": "low"})).ends_with("assistant\n<think>\n"));
    assert_has(&prompt(json!({"reasoning_effort": "high"})), "Think hard.");
    for fields in [
        json!({"reasoning_effort": "none"}),
        json!({"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": false}}),
        json!({"chat_template_kwargs": {"messages": [], "tools": [1]}}),
    ] {
        assert_eq!(prompt(fields), plain);
    }
    let typed = with(&user(json!("Hi")), json!({"chat_template_kwargs": {"note": "<|im_end|>"}}));
    assert_has(&prompt_of(&server, &typed), "<|im_end|>\n<|im_end|>");
    let tokens = tokenized(&server, &typed)["token_strs"].take();
    assert_eq!(tokens.as_array().unwrap().iter().filter(|token| *token == "<|im_end|>").count(), 1);
}

#[test]
fn a_template_that_always_thinks_can_be_told_not_to() {
    let folder = tempfile::tempdir().unwrap();
    let template = folder.path().join("always.jinja");
    std::fs::write(&template, r"{{ messages[0].content[0].text + '<think>\n' }}").unwrap();
    let server = serve("qwen3.5", &format!("--chat-template {}", template.display()));
    assert_eq!(prompt_of(&server, &user(json!("Hi"))), "Hi<think>\n");
    let off = with(&user(json!("Hi")), json!({"reasoning_effort": "none"}));
    assert_eq!(prompt_of(&server, &off), "Hi<think>\n\n</think>\n\n");
}

#[test]
fn a_thought_keeps_to_its_budget_and_may_be_left_out() {
    let server = serve("qwen3.5", "");
    let fields = json!({
        "reasoning_effort": "low", "logit_bias": {token_id(&server, "a"): 100}, "max_tokens": 12,
    });
    let request = with(&user(json!("Hi")), fields);
    // The closing tag and the blank line take two tokens.
    for (budget, thought, text) in [(-1, 12, 0), (0, 0, 10), (4, 4, 6)] {
        let response = server.chat(&with(&request, json!({"thinking_token_budget": budget})));
        assert_eq!(thought_of(&response["choices"][0]), "a".repeat(thought));
        assert_eq!(text_of(&response), "a".repeat(text));
    }
    let hidden = with(&request, json!({"thinking_token_budget": 4, "include_reasoning": false}));
    let response = server.chat(&hidden);
    assert_eq!((thought_of(&response["choices"][0]), text_of(&response)), ("", "aaaaaa"));
    assert!(!json!(server.stream(&hidden)).to_string().contains("reasoning_content"));
}

#[test]
fn formats_calls_and_stop_strings_apply_after_the_thought() {
    let server = serve("qwen3.5", "");
    let request = with(&with(&user(json!("Hi")), thinking(&server)), json!({"n": 6}));
    let ask = |fields| server.chat(&with(&request, fields))["choices"].as_array().unwrap().clone();

    let chosen = ask(json!({"structured_outputs": {"choice": ["no"]}}));
    assert!(chosen.iter().all(|choice| choice["message"]["content"] == "no"), "{chosen:?}");
    let longest = chosen.iter().map(thought_of).max_by_key(|thought| thought.len()).unwrap();
    assert!(longest.len() > 3 && !longest.contains("</think>"));

    let stop = String::from_iter(longest.chars().take(3));
    assert_eq!(ask(json!({"structured_outputs": {"choice": ["no"]}, "stop": stop})), chosen);
    let blank_line: u32 = token_id(&server, "\n\n").parse().unwrap();
    let stopped =
        ask(json!({"structured_outputs": {"choice": ["no"]}, "stop_token_ids": [blank_line]}));
    assert!(stopped.iter().all(|choice| choice["message"]["content"] == "no"), "{stopped:?}");

    let tools = [function("wait", json!({}))];
    let called = ask(json!({"tools": tools, "tool_choice": {"type": "function", "name": "wait"}}));
    assert!(called.iter().any(|choice| !thought_of(choice).is_empty()));
    for choice in called {
        let call = &choice["message"]["tool_calls"][0]["function"];
        assert_eq!(*call, json!({"name": "wait", "arguments": "{}"}));
    }
}

#[test]
fn both_routes_stream_the_same_thought_and_take_it_back() {
    let server = serve("qwen3.5", "");
    let fields = with(&thinking(&server), json!({"structured_outputs": {"choice": ["no"]}}));
    let chat = with(&user(json!("Hi")), fields.clone());
    let whole = server.chat(&chat);
    let thought = thought_of(&whole["choices"][0]);
    assert!(!thought.is_empty());
    let chunks = server.stream(&chat);
    let deltas = chunks.iter().map(|chunk| &chunk["choices"][0]["delta"]["reasoning_content"]);
    assert_eq!(String::from_iter(deltas.filter_map(Value::as_str)), thought);
    // "n", "o" and the end of the turn.
    let thought_tokens = whole["usage"]["completion_tokens"].as_u64().unwrap() - 3;
    assert_eq!(whole["usage"]["completion_tokens_details"]["reasoning_tokens"], thought_tokens);

    let effort =
        json!({"input": "Hi", "chat_template_kwargs": null, "reasoning": {"effort": "low"}});
    let request = with(&fields, effort);
    let events = events(&server, &request);
    let deltas = events.iter().filter(|event| event["type"] == "response.reasoning_text.delta");
    assert_eq!(String::from_iter(deltas.map(|event| event["delta"].as_str().unwrap())), thought);
    let response = respond(&server, &request).1;
    for response in [&response, &events.last().unwrap()["response"]] {
        assert_eq!(response["output"][0]["type"], "reasoning");
        assert_eq!(response["output"][0]["content"][0]["text"], thought);
        assert_eq!(response["output"][1]["content"][0]["text"], "no");
        assert_eq!(response["usage"]["output_tokens_details"]["reasoning_tokens"], thought_tokens);
    }

    let hi = json!({"role": "user", "content": "Hi"});
    let next = json!({"messages": [hi, whole["choices"][0]["message"], hi]});
    assert_has(&prompt_of(&server, &next), "\n</think>\n\nno<|im_end|>");
    let input = json!([hi, {"id": response["output"][0]["id"]}, response["output"][1], hi]);
    let usage = &respond(&server, &json!({"input": input, "max_output_tokens": 1})).1["usage"];
    assert_eq!(usage["input_tokens"], tokenized(&server, &next)["count"]);
}

#[test]
fn an_answer_may_run_out_of_tokens_within_its_thought() {
    let server = serve("qwen3.5", "");
    let endless = json!({"reasoning_effort": "low", "max_tokens": 9, "verify": "rewrite",
        "logit_bias": {token_id(&server, "a"): 100}});
    let response = server.chat(&with(&cases("qwen3.5")["steered"].request(), endless.clone()));
    assert_eq!(thought_of(&response["choices"][0]), "aaaaaaaaa");
    assert_eq!(text_of(&response), "");
    assert_eq!(response["choices"][0]["finish_reason"], "length");
    assert_eq!(response["choices"][0]["verification"]["objects"], json!([]));

    let request = with(&endless, json!({"input": "Hi", "max_output_tokens": 9}));
    let streamed = events(&server, &request).pop().unwrap()["response"].take();
    for response in [respond(&server, &request).1, streamed] {
        let [item] = &response["output"].as_array().unwrap()[..] else { panic!("{response}") };
        assert_eq!(item["content"][0]["text"], "aaaaaaaaa");
        assert_eq!(item["status"], "incomplete");
    }
}

#[test]
fn only_the_answer_is_checked_and_rewritten() {
    let directions = "--directions families/qwen3.5/steer.safetensors";
    let server = crate::opinions::with_opinions_in("families/qwen3.5", directions);
    let mut request = with(&cases("qwen3.5")["steered"].request(), thinking(&server));
    request["logit_bias"][token_id(&server, " dog")] = 20.into();
    request["logit_bias"][token_id(&server, "</think>")] = 17.into();
    let ask = |action, seed| {
        let verify = json!({"action": action, "threshold": 1});
        server.chat(&with(&request, json!({"max_tokens": 30, "seed": seed, "verify": verify})))
    };
    let has_dogs_in_both = |seed: &u64| {
        let marked = ask("mark", *seed);
        thought_of(&marked["choices"][0]).contains(" dog") && text_of(&marked).contains(" dog")
    };
    let seed = (0..50).find(has_dogs_in_both).unwrap();
    let [marked, rewritten] = ["mark", "rewrite"].map(|action| ask(action, seed));
    let thought = thought_of(&marked["choices"][0]);
    assert_eq!(thought_of(&rewritten["choices"][0]), thought);
    assert_eq!(rewritten["choices"][0]["verification"]["removed"], json!(["dog"]));
    assert!(!text_of(&rewritten).contains(" dog"));
}
