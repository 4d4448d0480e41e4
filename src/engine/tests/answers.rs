//! Whole models through the engine, on the emulated GPU.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::{DType, Device};
use serde::Deserialize;
use serde_json::Value;

use super::{Beams, Ended, Engine, Request, Sampling, Stopping, Token};
use crate::decoding::{Methods, Question, Spec};
use crate::executor::{Executor, Limits};
use crate::files::read_json;
use crate::kernels::check::Guard;
use crate::kernels::cuda::{self, emulator::Emulator};
use crate::kernels::{self, Kernels};
use crate::model::{self, Options};
use crate::prompt::{Content, Detail, Message, Picture, Prompter};
use crate::steering::{Library, Settings};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const ROOMY: Limits =
    Limits { blocks: 64, sequences: 4, step_tokens: 64, step_tiles: 1, image_bytes: 0 };

/// PyTorch's greedy answer, in f32.
#[derive(Deserialize)]
struct Case {
    turns: Vec<Vec<String>>,
    detail: Detail,
    pti: Value,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
}

struct Served {
    engine: Engine,
    ended: Ended,
    prompter: Prompter,
    directions: Library,
    cases: BTreeMap<String, Case>,
}

impl Served {
    fn new(family: &str, gpu: &Emulator, limits: Limits) -> Self {
        Self::on(Arc::new(Guard::new(cuda::kernels(gpu.clone(), DType::F16))), family, limits)
    }

    fn on(kernels: Arc<dyn Kernels>, family: &str, limits: Limits) -> Self {
        let name = format!("{FIXTURES}/families/{family}");
        let (model, prompter) =
            model::load(&Options { name: name.clone(), ..Options::default() }, kernels).unwrap();
        let directions =
            Library::load(&[format!("{name}/steer.safetensors").into()], &model.identity).unwrap();
        let executor = Executor::new(model, limits).unwrap();
        let (engine, ended) = Engine::start(executor, prompter.vocabulary.clone()).unwrap();
        let cases = read_json(Path::new(&format!("{name}.json"))).unwrap();
        Self { engine, ended, prompter, directions, cases }
    }

    fn request(&self, case: &str) -> Request {
        let case = &self.cases[case];
        let part = |item: &String| match std::fs::read(format!("{FIXTURES}/pictures/{item}.png")) {
            Ok(bytes) => Content::Image(
                Picture::Pixels(crate::prompt::decode_picture(&bytes).unwrap()),
                case.detail,
            ),
            Err(_) => Content::Text(item.clone()),
        };
        let message = |turn: &Vec<String>| Message {
            role: serde_json::from_value(turn[0].clone().into()).unwrap(),
            content: turn[1..].iter().map(part).collect(),
        };
        let prompt =
            self.prompter.prepare(&Vec::from_iter(case.turns.iter().map(message))).unwrap();
        let settings = Settings::deserialize(&case.pti).unwrap_or_default();
        let is_steered = case.pti != false && !prompt.tiles.is_empty();
        let shift = is_steered.then(|| self.directions.shift(None, &settings).unwrap());
        Request::greedy(prompt, shift, Stopping::after(case.tokens.len()))
    }

    /// All run at once.
    fn answers<const N: usize>(&self, requests: [Request; N]) -> [Vec<Token>; N] {
        let channels = requests.map(|request| self.engine.submit(request));
        channels.map(|mut events| {
            Vec::from_iter(std::iter::from_fn(|| Some(events.blocking_recv()?.token)))
        })
    }

    /// In f16 a close call may go the other way, and the answers then part.
    fn assert_agrees(&self, case: &str) {
        let [answer] = self.answers([with_logprobs(self.request(case))]);
        let (expected, mut same) = (&self.cases[case], 0);
        for (token, (&id, logprob)) in
            answer.iter().zip(expected.tokens.iter().zip(&expected.logprobs))
        {
            let chosen = token.logprobs.as_ref().unwrap().chosen;
            assert!((chosen.1 - logprob).abs() < 0.05, "{case}: {chosen:?} for {logprob}");
            if chosen.0 != id {
                break;
            }
            same += 1;
        }
        assert!(same >= 4, "{case} parts from PyTorch after {same} tokens");
    }
}

fn with_logprobs(request: Request) -> Request {
    Request { sampling: Sampling { top_logprobs: Some(0), ..request.sampling.clone() }, ..request }
}

fn texts(answer: &[Token]) -> Vec<&str> {
    answer.iter().map(|token| &*token.text).collect()
}

/// Between them: biases, grouped heads, head norms, windows, DeepStack, SAM and scaled queries.
#[test]
fn each_kind_of_model_agrees_with_pytorch_and_replays_graphs() {
    for family in ["llava-hub", "qwen-vl", "qwen2.5-vl-hub", "qwen3-vl", "deepseek-7b-port"] {
        let gpu = Emulator::default();
        let served = Served::new(family, &gpu, Limits { sequences: 1, ..ROOMY });
        gpu.take_traffic();
        ["steered", "chat"].into_iter().for_each(|case| served.assert_agrees(case));
        assert!(gpu.take_traffic().replays > 0, "{family}");
    }
}

#[test]
fn methods_agree_with_the_portable_kernels_beside_a_plain_stream() {
    let gpu = Served::new("llava-hub", &Emulator::default(), ROOMY);
    let cpu = Served::on(kernels::portable(Device::Cpu, DType::F32), "llava-hub", ROOMY);
    let methods = Methods { layers: 2, vti: None, presets: BTreeMap::new() };
    let messages =
        [Message { role: crate::prompt::Role::User, content: vec![Content::Text("What?".into())] }];
    for name in ["vcd", "pai", "vista", "opera"] {
        let spec = Spec::parse(serde_json::json!({name: {}})).unwrap();
        let [own, expected] = [&gpu, &cpu].map(|served| {
            let short = || Request { stopping: Stopping::after(2), ..served.request("steered") };
            let mut request = with_logprobs(short());
            let question = Question {
                prompt: &request.prompt,
                messages: &messages,
                prompter: &served.prompter,
                seed: 1,
            };
            request.method = Some(methods.start(&spec, &question).unwrap());
            request.beams = spec.beams().map(|_| Beams { count: 1, length_penalty: 1.0 });
            served.answers([request, short()])
        });
        assert_eq!(texts(&own[1]), texts(&expected[1]));
        for (own, expected) in own[0].iter().zip(&expected[0]) {
            let [own, expected] =
                [own, expected].map(|token| token.logprobs.as_ref().unwrap().chosen);
            assert!(
                own.0 == expected.0 && (own.1 - expected.1).abs() < 0.1,
                "{name}: {own:?} for {expected:?}"
            );
        }
        assert_eq!(own[0].len(), 2);
    }
}

#[test]
fn running_ahead_of_the_host_changes_no_answer() {
    // The small cache preempts sequences whose tokens are still on the device.
    for blocks in [64, 6] {
        let gpu = Emulator::default();
        let served = Served::new("qwen3-vl", &gpu, Limits { blocks, ..ROOMY });
        let request = |case, temperature, stopping| {
            let sampling = Sampling { temperature, top_k: Some(9), top_p: 0.9, ..Sampling::PLAIN };
            Request { sampling, stopping, ..served.request(case) }
        };
        let early_stop = || Stopping {
            tokens: [served.cases["steered"].tokens[3]].into(),
            min_tokens: 1,
            ..Stopping::after(30)
        };
        let requests = || {
            let beams = Some(Beams { count: 2, length_penalty: 1.0 });
            [
                request("steered", 0.0, Stopping::after(36)),
                request("text alone", 0.8, Stopping::after(40)),
                request("steered", 0.0, early_stop()),
                request("steered", 1.0, Stopping::after(1)),
                Request { beams, ..request("text alone", 0.0, Stopping::after(3)) },
                request("steered", 0.7, Stopping::after(33)),
            ]
        };
        let alone = requests().map(|request| served.answers([with_logprobs(request)]));
        assert!(alone[2][0].len() <= 4);
        for (together, [alone]) in served.answers(requests()).iter().zip(&alone) {
            assert_eq!(texts(together), texts(alone), "with {blocks} blocks");
        }
        assert!(gpu.take_traffic().replays_ahead > 20);
    }
}

#[test]
fn a_kernel_that_is_wrong_or_missing_is_replaced() {
    let wrong =
        ["finish", "normalize", "rotate", "attend", "merge", "copy_blocks", "shift", "sample"];
    let gpus = wrong.map(|kernel| Emulator { idle: Some(kernel), ..Emulator::default() });
    let others = [
        Emulator { missing: Some(""), ..Emulator::default() },
        Emulator { idle_graphs: true, ..Emulator::default() },
    ];
    for gpu in gpus.into_iter().chain(others) {
        let served = Served::new("qwen3-vl", &gpu, Limits { sequences: 1, ..ROOMY });
        served.assert_agrees("steered");
        let [plain, host] =
            served.answers([served.request("steered"), with_logprobs(served.request("steered"))]);
        assert_eq!(texts(&plain), texts(&host));
        // The rest stay in use.
        gpu.take_traffic();
        served.assert_agrees("chat");
        let keeps_graphs = matches!(gpu.idle, Some("copy_blocks" | "shift" | "sample"));
        assert_eq!(gpu.take_traffic().replays > 0, keeps_graphs, "{:?}", gpu.idle);
    }
}

#[test]
fn a_fault_fails_every_open_request_and_ends_the_engine() {
    let gpu = Emulator::default();
    let served = Served::new("llava-hub", &gpu, Limits { sequences: 1, ..ROOMY });
    gpu.faulted.store(true, Relaxed);
    let [running, waiting] = served.answers([served.request("steered"), served.request("chat")]);
    assert!(running.is_empty() && waiting.is_empty());
    assert!(served.engine.failure().to_string().contains("illegal memory access"));
    let error = served.ended.blocking_recv().unwrap().unwrap_err();
    assert!(error.to_string().contains("illegal memory access"));
}
