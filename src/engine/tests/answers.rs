//! What the emulated GPU answers.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use candle_core::{DType, Device};

use super::{Cases, ROOMY, emulated, load, load_in};
use crate::engine::{Beams, Ended, Engine, Request, Sampling, Stopping, Token};
use crate::executor::{Executor, Limits};
use crate::kernels::cuda::emulator::Emulator;
use crate::kernels::{self, Bits, Kernels, Precision};
use crate::methods::{Methods, Spec, Subject};
use crate::model::Model;
use crate::prompt::{Content, Message};

struct Served {
    engine: Engine,
    ended: Ended,
    cases: Cases,
}

impl Served {
    fn new(family: &str, gpu: &Emulator, limits: Limits) -> Self {
        Self::on(emulated(gpu), family, limits)
    }

    fn on(kernels: Arc<dyn Kernels>, family: &str, limits: Limits) -> Self {
        Self::of(load(kernels, family), limits)
    }

    fn of((model, cases): (Model, Cases), limits: Limits) -> Self {
        let executor = Executor::new(model, limits).unwrap();
        let (engine, ended) = Engine::start(executor, cases.prompter.vocabulary.clone()).unwrap();
        Self { engine, ended, cases }
    }

    fn request(&self, case: &str) -> Request {
        self.cases.request(case)
    }

    /// Submits all the requests before reading any, so that they run together.
    fn answers<const N: usize>(&self, requests: [Request; N]) -> [Vec<Token>; N] {
        let channels = requests.map(|request| self.engine.submit(request));
        channels.map(|mut events| {
            Vec::from_iter(std::iter::from_fn(|| Some(events.blocking_recv()?.token)))
        })
    }

    /// In f16 a close call may go the other way, and the answers then part.
    fn assert_agrees(&self, case: &str) {
        let [answer] = self.answers([with_logprobs(self.request(case))]);
        let expected = &self.cases.by_name[case];
        let mut same = 0;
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

/// These families cover biases, grouped heads, head norms, windows, DeepStack, SAM and scaled
/// queries.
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
fn a_recurrent_model_agrees_with_pytorch_even_if_its_own_kernels_are_wrong() {
    for idle in [None, Some("recur"), Some("attenuate")] {
        let gpu = Emulator { idle, ..Emulator::default() };
        let served =
            Served::new("qwen3.5", &gpu, Limits { sequences: 1, states: Some(8), ..ROOMY });
        ["steered", "chat", "steered"].into_iter().for_each(|case| served.assert_agrees(case));
    }
}

#[test]
fn methods_agree_with_the_portable_kernels_beside_a_plain_stream() {
    let gpu = Served::new("llava-hub", &Emulator::default(), ROOMY);
    let cpu = Served::on(kernels::portable(Device::Cpu, DType::F32), "llava-hub", ROOMY);
    let methods = Methods { layers: 2, is_recurrent: false, vti: None };
    let messages =
        [Message { role: crate::prompt::Role::User, content: vec![Content::Text("What?".into())] }];
    for name in ["vcd", "pai", "vista", "opera"] {
        let spec = Spec::parse(serde_json::json!({name: {}})).unwrap();
        let [actual, expected] = [&gpu, &cpu].map(|served| {
            let short = || Request { stopping: Stopping::after(2), ..served.request("steered") };
            let mut request = with_logprobs(short());
            let subject = Subject {
                prompt: &request.prompt,
                messages: &messages,
                prompter: &served.cases.prompter,
                seed: 1,
            };
            request.method = Some(methods.start(&spec, &subject).unwrap());
            request.beams = spec.beams().map(|_| Beams { count: 1, length_penalty: 1.0 });
            served.answers([request, short()])
        });
        assert_eq!(texts(&actual[1]), texts(&expected[1]));
        for (actual, expected) in actual[0].iter().zip(&expected[0]) {
            let [actual, expected] =
                [actual, expected].map(|token| token.logprobs.as_ref().unwrap().chosen);
            assert!(
                actual.0 == expected.0 && (actual.1 - expected.1).abs() < 0.1,
                "{name}: {actual:?} for {expected:?}"
            );
        }
        assert_eq!(actual[0].len(), 2);
    }
}

#[test]
fn neither_running_ahead_of_the_host_nor_drafts_change_an_answer() {
    // With no sampling kernel, the host draws every token before the next step.
    let serial = || Emulator { is_serial: true, ..Emulator::default() };
    let waiting_gpu = Emulator { missing: Some("sample"), ..serial() };
    let on_host = Served::new("qwen3-vl", &waiting_gpu, ROOMY);
    // The small cache preempts sequences whose tokens are still on the device.
    for (blocks, spare_rows) in [(64, 0), (6, 0), (8, 64)] {
        let gpu = serial();
        let served = Served::new("qwen3-vl", &gpu, Limits { blocks, spare_rows, ..ROOMY });
        let request = |case, temperature, stopping| {
            let filters = Sampling { temperature, top_k: Some(9), top_p: 0.9, ..Sampling::PLAIN };
            let sampling = Sampling { frequency_penalty: 0.4 * temperature, ..filters };
            Request { sampling, stopping, ..served.request(case) }
        };
        let early_stop = || Stopping {
            tokens: [served.cases.by_name["steered"].tokens[3]].into(),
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
        let alone = requests().map(|request| on_host.answers([request]));
        assert!(alone[2][0].len() <= 4);
        for (together, [alone]) in served.answers(requests()).iter().zip(&alone) {
            assert_eq!(texts(together), texts(alone), "with {blocks} blocks");
        }
        if spare_rows == 0 {
            assert!(gpu.take_traffic().replays_ahead > 20);
        } else {
            let [again] = served.answers([requests()[0].clone()]);
            assert_eq!(texts(&again), texts(&alone[0][0]));
            assert!(served.engine.load().drafts.accepted[1] > 0);
        }
    }
    assert_eq!(waiting_gpu.take_traffic().replays_ahead, 0);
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
        // Only the faulty kernel is replaced, so graphs stay on unless they would hold it.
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

#[test]
fn rounded_weights_answer_as_their_floats_do_and_replay_graphs() {
    for precision in [Bits::Four, Bits::Eight].map(Precision::Rounded) {
        let gpu = Emulator::default();
        let [actual, expected] =
            [emulated(&gpu), kernels::portable(Device::Cpu, DType::F32)].map(|kernels| {
                let served = Served::of(load_in(precision, kernels, "wide"), ROOMY);
                let request = Request { stopping: Stopping::after(8), ..served.request("steered") };
                gpu.take_traffic();
                let [answer] = served.answers([with_logprobs(request)]);
                let chosen = answer.iter().map(|token| token.logprobs.as_ref().unwrap().chosen);
                (Vec::from_iter(chosen), gpu.take_traffic().replays_ahead)
            });
        assert!(actual.1 >= 5, "{} replays", actual.1);
        for (actual, expected) in actual.0.into_iter().zip(expected.0) {
            assert!(
                actual.0 == expected.0 && (actual.1 - expected.1).abs() < 0.05,
                "{actual:?} for {expected:?}"
            );
        }
    }
}
