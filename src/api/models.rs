//! The model's names. Clients that cannot add a `pti` field steer by choosing one.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::StatusCode;
use serde_json::{Value, json};

use super::App;
use super::error::ApiError;
use crate::steering::{Library, Settings};

pub async fn list(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    let library = &app.loaded()?.catalog().library;
    let entries = names(&app, library).map(|name| entry(&app, library, name));
    Ok(Json(json!({"object": "list", "data": entries.collect::<Result<Value, _>>()?})))
}

pub async fn retrieve(
    State(app): State<Arc<App>>,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let id = id.map_err(|_| ApiError::invalid("model", "it is not valid UTF-8"))?;
    let library = &app.loaded()?.catalog().library;
    entry(&app, library, resolve(&app, library, Some(&id))?).map(Json)
}

fn entry(
    app: &App,
    library: &Library,
    (name, alias): (String, Option<&str>),
) -> Result<Value, ApiError> {
    let is_off = alias.is_some_and(|alias| library.is_off(alias));
    let shift = library.shift(alias, &Settings::default()).ok().filter(|_| !is_off);
    Ok(json!({
        "id": name,
        "object": "model",
        "created": app.started,
        "owned_by": "pti-server",
        "max_model_len": app.loaded()?.prompter.context_length,
        "pti": shift,
    }))
}

/// Each name that the model is served under, with its alias, which is what follows the colon.
fn names<'a>(app: &App, library: &'a Library) -> impl Iterator<Item = (String, Option<&'a str>)> {
    let aliases =
        library.aliases().map(|alias| (format!("{}:{alias}", app.model_name), Some(alias)));
    [(app.model_name.clone(), None)].into_iter().chain(aliases)
}

/// The entry of [`names`] that a request means.
pub fn resolve<'a>(
    app: &App,
    library: &'a Library,
    asked: Option<&str>,
) -> Result<(String, Option<&'a str>), ApiError> {
    let asked = asked.filter(|&name| !["", "default"].contains(&name)).unwrap_or(&app.model_name);
    names(app, library).find(|(name, _)| name == asked).ok_or_else(|| {
        let known = names(app, library).map(|(name, _)| name).collect::<Vec<_>>().join(", ");
        let message = format!("The model `{asked}` does not exist. This server has: {known}");
        ApiError::new(StatusCode::NOT_FOUND, message)
            .logged_as("there is no such model")
            .about("model")
            .with_code("model_not_found")
    })
}
