//! `/metrics`. A metric that vLLM also has takes vLLM's name, which gateways and dashboards expect.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use axum::extract::State;
use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::response::IntoResponse;
use prometheus::core::Collector;
use prometheus::{
    Gauge, GaugeVec, Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts, Registry, Result,
    TEXT_FORMAT, TextEncoder,
};

use super::App;
use super::error::ApiError;
use crate::engine::{DraftCounts, FinishReason, Load};
use crate::kernels::BLOCK_TOKENS;
use crate::verify::Verification;

/// Histogram buckets that reach from one step on a GPU to a long answer on a CPU.
const SECONDS: [f64; 18] = [
    0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0,
    160.0, 640.0,
];

const TOKENS: [f64; 15] =
    [1.0, 2.0, 5.0, 10.0, 20.0, 50.0, 100.0, 200.0, 500.0, 1e3, 2e3, 5e3, 1e4, 2e4, 5e4];

/// One request that was answered to its end.
pub struct Finished<'a> {
    pub arrived: Instant,
    /// When the engine began on it.
    pub began: Instant,
    /// `None` if its tokens were held back, so that the time of the first is not known.
    pub first_token: Option<Instant>,
    pub ended: Instant,
    pub prompt_tokens: usize,
    /// How many tokens each choice had.
    pub generated: &'a [usize],
}

pub struct Metrics {
    pub prompt_tokens: IntCounter,
    pub generation_tokens: IntCounter,
    pub cache_queries: IntCounter,
    pub cache_hits: IntCounter,
    pub preemptions: IntCounter,
    pub steered: IntCounter,
    pub finished: IntCounterVec,
    pub step_tokens: Histogram,
    pub first_token: Histogram,
    pub between_tokens: Histogram,
    whole_request: Histogram,
    queue_time: Histogram,
    inference_time: Histogram,
    prefill_time: Histogram,
    decode_time: Histogram,
    mean_token_time: Histogram,
    prompt_lengths: Histogram,
    answer_lengths: Histogram,
    longest_answers: Histogram,
    objects_checked: IntCounter,
    objects_doubted: IntCounter,
    responses: IntCounterVec,
    engine_totals: Mutex<EngineTotals>,
    waiting: Gauge,
    running: Gauge,
    cache_usage: Gauge,
    cache_config: GaugeVec,
    queued_bytes: Gauge,
    registry: Registry,
}

/// Counters that the engine keeps, and that are brought up to date when they are read.
struct EngineTotals {
    tiles_encoded: IntCounter,
    draft_tries: IntCounter,
    drafted: IntCounter,
    accepted: IntCounter,
    accepted_by_place: IntCounterVec,
}

impl EngineTotals {
    fn update(&self, &Load { tiles_encoded, drafts, .. }: &Load) {
        let set = |counter: &IntCounter, total: u64| {
            counter.inc_by(total.saturating_sub(counter.get()));
        };
        let DraftCounts { tries, drafted, accepted } = drafts;
        set(&self.tiles_encoded, tiles_encoded);
        set(&self.draft_tries, tries);
        set(&self.drafted, drafted);
        set(&self.accepted, accepted.iter().sum());
        for (place, total) in accepted.into_iter().enumerate() {
            set(&self.accepted_by_place.with_label_values(&[place.to_string()]), total);
        }
    }
}

impl Metrics {
    pub fn new(model: &str) -> Result<Self> {
        fn add<M: Collector + Clone + 'static>(registry: &Registry, metric: M) -> Result<M> {
            registry.register(Box::new(metric.clone())).map(|()| metric)
        }
        let registry = Registry::new();
        // vLLM numbers its engines, and its dashboards choose by that.
        let named = |name, help| {
            Opts::new(name, help).const_label("model_name", model).const_label("engine", "0")
        };
        let counter = |name, help| add(&registry, IntCounter::with_opts(named(name, help))?);
        let by =
            |label, name, help| add(&registry, IntCounterVec::new(named(name, help), &[label])?);
        let gauge = |name, help| add(&registry, Gauge::with_opts(named(name, help))?);
        let histogram = |name, help, buckets: &[f64]| {
            let options = HistogramOpts::from(named(name, help)).buckets(buckets.into());
            add(&registry, Histogram::with_opts(options)?)
        };
        let times = |name, help| histogram(name, help, &SECONDS);
        let lengths = |name, help| histogram(name, help, &TOKENS);
        let cache_config = GaugeVec::new(
            named("vllm:cache_config_info", "The KV cache's shape, in its labels"),
            &["block_size", "num_gpu_blocks", "enable_prefix_caching"],
        )?;
        let finished = by("finished_reason", "vllm:request_success_total", "Finished choices")?;
        // A rate would miss the first of each reason, if its line began at one.
        FinishReason::ALL
            .iter()
            .for_each(|reason| _ = finished.with_label_values(&[reason.name()]));
        Ok(Self {
            prompt_tokens: counter("vllm:prompt_tokens_total", "Tokens of prompts")?,
            generation_tokens: counter("vllm:generation_tokens_total", "Tokens of answers")?,
            cache_queries: counter("vllm:prefix_cache_queries_total", "Tokens looked up")?,
            cache_hits: counter("vllm:prefix_cache_hits_total", "Tokens found")?,
            preemptions: counter("vllm:num_preemptions_total", "Preemptions of finished choices")?,
            steered: counter("pti:steered_requests_total", "Requests whose cache was shifted")?,
            finished,
            step_tokens: lengths("vllm:iteration_tokens_total", "Tokens of each step")?,
            first_token: times("vllm:time_to_first_token_seconds", "From arrival to a token")?,
            between_tokens: times("vllm:inter_token_latency_seconds", "From token to token")?,
            whole_request: times("vllm:e2e_request_latency_seconds", "From arrival to the end")?,
            queue_time: times("vllm:request_queue_time_seconds", "Time in the queue")?,
            inference_time: times(
                "vllm:request_inference_time_seconds",
                "Time in prefill and decode",
            )?,
            prefill_time: times("vllm:request_prefill_time_seconds", "Time in prefill")?,
            decode_time: times("vllm:request_decode_time_seconds", "Time in decode")?,
            mean_token_time: times(
                "vllm:request_time_per_output_token_seconds",
                "A request's mean time for a token",
            )?,
            prompt_lengths: lengths("vllm:request_prompt_tokens", "Tokens of each prompt")?,
            answer_lengths: lengths("vllm:request_generation_tokens", "Tokens of each choice")?,
            longest_answers: lengths(
                "vllm:request_max_num_generation_tokens",
                "Tokens of a request's longest choice",
            )?,
            objects_checked: counter("pti:objects_checked_total", "Objects that checks reported")?,
            objects_doubted: counter("pti:objects_doubted_total", "Those unsupported or removed")?,
            responses: by("status", "pti:http_responses_total", "Responses, but for probes")?,
            engine_totals: Mutex::new(EngineTotals {
                tiles_encoded: counter("pti:tiles_encoded_total", "Tiles that the tower encoded")?,
                draft_tries: counter("vllm:spec_decode_num_drafts_total", "Runs of drafts")?,
                drafted: counter("vllm:spec_decode_num_draft_tokens_total", "Drafted tokens")?,
                accepted: counter("vllm:spec_decode_num_accepted_tokens_total", "Right drafts")?,
                accepted_by_place: by(
                    "position",
                    "vllm:spec_decode_num_accepted_tokens_per_pos_total",
                    "Right drafts, by their place in a run",
                )?,
            }),
            waiting: gauge("vllm:num_requests_waiting", "Requests that have not begun to run")?,
            running: gauge("vllm:num_requests_running", "Requests in the batch")?,
            cache_usage: gauge("vllm:kv_cache_usage_perc", "The share that live requests hold")?,
            cache_config: add(&registry, cache_config)?,
            queued_bytes: gauge("pti:queued_bytes", "Bodies and pictures of open requests")?,
            registry,
        })
    }

    pub fn count_request(&self, request: &Finished) {
        let &Finished { arrived, began, first_token, ended, prompt_tokens, generated } = request;
        self.whole_request.observe((ended - arrived).as_secs_f64());
        self.queue_time.observe((began - arrived).as_secs_f64());
        self.inference_time.observe((ended - began).as_secs_f64());
        self.prompt_lengths.observe(prompt_tokens as f64);
        generated.iter().for_each(|&tokens| self.answer_lengths.observe(tokens as f64));
        let longest = generated.iter().copied().max().unwrap_or(0);
        self.longest_answers.observe(longest as f64);

        let Some(first_token) = first_token else { return };
        let decoding = (ended - first_token).as_secs_f64();
        self.prefill_time.observe((first_token - began).as_secs_f64());
        self.decode_time.observe(decoding);
        if longest > 1 {
            self.mean_token_time.observe(decoding / (longest - 1) as f64);
        }
    }

    pub fn count_objects(&self, Verification { objects, removed, .. }: &Verification) {
        let checked = objects.iter().filter(|object| object.verdict.supported.is_some()).count();
        let unsupported = objects.iter().filter(|object| object.verdict.is_doubted()).count();
        self.objects_checked.inc_by((checked + removed.len()) as u64);
        self.objects_doubted.inc_by((unsupported + removed.len()) as u64);
    }

    pub fn count_response(&self, status: StatusCode) {
        self.responses.with_label_values(&[status.as_str()]).inc();
    }
}

pub async fn report(State(app): State<Arc<App>>) -> impl IntoResponse {
    let metrics = &app.metrics;
    let load = app.load();
    metrics.waiting.set(app.admission.waiting(load.running) as f64);
    metrics.running.set(load.running as f64);
    metrics.cache_usage.set(load.cache_usage);
    if let Some(service) = app.service.get() {
        let tokens = BLOCK_TOKENS.to_string();
        let blocks = service.cache_blocks().to_string();
        metrics.cache_config.with_label_values(&[&*tokens, &blocks, "True"]).set(1.0);
    }
    metrics.queued_bytes.set(app.admission.bytes() as f64);
    metrics.engine_totals.lock().iter().for_each(|totals| totals.update(&load));
    let text = TextEncoder.encode_to_string(&metrics.registry.gather());
    (text.map(|text| ([(CONTENT_TYPE, TEXT_FORMAT)], text)))
        .map_err(|_| ApiError::internal("the metrics cannot be written"))
}
