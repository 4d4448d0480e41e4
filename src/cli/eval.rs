//! `pti eval`.

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::ArgMatches;
use clap::parser::ValueSource;
use serde_json::{Map, Value};
use url::Url;

use super::trial::{ChairArgs, TrialArgs};
use crate::eval::answering::{Answerer, ArmSpec, Client, Remote, collect};
use crate::eval::benchmarks::{Amber, Benchmark, Fields, Judge, Mme, Mmhal, Pope, Truth};
use crate::eval::{Answers, Begun, Item, Report, Run, check_unique, photos, saved};
use crate::storage::files::{check_folder, read_with};
use crate::verify::Action;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Invented objects in captions, by COCO or YOLO labels, or with none by the model's own judgement
    Chair {
        #[command(flatten)]
        chair: ChairArgs,
        #[command(flatten)]
        common: Common,
    },
    /// The values of JSON answers, and their confidences, by your own labels
    Fields {
        /// JSON lines, each with a picture's `file` and its `fields`
        #[arg(long, value_name = "FILE")]
        fields: PathBuf,
        /// The JSON schema of an answer [default: every labelled field, with its label's type]
        #[arg(long, value_name = "FILE")]
        schema: Option<PathBuf>,
        /// The question about each picture [default: one that names the schema's properties]
        #[arg(long, value_name = "TEXT")]
        prompt: Option<String>,
        #[command(flatten)]
        images: Images,
        #[command(flatten)]
        common: Common,
    },
    /// Yes-or-no questions on whether an object is there
    Pope {
        /// POPE's files, such as coco_pope_random.json
        #[arg(long, value_name = "FILE", required = true, num_args = 1..)]
        questions: Vec<PathBuf>,
        #[command(flatten)]
        images: Images,
        #[command(flatten)]
        common: Common,
    },
    /// AMBER's descriptions and yes-or-no questions
    Amber {
        /// The folder with annotations.json, relation.json and safe_words.txt
        #[arg(long, value_name = "DIR")]
        data: PathBuf,
        /// Files of queries [default: the generative and discriminative ones in --data]
        #[arg(long, value_name = "FILE", num_args = 1..)]
        queries: Vec<PathBuf>,
        #[command(flatten)]
        images: Images,
        #[command(flatten)]
        common: Common,
    },
    /// MME's pairs of yes-or-no questions
    Mme {
        /// The folder with a folder for each subset
        #[arg(long, value_name = "DIR")]
        data: PathBuf,
        /// The subsets to score
        #[arg(
            long,
            value_name = "NAME,NAME",
            value_delimiter = ',',
            default_value = "existence,count,position,color"
        )]
        subsets: Vec<String>,
        #[command(flatten)]
        common: Common,
    },
    /// MMHal-Bench's open questions, judged by another model
    Mmhal {
        /// MMHal-Bench's response_template.json
        #[arg(long, value_name = "FILE")]
        questions: PathBuf,
        #[command(flatten)]
        images: Images,
        #[command(flatten)]
        judge: JudgeArgs,
        #[command(flatten)]
        common: Common,
    },
}

#[derive(clap::Args)]
pub struct Images {
    /// The folder of photos [default: .]
    #[arg(long, value_name = "DIR")]
    images: Option<PathBuf>,
}

impl Images {
    fn folder(&self) -> Result<&Path> {
        let folder = self.images.as_deref().unwrap_or(Path::new("."));
        check_folder(folder).map(|()| folder)
    }

    fn for_run(&self, conventions: Conventions) -> Conventions {
        Conventions { has_images_flag: self.images.is_some(), ..conventions }
    }
}

#[derive(clap::Args)]
pub struct JudgeArgs {
    /// The judge's OpenAI-compatible server
    #[arg(long, value_name = "URL")]
    judge_url: Url,

    /// The judge's name there
    #[arg(long, value_name = "NAME")]
    judge_model: String,

    /// The key of the judge's server
    #[arg(long, env = "PTI_JUDGE_API_KEY", value_name = "KEY", hide_env_values = true)]
    judge_api_key: Option<String>,

    /// The judge's prompt, with four {}: the objects, the question, the right answer, and the answer to judge
    #[arg(long, value_name = "FILE")]
    rubric: Option<PathBuf>,
}

#[derive(clap::Args)]
#[command(after_help = super::examples::EVAL)]
pub struct Common {
    /// The folder for answers and reports. A run that is there already is resumed
    #[arg(long, value_name = "DIR")]
    out: PathBuf,

    /// Score saved answers, and run no model. Repeat it to compare with the first
    #[arg(long, value_name = "[NAME=]FILE", conflicts_with_all = ["url", "arm", "samples"])]
    answers: Vec<String>,

    /// Ask an OpenAI-compatible server, in place of a model in this process
    #[arg(long)]
    url: Option<Url>,

    /// The model's name at --url [default: the first that it lists]
    #[arg(long, value_name = "NAME", requires = "url")]
    served_model_name: Option<String>,

    /// The key of the server at --url
    #[arg(long, env = "PTI_EVAL_API_KEY", value_name = "KEY", hide_env_values = true)]
    api_key: Option<String>,

    /// How many requests --url gets at once
    #[arg(long, value_name = "N", default_value = "16")]
    concurrency: NonZeroUsize,

    #[command(flatten)]
    trial: TrialArgs,
}

/// What differs between benchmarks in how they are run. `id_key` and the default for `photos`
/// follow each benchmark's own scripts.
struct Conventions {
    /// The key of the id in saved answers.
    id_key: &'static str,
    tokens: Option<usize>,
    photos: usize,
    has_random_control: bool,
    is_model_judged: bool,
    /// Saved answers can be scored with no photos, but if `--images` is given it must have some.
    has_images_flag: bool,
}

const OPEN: Conventions = Conventions {
    id_key: "id",
    tokens: None,
    photos: usize::MAX,
    has_random_control: false,
    is_model_judged: false,
    has_images_flag: false,
};
const CHAIR: Conventions = Conventions {
    id_key: "image_id",
    photos: photos::USUAL_COUNT,
    has_random_control: true,
    ..OPEN
};
const YES_OR_NO: Conventions = Conventions { id_key: "question_id", tokens: Some(32), ..OPEN };

struct Answered {
    items: Vec<Item>,
    arms: Vec<Answers>,
    settings: Map<String, Value>,
}

/// Refuses the main flags of a local model, which `--url` and `--answers` would ignore. Their
/// environment variables pass, since they may be set for a server.
pub fn check_flags(benchmark: &ArgMatches) -> Result<()> {
    let is_typed = |id: &str| benchmark.value_source(id) == Some(ValueSource::CommandLine);
    let ignored =
        ["model", "dtype", "directions", "vti_directions", "verify_objects", "calibration"]
            .into_iter()
            .find(|id| is_typed(id));
    match ignored.map(|id| id.replace('_', "-")) {
        Some(flag) if is_typed("answers") => {
            bail!("--answers runs no model, so it takes no --{flag}")
        }
        Some(flag) if is_typed("url") => bail!(
            "--{flag} is for a model in this process. With --url, name the model by --served-model-name"
        ),
        _ => Ok(()),
    }
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Chair { chair, common } => {
            let (truth, items) = chair.read()?;
            let is_model_judged = matches!(truth, Truth::Model);
            let answered = common.answer(
                truth.benchmark_name(),
                items,
                Conventions {
                    is_model_judged,
                    has_images_flag: chair.labels.images.is_some(),
                    ..CHAIR
                },
            )?;
            common.report(&*truth.scorer(&answered.items, &answered.arms), &answered)
        }
        Command::Fields { fields, schema, prompt, images, mut common } => {
            if common.trial.arm.is_empty() && common.url.is_none() {
                common.trial.arm.push(ArmSpec::checking("rewrite", Action::Rewrite));
            }
            let read =
                Fields::read(&fields, images.folder()?, schema.as_deref(), prompt.as_deref())?;
            common.evaluate(read, images.for_run(Conventions { id_key: "file", ..OPEN }))
        }
        Command::Pope { questions, images, common } => {
            common.evaluate(Pope::read(&questions, images.folder()?)?, images.for_run(YES_OR_NO))
        }
        Command::Amber { data, queries, images, common } => {
            common.evaluate(Amber::read(&data, &queries, images.folder()?)?, images.for_run(OPEN))
        }
        Command::Mme { data, subsets, common } => {
            common.evaluate(Mme::read(&data, &subsets)?, Conventions { id_key: "id", ..YES_OR_NO })
        }
        Command::Mmhal { questions, images, judge, common } => {
            let (mut mmhal, items) = Mmhal::read(&questions, images.folder()?)?;
            let judge = judge.connect()?;
            let mut answered = common.answer(mmhal.name(), items, images.for_run(OPEN))?;
            mmhal.judge(
                &judge,
                &answered.items,
                &answered.arms,
                &common.out.join("judgements.jsonl"),
            )?;
            answered.settings.insert("judge".into(), judge.model.into());
            common.report(&mmhal, &answered)
        }
    }
}

impl JudgeArgs {
    fn connect(self) -> Result<Judge> {
        let check = |text: &str| {
            ensure!(text.matches("{}").count() == 4, "a rubric needs exactly four {{}}");
            Ok(text.to_owned())
        };
        let rubric = self.rubric.map_or(check(Judge::RUBRIC), |path| read_with(&path, check))?;
        Ok(Judge {
            client: Client::new(&self.judge_url, self.judge_api_key)?,
            model: self.judge_model,
            rubric,
        })
    }
}

impl Common {
    fn evaluate(
        &self,
        (benchmark, items): (impl Benchmark, Vec<Item>),
        conventions: Conventions,
    ) -> Result<()> {
        self.report(&benchmark, &self.answer(benchmark.name(), items, conventions)?)
    }

    fn answer(
        &self,
        benchmark: &str,
        mut items: Vec<Item>,
        conventions: Conventions,
    ) -> Result<Answered> {
        check_unique("questions", items.iter().map(|item| &item.id))?;
        if !self.answers.is_empty() {
            ensure!(
                !conventions.is_model_judged,
                "--answers runs no model to judge them, so it needs --instances or --labels"
            );
            let files =
                Vec::from_iter(self.answers.iter().map(|given| match given.split_once('=') {
                    Some((name, path)) => (name.into(), path.into()),
                    None => (given.clone(), given.into()),
                }));
            check_unique("arms", files.iter().map(|(name, _)| name))?;
            let arms = saved::read(&files, conventions.id_key, &mut items)?;
            ensure!(
                !conventions.has_images_flag || items.iter().any(|item| item.photo.exists()),
                "--images has none of the photos, such as {}",
                items[0].photo.display()
            );
            Run::refuse_in(&self.out)?;
            Report::claim(&self.out)?;
            return Ok(Answered {
                items,
                arms,
                settings: Map::from_iter([("answers".into(), self.answers.clone().into())]),
            });
        }

        let begun = Begun::of_run(&self.out);
        let asking =
            self.trial.asking(conventions.tokens, conventions.is_model_judged, begun.as_ref())?;
        check_unique("arms", self.trial.arm.iter().map(|arm| &arm.name))?;
        let drawn = self.trial.draw(&items, conventions.photos)?;
        Run::prepare(&self.out)?;
        let (answerer, mut settings): (Box<dyn Answerer>, _) = match &self.url {
            None => {
                let (local, settings) = self.trial.start(asking, &items, begun.as_ref())?;
                (Box::new(local), settings)
            }
            Some(url) => {
                let client = Client::new(url, self.api_key.clone())?;
                let remote = Remote::connect(
                    client,
                    self.served_model_name.clone(),
                    asking,
                    self.concurrency.get(),
                )?;
                let mut settings = asking.settings()?;
                settings.extend([
                    ("url".into(), remote.client.address().into()),
                    ("model".into(), remote.model.clone().into()),
                ]);
                (Box::new(remote), settings)
            }
        };
        settings.insert("benchmark".into(), benchmark.into());
        let mut run = Run::open(&self.out, settings)?;
        let specs =
            Vec::from_iter(self.trial.arm.iter().map(|spec| spec.as_it_is_in(&run, &*answerer)));
        let mut arms = answerer.arms(&specs, &drawn.items[0])?;
        let items = drawn.unseen_by(&arms, &*answerer)?;
        if conventions.has_random_control {
            arms.extend(Vec::from_iter(
                arms.iter().filter_map(|arm| answerer.with_random_directions(arm)),
            ));
        }
        let arms = collect(&*answerer, &mut run, &items, &arms)?;
        Ok(Answered { items, arms, settings: run.settings().clone() })
    }

    fn report(
        &self,
        benchmark: &dyn Benchmark,
        Answered { items, arms, settings }: &Answered,
    ) -> Result<()> {
        let report = Report::new(benchmark, items, arms, settings);
        report.write(&self.out)?;
        write!(std::io::stdout(), "{report}").context("cannot print the report")
    }
}
