//! Everything that depends on which device runs the model.

mod device;
mod rehearsal;
mod sizing;

pub use device::{DeviceChoice, Placement, Profile};
pub use rehearsal::prepare_replay;
pub use sizing::{Limits, Wishes, weights_must_fit};
