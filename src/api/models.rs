//! The model's names. Clients that cannot add a `pti` field steer by choosing one.

use std::sync::Arc;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use axum::http::{StatusCode, Uri};
use serde_json::{Value, json};

use super::App;
use super::error::ApiError;
use crate::service::{Catalog, Preferences};
use crate::steering::{PHOTOS, Shift, TUNING_PHOTOS};

/// It stands for the model's own name, before a colon too.
const ANY_MODEL: &str = "default";

pub async fn list(State(app): State<Arc<App>>) -> Result<Json<Value>, ApiError> {
    let catalog = &app.loaded()?.catalog();
    let entries = names(&app, catalog).map(|name| entry(&app, catalog, name));
    Ok(Json(json!({"object": "list", "data": entries.collect::<Result<Value, _>>()?})))
}

pub async fn retrieve(
    State(app): State<Arc<App>>,
    uri: Uri,
    id: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>, ApiError> {
    let id = id.map_err(|_| ApiError::invalid("model", "it is not valid UTF-8"))?;
    let catalog = &app.loaded()?.catalog();
    let mut entry = entry(&app, catalog, resolve(&app, catalog, Some(&id))?)?;
    if uri.query() == Some("photos=true") {
        entry["pti_photos"] = photos(catalog);
    }
    Ok(Json(entry))
}

/// The digests of the photos that the directions have seen, which `pti eval` must leave out.
fn photos(catalog: &Catalog) -> Value {
    let lists = |shift: &Shift| {
        let list = |key| (key, Value::from_iter(shift.directions.photos(key)));
        (shift.name.clone(), Value::from_iter([PHOTOS, TUNING_PHOTOS].map(list)))
    };
    json!({
        "directions": Value::from_iter(catalog.library.files().iter().map(lists)),
        "vti": Value::from_iter(catalog.methods.vti_photos()),
    })
}

fn entry(
    app: &App,
    catalog: &Catalog,
    (name, preset): (String, Option<&str>),
) -> Result<Value, ApiError> {
    let shift = catalog.settle(Preferences::default(), preset)?.shift;
    Ok(json!({
        "id": name,
        "object": "model",
        "created": app.started,
        "owned_by": "pti-server",
        "max_model_len": app.loaded()?.prompter.context_length,
        "pti": shift,
    }))
}

/// Each name that the model is served under, with its preset, which is what follows the colon.
fn names<'a>(app: &App, catalog: &'a Catalog) -> impl Iterator<Item = (String, Option<&'a str>)> {
    let presets =
        catalog.preset_names().map(|preset| (format!("{}:{preset}", app.model_name), Some(preset)));
    [(app.model_name.clone(), None)].into_iter().chain(presets)
}

/// The entry of [`names`] that a request means.
pub fn resolve<'a>(
    app: &App,
    catalog: &'a Catalog,
    asked: Option<&str>,
) -> Result<(String, Option<&'a str>), ApiError> {
    let asked = asked.filter(|name| !name.is_empty()).unwrap_or(ANY_MODEL);
    let spelt_out =
        asked.strip_prefix(ANY_MODEL).filter(|rest| rest.is_empty() || rest.starts_with(':'));
    let spelt_out = spelt_out.map(|rest| format!("{}{rest}", app.model_name));
    let find = |wanted: &str| names(app, catalog).find(|(name, _)| name == wanted);
    find(asked).or_else(|| find(&spelt_out?)).ok_or_else(|| {
        let known = names(app, catalog).map(|(name, _)| name).collect::<Vec<_>>().join(", ");
        let message = format!("The model `{asked}` does not exist. This server has: {known}");
        ApiError::new(StatusCode::NOT_FOUND, message)
            .logged_as("there is no such model")
            .about("model")
            .with_code("model_not_found")
    })
}
