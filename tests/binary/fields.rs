//! The confidences of a JSON answer's fields, their rewriting, and their scoring.

use serde_json::{Value, json};

use crate::claims::{submit, verified};
use crate::harness::{Server, assert_has, fixture, pti, streamed_text, text_of, tokens_of, with};
use crate::opinions::{
    asking, assert_confidence, log_odds_of, logistic, opinionated, picture, rounded, with_opinions,
    with_spare_tokens, words_of,
};
use crate::scoring::Desk;
use crate::structured::shaped;
use crate::verify::{assert_adds_up, checked};

fn object_of(properties: Value) -> Value {
    let required = Vec::from_iter(properties.as_object().unwrap().keys());
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

/// A second reading's text, and the probability of its least likely token.
fn second_reading(server: &Server, picture: &Value, label: &str) -> Option<(String, f64)> {
    let mut request =
        asking(picture, &format!("What is the {label}? Copy it exactly as it is written."));
    let start = json!({"role": "assistant", "content": format!("The {label} is \"")});
    request["messages"].as_array_mut().unwrap().push(start);
    let fields =
        json!({"continue_final_message": true, "stop": "\"", "max_tokens": 96, "logprobs": true});
    let response = server.chat(&with(&request, fields));
    let count = response["usage"]["completion_tokens"].as_u64().unwrap() as usize;
    let lowest = tokens_of(&response)[..count - 1].iter().map(|token| token.1).fold(0.0, f64::min);
    let text = text_of(&response).trim().trim_end_matches(['.', ',']);
    (response["choices"][0]["finish_reason"] == "stop" && !text.is_empty())
        .then(|| (text.into(), lowest.exp()))
}

#[test]
fn a_fields_confidence_can_be_rebuilt_from_ordinary_requests() {
    let server = with_opinions("--step-tokens 16");
    let wide = picture("wide");
    let whole = json!({"a/b~": "É \"🐕\" 7", "seller": {"taxId": 12, "none": null}, "tags": ["dog", "X1"], "has_cat": false});
    let request = shaped(&asking(&wide, "Well?"), json!({"const": whole}));
    let plain = server.chat(&with(&request, json!({"logprobs": true})));
    let text = text_of(&plain);
    let request = checked(&request, json!(true));
    let response = server.chat(&request);
    assert_eq!(text_of(&response), text);
    let verification = &response["choices"][0]["verification"];
    let fields = verification["fields"].as_array().unwrap();
    let paths = Vec::from_iter(fields.iter().map(|field| field["path"].as_str().unwrap()));
    assert_eq!(paths, ["/a~1b~0", "/seller/taxId", "/tags/0", "/tags/1", "/has_cat"]);
    for (field, path) in fields.iter().zip(paths) {
        let json = whole.pointer(path).unwrap().to_string();
        assert_eq!(
            words_of(field, text),
            json.strip_prefix('"').map_or(&*json, |rest| &rest[..rest.len() - 1])
        );
    }

    let log_odds = |question: &str| log_odds_of(&server, &wide, question).unwrap();
    assert_confidence(&fields[2], Some(logistic(0.5 * log_odds("Does the image contain a dog?"))));
    assert_confidence(
        &fields[4],
        Some(1.0 - logistic(0.5 * log_odds("Does the image contain a cat?"))),
    );
    for (index, value, label) in
        [(0, "É \"🐕\" 7", Some("a b")), (1, "12", Some("seller tax id")), (3, "X1", None)]
    {
        let start = text.find(&words_of(&fields[index], text)).unwrap();
        let span = start..start + words_of(&fields[index], text).len();
        let (mut at, mut lowest) = (0, 1f64);
        for (bytes, logprob) in tokens_of(&plain) {
            if at < span.end && span.start < at + bytes.len() {
                lowest = lowest.min(logprob.exp().max(1e-4));
            }
            at += bytes.len();
        }
        let reading = label.and_then(|label| second_reading(&server, &wide, label));
        let written = log_odds(&format!("Is \"{value}\" written in the image? Answer yes or no."));
        let sum = 0.3 * (lowest / (1.0 - lowest)).ln()
            - 1.4 * reading.map_or(0.0, |reading| reading.1)
            + 0.1 * written;
        assert_confidence(&fields[index], Some(logistic(sum + 0.2)));
    }

    assert_eq!(rounded(&verified(&server, &request, text)), rounded(verification));
    let chunks = server.stream(&request);
    assert_adds_up(
        &Vec::from_iter(chunks.iter().map(|chunk| &chunk["choices"][0])),
        &response["choices"][0],
    );
    assert_eq!(server.metric("pti:tiles_encoded_total"), 1.0);
}

#[test]
fn a_calls_arguments_are_fields_and_a_long_value_is_left_out() {
    let server = with_opinions("");
    let parameters = object_of(json!({"é": {"const": "A1"}, "note": {"const": "1".repeat(257)}}));
    let tools =
        json!([{"type": "function", "function": {"name": "file", "parameters": parameters}}]);
    let fields = json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false, "max_tokens": 400});
    let request = checked(&with(&asking(&picture("wide"), ""), fields), json!({"threshold": 0}));
    let choice = server.chat(&request)["choices"][0].take();
    let arguments = choice["message"]["tool_calls"][0]["function"]["arguments"].as_str().unwrap();
    let [short, long] = &choice["verification"]["fields"].as_array().unwrap()[..] else {
        panic!("{choice}")
    };
    assert_eq!((&short["tool_call"], &short["supported"]), (&json!(0), &json!(true)));
    assert_eq!(words_of(short, arguments), "A1");
    assert_confidence(long, None);
    assert_eq!(choice["verification"]["status"], "unchecked");
    let (_, again) = submit(&server, &request, &choice["message"]);
    assert_eq!(rounded(&again["verification"]), rounded(&choice["verification"]));
}

#[test]
fn rewriting_changes_only_what_the_schema_allows() {
    let nulls = [["Yes", "no"], ["no", "Yes"]].map(|words| {
        let model = with_spare_tokens("tiny", words);
        let server = Server::start(pti("serve --port 0 --model").arg(model.path())).unwrap();
        assert_rewritten(&server, picture("wide"))
    });
    assert!(nulls.contains(&true), "no field became null");
}

/// Returns whether some field became null.
fn assert_rewritten(server: &Server, picture: Value) -> bool {
    let labels = ["date", "total", "name", "city", "price", "code", "time", "shop"];
    let tags = |fewest: usize| json!({"type": "array", "prefixItems": [{"const": "dog"}, {"const": "cat"}], "items": false, "minItems": fewest});
    let mut properties = json!({"any": tags(0), "one": tags(1), "paid": {"type": "boolean"}, "fixed": {"const": "A1"}});
    labels.iter().for_each(|&label| properties[label] = json!({"enum": ["A1", null]}));
    let id =
        |token: &str| crate::opinions::tokenizer_of("tiny")["model"]["vocab"][token].to_string();
    let biases = json!({"logit_bias": {id("]"): -100, id("n"): -100, id(","): 50, id("\""): 50}});
    let request = with(&shaped(&asking(&picture, ""), object_of(properties)), biases);
    let first: Value = text_of(&server.chat(&request)).parse().unwrap();
    assert_eq!([&first["any"], &first["one"]], [&json!(["dog", "cat"]); 2]);

    let rewrite =
        |threshold: u8| checked(&request, json!({"action": "rewrite", "threshold": threshold}));
    assert_eq!(text_of(&server.chat(&rewrite(0))).parse::<Value>().unwrap(), first);
    let response = server.chat(&rewrite(1));
    let log_odds = |question: String| {
        log_odds_of(server, &picture, &(question + " Answer yes or no.")).unwrap_or(0.0)
    };
    let mut expected = with(&first, json!({"any": [], "one": ["dog"]}));
    let is_paid = log_odds("Is \"paid\" true of the image?".into());
    if is_paid != 0.0 {
        expected["paid"] = (is_paid > 0.0).into();
    }
    for label in labels {
        let seen = log_odds(format!("Does the image show any {label}?"));
        if seen + log_odds(format!("Is the {label} written in the image?")) < -1.0 {
            expected[label] = Value::Null;
        }
    }
    assert_eq!(text_of(&response).parse::<Value>().unwrap(), expected);

    let mut verification = response["choices"][0]["verification"].clone();
    assert_eq!(std::mem::replace(&mut verification["removed"], json!([])), json!(["dog", "cat"]));
    assert_eq!(rounded(&verified(server, &rewrite(1), text_of(&response))), rounded(&verification));
    assert_eq!(streamed_text(&server.stream(&rewrite(1)), 0), text_of(&response));
    labels.iter().any(|&label| expected[label] != first[label])
}

fn desk_with(pictures: usize) -> (Desk, tempfile::TempDir) {
    let (desk, model) = (Desk::new(), opinionated("tiny"));
    std::os::unix::fs::symlink(model.path(), desk.path("model")).unwrap();
    for index in 0..pictures {
        let name = ["wide", "tall", "one"][index % 3];
        let picture = std::fs::read(fixture(format!("pictures/{name}.png"))).unwrap();
        desk.write(&format!("scans/{index}.png"), [&picture[..], &[index as u8]].concat());
    }
    (desk, model)
}

#[test]
fn a_folder_becomes_a_table_with_a_confidence_for_each_field() {
    let (desk, _model) = desk_with(1);
    let values = json!({"status": "=1+1", "total": -9.5, "shop": {"name": "A1", "city": null}, "tags": ["dog"]});
    desk.write(
        "schema.json",
        json!({"name": "a", "schema": {"type": "object", "const": values}}).to_string(),
    );
    let command = "caption scans --model model --detail low --schema schema.json";
    desk.run(&format!("{command} --out out.jsonl"), 0);
    let row: Value = desk.read("out.jsonl").parse().unwrap();
    assert_eq!(row["values"], values);
    let confidence =
        |index: usize| format!("{:.2}", row["fields"][index]["confidence"].as_f64().unwrap());

    desk.run(&format!("{command} --out out.csv"), 0);
    let mut table = csv::Reader::from_path(desk.path("out.csv")).unwrap();
    let header = table.headers().unwrap().clone();
    let cells = table.records().next().unwrap().unwrap();
    let expected = [
        ("/status", "'=1+1", confidence(0)),
        ("total", "-9.5", confidence(1)),
        ("shop/name", "A1", confidence(2)),
        ("shop/city", "", String::new()),
        ("tags", r#"["dog"]"#, confidence(3)),
    ];
    let expected = expected.into_iter().flat_map(|(name, value, confidence)| {
        [(name.to_owned(), value.to_owned()), (format!("{name} confidence"), confidence)]
    });
    let actual = header.iter().zip(&cells).skip(9).map(|(title, cell)| (title.into(), cell.into()));
    assert_eq!(Vec::from_iter(actual), Vec::from_iter(expected));
    assert_has(&desk.run(command, 0), &format!("shop/name: A1 ({})", confidence(2)));
    assert_has(&desk.run(&format!("{command} --max-tokens 3"), 1), "longer than --max-tokens");

    desk.write("schema.json", r#"{"type": "object", "const": {}}"#);
    assert_has(&desk.run(&format!("{command} --out out.csv"), 1), "schema was");
    desk.write("schema.json", r#"{"total": "number"}"#);
    assert_has(&desk.run(command, 1), "is no JSON schema");
}

#[test]
fn fields_are_scored_by_value_and_their_confidences_calibrated() {
    let (desk, _model) = desk_with(24);
    let label = |index: usize| {
        let total = if index.is_multiple_of(3) { "RM 1,234.50" } else { "7" };
        json!({"file": format!("{index}.png"), "fields": {"date": "25/12/2018", "total": total, "other": 1}})
    };
    desk.lines("labels.jsonl", (0..24).map(label));
    let properties = json!({"date": {"const": "2018-12-25"}, "total": {"const": 1234.5}, "extra": {"const": "A1"}});
    desk.write("schema.json", object_of(properties).to_string());
    let flags =
        "--images scans --fields labels.jsonl --schema schema.json --model model --detail low";
    let report = desk.eval(&format!("fields {flags}"));
    let score = |name: &str| report["arms"][0]["scores"][name]["value"].as_f64().unwrap().round();
    assert_eq!(["Right", "/date", "/total"].map(score), [67.0, 100.0, 33.0]);
    let marks = &report["field_marks"][0];
    assert_eq!(
        (&marks["values"], &report["field_marks"][1]["arm"]),
        (&json!(48), &json!("rewrite"))
    );
    assert_has(&desk.read("run/report.html"), "Right against kept");

    // A logistic fit's mean confidence is the share that is right.
    desk.run(&format!("tune {flags} --calibrate --save fit.json --out run"), 0);
    std::fs::remove_dir_all(desk.path("run")).unwrap();
    let bands =
        desk.eval(&format!("fields {flags} --calibration fit.json"))["field_marks"][0]["bands"]
            .take();
    let total = |band: &Value| Some(band["values"].as_f64()? * band["mean_confidence"].as_f64()?);
    let mean = bands.as_array().unwrap().iter().filter_map(total).sum::<f64>() / 48.0;
    assert!((mean - 2.0 / 3.0).abs() < 0.02, "{bands}");
}
