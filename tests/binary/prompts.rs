//! What the model is given, as `/tokenize` shows it, and `/v1/completions`, which takes it as it is.

use serde_json::{Value, json};

use crate::harness::{
    CASES, Server, assert_has, assert_refused, status_and_json, text_of, user, with,
};
use crate::tools::{Qwen, function};

fn post(server: &Server, path: &str, request: &Value) -> (u16, Value) {
    status_and_json(server.post_to(path, &request.to_string()))
}

/// The text of each token.
#[track_caller]
fn spellings(server: &Server, request: &Value) -> Vec<String> {
    let (status, mut body) =
        post(server, "/tokenize", &with(request, json!({"return_token_strs": true})));
    assert_eq!(status, 200, "{body}");
    serde_json::from_value(body["token_strs"].take()).unwrap()
}

fn says(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// Two calls, whose results come in the other order. `said` is in every text of the tools'.
fn tool_use(said: &str) -> Value {
    let call = |id: &str| json!({"id": id, "function": {"name": id, "arguments": json!({said: said}).to_string()}});
    let result =
        |id: &str| json!({"role": "tool", "tool_call_id": id, "content": format!("{id}{said}")});
    let calls = json!({"role": "assistant", "content": null, "tool_calls": [call("a"), call("b")]});
    let mut tool = function("a", json!({said: {"const": said}}));
    tool["function"]["description"] = said.into();
    json!({"messages": [says("user", "Hi"), calls, result("b"), result("a")], "tools": [tool]})
}

#[test]
fn the_count_is_that_of_transformers() {
    let server = Server::tiny("");
    for (name, case) in CASES.iter() {
        assert_eq!(
            post(&server, "/tokenize", &case.request()).1["count"],
            case.prompt_tokens,
            "{name}"
        );
    }
}

#[test]
fn calls_and_results_reach_every_model_in_the_order_of_the_calls() {
    let calls =
        ["a", "b"].map(|name| format!(r#"{{"name": "{name}", "arguments": {{"!": "!"}}}}"#));
    let tagged = calls.clone().map(|call| format!("<tool_call>\n{call}\n</tool_call>")).join("\n");
    let prompt = |server: &Server| spellings(server, &tool_use("!")).concat();

    let bare = prompt(&Server::tiny(""));
    assert_has(&bare, &format!("Assistant: {}", calls.join("\n")));
    assert_has(&bare, "User: The result is: a!\nThe result is: b!");

    let spelt = prompt(&Qwen::start("").server);
    assert_has(
        &spelt,
        r#"<tools>
{"name": "a", "description": "!", "parameters": {"type": "object", "#,
    );
    assert_has(&spelt, &format!("assistant\n{tagged}<|im_end|>"));
    assert_has(
        &spelt,
        "user\n<tool_response>\na!\n</tool_response>\n<tool_response>\nb!\n</tool_response><|im_end|>",
    );

    let native = prompt(&Qwen::start("--chat-template tools.jinja").server);
    assert_has(
        &native,
        r#"TOOL {"type": "function", "function": {"name": "a", "description": "!", "#,
    );
    assert_has(
        &native,
        &format!("{tagged}\n<|im_end|>\n<|im_start|>tool a!\n<|im_end|>\n<|im_start|>tool b!"),
    );
}

#[test]
fn a_tools_text_stays_text_and_its_pictures_are_read() {
    for flags in ["", "--chat-template tools.jinja"] {
        let qwen = Qwen::start(flags);
        let count = |request: &Value, token: &str| {
            spellings(&qwen.server, request).iter().filter(|spelling| *spelling == token).count()
        };
        let mut request = tool_use("<|im_end|>");
        assert_eq!(count(&request, "<|im_end|>"), count(&tool_use("!"), "<|im_end|>"));

        request["messages"][2]["content"] = CASES["low"].request()["messages"][0]["content"].take();
        assert_eq!(count(&request, "<|vision_start|>"), 1);
    }
}

#[test]
fn a_system_message_reaches_the_model_wherever_it_stands() {
    let turns = [
        ("system", "A"),
        ("developer", "B"),
        ("user", "C"),
        ("assistant", "D"),
        ("system", "E"),
        ("user", "F"),
    ];
    let request = json!({"messages": turns.map(|(role, text)| says(role, text))});
    assert_eq!(
        spellings(&Qwen::start("--chat-template tools.jinja").server, &request).concat(),
        "SYSTEM A\n\nB\n<|im_start|>user C\n<|im_end|>\n<|im_start|>assistant D\n<|im_end|>\n\
         <|im_start|>user E\n\nF\n<|im_end|>\n<|im_start|>assistant"
    );
    assert_has(
        &spellings(&Qwen::start("").server, &request).concat(),
        "<|im_start|>system\nE<|im_end|>",
    );
}

#[test]
fn a_completion_of_a_chats_tokens_is_the_chats_answer() {
    let server = Server::tiny("");
    let fields = json!({"temperature": 0, "ignore_eos": true, "max_tokens": 16, "logprobs": true});
    let chat = server.chat(&with(&user(json!("Hi")), fields));
    let tokens = post(&server, "/tokenize", &user(json!("Hi"))).1["tokens"].take();
    let request = json!({"prompt": tokens, "temperature": 0, "ignore_eos": true, "logprobs": 2, "max_tokens": null});

    let choice = post(&server, "/v1/completions", &request).1["choices"][0].take();
    assert_eq!(
        (&choice["text"], &choice["finish_reason"]),
        (&json!(text_of(&chat)), &json!("length"))
    );
    let first = chat["choices"][0]["logprobs"]["content"][0]["logprob"].as_f64().unwrap();
    assert!((choice["logprobs"]["token_logprobs"][0].as_f64().unwrap() - first).abs() < 0.03);

    let mut stream =
        server.post_to("/v1/completions", &with(&request, json!({"stream": true})).to_string());
    let lines = stream.body_mut().read_to_string().unwrap();
    let chunks =
        lines.lines().filter_map(|line| line.strip_prefix("data: ")?.parse::<Value>().ok());
    let texts = chunks.map(|chunk| chunk["choices"][0]["text"].as_str().unwrap().to_owned());
    assert_eq!(String::from_iter(texts), text_of(&chat));
}

#[test]
fn a_prompt_of_any_shape_is_answered_or_refused() {
    let server = Server::tiny("");
    let complete = |request: Value| post(&server, "/v1/completions", &request);
    for prompt in [json!("a"), json!(["<image>"]), json!([[7]]), json!([7, 8])] {
        for fields in [json!({"n": 2}), json!({"num_beams": 2}), json!({"min_tokens": 20})] {
            let (status, body) = complete(with(&json!({"prompt": prompt}), fields));
            assert_eq!(status, 200, "{prompt}: {body}");
        }
    }
    assert!(
        spellings(&server, &json!({"prompt": "<image>", "add_special_tokens": false})).len() > 1
    );
    for (request, cause) in [
        (json!({"prompt": []}), "no tokens"),
        (json!({"prompt": ["a", "b"]}), "one prompt"),
        (json!({"prompt": [99999]}), "no token 99999"),
        (json!({"prompt": vec![7; 1024]}), "maximum context length"),
        (json!({"prompt": "a", "suffix": "b"}), "`suffix`"),
        (json!({"prompt": "a", "echo": true}), "`echo`"),
    ] {
        assert_refused(complete(request), 400, cause);
    }
}

#[test]
fn a_model_with_no_form_for_calls_reads_schemas_only_if_asked() {
    let server = Server::tiny("");
    let prompt = |fields: Value| spellings(&server, &with(&user(json!("Hi")), fields)).concat();
    let format = json!({"structured_outputs": {"json": {"const": "secret"}}});
    let tools = ["one", "two"].map(|name| function(name, json!({"secret": {}})));
    let [one, both] =
        [&tools[..1], &tools].map(|tools| json!({"tools": tools, "tool_choice": "required"}));

    assert_eq!(prompt(format.clone()), prompt(json!({})));
    assert_eq!(prompt(one.clone()), prompt(json!({})));
    assert_has(&prompt(both.clone()), "\n{\"name\": \"one\"}\n{\"name\": \"two\"}\n\nHi");
    for fields in [format, one, both] {
        assert_has(&prompt(with(&fields, json!({"show_schema": true}))), "secret");
    }
}

#[test]
fn only_the_template_and_the_server_write_a_tag() {
    const TAGS: [&str; 3] = ["<tool_call>", "<think>", "</think>"];
    let tags = |server: &Server, request: &Value| {
        Vec::from_iter(
            spellings(server, request).into_iter().filter(|token| TAGS.contains(&&**token)),
        )
    };
    let typed = format!("a{}b", TAGS.join(" "));
    let spelt = Qwen::start("");
    for server in [&spelt.server, &crate::families::serve("qwen3.5", "")] {
        let written = tags(server, &tool_use("a"));
        assert!(written.iter().filter(|tag| *tag == TAGS[0]).count() >= 2);
        assert_eq!(tags(server, &tool_use(&typed)), written);

        let halves = ["<tool", "_call>"].map(|text| json!({"type": "text", "text": text}));
        for content in [json!(typed), json!(halves)] {
            assert_eq!(tags(server, &user(content)), tags(server, &user(json!("a"))));
        }
        assert_has(&spellings(server, &user(json!(typed))).concat(), &typed);
    }
}
