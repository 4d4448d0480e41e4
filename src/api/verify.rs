//! `POST /verify`: checks the assistant's last message against the pictures, whoever wrote it.

use std::sync::Arc;

use axum::extract::{Request, State};
use axum::{Extension, Json};
use serde_json::{Map, Value, json};

use super::admission::Ticket;
use super::delivery::Delivery;
use super::error::ApiError;
use super::log::RequestLog;
use super::prepare::{in_turn, prepare};
use super::request::{Asked, read_answer};
use super::start::{Reply, Validated, refuse};
use super::{App, Settings, chat};
use crate::grammar::Grammar;
use crate::service::{Conversation, Job, Said};
use crate::verify::{Action, Verify};

const MESSAGES: &str = "messages";

pub async fn verify(
    State(app): State<Arc<App>>,
    Extension(log): Extension<Arc<RequestLog>>,
    request: Request,
) -> Result<Json<Value>, ApiError> {
    let ((job, reply, ticket), given) = prepare(&app, request, read, job).await?;
    let is_json = job.options.grammar.as_ref().and_then(Grammar::json).is_some();
    let arguments = given.calls.iter().map(|call| &call.arguments);
    arguments.chain(is_json.then_some(&given.text)).try_for_each(|text| check_json(text))?;
    let start = |app: &App| {
        let service = app.loaded()?;
        job.verify(given, Arc::new(ticket)).map_err(|refusal| refuse(refusal, MESSAGES, service))
    };
    let answer = in_turn(&app, start).await?;
    let (choices, totals) = Delivery::new(app, answer, &reply, log).gather().await?;
    Ok(Json(json!({
        "model": reply.model,
        "verification": choices[0].verification,
        "usage": chat::usage(&totals),
    })))
}

fn read(mut body: Map<String, Value>, limits: &Settings) -> Result<(Asked, Said), ApiError> {
    let earlier = body.get_mut(MESSAGES).and_then(Value::as_array_mut);
    let last = earlier.and_then(|messages| Some((messages.pop()?, messages.len())));
    let Some((last, index)) = last.filter(|(last, _)| last["role"] == "assistant") else {
        return Err(ApiError::against_rule(MESSAGES, "the last message must be the assistant's"));
    };
    let given = read_answer(last, &format!("{MESSAGES}[{index}]"))?;
    let (mut asked, _) = chat::read(body, limits)?;
    if asked.input.messages().is_some_and(|messages| messages.images.is_empty()) {
        return Err(ApiError::against_rule(
            MESSAGES,
            "there is no image to check the text against",
        ));
    }
    Ok((asked, given))
}

/// An answer that was cut short can still be checked.
fn check_json(text: &str) -> Result<(), ApiError> {
    match serde_json::from_str::<Value>(text) {
        Err(fault) if !fault.is_eof() => Err(ApiError::invalid(
            MESSAGES,
            format!("the last message should be JSON, and is not: {fault}"),
        )),
        _ => Ok(()),
    }
}

fn job(
    app: &App,
    mut validated: Validated,
    conversation: Conversation,
    ticket: Ticket,
) -> Result<(Job, Reply, Ticket), ApiError> {
    let options = &mut validated.options;
    let verify = Verify { action: Action::Mark, ..options.verify.take().unwrap_or_default() };
    (options.verify, options.shift, options.choices) = (Some(verify), None, 1);
    let (job, reply, _) = validated.into_job(app, &conversation)?;
    Ok((job, Reply { is_paced: false, ..reply }, ticket))
}
