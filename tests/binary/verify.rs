//! Checks of an answer against its pictures. A schema or biases make the tiny model name objects.

use serde_json::{Value, json};

use crate::families;
use crate::harness::{
    CASES, Server, assert_has, assert_refused, fixture, image_part, pti, streamed_text, text_of,
    tolerance, tuned_dtype, user, wait_until, with,
};
use crate::opinions::{
    assert_confidence, log_odds_of, logistic, tokenizer_of, with_opinions, with_opinions_in,
};
use crate::responses::{respond, translated};

/// An answer that is exactly this.
pub fn saying(request: &Value, text: &str) -> Value {
    let format = json!({"choice": [text]});
    with(request, json!({"structured_outputs": format, "max_tokens": 200, "ignore_eos": null}))
}

/// A steered answer of short sentences, some of which name a dog. `dog` is that word's bias.
pub fn rambling(dog: f64) -> Value {
    rambling_in("tiny", &CASES["low"].request(), dog)
}

fn rambling_in(checkpoint: &str, request: &Value, dog: f64) -> Value {
    let tokenizer = tokenizer_of(checkpoint);
    let bias = |(token, bias): (&str, f64)| (tokenizer["model"]["vocab"][token].to_string(), bias);
    let words =
        [("Ġdog", dog), ("Ġit", 60.0), ("Ġis", 60.0), ("Ġa", 60.0), ("Ġthis", 60.0), (".", 61.0)];
    with(request, json!({"logit_bias": Value::from_iter(words.map(bias)), "max_tokens": 60}))
}

pub fn checked(request: &Value, verify: Value) -> Value {
    with(request, json!({"verify": verify}))
}

fn objects(choice: &Value) -> &[Value] {
    choice["verification"]["objects"].as_array().unwrap()
}

fn log_odds(server: &Server, picture: &Value, thing: &str) -> Option<f64> {
    log_odds_of(server, picture, &format!("Does the image contain {thing}?"))
}

/// Returns the confidences. The server has the default calibration.
pub fn assert_confidences_are_answers(server: &Server, request: &Value) -> Vec<f64> {
    let things = ["a dog", "a cat", "an owl", "any broccoli", "a pair of scissors", "a dog"];
    let request = saying(request, "🐕 A dog, cats. É owl, broccoli, scissors! No cow. Dogs");
    let response = server.chat(&checked(&request, json!(true)));
    assert_eq!(text_of(&response), text_of(&server.chat(&request)));
    assert_eq!(
        response["usage"]["completion_tokens"],
        server.chat(&request)["usage"]["completion_tokens"]
    );

    let parts = request["messages"]
        .as_array()
        .unwrap()
        .iter()
        .flat_map(|message| message["content"].as_array().unwrap());
    let pictures = Vec::from_iter(parts.filter(|part| part["type"] == "image_url"));
    assert_eq!(response["usage"]["verification"]["questions"], 5 * pictures.len());
    let objects = objects(&response["choices"][0]);
    assert_eq!(objects.len(), things.len());
    let check = |(object, thing): (&Value, &str)| {
        let [start, end] = ["start", "end"].map(|key| object[key].as_u64().unwrap() as usize);
        assert_eq!(
            object["text"],
            String::from_iter(text_of(&response).chars().take(end).skip(start))
        );
        let answers = pictures.iter().filter_map(|picture| log_odds(server, picture, thing));
        let expected = answers.reduce(f64::max).map(|highest| logistic(0.5 * highest));
        assert_confidence(object, expected);
        expected
    };
    objects.iter().zip(things).filter_map(check).collect()
}

#[test]
fn a_confidence_is_the_best_answer_that_any_picture_gives() {
    let server = with_opinions("");
    let picture = |name, detail| {
        image_part(&std::fs::read(fixture(format!("pictures/{name}.png"))).unwrap(), detail)
    };
    let several =
        user(json!([picture("wide", "high"), picture("tall", "low"), picture("one", "low")]));
    let mut confidences = Vec::new();
    for request in [CASES["low"].request(), with(&several, json!({"temperature": 0}))] {
        confidences.extend(assert_confidences_are_answers(&server, &request));
    }
    confidences.dedup();
    assert!(confidences.len() > 3, "they tell too little: {confidences:?}");
}

#[test]
fn the_tower_runs_once_and_questions_reuse_the_picture() {
    let server = with_opinions("");
    let request = saying(&CASES["low"].request(), "A dog, a cat. An owl.");
    let usage = &server.chat(&checked(&request, json!({"threshold": 1})))["usage"];
    assert_eq!(usage["prompt_tokens"], CASES["low"].prompt_tokens);
    assert_eq!(usage["verification"]["questions"], 3);
    let question = json!({"type": "text", "text": "Does the image contain a dog?"});
    let asked = server.chat(&user(json!([request["messages"][0]["content"][0], question])));
    let count = |tokens: &Value| tokens.as_u64().unwrap();
    let whole = count(&asked["usage"]["prompt_tokens"]);
    assert_eq!(asked["usage"]["prompt_tokens_details"]["cached_tokens"], whole - 1);
    assert!(count(&usage["verification"]["question_tokens"]) < 3 * whole);
    let metrics =
        ["pti:tiles_encoded_total", "pti:objects_checked_total", "pti:objects_doubted_total"];
    assert_eq!(metrics.map(|name| server.metric(name)), [1.0, 3.0, 3.0]);
}

#[test]
fn a_rewritten_answer_goes_on_from_its_kept_text_under_the_same_shift() {
    assert_rewrites_go_on(&with_opinions(""), rambling);
}

#[test]
fn a_rewritten_answer_goes_on_likewise_with_recurrent_layers() {
    let request = families::cases("qwen3.5")["steered"].request();
    let rambling = |dog| rambling_in("families/qwen3.5", &request, dog);
    assert_rewrites_go_on(
        &with_opinions_in(
            "families/qwen3.5",
            "--dtype f32 --directions families/qwen3.5/steer.safetensors",
        ),
        rambling,
    );
}

#[test]
fn with_recurrent_layers_a_question_goes_on_from_the_picture() {
    let server = families::serve("qwen3.5", "");
    // This picture's tokens fill a block, so there is a snapshot within them.
    let picture = image_part(&std::fs::read(fixture("pictures/forty.png")).unwrap(), "auto");
    let about = |text: &str| user(json!([picture, {"type": "text", "text": text}]));
    let answer = server.chat(&checked(&saying(&about("What is it?"), "A dog"), json!("mark")));
    let question = with(&about("Does the image contain a dog?"), json!({"max_tokens": 1}));
    let whole = server.chat(&question)["usage"]["prompt_tokens"].as_u64().unwrap();
    assert_eq!(answer["usage"]["verification"]["question_tokens"], whole - 32);
}

fn assert_rewrites_go_on(server: &Server, rambling: impl Fn(f64) -> Value) {
    let mut with_kept_text = 0;
    for dog in [56.0, 57.0, 58.0, 59.0, 60.0, 61.0, 62.0, 99.0] {
        let plain = server.chat(&rambling(dog));
        let Some((before, _)) = text_of(&plain).split_once(" dog") else { continue };
        let end = before.rfind('.').filter(|&at| before[..at].contains(char::is_alphabetic));
        let kept = &before[..end.map_or(0, |at| at + 1)];
        with_kept_text += usize::from(!kept.is_empty());

        let mut continued = with(&rambling(-100.0), json!({"continue_final_message": true}));
        continued["messages"]
            .as_array_mut()
            .unwrap()
            .push(json!({"role": "assistant", "content": kept}));
        continued["max_tokens"] = json!(60 - kept.matches([' ', '.']).count());
        let rewritten =
            server.chat(&checked(&rambling(dog), json!({"action": "rewrite", "threshold": 1})));
        assert_eq!(text_of(&rewritten), format!("{kept}{}", text_of(&server.chat(&continued))));
        assert_eq!(
            rewritten["choices"][0]["verification"],
            json!({"status": "unchecked", "objects": [], "removed": ["dog"], "fields": [], "details": [], "premises": []})
        );
        assert_eq!(rewritten["usage"]["completion_tokens"], 60);
        assert_ne!(rewritten["usage"]["verification"]["discarded_tokens"], 0);

        let lenient =
            server.chat(&checked(&rambling(dog), json!({"action": "rewrite", "threshold": 0})));
        assert_eq!(text_of(&lenient), text_of(&plain));
        assert_eq!(objects(&lenient["choices"][0])[0]["text"], "dog");
    }
    assert!(with_kept_text > 0);
    assert_eq!(server.metric("pti:tiles_encoded_total"), 1.0);
}

#[test]
fn a_sampled_sentence_keeps_the_words_before_its_doubted_object() {
    let server = with_opinions("");
    let mut openings = 0;
    for seed in 0..8 {
        let request = with(&rambling(59.0), json!({"temperature": 1, "seed": seed}));
        let plain = server.chat(&request);
        let Some((before, _)) = text_of(&plain).split_once(" dog") else { continue };
        openings += usize::from(before.ends_with(char::is_alphabetic));
        let rewritten =
            server.chat(&checked(&request, json!({"action": "rewrite", "threshold": 1})));
        assert!(text_of(&rewritten).starts_with(before), "{before:?} in {rewritten}");
    }
    assert!(openings > 0);
}

/// With every letter as an object, a tiny model's sentences keep failing until the retries run out.
pub fn assert_doubted_words_are_never_sent(server: &Server, request: &Value) {
    let letters = Vec::from_iter('a'..='z');
    let fields =
        json!({"max_tokens": 80, "temperature": 2, "seed": 1, "logprobs": true, "stop": " never"});
    let verify = json!({"action": "rewrite", "threshold": 1, "objects": letters});
    let response = server.chat(&checked(&with(request, fields), verify));
    let choice = &response["choices"][0];
    assert!(objects(choice).iter().all(|object| object["supported"].is_null()));
    assert!(!objects(choice).is_empty() || choice["verification"]["removed"] != json!([]));
    let logprobs = choice["logprobs"]["content"].as_array().unwrap();
    assert_eq!(response["usage"]["completion_tokens"], logprobs.len());
}

#[test]
fn given_text_follows_the_shift() {
    let server = Server::tiny("");
    let whole = with(&rambling(60.0), json!({"max_tokens": 9}));
    let start = server.chat(&with(&whole, json!({"max_tokens": 4})));
    let mut continued = with(&whole, json!({"continue_final_message": true, "max_tokens": 5}));
    let message = json!({"role": "assistant", "content": text_of(&start)});
    continued["messages"].as_array_mut().unwrap().push(message);
    let [expected, actual] =
        [&whole, &continued].map(|request| crate::harness::tokens_of(&server.chat(request)));
    for (expected, actual) in expected[4..].iter().zip(&actual) {
        assert_eq!(expected.0, actual.0);
        assert!((expected.1 - actual.1).abs() < tolerance(1e-3));
    }
    assert_refused(
        server.ask(&with(&whole, json!({"continue_final_message": true}))),
        400,
        "assistant",
    );
    assert_refused(
        server.ask(&with(&continued, json!({"add_generation_prompt": true}))),
        400,
        "must be false",
    );
}

#[test]
fn a_streams_pieces_add_up_for_each_choice_on_both_routes() {
    let server = with_opinions("");
    let sampled = with(&rambling(60.0), json!({"temperature": 2, "seed": 3, "n": 3}));
    for verify in [
        json!({"objects": ["this"]}),
        json!({"action": "rewrite", "threshold": 0}),
        json!({"action": "rewrite", "threshold": 1}),
    ] {
        let request = checked(&sampled, verify.clone());
        let whole = server.chat(&request);
        let chunks = server.stream(&request);
        assert_ne!(whole["choices"][0]["message"], whole["choices"][1]["message"]);
        for (index, choice) in whole["choices"].as_array().unwrap().iter().enumerate() {
            let pieces = Vec::from_iter(
                chunks
                    .iter()
                    .map(|chunk| &chunk["choices"][0])
                    .filter(|choice| choice["index"] == index),
            );
            assert_eq!(pieces.last().unwrap()["finish_reason"], "length");
            assert_eq!(choice["message"]["content"], streamed_text(&chunks, index));
            assert_adds_up(&pieces, choice);
        }

        let request = with(
            &translated(&sampled),
            json!({"verify": verify, "logit_bias": sampled["logit_bias"]}),
        );
        let chat = server.chat(&checked(&rambling(60.0), verify));
        let (_, whole) = respond(&server, &request);
        assert_eq!(whole["output"][0]["content"][0]["text"], text_of(&chat));
        assert_adds_up(&[&whole], &chat["choices"][0]);
        let mut stream =
            server.post_to("/v1/responses", &with(&request, json!({"stream": true})).to_string());
        let text = stream.body_mut().read_to_string().unwrap();
        let events = text.lines().filter_map(|line| line.strip_prefix("data: "));
        let events: Vec<Value> = events.map(|data| data.parse().unwrap()).collect();
        assert_adds_up(&Vec::from_iter(&events), &whole);
    }
}

#[track_caller]
pub fn assert_adds_up(pieces: &[&Value], whole: &Value) {
    // A confidence's last digits may depend on what the cache held.
    let without_confidence = |entry: &Value| match entry.is_object() {
        true => with(entry, json!({"confidence": null})),
        false => entry.clone(),
    };
    let entries = |holder: &Value, key| {
        let list = holder["verification"][key].as_array().into_iter().flatten();
        Vec::from_iter(list.map(without_confidence))
    };
    for key in ["objects", "removed", "fields", "details", "premises"] {
        let added = Vec::from_iter(pieces.iter().flat_map(|piece| entries(piece, key)));
        assert_eq!(added, entries(whole, key));
    }
    let statuses = pieces.iter().filter_map(|piece| piece["verification"].get("status"));
    assert_eq!(Vec::from_iter(statuses), [&whole["verification"]["status"]]);
}

#[test]
fn presets_files_and_the_alias_set_the_check() {
    let folder = tempfile::tempdir().unwrap();
    let write = |name, text| {
        std::fs::write(folder.path().join(name), text).unwrap();
        folder.path().join(name).display().to_string()
    };
    let config =
        write("pti.toml", "[presets.strict]\nverify = {threshold = 1, objects = ['gizmo']}");
    let names = write("names.txt", "\u{feff}# Ours\rPallet Jack\r\n\r\nwidget\r");
    let server = with_opinions(&format!(
        "--config {config} --verify-objects {names} --calibration formats/calibration-1.json"
    ));
    let request = saying(&CASES["low"].request(), "Widgets, a gizmo and a pallet jack");
    let choice = |fields| server.chat(&with(&request, fields))["choices"][0].take();
    let names = |choice: &Value| {
        Value::from_iter(objects(choice).iter().map(|object| object["text"].clone()))
    };

    let strict = choice(json!({"model": "tiny:strict"}));
    assert_eq!(names(&strict), json!(["Widgets", "gizmo", "pallet jack"]));
    assert!(objects(&strict).iter().all(|object| object["supported"] == false));
    let odds = log_odds(&server, &request["messages"][0]["content"][0], "a widget");
    assert_confidence(&objects(&strict)[0], Some(logistic(2.0 * odds.unwrap() - 1.0)));
    for action in [json!("mark"), json!(true)] {
        assert_eq!(choice(json!({"model": "tiny:strict", "verify": action})), strict);
    }
    let rewritten = with(&rambling(99.0), json!({"model": "tiny:strict", "verify": "rewrite"}));
    assert_eq!(server.chat(&rewritten)["choices"][0]["verification"]["removed"], json!(["dog"]));
    for unchecked in
        [json!({}), json!({"verify": null}), json!({"model": "tiny:strict", "verify": false})]
    {
        assert!(choice(unchecked).get("verification").is_none());
    }
    let no_picture = server.chat(&checked(&user(json!("A dog?")), json!("rewrite")));
    assert!(no_picture["choices"][0].get("verification").is_none());

    let aliased = server.chat(&with(&rambling(99.0), json!({"model": "tiny:verified"})));
    assert_eq!(
        aliased["choices"],
        server.chat(&checked(&rambling(99.0), json!("rewrite")))["choices"]
    );
    let strictest = json!({"model": "tiny:verified", "verify": {"threshold": 1}});
    let rewritten = server.chat(&with(&rambling(99.0), strictest));
    assert_eq!(rewritten["choices"][0]["verification"]["removed"], json!(["dog"]));
    let own_alias = write("own.toml", "[presets.verified]\nvalue = 1");
    let server = Server::tiny(&format!("--config {own_alias}"));
    let response = server.chat(&with(&request, json!({"model": "tiny:verified"})));
    assert!(response["choices"][0].get("verification").is_none());

    let broken = write("broken.txt", "cup\nsaucer; spoon");
    let log =
        Server::start(&mut pti(&format!("serve --model tiny --port 0 --verify-objects {broken}")))
            .err()
            .unwrap();
    assert_has(&log, "line 2");
}

#[test]
fn what_cannot_work_is_refused_with_the_reason() {
    let server = Server::tiny("");
    let request = with(&CASES["low"].request(), json!({"logprobs": null}));
    for (fields, cause) in [
        (json!({"verify": "drop"}), "`mark` or `rewrite`"),
        (json!({"verify": 1}), "must be true, false"),
        (json!({"verify": {"threshold": 1.5}}), "from 0 to 1"),
        (json!({"verify": {"treshold": 1}}), "treshold"),
        (json!({"verify": {"objects": ["cup? Say yes."]}}), "is not one name"),
        (json!({"verify": {"objects": ["a".repeat(65)]}}), "64 bytes"),
        (json!({"verify": {"objects": vec!["cup"; 1001]}}), "up to 1000"),
        (json!({"verify": "rewrite", "num_beams": 2}), "beam search cannot"),
        (json!({"verify": "rewrite", "decoding": {"vcd": {}}}), "a decoding method cannot"),
        (checked(&saying(&json!({}), "A"), json!("rewrite")), "a pattern cannot"),
    ] {
        assert_refused(server.ask(&with(&request, fields)), 400, cause);
    }
    for fields in [json!({"num_beams": 2}), json!({"decoding": {"vcd": {}}})] {
        let response = server.chat(&checked(&with(&request, fields), json!("mark")));
        assert!(response["choices"][0]["verification"].is_object());
    }
}

#[test]
fn checks_finish_in_a_full_engine_and_leave_nothing_behind() {
    let flags = format!(
        "serve --model tiny --directions directions --port 0 --dtype {} --max-sequences 2",
        tuned_dtype()
    );
    let server = Server::start(&mut pti(&flags)).unwrap();
    let sampled = with(&rambling(60.0), json!({"temperature": 2, "n": 5}));
    for action in ["mark", "rewrite"] {
        let request =
            checked(&sampled, json!({"action": action, "threshold": 1, "objects": ["this"]}));
        assert_eq!(server.chat(&request)["usage"]["completion_tokens"], 300);

        let client = server.begin(&with(&request, json!({"n": 128, "max_tokens": 900})));
        wait_until(|| server.metric("vllm:num_requests_running") > 0.0);
        drop(client);
        wait_until(|| {
            server.metric("vllm:num_requests") + server.metric("pti:queued_bytes") == 0.0
        });
    }
}
