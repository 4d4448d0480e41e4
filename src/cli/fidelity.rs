//! `pti fidelity`.

use std::io::Write;
use std::num::NonZeroU16;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use super::model::ModelArgs;
use crate::bench::fidelity::Fidelity;
use crate::prompt::{Detail, Message, Picture, unpack_picture};
use crate::steering::{Library, Strengths};

const AT_ONCE: usize = 16;

/// For directions that store no strengths.
const MILD: Strengths =
    Strengths { image_key: 0.1, image_value: 0.3, text_key: 0.1, text_value: 0.3 };

#[derive(clap::Args)]
pub struct Args {
    /// The photos to describe
    #[arg(required = true, value_name = "PHOTO")]
    photos: Vec<PathBuf>,

    /// The checkpoint that a quantised one was made from, to compare with [default: --model itself]
    #[arg(long, value_name = "MODEL")]
    original: Option<String>,

    /// How finely they are read
    #[arg(long, default_value = "low")]
    detail: Detail,

    /// The longest caption
    #[arg(long, value_name = "N", default_value = "128")]
    tokens: NonZeroU16,

    /// For the steered captions [default: the model's built-in file]
    #[arg(long, value_name = "FILE")]
    directions: Option<PathBuf>,

    /// The strengths of the steered captions [default: the stored ones, or if those are zero, key 0.1 and value 0.3]
    #[arg(long, value_name = "JSON")]
    strengths: Option<Strengths>,

    #[command(flatten)]
    model: ModelArgs,
}

pub fn run(args: Args) -> Result<()> {
    let (model, prompter) = args.model.load()?;
    let (reference, _) = args.model.in_f32(args.original).load()?;
    ensure!(
        (reference.identity.shape, reference.vocab_size())
            == (model.identity.shape, model.vocab_size()),
        "--original is a model of another shape"
    );
    let shift = Library::load(args.directions.as_slice(), &model.identity)?.default_shift();
    let shift = shift.map(|shift| {
        let stored = Some(shift.strengths).filter(|&stored| stored != Strengths::default());
        shift.at(args.strengths.or(stored).unwrap_or(MILD))
    });
    let prompt = |path: &PathBuf| {
        let picture = Picture::Pixels(unpack_picture(&std::fs::read(path)?)?);
        anyhow::Ok(prompter.prepare(&[Message::about(picture, args.detail, Message::DESCRIBE)])?)
    };
    let prompt = |path| prompt(path).with_context(|| format!("cannot use {}", path.display()));
    let ends = &prompter.vocabulary.turn_ends;
    let tokens = args.tokens.get().into();
    let steered = shift.iter().map(|shift| ("steered", Some(shift)));
    for (name, shift) in [("unsteered", None)].into_iter().chain(steered) {
        let mut fidelity = Fidelity::default();
        for photos in args.photos.chunks(AT_ONCE) {
            let prompts = photos.iter().map(prompt).collect::<Result<Vec<_>>>()?;
            fidelity.add([&reference, &model], &prompts, shift, ends, tokens)?;
        }
        writeln!(std::io::stdout(), "{name}: {fidelity}")?;
    }
    Ok(())
}
