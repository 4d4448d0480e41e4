//! Dates, times and numbers, which the model may write as they are printed.

use regex::Regex;
use serde_json::{Value, json};

use crate::harness::{Server, bytes_of, streamed_text, text_of, user, with};
use crate::opinions::{asking, picture};
use crate::structured::shaped;

fn schema() -> Value {
    let format = |name: &str| json!({"type": "string", "format": name});
    json!({"type": "object", "additionalProperties": false, "required": ["day", "at", "when", "sum", "count"], "properties": {
        "day": format("date"), "at": format("time"), "when": format("date-time"),
        "sum": {"type": "number", "exclusiveMinimum": 0}, "count": {"type": "integer", "minimum": 0},
    }})
}

#[track_caller]
fn assert_fits(json: &str) -> Value {
    const DATE: &str = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])";
    const TIME: &str = r"([01]\d|2[0-3]):[0-5]\d:([0-5]\d|60)(\.\d+)?([Zz]|[+-]\d\d:\d\d)";
    let values: Value = json.parse().expect(json);
    for (name, form) in [("day", DATE), ("at", TIME), ("when", &format!("{DATE}[Tt]{TIME}"))] {
        assert!(
            Regex::new(&format!("^{form}$")).unwrap().is_match(values[name].as_str().unwrap()),
            "{json}"
        );
    }
    assert!(values["sum"].as_f64() > Some(0.0), "{json}");
    assert!(
        values["count"].as_f64().is_some_and(|count| count >= 0.0 && count.fract() == 0.0),
        "{json}"
    );
    values
}

#[test]
fn what_is_written_as_printed_is_sent_in_the_schemas_form() {
    let server = Server::tiny("");
    let (mut dates, mut numbers) = (0, 0);
    for seed in 0..40 {
        let sampled = json!({"temperature": 2, "seed": seed, "logprobs": true});
        let request = with(&shaped(&asking(&picture("wide"), ""), schema()), sampled.clone());
        let response = server.chat(&request);
        let sent = assert_fits(text_of(&response));
        assert_eq!(streamed_text(&server.stream(&request), 0), text_of(&response));

        let written: Value = serde_json::from_slice(&bytes_of(&response).concat()).unwrap();
        numbers += usize::from(written["sum"].is_string());
        let parts = written["day"].as_str().unwrap().split(['/', '.', '-', ' ']).map(str::parse);
        if let Ok(&[day @ ..=31, month @ ..=12, year]) =
            parts.collect::<Result<Vec<u32>, _>>().as_deref()
        {
            let expected = format!("{:02}-{month:02}-{day:02}", year % 100);
            assert!(sent["day"].as_str().unwrap().ends_with(&expected), "{written} gave {sent}");
            dates += 1;
        }

        let blind = server.chat(&with(&shaped(&user(json!("Hello")), schema()), sampled));
        assert_eq!(bytes_of(&blind).concat(), text_of(&blind).as_bytes());
    }
    assert!(dates > 0 && numbers > 0, "{dates} dates and {numbers} numbers were printed");
}

#[test]
fn so_are_a_calls_arguments() {
    let server = Server::tiny("");
    let tools = json!([{"type": "function", "function": {"name": "file", "parameters": schema()}}]);
    let fields = json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false, "max_tokens": 300, "temperature": 2, "seed": 1, "n": 16});
    let response = server.chat(&with(&asking(&picture("wide"), ""), fields));
    for choice in response["choices"].as_array().unwrap() {
        assert_fits(choice["message"]["tool_calls"][0]["function"]["arguments"].as_str().unwrap());
    }
}

#[test]
fn a_string_of_zeros_comes_to_an_end() {
    let server = Server::tiny("");
    let [zero, quote] = ["0", "\""].map(|text| crate::thinking::token_id(&server, text));
    let request = shaped(&user(json!("Hello")), json!({"type": "string"}));
    let response = server.chat(&with(&request, json!({"logit_bias": {zero: 100, quote: 50}})));
    assert_eq!(text_of(&response), json!("0".repeat(32)).to_string());
}
