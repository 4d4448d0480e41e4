//! Answers from a server. Any can be measured, and one of ours can be steered too.

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use serde_json::{Value, json};

use super::{Answerer, Arm, ArmSpec, Asking, Client, Extras, Strategy};
use crate::eval::{Item, Reply, random_twin};
use crate::steering::{Library, PHOTOS};

pub struct Remote {
    pub client: Client,
    pub model: String,
    asking: Asking,
    at_once: usize,
    can_steer: bool,
    has_random: bool,
}

impl Remote {
    /// With no `model`, it takes the first that the server lists.
    pub fn connect(
        client: Client,
        model: Option<String>,
        asking: Asking,
        at_once: usize,
    ) -> Result<Self> {
        let listed =
            client.models().or_else(|error| model.as_ref().map(|_| Vec::new()).ok_or(error))?;
        let ids = || listed.iter().filter_map(|entry| entry["id"].as_str());
        let model =
            model.or(ids().next().map(String::from)).context("the server lists no model")?;
        Ok(Self {
            can_steer: listed.iter().any(|entry| entry["owned_by"] == "pti-server"),
            has_random: ids().any(|id| id == format!("{model}:{}", Library::RANDOM)),
            client,
            model,
            asking,
            at_once,
        })
    }

    fn request(&self, item: &Item) -> Result<Value> {
        let bytes = std::fs::read(&item.photo)?;
        let Asking { detail, max_tokens, strategy, .. } = self.asking;
        // The photo has been checked, and BigTIFF is the only accepted format that `guess_format`
        // does not recognise.
        let format = image::guess_format(&bytes).unwrap_or(image::ImageFormat::Tiff);
        let url =
            format!("data:{};base64,{}", format.to_mime_type(), BASE64_STANDARD.encode(&bytes));
        let content = json!([
            {"type": "image_url", "image_url": {"url": url, "detail": detail}},
            {"type": "text", "text": item.question},
        ]);
        let mut request =
            json!({"model": self.model, "messages": [{"role": "user", "content": content}]});
        if let Some(schema) = item.schema.as_deref() {
            let named = json!({"name": "fields", "schema": schema});
            request["response_format"] = json!({"type": "json_schema", "json_schema": named});
        }
        if let Some(count) = max_tokens {
            request["max_tokens"] = count.into();
        }
        if self.can_steer {
            // The server's defaults must not change the way of decoding that the report states.
            if let Value::Object(settings) = json!(self.asking.preferences(item).sampling) {
                for (name, value) in settings.into_iter().filter(|(_, value)| !value.is_null()) {
                    request[name] = value;
                }
            }
            // As in this process, where a model answers without thinking first.
            request["reasoning_effort"] = "none".into();
        }
        match strategy {
            Strategy::Served { .. } if self.can_steer => {
                request["seed"] = self.asking.seed(item).into()
            }
            Strategy::Served { .. } => {}
            Strategy::Greedy => request["temperature"] = 0.into(),
            Strategy::Nucleus { temperature, top_p, .. } => {
                request["temperature"] = temperature.into();
                request["top_p"] = top_p.into();
                request["seed"] = self.asking.seed(item).into();
            }
            Strategy::Beam { beams } => {
                ensure!(self.can_steer, "only a pti server is known to search by `num_beams`");
                request["num_beams"] = beams.into();
            }
        }
        Ok(request)
    }

    /// The shift that the server applies for this `pti` field, which it reports in full.
    fn applied(&self, pti: Value, sample: &Item) -> Result<Value> {
        let mut request = self.request(sample)?;
        request["pti"] = pti;
        request["max_tokens"] = 1.into();
        Ok(self.client.chat(&request)?.1["pti"].take())
    }

    fn check_can_judge(&self, sample: &Item) -> Result<()> {
        let advice = "Give --instances or --labels";
        ensure!(self.can_steer, "only a pti server is known to judge its own answers. {advice}");
        let mut request = self.request(sample)?;
        request["max_tokens"] = 1.into();
        ensure!(
            self.client.chat(&request)?.1["choices"][0]["verification"].is_null(),
            "`{}` asks for `verify`, which cannot be its own judge. {advice}",
            self.model
        );
        Ok(())
    }

    /// The shift that the server applies to a request with no `pti`, if it has any effect.
    fn default_shift(&self, sample: &Item) -> Result<Option<Value>> {
        let shift = self.applied(Value::Null, sample)?;
        let values = shift.as_object().into_iter().flat_map(|fields| fields.values());
        let has_effect = values.filter_map(Value::as_f64).any(|strength| strength != 0.0);
        Ok(has_effect.then_some(shift))
    }
}

impl Answerer for Remote {
    fn arms(&self, specs: &[ArmSpec], sample: &Item) -> Result<Vec<Arm>> {
        if self.asking.is_model_judged {
            self.check_can_judge(sample)?;
        }
        let mut arms = vec![Arm::unsteered()];
        for spec in specs {
            ensure!(
                spec.extras.is_empty() || self.can_steer,
                "only a pti server is known to take `decoding` or `verify`"
            );
            let definition = if spec.is_off() {
                json!({})
            } else if spec.fields.is_empty() && !spec.extras.is_empty() {
                self.default_shift(sample)?.unwrap_or(json!({}))
            } else {
                self.applied(spec.fields.clone().into(), sample)?
            };
            ensure!(
                definition.is_object(),
                "the server does not say that it steered, so it cannot run `{}`",
                spec.name
            );
            arms.push(Arm::new(spec.name.clone(), definition, None, spec.extras.clone()));
        }
        if specs.is_empty()
            && self.can_steer
            && let Some(definition) = self.default_shift(sample)?
        {
            arms.push(Arm::new(ArmSpec::stored().name, definition, None, Extras::default()));
        }
        // Other servers may refuse the unknown field `pti`, and then it is left out. It is tried
        // first, since a gateway may hide a pti server that steers by default.
        if specs.is_empty() && !self.can_steer && self.applied(false.into(), sample).is_err() {
            arms[0].definition = Value::Null;
        }
        Ok(arms)
    }

    fn with_random_directions(&self, steered: &Arm) -> Option<Arm> {
        let mut definition =
            steered.definition.as_object().filter(|keys| keys.contains_key("directions"))?.clone();
        if !self.has_random {
            tracing::warn!(
                "`{}` has no random control. Give the server a file from `pti directions random`",
                steered.name
            );
            return None;
        }
        definition.insert("directions".into(), Library::RANDOM.into());
        Some(Arm {
            name: random_twin(&steered.name),
            definition: definition.into(),
            ..steered.clone()
        })
    }

    fn photos_behind(&self, arm: &Arm, key: &str) -> Result<Vec<String>> {
        let uses_vti = key == PHOTOS && arm.extras.uses_vti();
        let directions = arm.definition["directions"].as_str();
        if directions.is_none() && !uses_vti {
            return Ok(Vec::new());
        }
        let listed = self.client.photos().unwrap_or_default();
        ensure!(
            listed.is_object(),
            "the server does not say which photos its directions have seen, and those would flatter them. Upgrade it, or ask it with no gateway between"
        );
        let lists = directions.map(|name| &listed["directions"][name][key]);
        let lists = lists.into_iter().chain(uses_vti.then(|| &listed["vti"]));
        let digests = lists.filter_map(Value::as_array).flatten().filter_map(Value::as_str);
        Ok(digests.map(String::from).collect())
    }

    fn at_once(&self, _: usize) -> usize {
        self.at_once
    }

    fn answer(
        &self,
        item: &Item,
        arms: &[&Arm],
        save: &dyn Fn(&Arm, Reply) -> Result<()>,
    ) -> Result<()> {
        let plain = self.request(item)?;
        arms.iter().try_for_each(|arm| {
            let mut request = plain.clone();
            let mut pti = arm.definition.clone();
            for (field, value) in arm.extras.fields() {
                pti.as_object_mut().and_then(|keys| keys.shift_remove(&field));
                request[field] = value;
            }
            let verify = self.asking.verify(arm, item.schema.is_some() && self.can_steer);
            if let Some(verify) = &verify {
                request["verify"] = json!(verify);
            }
            if arm.extras.method.is_some() {
                request["seed"] = self.asking.seed(item).into();
            }
            if !pti.is_null() {
                request["pti"] = if pti == json!({}) { false.into() } else { pti };
            }
            let (text, mut response) = self.client.chat(&request)?;
            let verification: Option<_> =
                serde_json::from_value(response["choices"][0]["verification"].take())?;
            ensure!(
                verify.is_none() || verification.is_some(),
                "the server does not say that it checked the answer"
            );
            save(arm, Reply::new(text, verification))
        })
    }
}
