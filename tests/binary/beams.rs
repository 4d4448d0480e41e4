//! Beam search gives transformers' sequences.

use serde::Deserialize;
use serde_json::{Value, json};

use crate::harness::{
    CASES, Server, assert_has, assert_same_tokens, bytes_of, cache_of, status_and_json,
    streamed_text, text_of, with,
};

#[derive(Deserialize)]
struct Search {
    case: String,
    fields: Value,
    /// Best first, each as its tokens' bytes.
    answers: Vec<Vec<Vec<u8>>>,
}

fn searches() -> Vec<Search> {
    serde_json::from_str(include_str!("../fixtures/beams.json")).unwrap()
}

impl Search {
    fn request(&self) -> Value {
        with(&CASES[&self.case].request(), self.fields.clone())
    }

    fn check(&self, server: &Server) {
        let response = server.chat(&self.request());
        let choices = response["choices"].as_array().unwrap();
        let name = format!("{} with {}", self.case, self.fields);
        assert_eq!(choices.len(), self.answers.len(), "{name}");
        for (choice, expected) in choices.iter().zip(&self.answers) {
            assert_same_tokens(&bytes_of(&json!({"choices": [choice]})), expected, &name);
        }
    }
}

#[test]
fn alone_with_and_without_the_shift() {
    for flags in ["--kernels auto", "--kernels portable", "--step-tokens 3"] {
        let server = Server::tiny(flags);
        searches().iter().for_each(|search| search.check(&server));
    }
}

#[test]
fn together_in_a_cache_that_forces_preemption() {
    // Just what the widest search may need.
    let server = Server::tiny(&format!("{} --step-tokens 8", cache_of(36)));
    let searches = searches();
    std::thread::scope(|scope| {
        for search in searches.iter().cycle().take(3 * searches.len()) {
            scope.spawn(|| search.check(&server));
        }
    });
    assert!((0..3 * searches.len()).any(|_| !server.log_line().unwrap().contains("preemptions=0")));
}

#[test]
fn a_stream_and_a_stop_string_give_the_same_text() {
    let server = Server::tiny("");
    let request = searches()[4].request();
    let whole = server.chat(&request);
    assert_eq!(
        streamed_text(&server.stream(&request), 1),
        whole["choices"][1]["message"]["content"]
    );

    let stop: String = text_of(&whole).chars().skip(3).take(2).collect();
    let stopped = server.chat(&with(&request, json!({"stop": stop, "min_tokens": 0})));
    assert!(
        stopped["choices"]
            .as_array()
            .unwrap()
            .iter()
            .all(|c| !c["message"]["content"].as_str().unwrap().contains(&stop))
    );
}

#[test]
fn what_cannot_work_is_refused() {
    let server = Server::tiny(&cache_of(16));
    let request = with(&CASES["stored"].request(), json!({"num_beams": 4}));
    for (fields, param, cause) in [
        (json!({"num_beams": 17}), "num_beams", "from 1 to 16"),
        (json!({"n": 5}), "n", "more than `num_beams`"),
        (json!({"temperature": 0.7}), "temperature", "does not sample"),
        (json!({"top_k": 5}), "top_k", "does not sample"),
        (json!({"num_beams": 1, "length_penalty": 2}), "length_penalty", "needs `num_beams`"),
        (json!({"max_tokens": 200}), "num_beams", "room for 95 tokens"),
        (json!({"num_beams": 16, "max_tokens": null}), "num_beams", "room for 0 tokens"),
    ] {
        let (status, body) = status_and_json(server.post(&with(&request, fields).to_string()));
        assert_eq!((status, &body["error"]["param"]), (400, &json!(param)), "{body}");
        assert_has(body["error"]["message"].as_str().unwrap(), cause);
    }
    let unlimited = server.chat(&with(&request, json!({"max_tokens": null, "temperature": null})));
    assert_eq!(unlimited["usage"]["completion_tokens"], 95);
}
