//! The readers of PDF and HEIC files can loop, overflow their stack or fill the memory. So they run
//! in a child process under limits, once to list a file's pages and once for each page.

use std::io::{Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};

use anyhow::Result;
use image::RgbImage;
use rlimit::Resource;
use serde::{Deserialize, Serialize};

use super::{PictureError, heic, pdf};
use crate::prompt::layouts::Size;

/// The first argument that makes this program the child. The second is its job, as JSON.
const ARGUMENT: &str = "--read-picture-for-parent";

/// The child's exit code when its output says why it refuses the file.
const REFUSED: u8 = 10;

/// The signal for a process that has used up its time.
const SIGXCPU: i32 = 24;

/// Processor time, to list the pages and to draw one.
const SECONDS_TO_LIST: u64 = 5;
const SECONDS_TO_DRAW: u64 = 20;

const MOST_BYTES: u64 = 2 << 30;

#[derive(Clone, Copy, Deserialize, Serialize)]
pub enum Job {
    ListPdf,
    DrawPdf {
        page: usize,
        size: Size,
    },
    MeasureHeic,
    /// Each side is divided by `reduction`.
    DecodeHeic {
        reduction: u32,
    },
}

impl Job {
    /// For the jobs that give each page's size.
    pub fn sizes(self, file: &[u8]) -> Result<Vec<Size>, PictureError> {
        serde_json::from_slice(&self.ask(file)?).map_err(|_| self.fault("is damaged"))
    }

    /// For the jobs that give pixels.
    pub fn picture(self, file: &[u8]) -> Result<RgbImage, PictureError> {
        let mut pixels = self.ask(file)?;
        let size = pixels.split_off(pixels.len().saturating_sub(size_of::<[u32; 2]>()));
        let size = bytemuck::try_pod_read_unaligned::<[u32; 2]>(&size).ok();
        let picture = size.and_then(|[width, height]| RgbImage::from_raw(width, height, pixels));
        picture.ok_or_else(|| self.fault("is damaged"))
    }

    fn ask(self, file: &[u8]) -> Result<Vec<u8>, PictureError> {
        let run = || {
            let mut command = Command::new(this_program()?);
            command.arg(ARGUMENT).arg(serde_json::to_string(&self)?).env_clear();
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null());
            let mut child = command.spawn()?;
            // It reads all before it writes. If it ends sooner, its status says why.
            let _ = child.stdin.take().expect("it is piped").write_all(file);
            child.wait_with_output()
        };
        let output = run().map_err(PictureError::NoChild)?;
        match output.status {
            status if status.success() => Ok(output.stdout),
            status if status.code() == Some(REFUSED.into()) => {
                Err(PictureError::Refused(String::from_utf8_lossy(&output.stdout).into()))
            }
            status if status.signal() == Some(SIGXCPU) => Err(self.fault("takes too long to draw")),
            _ => Err(self.fault("is damaged, or takes too much memory to draw")),
        }
    }

    fn fault(self, cause: &str) -> PictureError {
        PictureError::Refused(match self {
            Self::ListPdf | Self::DrawPdf { .. } => format!("the PDF {cause}"),
            Self::MeasureHeic | Self::DecodeHeic { .. } => format!("the HEIC file {cause}"),
        })
    }

    fn run(self) -> Result<Vec<u8>> {
        let (seconds, bytes) = match self {
            Self::ListPdf | Self::MeasureHeic => (SECONDS_TO_LIST, MOST_BYTES),
            // Such a photo counts as half, but is decoded whole before it is reduced.
            Self::DecodeHeic { reduction: 2.. } => (2 * SECONDS_TO_DRAW, 2 * MOST_BYTES),
            _ => (SECONDS_TO_DRAW, MOST_BYTES),
        };
        for (resource, most) in
            [(Resource::CORE, 0), (Resource::CPU, seconds), (Resource::DATA, bytes)]
        {
            // It fails only where the limit is lower already, or the system has none of this kind.
            let _ = resource.get().and_then(|(soft, hard)| resource.set(most.min(soft), hard));
        }
        let mut file = Vec::new();
        std::io::stdin().read_to_end(&mut file)?;
        let picture = match self {
            Self::ListPdf => return Ok(serde_json::to_vec(&pdf::sizes(file)?)?),
            Self::MeasureHeic => return Ok(serde_json::to_vec(&[heic::size(&file)?])?),
            Self::DrawPdf { page, size } => pdf::draw(file, page, size)?,
            Self::DecodeHeic { reduction } => heic::decode(&file, reduction)?,
        };
        // The size comes last, so that neither process has to move the pixels.
        let size = [picture.width(), picture.height()];
        let mut output = picture.into_raw();
        output.extend(bytemuck::bytes_of(&size));
        Ok(output)
    }
}

/// `None` unless this process was started as the child.
pub fn serve_parent() -> Option<ExitCode> {
    let mut arguments = std::env::args_os().skip(1);
    arguments.next().filter(|first| first == ARGUMENT)?;
    let job: Job = serde_json::from_slice(arguments.next()?.as_encoded_bytes()).ok()?;
    let (output, code) = match job.run() {
        Ok(output) => (output, ExitCode::SUCCESS),
        Err(cause) => (cause.to_string().into(), REFUSED.into()),
    };
    let mut out = std::io::stdout().lock();
    Some(out.write_all(&output).and_then(|()| out.flush()).map_or(ExitCode::FAILURE, |()| code))
}

/// On Linux this still leads to the running program after an upgrade has replaced its file.
fn this_program() -> std::io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}
