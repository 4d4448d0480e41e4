//! Tool calls. The tiny models babble, so only the grammar can make their calls fit.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{CASES, Server, assert_refused, copy_of, pti, text_of, user, with};
use crate::responses::{events, respond, translated};

/// The tiny Qwen3-VL, with a spare token renamed to the one that begins a call.
pub struct Qwen {
    pub server: Server,
    opener: String,
    _folder: TempDir,
}

impl Qwen {
    pub fn start(flags: &str) -> Self {
        let folder = copy_of("families/qwen3-vl");
        let mut opener = String::new();
        let path = folder.path().join("tokenizer.json");
        let mut tokenizer: Value = std::fs::read_to_string(&path).unwrap().parse().unwrap();
        for token in tokenizer["added_tokens"].as_array_mut().unwrap() {
            if token["content"] == "<|video_pad|>" {
                *token = with(token, json!({"content": "<tool_call>", "special": false}));
                opener = token["id"].to_string();
            }
        }
        std::fs::write(path, tokenizer.to_string()).unwrap();
        let command = format!("serve --port 0 --model {} {flags}", folder.path().display());
        Self { server: Server::start(&mut pti(&command)).unwrap(), opener, _folder: folder }
    }

    /// Fields that make it more or less likely to begin a call.
    fn eagerness(&self, bias: f32) -> Value {
        json!({"logit_bias": {&self.opener: bias}})
    }
}

pub fn function(name: &str, properties: Value) -> Value {
    let required = Value::from_iter(properties.as_object().unwrap().keys().cloned());
    let parameters = json!({"type": "object", "properties": properties, "required": required});
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

fn with_tools(request: &Value, choice: Value) -> Value {
    let tools =
        [function("pet", json!({"kind": {"enum": ["dog", "é}\""]}})), function("wait", json!({}))];
    let fields = json!({
        "tools": tools, "tool_choice": choice, "max_tokens": null, "max_output_tokens": null,
        "ignore_eos": null, "logprobs": null, "include": null, "temperature": 1, "seed": 1,
    });
    with(request, fields)
}

/// The name and arguments of each call of a choice, which must fit [`with_tools`].
#[track_caller]
fn calls_of(choice: &Value) -> Vec<(String, Value)> {
    assert_eq!(choice["finish_reason"], "tool_calls", "{choice}");
    let read = |call: &Value| {
        let [name, arguments] =
            ["name", "arguments"].map(|key| call["function"][key].as_str().unwrap());
        let arguments: Value = arguments.parse().unwrap();
        let fitting = match name {
            "pet" => vec![json!({"kind": "dog"}), json!({"kind": "é}\""})],
            "wait" => vec![json!({})],
            _ => Vec::new(),
        };
        assert!(fitting.contains(&arguments), "{call}");
        (name.to_owned(), arguments)
    };
    choice["message"]["tool_calls"].as_array().unwrap().iter().map(read).collect()
}

/// Those that the context did not cut short.
fn whole_choices(response: &Value) -> Vec<&Value> {
    let choices = response["choices"].as_array().unwrap().iter();
    let whole = Vec::from_iter(choices.filter(|choice| choice["finish_reason"] != "length"));
    assert!(!whole.is_empty(), "{response}");
    whole
}

#[test]
fn a_required_call_fits_its_tool_on_every_family() {
    for family in ["llava-hub", "qwen-vl", "deepseek-1.3b-port", "qwen2.5-vl-5"] {
        let server = Server::start(&mut pti(&format!("serve --port 0 --model families/{family}")));
        let request = with_tools(&user(json!("Hi")), json!("required"));
        let response =
            server.unwrap().chat(&with(&request, json!({"n": 4, "parallel_tool_calls": false})));
        for choice in whole_choices(&response) {
            assert_eq!((calls_of(choice).len(), &choice["message"]["content"]), (1, &Value::Null));
        }
    }
}

#[test]
fn calls_may_be_several_and_a_named_tool_is_called_once() {
    let tiny = Server::tiny("");
    let qwen = Qwen::start("--chat-template tools.jinja");
    for server in [&tiny, &qwen.server] {
        let ask =
            |choice, fields| server.chat(&with(&with_tools(&user(json!("Hi")), choice), fields));
        let response =
            ask(json!("required"), json!({"n": 30, "temperature": 2, "stop": ["name", "}"]}));
        let counts = Vec::from_iter(
            whole_choices(&response).into_iter().map(|choice| calls_of(choice).len()),
        );
        assert!(counts.contains(&1) && counts.contains(&2), "{counts:?}");

        let named = json!({"type": "function", "function": {"name": "pet"}});
        for fields in [json!({"n": 9}), json!({"num_beams": 2, "temperature": 0})] {
            for choice in whole_choices(&ask(named.clone(), fields)) {
                assert!(matches!(&calls_of(choice)[..], [(name, _)] if name == "pet"));
            }
        }
    }
}

#[test]
fn with_no_format_of_its_own_or_no_leave_to_call_a_model_answers_as_without_tools() {
    let case = &CASES["stored"];
    let tools = json!([function("wait", json!({}))]);
    let response = Server::tiny("").chat(&with(&case.request(), json!({"tools": tools})));
    case.assert_agrees(&response, 1e-4, "auto");

    let qwen = Qwen::start("");
    let plain = with(&user(json!("Hi")), with(&qwen.eagerness(100.0), json!({"max_tokens": 2})));
    let response = qwen.server.chat(&with(&plain, json!({"tools": tools, "tool_choice": "none"})));
    assert!(!text_of(&response).contains("<tool_call>"));
    assert_eq!(text_of(&qwen.server.chat(&plain)), "<tool_call><tool_call>");
    assert_eq!(
        response["usage"]["prompt_tokens"],
        qwen.server.chat(&plain)["usage"]["prompt_tokens"]
    );
}

#[test]
fn qwen_chooses_between_text_and_calls() {
    for flags in ["", "--chat-template tools.jinja"] {
        let qwen = Qwen::start(flags);
        let request = with(
            &with_tools(&user(json!("Hi")), json!("auto")),
            json!({"n": 12, "parallel_tool_calls": false}),
        );
        let ask =
            |bias, fields| qwen.server.chat(&with(&with(&request, qwen.eagerness(bias)), fields));

        let response = ask(4.0, json!({}));
        let mut called = whole_choices(&response);
        called.retain(|choice| choice["finish_reason"] != "stop");
        called.iter().for_each(|choice| assert_eq!(calls_of(choice).len(), 1));
        let texts = Vec::from_iter(
            called.iter().filter_map(|choice| choice["message"]["content"].as_str()),
        );
        assert!(!texts.is_empty() && !texts.concat().contains("<tool_call>"), "{response}");

        let format = json!({"structured_outputs": {"choice": ["no"]}});
        assert_eq!(text_of(&ask(-100.0, format.clone())), "no");
        assert_eq!(calls_of(&ask(100.0, format)["choices"][0]).len(), 1);
    }
}

#[test]
fn a_stream_adds_up_to_the_same_calls_on_both_routes() {
    let server = Server::tiny("");
    let chat = with_tools(&CASES["low"].request(), json!("required"));
    let flat = with_tools(&translated(&CASES["low"].request()), json!("required"));
    let draws = |seed: &u64| json!({"seed": seed, "temperature": 2});
    let has_two = |seed: &u64| {
        let choice = &server.chat(&with(&chat, draws(seed)))["choices"][0];
        choice["finish_reason"] == "tool_calls" && calls_of(choice).len() == 2
    };
    let seed = draws(&(0..1000).find(has_two).unwrap());
    let chat = with(&chat, seed.clone());
    let flat = with(&flat, seed);
    let whole = server.chat(&chat);
    assert!(whole["pti"].is_object());
    let expected = calls_of(&whole["choices"][0]);

    let mut names = Vec::new();
    let mut arguments = [String::new(), String::new()];
    let chunks = server.stream(&chat);
    for call in chunks.iter().filter_map(|chunk| chunk.pointer("/choices/0/delta/tool_calls/0")) {
        let index = call["index"].as_u64().unwrap() as usize;
        assert_eq!(call["id"].is_string(), index == names.len());
        names.extend(call["function"]["name"].as_str().map(String::from));
        arguments[index] += call["function"]["arguments"].as_str().unwrap();
    }
    assert_eq!(
        Vec::from_iter(names.into_iter().zip(arguments.map(|text| text.parse().unwrap()))),
        expected
    );
    assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], "tool_calls");

    let events = events(&server, &flat);
    let mut arguments = [String::new(), String::new()];
    for event in
        events.iter().filter(|event| event["type"] == "response.function_call_arguments.delta")
    {
        arguments[event["output_index"].as_u64().unwrap() as usize] +=
            event["delta"].as_str().unwrap();
    }
    for response in [&respond(&server, &flat).1, &events.last().unwrap()["response"]] {
        assert_eq!(response["status"], "completed");
        for (index, item) in response["output"].as_array().unwrap().iter().enumerate() {
            assert_eq!(
                (&item["name"], &item["arguments"]),
                (&json!(expected[index].0), &json!(arguments[index]))
            );
            assert_eq!(arguments[index].parse::<Value>().unwrap(), expected[index].1);
        }
    }
}

#[test]
fn a_call_that_is_cut_short_says_so() {
    let request = with_tools(&user(json!("Hi")), json!({"type": "function", "name": "pet"}));
    let server = Server::tiny("");
    let needed = server.chat(&request)["usage"]["completion_tokens"].as_u64().unwrap();
    let cut = &server.chat(&with(&request, json!({"max_tokens": needed - 5})))["choices"][0];
    assert_eq!(cut["finish_reason"], "length");
    // Clients send such a call back.
    let result = json!({"role": "tool", "content": "That was no JSON."});
    server.chat(&with(
        &request,
        json!({"messages": [request["messages"][0], cut["message"], result]}),
    ));
}

#[test]
fn a_check_reports_the_objects_in_arguments() {
    let qwen = Qwen::start("--chat-template tools.jinja");
    let tools = json!([function("see", json!({"it": {"const": "é dog"}}))]);
    let request = with(&with_tools(&CASES["low"].request(), json!("auto")), qwen.eagerness(100.0));
    let request =
        with(&request, json!({"tools": tools, "pti": null, "parallel_tool_calls": false}));
    for action in ["mark", "rewrite"] {
        let choice = &qwen.server.chat(&with(&request, json!({"verify": action})))["choices"][0];
        assert_eq!(
            choice["message"]["tool_calls"][0]["function"]["arguments"],
            r#"{"it": "é dog"}"#
        );
        let object = &choice["verification"]["objects"][0];
        let place = ["text", "tool_call", "start", "end"].map(|key| object[key].clone());
        assert_eq!(json!(place), json!(["dog", 0, 10, 13]), "{choice}");
    }
    let forced = with(&request, json!({"verify": "rewrite", "tool_choice": "required"}));
    assert_refused(qwen.server.ask(&forced), 400, "Use `mark`");
}

#[test]
fn bad_tools_are_refused_by_name() {
    let server = Server::tiny("");
    let base = with_tools(&user(json!("Hi")), json!("required"));
    let wait = function("wait", json!({}));
    let mut set = function("tag", json!({"all": {"type": "array", "uniqueItems": true}}));
    set["function"]["strict"] = true.into();
    let list = json!({"type": "function", "name": "a", "parameters": {"type": "array"}});
    for (fields, cause) in [
        (json!({"tools": []}), "there is no tool"),
        (
            json!({"tools": [wait, set]}),
            "`tag` cannot be enforced: `uniqueItems` at #/properties/all",
        ),
        (json!({"tools": [list]}), "must be `object`"),
        (json!({"tools": [function("a\"", json!({}))]}), "no quote"),
        (json!({"tools": [7]}), "`tools[0]`: this server calls only"),
        (json!({"tools": vec![&wait; 513]}), "more than 512"),
        (json!({"tool_choice": {"type": "function", "name": "run"}}), "`run` is not among"),
        (json!({"tool_choice": "any"}), "`required`"),
        (json!({"min_tokens": 9}), "`min_tokens`"),
        (json!({"functions": [{"name": "a"}]}), "Use `tools`"),
    ] {
        assert_refused(server.ask(&with(&base, fields)), 400, cause);
    }
}

#[test]
fn of_two_tools_with_one_name_the_first_counts() {
    let tools =
        json!([function("wait", json!({})), function("wait", json!({"hours": {"const": 1}}))]);
    let fields = json!({"tools": tools, "n": 9, "parallel_tool_calls": false});
    let response =
        Server::tiny("").chat(&with(&with_tools(&user(json!("Hi")), json!("required")), fields));
    whole_choices(&response).into_iter().for_each(|choice| assert_eq!(calls_of(choice).len(), 1));
}

#[test]
fn each_item_of_a_streamed_response_ends_before_the_next_begins() {
    let qwen = Qwen::start("");
    let request = with(&with_tools(&json!({"input": "Hi"}), json!("auto")), qwen.eagerness(4.0));
    let has_text_and_calls = |request: &Value| {
        let response = respond(&qwen.server, request).1;
        response["output"][0]["type"] == "message" && response["output"][1]["status"] == "completed"
    };
    let mut seeded = (0..50).map(|seed| with(&request, json!({"seed": seed})));
    let mut events = events(&qwen.server, &seeded.find(has_text_and_calls).unwrap());
    assert!(events.iter().filter_map(|event| event["output_index"].as_u64()).is_sorted());

    let output = events.pop().unwrap()["response"]["output"].take();
    events.retain(|event| event["type"] == "response.output_item.done");
    assert_eq!(Value::from_iter(events.iter().map(|event| event["item"].clone())), output);
}

/// As Open WebUI builds it: dozens of tools with every chat, and no `tool_choice`.
#[test]
fn a_front_ends_first_message_is_answered() {
    let tool = |number| {
        let properties =
            json!({"query": {"type": "string"}, "count": {"type": "integer", "default": 5}});
        let parameters = json!({"properties": properties, "type": "object"});
        let function = json!({"name": format!("search_{number}"), "description": "", "parameters": parameters});
        json!({"type": "function", "function": function})
    };
    let request = with(&user(json!("Hi")), json!({"tools": Value::from_iter((0..40).map(tool))}));
    let chunks = Server::tiny("").stream(&request);
    assert_eq!(chunks.last().unwrap()["choices"][0]["finish_reason"], "length");
}
