//! Attention over the paged cache, and within a tower's windows.

use std::sync::Arc;

use candle_core::{DType, Result, Tensor, bail};

use super::gpu::Gpu;
use super::launch::{Attend, Merge, NULL, Rotate};
use super::plan::{self, Layout};
use crate::kernels::portable::cache::gather;
use crate::kernels::{self, Part, Pass, Rotation, WindowAttention};

#[derive(Clone, Copy)]
pub struct Heads {
    pub queries: usize,
    pub keys: usize,
    pub head_dim: usize,
}

impl Heads {
    pub fn group(self) -> usize {
        self.queries / self.keys
    }

    fn qkv_width(self) -> usize {
        (self.queries + 2 * self.keys) * self.head_dim
    }

    fn rotate(self, pairs: usize) -> Rotate {
        Rotate {
            pairs: pairs as u32,
            heads: self.queries as u32,
            kv_heads: self.keys as u32,
            head_dim: self.head_dim as u32,
            ..Rotate::default()
        }
    }

    /// For queries, keys and values that each have a tensor of their own.
    fn attend(self, rows: usize) -> Attend {
        Attend {
            rows: rows as u32,
            query_stride: (self.queries * self.head_dim) as u32,
            key_stride: (self.keys * self.head_dim) as u32,
            group: self.group() as u32,
            head_dim: self.head_dim as u32,
            ..Attend::default()
        }
    }
}

pub struct PagedPass<'a> {
    pub gpu: &'a Gpu,
    pub heads: Heads,
    /// Each layer's keys and values. They have every block that the plan names.
    pub planes: &'a [[Tensor; 2]],
    pub plan: Tensor,
    pub layout: Layout,
    /// Used only to choose how many parts each context is split into.
    pub longest_context: usize,
}

impl Pass for PagedPass<'_> {
    fn recall(&self, layer: usize, part: Part, slots: &[u32]) -> Result<Tensor> {
        gather(&self.planes[layer][part as usize], slots)
    }

    fn spans(&self) -> Result<Tensor> {
        self.plan.narrow(0, self.layout.spans, self.layout.slots - self.layout.spans)
    }

    fn attend(&mut self, layer: usize, qkv: &Tensor) -> Result<Tensor> {
        let Self { gpu, heads, layout, .. } = *self;
        let rows = layout.rows;
        let plan = gpu.address(&self.plan)?;
        let planned = |start: usize| plan + 4 * start as u64;
        let by_head = || gpu.output((rows, heads.queries * heads.head_dim), gpu.dtype);
        let rotated = by_head()?;
        let out = by_head()?;
        let [keys, values] = &self.planes[layer];
        let queries = gpu.address(&rotated)?;
        let keys = gpu.address(keys)?;
        let values = gpu.address(values)?;
        let rotate = Rotate {
            qkv: gpu.matrix(qkv, rows, heads.qkv_width())?,
            cos: plan,
            sin: planned(layout.sin),
            slots: planned(layout.slots),
            queries,
            keys,
            values,
            ..heads.rotate(layout.pairs)
        };
        // SAFETY: the plan has angles and a slot for each row, and its slots lie in the planes.
        unsafe { gpu.run(rotate.over(rows))? };

        let unsplit = heads.attend(rows).over(layout.task_count, heads.keys, 1)?;
        let thread_blocks = layout.task_count * heads.keys;
        let splits =
            plan::splits(thread_blocks, self.longest_context, gpu.thread_blocks_at_once(&unsplit)?);
        let partial = (splits, rows, heads.queries, heads.head_dim + 1);
        let partial = (splits > 1).then(|| gpu.output(partial, DType::F32)).transpose()?;
        let attend = Attend {
            queries,
            keys,
            values,
            tasks: planned(layout.tasks),
            tables: planned(layout.tables),
            out: gpu.address(&out)?,
            partial: gpu.optional(&partial)?,
            ..heads.attend(rows)
        };
        // SAFETY: the plan's tasks cover these rows, and its tables name blocks of the planes.
        unsafe { gpu.run(attend.over(layout.task_count, heads.keys, splits)?)? };
        if attend.partial != NULL {
            let merge = Merge {
                partial: attend.partial,
                out: attend.out,
                splits: splits as u32,
                head_dim: attend.head_dim,
            };
            // SAFETY: both tensors have a vector for each head of each row.
            unsafe { gpu.run(merge.over(rows * heads.queries))? };
        }
        Ok(out)
    }
}

pub struct Windows {
    pub gpu: Arc<Gpu>,
    pub heads: Heads,
}

impl WindowAttention for Windows {
    fn forward(
        &self,
        qkv: &Tensor,
        windows: &[usize],
        rotation: Option<&Rotation>,
    ) -> Result<Tensor> {
        self.over(windows, rotation)?(qkv)
    }

    fn over<'a>(
        &'a self,
        windows: &'a [usize],
        rotation: Option<&'a Rotation>,
    ) -> Result<Box<kernels::Attend<'a>>> {
        let rows = windows.iter().sum();
        if rotation.is_some_and(|angles| angles.cos.len() * 2 != rows * self.heads.head_dim) {
            bail!("the rotation does not fit {rows} rows");
        }
        let upload =
            |angles: &Rotation| Ok([self.gpu.upload(&angles.cos)?, self.gpu.upload(&angles.sin)?]);
        let tasks = plan::window_tasks(windows);
        let plan = WindowPlan {
            rows,
            task_count: tasks.len(),
            tasks: self.gpu.upload(&tasks)?,
            rotation: rotation.map::<Result<_>, _>(upload).transpose()?,
        };
        Ok(Box::new(move |qkv| self.attend(&qkv.contiguous()?, &plan)))
    }
}

/// What a tower's layers share, on the device.
struct WindowPlan {
    rows: usize,
    task_count: usize,
    tasks: Tensor,
    /// Cosines and sines.
    rotation: Option<[Tensor; 2]>,
}

impl Windows {
    fn attend(&self, qkv: &Tensor, plan: &WindowPlan) -> Result<Tensor> {
        let gpu = &self.gpu;
        let heads = self.heads;
        let rows = plan.rows;
        let source = gpu.matrix(qkv, rows, heads.qkv_width())?;
        let width = heads.queries * heads.head_dim;
        let rotate = |rotation| self.rotate(source, rows, rotation);
        let rotated = plan.rotation.as_ref().map(rotate).transpose()?;
        // In elements: from one row to the next, and from queries to keys to values.
        let (first, stride, gap) = match &rotated {
            Some(rotated) => (gpu.address(rotated)?, width, rows * width),
            None => (source, 3 * width, width),
        };
        let out = gpu.output((rows, width), gpu.dtype)?;
        let attend = Attend {
            queries: first,
            keys: first + 2 * gap as u64,
            values: first + 4 * gap as u64,
            tasks: gpu.address(&plan.tasks)?,
            out: gpu.address(&out)?,
            query_stride: stride as u32,
            key_stride: stride as u32,
            ..heads.attend(rows)
        };
        // SAFETY: the windows add up to the tensors' rows.
        unsafe { gpu.run(attend.over(plan.task_count, heads.keys, 1)?)? };
        Ok(out)
    }

    /// Returns the rotated queries, the rotated keys and the values, as `[3, rows, width]`.
    fn rotate(&self, qkv: u64, rows: usize, [cos, sin]: &[Tensor; 2]) -> Result<Tensor> {
        let gpu = &self.gpu;
        let heads = self.heads;
        let rotated = gpu.output((3, rows, heads.queries * heads.head_dim), gpu.dtype)?;
        let part = |index| gpu.address(&rotated.get(index)?);
        let rotate = Rotate {
            qkv,
            cos: gpu.address(cos)?,
            sin: gpu.address(sin)?,
            queries: part(0)?,
            keys: part(1)?,
            values: part(2)?,
            ..heads.rotate(heads.head_dim / 2)
        };
        // SAFETY: the caller has checked `qkv`, and the angles and the three parts have its rows.
        unsafe { gpu.run(rotate.over(rows))? };
        Ok(rotated)
    }
}
