//! A checkpoint's files: finding them, and reading their tensors.

mod archive;
mod checkpoint;
mod pickle;
mod quantized;
mod weights;

pub use archive::Archive;
pub use checkpoint::Checkpoint;
pub use quantized::Format;
pub use weights::{Renames, Weights};
