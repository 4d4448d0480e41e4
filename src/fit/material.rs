//! The pictures that a fit learns from, and those that it is confirmed on.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use crate::eval::benchmarks::Chair;
use crate::eval::photos::{self, Split};
use crate::eval::{FEWEST_PHOTOS, Item};
use crate::prompt::unpack_picture;
use crate::steering::{Directions, PHOTOS};
use crate::storage::{Settings, files};

pub struct Material {
    pub photos: Vec<Item>,
    pub held_back: Vec<Item>,
    /// The user's pictures whose reading must not change.
    pub documents: Vec<PathBuf>,
    /// Weighted directions to go on from, in place of zeros.
    pub start: Option<Directions>,
    pub seed: u64,
}

impl Material {
    /// Every picture is unpacked once, since a damaged one would otherwise end the fit hours from now.
    pub fn new(
        mut items: Vec<Item>,
        held_back: Option<usize>,
        documents: Vec<PathBuf>,
        start: Option<Directions>,
        seed: u64,
    ) -> Result<Self> {
        ensure!(
            start.as_ref().is_none_or(|start| start.is_fitted),
            "--from takes fitted directions, and these are extracted"
        );
        ensure!(
            held_back.is_none_or(|count| count >= FEWEST_PHOTOS),
            "--held-back must be at least {FEWEST_PHOTOS}"
        );
        for path in &documents {
            check_picture(path).with_context(|| format!("cannot use {}", path.display()))?;
        }
        items.retain(|item| {
            let warn = |cause: &_| tracing::warn!("leaving out {}: {cause}", item.photo.display());
            check_picture(&item.photo).inspect_err(warn).is_ok()
        });
        photos::check(&mut items)?;
        photos::drop_copies(&mut items);
        items.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
        let wanted = held_back.unwrap_or((items.len() / 4).min(photos::USUAL_COUNT));
        let known = start.iter().flat_map(|start| start.photos(PHOTOS)).map(String::from);
        let Split { used, held_back } = photos::split(items, wanted, &HashSet::from_iter(known))?;
        Ok(Self { photos: used, held_back, documents, start, seed })
    }

    pub(super) fn settings(&self, labels: Option<&Chair>) -> Result<Settings> {
        let known = |item: &Item| {
            json!([item.digest, item.question, labels.map(|chair| chair.present(item))])
        };
        let known = Value::from_iter(self.photos.iter().map(known)).to_string();
        let mut settings = Settings::new();
        settings.insert("seed".into(), self.seed.into());
        settings.insert("photos, labels or prompt".into(), files::digest(known.as_bytes()).into());
        settings.extend(self.start.as_ref().map(|start| ("from".into(), start.digest().into())));
        if !self.documents.is_empty() {
            settings.insert("left alone".into(), files::digest_of_files(&self.documents)?.into());
        }
        Ok(settings)
    }
}

fn check_picture(path: &Path) -> Result<()> {
    unpack_picture(&std::fs::read(path)?)?;
    Ok(())
}
