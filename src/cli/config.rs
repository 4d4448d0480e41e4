//! The config file. Its keys become the defaults of `serve`'s flags, so every flag has a key,
//! both are checked alike, and a flag or a variable overrides the file.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use clap::FromArgMatches;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use toml::{Table, Value};

use super::{parser, serve};
use crate::methods::Spec;
use crate::prompt::Detail;
use crate::service::{Limit, Preferences, SamplingSettings, Steering, Switch};
use crate::support::wording;
use crate::verify;

/// The keys of a preset that are not about sampling, steering, a method or a check.
#[derive(Deserialize)]
struct OtherKeys {
    max_tokens: Option<NonZeroUsize>,
    detail: Option<Detail>,
    system_prompt: Option<String>,
}

impl OtherKeys {
    const NAMES: [&str; 3] = ["max_tokens", "detail", "system_prompt"];
}

/// Reads the command line again, over the settings in the file.
pub fn parse_with(path: &Path) -> Result<serve::Args> {
    let parse = || {
        let mut table = read(path)?;
        let presets = table.remove("presets").map(read_presets).transpose()?;
        let root = parser();
        let serve = root.find_subcommand("serve").expect("it is declared").clone();
        let serve =
            table.iter().try_fold(serve, |serve, (key, value)| set_default(serve, key, value))?;
        let matches =
            root.mut_subcommand("serve", |_| serve).try_get_matches().map_err(|error| {
                let text = error.to_string();
                let first =
                    text.split("\n\n").next().unwrap_or_default().trim_start_matches("error: ");
                anyhow!(wording::of_flag(&error).unwrap_or(first.into()))
            })?;
        let mut args =
            serve::Args::from_arg_matches(matches.subcommand().expect("it is `serve`").1)?;
        args.catalog.presets = presets.unwrap_or_default();
        anyhow::Ok(args)
    };
    parse().with_context(|| format!("cannot use the config file {}", path.display()))
}

fn read_presets(presets: Value) -> Result<BTreeMap<String, Preferences>> {
    let tables: BTreeMap<String, Table> =
        presets.try_into().ok().context("each preset must be a table")?;
    tables.into_iter().map(|(name, keys)| Ok((name.clone(), read_preset(&name, keys)?))).collect()
}

fn read_preset(name: &str, mut keys: Table) -> Result<Preferences> {
    let method = Switch::read(serde_json::to_value(keys.remove("decoding"))?, Spec::parse);
    let verify =
        Switch::read(serde_json::to_value(keys.remove("verify"))?, verify::Settings::parse);
    let pti = keys.remove("pti").map(serde_json::to_value).transpose()?;
    let other: OtherKeys = read_keys(take_keys(&mut keys, &OtherKeys::NAMES), name)?;
    let sampling: SamplingSettings =
        read_keys(take_keys(&mut keys, &SamplingSettings::NAMES), name)?;
    sampling.check().with_context(|| format!("presets.{name}"))?;
    let steering = Steering::of_keys(read_keys(keys, name)?, pti);
    Ok(Preferences {
        steering: steering.with_context(|| format!("presets.{name}"))?,
        method: method.with_context(|| format!("presets.{name}.decoding"))?,
        verify: verify.with_context(|| format!("presets.{name}.verify"))?,
        sampling,
        limit: other.max_tokens.map(|count| Limit::Tokens(count.get())),
        detail: other.detail,
        system_prompt: other.system_prompt,
        ..Preferences::default()
    })
}

fn take_keys(table: &mut Table, names: &[&str]) -> Table {
    names.iter().filter_map(|&name| table.remove_entry(name)).collect()
}

fn read_keys<T: DeserializeOwned>(keys: Table, preset: &str) -> Result<T> {
    serde_path_to_error::deserialize(keys).map_err(|error| {
        anyhow!("presets.{preset}.{}: {}", error.path(), wording::of_serde(error.inner().message()))
    })
}

/// The parser's own error would quote the line, which may hold a key.
fn read(path: &Path) -> Result<Table> {
    let text = std::fs::read_to_string(path)?;
    text.parse().map_err(|error: toml::de::Error| {
        let before = text.bytes().take(error.span().map_or(0, |span| span.start));
        anyhow!("line {}: {}", 1 + before.filter(|&byte| byte == b'\n').count(), error.message())
    })
}

fn set_default(serve: clap::Command, key: &str, value: &Value) -> Result<clap::Command> {
    let id = key.replace('-', "_");
    let flags = || serve.get_arguments().filter(|flag| flag.get_id() != "config");
    let Some(flag) = flags().find(|flag| flag.get_id() == &id) else {
        let keys = flags().map(|flag| flag.get_id().as_str()).chain(["presets"]);
        let nearest =
            keys.min_by_key(|known| strsim::damerau_levenshtein(known, &id.to_lowercase()));
        bail!(
            "`{key}` is not a setting. Did you mean `{}`? `pti serve --help` lists them all",
            nearest.unwrap_or_default()
        );
    };
    let items = match value {
        Value::Array(items) if matches!(flag.get_action(), clap::ArgAction::Append) => items,
        single => std::slice::from_ref(single),
    };
    let text = |item: &Value| match item {
        Value::String(text) => Ok(text.clone()),
        Value::Integer(_) | Value::Float(_) | Value::Boolean(_) => Ok(item.to_string()),
        _ => bail!("`{key}` cannot be of type {}", item.type_str()),
    };
    let values = items.iter().map(text).collect::<Result<Vec<_>>>()?;
    Ok(serve.mut_arg(id, |flag| flag.default_values(values)))
}
