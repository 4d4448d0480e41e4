//! From a request's body to the start of its answer. All that can be wrong with a request shows
//! here, before any of the response is sent.

use std::sync::Arc;

use axum::extract::Request;
use serde_json::{Map, Value};
use tokio::sync::Semaphore;

use super::admission::Ticket;
use super::body::Compression;
use super::error::ApiError;
use super::images::Image;
use super::request::Asked;
use super::request::Input;
use super::start::{Validated, refuse, validate};
use super::{App, Settings, access, body, images};
use crate::grammar::Values;
use crate::prompt::{Content, Message, Picture, PromptError};
use crate::service::{Conversation, Service};

/// How many bodies are parsed at once, and how many compressed ones are decompressed.
const BODIES_AT_ONCE: usize = 4;

/// Large pictures take more of the unpacking permits: one for this many bytes of pixels.
const BYTES_PER_PERMIT: u64 = 128 << 20;

/// How many schemas are compiled at once. A large one takes a core for a moment, and much memory.
const SCHEMAS_AT_ONCE: usize = 2;

/// Separate queues, so that text and refusals do not wait behind photos or schemas.
pub struct Queues {
    decompressing: Arc<Semaphore>,
    parsing: Arc<Semaphore>,
    compiling: Arc<Semaphore>,
    /// For finding the pages of PDF files, which may take seconds.
    listing: Arc<Semaphore>,
    unpacking: Arc<Semaphore>,
}

impl Default for Queues {
    fn default() -> Self {
        let queue = |permits| Arc::new(Semaphore::new(permits));
        Self {
            decompressing: queue(BODIES_AT_ONCE),
            parsing: queue(BODIES_AT_ONCE),
            compiling: queue(SCHEMAS_AT_ONCE),
            listing: queue(Service::READ_AT_ONCE),
            unpacking: queue(Service::READ_AT_ONCE),
        }
    }
}

/// Reads one API's fields. `T` is anything else from the request that the response will need.
pub trait Reader<T>:
    FnOnce(Map<String, Value>, &Settings) -> Result<(Asked, T), ApiError> + Send + 'static
{
}

impl<T, F> Reader<T> for F where
    F: FnOnce(Map<String, Value>, &Settings) -> Result<(Asked, T), ApiError> + Send + 'static
{
}

/// Makes a conversation of an input that lacks nothing more.
type Reading = Box<dyn FnOnce(&Service, &Validated) -> Result<Conversation, PromptError> + Send>;

/// The last stage of `prepare`.
pub type Finish<R> = fn(&App, Validated, Conversation, Ticket) -> Result<R, ApiError>;

pub async fn prepare<R: Send + 'static, T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    read: impl Reader<T>,
    finish: Finish<R>,
) -> Result<(R, T), ApiError> {
    let work = prepare_in_stages(app, request, read, finish);
    let Some(limit) = app.settings.max_request_time else { return work.await };
    tokio::time::timeout(limit, work).await.map_err(|_| ApiError::out_of_time(limit))?
}

async fn prepare_in_stages<R: Send + 'static, T: Send + 'static>(
    app: &Arc<App>,
    request: Request,
    read: impl Reader<T>,
    finish: Finish<R>,
) -> Result<(R, T), ApiError> {
    app.admitting()?;
    let mut ticket = app.admission.ticket(app.load().running)?;
    let key = access::bearer(request.headers());
    let compression = Compression::of(request.headers())?;
    let mut body = body::receive(request.into_body(), &mut ticket, &app.settings).await?;
    ticket.join_queue(app.load().running)?;

    let Queues { decompressing, parsing, compiling, listing, .. } = &app.queues;
    if let Some(compression) = compression {
        let unpack = move |app: &App| compression.unpack(&body, &app.settings);
        body = off_thread(app, decompressing, 1, unpack).await?;
        ticket.add(body.len())?;
    }
    let ((mut validated, mut input), rest) = in_turn(app, move |app| {
        let (asked, rest) = read(body::parse(&body, &app.settings)?, &app.settings)?;
        Ok((validate(app, asked, key.as_ref())?, rest))
    })
    .await?;

    ticket.add(
        validated.constraint_bytes + input.messages().map_or(0, |messages| messages.grown_bytes),
    )?;
    if let Some(constraints) = validated.constraints.take() {
        let has_pictures = input.messages().is_some_and(|messages| !messages.images.is_empty());
        let values = if has_pictures { Values::AsPrinted } else { Values::AsInSchema };
        let compile = move |app: &App| constraints.compile(app.loaded()?, values);
        let grammar = off_thread(app, compiling, 1, compile).await?;
        ticket.add(grammar.bytes())?;
        validated.options.grammar = Some(grammar);
    }

    let given = input.messages().map(|messages| std::mem::take(&mut messages.images));
    let mut given = given.unwrap_or_default();
    app.fetcher.fetch_all(&mut given, &mut ticket).await?;
    let queue = if given.iter().any(Image::needs_child) { listing } else { parsing };
    let files = off_thread(app, queue, 1, |app| images::open(given, &app.settings)).await?;

    let param = validated.param;
    let read: Reading = match input {
        Input::Messages(messages) => {
            let messages = unpack(app, messages.with(files), &validated, &mut ticket).await?;
            Box::new(|service, validated| service.read(messages, &validated.options))
        }
        Input::Raw(raw) => Box::new(|service, _| service.read_raw(raw)),
    };
    let finish = move |app: &App| {
        let service = app.loaded()?;
        let conversation =
            read(service, &validated).map_err(|error| refuse(error.into(), param, service))?;
        finish(app, validated, conversation, ticket)
    };
    Ok((in_turn(app, finish).await?, rest))
}

/// Does work on a request's text, in its turn among those that are being parsed.
pub async fn in_turn<T: Send + 'static>(
    app: &Arc<App>,
    work: impl FnOnce(&App) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    off_thread(app, &app.queues.parsing, 1, work).await
}

/// Cuts the pictures into tiles. Each queues by itself, so that the pages of a long file take turns
/// with other requests', and those that are left are dropped if the client leaves.
async fn unpack(
    app: &Arc<App>,
    mut messages: Vec<Message>,
    validated: &Validated,
    ticket: &mut Ticket,
) -> Result<Vec<Message>, ApiError> {
    let service = app.loaded()?;
    let refuse = |error: PromptError| refuse(error.into(), validated.param, service);
    let mut tokens = service.prompter.fewest_text_tokens(&messages);
    let mut number = 0;
    for content in Vec::from_iter(messages.iter_mut().flat_map(|message| &mut message.content)) {
        let Content::Image(Picture::Encoded(file), detail) = content else { continue };
        service.prompter.check_length(tokens).map_err(refuse)?;
        number += 1;
        let (file, detail) = (file.clone(), validated.options.detail_for(*detail));
        let permits =
            file.unpacked_bytes.div_ceil(BYTES_PER_PERMIT).min(Service::READ_AT_ONCE as u64);
        let arrange =
            move |app: &App| Ok(app.loaded()?.prompter.arrange(&Picture::Encoded(file), detail));
        let arranged = off_thread(app, &app.queues.unpacking, permits as u32, arrange).await?;
        let arranged = arranged.map_err(|cause| refuse(PromptError::Picture { number, cause }))?;
        tokens += arranged.tokens();
        ticket.add(arranged.cuts.iter().map(|cut| cut.pixels.len()).sum())?;
        *content = Content::Image(Picture::Arranged(arranged), detail);
    }
    Ok(messages)
}

async fn off_thread<T: Send + 'static>(
    app: &Arc<App>,
    queue: &Arc<Semaphore>,
    permits: u32,
    work: impl FnOnce(&App) -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    let app = app.clone();
    let permit = queue.clone().acquire_many_owned(permits).await;
    let done = tokio::task::spawn_blocking(move || {
        // The thread holds the permit, because its work goes on even if the client leaves.
        let _permit = permit;
        work(&app)
    });
    done.await.map_err(|_| ApiError::internal("the request could not be prepared"))?
}
