//! The fields that say how to answer, and their checks.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::unsupported;
use crate::api::error::{ApiError, parse};
use crate::engine::{Beams, Sampling, Stopping};
use crate::kernels::Bias;
use crate::methods::{Methods, Spec};
use crate::prompt::{ENABLE_THINKING, Vocabulary};
use crate::service::{Defaults, SamplingSettings, within};
use crate::steering::{Library, Settings, Shift};
use crate::verify::{Checks, Verify};

const MOST_STOPS: usize = 4;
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
    n: Option<usize>,
    num_beams: Option<usize>,
    length_penalty: Option<f32>,

    #[serde(skip)]
    settings: SamplingSettings,
    logit_bias: Option<BTreeMap<String, Option<f32>>>,
    seed: Option<i64>,
    logprobs: Option<bool>,
    top_logprobs: Option<usize>,

    /// The limit on the answer's length, with the name of the field that set it.
    #[serde(skip)]
    limit: Option<(&'static str, Limit)>,
    min_tokens: Option<usize>,
    ignore_eos: Option<bool>,
    stop: Option<Stop>,
    stop_token_ids: Option<Vec<u32>>,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "it must be a string or a list of strings")]
enum Stop {
    One(String),
    Several(Vec<String>),
}

/// A limit on an answer's tokens.
#[derive(Clone, Copy)]
enum Limit {
    Tokens(usize),
    /// Asked for with -1. It lifts the operator's default too.
    None,
}

impl Fields {
    /// `limit_name` is the API's own name for `max_tokens`, and wins if both are given.
    pub fn read(
        mut fields: Map<String, Value>,
        limit_name: &'static str,
    ) -> Result<Self, ApiError> {
        unsupported::refuse(&fields)?;
        let mut limit = None;
        for name in ["max_tokens", limit_name] {
            match super::take(&mut fields, name) {
                Value::Null => {}
                given if given == -1 => limit = Some((name, Limit::None)),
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

    pub fn choices(&self) -> Result<usize, ApiError> {
        Ok(within("n", self.n.unwrap_or(1), 1..=128)?)
    }

    /// `alias` may name a preset, which the field overrides.
    pub fn method(&self, alias: Option<&str>, methods: &Methods) -> Result<Option<Spec>, ApiError> {
        if self.decoding.is_null() {
            return Ok(alias.and_then(|name| methods.presets.get(name)).cloned());
        }
        let invalid = |error| ApiError::invalid("decoding", error);
        let spec = Spec::parse(self.decoding.clone()).map_err(invalid)?;
        spec.iter().try_for_each(|spec| methods.check(spec)).map_err(invalid)?;
        Ok(spec)
    }

    /// `alias` may name a preset, which the field overrides.
    pub fn verify(&self, alias: Option<&str>, checks: &Checks) -> Result<Option<Verify>, ApiError> {
        let preset = alias.and_then(|name| checks.presets.get(name));
        let verify = match (self.verify.clone(), preset) {
            (Value::Null, _) => Ok(preset.cloned()),
            (given, Some(preset)) => preset.overridden_by(given),
            (given, None) => Verify::parse(given),
        };
        verify.map_err(|error| ApiError::invalid("verify", format!("{error:#}")))
    }

    /// `usual` is the default number of beams, if the decoding method always searches by beams.
    pub fn beams(&self, usual: Option<usize>) -> Result<Option<Beams>, ApiError> {
        let count = within("num_beams", self.num_beams.or(usual).unwrap_or(1), 1..=16)?;
        let length_penalty =
            within("length_penalty", self.length_penalty.unwrap_or(1.0), -10.0..=10.0)?;
        if count == 1 && usual.is_none() {
            return match length_penalty {
                1.0 => Ok(None),
                _ => Err(ApiError::against_rule("length_penalty", "it needs `num_beams` above 1")),
            };
        }
        let SamplingSettings { temperature, top_p, top_k, min_p, .. } = self.settings;
        let asks_to_sample = [
            ("temperature", temperature.is_some_and(|temperature| temperature != 0.0)),
            ("top_p", top_p.is_some_and(|share| share != 1.0)),
            ("top_k", top_k.is_some_and(|count| count > 0)),
            ("min_p", min_p.is_some_and(|share| share != 0.0)),
        ];
        if let Some((param, _)) = asks_to_sample.into_iter().find(|&(_, asks)| asks) {
            return Err(ApiError::against_rule(
                param,
                "beam search does not sample, so leave this out",
            ));
        }
        if self.choices()? > count {
            return Err(ApiError::against_rule("n", "it cannot be more than `num_beams`"));
        }
        Ok(Some(Beams { count, length_penalty }))
    }

    /// `alias` is what follows the colon of the model's name. The `pti` field overrides it.
    pub fn shift(&self, alias: Option<&str>, library: &Library) -> Result<Option<Shift>, ApiError> {
        let settings: Settings = match (&self.pti, alias) {
            (Value::Bool(false), _) => return Ok(None),
            (Value::Null, Some(alias)) if library.is_off(alias) => return Ok(None),
            (Value::Null, _) if library.default_shift().is_none() => return Ok(None),
            (Value::Null | Value::Bool(true), _) => Settings::default(),
            (Value::Object(_), _) => parse(self.pti.clone(), "pti")?,
            _ => return Err(ApiError::against_rule("pti", "it must be true, false or an object")),
        };
        library.shift(alias, &settings).map(Some).map_err(|error| ApiError::invalid("pti", error))
    }

    /// As `shift`, for an answer that must keep to a format. Fitted directions are learned on free
    /// text, and harm the reading of forms, so they apply here only if they are asked for.
    pub fn shift_within_format(
        &self,
        alias: Option<&str>,
        library: &Library,
    ) -> Result<Option<Shift>, ApiError> {
        let is_asked_for = !self.pti.is_null() || alias.is_some();
        let shift = self.shift(alias, library)?;
        Ok(shift.filter(|shift| is_asked_for || !shift.directions.is_weighted))
    }

    pub fn sampling(
        &self,
        vocabulary: &Vocabulary,
        defaults: &Defaults,
    ) -> Result<Sampling, ApiError> {
        let mut biases = BTreeMap::<u32, f32>::new();
        for (token, bias) in self.logit_bias.iter().flatten() {
            let not_an_id =
                |_| ApiError::invalid("logit_bias", format!("`{token}` is not a token id"));
            let token = known_token("logit_bias", token.parse().map_err(not_an_id)?, vocabulary)?;
            // Biases are summed, since "7" and "07" are two keys for one token.
            *biases.entry(token).or_default() +=
                within("logit_bias", bias.unwrap_or(0.0), -100.0..=100.0)?;
        }
        let alternatives = within(
            "top_logprobs",
            self.top_logprobs.unwrap_or(0),
            0..=Sampling::MOST_ALTERNATIVES,
        )?;
        let logprobs = self.logprobs.unwrap_or(false);
        if alternatives > 0 && !logprobs {
            return Err(ApiError::against_rule("top_logprobs", "it needs `logprobs` to be true"));
        }
        Ok(Sampling {
            logit_bias: biases.into_iter().map(|(token, added)| Bias { token, added }).collect(),
            seed: self.seed.map_or_else(rand::random, i64::cast_unsigned),
            top_logprobs: logprobs.then_some(alternatives),
            ..self.settings.over(defaults.sampling).sampling()?
        })
    }

    /// `prompt_tokens` must be below `context_length`. `cache_room` is less than the rest of the
    /// context only with beams or a decoding method.
    pub fn stopping(
        &self,
        vocabulary: &Vocabulary,
        prompt_tokens: usize,
        context_length: usize,
        cache_room: usize,
        defaults: &Defaults,
    ) -> Result<Stopping, ApiError> {
        let room = context_length - prompt_tokens;
        let held_room = match (self.logprobs, self.stream) {
            (Some(true), None | Some(false)) => {
                MOST_LOGPROBS / (self.choices()? * (1 + self.top_logprobs.unwrap_or(0)))
            }
            _ => usize::MAX,
        };
        let most = room.min(cache_room).min(held_room).max(1);
        let usual = defaults.max_tokens.map(|own| own.get().max(self.min_tokens.unwrap_or(0)));
        let (param, max_tokens) = match self.limit {
            Some((name, Limit::Tokens(count))) => (name, count),
            Some((name, Limit::None)) => (name, most),
            None => ("max_tokens", most.min(usual.unwrap_or(most))),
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
        let turn_ends = vocabulary.turn_ends.iter().filter(|_| self.ignore_eos != Some(true));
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
        })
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
