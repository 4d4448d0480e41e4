//! Answers from a model in this process. A photo's arms share its prefill, and all share a batch.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use futures_util::future::try_join_all;
use serde_json::json;

use super::{Answerer, Arm, ArmSpec, Asking, Extras};
use crate::eval::{Item, Reply, random_twin};
use crate::model::Identity;
use crate::prompt::Message;
use crate::service::{self, Catalog, Options, Preferences, Said, Service, Steering, Switch};
use crate::steering::{Library, PHOTOS, Shift};

pub struct Local {
    pub service: Arc<Service>,
    pub catalog: Arc<Catalog>,
    pub model: Identity,
    /// A digest of the `--vti-directions` file, so that a resumed run notices if it has changed.
    pub vti_digest: Option<String>,
    pub asking: Asking,
}

impl Local {
    pub fn arm(&self, name: String, shift: Option<Shift>, extras: Extras) -> Arm {
        let mut steering = shift.as_ref().map_or(
            json!({}),
            |shift| json!({"directions": shift.directions.digest(), "strengths": shift.strengths}),
        );
        if extras.uses_vti() {
            steering["vti_directions"] = self.vti_digest.clone().into();
        }
        if extras.verify.is_some() {
            steering["checks"] = self.catalog.checks.digest().into();
        }
        Arm::new(name, steering, shift, extras)
    }

    fn resolve(&self, spec: &ArmSpec) -> Result<Arm> {
        let asked = Preferences {
            steering: spec.steering.clone(),
            method: spec.extras.method.clone().map(Switch::On),
            ..Preferences::default()
        };
        let shift = self.catalog.settle(asked, None)?.shift.filter(Shift::has_effect);
        ensure!(
            shift.is_some() || !spec.extras.is_empty(),
            "it does nothing, since it has no directions or its strengths are all zero"
        );
        Ok(self.arm(spec.name.clone(), shift, spec.extras.clone()))
    }

    fn options(&self, item: &Item, arm: &Arm) -> Result<Options> {
        let asked = Preferences {
            steering: Some(Steering::exactly(arm.shift.clone())),
            method: arm.extras.method.clone().map(Switch::On),
            verify: self
                .asking
                .verify(arm, item.schema.is_some())
                .map(|verify| Switch::On(verify.into())),
            ..self.asking.preferences(item)
        };
        let options = self.catalog.settle(asked, None);
        let options = options.with_context(|| format!("cannot use the arm `{}`", arm.name))?;
        let grammar = item.schema.as_deref().map(|schema| self.service.grammar_of(schema));
        Ok(Options { grammar: grammar.transpose()?, ..options })
    }
}

impl Answerer for Local {
    fn arms(&self, specs: &[ArmSpec], _: &Item) -> Result<Vec<Arm>> {
        let stored = self
            .catalog
            .library
            .default_shift()
            .filter(|shift| specs.is_empty() && shift.has_effect());
        let specs = specs.iter().cloned().chain(stored.map(|_| ArmSpec::stored()));
        let steered = specs.map(|spec| {
            self.resolve(&spec).with_context(|| format!("cannot use the arm `{}`", spec.name))
        });
        [Ok(Arm::unsteered())].into_iter().chain(steered).collect()
    }

    fn with_random_directions(&self, steered: &Arm) -> Option<Arm> {
        let shift = steered.shift.as_ref()?;
        let directions = Arc::new(shift.directions.randomized(0));
        let random = Shift { name: Library::RANDOM.into(), directions, ..shift.clone() };
        Some(self.arm(random_twin(&steered.name), Some(random), steered.extras.clone()))
    }

    fn directions_name<'a>(&'a self, digest: &'a str) -> Option<&'a str> {
        self.catalog.library.find(|directions| directions.digest() == digest)
    }

    fn photos_behind(&self, arm: &Arm, key: &str) -> Result<Vec<String>> {
        let of_shift = arm.shift.iter().flat_map(|shift| shift.directions.photos(key));
        let uses_vti = key == PHOTOS && arm.extras.uses_vti();
        let of_vti = self.catalog.methods.vti_photos().filter(|_| uses_vti);
        Ok(of_shift.chain(of_vti).map(String::from).collect())
    }

    fn at_once(&self, arms: usize) -> usize {
        self.service.most_sequences().div_ceil(arms) + 1
    }

    fn answer(
        &self,
        item: &Item,
        arms: &[&Arm],
        save: &dyn Fn(&Arm, Reply) -> Result<()>,
    ) -> Result<()> {
        let file = std::fs::read(&item.photo)?;
        let message = Message::about_file(file, &item.question)?;
        // Arms do not differ in how the photo is read.
        let conversation = self.service.read(vec![message], &self.options(item, arms[0])?)?;
        let answer = async |arm: &&Arm| {
            let job =
                self.service.prepare(&conversation, self.options(item, arm)?, &self.catalog)?;
            job.check_room()?;
            let mut choices = job.start_alone().gather().await?;
            let Said { text, verification, .. } = choices.remove(0);
            save(arm, Reply::new(text, verification))
        };
        service::wait_for(try_join_all(arms.iter().map(answer))).map(drop)
    }
}
