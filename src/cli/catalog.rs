//! The flags that load directions, and the presets that use them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::decoding::{Methods, Spec, vti};
use crate::model::Identity;
use crate::service::Catalog;
use crate::steering::{Library, Settings};

#[derive(clap::Args)]
pub struct CatalogArgs {
    /// Direction files or folders of them, the default first [default: the model's built-in file]
    #[arg(long, env = "PTI_DIRECTIONS", value_name = "FILE|DIR", value_delimiter = ',')]
    pub directions: Vec<PathBuf>,

    /// The file from `pti extract --method vti`
    #[arg(long, env = "PTI_VTI_DIRECTIONS", value_name = "FILE")]
    pub vti_directions: Option<PathBuf>,

    /// Only the config file has these.
    #[arg(skip)]
    pub presets: BTreeMap<String, (Settings, Option<Spec>)>,
}

impl CatalogArgs {
    pub fn load(&self, model: &Identity) -> Result<Catalog> {
        let mut library = Library::load(&self.directions, model)?;
        let vti = self
            .vti_directions
            .as_ref()
            .map(|path| vti::Directions::read(path, model).map(Arc::new));
        let mut methods =
            Methods { layers: model.shape.layers, vti: vti.transpose()?, presets: BTreeMap::new() };
        for (name, (settings, decoding)) in &self.presets {
            library.add_preset(name, settings)?;
            if let Some(spec) = decoding {
                methods.check(spec).with_context(|| format!("cannot use the preset `{name}`"))?;
                methods.presets.insert(name.clone(), spec.clone());
            }
        }
        Ok(Catalog { library, methods })
    }
}
