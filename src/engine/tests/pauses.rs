//! A stream goes on while the tower encodes another request's picture.

use candle_core::{DType, Device};
use tokio::sync::mpsc;

use super::{ROOMY, load};
use crate::engine::worker::Worker;
use crate::engine::{Request, Stopping};
use crate::executor::Executor;
use crate::kernels;
use crate::prompt::Prompt;

#[test]
fn a_stream_gets_tokens_between_the_layers_of_a_tile() {
    let (model, cases) = load(kernels::portable(Device::Cpu, DType::F32), "llava-hub");
    let executor = Executor::new(model, ROOMY).unwrap();
    let mut worker = Worker::new(executor, cases.prompter.vocabulary.clone());
    let (_submissions, mut queue) = std::sync::mpsc::channel();

    let text = Prompt { tokens: vec![7; 3], tiles: Vec::new(), stretch: 1 };
    let (events, stream) = mpsc::channel(200);
    worker.accept((Request::greedy(text, None, Stopping::after(200)), events));
    worker.step().unwrap();
    let (events, mut answer) = mpsc::channel(200);
    worker.accept((cases.request("steered"), events));

    let mut tokens_beside_tower = 0;
    while !answer.is_closed() {
        worker.step().unwrap();
        let before = stream.len();
        worker.encode_between_steps(&mut queue).unwrap();
        tokens_beside_tower += stream.len() - before;
    }
    assert!(tokens_beside_tower > 0);
    let tokens = std::iter::from_fn(|| answer.try_recv().ok()).map(|event| event.token.id);
    assert_eq!(Vec::from_iter(tokens), cases.by_name["steered"].tokens);
}
