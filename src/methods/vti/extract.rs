//! Makes VTI's directions from photos, each with a faithful and an invented caption.

use std::path::PathBuf;
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use candle_core::{Device, Tensor};
use image::RgbImage;
use rand::seq::index::sample;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Deserialize;

use super::Directions;
use crate::kernels::moved;
use crate::model::{LayerOutput, Model, TowerHook};
use crate::prompt::{Detail, Message, Picture, Prompter, unpack_picture};
use crate::steering::extract::aggregate;
use crate::storage::files::digest;

/// A line of the pairs file, in the authors' format. `value` is the faithful caption, and `h_value`
/// the invented one.
#[derive(Deserialize)]
pub struct Pair {
    pub image: PathBuf,
    question: Option<String>,
    value: String,
    h_value: String,
}

pub struct Extractor<'a> {
    pub model: &'a Model,
    pub prompter: &'a Prompter,
    pub detail: Detail,
    /// How many masked copies of each photo are encoded.
    pub trials: usize,
    /// The fraction of the patches that each copy hides.
    pub masked: f64,
}

impl Extractor<'_> {
    /// `done` is called after each pair.
    pub fn run(
        &self,
        pairs: &[Pair],
        components: usize,
        rng: &mut impl Rng,
        done: impl Fn(),
    ) -> Result<Directions> {
        let mut photos = Vec::new();
        let mut image = Vec::new();
        let mut text = Vec::new();
        for pair in pairs {
            let mut add = || {
                let bytes = std::fs::read(&pair.image)?;
                let question = pair.question.as_deref().unwrap_or(Message::DESCRIBE);
                let messages = [Message::about(
                    Picture::Pixels(unpack_picture(&bytes)?),
                    self.detail,
                    question,
                )];
                let faithful = self.prompter.with_answer(&messages, &pair.value)?;
                let invented = self.prompter.with_answer(&messages, &pair.h_value)?;
                let tiles = self.model.encode_all(&faithful)?;
                let difference = (self.model.hidden_states(&faithful, &tiles)?
                    - self.model.hidden_states(&invented, &tiles)?)?;
                text.push(moved(&difference, &Device::Cpu)?.unsqueeze(1)?);
                // The last tile shows the whole photo.
                image.push(self.image_difference(
                    &faithful.tiles.last().context("it has no tile")?.pixels,
                    rng,
                )?);
                photos.push(digest(&bytes));
                anyhow::Ok(())
            };
            add().with_context(|| format!("cannot use {}", pair.image.display()))?;
            done();
        }
        Ok(Directions {
            image: by_row(&image, components)?,
            text: by_row(&text, components)?.squeeze(1)?,
            photos,
        })
    }

    /// The tower's mean states over the masked copies, less its states on the tile itself.
    fn image_difference(&self, tile: &RgbImage, rng: &mut impl Rng) -> Result<Tensor> {
        let states = |masked: f64, seed: u64| {
            let watch = Watch { masked, seed, states: Mutex::default() };
            self.model.encode(&[tile], &watch)?;
            let states =
                Tensor::stack(&watch.states.lock().expect("nothing panics while it is held"), 0)?;
            if self.model.identity.tower.1 == 1 { states.mean_keepdim(1) } else { Ok(states) }
        };
        let mut difference = states(0.0, 0)?.neg()?;
        for _ in 0..self.trials {
            difference = (difference + (states(self.masked, rng.random())? / self.trials as f64)?)?;
        }
        Ok(moved(&difference, &Device::Cpu)?)
    }
}

/// Reduces samples of `[layers, rows, width]` to one. A row's layers are analysed together.
fn by_row(samples: &[Tensor], components: usize) -> Result<Tensor> {
    let (layers, rows, width) = samples[0].dims3()?;
    let mut directions = Vec::new();
    for row in 0..rows {
        let of_row =
            samples.iter().map(|sample| sample.narrow(1, row, 1)?.flatten_all()?.to_vec1::<f32>());
        let of_row = of_row.collect::<Result<Vec<_>, _>>()?;
        ensure!(
            of_row.iter().flatten().all(|x| x.is_finite()),
            "the model's states hold a NaN or an infinity"
        );
        directions.extend(aggregate::direction(&of_row, components));
    }
    Ok(Tensor::from_vec(directions, (rows, layers, width), &Device::Cpu)?
        .transpose(0, 1)?
        .contiguous()?)
}

/// Sets a share of the patches to the picture's mean colour, and keeps each layer's output.
struct Watch {
    masked: f64,
    seed: u64,
    states: Mutex<Vec<Tensor>>,
}

impl TowerHook for Watch {
    fn patches(&self, patches: Tensor) -> candle_core::Result<Tensor> {
        let count = patches.dim(0)?;
        let mut rng = ChaCha8Rng::seed_from_u64(self.seed);
        let pixels = patches.reshape((count, (), 3))?;
        let mean = pixels.mean_keepdim(1)?.mean_keepdim(0)?.broadcast_as((1, pixels.dim(1)?, 3))?;
        let mut sources = Vec::from_iter(0..count as u32);
        for patch in sample(&mut rng, count, (self.masked * count as f64) as usize) {
            sources[patch] = count as u32;
        }
        Tensor::cat(&[pixels, mean], 0)?
            .contiguous()?
            .index_select(&Tensor::new(sources, patches.device())?, 0)?
            .flatten_from(1)
    }

    fn layer(&self, layer: &LayerOutput) -> candle_core::Result<Option<Tensor>> {
        self.states.lock().expect("nothing panics while it is held").push(layer.rows()?);
        Ok(None)
    }
}
