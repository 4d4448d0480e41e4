//! `POST /v1/completions`, which goes on from a prompt with no chat template.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::wants_usage;
use super::wire::{closing, events, usage};
use crate::api::delivery::{Delivery, Events, Narrator};
use crate::api::error::{ApiError, parse};
use crate::api::log::{Generation, RequestLog};
use crate::api::logprobs::IMPOSSIBLE;
use crate::api::prepare::prepare;
use crate::api::request::{Asked, Fields, Format, Input, Tools, take};
use crate::api::start::{Reply, start};
use crate::api::{App, Settings};
use crate::engine::Sampling;
use crate::engine::{FinishReason, Logprobs};
use crate::prompt::RawPrompt;
use crate::service::{Said, Update, within};

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be one prompt, as a string or a list of token ids")]
enum WirePrompt {
    Text(String),
    Tokens(Vec<u32>),
    ListedText([String; 1]),
    ListedTokens([Vec<u32>; 1]),
}

struct Completion {
    reply: Reply,
    with_usage: bool,
    /// Each choice's next `text_offset`: the code points in its tokens so far.
    offsets: Vec<usize>,
}

pub async fn complete(
    State(app): State<Arc<App>>,
    Extension(log): Extension<Arc<RequestLog>>,
    request: Request,
) -> Result<Response, ApiError> {
    let ((answer, reply), with_usage) = prepare(&app, request, read, start).await?;
    let delivery = Delivery::new(app, answer, &reply, log);
    let mut completion = Completion { offsets: vec![0; reply.choices], reply, with_usage };
    if completion.reply.streamed {
        return Ok(delivery.stream(completion));
    }
    let (choices, totals) = delivery.gather().await?;
    let choices = choices.iter().enumerate().map(|(index, said)| completion.choice(index, said));
    let choices = Vec::from_iter(choices);
    Ok(Json(completion.body(choices, Some(&totals))).into_response())
}

/// Also returns whether a stream is to end with the usage.
pub fn read(mut body: Map<String, Value>, limits: &Settings) -> Result<(Asked, bool), ApiError> {
    let [prompt, suffix, format, logprobs, with_start] =
        ["prompt", "suffix", "response_format", "logprobs", "add_special_tokens"]
            .map(|name| take(&mut body, name));
    if !suffix.is_null() && suffix != "" {
        return Err(ApiError::against_rule("suffix", "these models cannot fill in a gap"));
    }
    let with_start = parse::<Option<bool>>(with_start, "add_special_tokens")?.unwrap_or(true);
    let prompt = match parse(prompt, "prompt")? {
        WirePrompt::Text(text) | WirePrompt::ListedText([text]) => {
            RawPrompt::Text { text, with_start }
        }
        WirePrompt::Tokens(ids) | WirePrompt::ListedTokens([ids]) => RawPrompt::Tokens(ids),
    };
    // Here `logprobs` is the number of alternatives.
    if let Some(count) = parse::<Option<usize>>(logprobs, "logprobs")? {
        body.insert("logprobs".into(), true.into());
        body.insert(
            "top_logprobs".into(),
            within("logprobs", count, 0..=Sampling::MOST_ALTERNATIVES)?.into(),
        );
    }
    let with_usage = wants_usage(&mut body)?;
    let asked = Asked {
        format: Format::read(&mut body, format, "response_format", limits)?,
        tools: Tools::default(),
        fields: Fields::read(body, "max_completion_tokens")?,
        input: Input::Raw(prompt),
    };
    Ok((asked, with_usage))
}

impl Completion {
    fn body(&self, choices: Vec<Value>, totals: Option<&Generation>) -> Value {
        let Reply { id, created, model, .. } = &self.reply;
        let mut body = json!({"id": format!("cmpl-{id}"), "object": "text_completion", "created": created, "model": model});
        body["choices"] = choices.into();
        if let Some(totals) = totals {
            body["usage"] = usage(totals);
        }
        body
    }

    fn choice(&mut self, index: usize, Said { text, logprobs, finish, .. }: &Said) -> Value {
        let logprobs = self.reply.with_logprobs.then(|| self.logprobs(index, logprobs));
        json!({"index": index, "text": text, "logprobs": logprobs, "finish_reason": finish.map(FinishReason::name)})
    }

    fn logprobs(&mut self, choice: usize, draws: &[Logprobs]) -> Value {
        let vocabulary = &self.reply.vocabulary;
        let spelt =
            |&(token, logprob): &(u32, f32)| (vocabulary.text(token), logprob.max(IMPOSSIBLE));
        let (tokens, chosen): (Vec<_>, Vec<_>) =
            draws.iter().map(|draw| spelt(&draw.chosen)).unzip();
        // Tokens that are parts of a character share one spelling, and so one key. In reverse order
        // the likeliest is inserted last, and stays.
        let top = draws.iter().map(|draw| Value::from_iter(draw.top.iter().rev().map(spelt)));
        let mut offsets = Vec::new();
        for token in &tokens {
            offsets.push(self.offsets[choice]);
            self.offsets[choice] += token.chars().count();
        }
        json!({"tokens": tokens, "token_logprobs": chosen, "top_logprobs": Value::from_iter(top), "text_offset": offsets})
    }
}

impl Narrator for Completion {
    fn opening(&mut self) -> Events {
        Events::new()
    }

    fn update(&mut self, Update { choice, said, .. }: Update) -> Events {
        let choice = self.choice(choice, &said);
        events([self.body(vec![choice], None)])
    }

    fn closing(&mut self, outcome: Result<&Generation, ApiError>) -> Events {
        closing(outcome, |totals| self.with_usage.then(|| self.body(Vec::new(), Some(totals))))
    }
}
