//! Times the engine as clients see it, from a picture's pixels to the last token.

pub mod fidelity;
mod report;

use std::time::Instant;

use anyhow::{Result, ensure};
use image::RgbImage;
use rand::Rng;
use serde::Serialize;
use serde_json::{Map, Value, json};

use crate::engine::{Engine, Request, Stopping};
use crate::grammar::{Grammar, Grammars, Outline, Values};
use crate::prompt::{Detail, Message, Picture, Prompt, Prompter};
use crate::steering::{Shift, Strengths};
use report::{Report, Row, Spread};

const TOP_LOGPROBS: usize = 5;

#[derive(Serialize)]
pub struct Work {
    pub model: String,
    pub kernels: &'static str,
    pub dtype: &'static str,
    pub random_weights: bool,
    pub detail: Detail,
    pub tokens: usize,
    pub repeats: usize,
}

/// What all the clients of a round ask for. Each kind differs from `Plain` in one thing.
#[derive(Clone, Copy)]
enum Kind {
    Plain,
    Steered,
    Logprobs,
    Schema,
}

/// One client's times, in seconds from the start of its round.
struct Timing {
    first_token: f64,
    last_token: f64,
    prompt_tokens: usize,
}

/// The clients' timings in one round of each kind, at the kind's index.
type Repeat = [Vec<Timing>; 4];

pub struct Bench<'a> {
    pub engine: &'a Engine,
    pub prompter: &'a Prompter,
    pub grammars: Grammars,
    pub shift: Shift,
    pub work: Work,
}

impl Bench<'_> {
    pub fn run(self, clients: &[usize]) -> Result<Report> {
        let warm_up = self.round(1, Kind::Steered)?;
        // Compiling the first schema indexes the vocabulary, which must not be timed.
        self.grammars.json(long_list(self.work.tokens), Values::AsInSchema)?;
        let rows = clients.iter().map(|&clients| self.row(clients)).collect::<Result<_>>()?;
        Ok(Report { work: self.work, prompt_tokens: warm_up[0].prompt_tokens, rows })
    }

    fn row(&self, clients: usize) -> Result<Row> {
        tracing::info!("timing {clients} at once");
        let repeats = (0..self.work.repeats).map(|index| self.repeat(clients, index));
        let repeats = repeats.collect::<Result<Vec<_>>>()?;
        let tokens = self.work.tokens as f64;
        let total = |repeat: &Repeat, kind: Kind| {
            let ends = repeat[kind as usize].iter().map(|timing| timing.last_token);
            tokens * clients as f64 / Spread::of(ends).max
        };
        let to_plain = |kind| {
            Spread::of(
                repeats.iter().map(|repeat| total(repeat, kind) / total(repeat, Kind::Plain)),
            )
        };
        let typical = |figure: &dyn Fn(&Timing) -> f64| {
            let plain_rounds = repeats.iter().map(|repeat| &repeat[Kind::Plain as usize]);
            Spread::of(plain_rounds.map(|round| Spread::of(round.iter().map(figure)).median))
        };
        let row = Row {
            clients,
            first_token_ms: typical(&|timing| 1e3 * timing.first_token),
            stream_tokens_per_second: typical(&|timing| {
                (tokens - 1.0) / (timing.last_token - timing.first_token)
            }),
            total_tokens_per_second: Spread::of(
                repeats.iter().map(|repeat| total(repeat, Kind::Plain)),
            ),
            steered_to_unsteered: to_plain(Kind::Steered),
            logprobs_to_plain: to_plain(Kind::Logprobs),
            schema_to_plain: to_plain(Kind::Schema),
        };
        // Logged now, so that a run that is cut short still gives some figures.
        let first_token_ms = row.first_token_ms.median;
        let total = row.total_tokens_per_second.median;
        tracing::info!("first token in {first_token_ms:.0} ms, {total:.1} tokens/s in all");
        Ok(row)
    }

    /// Every other repeat runs backwards, so that drift favours no kind.
    fn repeat(&self, clients: usize, index: usize) -> Result<Repeat> {
        let mut kinds = [Kind::Logprobs, Kind::Plain, Kind::Steered, Kind::Schema];
        if index % 2 == 1 {
            kinds.reverse();
        }
        let mut rounds = Repeat::default();
        for kind in kinds {
            rounds[kind as usize] = self.round(clients, kind)?;
        }
        Ok(rounds)
    }

    /// Each client has a new picture, so that no cache helps.
    fn round(&self, clients: usize, kind: Kind) -> Result<Vec<Timing>> {
        let mut pictures = vec![RgbImage::new(640, 480); clients];
        pictures.iter_mut().for_each(|picture| rand::rng().fill(&mut **picture));
        let start = Instant::now();
        std::thread::scope(|scope| {
            let client = |picture| scope.spawn(move || self.ask(picture, kind, start));
            let clients = Vec::from_iter(pictures.into_iter().map(client));
            clients
                .into_iter()
                .map(|client| client.join().expect("a client does not panic"))
                .collect()
        })
    }

    fn ask(&self, picture: RgbImage, kind: Kind, start: Instant) -> Result<Timing> {
        let prompt = self.prompter.prepare(&[Message::about(
            Picture::Pixels(picture),
            self.work.detail,
            Message::DESCRIBE,
        )])?;
        let prompt_tokens = prompt.tokens.len();
        let tokens = self.work.tokens;
        let context = self.prompter.context_length;
        ensure!(
            prompt_tokens + tokens <= context,
            "--tokens and the prompt's {prompt_tokens} exceed the context of {context}"
        );
        let mut events = self.engine.submit(self.request(prompt, kind)?);
        let arrival = |_| events.blocking_recv().map(|_| start.elapsed().as_secs_f64());
        let arrivals: Vec<f64> = (0..tokens).map_while(arrival).collect();
        ensure!(arrivals.len() == tokens, self.engine.failure());
        Ok(Timing { first_token: arrivals[0], last_token: arrivals[tokens - 1], prompt_tokens })
    }

    fn request(&self, prompt: Prompt, kind: Kind) -> Result<Request> {
        let mut request = Request::greedy(prompt, None, Stopping::after(self.work.tokens));
        match kind {
            Kind::Plain => {}
            Kind::Steered => request.shift = Some(self.shift.at(random_strengths())),
            Kind::Logprobs => request.sampling.top_logprobs = Some(TOP_LOGPROBS),
            Kind::Schema => {
                let matcher =
                    self.grammars.json(long_list(self.work.tokens), Values::AsInSchema)?;
                request.guide = Outline::guide(None, &[], Some(Grammar::of_text(matcher)));
            }
        }
        Ok(request)
    }
}

fn random_strengths() -> Strengths {
    let [image_key, image_value, text_key, text_value] =
        [(); 4].map(|()| rand::random_range(0.05..0.6));
    Strengths { image_key, image_value, text_key, text_value }
}

/// A schema that this many tokens cannot finish. Its values are short, so that even random
/// weights pass through all its parts.
fn long_list(tokens: usize) -> Map<String, Value> {
    let item = json!({
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 24},
            "count": {"type": "integer", "minimum": 1, "maximum": 99},
        },
        "required": ["name", "count"],
        "additionalProperties": false,
    });
    let keywords = [("type", json!("array")), ("items", item), ("minItems", json!(tokens))];
    keywords.into_iter().map(|(name, value)| (name.into(), value)).collect()
}
