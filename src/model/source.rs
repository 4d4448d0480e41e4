//! What a family's file loads from: a checkpoint, the user's options, and the kernels.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::files::{Archive, Checkpoint, Format, Renames, Weights};
use super::layers::TRANSFORMERS_NAMES;
use super::vision::VitConfig;
use super::{Options, decoder, stand_in};
use crate::kernels::{Bits, Kernels};
use crate::prompt::{ChatTemplate, SpecialTokens, Vocabulary};
use crate::storage::files::{read_json, read_with};

pub struct Source<'a> {
    pub checkpoint: Checkpoint,
    pub options: &'a Options,
    pub config: Value,
    /// How the checkpoint is quantised, if it is.
    format: Option<Format>,
    kernels: Arc<dyn Kernels>,
}

impl<'a> Source<'a> {
    pub fn open(options: &'a Options, kernels: Arc<dyn Kernels>) -> Result<Self> {
        let checkpoint = Checkpoint::open(&options.name, options.revision.as_deref())?;
        let config = checkpoint.config()?;
        Ok(Self { format: Format::of(&config)?, config, checkpoint, options, kernels })
    }

    pub fn rounding(&self) -> Option<Bits> {
        self.options.precision.rounding(self.format.is_some())
    }

    /// The object at a JSON pointer of the config. `defaults` fill in the keys that it leaves out
    /// or sets to null.
    pub fn section<T: DeserializeOwned>(&self, pointer: &str, mut defaults: Value) -> Result<T> {
        let section = self.config.pointer(pointer).and_then(Value::as_object);
        let section = section.with_context(|| format!("its config.json has no {pointer}"))?;
        for (key, value) in section.iter().filter(|(_, value)| !value.is_null()) {
            defaults[key] = value.clone();
        }
        serde_path_to_error::deserialize(defaults)
            .with_context(|| format!("cannot read config.json{pointer}"))
    }

    /// This is the large download, so a family reads and checks everything else first.
    pub fn weights(&self, text: &decoder::Config, renames: &Renames) -> Result<Weights> {
        text.check()?;
        let (archives, renames, format) = if self.options.random_weights {
            (vec![Archive::of_noise(stand_in::tensors(&self.config, text)?)], Vec::new(), None)
        } else {
            let files = self.checkpoint.weight_files()?;
            let archives = files.iter().map(|file| Archive::open(file)).collect::<Result<_>>()?;
            let renames = [renames, &TRANSFORMERS_NAMES, &VitConfig::RENAMES].concat();
            (archives, renames, self.format.clone())
        };
        let weights =
            Weights::new(archives, &renames, format, self.rounding(), self.kernels.clone());
        if let Some(check) = &self.options.check_size {
            check(weights.bytes())?;
        }
        Ok(weights)
    }

    /// The image processor's settings.
    pub fn image_config<T: DeserializeOwned>(&self) -> Result<T> {
        let config = match self.options.random_weights {
            true => stand_in::image_config(&self.config),
            false => self.checkpoint.image_config()?,
        };
        T::deserialize(config).context("cannot read its image settings")
    }

    /// From `tokenizer.json`. The tokenizer's own end token ends a turn too, and so do those of
    /// `generation_config.json`.
    pub fn vocabulary(&self, placeholder: &str, turn_ends: &[&str]) -> Result<Vocabulary> {
        if self.options.random_weights {
            return Vocabulary::stand_in(placeholder, stand_in::vocabulary_size(&self.config));
        }
        let config: Value = self.checkpoint.json("tokenizer_config.json")?;
        let token = |key: &str| config[key].as_str().or(config[key]["content"].as_str());
        let end = token("eos_token").context("tokenizer_config.json has no `eos_token`")?;
        let specials = SpecialTokens {
            placeholder,
            start: token("bos_token"),
            turn_ends: &[&[end], turn_ends].concat(),
        };
        let vocabulary = Vocabulary::from_tokenizer(
            &self.checkpoint.file("tokenizer.json")?,
            specials,
            config["add_bos_token"].as_bool(),
        )?;
        // A fault in that file is reported where its sampling is read.
        let generation =
            super::generation_config(&self.options.name, self.options.revision.as_deref());
        let ends = match generation.unwrap_or_default().get("eos_token_id") {
            Some(Value::Array(several)) => several.clone(),
            one => Vec::from_iter(one.cloned()),
        };
        Ok(vocabulary.with_turn_ends(ends.iter().filter_map(|id| id.as_u64()?.try_into().ok())))
    }

    /// The user's template, or else `ours`, or else the checkpoint's. A family passes `ours` if its
    /// checkpoints keep their prompt in Python code.
    pub fn template(&self, vocabulary: &Vocabulary, ours: Option<&str>) -> Result<ChatTemplate> {
        let source = match (&self.options.chat_template, ours) {
            (Some(path), _) => read_template(path)?,
            _ if self.options.random_weights => {
                stand_in::template(&vocabulary.text(vocabulary.placeholder))
            }
            (None, Some(ours)) => ours.into(),
            (None, None) => {
                // In the order that transformers prefers them.
                let of_template =
                    self.checkpoint.first_of(&["chat_template.json", "chat_template.jinja"])?;
                read_template(
                    &of_template
                        .map_or_else(|| self.checkpoint.file("tokenizer_config.json"), Ok)?,
                )?
            }
        };
        ChatTemplate::new(&source, &vocabulary.start_text(), &vocabulary.end_text())
    }
}

fn read_template(path: &Path) -> Result<String> {
    if path.extension().is_some_and(|extension| extension == "json") {
        let source = read_json::<Value>(path)?["chat_template"].as_str().map(String::from);
        return source.with_context(|| {
            format!("{} has no chat template. Give one with --chat-template", path.display())
        });
    }
    read_with(path, |source| Ok(source.into()))
}
