//! The one seam by which anything above the engine says which tokens may come next.

/// Follows one answer, token by token.
pub trait Guide: Send + Sync {
    /// A mask with a bit set for each token that may come next. `None` if any may.
    fn allowed(&self) -> Option<&[u32]>;

    /// Whether the answer may end here, if this is one of its stop tokens.
    fn may_stop_at(&self, token: u32) -> bool;

    /// What this token would be part of, if it came next.
    fn part_of(&self, token: u32) -> Part;

    /// Fails if finding the next tokens takes too much work, which would hold up the whole batch.
    fn advance(&mut self, token: u32, spelling: &[u8]) -> anyhow::Result<()>;

    fn fork(&self) -> Box<dyn Guide>;
}

/// The one token that a mask allows, if it allows no other.
pub fn forced_by(mask: &[u32]) -> Option<u32> {
    let mut words = (0..).zip(mask).filter(|(_, bits)| **bits != 0);
    let (index, bits) = words.next()?;
    let is_alone = bits.is_power_of_two() && words.next().is_none();
    is_alone.then(|| index * u32::BITS + bits.trailing_zeros())
}

/// The parts of an answer, in their order. Stop strings apply to the text alone.
#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Thought,
    /// What ends a thought. It counts as the thought's, and is not spelt.
    Divider,
    Text,
    Calls,
}

impl Clone for Box<dyn Guide> {
    fn clone(&self) -> Self {
        self.fork()
    }
}
