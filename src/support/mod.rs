//! What any program needs, and knows nothing of models.

pub mod parallel;
pub mod progress;
pub mod retry;
pub mod wording;
