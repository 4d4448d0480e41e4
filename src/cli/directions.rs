//! `pti directions`.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::Result;

use super::download::LocalFile;
use super::overwrite::OverwriteArg;
use crate::steering::{self, PHOTOS, TUNING_PHOTOS, open};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print a file's shape, strengths and provenance
    Show {
        /// The direction file, or a built-in one's name
        file: PathBuf,
    },
    /// Write random directions in the place of a file's, as a control for `pti eval --url`
    Random {
        /// The direction file to imitate, or a built-in one's name
        file: PathBuf,
        /// The direction file to write
        #[arg(long, value_name = "FILE", default_value = "random.safetensors")]
        out: PathBuf,

        #[command(flatten)]
        replacing: OverwriteArg,
    },
    /// Convert the PTI authors' .pt files, and store the paper's strengths with them
    Import {
        /// The image directions, such as steering_img_100.pt
        #[arg(long, value_name = "FILE|URL")]
        image: PathBuf,

        /// The text directions, such as steering_txt_100.pt
        #[arg(long, value_name = "FILE|URL")]
        text: PathBuf,

        /// The model that they were made with, such as llava-hf/llava-1.5-7b-hf
        #[arg(long, value_name = "NAME")]
        model: String,

        /// The direction file to write
        #[arg(long, value_name = "FILE")]
        out: PathBuf,

        #[command(flatten)]
        replacing: OverwriteArg,
    },
}

pub fn run(command: Command) -> Result<()> {
    match command {
        Command::Show { file } => show(&file),
        Command::Random { file, out, replacing } => {
            replacing.claim(&out, None)?;
            open(&file)?.randomized(0).write(&out)
        }
        Command::Import { image, text, model, out, replacing } => {
            replacing.claim(&out, None)?;
            let image = LocalFile::from_path_or_url(image)?;
            let text = LocalFile::from_path_or_url(text)?;
            let [image, text] = [&image, &text].map(|file| (&*file.path, &*file.origin));
            steering::import(image, text, model)?.write(&out)?;
            show(&out)
        }
    }
}

fn show(file: &Path) -> Result<()> {
    let directions = open(file)?;
    let mut out = std::io::stdout().lock();
    // Anyone may have written the file, and its text must not drive the terminal.
    let mut row = |name: &str, value: &str| {
        writeln!(out, "{}", format!("{name:<18} {value}").replace(char::is_control, " "))
    };
    row("model", &directions.model)?;
    row("shape", &directions.shape.to_string())?;
    row("strengths", &directions.strengths.to_string())?;
    if directions.is_fitted {
        row("weights", "each head's is the length of its direction")?;
    }
    for (name, vector) in directions.named() {
        row(name, &format!("length {:.3}", steering::length(vector)))?;
    }
    for (key, value) in &directions.provenance {
        match key.as_str() {
            PHOTOS | TUNING_PHOTOS => row(key, &directions.photos(key).count().to_string())?,
            _ => row(key, value)?,
        }
    }
    Ok(())
}
