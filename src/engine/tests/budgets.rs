//! What each kind of step may launch, wait for and copy. On a GPU, these decide its speed.

use serde_json::json;
use tokio::sync::mpsc::{self, Receiver};

use super::{Cases, emulated, load};
use crate::engine::worker::Worker;
use crate::engine::{Beams, Event, Request, Sampling, Stopping};
use crate::executor::{Executor, Limits};
use crate::grammar::{Grammar, Grammars, Outline, Values};
use crate::kernels::cuda::emulator::{Emulator, Traffic};
use crate::kernels::{Bias, PixelValues};
use crate::prompt::Prompt;

/// A worker that a test takes through its steps.
struct Stepped {
    gpu: Emulator,
    worker: Worker,
    cases: Cases,
    layers: usize,
    vocab_size: usize,
    clients: Vec<Receiver<Event>>,
}

impl Stepped {
    fn new(sequences: usize) -> Self {
        Self::with_spare_rows(sequences, 0)
    }

    fn with_spare_rows(sequences: usize, spare_rows: usize) -> Self {
        let gpu = Emulator::default();
        let (model, cases) = load(emulated(&gpu), "llava-hub");
        let layers = model.identity.shape.layers;
        let vocab_size = model.vocab_size();
        let limits = Limits {
            blocks: 160,
            states: None,
            sequences,
            step_tokens: 512,
            step_tiles: 4,
            spare_rows,
            image_bytes: 0,
        };
        let executor = Executor::new(model, limits).unwrap();
        let worker = Worker::new(executor, cases.prompter.vocabulary.clone());
        Self { gpu, worker, cases, layers, vocab_size, clients: Vec::new() }
    }

    fn submit(&mut self, request: Request) {
        let (events, client) = mpsc::channel(request.stopping.max_tokens);
        self.worker.accept((request, events));
        self.clients.push(client);
    }

    /// A request that shares no block with any other.
    fn unique(&self, case: &str) -> Request {
        Request { cache_salt: Some(self.clients.len().to_string()), ..self.cases.request(case) }
    }

    fn step(&mut self) -> Traffic {
        self.gpu.take_traffic();
        self.worker.step().unwrap();
        self.gpu.take_traffic()
    }

    /// Prefills, then takes the step that copies each stem's last block, which others may share.
    fn reach_decoding(&mut self) {
        self.step();
        self.step();
    }

    fn tokens_sent(&self) -> usize {
        self.clients.iter().map(Receiver::len).sum()
    }
}

fn about_text(token: u32) -> Request {
    let prompt = Prompt { tokens: vec![token; 3], tiles: Vec::new(), stretch: 1 };
    Request::greedy(prompt, None, Stopping::after(20))
}

#[test]
fn decoding_with_every_setting_downloads_only_what_is_reported() {
    const ROWS: usize = 64;
    let mut engine = Stepped::new(ROWS);
    let schema = json!({"type": "array", "items": {"type": "boolean"}, "minItems": 20});
    let grammars = Grammars::new(engine.cases.prompter.vocabulary.clone());
    let grammar = Grammar::of_text(
        grammars.json(serde_json::from_value(schema).unwrap(), Values::AsInSchema).unwrap(),
    );
    for token in 0..ROWS as u32 {
        let sampling = Sampling {
            top_p: 0.9,
            repetition_penalty: 1.1,
            logit_bias: vec![Bias { token, added: 1.0 }],
            top_logprobs: Some(5),
            ..Sampling::PLAIN
        };
        let stopping = Stopping { min_tokens: 10, tokens: [1].into(), ..Stopping::after(20) };
        let guide = Outline::guide(None, &[], Some(grammar.clone()));
        engine.submit(Request { sampling, stopping, guide, ..about_text(token) });
    }
    engine.reach_decoding();
    for steps in 2..5 {
        let traffic = engine.step();
        assert_eq!(engine.tokens_sent(), steps * ROWS);
        // The embeddings, one graph, and one kernel that draws.
        assert_eq!((traffic.launches, traffic.replays_ahead), (3, 1));
        assert_eq!((traffic.waits, traffic.stalls), (1, 0));
        assert!(traffic.bytes_down <= 4 << 10, "{traffic:?}");
        assert!(traffic.bytes_up <= 24 << 10, "{traffic:?}");
    }
}

#[test]
fn a_plain_stream_downloads_its_token_alone() {
    let mut engine = Stepped::new(1);
    engine.submit(about_text(7));
    engine.reach_decoding();
    let traffic = engine.step();
    assert_eq!((traffic.launches, traffic.stalls, traffic.bytes_down), (3, 0, 4));
}

#[test]
fn a_step_with_drafts_replays_a_graph_and_waits_once() {
    let mut engine = Stepped::with_spare_rows(1, 64);
    let logit_bias = vec![Bias { token: 7, added: 100.0 }];
    let sampling = Sampling { logit_bias, ..Sampling::GREEDY };
    engine.submit(Request { sampling, stopping: Stopping::after(60), ..about_text(7) });
    (0..6).for_each(|_| _ = engine.step());
    let before = engine.tokens_sent();
    let traffic = engine.step();
    let tokens = engine.tokens_sent() - before;
    assert!(tokens > 2, "{tokens}");
    assert_eq!((traffic.launches, traffic.replays, traffic.waits), (3, 1, 1));
    assert_eq!(traffic.bytes_down, 4 * tokens);
}

#[test]
fn a_gpu_runs_ahead_while_there_is_nothing_to_draft() {
    let mut engine = Stepped::with_spare_rows(1, 64);
    let sampling = Sampling { unrepeatable_run: Some(1), ..Sampling::GREEDY };
    engine.submit(Request { sampling, ..about_text(7) });
    engine.reach_decoding();
    for _ in 0..5 {
        let traffic = engine.step();
        assert_eq!((traffic.replays_ahead, traffic.stalls, traffic.bytes_down), (1, 0, 4));
    }
}

#[test]
fn an_unsteered_prompt_takes_one_step_which_never_waits() {
    let mut engine = Stepped::new(1);
    let request = Request { shift: None, ..engine.unique("steered") };
    let pixels: usize = request.prompt.tiles.iter().map(|tile| tile.pixels.len()).sum();
    let tokens = request.prompt.tokens.len();
    engine.submit(request);
    let prefill = engine.step();
    assert_eq!((prefill.waits, prefill.bytes_down), (0, 4));
    // A picture goes up as its bytes. A token has an id, a slot and its angles.
    assert!(prefill.bytes_up <= pixels + size_of::<PixelValues>() + 128 * tokens, "{prefill:?}");
    engine.step();
    assert_eq!(engine.tokens_sent(), 1);
}

#[test]
fn a_layer_of_prefill_takes_at_most_ten_launches() {
    let mut engine = Stepped::new(1);
    engine.submit(about_text(7));
    // The other five are the embeddings, the first norm, the last row, the head and the draw.
    let prefill = engine.step();
    assert!(prefill.launches <= 10 * engine.layers + 5, "{prefill:?}");
}

#[test]
fn the_pictures_of_a_step_share_the_launches_of_the_tower() {
    let launches = [2, 4].map(|pictures| {
        let mut engine = Stepped::new(4);
        for _ in 0..pictures {
            engine.submit(Request { shift: None, ..engine.unique("steered") });
        }
        let launches = engine.step().launches;
        engine.step();
        assert_eq!(engine.worker.load.borrow().tiles_encoded, pictures);
        launches
    });
    // Only the patch embedding and the projector run for each picture: three products and their
    // biases.
    assert!(launches[1] - launches[0] <= 2 * 6, "{launches:?}");
}

#[test]
fn a_shift_adds_two_launches_and_uploads_its_directions_once() {
    let mut engine = Stepped::new(1);
    let [first, second] = [(); 2].map(|()| {
        engine.submit(Request { stopping: Stopping::after(1), ..engine.unique("steered") });
        let stem = engine.step();
        let shifted = engine.step();
        engine.step();
        assert_eq!(engine.tokens_sent(), engine.clients.len());
        assert_eq!((stem.waits, shifted.waits), (0, 0));
        // The copy of the shared blocks, the shift, the embeddings, a graph and the draw.
        assert_eq!(shifted.launches, 5);
        shifted.bytes_up
    });
    assert!(second < first && second <= 2 << 10, "{first}, then {second}");
}

#[test]
fn beams_wait_once_for_their_own_rows() {
    let mut engine = Stepped::new(8);
    let beams = Some(Beams { count: 3, length_penalty: 1.0 });
    engine.submit(about_text(1));
    engine.submit(Request { beams, ..about_text(2) });
    engine.submit(about_text(3));
    engine.step();
    let traffic = engine.step();
    assert_eq!(traffic.waits, 1);
    assert_eq!(traffic.bytes_down, 3 * engine.vocab_size * 2 + 2 * 4);
}
