//! Tiny models that answer yes or no, and a check's questions as ordinary requests.

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{
    Server, copy_of, fixture, image_part, pti, tolerance, tuned_dtype, user, with,
};

/// A tiny model seldom says yes or no, so in this copy many of its spare tokens spell those.
pub fn opinionated(checkpoint: &str) -> TempDir {
    with_spare_tokens(checkpoint, ["Yes", "no"])
}

pub fn with_spare_tokens(checkpoint: &str, words: [&str; 2]) -> TempDir {
    let folder = copy_of(checkpoint);
    let mut tokenizer = tokenizer_of(checkpoint);
    let vocabulary = tokenizer["model"]["vocab"].as_object_mut().unwrap();
    for (index, spare) in ('Ö'..='ï').chain('ñ'..='ÿ').chain('Ā'..='ĉ').enumerate() {
        let id = vocabulary.remove(&spare.to_string()).unwrap();
        vocabulary.insert("Ġ".repeat(index) + words[index % 2], id);
    }
    std::fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    folder
}

pub fn with_opinions(flags: &str) -> Server {
    with_opinions_in("tiny", &format!("--directions directions --dtype {} {flags}", tuned_dtype()))
}

pub fn with_opinions_in(checkpoint: &str, flags: &str) -> Server {
    let mut command = pti(&format!("serve --served-model-name tiny --port 0 {flags} --model"));
    Server::start(command.arg(opinionated(checkpoint).path())).unwrap()
}

pub fn tokenizer_of(checkpoint: &str) -> Value {
    let file = std::fs::read(fixture(checkpoint).join("tokenizer.json")).unwrap();
    serde_json::from_slice(&file).unwrap()
}

pub fn picture(name: &str) -> Value {
    image_part(&std::fs::read(fixture(format!("pictures/{name}.png"))).unwrap(), "low")
}

/// An unshifted, greedy request.
pub fn asking(picture: &Value, question: &str) -> Value {
    let request = user(json!([picture, {"type": "text", "text": question}]));
    with(&request, json!({"pti": false, "temperature": 0}))
}

/// As the manual defines them.
pub fn log_odds_of(server: &Server, picture: &Value, question: &str) -> Option<f64> {
    let fields = json!({"ignore_eos": true, "logprobs": true, "top_logprobs": 20});
    let response = server.chat(&with(&asking(picture, question), fields));
    let top = response["choices"][0]["logprobs"]["content"][0]["top_logprobs"].as_array().unwrap();
    let chance = |token: &Value| token["logprob"].as_f64().unwrap().exp();
    let [yes, no] = ["yes", "no"].map(|word| {
        let begins = |token: &&Value| {
            let text = token["token"].as_str().unwrap().trim().to_lowercase();
            !text.is_empty() && word.starts_with(&text)
        };
        top.iter().filter(begins).map(chance).sum::<f64>()
    });
    let least = chance(&top[19]);
    (yes + no >= 0.01).then(|| (yes.max(least) / no.max(least)).ln())
}

pub fn logistic(log_odds: f64) -> f64 {
    1.0 / (1.0 + (-log_odds).exp())
}

#[track_caller]
pub fn assert_confidence(claim: &Value, expected: Option<f64>) {
    match (claim["confidence"].as_f64(), expected) {
        (Some(actual), Some(expected)) => {
            assert!((actual - expected).abs() < tolerance(1e-4), "{claim} is not {expected}")
        }
        (actual, _) => assert_eq!((actual, &claim["supported"]), (expected, &Value::Null)),
    }
}

/// The code points of `text` that a claim stands on.
pub fn words_of(claim: &Value, text: &str) -> String {
    let [start, end] = ["start", "end"].map(|key| claim[key].as_u64().unwrap() as usize);
    text.chars().take(end).skip(start).collect()
}

/// A verification with its confidences rounded, since their last digits depend on the cache.
pub fn rounded(verification: &Value) -> Value {
    match verification {
        Value::Object(entries) => {
            entries.iter().map(|(key, value)| (key, rounded(value))).collect()
        }
        Value::Array(items) => items.iter().map(rounded).collect(),
        Value::Number(number) if number.is_f64() => {
            json!((number.as_f64().unwrap() / tolerance(1e-3)).round())
        }
        other => other.clone(),
    }
}
