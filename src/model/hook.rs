//! Hooks, through which decoding methods read or change what the networks compute. They get rows
//! and scores in f32, whatever the kernels' type.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use candle_core::{DType, Result, Tensor};

use crate::kernels::{OpenAttention, Push, moved, nudge};

/// What a hook keeps of one pass.
pub type Notes = Vec<Tensor>;

/// Sees one sequence's rows of a batch. Each call may return rows to replace those that it saw.
pub trait Hook: Send + Sync {
    fn attention(&self, _: &OpenAttention, _: &mut Notes) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn layer(&self, _: &LayerOutput, _: &mut Notes) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// Gets the sequence's last row, after the final norm.
    fn before_head(&self, _row: &Tensor, _: &mut Notes) -> Result<Option<Tensor>> {
        Ok(None)
    }
}

/// Sees one tile. A plain tower has the hook `()`.
pub trait TowerHook: Send + Sync {
    /// Gets normalised pixels on the device, with a row for each patch, and channels last.
    fn patches(&self, patches: Tensor) -> Result<Tensor> {
        Ok(patches)
    }

    fn layer(&self, _: &LayerOutput) -> Result<Option<Tensor>> {
        Ok(None)
    }

    /// Called after every layer, including SAM's in DeepSeek-VL. The kernels are then free, so the
    /// hook may run other work on them.
    fn pause(&self) -> Result<()> {
        Ok(())
    }
}

impl TowerHook for () {}

pub struct LayerOutput {
    pub index: usize,
    /// This and `output` are in the kernels' activation type.
    pub(super) before_mlp: Tensor,
    pub(super) output: Tensor,
}

impl LayerOutput {
    pub fn rows(&self) -> Result<Tensor> {
        self.output.to_dtype(DType::F32)
    }

    pub fn last_row(&self) -> Result<Tensor> {
        self.rows()?.narrow(0, self.output.dim(0)? - 1, 1)?.force_contiguous()
    }

    /// The rows, had the MLP's output been nudged before it joined the residual.
    pub fn with_mlp_nudged(&self, toward: &Tensor, push: Push) -> Result<Tensor> {
        let residual = self.before_mlp.to_dtype(DType::F32)?;
        let nudged = nudge(&(self.rows()? - &residual)?, &moved(toward, residual.device())?, push)?;
        residual + nudged
    }
}

/// Notes the last row of each layer's output. For the last layer it is taken after the final norm,
/// as in transformers.
pub struct HiddenStates;

impl Hook for HiddenStates {
    fn layer(&self, layer: &LayerOutput, notes: &mut Notes) -> Result<Option<Tensor>> {
        notes.push(layer.last_row()?);
        Ok(None)
    }

    fn before_head(&self, row: &Tensor, notes: &mut Notes) -> Result<Option<Tensor>> {
        notes.pop();
        notes.push(row.force_contiguous()?);
        Ok(None)
    }
}

/// A hook on one segment of a batch.
pub struct Hooked {
    pub hook: Arc<dyn Hook>,
    pub segment: usize,
    pub rows: Range<usize>,
    pub notes: RefCell<Notes>,
}

impl Hooked {
    pub(super) fn rows_of(&self, batch: &Tensor) -> Result<Tensor> {
        batch.narrow(0, self.rows.start, self.rows.len())
    }

    /// Calls the hook. Any rows that it returns overwrite the segment's last rows in `batch`.
    /// Returns whether there were any.
    pub(super) fn apply(
        &self,
        batch: &Tensor,
        call: impl FnOnce(&dyn Hook, &mut Notes) -> Result<Option<Tensor>>,
    ) -> Result<bool> {
        let Some(rows) = call(&*self.hook, &mut self.notes.borrow_mut())? else { return Ok(false) };
        batch.slice_set(
            &rows.to_dtype(batch.dtype())?.contiguous()?,
            0,
            self.rows.end - rows.dim(0)?,
        )?;
        Ok(true)
    }
}
