//! `POST /tokenize`, as in vLLM: the tokens that the model would be given for a request.

use std::sync::Arc;

use axum::Json;
use axum::extract::{Request, State};
use serde_json::{Map, Value, json};

use super::admission::Ticket;
use super::error::{ApiError, parse};
use super::prepare::prepare;
use super::request::{Asked, take};
use super::start::Validated;
use super::{App, Settings, chat};
use crate::service::Conversation;

pub async fn tokenize(
    State(app): State<Arc<App>>,
    request: Request,
) -> Result<Json<Value>, ApiError> {
    let (tokens, with_spellings) = prepare(&app, request, read, tokens).await?;
    let prompter = &app.loaded()?.prompter;
    let spellings = tokens.iter().map(|&token| prompter.vocabulary.text(token));
    Ok(Json(json!({
        "count": tokens.len(),
        "max_model_len": prompter.context_length,
        "tokens": tokens,
        "token_strs": with_spellings.then(|| Vec::from_iter(spellings)),
    })))
}

fn read(mut body: Map<String, Value>, limits: &Settings) -> Result<(Asked, bool), ApiError> {
    const SPELLINGS: &str = "return_token_strs";
    let with_spellings: Option<bool> = parse(take(&mut body, SPELLINGS), SPELLINGS)?;
    let is_chat = body.get("messages").is_some_and(|messages| !messages.is_null());
    let (asked, _) =
        if is_chat { chat::read(body, limits) } else { chat::text::read(body, limits) }?;
    Ok((asked, with_spellings == Some(true)))
}

fn tokens(
    app: &App,
    validated: Validated,
    Conversation { prompt, .. }: Conversation,
    _: Ticket,
) -> Result<Vec<u32>, ApiError> {
    let service = app.loaded()?;
    let mut tokens = prompt.tokens.clone();
    if let Some(text) = validated.options.answer_start {
        let given = service.prompter.answer_start(&prompt, &text);
        tokens.extend(given.map_err(|error| ApiError::invalid("messages", error))?);
    }
    Ok(tokens)
}
