//! Which photos a command works on, and which it may score directions on without flattering them.

use std::collections::HashSet;

use anyhow::{Context, Result, ensure};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::answering::{Answerer, Arm};
use super::{FEWEST_PHOTOS, Item, by_photo};
use crate::prompt::ImageFile;
use crate::steering::{PHOTOS, TUNING_PHOTOS};
use crate::storage::files::digest;

/// As many as CHAIR is usually scored on.
pub const USUAL_COUNT: usize = 500;

/// Photos drawn at random.
pub struct Drawn {
    /// The questions about them.
    pub items: Vec<Item>,
    /// The questions about each of the other photos.
    spare: Vec<Vec<Item>>,
}

/// The photos to learn or choose on, and those to confirm on.
pub struct Split {
    pub used: Vec<Item>,
    pub held_back: Vec<Item>,
}

/// Reads each photo's header and fills in its digest, so that a missing or unreadable photo is
/// named before the long work starts.
pub fn check(items: &mut [Item]) -> Result<()> {
    for group in by_photo(items) {
        let path = &items[group[0]].photo;
        let read = || {
            let bytes = std::fs::read(path)?;
            let digest = digest(&bytes);
            ImageFile::pages(bytes, ImageFile::MOST_PIXELS)?.try_for_each(|page| page.map(drop))?;
            anyhow::Ok(digest)
        };
        let digest = read().with_context(|| format!("cannot use the photo {}", path.display()))?;
        group.into_iter().for_each(|index| items[index].digest.clone_from(&digest));
    }
    Ok(())
}

/// A larger `count` keeps the earlier draw, so a run can grow.
pub fn draw(items: &[Item], count: usize, seed: u64) -> Result<Drawn> {
    let questions = |photo: Vec<usize>| photo.into_iter().map(|at| items[at].clone()).collect();
    let mut photos: Vec<Vec<Item>> = by_photo(items).into_iter().map(questions).collect();
    photos.shuffle(&mut ChaCha8Rng::seed_from_u64(seed));
    let spare = photos.split_off(count.min(photos.len()));
    let mut items = photos.concat();
    check(&mut items)?;
    Ok(Drawn { items, spare })
}

impl Drawn {
    /// Without the photos that would flatter the arms. Those that `pti tune` chose on are replaced by
    /// spare ones: it draws as `eval` does, so merely dropping them could leave none.
    pub fn unseen_by(self, arms: &[Arm], answerer: &dyn Answerer) -> Result<Vec<Item>> {
        let Self { mut items, spare } = self;
        let chosen_on = behind(arms, answerer, TUNING_PHOTOS)?;
        let drawn = by_photo(&items).len();
        items.retain(|item| !chosen_on.contains(&item.digest));
        let mut missing = drawn - by_photo(&items).len();
        if missing > 0 {
            tracing::warn!("leaving out {missing} photos that the strengths were chosen on");
        }
        let mut spare = spare.into_iter();
        while missing > 0
            && let Some(mut questions) = spare.next()
        {
            check(&mut questions)?;
            if !chosen_on.contains(&questions[0].digest) {
                items.extend(questions);
                missing -= 1;
            }
        }
        ensure!(
            !items.is_empty(),
            "the strengths were chosen on these photos. Score them on others"
        );
        leave_out_made_from(&mut items, arms, answerer)?;
        Ok(items)
    }
}

pub fn leave_out_made_from(
    items: &mut Vec<Item>,
    arms: &[Arm],
    answerer: &dyn Answerer,
) -> Result<()> {
    let made_from = behind(arms, answerer, PHOTOS)?;
    let before = items.len();
    items.retain(|item| !made_from.contains(&item.digest));
    ensure!(!items.is_empty(), "the directions were made from these photos. Score them on others");
    if items.len() < before {
        tracing::warn!(
            "leaving out {} questions about photos that the directions were made from",
            before - items.len()
        );
    }
    Ok(())
}

/// The digests that the arms' directions list under `key`.
pub fn behind(arms: &[Arm], answerer: &dyn Answerer, key: &str) -> Result<HashSet<String>> {
    let lists =
        arms.iter().map(|arm| answerer.photos_behind(arm, key)).collect::<Result<Vec<_>>>()?;
    Ok(lists.into_iter().flatten().collect())
}

/// A photo on both sides of a split would confirm what was merely learned by heart.
pub fn drop_copies(items: &mut Vec<Item>) {
    let mut seen = HashSet::new();
    items.retain(|item| seen.insert(item.digest.clone()));
}

/// Holds back the first `wanted` of the photos, or as many as are not among the `known` digests.
pub fn split(mut items: Vec<Item>, wanted: usize, known: &HashSet<String>) -> Result<Split> {
    let wanted = wanted.max(FEWEST_PHOTOS);
    ensure!(
        items.len().saturating_sub(wanted) >= FEWEST_PHOTOS,
        "it needs {FEWEST_PHOTOS} photos to work on and {wanted} to confirm on, and has {} different ones",
        items.len()
    );
    items.sort_by_key(|item| known.contains(&item.digest));
    let new = items.partition_point(|item| !known.contains(&item.digest));
    ensure!(
        new >= FEWEST_PHOTOS,
        "it needs {FEWEST_PHOTOS} photos to confirm on that the directions have not seen, and has {new}"
    );
    Ok(Split { used: items.split_off(wanted.min(new)), held_back: items })
}
