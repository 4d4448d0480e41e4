//! Gradients and rewards. `tests/binary` runs whole fits.

use std::collections::HashMap;

use candle_core::{DType, Device, Tensor};
use serde_json::{Value, json};

use super::adam::Adam;
use super::rewards::Spotter;
use super::rounds::LEARNING_RATE;
use super::*;
use crate::eval::benchmarks::{Chair, Reader};
use crate::kernels::{self, Arithmetic, BLOCK_TOKENS, Kernels, Logprobs, Segment, differentiable};
use crate::labels::{Labels, Objects};
use crate::model::{self, Batch, Options};
use crate::prompt::{Detail, Message, Picture, Prompter, unpack_picture};
use crate::steering::{Directions, Strengths, length};
use crate::storage::files;
use crate::verify::Names;

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

fn portable() -> Arc<dyn Kernels> {
    kernels::portable(Device::Cpu, DType::F32)
}

fn all_kernels() -> Vec<Arc<dyn Kernels>> {
    let tuned = kernels::tuned(&Device::Cpu, Arithmetic::Float(DType::F32), 1).unwrap();
    [vec![portable()], tuned].concat()
}

fn load(folder: &Path, kernels: Arc<dyn Kernels>) -> (Learner, Prompter) {
    let options = Options { name: folder.display().to_string(), ..Options::default() };
    let (model, prompter) = model::load(&options, differentiable(kernels)).unwrap();
    (Learner(model), prompter)
}

fn tiny(kernels: Arc<dyn Kernels>) -> (Learner, Prompter) {
    load(&Path::new(FIXTURES).join("tiny"), kernels)
}

fn pytorchs(name: &str) -> Tensor {
    let file =
        candle_core::safetensors::load(format!("{FIXTURES}/lesson.safetensors"), &Device::Cpu);
    file.unwrap().remove(name).unwrap()
}

fn flat(tensor: Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

/// The lesson of `tools/fixtures/fitting.py`, less the tokens that the model lacks.
fn lesson(prompter: &Prompter) -> Lesson {
    let bytes = std::fs::read(format!("{FIXTURES}/pictures/one.png")).unwrap();
    let picture = Picture::Pixels(unpack_picture(&bytes).unwrap());
    let prompt = prompter.prepare(&[Message::about(picture, Detail::Auto, "What is it?")]).unwrap();
    let known = prompter.vocabulary.len() as u32;
    let answer = pytorchs("answer").to_dtype(DType::U32).unwrap().to_vec1::<u32>().unwrap();
    let mut rewards = Vec::new();
    for (place, row) in pytorchs("rewards").to_vec2().unwrap().into_iter().enumerate() {
        rewards.extend((0..known).zip(row).map(|(token, amount)| Reward { place, token, amount }));
    }
    let answer = answer.into_iter().map(|token| token % known).collect();
    Lesson {
        prompt: Arc::new(prompt),
        encodings: None,
        text: String::new(),
        answer,
        rewards,
        endings: Vec::new(),
        turn_end: prompter.vocabulary.turn_ends[0],
        pull: 0.1,
    }
}

fn endings() -> Vec<Ending> {
    vec![
        Ending { place: 3, should_end: false, weight: 1.0 },
        Ending { place: 8, should_end: true, weight: 1.0 },
    ]
}

fn loss(learner: &Learner, lesson: &Lesson, weights: &[f32]) -> f32 {
    learner.loss(lesson, &learner.directions(weights).unwrap()).unwrap().to_scalar().unwrap()
}

fn distance(one: &[f32], other: &[f32]) -> f32 {
    length(&Vec::from_iter(one.iter().zip(other).map(|(one, other)| one - other)))
}

#[test]
fn the_gradient_is_pytorchs() {
    let weights = flat(pytorchs("directions"));
    let expected = flat(pytorchs("gradient"));
    for kernels in all_kernels() {
        let (learner, prompter) = tiny(kernels.clone());
        let gradient = learner.gradient(&lesson(&prompter), &weights).unwrap();
        let error = distance(&gradient, &expected) / length(&expected);
        assert!(error < 1e-3, "{} is off by {error}", kernels.name());
    }
}

#[test]
fn a_served_shift_is_the_one_that_was_learned() -> Result<()> {
    for kernels in all_kernels() {
        let (Learner(model), prompter) = tiny(kernels);
        let prompt = lesson(&prompter).prompt;
        let tensors = pytorchs("directions").flatten_to(1)?;
        let shape = model.identity.shape;
        let directions = Directions {
            vectors: std::array::from_fn(|index| flat(tensors.get(index).unwrap()).into()),
            is_fitted: true,
            strengths: Strengths::ONES,
            ..Directions::clone(&Shift::random(shape).directions)
        };
        let blocks = Vec::from_iter(0..prompt.tokens.len().div_ceil(BLOCK_TOKENS) as u32);
        let mut cache = model.cache(blocks.len(), 1)?;
        model.prefill_stem(&prompt, &model.encode_all(&prompt)?, &blocks, 0, &mut cache)?;
        Shift::stored(String::new(), directions).apply(&mut *cache.kv, &prompt, &blocks)?;

        let last = prompt.stem_len()..prompt.tokens.len();
        let mut batch = Batch::new(model.upload_ids(&prompt.tokens[last.clone()])?);
        batch.add(&prompt, Segment { tokens: last, blocks: &blocks, state: 0 });
        batch.logit_rows.push(0);
        let logits = model.forward(&batch, &mut cache)?.unwrap();
        let logprobs = flat(candle_nn::ops::log_softmax(&logits, 1)?);
        assert!(distance(&logprobs, &flat(pytorchs("shifted").get(0)?)) < 0.01);
    }
    Ok(())
}

#[test]
fn in_every_family_the_gradient_is_the_slope_of_the_loss() {
    let mut folders = files::list(&Path::new(FIXTURES).join("families")).unwrap();
    folders.retain(|path| path.is_dir());
    assert!(!folders.is_empty());
    for folder in folders {
        let (learner, prompter) = load(&folder, portable());
        let lesson = Lesson { endings: endings(), ..lesson(&prompter) };
        let count = Adam::new(learner.0.identity.shape).weights.len();
        let weights = Vec::from_iter(flat(pytorchs("directions")).into_iter().cycle().take(count));
        let gradient = learner.gradient(&lesson, &weights).unwrap();
        let expected = length(&gradient);
        let step = 0.002;
        let after = |step: f32| {
            let moved = weights.iter().zip(&gradient).map(|(x, slope)| x + step * slope / expected);
            loss(&learner, &lesson, &Vec::from_iter(moved))
        };
        let slope = (after(step) - after(-step)) / (2.0 * step);
        assert!((slope / expected - 1.0).abs() < 0.01, "{folder:?}: {slope}, not {expected}");
    }
}

#[test]
fn steps_from_zero_lower_the_loss_and_leave_fast_pairs_alone() {
    let (learner, prompter) = tiny(portable());
    let lesson = lesson(&prompter);
    let shape = learner.0.identity.shape;
    let mut adam = Adam::new(shape);
    let before = loss(&learner, &lesson, &adam.weights);
    for _ in 0..20 {
        let gradient = learner.gradient(&lesson, &adam.weights).unwrap();
        adam.step(&gradient, LEARNING_RATE, shape, learner.0.rotated_pairs());
    }
    // A gradient that overflowed is skipped.
    adam.step(&vec![f32::NAN; adam.weights.len()], LEARNING_RATE, shape, learner.0.rotated_pairs());
    assert!(loss(&learner, &lesson, &adam.weights) < before - 1.0);
    let marks =
        |head: &[f32]| String::from_iter(head.iter().map(|&x| if x == 0.0 { '0' } else { 'x' }));
    let first_heads =
        adam.weights.chunks(adam.weights.len() / 4).map(|tensor| marks(&tensor[..16]));
    let [key, value] = ["0000xxxx0000xxxx", "xxxxxxxxxxxxxxxx"];
    assert_eq!(Vec::from_iter(first_heads), [key, value, key, value]);
}

#[test]
fn an_ending_costs_what_pytorch_finds_it_to_lack_in_likelihood() {
    let (learner, prompter) = tiny(portable());
    let weights = flat(pytorchs("directions"));
    let plain = lesson(&prompter);
    let logprobs = flat(pytorchs("shifted").get_on_dim(1, plain.turn_end as usize).unwrap());
    let expected = -(1.0 - logprobs[3].exp()).ln() - logprobs[8];
    let with_endings = Lesson { endings: endings(), ..lesson(&prompter) };
    let cost = loss(&learner, &with_endings, &weights) - loss(&learner, &plain, &weights);
    assert!((cost - expected).abs() < 0.01, "{cost}, not {expected}");
}

#[test]
fn the_part_of_a_key_that_rope_leaves_alone_is_learned() {
    let shape = crate::kernels::CacheShape { layers: 1, kv_heads: 1, head_dim: 8 };
    let mut adam = Adam::new(shape);
    adam.step(&[1.0; 32], LEARNING_RATE, shape, 2);
    let frozen = (0..8).filter(|&index| adam.weights[index] == 0.0);
    assert_eq!(Vec::from_iter(frozen), [0, 2]);
}

/// The rewards in hundredths, by place, for a text about a photo with these labels. One byte is one
/// token here. `nearly` is a byte that the model almost wrote, with its place.
fn rewards(
    labelled: Option<&[&str]>,
    text: &str,
    nearly: Option<(usize, u8)>,
    confidences: &[(&str, f64)],
) -> Vec<(usize, f32)> {
    let file = tempfile::NamedTempFile::new().unwrap();
    let object = |name| json!({"image_id": 0, "category_id": name});
    let coco = json!({
        "images": [{"id": 0, "file_name": "0"}],
        "annotations": Value::from_iter(labelled.unwrap_or(&["dog"]).iter().map(object)),
        "categories": (["dog", "cat", "person"].map(|name| json!({"id": name, "name": name}))),
    });
    std::fs::write(&file, coco.to_string()).unwrap();
    let labels = Labels::from_coco("".as_ref(), file.path()).unwrap();
    let reader = Reader { objects: Objects::only(&labels.categories), is_official: false };
    let (chair, items) = Chair::new(&labels, reader, "").unwrap();
    let vocabulary = tiny(portable()).1.vocabulary;

    let token = |byte| (0..).find(|&token| vocabulary.bytes(token) == [byte]).unwrap();
    let mut draws = Vec::from_iter(
        text.bytes().map(|byte| Logprobs { chosen: (token(byte), 0.0), top: Vec::new() }),
    );
    if let Some((place, byte)) = nearly {
        draws[place].top.push((token(byte), -100.0));
    }
    let labels = labelled.map(|_| (&chair, &items[0]));
    let names = &Names::default();
    let namings = Spotter { labels, names, vocabulary: &vocabulary }.read(&draws);
    let question = |&(thing, confidence)| (format!("Does the image contain {thing}?"), confidence);
    let confidences = HashMap::from_iter(confidences.iter().map(question));
    assert_eq!(namings.questions(), confidences.keys().cloned().collect());
    let rewards = namings.rewards(&confidences).into_iter();
    let rewards = rewards.map(|reward| (reward.place, (100.0 * reward.amount).round()));
    rewards.filter(|&(_, amount)| amount != 0.0).collect()
}

#[test]
fn an_object_is_rewarded_where_it_is_first_named_and_by_whether_it_is_there() {
    let text = "A dog, a cat, a lamp, a puppy, a cat and a ca.";
    let found = rewards(Some(&["dog"]), text, Some((45, b't')), &[("a lamp", 0.5)]);
    // The last is for the seven tokens of ", a cat", which come twice.
    assert_eq!(found, [(2, 50.0), (9, -100.0), (33, -20.0), (16, -25.0), (45, -20.0), (35, -2.0)]);
}

#[test]
fn the_exact_name_in_the_right_number_earns_most() {
    let earned = |labelled: &[&str], word| -> f32 {
        rewards(Some(labelled), word, None, &[]).iter().map(|(_, amount)| amount).sum()
    };
    let of_several =
        ["people", "man", "individuals", "person"].map(|word| earned(&["person"; 2], word));
    assert_eq!(of_several, [50.0, 0.0, -25.0, -60.0]);
    let of_one = ["man", "person", "people", "individual"].map(|word| earned(&["person"], word));
    assert_eq!(of_one, [50.0, 25.0, -100.0, -25.0]);
    assert_eq!([earned(&["dog"], "dogs"), earned(&["dog"; 2], "dog")], [-100.0, 25.0]);

    let judged = |word, several| {
        rewards(None, word, None, &[("a person", 1.0), ("more than one person", several)])[0].1
    };
    assert_eq!([judged("person", 0.0), judged("person", 1.0)], [25.0, -60.0]);
    assert_eq!([judged("people", 0.0), judged("people", 1.0)], [-100.0, 50.0]);
}
