//! The direction files that a server has loaded, by name.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};

use super::directions::FINGERPRINT;
use super::{Directions, Layers, Settings, Shift};
use crate::model::Identity;

macro_rules! built_in {
    ($($name:literal),*) => {
        [$(($name, include_bytes!(concat!("../../directions/", $name, ".safetensors")))),*]
    };
}

/// A model's first file is its default. Stored runs and fits name these, so none is replaced.
const BUILT_IN: [(&str, &[u8]); 6] = built_in!(
    "smolvlm-500m-fitted-2",
    "smolvlm-500m-fitted",
    "smolvlm-500m",
    "smolvlm-256m-fitted",
    "smolvlm-256m",
    "smolvlm2-500m-fitted"
);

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
        let mut files = crate::storage::files::list(folder)?;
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
        if name == Self::OFF || self.names().any(|taken| taken == name) {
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

    pub fn files(&self) -> &[Shift] {
        &self.files
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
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

    /// Applies `settings` to the file that they name, or else to the default one.
    pub fn shift(&self, settings: &Settings) -> Result<Shift, SteeringError> {
        let default = self.files.first().ok_or(SteeringError::NoDirections)?;
        let file = match &settings.directions {
            Some(name) => self.files.iter().find(|file| file.name == *name).ok_or_else(|| {
                let known = self.names().collect::<Vec<_>>().join(", ");
                SteeringError::UnknownName { name: name.clone(), known }
            })?,
            None => default,
        };
        let mut shift = file.at(settings.strengths(file.strengths));
        if let Some(Layers(first, last)) = settings.layers {
            let count = file.directions.shape.layers;
            if first > last || last >= count {
                return Err(SteeringError::Layers { last: count - 1 });
            }
            shift.layers = settings.layers;
            shift.directions = file.directions.only_layers(&(first..=last)).into();
        }
        Ok(shift)
    }
}

fn made_with(directions: &Directions, model: &Identity) -> bool {
    directions.model.eq_ignore_ascii_case(&model.name)
        || directions
            .provenance
            .get(FINGERPRINT)
            .is_some_and(|stored| model.fingerprint.matches(stored))
}
