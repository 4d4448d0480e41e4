//! `pti eval --url`, against servers that do not behave as ours does. The judge has the same client.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use serde_json::{Value, json};

use crate::harness::{assert_has, fixture};
use crate::scoring::Desk;
use crate::stand_in::{Call, stand_in};

/// Asks about one photo. Returns what was printed, and the answer if one was saved.
#[track_caller]
fn ask(code: i32, answer: impl Fn(Call, Value) + Send + Sync + 'static) -> (String, Value) {
    let url = stand_in(move |mut call| match serde_json::from_slice(&call.body) {
        Ok(request) => answer(call, request),
        Err(_) => call.reply(200, "", json!({"data": [{"id": "other"}]}).to_string()),
    });
    let desk = Desk::new();
    desk.write("0.png", std::fs::read(fixture("pictures/one.png")).unwrap()).label(&[vec!["dog"]]);
    let command = format!(
        "eval chair --instances instances.json --decoding greedy --max-tokens 7 --url {url}"
    );
    let printed = desk.run(&format!("{command} --out run"), code);
    let saved = desk.read("run/answers.jsonl").parse::<Value>().unwrap_or_default();
    (printed, saved["answer"].clone())
}

fn says(message: Value) -> String {
    json!({"choices": [{"message": message}]}).to_string()
}

#[test]
fn it_waits_as_often_as_it_is_told_to() {
    let calls = AtomicUsize::new(0);
    let (printed, answer) = ask(0, move |mut call, _| match calls.fetch_add(1, Relaxed) {
        0 => call.reply(429, "Retry-After: 1", ""),
        1..9 => call.reply(503, "Retry-After: Fri, 31 Dec 1999 23:59:59 GMT", ""),
        _ => call.reply(200, "", says(json!({"content": "A dog."}))),
    });
    assert_has(&printed, "waiting 1s, as the service asks");
    assert_eq!(answer, "A dog.");
    let (printed, _) = ask(1, |mut call, _| call.reply(429, "Retry-After: 86400", "Quota"));
    assert_has(&printed, "told to wait 86400 s");
}

#[test]
fn it_leaves_out_the_fields_that_a_model_refuses() {
    let (printed, answer) = ask(0, |mut call, request| {
        match ["max_tokens", "temperature"].into_iter().find(|field| request.get(field).is_some()) {
            Some(field) => {
                let error = json!({"message": format!("Unsupported parameter: '{field}'")});
                call.reply(400, "", json!({"error": error}).to_string());
            }
            None => {
                let limit = request["max_completion_tokens"].to_string();
                call.reply(200, "", says(json!({"content": limit})));
            }
        }
    });
    assert_has(&printed, "the model refuses `temperature`");
    assert_eq!(answer, "7");
}

#[test]
fn a_refusal_is_recorded_as_the_answer() {
    let refusal = says(json!({"content": null, "refusal": "I can't."}));
    let (printed, answer) = ask(0, move |mut call, _| call.reply(200, "", &refusal));
    assert_has(&printed, "the model refused a question");
    assert_eq!(answer, "I can't.");
}

#[test]
fn a_reply_with_no_text_is_not_scored_as_an_empty_answer() {
    let thought = says(json!({"content": null, "reasoning_content": "Let me see"}));
    let (printed, answer) = ask(1, move |mut call, _| call.reply(200, "", &thought));
    assert_has(&printed, "the response has no text");
    assert_eq!(answer, Value::Null);
}

#[test]
fn an_error_of_any_shape_is_shown() {
    for (status, body) in [
        (400, r#"{"error": {"message": "max_tokens is too large"}}"#),
        (400, r#"[{"error": {"message": "max_tokens is too large"}}]"#),
        (400, r#"{"error": "max_tokens is too large"}"#),
        (422, r#"{"detail": [{"msg": "max_tokens is too large"}]}"#),
        (413, "<html>\nmax_tokens is too large\n</html>"),
        (200, r#"{"error": {"message": "max_tokens is too large"}}"#),
        (200, "max_tokens is too large"),
    ] {
        let (printed, answer) = ask(1, move |mut call, _| call.reply(status, "", body));
        assert_has(printed.lines().last().unwrap(), "max_tokens is too large");
        assert_eq!(answer, Value::Null);
    }
}
