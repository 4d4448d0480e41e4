//! The flags that name labelled photos.

use std::path::{Path, PathBuf};

use anyhow::Result;

use crate::labels::Labels;
use crate::storage::files::check_folder;

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("source")))]
pub struct LabelArgs {
    /// The folder of photos
    #[arg(long, value_name = "DIR", required_unless_present = "source")]
    pub images: Option<PathBuf>,

    /// COCO instance labels, with masks or with boxes alone
    #[arg(long, value_name = "FILE", group = "source")]
    instances: Option<PathBuf>,

    /// A folder of YOLO labels, or a data.yaml, in place of --instances
    #[arg(long, value_name = "PATH", group = "source")]
    labels: Option<PathBuf>,

    /// The names of YOLO's classes: a text file with one a line, or a data.yaml
    #[arg(long, value_name = "FILE", requires = "labels")]
    names: Option<PathBuf>,

    /// COCO captions of the photos
    #[arg(long, value_name = "FILE", requires = "source")]
    pub captions: Option<PathBuf>,
}

impl LabelArgs {
    /// The folder of photos, if it comes with no labels.
    pub fn bare_folder(&self) -> Option<&PathBuf> {
        self.images.as_ref().filter(|_| self.instances.is_none() && self.labels.is_none())
    }

    pub fn source(&self) -> &PathBuf {
        self.instances.as_ref().or(self.labels.as_ref()).expect("one of them is required")
    }

    pub fn read(&self) -> Result<Labels> {
        let images = self.images.as_deref();
        images.map_or(Ok(()), check_folder)?;
        let mut labels = match &self.labels {
            Some(labels) => Labels::from_yolo(images, labels, self.names.as_deref())?,
            None => Labels::from_coco(images.unwrap_or(Path::new("")), self.source())?,
        };
        self.captions.iter().try_for_each(|path| labels.add_captions(path))?;
        tracing::info!("read {labels}");
        Ok(labels)
    }
}
