//! What real applications send, beyond the letter of OpenAI's specification.

use serde_json::{Value, json};

use crate::harness::{CASES, Server, assert_has, finish, pti, status_and_json, user, with};
use crate::tools::function;

#[test]
fn a_byte_order_mark_whole_floats_and_many_stops() {
    let server = Server::tiny("");
    let stops = Vec::from_iter((0..14).map(|number| format!("<stop {number}>")));
    let fields =
        json!({"max_tokens": 2.0, "n": 2.0, "seed": 1.0, "stop": stops, "ignore_eos": true});
    let body = format!("\u{feff}{}", with(&user(json!("Hi")), fields));
    let (status, response) = status_and_json(server.post(&body));
    assert_eq!((status, &response["usage"]["completion_tokens"]), (200, &json!(4)), "{response}");
    let mut request = CASES["low"].request();
    request["pti"]["layers"] = json!([1.0, 1.0]);
    assert_eq!(server.chat(&request)["pti"]["layers"], json!([1, 1]));
}

#[test]
fn default_stands_for_the_model_before_a_colon() {
    let server = Server::tiny("");
    let ask = |model: &str| server.ask(&with(&user(json!("Hi")), json!({"model": model})));
    for preset in ["verified", "off", "second"] {
        assert_eq!(ask(&format!("default:{preset}")).1["model"], format!("tiny:{preset}"));
    }
    assert_eq!([ask("default:none").0, ask("defaults").0], [404; 2]);
}

#[test]
fn tools_of_other_kinds_are_never_called() {
    let tools = json!([
        {"type": "web_search"},
        {"type": "custom", "name": "apply_patch", "format": {"type": "text"}},
        {"type": "namespace", "name": "files", "tools": [{"type": "function", "name": "read"}]},
        {"type": "function", "name": "wait", "strict": false},
    ]);
    let request = json!({"input": "Hi", "tools": tools, "tool_choice": "required", "parallel_tool_calls": false});
    let (status, response) =
        status_and_json(Server::tiny("").post_to("/v1/responses", &request.to_string()));
    assert_eq!((status, &response["output"][0]["name"]), (200, &json!("wait")), "{response}");
}

#[test]
fn a_tool_that_is_not_strict_keeps_the_rules_that_can_be_enforced() {
    let tool = function(
        "tag",
        json!({
            "tags": {"type": "array", "items": {"enum": ["a"]}, "minItems": 1, "maxItems": 2, "uniqueItems": true},
            "kind": {"type": "boolean", "not": {"type": "string"}},
            "code": {"type": "string", "maxLength": 2, "pattern": "^(?!x)"},
            "size": {"oneOf": [{"enum": [1, 2]}, {"enum": [2, 3]}]},
        }),
    );
    let choice = json!({"type": "function", "function": {"name": "tag"}});
    let fields = json!({"tools": [tool], "tool_choice": choice, "max_tokens": 200});
    let response = Server::tiny("").chat(&with(&user(json!("Hi")), fields));
    let call = &response["choices"][0]["message"]["tool_calls"][0]["function"];
    let arguments: Value = call["arguments"].as_str().unwrap().parse().unwrap();
    assert!(arguments["tags"][0] == "a" && arguments["kind"].is_boolean(), "{arguments}");
    assert!(arguments["code"].as_str().unwrap().chars().count() <= 2);
    assert!((1..=3).contains(&arguments["size"].as_u64().unwrap()));
}

#[test]
fn a_tool_that_is_not_strict_keeps_at_least_its_arguments_names() {
    let server = Server::tiny("");
    for odd in [
        json!({"type": "string", "pattern": r"\bfoo\b"}),
        json!({"type": "object", "propertyNames": {"pattern": "^(?!__).*$"}}),
        json!({"type": "any"}),
        json!({"$ref": "other.json"}),
    ] {
        let properties = json!({"sure": {"type": "boolean"}, "odd": odd});
        let parameters = json!({"properties": properties, "required": ["sure"]});
        let tool = json!({"type": "function", "function": {"name": "f", "parameters": parameters}});
        let fields = json!({"tools": [tool], "tool_choice": "required", "max_tokens": 60});
        let response = server.chat(&with(&user(json!("Hi")), fields));
        let call = &response["choices"][0]["message"]["tool_calls"][0]["function"];
        assert!(call["arguments"].as_str().unwrap().starts_with(r#"{"sure": "#), "{response}");
    }
}

#[test]
fn a_refusal_quotes_the_users_text_as_it_was() {
    let text = "invalid float literal, expected f64";
    let (_, body) = Server::tiny("").ask(&with(&user(json!("Hi")), json!({"temperature": text})));
    let message = body["error"]["message"].as_str().unwrap();
    assert_has(message, &format!("{text:?}, expected a number"));
    assert_has(&finish(pti("serve --port").arg(text), 2), &format!("'{text}' for '--port"));
    assert_has(&finish(pti("serve --port 0 --model").arg(text), 1), &format!("`{text}`"));
}
