//! The real `pti` binary, used as a user would use it.

mod access;
mod answers;
mod beams;
mod caption;
mod decoding;
mod evaluation;
mod extract;
mod families;
mod fetching;
mod fit;
mod harness;
mod import;
mod installing;
mod limits;
mod operation;
mod pictures;
mod probes;
mod real_model;
mod responses;
mod sampling;
mod scoring;
mod settings;
mod soak;
mod structured;
mod verify;
mod wire;
