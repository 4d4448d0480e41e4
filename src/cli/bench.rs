//! `pti bench`.

use std::io::Write;
use std::num::NonZeroU16;

use anyhow::Result;

use super::engine::EngineArgs;
use super::model::ModelArgs;
use crate::bench::{Bench, Work};
use crate::executor::Profile;
use crate::grammar::Grammars;
use crate::prompt::Detail;
use crate::steering::Shift;

#[derive(clap::Args)]
pub struct Args {
    /// Read only the model's config.json, and fill it with random weights
    #[arg(long)]
    random_weights: bool,

    /// How many clients ask at once [default: 1,8 on a CPU, 1,8,64 on a GPU]
    #[arg(long, value_name = "N,N", value_delimiter = ',')]
    clients: Vec<NonZeroU16>,

    /// The length of each answer
    #[arg(long, value_name = "N", default_value_t = 128, value_parser = clap::value_parser!(u16).range(2..=65535))]
    tokens: u16,

    /// How often each figure is measured
    #[arg(long, value_name = "N", default_value = "3")]
    repeats: NonZeroU16,

    /// How finely the picture, of 640 x 480 pixels, is read
    #[arg(long, default_value = "low")]
    detail: Detail,

    /// Print JSON in place of a table
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    model: ModelArgs,

    #[command(flatten)]
    engine: EngineArgs,
}

pub fn run(mut args: Args) -> Result<()> {
    args.model.random_weights = args.random_weights;
    let (model, mut prompter) = args.model.load()?;
    let kernels = model.kernels();
    let clients = match &args.clients[..] {
        [] => Profile::of(kernels.device())?.client_counts.to_vec(),
        given => given.iter().map(|count| count.get().into()).collect(),
    };
    let work = Work {
        model: model.identity.name.clone(),
        kernels: kernels.name(),
        dtype: model.dtype_name,
        random_weights: args.random_weights,
        detail: args.detail,
        tokens: args.tokens.into(),
        repeats: args.repeats.get().into(),
    };
    let shift = Shift::random(model.identity.shape);
    let (engine, _) = args.engine.start(model, &mut prompter, args.model.gpu_memory_fraction)?;
    let grammars = Grammars::new(prompter.vocabulary.clone());
    let bench = Bench { engine: &engine, prompter: &prompter, grammars, shift, work };
    let report = bench.run(&clients)?;
    let text = if args.json { serde_json::to_string_pretty(&report)? } else { report.to_string() };
    Ok(writeln!(std::io::stdout(), "{text}")?)
}
