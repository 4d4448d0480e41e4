//! Tool calls in Qwen3.5's notation.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::families::serve;
use crate::harness::{Server, assert_has, assert_refused, user, with};
use crate::thinking::{prompt_of, token_id};
use crate::tools::function;

fn requiring(tool: &Value) -> Value {
    let fields = json!({
        "tools": [tool], "tool_choice": "required", "parallel_tool_calls": false,
        "temperature": 2, "seed": 1, "n": 24, "max_tokens": 300,
    });
    with(&user(json!("Hi")), fields)
}

/// Of the calls that were not cut short.
fn arguments(server: &Server, request: &Value) -> Vec<Value> {
    let response = server.chat(request);
    let choices = response["choices"].as_array().unwrap().iter();
    let whole = choices.filter(|choice| choice["finish_reason"] == "tool_calls");
    let texts = whole.map(|choice| &choice["message"]["tool_calls"][0]["function"]["arguments"]);
    let all = Vec::from_iter(texts.map(|text| text.as_str().unwrap().parse().unwrap()));
    assert!(!all.is_empty(), "{response}");
    all
}

#[test]
fn each_argument_comes_out_in_json_of_its_own_type() {
    let properties = json!({
        "size": {"enum": ["size10", "size100", "\"7"]},
        "pet": {"$ref": "#/$defs/Pet"},
        "count": {"type": "integer", "minimum": 3, "maximum": 4},
        "code": {"type": "string", "pattern": "^[0-9]$"},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/Pet"}, "minItems": 1, "maxItems": 1},
        "loud": {"const": true},
    });
    let mut tool = function("order", properties);
    tool["function"]["parameters"]["$defs"] = json!({"Pet": {"type": "string", "enum": ["1"]}});
    tool["function"]["parameters"]["required"].as_array_mut().unwrap().pop();
    let all = arguments(&serve("qwen3.5", ""), &requiring(&tool));
    for call in &all {
        assert_eq!(call["pet"], "1");
        assert_eq!(call["pets"], json!(["1"]));
        assert!(call["count"] == 3 || call["count"] == 4, "{call}");
        assert_eq!(call["code"].as_str().unwrap().len(), 1);
    }
    let seen = |name: &str| BTreeSet::from_iter(all.iter().map(|call| call[name].to_string()));
    assert_eq!(Vec::from_iter(seen("loud")), ["null", "true"]);
    assert_eq!(Vec::from_iter(seen("size")), [r#""\"7""#, r#""size10""#, r#""size100""#]);
}

#[test]
fn values_are_spelled_as_the_template_spells_them() {
    let server = serve("qwen3.5", "");
    let properties = json!({
        "loud": {"type": "boolean", "deprecated": true},
        "pet": {"anyOf": [{"$ref": "#/$defs/Pet"}, {"type": "null"}], "x-order": 2},
        "unused": {"not": {}},
    });
    let mut tool = function("order", properties);
    let schema = &mut tool["function"]["parameters"];
    schema["required"].as_array_mut().unwrap().pop();
    schema["$defs"] = json!({"Pet": {"enum": ["7"], "format": "name"}});
    schema["additionalProperties"] = true.into();
    // With quotes ruled out, a string could not be written in JSON.
    let bias = json!({token_id(&server, "\""): -100});
    let all = arguments(&server, &with(&requiring(&tool), json!({"logit_bias": bias})));
    let seen = |name: &str| BTreeSet::from_iter(all.iter().map(|call| call[name].to_string()));
    assert_eq!(Vec::from_iter(seen("loud")), ["false", "true"]);
    assert_eq!(Vec::from_iter(seen("pet")), [r#""7""#, "null"]);
    assert!(all.iter().all(|call| call.get("unused").is_none()));
}

#[test]
fn a_choice_named_none_is_not_taken_for_null() {
    let properties = json!({"spice": {"anyOf": [{"enum": ["None"]}, {"type": "null"}]}});
    let all = arguments(&serve("qwen3.5", ""), &requiring(&function("order", properties)));
    assert!(all.iter().any(|call| call["spice"] == "None"), "{all:?}");
}

#[test]
fn a_free_string_runs_to_the_end_of_its_element() {
    // A random model would never spell that end, so a spare token is made to.
    let folder = crate::harness::copy_of("families/qwen3.5");
    let path = folder.path().join("tokenizer.json");
    let tokenizer = std::fs::read_to_string(&path).unwrap();
    std::fs::write(path, tokenizer.replace("<think>", r"\n</parameter>\n")).unwrap();
    let server = Server::start(crate::harness::pti("serve --port 0 --model").arg(folder.path()));
    let server = server.unwrap();

    let biases = [("\n</parameter>\n", 97), ("\"", 100), ("1", 100), ("\n", 100)];
    let favoured = biases.map(|(text, bias)| (token_id(&server, text), bias));
    let tool = function("say", json!({"text": {"type": "string", "description": "Any"}}));
    let request = with(&requiring(&tool), json!({"logit_bias": Value::from_iter(favoured)}));
    let all = arguments(&server, &request);
    let text = String::from_iter(all.iter().map(|call| call["text"].as_str().unwrap()));
    assert!("\"1\n".chars().all(|letter| text.contains(letter)), "{text}");
    assert!(text.chars().all(|letter| "\"1\n".contains(letter)), "{text}");
}

#[test]
fn rules_across_arguments_hold_and_a_bad_schema_is_named() {
    let server = serve("qwen3.5", "");
    let branch = |name: &str| json!({"properties": {name: {"const": 1}}, "required": [name], "additionalProperties": false});
    let mut tool = function("either", json!({}));
    tool["function"]["parameters"] = json!({"type": "object", "anyOf": [branch("a"), branch("b")]});
    for call in arguments(&server, &requiring(&tool)) {
        assert!(call == json!({"a": 1}) || call == json!({"b": 1}), "{call}");
    }
    let mut bad = function("bad", json!({"tags": {"type": "array", "uniqueItems": true}}));
    server.chat(&requiring(&bad));
    bad["function"]["strict"] = true.into();
    assert_refused(server.ask(&requiring(&bad)), 400, "/properties/tags");
}

#[test]
fn earlier_calls_are_in_the_templates_own_notation() {
    let server = serve("qwen3.5", "");
    let prompt = |arguments: &str| {
        let call = json!({"id": "1", "function": {"name": "say", "arguments": arguments}});
        let messages = json!([
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "Done"},
        ]);
        prompt_of(&server, &json!({"messages": messages}))
    };
    assert_has(
        &prompt(r#"{"my_text": "a"}"#),
        "<function=say>\n<parameter=my_text>\na\n</parameter>",
    );
    assert_has(&prompt(r#"{"cut"#), "<parameter=arguments>\n{\"cut\n</parameter>");
}
