//! The direction files and presets that a server has loaded, by name.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};

use super::directions::FINGERPRINT;
use super::{Directions, Layers, Settings, Shift};
use crate::model::Identity;

macro_rules! built_in {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!("../../directions/", $name, ".safetensors")))),*]
    };
}

/// A model's first file is its default.
const BUILT_IN: [(&str, &[u8]); 4] =
    built_in!("smolvlm-500m-fitted", "smolvlm-500m", "smolvlm-256m", "smolvlm2-500m-fitted");

/// Reads a file, or the built-in one that has this name.
pub fn open(path: &Path) -> Result<Directions> {
    match BUILT_IN.iter().find(|(name, _)| path == Path::new(name) && !path.is_file()) {
        Some((_, bytes)) => Directions::parse(bytes),
        None => Directions::read(path),
    }
}

#[derive(Default)]
pub struct Library {
    /// Each at its stored strengths. The first is the default.
    files: Vec<Shift>,
    /// `None` for one that shifts nothing.
    presets: BTreeMap<String, Option<Shift>>,
}

#[derive(Debug, thiserror::Error)]
pub enum SteeringError {
    #[error(
        "this server has no directions for its model, so it cannot steer. Make some with \
         `pti fit` or `pti extract`, and load them with --directions"
    )]
    NoDirections,
    #[error("there are no directions named `{name}`. The loaded ones are: {known}")]
    UnknownName { name: String, known: String },
    #[error("`layers` must be the first and the last, from 0 to {last}")]
    Layers { last: usize },
}

impl Library {
    /// In `MODEL:off` this stands where a file's name would.
    pub const OFF: &str = "off";

    /// The file that `pti eval --url` takes for its control.
    pub const RANDOM: &str = "random";

    /// Loads files and folders of files. With none, it takes the model's built-in directions.
    pub fn load(paths: &[PathBuf], model: &Identity) -> Result<Self> {
        let mut library = Self::default();
        if paths.is_empty() {
            for (name, bytes) in BUILT_IN {
                let directions = Directions::parse(bytes)?;
                if directions.shape == model.shape && made_with(&directions, model) {
                    library.push(name, directions);
                }
            }
        }
        for path in paths {
            match path.is_dir() {
                true => library.add_folder(path, model)?,
                false => library.add(path, open(path)?, model)?,
            }
        }
        Ok(library)
    }

    /// A folder may serve several models, so files of another shape are passed over.
    fn add_folder(&mut self, folder: &Path, model: &Identity) -> Result<()> {
        let mut files = crate::files::list(folder)?;
        files.retain(|file| file.extension().is_some_and(|extension| extension == "safetensors"));
        // The control must not become the default because of its name.
        files.sort_by_key(|file| file.file_stem().is_some_and(|stem| stem == Self::RANDOM));
        let before = self.files.len();
        for file in files {
            match Directions::read(&file)? {
                directions if directions.shape == model.shape => {
                    self.add(&file, directions, model)?
                }
                other => tracing::warn!("skipping {}: it is for {}", file.display(), other.shape),
            }
        }
        ensure!(
            self.files.len() > before,
            "{} has no directions for {}",
            folder.display(),
            model.shape
        );
        Ok(())
    }

    fn add(&mut self, path: &Path, directions: Directions, model: &Identity) -> Result<()> {
        let file = path.display();
        let name = path.file_stem().unwrap_or_default().to_string_lossy();
        if directions.shape != model.shape {
            bail!("{file} is for {}, and the model has {}", directions.shape, model.shape);
        }
        if self.aliases().any(|taken| taken == name) {
            bail!("{file} needs another name, because `{name}` is taken");
        }
        if !made_with(&directions, model) {
            tracing::warn!("{file} was made with another model, {}", directions.model);
        }
        self.push(&name, directions);
        Ok(())
    }

    fn push(&mut self, name: &str, directions: Directions) {
        self.files.push(Shift::stored(name.into(), directions));
    }

    pub fn add_preset(&mut self, name: &str, settings: Option<&Settings>) -> Result<()> {
        ensure!(
            self.aliases().all(|taken| taken != name),
            "the preset `{name}` needs another name, because that is taken"
        );
        let shift = self.shift_if_any(settings);
        let shift = shift.with_context(|| format!("cannot use the preset `{name}`"))?;
        self.presets.insert(name.into(), shift);
        Ok(())
    }

    /// What may follow the colon of the model's name.
    pub fn aliases(&self) -> impl Iterator<Item = &str> {
        [Self::OFF]
            .into_iter()
            .chain(self.file_names())
            .chain(self.presets.keys().map(String::as_str))
    }

    fn file_names(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(|file| file.name.as_str())
    }

    /// The default directions at their stored strengths, if there are any.
    pub fn default_shift(&self) -> Option<Shift> {
        self.files.first().cloned()
    }

    /// The name of the first file that is as wanted.
    pub fn find(&self, is_wanted: impl Fn(&Directions) -> bool) -> Option<&str> {
        self.files.iter().find(|file| is_wanted(&file.directions)).map(|file| &*file.name)
    }

    /// Whether a request for this alias is unshifted, unless its `pti` says otherwise.
    pub fn is_off(&self, alias: &str) -> bool {
        alias == Self::OFF || self.presets.get(alias).is_some_and(Option::is_none)
    }

    /// For a preset or an arm. One that sets nothing needs no directions, like a request with no `pti`.
    pub fn shift_if_any(
        &self,
        settings: Option<&Settings>,
    ) -> Result<Option<Shift>, SteeringError> {
        match settings {
            None => Ok(None),
            Some(settings) if *settings == Settings::default() => Ok(self.default_shift()),
            Some(settings) => self.shift(None, settings).map(Some),
        }
    }

    /// Applies `settings` over the file that they name, or else over what `alias` stands for.
    pub fn shift(&self, alias: Option<&str>, settings: &Settings) -> Result<Shift, SteeringError> {
        let default = self.files.first().ok_or(SteeringError::NoDirections)?;
        let file = |name: &str| self.files.iter().find(|file| file.name == name);
        let base = match &settings.directions {
            Some(name) => file(name).ok_or_else(|| {
                let known = self.file_names().collect::<Vec<_>>().join(", ");
                SteeringError::UnknownName { name: name.clone(), known }
            })?,
            None => alias
                .and_then(|name| self.presets.get(name).and_then(Option::as_ref).or(file(name)))
                .unwrap_or(default),
        };
        let mut shift = base.at(settings.over(base.strengths));
        if let Some(Layers(first, last)) = settings.layers {
            // Not the base's own, since a preset's may be zero in these layers.
            let whole = &file(&base.name).expect("a preset has a file's name").directions;
            if first > last || last >= whole.shape.layers {
                return Err(SteeringError::Layers { last: whole.shape.layers - 1 });
            }
            shift.layers = settings.layers;
            shift.directions = whole.only_layers(&(first..=last)).into();
        }
        Ok(shift)
    }
}

fn made_with(directions: &Directions, model: &Identity) -> bool {
    directions.model.eq_ignore_ascii_case(&model.name)
        || directions.provenance.get(FINGERPRINT) == Some(&model.fingerprint)
}
