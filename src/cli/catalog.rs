//! The flags that load directions and what checks need, and the presets that use them.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};

use crate::methods::{Methods, Spec, vti};
use crate::model::Identity;
use crate::service::{Catalog, Defaults};
use crate::steering::{Library, Settings};
use crate::verify::{Action, Calibration, Checks, Names, Verify};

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
    pub presets: BTreeMap<String, Preset>,
}

pub struct Preset {
    /// `None` turns the shift off.
    pub steering: Option<Settings>,
    pub method: Option<Spec>,
    pub verify: Option<Verify>,
    pub defaults: Defaults,
}

impl CatalogArgs {
    pub fn load(&self, model: &Identity) -> Result<Catalog> {
        let library = Library::load(&self.directions, model)?;
        let vti = self
            .vti_directions
            .as_ref()
            .map(|path| vti::Directions::read(path, model).map(Arc::new));
        let methods = Methods {
            layers: model.depth,
            is_recurrent: model.shape.layers < model.depth,
            vti: vti.transpose()?,
            presets: BTreeMap::new(),
        };
        let mut catalog = Catalog {
            library,
            methods,
            checks: self.checks(model)?,
            defaults: Defaults::default(),
            preset_defaults: BTreeMap::new(),
        };
        for (name, preset) in &self.presets {
            add_preset(&mut catalog, name, preset)?;
        }
        if catalog.library.aliases().all(|taken| taken != Verify::ALIAS) {
            let verify = Some(Verify::new(Action::Rewrite));
            let preset = Preset {
                steering: Some(Settings::default()),
                method: None,
                verify,
                defaults: Defaults::default(),
            };
            add_preset(&mut catalog, Verify::ALIAS, &preset)?;
        }
        Ok(catalog)
    }

    fn checks(&self, model: &Identity) -> Result<Checks> {
        let calibration = match &self.calibration {
            Some(path) => Calibration::read(path, model)?,
            None => Calibration::built_in(model).unwrap_or(Calibration::DEFAULT),
        };
        let names = self.verify_objects.as_deref().map(Names::read).transpose()?;
        Ok(Checks { names: names.unwrap_or_default(), calibration, presets: BTreeMap::new() })
    }
}

fn add_preset(catalog: &mut Catalog, name: &str, preset: &Preset) -> Result<()> {
    let Catalog { library, methods, checks, preset_defaults, .. } = catalog;
    preset_defaults.insert(name.into(), preset.defaults.clone());
    library.add_preset(name, preset.steering.as_ref())?;
    if let Some(spec) = &preset.method {
        methods.check(spec).with_context(|| format!("cannot use the preset `{name}`"))?;
        methods.presets.insert(name.into(), spec.clone());
    }
    checks.presets.extend(preset.verify.clone().map(|verify| (name.into(), verify)));
    Ok(())
}
