//! Makes a request that has been read into a job for the service, and starts it.

use std::sync::Arc;

use axum::http::StatusCode;

use super::access::{self, Key};
use super::admission::Ticket;
use super::error::ApiError;
use super::request::{Asked, Constraints, Fields, Input, known_token};
use super::{App, models, unix_time};
use crate::prompt::{CallStyle, PictureError, PromptError, RawPrompt, Vocabulary};
use crate::service::{
    Answer, Catalog, Conversation, Job, Limit, Options, Refusal, Service, Switch,
};
use crate::steering::Shift;

/// Roughly the bytes that one log-probability takes in a response's JSON.
const LOGPROB_BYTES: usize = 100;

/// OpenAI's default `max_tokens` for a prompt with no template, after which a model may never stop.
const USUAL_RAW_TOKENS: usize = 16;

/// What a response says besides its tokens.
pub struct Reply {
    pub id: String,
    pub created: u64,
    pub model: String,
    pub choices: usize,
    pub prompt_tokens: usize,
    pub shift: Option<Shift>,
    pub streamed: bool,
    /// The values that were applied, which may be defaults.
    pub temperature: f32,
    pub top_p: f32,
    pub is_paced: bool,
    pub with_logprobs: bool,
    pub with_thought: bool,
    pub vocabulary: Arc<Vocabulary>,
}

impl Reply {
    /// At most 40 characters, so that a client can take the conversation to OpenAI, which refuses
    /// longer ids.
    pub fn call_id(&self, choice: usize, index: usize) -> String {
        format!("call_{}_{choice}_{index}", &self.id[..24])
    }
}

/// A request, as far as it can be validated without its pictures.
pub struct Validated {
    /// The field that the input came in.
    pub param: &'static str,
    /// The format and tools, until they are compiled into `options.grammar`.
    pub constraints: Option<Constraints>,
    pub options: Options,
    /// The memory of the format and tools, which the Responses API keeps in order to repeat them.
    pub constraint_bytes: usize,
    catalog: Arc<Catalog>,
    fields: Fields,
    model: String,
}

pub fn validate(
    app: &App,
    asked: Asked,
    key: Option<&Key>,
) -> Result<(Validated, Input), ApiError> {
    let Asked { mut fields, mut input, format, tools } = asked;
    let service = app.loaded()?;
    let catalog = service.catalog();
    let vocabulary = &service.prompter.vocabulary;
    let (model, preset) = models::resolve(app, &catalog, fields.model.as_deref())?;
    let constraint_bytes = tools.bytes + format.as_ref().map_or(0, |format| format.bytes);
    let style = service.prompter.call_style;
    let constraints = Constraints::new(format, &tools, style);
    if constraints.is_some() {
        fields.check_ends_freely()?;
    }

    let mut answer_start = None;
    let mut has_images = false;
    match &mut input {
        Input::Messages(messages) => {
            answer_start = fields.continues()?.then(|| messages.take_answer_start()).transpose()?;
            has_images = !messages.images.is_empty();
            messages.set_variables(fields.take_template_variables());
            let shown = constraints
                .iter()
                .flat_map(|constraints| constraints.shown(style, fields.show_schema == Some(true)));
            shown.for_each(|content| messages.show(content));
        }
        Input::Raw(RawPrompt::Tokens(tokens)) => tokens
            .iter()
            .try_for_each(|&token| known_token("prompt", token, vocabulary).map(drop))?,
        Input::Raw(RawPrompt::Text { .. }) => {}
    }
    let mut preferences = fields.preferences(&catalog.methods)?;
    // A method does nothing without a picture, so it must not bring its beams.
    if !has_images {
        preferences.method = Some(Switch::Off);
    }
    let settled = catalog.settle(preferences, preset)?;
    let cache_salt = Some(access::cache_salt(key, fields.cache_salt.as_deref()));
    let mut options = Options { answer_start, cache_salt, ..settled };
    options.thought_tokens = fields.thought_tokens()?;
    options.sampling.logit_bias = fields.logit_bias(vocabulary)?;
    options.sampling.top_logprobs = fields.top_logprobs()?;
    // Even under `tool_choice: none`, a model that sees earlier calls would write another, and the
    // client would get it as text.
    if let (CallStyle::Tagged { opener, .. }, true) = (style, tools.are_forbidden()) {
        options.sampling.rule_out([opener].into());
    }
    if let Input::Raw(_) = input {
        options.limit.get_or_insert(Limit::Tokens(USUAL_RAW_TOKENS));
    }
    let param = input.param();
    Ok((Validated { param, constraints, options, constraint_bytes, fields, model, catalog }, input))
}

/// `param` is the field that the prompt came in.
pub fn refuse(refusal: Refusal, param: &str, service: &Service) -> ApiError {
    match refusal {
        Refusal::Prompt(PromptError::TooLong { .. }) => {
            ApiError::context_overflow(param, service.prompter.context_length, refusal.to_string())
        }
        Refusal::Prompt(PromptError::Picture {
            cause: PictureError::OutOfMemory | PictureError::NoChild(_),
            ..
        }) => ApiError::new(StatusCode::SERVICE_UNAVAILABLE, refusal.to_string()),
        Refusal::Prompt(PromptError::Picture { .. }) => {
            ApiError::invalid(param, refusal).logged_as("an image cannot be read")
        }
        Refusal::Prompt(_) => ApiError::invalid(param, refusal),
        Refusal::Option { .. } => refusal.into(),
    }
}

impl Validated {
    pub fn into_job(
        self,
        app: &App,
        conversation: &Conversation,
    ) -> Result<(Job, Reply, Fields), ApiError> {
        let Self { fields, param, model, catalog, options, .. } = self;
        let service = app.loaded()?;
        let job = service.prepare(conversation, options, &catalog);
        let job = job.map_err(|refusal| refuse(refusal, param, service))?;
        let options = &job.options;
        let reply = Reply {
            id: uuid::Uuid::new_v4().simple().to_string(),
            created: unix_time(),
            model,
            choices: options.choices,
            prompt_tokens: job.given_tokens(),
            shift: options.shift.clone(),
            streamed: fields.stream == Some(true),
            temperature: options.sampling.temperature,
            top_p: options.sampling.top_p,
            is_paced: options.is_paced(),
            with_logprobs: options.sampling.top_logprobs.is_some(),
            with_thought: fields.include_reasoning != Some(false),
            vocabulary: service.prompter.vocabulary.clone(),
        };
        Ok((job, reply, fields))
    }
}

pub fn start(
    app: &App,
    validated: Validated,
    conversation: Conversation,
    mut ticket: Ticket,
) -> Result<(Answer, Reply), ApiError> {
    let constraint_bytes = validated.constraint_bytes;
    let (job, reply, fields) = validated.into_job(app, &conversation)?;
    let stopping = fields.stopping(&job, &app.loaded()?.prompter)?;
    let held_logprobs = match job.options.sampling.top_logprobs {
        Some(top) if !reply.streamed => reply.choices * stopping.max_tokens * (1 + top),
        _ => 0,
    };
    ticket.replace(job.bytes(&stopping) + constraint_bytes + held_logprobs * LOGPROB_BYTES)?;
    Ok((job.start(stopping, Arc::new(ticket)), reply))
}
