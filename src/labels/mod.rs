//! Labelled photos, in COCO's form or YOLO's, and the words that name their objects.

mod coco;
mod mask;
mod nouns;
mod objects;
mod yolo;

use std::collections::HashSet;
use std::fmt;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::value::RawValue;

use mask::{Mask, Segmentation};
pub use nouns::{is_plural, is_vague, plural, shows_number};
pub use objects::Objects;

/// Enough for a user to see whether their names were read rightly.
const CLASSES_SHOWN: usize = 5;

pub struct Labels {
    pub photos: Vec<Photo>,
    /// In lower case, with spaces or hyphens between words. An empty name stands for no class.
    pub categories: Vec<String>,
}

pub struct Photo {
    pub id: String,
    pub path: PathBuf,
    pub captions: Vec<String>,
    pub objects: Vec<Object>,
    /// Its width and height according to the labels, if they give them.
    size: Option<(u32, u32)>,
}

pub struct Object {
    /// Its index among the categories, if the labels name it.
    pub category: Option<usize>,
    region: Region,
}

enum Region {
    /// The mask stays unparsed until it is used, since all of COCO's would take most of a gigabyte.
    Pixels { mask: Option<Box<RawValue>>, bounds: Option<[f64; 4]> },
    /// A polygon, `x, y, x, y, …`, in shares of the photo's width and height.
    Relative(Vec<f64>),
    /// A line of YOLO's that may be a polygon or a pose.
    Unclear,
}

/// Files give ids as numbers or as text.
#[derive(Clone, Deserialize, PartialEq, Eq, Hash)]
#[serde(try_from = "serde_json::Value")]
pub struct Id(pub String);

impl TryFrom<serde_json::Value> for Id {
    type Error = &'static str;

    fn try_from(value: serde_json::Value) -> Result<Self, Self::Error> {
        match value {
            serde_json::Value::String(text) => Ok(Self(text)),
            // Pandas writes 5 as 5.0.
            serde_json::Value::Number(number) => {
                let text = number.to_string();
                Ok(Self(text.strip_suffix(".0").unwrap_or(&text).into()))
            }
            _ => Err("an id must be a number or text"),
        }
    }
}

/// How Pascal VOC and Darknet spell some of COCO's objects.
const VOC_NAMES: [(&str, &str); 6] = [
    ("aeroplane", "airplane"),
    ("diningtable", "dining table"),
    ("motorbike", "motorcycle"),
    ("pottedplant", "potted plant"),
    ("sofa", "couch"),
    ("tvmonitor", "tv"),
];

fn category_name(given: &str) -> String {
    // `TrafficLight` becomes `traffic-light`.
    let mut name = String::new();
    for (letter, before) in given.chars().zip([' '].into_iter().chain(given.chars())) {
        name.extend((before.is_lowercase() && letter.is_uppercase()).then_some('-'));
        name.extend(letter.to_lowercase());
    }
    let name = Vec::from_iter(name.replace('_', " ").split_whitespace()).join(" ");
    let voc = VOC_NAMES.iter().find(|(known, _)| *known == name.replace('-', ""));
    voc.map_or(name, |(_, coco)| (*coco).into())
}

fn rectangle([left, top, width, height]: [f64; 4]) -> Vec<f64> {
    let right = left + width;
    let bottom = top + height;
    vec![left, top, right, top, right, bottom, left, bottom]
}

fn bounding_box(outline: &[f64]) -> Vec<f64> {
    let [(left, right), (top, bottom)] = [0, 1].map(|axis| {
        outline
            .iter()
            .skip(axis)
            .step_by(2)
            .fold((f64::MAX, f64::MIN), |(low, high), &x| (low.min(x), high.max(x)))
    });
    vec![left, top, right, top, right, bottom, left, bottom]
}

impl fmt::Display for Labels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let named =
            || self.categories.iter().map(String::as_str).filter(|category| !category.is_empty());
        let classes = HashSet::<_>::from_iter(named()).len();
        let objects: usize = self.photos.iter().map(|photo| photo.objects.len()).sum();
        write!(f, "{} photos, {classes} classes and {objects} objects", self.photos.len())?;
        match Vec::from_iter(named().take(CLASSES_SHOWN)) {
            first if first.is_empty() => Ok(()),
            first => write!(f, ". The first classes are {first:?}"),
        }
    }
}

impl Photo {
    /// Whether its labels give the size that it had before it was turned upright.
    pub fn is_rotated(&self, (width, height): (u32, u32)) -> bool {
        width != height && self.size == Some((height, width))
    }

    fn boxes_fit(&self, (width, height): (u32, u32)) -> bool {
        self.objects.iter().all(|object| match object.region {
            Region::Pixels { bounds: Some([left, top, across, down]), .. } => {
                left + across <= f64::from(width + 1) && top + down <= f64::from(height + 1)
            }
            _ => true,
        })
    }

    pub fn has_regions(&self) -> bool {
        self.objects
            .iter()
            .any(|object| !matches!(object.region, Region::Pixels { mask: None, bounds: None }))
    }

    /// For each pixel, row by row, whether an object covers it. One with no mask covers its box.
    pub fn covered(&self, size: (u32, u32), prefers_boxes: bool) -> Result<Vec<bool>> {
        let labelled = self.size.unwrap_or(size);
        // Label Studio gives the stored size, but its boxes are on the upright photo.
        ensure!(
            size == labelled || self.is_rotated(size) && self.boxes_fit(size),
            "it is {} x {}, and its labels say {} x {}",
            size.0,
            size.1,
            labelled.0,
            labelled.1
        );
        let mut all = Mask::new(size.0 as usize, size.1 as usize);
        for Object { region, .. } in &self.objects {
            let outline = match region {
                Region::Pixels { mask: Some(mask), bounds }
                    if !prefers_boxes || bounds.is_none() =>
                {
                    serde_json::from_str(mask.get()).context("one of its masks is invalid")?
                }
                Region::Pixels { bounds, .. } => {
                    Segmentation::Polygons(Vec::from_iter(bounds.map(rectangle)))
                }
                Region::Unclear => anyhow::bail!(
                    "its labels may be polygons or keypoints. Give --names a data.yaml, with `kpt_shape` if they are keypoints"
                ),
                Region::Relative(points) => {
                    let sides = [size.0, size.1].map(f64::from).into_iter().cycle();
                    let outline =
                        Vec::from_iter(points.iter().zip(sides).map(|(share, side)| share * side));
                    Segmentation::Polygons(vec![if prefers_boxes {
                        bounding_box(&outline)
                    } else {
                        outline
                    }])
                }
            };
            all.add(&outline).context("one of its masks is invalid")?;
        }
        Ok(all.covered)
    }
}
