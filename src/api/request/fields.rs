//! The fields that say how to answer, and their checks.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::unsupported;
use crate::api::error::{ApiError, parse};
use crate::engine::{Sampling, Stopping};
use crate::kernels::Bias;
use crate::methods::{Methods, Spec};
use crate::prompt::{ENABLE_THINKING, Prompter, Vocabulary};
use crate::service::{
    Job, Limit, Preferences, SamplingSettings, Steering, Switch, count_or_all, within,
};
use crate::support::wording::plain_error;
use crate::verify;

/// How far back llama.cpp's `repeat_penalty` looks, unless `repeat_last_n` says.
const USUAL_REPEAT_WINDOW: i64 = 64;

const MOST_STOPS: usize = 64;
const LONGEST_STOP: usize = 1024;
const LONGEST_SALT: usize = 1024;

/// The most log-probabilities in an answer that is not streamed, since that is held whole.
const MOST_LOGPROBS: usize = 500_000;

/// `null` is the same as absent, and unknown fields are ignored.
#[derive(Deserialize)]
pub struct Fields {
    pub model: Option<String>,

    pub stream: Option<bool>,

    pub cache_salt: Option<String>,
    pub show_schema: Option<bool>,
    #[serde(default)]
    pti: Value,
    #[serde(default)]
    decoding: Value,
    #[serde(default)]
    verify: Value,
    continue_final_message: Option<bool>,
    add_generation_prompt: Option<bool>,
    chat_template_kwargs: Option<Map<String, Value>>,
    reasoning_effort: Option<String>,
    pub include_reasoning: Option<bool>,
    /// vLLM's name, and then llama.cpp's two.
    thinking_token_budget: Option<i64>,
    thinking_budget_tokens: Option<i64>,
    reasoning_budget_tokens: Option<i64>,
    pub n: Option<usize>,
    num_beams: Option<usize>,
    length_penalty: Option<f32>,

    #[serde(skip)]
    settings: SamplingSettings,
    repeat_penalty: Option<f32>,
    logit_bias: Option<BTreeMap<String, Option<f32>>>,
    seed: Option<i64>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,

    /// The limit on the answer's length, with the name of the field that set it.
    #[serde(skip)]
    limit: Option<(&'static str, Limit)>,
    min_tokens: Option<usize>,
    ignore_eos: Option<bool>,
    skip_special_tokens: Option<bool>,
    stop: Option<Stop>,
    stop_token_ids: Option<Vec<u32>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string or a list of strings")]
enum Stop {
    One(String),
    Several(Vec<String>),
}

impl Fields {
    /// `limit_name` is the API's own name for `max_tokens`, and wins if both are given.
    pub fn read(
        mut fields: Map<String, Value>,
        limit_name: &'static str,
    ) -> Result<Self, ApiError> {
        unsupported::refuse(&fields)?;
        let mut limit = None;
        for name in ["n_predict", "max_tokens", limit_name] {
            match super::take(&mut fields, name) {
                Value::Null => {}
                given if given == -1 => limit = Some((name, Limit::Lifted)),
                given => limit = Some((name, Limit::Tokens(parse(given, name)?))),
            }
        }
        let settings = SamplingSettings::NAMES.iter().filter_map(|&name| fields.remove_entry(name));
        let settings = parse(Value::from_iter(settings), "")?;
        let fields = Self { limit, settings, ..parse(fields.into(), "")? };
        if fields.cache_salt.as_ref().is_some_and(|salt| salt.len() > LONGEST_SALT) {
            return Err(ApiError::invalid(
                "cache_salt",
                format!("it takes up to {LONGEST_SALT} bytes"),
            ));
        }
        Ok(fields)
    }

    /// Refuses the fields that put off an answer's end, since a grammar allows nothing after that.
    pub fn check_ends_freely(&self) -> Result<(), ApiError> {
        let refuse = |param| {
            Err(ApiError::against_rule(
                param,
                "it cannot be combined with JSON output, a pattern or tools",
            ))
        };
        match (self.min_tokens, self.ignore_eos) {
            (Some(1..), _) => refuse("min_tokens"),
            (_, Some(true)) => refuse("ignore_eos"),
            _ => Ok(()),
        }
    }

    /// Whether the last message is the start of the answer, in place of a new turn.
    pub fn continues(&self) -> Result<bool, ApiError> {
        let continues = self.continue_final_message == Some(true);
        if self.add_generation_prompt == Some(continues) {
            let rule = "it must be false with `continue_final_message`, and true without";
            return Err(ApiError::invalid("add_generation_prompt", rule));
        }
        Ok(continues)
    }

    /// Moves the variables out, so that they are freed with the messages once the prompt is made.
    pub fn take_template_variables(&mut self) -> Map<String, Value> {
        let mut variables = self.chat_template_kwargs.take().unwrap_or_default();
        if let Some(effort) = self.reasoning_effort.take() {
            variables.entry(ENABLE_THINKING).or_insert((effort != "none").into());
            variables.entry("reasoning_effort").or_insert(effort.into());
        }
        // The given text is the start of the answer, so no thought can come before it.
        if self.continue_final_message == Some(true) {
            variables.insert(ENABLE_THINKING.into(), false.into());
        }
        variables
    }

    pub fn preferences(&self, methods: &Methods) -> Result<Preferences, ApiError> {
        let invalid = |param| move |cause| ApiError::invalid(param, plain_error(&cause));
        let method =
            Switch::read(self.decoding.clone(), Spec::parse).map_err(invalid("decoding"))?;
        if let Some(Switch::On(spec)) = &method {
            methods.check(spec).map_err(invalid("decoding"))?;
        }
        let verify = Switch::read(self.verify.clone(), verify::Settings::parse);
        Ok(Preferences {
            steering: self.steering()?,
            method,
            verify: verify.map_err(invalid("verify"))?,
            sampling: self.sampling_settings()?,
            // In vLLM and llama.cpp, -1 asks for a random one.
            seed: self.seed.filter(|&seed| seed != -1).map(i64::cast_unsigned),
            choices: self.n,
            beams: self.num_beams,
            length_penalty: self.length_penalty,
            limit: self.limit.map(|(_, limit)| limit),
            ..Preferences::default()
        })
    }

    fn steering(&self) -> Result<Option<Steering>, ApiError> {
        Ok(match &self.pti {
            Value::Null => None,
            // Parsed here, so that an error's `param` has the key at fault.
            Value::Object(_) => Some(Steering::Loaded(parse(self.pti.clone(), "pti")?)),
            other => Some(
                Steering::parse(other.clone())
                    .map_err(|_| ApiError::against_rule("pti", Steering::RULE))?,
            ),
        })
    }

    fn sampling_settings(&self) -> Result<SamplingSettings, ApiError> {
        let (Some(penalty), None) = (self.repeat_penalty, self.settings.repetition_penalty) else {
            return Ok(self.settings);
        };
        Ok(SamplingSettings {
            repetition_penalty: Some(within(
                "repeat_penalty",
                penalty,
                Sampling::REPETITION_PENALTIES,
            )?),
            repeat_last_n: self.settings.repeat_last_n.or(Some(USUAL_REPEAT_WINDOW)),
            ..self.settings
        })
    }

    pub fn logit_bias(&self, vocabulary: &Vocabulary) -> Result<Vec<Bias>, ApiError> {
        let mut biases = BTreeMap::<u32, f32>::new();
        for (token, bias) in self.logit_bias.iter().flatten() {
            let not_an_id =
                |_| ApiError::invalid("logit_bias", format!("`{token}` is not a token id"));
            let token = known_token("logit_bias", token.parse().map_err(not_an_id)?, vocabulary)?;
            // Biases are summed, since "7" and "07" are two keys for one token.
            *biases.entry(token).or_default() +=
                within("logit_bias", bias.unwrap_or(0.0), -100.0..=100.0)?;
        }
        Ok(biases.into_iter().map(|(token, added)| Bias { token, added }).collect())
    }

    /// How many alternatives to report, if log-probabilities are wanted at all.
    pub fn top_logprobs(&self) -> Result<Option<usize>, ApiError> {
        let alternatives = within(
            "top_logprobs",
            self.top_logprobs.unwrap_or(0),
            0..=Sampling::MOST_ALTERNATIVES,
        )?;
        let logprobs = self.logprobs.unwrap_or(false);
        if alternatives > 0 && !logprobs {
            return Err(ApiError::against_rule("top_logprobs", "it needs `logprobs` to be true"));
        }
        Ok(logprobs.then_some(alternatives))
    }

    /// The job's own rule, with what the request adds. A default limit falls to what there is room
    /// for, and the request's own is refused.
    pub fn stopping(&self, job: &Job, prompter: &Prompter) -> Result<Stopping, ApiError> {
        let Prompter { vocabulary, context_length, .. } = prompter;
        let context_length = *context_length;
        let prompt_tokens = job.given_tokens();
        let room = context_length - prompt_tokens;
        // It is less than the rest of the context only with beams or a decoding method.
        let cache_room = job.cache_room();
        let held_room = match (job.options.sampling.top_logprobs, self.stream) {
            (Some(top), None | Some(false)) => MOST_LOGPROBS / (job.options.choices * (1 + top)),
            _ => usize::MAX,
        };
        let usual = job.stopping();
        let most = job.room().min(held_room).max(1);
        let (param, max_tokens) = match self.limit {
            Some((name, Limit::Tokens(count))) => (name, count),
            Some((name, Limit::Lifted)) => (name, most),
            None => ("max_tokens", usual.max_tokens.max(self.min_tokens.unwrap_or(0)).min(most)),
        };
        if max_tokens > room {
            let cause = format!(
                "the prompt takes {prompt_tokens} and `{param}` asks for {max_tokens} more"
            );
            return Err(ApiError::context_overflow(param, context_length, cause));
        }
        if max_tokens > cache_room {
            let cause = format!(
                "the KV cache has room for {cache_room} tokens in each of the sequences that this needs"
            );
            let param = if self.num_beams > Some(1) { "num_beams" } else { "decoding" };
            return Err(ApiError::invalid(param, cause));
        }
        if max_tokens > held_room {
            let cause = format!(
                "the answer could have over {MOST_LOGPROBS} log-probabilities. Lower it to {held_room}, or stream"
            );
            return Err(ApiError::invalid(param, cause));
        }
        let ends_by_itself = self.ignore_eos != Some(true);
        let turn_ends = usual.tokens.iter().filter(|_| ends_by_itself);
        let tokens = self.stop_token_ids.iter().flatten().chain(turn_ends).copied();
        let tokens = tokens.map(|token| known_token("stop_token_ids", token, vocabulary));
        let tokens: BTreeSet<u32> = tokens.collect::<Result<_, _>>()?;
        if self.min_tokens > Some(0) && tokens.len() == vocabulary.len() {
            return Err(ApiError::against_rule(
                "min_tokens",
                "every token is a stop token, so none could come first",
            ));
        }
        Ok(Stopping {
            max_tokens: within(param, max_tokens, 1..=room)?,
            min_tokens: within("min_tokens", self.min_tokens.unwrap_or(0), 0..=max_tokens)?,
            tokens,
            strings: self.stop_strings()?,
            ends_loops: usual.ends_loops && ends_by_itself,
            spells_special: self.skip_special_tokens == Some(false),
        })
    }

    pub fn thought_tokens(&self) -> Result<Option<usize>, ApiError> {
        let budgets = [
            ("thinking_token_budget", self.thinking_token_budget),
            ("thinking_budget_tokens", self.thinking_budget_tokens),
            ("reasoning_budget_tokens", self.reasoning_budget_tokens),
        ];
        let given = budgets.into_iter().find(|(_, budget)| budget.is_some());
        Ok(given.map(|(name, budget)| count_or_all(name, budget)).transpose()?.flatten())
    }

    fn stop_strings(&self) -> Result<Vec<String>, ApiError> {
        let stops = match &self.stop {
            None => &[],
            Some(Stop::One(stop)) => std::slice::from_ref(stop),
            Some(Stop::Several(stops)) => stops,
        };
        if stops.len() > MOST_STOPS || stops.iter().any(|stop| stop.len() > LONGEST_STOP) {
            let limit =
                format!("it takes up to {MOST_STOPS} strings of up to {LONGEST_STOP} bytes");
            return Err(ApiError::invalid("stop", limit));
        }
        Ok(stops.iter().filter(|stop| !stop.is_empty()).cloned().collect())
    }
}

pub fn known_token(param: &str, token: u32, vocabulary: &Vocabulary) -> Result<u32, ApiError> {
    match (token as usize) < vocabulary.len() {
        true => Ok(token),
        false => Err(ApiError::invalid(param, format!("the model has no token {token}"))),
    }
}
