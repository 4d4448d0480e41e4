//! The shapes of OpenAI's chat API, and the `pti` field.

use serde_json::{Value, json};

use crate::harness::{
    CASES, Server, assert_has, assert_refused, image_part, status_and_json, streamed_text, text_of,
    tokens_of, user, wait_until, with,
};

fn applied(directions: &str, [image_key, image_value, text_key, text_value]: [f64; 4]) -> Value {
    json!({
        "directions": directions,
        "image_key": image_key, "image_value": image_value, "text_key": text_key, "text_value": text_value,
    })
}

#[test]
fn a_completion_has_every_field() {
    let fields = json!({"logit_bias": {"64": 100}, "max_tokens": 2, "logprobs": null});
    let mut response = Server::tiny("").chat(&with(&CASES["stored"].request(), fields));
    assert!(response["id"].take().as_str().unwrap().starts_with("chatcmpl-"));
    assert!(response["created"].take().is_u64());
    let prompt = CASES["stored"].prompt_tokens;
    let expected = json!({
        "id": null, "created": null, "object": "chat.completion", "model": "tiny",
        "choices": [{
            "index": 0, "logprobs": null, "finish_reason": "length",
            "message": {"role": "assistant", "content": "aa", "refusal": null},
        }],
        "usage": {
            "prompt_tokens": prompt, "completion_tokens": 2, "total_tokens": prompt + 2,
            "prompt_tokens_details": {"cached_tokens": 0},
            "completion_tokens_details": {"reasoning_tokens": 0},
        },
        "pti": applied("first", [0.0, 0.3, 0.0, 0.0]),
    });
    assert_eq!(response, expected);
}

#[test]
fn a_stream_tells_the_same_as_a_completion() {
    let server = Server::tiny("");
    let fields = json!({"n": 2, "temperature": 1, "seed": 3, "top_logprobs": 2});
    let request = with(&CASES["stored"].request(), fields);
    let chunks = server.stream(&with(&request, json!({"stream_options": {"include_usage": true}})));
    let whole = server.chat(&with(&request, json!({"cache_salt": "cold"})));

    assert_eq!(chunks[0]["pti"], whole["pti"]);
    assert!(
        chunks.iter().all(|c| c["object"] == "chat.completion.chunk" && c["id"] == chunks[0]["id"])
    );
    let (last, chunks) = chunks.split_last().unwrap();
    assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &whole["usage"]));
    for (index, choice) in whole["choices"].as_array().unwrap().iter().enumerate() {
        let parts: Vec<_> =
            chunks.iter().map(|c| &c["choices"][0]).filter(|c| c["index"] == index).collect();
        let [first, middle @ .., end] = &parts[..] else { panic!("too few chunks") };
        assert_eq!(
            (&first["delta"]["role"], &end["finish_reason"]),
            (&json!("assistant"), &json!("length"))
        );
        assert!(
            middle.iter().all(|c| c["delta"].get("role").is_none() && c["finish_reason"].is_null())
        );
        assert_eq!(streamed_text(chunks, index), choice["message"]["content"]);
        assert_eq!(middle.len(), choice["logprobs"]["content"].as_array().unwrap().len());
        assert_eq!(
            middle[0]["logprobs"]["content"][0]["top_logprobs"].as_array().unwrap().len(),
            2
        );
    }
    assert!(server.stream(&request).iter().all(|chunk| chunk.get("usage").is_none()));
}

#[test]
fn the_pti_field_and_the_model_name_choose_the_steering() {
    let server = Server::tiny("");
    let (_, models) = server.get("/v1/models");
    let names: Vec<_> =
        models["data"].as_array().unwrap().iter().map(|model| &model["id"]).collect();
    assert_eq!(names, ["tiny", "tiny:off", "tiny:first", "tiny:second", "tiny:verified"]);

    let stored = [0.0, 0.3, 0.0, 0.0];
    for (model, pti, expected) in [
        ("", json!(null), applied("first", stored)),
        ("default", json!(true), applied("first", stored)),
        ("tiny", json!(false), Value::Null),
        ("tiny", json!({"key": 0.1, "value": null}), applied("first", [0.1, 0.3, 0.1, 0.0])),
        ("tiny", json!({"value": -4, "text_value": 1}), applied("first", [0.0, -4.0, 0.0, 1.0])),
        ("tiny", json!({"directions": "second"}), applied("second", stored)),
        ("tiny:off", json!(null), Value::Null),
        ("tiny:off", json!(true), applied("first", stored)),
        ("tiny:second", json!({"image_key": 1}), applied("second", [1.0, 0.3, 0.0, 0.0])),
    ] {
        let request = with(&CASES["low"].request(), json!({"model": model, "pti": pti}));
        assert_eq!(server.chat(&request)["pti"], expected, "{model} {pti}");
    }
    assert_eq!(server.chat(&CASES["text alone"].request())["pti"], Value::Null);
}

#[test]
fn other_spellings_give_the_same_answer() {
    let server = Server::tiny("");
    let base = CASES["auto"].request();
    let [image, text] = &base["messages"][0]["content"].as_array().unwrap()[..] else { panic!() };
    let plain = json!([
        {"role": "system", "content": [{"type": "text", "text": "Hi"}]},
        {"role": "assistant", "content": ""},
        {"role": "user", "content": [image, text]},
    ]);
    let lenient = json!({
        "messages": [
            {"role": "developer", "content": "Hi", "name": "x"},
            {"role": "assistant", "content": null, "tool_calls": []},
            {"role": "user", "content": [{"type": "image_url", "image_url": image["image_url"]["url"]}, text]},
        ],
        "model": null, "stop": null, "n": null, "stream": null, "user": "x", "unheard_of": [1],
        "tools": [], "tool_choice": "none", "response_format": {"type": "text"},
    });
    let expected = server.chat(&with(&base, json!({"messages": plain})));
    let actual = server.chat(&with(&base, lenient));
    assert_eq!(text_of(&actual), text_of(&expected));
    assert!((tokens_of(&actual)[0].1 - tokens_of(&expected)[0].1).abs() < 1e-4);
}

#[test]
fn a_bad_request_is_told_why_and_harms_no_other() {
    let server = Server::tiny("");
    let good = CASES["low"].request();
    let before = server.chat(&good);

    let url = |url: &str| user(json!([{"type": "image_url", "image_url": {"url": url}}]));
    let png = include_bytes!("../fixtures/pictures/wide.png");
    let overflow = "This model's maximum context length is 1024 tokens";
    for (fields, param, cause) in [
        (json!({"temperature": 2.5}), "temperature", "from 0 to 2"),
        (json!({"temperature": "hot"}), "temperature", "expected a number"),
        (json!({"n": 1.5}), "n", "number `1.5`, expected a whole number"),
        (json!({"stream": {}}), "stream", "an object, expected true or false"),
        (json!({"stream_options": 1}), "stream_options", "expected an object"),
        (json!({"stop_token_ids": "1"}), "stop_token_ids", "expected a list"),
        (json!({"top_p": 1e99}), "top_p", "from 0 to 1"),
        (json!({"top_k": -2}), "top_k", "not -2"),
        (json!({"n": 129}), "n", "from 1 to 128"),
        (json!({"max_tokens": 0}), "max_tokens", "from 1 to"),
        (json!({"max_tokens": 1000, "stream": true}), "max_tokens", overflow),
        (json!({"min_tokens": 999}), "min_tokens", "from 0 to"),
        (json!({"top_logprobs": 21}), "top_logprobs", "from 0 to 20"),
        (json!({"top_logprobs": 1, "logprobs": false}), "top_logprobs", "needs `logprobs`"),
        (json!({"logit_bias": {"99999": 1}}), "logit_bias", "no token 99999"),
        (json!({"logit_bias": {"dog": 1}}), "logit_bias", "not a token id"),
        (json!({"logit_bias": {"1": 101}}), "logit_bias", "from -100 to 100"),
        (json!({"stop_token_ids": [99999]}), "stop_token_ids", "no token 99999"),
        (json!({"stop": vec!["a"; 65]}), "stop", "up to 64"),
        (json!({"tools": [{"type": "function"}]}), "tools[0]", "missing field `name`"),
        (json!({"guided_choice": ["a"]}), "guided_choice", "`structured_outputs`"),
        (json!({"guided_json": {}}), "guided_json", "`structured_outputs`"),
        (json!({"bad_words": ["a"]}), "bad_words", "does not offer"),
        (json!({"cache_salt": "a".repeat(1025)}), "cache_salt", "1024 bytes"),
        (
            json!({"max_completion_tokens": 0, "max_tokens": 1}),
            "max_completion_tokens",
            "from 1 to",
        ),
        (json!({"pti": 0.3}), "pti", "true, false or an object"),
        (json!({"pti": {"value": 4.1}}), "pti.value", "from -4 to 4"),
        (json!({"pti": {"valu": 1}}), "pti.valu", "`image_key`, `image_value`"),
        (json!({"pti": {"directions": "third"}}), "pti", "first, second"),
        (json!({"messages": []}), "messages", "at least one"),
        (json!({"messages": [{"role": "function"}]}), "messages[0]", "Use `tools`"),
        (json!({"messages": [{"role": "robot"}]}), "messages[0].role", "`assistant`"),
        (user(json!(5)), "messages[0].content", "a string or a list"),
        (
            user(json!([{"type": "input_audio"}])),
            "messages[0].content[0].type",
            "not `input_audio`",
        ),
        (
            user(json!([image_part(png, "huge")])),
            "messages[0].content[0].image_url.detail",
            "`low`",
        ),
        (url("file:///photo.png"), "messages[0].content[0].image_url", "http or https URL"),
        (url("data:;base64,*"), "messages[0].content[0].image_url", "base64"),
        (url("data:image/svg+xml,<svg/>"), "messages[0].content[0].image_url", "it is SVG"),
        (
            user(json!([image_part(png, "low"), image_part(&png[..900], "low")])),
            "messages",
            "image 2: it cannot be",
        ),
        (user(json!(vec![image_part(png, "high"); 7])), "messages", overflow),
        (user(json!("~".repeat(1024))), "messages", overflow),
        (user(json!("~".repeat(20_000_000))), "messages", overflow),
    ] {
        let (status, body) = status_and_json(server.post(&with(&good, fields).to_string()));
        let error = &body["error"];
        assert_eq!((status, &error["param"]), (400, &json!(param)), "{error}");
        assert_eq!(error["type"], "invalid_request_error");
        assert_has(error["message"].as_str().unwrap(), cause);
    }
    assert_eq!(text_of(&server.chat(&good)), text_of(&before));
}

#[test]
fn every_failure_has_the_error_body() {
    let server = Server::tiny("");
    let post = |body: &str| status_and_json(server.post(body));
    let unknown_model = post(&with(&CASES["low"].request(), json!({"model": "gpt"})).to_string());
    assert_eq!(unknown_model.1["error"]["code"], "model_not_found");
    for ((status, body), expected, cause) in [
        (post("{"), 400, "not a JSON object"),
        (post("[]"), 400, "not a JSON object"),
        (post(&format!("{{\"a\":{}", "[".repeat(100_000))), 400, "nested more than 120"),
        (post(&" ".repeat((64 << 20) + 1)), 413, "64.0 MiB"),
        (unknown_model, 404, "tiny, tiny:off"),
        (server.get("/v1/models/gpt"), 404, "tiny, tiny:off"),
        (server.get("/v1/models/%ff"), 400, "UTF-8"),
        (server.get("/v1/embeddings"), 404, "/v1/embeddings is not offered"),
        (server.get("/v1/chat/completions"), 405, "does not take GET"),
    ] {
        assert_eq!(status, expected, "{body}");
        assert_has(body["error"]["message"].as_str().unwrap(), cause);
        let keys: Vec<_> = body["error"].as_object().unwrap().keys().collect();
        assert_eq!(keys, ["message", "type", "param", "code"]);
    }
    assert_eq!(server.get("/health").0, 200);
}

#[test]
fn a_request_logs_one_line_without_its_contents() {
    let server = Server::tiny("");
    for (id, fields) in
        [("a", json!({"stream": true})), ("b", json!({"messages": "What is secret"}))]
    {
        let request =
            server.agent.post(server.url("/v1/chat/completions")).header("x-request-id", id);
        let mut response = request.send_json(with(&CASES["low"].request(), fields)).unwrap();
        assert_eq!(response.headers()["x-request-id"], id);
        response.body_mut().read_to_string().unwrap();
        let line = server.log_line().unwrap();
        assert_has(&line, &format!("id=\"{id}\" status={}", response.status().as_u16()));
        assert!(!line.contains("What is") && line.len() < 400, "{line}");
    }
}

#[test]
fn a_name_with_slashes_can_be_looked_up() {
    let server = Server::tiny("--served-model-name owner/eyes");
    let listed = &server.get("/v1/models").1["data"];
    for (id, index) in
        [("owner/eyes", 0), ("default", 0), ("owner%2Feyes%3Aoff", 1), ("owner/eyes:first", 2)]
    {
        assert_eq!(server.get(&format!("/v1/models/{id}")), (200, listed[index].clone()));
    }
}

#[test]
fn all_that_the_description_lists_is_served_and_in_the_manual() {
    let server = Server::tiny("");
    let manual = include_str!("../../docs/api.md");
    let (_, description) = server.get("/openapi.json");
    let follow = |part: &Value| description.pointer(&part["$ref"].as_str().unwrap()[1..]).unwrap();
    for (path, methods) in description["paths"].as_object().unwrap() {
        assert_has(manual, &format!(" {path}`"));
        let Some(content) = methods.pointer("/post/requestBody/content/application~1json") else {
            let response = server.agent.get(server.url(&path.replace("{id}", "tiny"))).call();
            assert_eq!(response.unwrap().status(), 200, "{path}");
            continue;
        };
        let post = |fields| {
            status_and_json(server.post_to(path, &with(&content["example"], fields).to_string()))
        };
        assert_eq!(post(json!({})).0, 200);
        let part = follow(&content["schema"]);
        let shared = part["allOf"].as_array().unwrap().iter().map(follow);
        for (name, _) in
            shared.chain([part]).flat_map(|schema| schema["properties"].as_object().unwrap())
        {
            assert_has(manual, &format!("`{name}"));
            let (status, body) = post(json!({name: [[-1.5]]}));
            assert_eq!(status, 400, "{name} is not read");
            assert!(body["error"]["param"].as_str().unwrap().starts_with(name), "{name}: {body}");
        }
    }
}

#[test]
fn an_idle_stream_gets_comments_unless_they_are_off() {
    for (seconds, has_comments) in [("0.01", true), ("0", false)] {
        let server = Server::tiny(&format!("--max-sequences 1 --stream-keep-alive {seconds}"));
        let ahead = server.begin(&with(
            &user(json!("Hi")),
            json!({"n": 128, "max_tokens": 900, "ignore_eos": true}),
        ));
        wait_until(|| server.metric("vllm:num_requests_running") == 1.0);
        let mut response =
            server.post(&with(&user(json!("Hi")), json!({"stream": true})).to_string());
        assert_eq!(response.headers()["x-accel-buffering"], "no");
        std::thread::sleep(std::time::Duration::from_millis(300));
        drop(ahead);
        assert_eq!(
            response.body_mut().read_to_string().unwrap().contains("\n\n:\n\n"),
            has_comments
        );
    }
}

#[test]
fn a_compressed_body_is_read_within_the_limit() {
    use std::io::Read;

    use flate2::Compression;
    use flate2::read::{GzEncoder, ZlibEncoder};

    let server = Server::tiny("--max-body-size 1MiB");
    let case = &CASES["low"];
    let send = |encoding: &str, body: &mut dyn Read| {
        let mut bytes = Vec::new();
        body.read_to_end(&mut bytes).unwrap();
        let post = server.agent.post(server.url("/v1/chat/completions"));
        status_and_json(post.header("content-encoding", encoding).send(&bytes).unwrap())
    };
    let text = case.request().to_string();
    let level = Compression::default();
    case.assert_agrees(&send("GZIP", &mut GzEncoder::new(text.as_bytes(), level)).1, 0.03, "gzip");
    case.assert_agrees(
        &send("deflate", &mut ZlibEncoder::new(text.as_bytes(), level)).1,
        0.03,
        "deflate",
    );

    let spaces = std::io::repeat(b' ').take(2 << 20);
    assert_refused(send("gzip", &mut GzEncoder::new(spaces, level)), 413, "1.0 MiB");
    assert_refused(
        send("gzip", &mut GzEncoder::new(text.as_bytes(), level).take(99)),
        400,
        "unpacked",
    );
    assert_refused(send("br", &mut text.as_bytes()), 415, "gzip or deflate");
}
