//! JSON output. The tiny models babble, so only the grammar can make their answers fit.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::harness::{
    CASES, Server, assert_refused, bytes_of, cache_of, fixture, pti, streamed_text, text_of, user,
    with,
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Sighting {
    animal: String,
    count: u8,
    notes: Vec<Option<String>>,
}

pub fn shaped(request: &Value, schema: Value) -> Value {
    let format = json!({"type": "json_schema", "json_schema": {"name": "a", "strict": true, "schema": schema}});
    with(
        request,
        json!({"response_format": format, "max_tokens": 300, "ignore_eos": null, "logprobs": null}),
    )
}

pub fn sighting(request: &Value) -> Value {
    let schema = json!({
        "type": "object", "required": ["animal", "count", "notes"], "additionalProperties": false,
        "properties": {
            "animal": {"enum": ["dog", "émeu"]},
            "count": {"type": "integer", "minimum": 3, "maximum": 200},
            "notes": {"type": "array", "items": {"$ref": "#/$defs/note"}, "minItems": 1, "maxItems": 2},
        },
        "$defs": {"note": {"anyOf": [{"type": "string", "maxLength": 6}, {"type": "null"}]}},
    });
    shaped(request, schema)
}

#[track_caller]
pub fn assert_sightings(response: &Value) {
    for choice in response["choices"].as_array().unwrap() {
        assert_eq!(choice["finish_reason"], "stop");
        let text = choice["message"]["content"].as_str().unwrap();
        let Sighting { animal, count, notes } = serde_json::from_str(text).expect(text);
        assert!(["dog", "émeu"].contains(&&*animal) && (3..=200).contains(&count), "{text}");
        assert!(
            (1..=2).contains(&notes.len())
                && notes.iter().flatten().all(|note| note.chars().count() <= 6),
            "{text}"
        );
    }
}

#[test]
fn forced_text_takes_the_tokens_that_the_tokenizer_gives_it() {
    let server = Server::tiny("");
    let text = r#"{"Assistant": "this dog is in this image"}"#;
    let schema = json!({"const": text.parse::<Value>().unwrap()});
    let tokenizer = tokenizers::Tokenizer::from_file(fixture("tiny/tokenizer.json")).unwrap();
    let encoded = tokenizer.encode(text, false).unwrap();
    let expected = Vec::from_iter(
        encoded.get_tokens().iter().map(|token| token.replace('Ġ', " ").into_bytes()),
    );
    assert!(expected.len() < text.len() / 2);
    let request = with(&user(json!("Hi")), json!({"max_tokens": 99, "temperature": 2, "seed": 1}));
    for request in [
        shaped(&request, schema),
        with(&request, json!({"structured_outputs": {"choice": [text]}})),
    ] {
        assert_eq!(bytes_of(&server.chat(&with(&request, json!({"logprobs": true})))), expected);
    }
}

#[test]
fn a_list_opens_with_one_token_unless_that_would_rule_out_an_answer() {
    let mut tokenizer: Value =
        std::fs::read_to_string(fixture("tiny/tokenizer.json")).unwrap().parse().unwrap();
    let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    for (unused, joined) in [("Ā", "[\""), ("ā", "[]")] {
        let token = vocabulary.remove(unused).unwrap();
        vocabulary.insert(joined.into(), token);
    }
    let bias = Map::from_iter([(vocabulary["["].to_string(), json!(100))]);
    let server = crate::checkpoints::serve(&[("tokenizer.json", tokenizer.to_string())]);
    let fields = json!({"max_tokens": 1, "logit_bias": bias});
    let opening = |items| {
        let list = shaped(&user(json!("Hi")), json!({"type": "array", "items": {"type": items}}));
        text_of(&server.chat(&with(&list, fields.clone()))).to_owned()
    };
    assert!(["[\"", "[]"].contains(&opening(json!("string")).as_str()));
    assert_eq!(opening(json!(["string", "integer"])), "[");
}

/// Its tokenizer puts a space before any text, and has a second token for each byte.
#[test]
fn forced_text_is_not_spelt_in_a_sentencepiece_models_bytes() {
    let server = crate::families::serve("llava-hub", "");
    let tokenizer =
        tokenizers::Tokenizer::from_file(fixture("families/llava-hub/tokenizer.json")).unwrap();
    let usual = tokenizer.token_to_id("a").unwrap();
    assert!(tokenizer.token_to_id("<0x61>").is_some_and(|byte| byte != usual));
    let fields = json!({"structured_outputs": {"choice": ["a"]}, "stop_token_ids": [usual], "max_tokens": 9});
    assert_eq!(text_of(&server.chat(&with(&user(json!("Hi")), fields))), "");
}

#[test]
fn every_way_of_picking_tokens_keeps_to_the_schema() {
    let server = Server::tiny(&cache_of(32));
    let request = sighting(&CASES["stored"].request());
    std::thread::scope(|scope| {
        for fields in [
            json!({}),
            json!({"n": 30, "temperature": 2, "seed": 1}),
            json!({"n": 3, "temperature": 1, "top_k": 3, "top_p": 0.9, "logit_bias": {"64": 100}}),
            json!({"n": 2, "num_beams": 3, "max_tokens": 120}),
        ] {
            scope.spawn(|| assert_sightings(&server.chat(&with(&request, fields))));
        }
        CASES["stored"].assert_agrees(
            &server.chat(&CASES["stored"].request()),
            1e-4,
            "beside them",
        );
    });
    assert_eq!(streamed_text(&server.stream(&request), 0), text_of(&server.chat(&request)));
}

#[test]
fn every_kind_of_vocabulary_keeps_to_the_schema() {
    for family in ["llava-hub", "qwen-vl", "deepseek-1.3b-port", "qwen3-vl"] {
        let server =
            Server::start(&mut pti(&format!("serve --port 0 --model families/{family}"))).unwrap();
        assert_sightings(
            &server.chat(&with(&sighting(&user(json!("Hi"))), json!({"n": 20, "seed": 1}))),
        );
    }
}

#[test]
fn a_json_object_is_whole_or_cut_by_its_length() {
    let fields =
        json!({"response_format": {"type": "json_object"}, "n": 60, "seed": 1, "max_tokens": 600});
    let response = Server::tiny("").chat(&with(&user(json!("Hi")), fields));
    let mut whole = 0;
    for choice in response["choices"].as_array().unwrap() {
        match serde_json::from_str::<Map<_, _>>(choice["message"]["content"].as_str().unwrap()) {
            Ok(_) => whole += 1,
            Err(error) => assert!(
                error.is_eof() && choice["finish_reason"] == "length"
                    || error.to_string().contains("out of range"),
                "{error}: {choice}"
            ),
        }
    }
    assert!(whole > 0);
}

#[test]
fn beams_give_every_choice_though_the_schema_has_one_answer() {
    let request =
        with(&shaped(&user(json!("Hi")), json!({"const": 7})), json!({"n": 3, "num_beams": 3}));
    let response = Server::tiny("").chat(&request);
    assert_eq!([0, 1, 2].map(|index| &response["choices"][index]["message"]["content"]), ["7"; 3]);
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_before_the_stream() {
    let server = Server::tiny("");
    let base = with(&user(json!("Hi")), json!({"stream": true}));
    let field = |schema| shaped(&base, json!({"type": "object", "properties": {"a": schema}}));
    for (request, cause) in [
        (field(json!({"type": "array", "uniqueItems": true})), "`uniqueItems` at #/properties/a"),
        (field(json!({"pattern": "^(?=a)"})), "`pattern` at #/properties/a: look-around"),
        (
            field(json!({"anyOf": [{"type": "string", "pattern": "^(?=a)"}, {"type": "null"}]})),
            "`pattern` at #/properties/a/anyOf/0",
        ),
        (field(json!({"oneOf": [{"minimum": 1}, {"minimum": 2}]})), "`oneOf` at #/properties/a"),
        (shaped(&base, json!({"$ref": "#"})), "a reference to itself"),
        (with(&base, json!({"structured_outputs": {"regex": "("}})), "unclosed group"),
        (with(&base, json!({"structured_outputs": {"choice": []}})), "at least one choice"),
        (with(&base, json!({"structured_outputs": {"grammar": "a"}})), "`choice`, `regex`"),
        (
            with(&sighting(&base), json!({"structured_outputs": {"regex": "a"}})),
            "combined with `response_format`",
        ),
        (shaped(&base, json!({"type": "animal"})), "animal"),
        (
            shaped(&base, json!({"type": "integer", "minimum": 2, "maximum": 1})),
            "cannot be enforced",
        ),
        (shaped(&base, json!({"$ref": server.url("/openapi.json")})), "cannot be enforced"),
        (shaped(&base, json!({"type": "string", "pattern": "("})), "cannot be enforced"),
        (with(&base, json!({"response_format": {"type": "json_schema"}})), "needs a schema"),
        (with(&base, json!({"response_format": {"type": "yaml"}})), "`json_object`"),
        (with(&sighting(&base), json!({"min_tokens": 5})), "`min_tokens`"),
        (with(&sighting(&base), json!({"ignore_eos": true})), "`ignore_eos`"),
    ] {
        assert_refused(server.ask(&request), 400, cause);
    }
}

/// References nest without nesting the JSON.
#[test]
fn the_longest_chain_of_references_harms_no_one() {
    let server = Server::tiny("");
    let links: [fn(Value) -> Value; 4] = [
        |next| next,
        |next| json!({"items": next}),
        |next| json!({"anyOf": [next, next]}),
        |next| json!({"allOf": [next, {"minimum": 1}]}),
    ];
    for link in links {
        let definition =
            |index: usize| (index.to_string(), link(json!({"$ref": format!("#/d/{}", index + 1)})));
        let count = 250_000 / (link(json!({"$ref": "#/d/1000"})).to_string().len() + 8);
        let mut chain = Map::from_iter((0..count).map(definition));
        chain.insert(count.to_string(), json!({"const": 1}));
        let request = shaped(&user(json!("Hi")), json!({"$ref": "#/d/0", "d": chain}));
        let (status, body) = server.ask(&with(&request, json!({"max_tokens": 3})));
        assert!(status == 200 || body.to_string().contains("cannot be enforced"), "{body}");
    }
    assert_sightings(&server.chat(&sighting(&user(json!("Hi")))));
}

/// The texts of several sampled answers, each of which came to its end.
fn samples(server: &Server, request: &Value, fields: Value) -> Vec<String> {
    let response = server.chat(&with(&with(request, json!({"n": 8, "seed": 1})), fields));
    let text = |choice: &Value| {
        assert_eq!(choice["finish_reason"], "stop", "{choice}");
        choice["message"]["content"].as_str().unwrap().to_owned()
    };
    response["choices"].as_array().unwrap().iter().map(text).collect()
}

#[test]
fn a_number_ends_though_the_model_would_go_on_and_a_string_of_digits_is_not_cut() {
    let server = Server::tiny("");
    let vocabulary: Value =
        serde_json::from_slice(&std::fs::read(fixture("tiny/tokenizer.json")).unwrap()).unwrap();
    let id = |spelling: &str| vocabulary["model"]["vocab"][spelling].to_string();
    let answer = |schema: Value, biases: Value| {
        let fields = json!({"logit_bias": biases, "n": 1, "temperature": 0});
        samples(&server, &shaped(&user(json!("Hi")), schema), fields).remove(0)
    };
    let ones = json!({id("1"): 100, id("-"): -100});
    assert_eq!(answer(json!({"type": "integer"}), ones.clone()), "1".repeat(19));
    assert_eq!(answer(json!({"pattern": "^1{1,30}$", "type": "string"}), ones).len(), 32);
    let above_zero = json!({"type": "number", "exclusiveMinimum": 0, "maximum": 1});
    let small = answer(above_zero, json!({id("0"): 100}));
    assert!(small.len() == 22 && small.parse::<f64>().unwrap() > 0.0, "{small}");
}

#[test]
fn an_answer_can_be_kept_to_choices_or_to_a_regex() {
    let server = Server::tiny("");
    let base = with(&user(json!("Hi")), json!({"max_tokens": 30}));
    let choices = ["a.b/c", "two\nlines", "émeu (big)"];
    let answers = samples(&server, &base, json!({"structured_outputs": {"choice": choices}}));
    assert!(answers.iter().all(|answer| choices.contains(&&**answer)), "{answers:?}");
    for answer in
        samples(&server, &base, json!({"structured_outputs": {"regex": "^[0-9]{2}/[xy]$"}}))
    {
        assert!(
            matches!(answer.as_bytes(), [b'0'..=b'9', b'0'..=b'9', b'/', b'x' | b'y']),
            "{answer}"
        );
    }
}

#[test]
fn a_rule_for_keys_may_have_annotations() {
    let rule = json!({"const": "a", "$comment": "", "x-order": 1});
    let schema = json!({"type": "object", "propertyNames": rule});
    let request = with(&shaped(&user(json!("Hi")), schema), json!({"max_tokens": 4}));
    assert_eq!(Server::tiny("").ask(&request).0, 200);
}

#[test]
fn a_rule_for_keys_is_not_copied_without_limit() {
    let dictionary = json!({"type": "object", "propertyNames": {"$ref": "#/$defs/key"}});
    let properties = Map::from_iter((0..900).map(|index| (index.to_string(), dictionary.clone())));
    let schema =
        json!({"properties": properties, "$defs": {"key": {"pattern": "a".repeat(100_000)}}});
    let refusal = Server::tiny("").ask(&shaped(&user(json!("Hi")), schema));
    assert_refused(refusal, 400, "`propertyNames` at #/properties/1 ");
}
