//! Reads YOLO's labels: for each photo, a text file of the same name with a line for each object.

mod dataset;
mod lines;
mod names;

use std::collections::{BTreeMap, HashMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use image::ImageFormat;

use super::{Labels, Photo};
use crate::storage::files::{has_extension, list, read_lines};
use dataset::Dataset;
use lines::{Line, Shape};

/// How deep to search for photos. `images/train` is two folders down, so this leaves room to spare.
const DEEPEST_FOLDER: usize = 4;

/// A photo, and where its labels would be.
struct Pair {
    photo: PathBuf,
    labels: PathBuf,
}

impl Labels {
    /// `labels` is a folder, or a `data.yaml`, which can also say where the photos are.
    pub fn from_yolo(images: Option<&Path>, labels: &Path, names: Option<&Path>) -> Result<Self> {
        let yaml = [names, Some(labels)].into_iter().flatten().find(|path| is_yaml(path));
        let dataset = yaml.map(Dataset::read).transpose()?.unwrap_or_default();
        let pairs = match (images, is_yaml(labels)) {
            (Some(images), false) => pairs_under(images, labels)?,
            (Some(images), true) => photos_under(images, 0)?.into_iter().map(Pair::usual).collect(),
            (None, true) => dataset.photos()?.into_iter().map(Pair::usual).collect(),
            (None, false) => anyhow::bail!("a folder of --labels needs --images"),
        };
        let categories = match names.filter(|path| !is_yaml(path)) {
            Some(path) => names::read(path)?,
            None => dataset.names,
        };
        let pairs = in_labelled_folders(in_any_case(pairs));
        let read = |pair: &Pair| match pair.labels.exists() {
            true => read_lines(&pair.labels, |text| Line::parse(text, categories.len())),
            false => Ok(Vec::new()),
        };
        let lines = pairs.iter().map(read).collect::<Result<Vec<_>>>()?;
        ensure!(
            lines.iter().any(|of_file| !of_file.is_empty()),
            "{} has no labels for the photos in {}",
            labels.display(),
            images.unwrap_or(labels).display()
        );
        check_mostly_labelled(&pairs)?;
        let shape = match dataset.has_keypoints {
            true => Shape::BoxAndKeypoints,
            false => Shape::of(&Vec::from_iter(lines.iter().flatten()), yaml.is_some()),
        };
        let photo = |((id, pair), lines): ((_, Pair), Vec<Line>)| Photo {
            id,
            path: pair.photo,
            captions: Vec::new(),
            objects: lines.into_iter().map(|line| line.object(shape)).collect(),
            size: None,
        };
        let photos = ids(&pairs).into_iter().zip(pairs).zip(lines).map(photo).collect();
        Ok(Self { photos, categories })
    }
}

impl Pair {
    /// Ultralytics' rule: the last folder named `images` has a twin named `labels`.
    fn usual(photo: PathBuf) -> Self {
        Self { labels: in_twin_folder(&photo).with_extension("txt"), photo }
    }
}

fn in_twin_folder(photo: &Path) -> PathBuf {
    let mut parts = Vec::from_iter(photo);
    if let Some(folder) = parts.iter_mut().rfind(|part| **part == "images") {
        *folder = "labels".as_ref();
    }
    parts.into_iter().collect()
}

fn is_yaml(path: &Path) -> bool {
    has_extension(path, "yaml") || has_extension(path, "yml")
}

/// The two folders have the same subfolders, or else each subfolder has `images` and `labels`.
fn pairs_under(images: &Path, labels: &Path) -> Result<Vec<Pair>> {
    list(labels)?;
    let pair = |photo: PathBuf| {
        let inner = photo.strip_prefix(images).unwrap_or(&photo).with_extension("txt");
        let [mirrored, twin] = [labels.join(&inner), labels.join(in_twin_folder(&inner))];
        let has_twin = twin.parent().is_some_and(Path::is_dir);
        Pair { labels: if has_twin && !mirrored.exists() { twin } else { mirrored }, photo }
    };
    Ok(photos_under(images, 0)?.into_iter().map(pair).collect())
}

/// The photos in the folder and under its subfolders, such as `train` and `val`.
fn photos_under(folder: &Path, depth: usize) -> Result<Vec<PathBuf>> {
    let mut entries = list(folder)?;
    entries
        .retain(|path| !path.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b"."));
    let (mut photos, others): (Vec<_>, Vec<_>) =
        entries.into_iter().partition(|path| ImageFormat::from_path(path).is_ok());
    if depth < DEEPEST_FOLDER {
        for inner in others.iter().filter(|path| path.is_dir()) {
            photos.extend(photos_under(inner, depth + 1)?);
        }
    }
    Ok(photos)
}

/// Windows and macOS take `A.TXT` for `a.txt`, so a data set from there may have either.
fn in_any_case(mut pairs: Vec<Pair>) -> Vec<Pair> {
    let lower = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let mut folders = HashMap::<PathBuf, HashMap<String, PathBuf>>::new();
    for Pair { labels, .. } in pairs.iter_mut().filter(|pair| !pair.labels.exists()) {
        let files = folders.entry(labels.with_file_name(".")).or_insert_with_key(|folder| {
            list(folder).unwrap_or_default().into_iter().map(|file| (lower(&file), file)).collect()
        });
        if let Some(file) = files.get(&lower(labels)) {
            labels.clone_from(file);
        }
    }
    pairs
}

/// A photo with no label file has no objects. But a folder with no label files at all, such as
/// `test`, is unlabelled, so its photos are left out.
fn in_labelled_folders(mut pairs: Vec<Pair>) -> Vec<Pair> {
    let folder = |pair: &Pair| pair.photo.parent().map(Path::to_owned);
    let labelled = pairs.iter().filter(|pair| pair.labels.exists());
    let labelled = HashSet::<_>::from_iter(labelled.map(folder));
    let before = pairs.len();
    pairs.retain(|pair| labelled.contains(&folder(pair)));
    if !pairs.is_empty() && pairs.len() < before {
        tracing::warn!(
            "leaving out {} photos in folders that have no labels",
            before - pairs.len()
        );
    }
    pairs
}

/// A few photos with no labels are backgrounds. Many are labels that were lost, or never made.
fn check_mostly_labelled(pairs: &[Pair]) -> Result<()> {
    let mut folders = BTreeMap::<_, Vec<&Pair>>::new();
    pairs.iter().for_each(|pair| folders.entry(pair.photo.parent()).or_default().push(pair));
    for pairs in folders.values() {
        let missing = Vec::from_iter(pairs.iter().filter(|pair| !pair.labels.exists()));
        ensure!(
            2 * missing.len() <= pairs.len(),
            "{} of a folder's {} photos have no labels, such as {}. If they show no object, give each an empty file",
            missing.len(),
            pairs.len(),
            missing[0].labels.display()
        );
    }
    Ok(())
}

/// Each photo's name without its suffix, or where two of those are the same, its whole path.
fn ids(pairs: &[Pair]) -> Vec<String> {
    let stem = |pair: &Pair| pair.photo.file_stem().unwrap_or_default().to_string_lossy().into();
    let stems: Vec<String> = pairs.iter().map(stem).collect();
    match HashSet::<_>::from_iter(&stems).len() == stems.len() {
        true => stems,
        false => pairs.iter().map(|pair| pair.photo.display().to_string()).collect(),
    }
}
