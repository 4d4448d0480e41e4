//! Users' files: how they are read, written, resumed and replaced.

pub mod files;
pub mod journal;
