//! Makes directions from labelled photos, by contrasting the cache with and without the objects.

pub mod aggregate;
mod photos;
mod words;

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use image::{Rgb, RgbImage};

use super::directions::{FINGERPRINT, PHOTOS};
use super::{Directions, Strengths};
use crate::kernels::Part;
use crate::labels::{Objects, Photo};
use crate::model::Model;
use crate::prompt::unpack_picture;
use crate::prompt::{Detail, Message, Picture, Prompt, Prompter};
use crate::storage::files::digest;
pub use photos::check_photos;

const QUESTION: &str = "Describe this image in detail.";

/// Keys and values, each `[layers, kv_heads, head_dim]`.
type Reading = [Tensor; 2];

pub struct Extractor<'a> {
    model: &'a Model,
    prompter: &'a Prompter,
    detail: Detail,
    photos: Vec<String>,
    image_differences: Vec<Reading>,
    text_differences: Vec<Reading>,
}

impl<'a> Extractor<'a> {
    pub fn new(model: &'a Model, prompter: &'a Prompter, detail: Detail) -> Self {
        Self {
            model,
            prompter,
            detail,
            photos: Vec::new(),
            image_differences: Vec::new(),
            text_differences: Vec::new(),
        }
    }

    /// `names` are the words that the text directions contrast.
    pub fn add(&mut self, photo: &Photo, names: &Objects, prefers_boxes: bool) -> Result<()> {
        let mut add = || {
            let bytes = std::fs::read(&photo.path)?;
            let pixels = unpack_picture(&bytes)?;
            let mask = photo.covered(pixels.dimensions(), prefers_boxes)?;
            self.photos.push(digest(&bytes));
            self.image_differences.push(self.image_difference(&pixels, &mask)?);
            if let Some(questions) = words::contrast(&photo.captions, names) {
                self.text_differences.push(self.text_difference(&pixels, questions)?);
            }
            anyhow::Ok(())
        };
        add().with_context(|| format!("cannot use {}", photo.path.display()))
    }

    /// How many photos had a caption that names an object.
    pub fn text_samples(&self) -> usize {
        self.text_differences.len()
    }

    pub fn finish(
        self,
        components: usize,
        strengths: Strengths,
        mut provenance: BTreeMap<String, String>,
    ) -> Result<Directions> {
        let identity = &self.model.identity;
        let shape = self.model.identity.shape;
        let direction = |differences: &[Reading], part: Part| {
            if differences.is_empty() {
                return Ok(vec![0.0; shape.dims().iter().product()]);
            }
            let samples: Vec<_> = differences.iter().map(|both| &both[part as usize]).collect();
            let layers = Tensor::stack(&samples, 1)?.flatten_from(2)?.to_vec3::<f32>()?;
            let finite = layers.iter().flatten().flatten().all(|x| x.is_finite());
            ensure!(finite, "the model's cache holds a NaN or an infinity");
            Ok(layers.iter().flat_map(|rows| aggregate::direction(rows, components)).collect())
        };
        let image = &self.image_differences;
        let text = &self.text_differences;
        provenance.extend([
            (FINGERPRINT.into(), identity.fingerprint.to_string()),
            (PHOTOS.into(), self.photos.join(" ")),
            ("components".into(), components.to_string()),
            ("samples".into(), image.len().to_string()),
            ("text_samples".into(), text.len().to_string()),
            ("detail".into(), format!("{:?}", self.detail).to_lowercase()),
            ("dtype".into(), self.model.dtype_name.into()),
        ]);
        let vectors = [
            direction(image, Part::Key)?,
            direction(image, Part::Value)?,
            direction(text, Part::Key)?,
            direction(text, Part::Value)?,
        ]
        .map(Vec::into);
        let model = identity.name.clone();
        Ok(Directions { shape, vectors, is_fitted: false, strengths, model, provenance })
    }

    /// The objects alone, less the background alone, averaged over the image positions.
    fn image_difference(&self, pixels: &RgbImage, mask: &[bool]) -> Result<Reading> {
        let reading = |show_objects: bool| {
            let mut pixels = pixels.clone();
            for (pixel, _) in pixels.pixels_mut().zip(mask).filter(|&(_, &is)| is != show_objects) {
                *pixel = Rgb([0; 3]);
            }
            let prompt = self.prompt(pixels, QUESTION)?;
            self.read(&prompt, &self.model.encode_all(&prompt)?, prompt.image_positions())
        };
        subtract(reading(true)?, reading(false)?)
    }

    /// One question less the other, about the whole photo, at the last position of the stem.
    fn text_difference(&self, pixels: &RgbImage, [with, without]: [String; 2]) -> Result<Reading> {
        let with = self.prompt(pixels.clone(), &with)?;
        let without = self.prompt(pixels.clone(), &without)?;
        let tiles = self.model.encode_all(&with)?;
        let reading = |prompt: &Prompt| self.read(prompt, &tiles, [prompt.stem_len() - 1]);
        subtract(reading(&with)?, reading(&without)?)
    }

    fn prompt(&self, pixels: RgbImage, question: &str) -> Result<Prompt> {
        Ok(self.prompter.prepare(&[Message::about(
            Picture::Pixels(pixels),
            self.detail,
            question,
        )])?)
    }

    /// Prefills the stem, and averages the cache over `positions`.
    fn read(
        &self,
        prompt: &Prompt,
        tiles: &[Tensor],
        positions: impl IntoIterator<Item = usize>,
    ) -> Result<Reading> {
        let slots: Vec<u32> = positions.into_iter().map(|position| position as u32).collect();
        let cache = self.model.cache_stem(prompt, tiles)?.kv;
        Ok([cache.read(Part::Key, &slots)?.mean(1)?, cache.read(Part::Value, &slots)?.mean(1)?])
    }
}

fn subtract([keys, values]: Reading, [other_keys, other_values]: Reading) -> Result<Reading> {
    Ok([(keys - other_keys)?, (values - other_values)?])
}
