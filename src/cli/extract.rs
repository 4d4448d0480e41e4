//! `pti extract`.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;

use super::labels::LabelArgs;
use super::model::{ModelArgs, fraction};
use super::overwrite::OverwriteArg;
use crate::labels::{Labels, Objects, Photo};
use crate::methods::vti;
use crate::prompt::Detail;
use crate::steering::Strengths;
use crate::steering::extract::{Extractor, check_photos};
use crate::storage::{Output, files};
use crate::support::progress::Progress;

#[derive(clap::Args)]
#[command(mut_group("source", |group| group.required(true)))]
pub struct Args {
    #[command(flatten)]
    labels: LabelArgs,

    /// Whose directions to make
    #[arg(long, default_value = "pti")]
    method: Method,

    /// For VTI: JSON lines with an `image`, a `question`, a faithful `value` and an invented `h_value`
    #[arg(long, value_name = "FILE", group = "source", required_if_eq("method", "vti"), conflicts_with_all = ["captions", "boxes", "strengths"])]
    pairs: Option<PathBuf>,

    /// For VTI: masked copies of each photo
    #[arg(long, value_name = "N", default_value = "50", requires = "pairs")]
    trials: NonZeroUsize,

    /// For VTI: the share of the patches that each copy hides
    #[arg(long, value_name = "SHARE", default_value = "0.99", value_parser = fraction, requires = "pairs")]
    mask_ratio: f64,

    /// Use the objects' boxes, even where they have masks
    #[arg(long)]
    boxes: bool,

    /// The direction file to write
    #[arg(long, value_name = "FILE")]
    out: PathBuf,

    #[command(flatten)]
    replacing: OverwriteArg,

    /// How finely the photos are tiled
    #[arg(long, default_value = "low")]
    detail: Detail,

    /// Principal components to add to the mean difference. 0 gives the mean alone
    #[arg(long, value_name = "N", default_value_t = 1)]
    components: usize,

    /// Use this many photos, drawn at random [default: all that have an object]
    #[arg(long, value_name = "N")]
    samples: Option<NonZeroUsize>,

    /// The seed of that draw
    #[arg(long, value_name = "N", default_value_t = 0)]
    seed: u64,

    /// The default strengths to store, as a request's `pti` object. Those left out are zero
    #[arg(long, value_name = "JSON", default_value = "{}")]
    strengths: Strengths,

    #[command(flatten)]
    model: ModelArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Method {
    Pti,
    Vti,
}

pub fn run(args: Args) -> Result<()> {
    let output = args.replacing.claim(&args.out, None)?;
    match (args.method, &args.pairs) {
        (Method::Pti, None) => for_pti(&args, &output),
        (Method::Vti, Some(pairs)) => for_vti(&args, pairs, &output),
        _ => bail!("--pairs goes with --method vti"),
    }
}

fn for_vti(args: &Args, pairs: &Path, output: &Output) -> Result<()> {
    let mut pairs: Vec<vti::Pair> = args.draw(files::read_records(pairs)?);
    for pair in &mut pairs {
        pair.image = args.labels.images.clone().unwrap_or_default().join(&pair.image);
        ensure!(pair.image.is_file(), "there is no photo {}", pair.image.display());
    }
    let (model, prompter) = args.model.load()?;
    let extractor = vti::Extractor {
        model: &model,
        prompter: &prompter,
        detail: args.detail,
        trials: args.trials.get(),
        masked: args.mask_ratio,
    };
    let progress = Progress::new(pairs.len(), "photos");
    let mut rng = ChaCha8Rng::seed_from_u64(args.seed);
    let directions =
        extractor.run(&pairs, args.components, &mut rng, move || progress.advance())?;
    output.write_with(|path| directions.write(path, &model.identity))?;
    tracing::info!("wrote {}. Load it with --vti-directions", args.out.display());
    Ok(())
}

fn for_pti(args: &Args, output: &Output) -> Result<()> {
    let Labels { photos, categories } = args.labels.read()?;
    let photos = args.choose(photos)?;
    let mut names = Objects::common();
    names.include(&categories);
    let (model, prompter) = args.model.load()?;

    let mut extractor = Extractor::new(&model, &prompter, args.detail);
    let progress = Progress::new(photos.len(), "photos");
    for photo in &photos {
        extractor.add(photo, &names, args.boxes)?;
        progress.advance();
    }
    drop(progress);
    if args.labels.captions.is_some() && extractor.text_samples() == 0 {
        tracing::warn!(
            "no caption of these photos names an object, so the text directions are zero"
        );
    }

    let labels = args.labels.source().file_name().unwrap_or_default().to_string_lossy();
    let provenance = [
        ("instances".into(), labels.into()),
        ("method".into(), format!("pti extract {}", env!("CARGO_PKG_VERSION"))),
        ("regions".into(), if args.boxes { "boxes" } else { "as labelled" }.into()),
        ("seed".into(), args.seed.to_string()),
    ];
    let directions = extractor.finish(args.components, args.strengths, provenance.into())?;
    output.write_with(|path| directions.write(path))?;
    tracing::info!("wrote {}, with the strengths {}", args.out.display(), args.strengths);
    Ok(())
}

impl Args {
    fn draw<T>(&self, mut photos: Vec<T>) -> Vec<T> {
        match self.samples.map(NonZeroUsize::get) {
            Some(samples) if samples < photos.len() => {
                photos.shuffle(&mut ChaCha8Rng::seed_from_u64(self.seed));
                photos.truncate(samples);
            }
            Some(samples) if samples > photos.len() => {
                tracing::warn!("only {} photos can be used", photos.len())
            }
            _ => {}
        }
        photos
    }

    fn choose(&self, mut photos: Vec<Photo>) -> Result<Vec<Photo>> {
        photos.retain(Photo::has_regions);
        ensure!(
            !photos.is_empty(),
            "no photo in {} has an object with a mask or a box",
            self.labels.source().display()
        );
        let photos = self.draw(photos);
        check_photos(&photos, self.boxes)?;
        if self.labels.captions.is_none() {
            tracing::warn!("there are no --captions, so the text directions will be zero");
        }
        Ok(photos)
    }
}
