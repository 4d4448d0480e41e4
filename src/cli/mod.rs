//! The `pti` command.

mod bench;
mod caption;
mod catalog;
mod check;
mod config;
mod defaults;
mod detail;
mod device;
mod directions;
mod download;
mod engine;
mod eval;
mod examples;
mod extract;
mod fidelity;
mod fit;
mod labels;
mod loaded;
mod logging;
mod model;
mod overwrite;
mod serve;
mod trial;
mod tune;
mod verify;

use std::io::{ErrorKind, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::{ArgMatches, CommandFactory, FromArgMatches, Parser};

use logging::Log;

/// The exit code of a program that SIGPIPE has ended.
const CLOSED_PIPE: u8 = 141;

/// An OpenAI-compatible server for vision-language models, with Prefill-Time Intervention
#[derive(Parser)]
#[command(name = "pti", version, after_help = examples::OF_ALL)]
enum Command {
    /// Serve a model over HTTP
    #[command(after_help = examples::SERVE)]
    Serve(Box<serve::Args>),
    /// Describe photos or read their fields, and show what is probably invented
    #[command(after_help = examples::CAPTION)]
    Caption(Box<caption::Args>),
    /// Check existing captions against their photos, and list the most doubtful first
    #[command(after_help = examples::VERIFY)]
    Verify(Box<verify::Args>),
    /// Learn a direction file from photos, with or without labels
    #[command(after_help = examples::FIT)]
    Fit(Box<fit::Args>),
    /// Make a direction file from labelled photos, by the paper's method
    #[command(after_help = examples::EXTRACT)]
    Extract(extract::Args),
    /// Measure whether steering or checking helps, on a benchmark
    #[command(subcommand, after_help = examples::EVAL)]
    Eval(Box<eval::Command>),
    /// Search for the strengths that help most, or calibrate the check
    #[command(after_help = examples::TUNE)]
    Tune(Box<tune::Args>),
    /// Work with direction files
    #[command(subcommand, after_help = examples::DIRECTIONS)]
    Directions(directions::Command),
    /// Compare the tuned kernels with their portable forms
    Check(check::Args),
    /// Measure first token, decode speed, throughput and the cost of steering
    #[command(after_help = examples::BENCH)]
    Bench(bench::Args),
    /// Measure how far a --dtype strays from f32, on captions of your photos
    #[command(after_help = examples::FIDELITY)]
    Fidelity(fidelity::Args),
    /// Print a script that completes commands and flags in your shell
    #[command(after_help = examples::COMPLETIONS)]
    Completions { shell: clap_complete::Shell },
}

/// Runs `pti` with this process's arguments and environment.
pub fn run() -> ExitCode {
    if let Some(code) = crate::prompt::serve_parent() {
        return code;
    }
    let command = parse();
    let log = match &command {
        Ok(Command::Serve(args)) => Log::of_server(args.log_format),
        _ => Log::of_command(),
    };
    match command.and_then(dispatch) {
        Ok(code) => code,
        Err(error) if is_closed_pipe(&error) => CLOSED_PIPE.into(),
        Err(error) => {
            log.report(&error);
            ExitCode::FAILURE
        }
    }
}

/// Whether whatever read the output, such as `head`, has had enough.
fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error
        .downcast_ref::<std::io::Error>()
        .is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
}

fn parser() -> clap::Command {
    without_empty_variables(Command::command())
}

/// An empty variable counts as unset, since Compose files and shell defaults make them.
fn without_empty_variables(command: clap::Command) -> clap::Command {
    let unset_if_empty = |flag: clap::Arg| match flag.get_env().and_then(std::env::var_os) {
        Some(value) if value.is_empty() => flag.env(None),
        _ => flag,
    };
    command.mut_args(unset_if_empty).mut_subcommands(without_empty_variables)
}

fn parse() -> Result<Command> {
    let matches = parser().try_get_matches().unwrap_or_else(|error| exit_with(&error));
    if let Some((_, benchmark)) =
        matches.subcommand_matches("eval").and_then(ArgMatches::subcommand)
    {
        eval::check_flags(benchmark)?;
    }
    let mut command = Command::from_arg_matches(&matches)?;
    if let Command::Serve(args) = &mut command
        && let Some(path) = &args.config
    {
        **args = config::parse_with(path)?;
    }
    Ok(command)
}

/// As `clap::Error::exit`, in plainer words.
fn exit_with(error: &clap::Error) -> ! {
    match crate::support::wording::of_flag(error) {
        Some(refusal) => {
            let message = format!("{refusal}\n\nFor more information, try '--help'.\n");
            clap::Error::raw(error.kind(), message).exit()
        }
        None => error.exit(),
    }
}

fn dispatch(command: Command) -> Result<ExitCode> {
    let done = match command {
        Command::Serve(args) => serve::run(*args),
        Command::Caption(args) => return caption::run(*args),
        Command::Verify(args) => return verify::run(*args),
        Command::Fit(args) => fit::run(*args),
        Command::Extract(args) => extract::run(args),
        Command::Eval(command) => eval::run(*command),
        Command::Tune(args) => tune::run(*args),
        Command::Directions(command) => directions::run(command),
        Command::Check(args) => check::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Fidelity(args) => fidelity::run(args),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Command::command(), "pti", &mut script);
            Ok(std::io::stdout().write_all(&script)?)
        }
    };
    done.map(|()| ExitCode::SUCCESS)
}
