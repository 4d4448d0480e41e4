//! The `data.yaml` that Ultralytics and Roboflow describe a data set with.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_norway::Value;

use super::{names, photos_under};
use crate::storage::files::{read_lines, read_with};

#[derive(Default)]
pub struct Dataset {
    pub names: Vec<String>,
    pub has_keypoints: bool,
    file: PathBuf,
    /// Where the splits lie, as it was on the machine that wrote the file.
    root: String,
    /// Each is a folder of photos, or a text file that lists some.
    splits: Vec<String>,
}

impl Dataset {
    pub fn read(file: &Path) -> Result<Self> {
        read_with(file, |text| {
            let yaml: Value = serde_norway::from_str(text)?;
            let entries = |split| match &yaml[split] {
                Value::Sequence(several) => several.iter().filter_map(text_of).collect(),
                one => Vec::from_iter(text_of(one)),
            };
            Ok(Self {
                names: class_names(&yaml["names"])?,
                has_keypoints: !yaml["kpt_shape"].is_null(),
                file: file.into(),
                root: text_of(&yaml["path"]).unwrap_or_default(),
                splits: ["train", "val", "test"].into_iter().flat_map(entries).collect(),
            })
        })
    }

    /// The photos of all the splits, as a set, since small data sets often name one folder for two.
    pub fn photos(&self) -> Result<BTreeSet<PathBuf>> {
        let mut photos = BTreeSet::new();
        for split in &self.splits {
            match self.find(split) {
                Some(folder) if folder.is_dir() => photos.extend(photos_under(&folder, 0)?),
                Some(list) => {
                    let beside = |line: &str| Ok(list.with_file_name(line.replace('\\', "/")));
                    photos.extend(read_lines(&list, beside)?);
                }
                None => {
                    tracing::warn!("{} names `{split}`, which is not there", self.file.display())
                }
            }
        }
        ensure!(!photos.is_empty(), "{} leads to no photos. Give --images", self.file.display());
        Ok(photos)
    }

    /// Data sets get moved, and Roboflow writes `../train` for a folder that lies beside the file.
    fn find(&self, split: &str) -> Option<PathBuf> {
        let root = self.root.replace('\\', "/");
        let split = split.replace('\\', "/");
        let beside = self.file.with_file_name(split.trim_start_matches("../"));
        let under_root = self.file.with_file_name(root).join(split);
        [beside, under_root].into_iter().find(|path| path.exists())
    }
}

fn class_names(names: &Value) -> Result<Vec<String>> {
    let numbered = |(number, name): (Option<usize>, &Value)| number.zip(text_of(name));
    let number = |key: &Value| text_of(key)?.parse().ok();
    let all: Option<_> = match names {
        Value::Sequence(list) => (0..).map(Some).zip(list).map(numbered).collect(),
        Value::Mapping(map) => {
            map.iter().map(|(key, name)| numbered((number(key), name))).collect()
        }
        _ => bail!("it has no `names`"),
    };
    names::by_number(
        all.context("`names` must be a list of names, or a map from numbers to names")?,
    )
}

/// YAML takes a bare `7` for a number.
fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        _ => None,
    }
}
