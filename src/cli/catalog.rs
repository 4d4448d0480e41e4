//! The flags that load directions and what checks need, and the presets that use them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;

use crate::methods::{Methods, vti};
use crate::model::Identity;
use crate::service::{Catalog, Preferences, SamplingSettings, Sources};
use crate::steering::Library;
use crate::verify::{Calibration, Checks, Names};

#[derive(clap::Args)]
pub struct CatalogArgs {
    /// Direction files, folders of them or built-in names, the default first [default: the model's built-in files]
    #[arg(long, env = "PTI_DIRECTIONS", value_name = "FILE|DIR", value_delimiter = ',')]
    pub directions: Vec<PathBuf>,

    /// The file from `pti extract --method vti`
    #[arg(long, env = "PTI_VTI_DIRECTIONS", value_name = "FILE")]
    pub vti_directions: Option<PathBuf>,

    /// Names of objects to check besides the built-in ones, one on each line
    #[arg(long, env = "PTI_VERIFY_OBJECTS", value_name = "FILE")]
    pub verify_objects: Option<PathBuf>,

    /// The file from `pti tune --calibrate` [default: the model's built-in one]
    #[arg(long, env = "PTI_CALIBRATION", value_name = "FILE")]
    calibration: Option<PathBuf>,

    /// Only the config file has these.
    #[arg(skip)]
    pub presets: BTreeMap<String, Preferences>,
}

impl CatalogArgs {
    pub fn load(
        &self,
        model: &Identity,
        flags: Preferences,
        of_checkpoint: SamplingSettings,
    ) -> Result<Catalog> {
        let library = Library::load(&self.directions, model)?;
        let vti = self
            .vti_directions
            .as_ref()
            .map(|path| vti::Directions::read(path, model).map(Arc::new));
        let methods = Methods {
            layers: model.depth,
            is_recurrent: model.shape.layers < model.depth,
            vti: vti.transpose()?,
        };
        let checkpoint = Preferences { sampling: of_checkpoint, ..Preferences::default() };
        let sources = Sources { presets: self.presets.clone(), flags, checkpoint };
        Catalog::new(library, methods, self.checks(model)?, sources)
    }

    fn checks(&self, model: &Identity) -> Result<Checks> {
        let calibration = match &self.calibration {
            Some(path) => Calibration::read(path, model)?,
            None => Calibration::of(model),
        };
        let names = self.verify_objects.as_deref().map(Names::read).transpose()?;
        Ok(Checks { names: names.unwrap_or_default(), calibration })
    }
}
