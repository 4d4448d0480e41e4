//! Reads COCO's instance and caption files.

use std::collections::{HashMap, HashSet};
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;

use super::{Id, Labels, Object, Photo, Region, category_name};
use crate::storage::files::read_json;

#[derive(Deserialize)]
struct File<A> {
    #[serde(default)]
    images: Vec<Image>,
    annotations: Vec<A>,
    #[serde(default)]
    categories: Vec<Category>,
    #[serde(default)]
    info: Value,
}

/// Some tools write numbers as text.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "Value")]
struct Number(f64);

impl TryFrom<Value> for Number {
    type Error = &'static str;

    fn try_from(value: Value) -> Result<Self, Self::Error> {
        let number = value.as_f64().or_else(|| value.as_str()?.trim().parse().ok());
        number
            .filter(|number| number.is_finite())
            .map(Self)
            .ok_or("a size or a box must be of numbers")
    }
}

#[derive(Deserialize)]
struct Image {
    id: Id,
    file_name: String,
    width: Option<Number>,
    height: Option<Number>,
}

impl Image {
    /// Files from Windows have backslashes in their paths.
    fn path(&self) -> PathBuf {
        self.file_name.replace('\\', "/").into()
    }

    /// The file's name, without its folders.
    fn name(&self) -> OsString {
        self.path().file_name().unwrap_or_default().into()
    }

    fn size(&self) -> Option<(u32, u32)> {
        Some((self.width?.0 as u32, self.height?.0 as u32))
    }
}

#[derive(Deserialize)]
struct Category {
    id: Id,
    name: String,
    #[serde(default)]
    supercategory: Value,
}

#[derive(Deserialize)]
struct Instance {
    image_id: Id,
    category_id: Option<Id>,
    segmentation: Option<Box<RawValue>>,
    bbox: Option<Vec<Number>>,
}

#[derive(Deserialize)]
struct Caption {
    image_id: Id,
    caption: String,
}

impl Labels {
    /// The photos keep the order of the file.
    pub fn from_coco(folder: &Path, instances: &Path) -> Result<Self> {
        let File::<Instance> { images, annotations, categories, info } = read_json(instances)?;
        ensure!(!images.is_empty(), "{} lists no `images`", instances.display());
        check_ids(instances, "photos", images.iter().map(|image| (&image.id, &image.file_name)))?;
        // Merged files repeat their categories, which does no harm where the names agree.
        let distinct = HashSet::<_>::from_iter(
            categories.iter().map(|category| (&category.id, &category.name)),
        );
        check_ids(instances, "categories", distinct.into_iter())?;
        let indexes: HashMap<_, _> =
            categories.iter().map(|category| &category.id).zip(0..).collect();
        let names = class_names(&categories, &annotations);
        let mut objects = HashMap::<Id, Vec<Object>>::new();
        for Instance { image_id, category_id, segmentation, bbox } in annotations {
            // Data sets with boxes alone write an empty list.
            let mask =
                segmentation.filter(|text| text.get().contains(|c: char| c.is_ascii_digit()));
            objects.entry(image_id).or_default().push(Object {
                category: category_id.and_then(|id| indexes.get(&id).copied()),
                region: Region::Pixels {
                    mask,
                    bounds: bbox
                        .and_then(|sides| <[Number; 4]>::try_from(sides).ok())
                        .map(|sides| sides.map(|side| side.0)),
                },
            });
        }
        let mut photos = Vec::new();
        for (image, path) in images.iter().zip(locate(&images, folder)) {
            let mut objects = objects.remove(&image.id).unwrap_or_default();
            if let Some(size) = image.size().filter(|_| info["contributor"] == "Label Studio") {
                objects.iter_mut().for_each(|object| object.make_polygon_relative(size));
            }
            let id = image.id.0.clone();
            let size = image.size();
            photos.push(Photo { id, path, captions: Vec::new(), objects, size });
        }
        Ok(Self { photos, categories: names })
    }

    /// A photo is found by its file's name where the captions list that, and else by its id.
    pub fn add_captions(&mut self, path: &Path) -> Result<()> {
        let File::<Caption> { images, annotations, .. } = read_json(path)?;
        check_ids(path, "photos", images.iter().map(|image| (&image.id, &image.file_name)))?;
        let ids: HashMap<_, _> = images.iter().map(|image| (image.name(), &image.id.0)).collect();
        let mut texts = HashMap::<String, Vec<String>>::new();
        for Caption { image_id, caption } in annotations {
            texts.entry(image_id.0).or_default().push(caption);
        }
        for photo in &mut self.photos {
            let name = photo.path.file_name().unwrap_or_default();
            let id = ids.get(name).copied().unwrap_or(&photo.id);
            photo.captions = texts.get(id).cloned().unwrap_or_default();
        }
        ensure!(
            self.photos.iter().any(|photo| !photo.captions.is_empty()),
            "{} has no caption of these photos",
            path.display()
        );
        Ok(())
    }
}

impl Object {
    /// Label Studio stretches a polygon over the stored size, even where the photo is shown turned.
    fn make_polygon_relative(&mut self, (width, height): (u32, u32)) {
        let Region::Pixels { mask: Some(mask), .. } = &self.region else { return };
        if let Ok([points]) = serde_json::from_str::<[Vec<f64>; 1]>(mask.get()) {
            let sides = [width, height].map(f64::from).into_iter().cycle();
            self.region =
                Region::Relative(points.iter().zip(sides).map(|(at, side)| at / side).collect());
        }
    }
}

fn check_ids<'a>(
    file: &Path,
    what: &str,
    named: impl Iterator<Item = (&'a Id, &'a String)>,
) -> Result<()> {
    let mut names = HashMap::new();
    for (Id(id), name) in named {
        if let Some(other) = names.insert(id, name) {
            bail!("in {}, two {what} have the id {id}: `{other}` and `{name}`", file.display());
        }
    }
    Ok(())
}

/// Roboflow adds a category over the others, which no object has. Its name is left empty.
fn class_names(categories: &[Category], objects: &[Instance]) -> Vec<String> {
    let used =
        HashSet::<_>::from_iter(objects.iter().filter_map(|object| object.category_id.as_ref()));
    let mut parents = HashSet::new();
    for Category { name, supercategory, .. } in categories {
        parents.extend(supercategory.as_str().filter(|parent| parent != name));
    }
    let name = |Category { id, name, .. }: &Category| {
        let is_root = parents.contains(name.as_str()) && !used.contains(id);
        if is_root { String::new() } else { category_name(name) }
    };
    categories.iter().map(name).collect()
}

/// Exports keep the folders that the photos were once in. So a photo that is not there is looked
/// for by its name alone, unless two have one name.
fn locate(images: &[Image], folder: &Path) -> Vec<PathBuf> {
    let names_differ =
        HashSet::<_>::from_iter(images.iter().map(Image::name)).len() == images.len();
    let find = |image: &Image| {
        let usual = folder.join(image.path());
        let mut places = vec![folder.join(&image.file_name), usual.clone()];
        places.extend(names_differ.then(|| folder.join(image.name())));
        places.into_iter().find(|path| path.exists()).unwrap_or(usual)
    };
    let paths = Vec::from_iter(images.iter().map(find));
    let folder_name = |path: &Path| Some(path.parent()?.file_name()?.to_owned());
    let has_moved = |(image, path): &(&Image, &PathBuf)| {
        folder_name(&image.path()).is_some_and(|named| Some(named) != folder_name(path))
    };
    if let Some((image, path)) = images.iter().zip(&paths).find(has_moved) {
        let named = &image.file_name;
        let found = path.display();
        tracing::warn!("photos are found by their names alone: `{named}` is taken to be {found}");
    }
    paths
}
