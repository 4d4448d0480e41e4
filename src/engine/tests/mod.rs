//! Whole models through the engine, mostly on the emulated GPU.

mod answers;
mod budgets;
mod pauses;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use candle_core::DType;
use serde::Deserialize;
use serde_json::Value;

use super::{Request, Stopping};
use crate::executor::Limits;
use crate::kernels::check::Guard;
use crate::kernels::cuda::{self, emulator::Emulator};
use crate::kernels::{Kernels, Precision};
use crate::model::{self, Model, Options};
use crate::prompt::{Content, Detail, Message, Picture, Prompter};
use crate::steering::{Library, Settings};
use crate::storage::files::read_json;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");
const ROOMY: Limits = Limits {
    blocks: 64,
    states: None,
    sequences: 4,
    step_tokens: 64,
    step_tiles: 1,
    spare_rows: 0,
    image_bytes: 0,
};

/// PyTorch's greedy answer, in f32.
#[derive(Deserialize)]
struct Case {
    turns: Vec<Vec<String>>,
    detail: Detail,
    pti: Value,
    tokens: Vec<u32>,
    logprobs: Vec<f32>,
}

/// What a family's tiny checkpoint can be asked.
struct Cases {
    prompter: Prompter,
    directions: Library,
    by_name: BTreeMap<String, Case>,
}

fn emulated(gpu: &Emulator) -> Arc<dyn Kernels> {
    Arc::new(Guard::new(cuda::kernels(gpu.clone(), DType::F16)))
}

fn load(kernels: Arc<dyn Kernels>, family: &str) -> (Model, Cases) {
    load_in(Precision::Fastest, kernels, family)
}

fn load_in(precision: Precision, kernels: Arc<dyn Kernels>, family: &str) -> (Model, Cases) {
    let name = format!("{FIXTURES}/families/{family}");
    let (model, prompter) =
        model::load(&Options { name: name.clone(), precision, ..Options::default() }, kernels)
            .unwrap();
    let directions =
        Library::load(&[format!("{name}/steer.safetensors").into()], &model.identity).unwrap();
    let by_name = read_json(Path::new(&format!("{name}.json"))).unwrap();
    (model, Cases { prompter, directions, by_name })
}

impl Cases {
    fn request(&self, case: &str) -> Request {
        let case = &self.by_name[case];
        let part = |item: &String| match std::fs::read(format!("{FIXTURES}/pictures/{item}.png")) {
            Ok(bytes) => Content::Image(
                Picture::Pixels(crate::prompt::unpack_picture(&bytes).unwrap()),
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
        let shift = is_steered.then(|| self.directions.shift(&settings).unwrap());
        Request::greedy(prompt, shift, Stopping::after(case.tokens.len()))
    }
}
