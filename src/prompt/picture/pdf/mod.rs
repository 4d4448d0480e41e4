//! PDF files. Their reader can loop, overflow its stack or fill the memory, so it runs in a child
//! process under limits, once to list the pages and once for each page.

mod child;

use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use image::RgbImage;

use super::{MOST_PAGES, PictureError};
use crate::prompt::layouts::Size;
pub use child::serve_parent;

/// The first argument that makes this program the child.
const ARGUMENT: &str = "--read-pdf-for-parent";

/// The signal for a process that has used up its time.
const SIGXCPU: i32 = 24;

/// A page's nominal size is at this many pixels to its unit, which makes 150 to the inch.
const PIXELS_TO_A_POINT: f32 = 150.0 / 72.0;

/// The child's exit code is a fault's place in [`Fault::ALL`], plus this.
const FIRST_CODE: i32 = 10;

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum Fault {
    #[error("the PDF is locked. Save a copy with no password")]
    Locked,
    #[error("the PDF is damaged")]
    Damaged,
    #[error("the PDF has more than {MOST_PAGES} pages")]
    TooLong,
    #[error("a picture in the PDF cannot be decoded")]
    Picture,
    #[error("the PDF needs a font that it does not hold. Save it with its fonts embedded")]
    Font,
    #[error("the PDF's form has values that are not drawn in it. Print it to a new PDF")]
    Form,
    #[error("the PDF takes too long to draw")]
    TooSlow,
    #[error("the PDF is damaged, or takes too much memory to draw")]
    Crashed,
}

impl Fault {
    const ALL: [Self; 6] =
        [Self::Locked, Self::Damaged, Self::TooLong, Self::Picture, Self::Font, Self::Form];
}

/// Readers allow some bytes before the mark.
pub fn is_pdf(bytes: &[u8]) -> bool {
    let has_mark = bytes[..bytes.len().min(1024)].windows(5).any(|at| at == b"%PDF-");
    has_mark && image::guess_format(bytes).is_err()
}

/// The nominal size of each page, upright. There is at least one.
pub fn sizes(file: &[u8]) -> Result<Vec<Size>, PictureError> {
    let points: Vec<(f32, f32)> =
        serde_json::from_slice(&ask(file, &[])?).or(Err(Fault::Damaged))?;
    let pixels = |points: f32| ((points * PIXELS_TO_A_POINT) as u32).max(1);
    Ok(points.into_iter().map(|(width, height)| (pixels(width), pixels(height))).collect())
}

pub fn draw(file: &[u8], page: usize, (width, height): Size) -> Result<RgbImage, PictureError> {
    let pixels = ask(file, &[page as u32, width, height])?;
    Ok(RgbImage::from_raw(width, height, pixels).ok_or(Fault::Damaged)?)
}

fn ask(file: &[u8], numbers: &[u32]) -> Result<Vec<u8>, PictureError> {
    let run = || {
        let mut command = Command::new(this_program()?);
        command.arg(ARGUMENT).args(numbers.iter().map(u32::to_string)).env_clear();
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        // It reads all before it writes. If it ends sooner, its status says why.
        let _ = child.stdin.take().expect("it is piped").write_all(file);
        child.wait_with_output()
    };
    let output = run().map_err(PictureError::NoChild)?;
    let fault = |code: i32| Fault::ALL.get(usize::try_from(code - FIRST_CODE).ok()?).copied();
    match output.status {
        status if status.success() => Ok(output.stdout),
        status if status.signal() == Some(SIGXCPU) => Err(Fault::TooSlow.into()),
        status => Err(status.code().and_then(fault).unwrap_or(Fault::Crashed).into()),
    }
}

/// On Linux this still leads to the running program after an upgrade has replaced its file.
fn this_program() -> std::io::Result<PathBuf> {
    if cfg!(target_os = "linux") { Ok("/proc/self/exe".into()) } else { std::env::current_exe() }
}
