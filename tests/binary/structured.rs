//! JSON output. The tiny models babble, so only the grammar can make their answers fit.

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::harness::{
    CASES, Server, assert_refused, cache_of, pti, streamed_text, text_of, user, with,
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
    let (response, mut whole) = (Server::tiny("").chat(&with(&user(json!("Hi")), fields)), 0);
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
    let (server, base) = (Server::tiny(""), with(&user(json!("Hi")), json!({"stream": true})));
    for (request, cause) in [
        (shaped(&base, json!({"type": "array", "uniqueItems": true})), "uniqueItems"),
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
