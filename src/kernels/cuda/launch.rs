//! The kernels' arguments and grids. The structs match those in `device/` field for field, and are
//! explained there.

use bytemuck::{Pod, Zeroable};
use candle_core::{Result, bail};

use crate::kernels::{Bits, Filters};

pub type Address = u64;
pub const NULL: Address = 0;

pub const MOST_NUDGES: usize = 4;
const WARP: usize = 32;

/// The size of a thread block, for kernels whose warps do not cooperate.
const THREADS: usize = 256;

/// The head sizes that attention is compiled for. Others are padded to the next.
const ATTEND_KERNELS: [(u32, &str); 5] =
    [(32, "attend32"), (64, "attend64"), (80, "attend80"), (128, "attend128"), (256, "attend256")];

pub struct Launch<Args> {
    pub kernel: &'static str,
    pub grid: [usize; 3],
    pub threads: usize,
    pub args: Args,
}

/// Declares C structs. An odd last word is followed by `_pad`, as C pads it.
macro_rules! arguments {
    ($($name:ident { $($field:ident: $type:ty),+ })+) => {$(
        #[repr(C)]
        #[derive(Clone, Copy, Default, Pod, Zeroable)]
        pub struct $name { $(pub $field: $type),+ }
    )+};
}

arguments! {
    Finish { product: Address, bias: Address, residual: Address, out: Address, width: u32, activation: u32 }
    Attenuate { x: Address, gates: Address, width: u32, _pad: u32 }
    Gather { table: Address, indices: Address, out: Address, height: u32, width: u32 }
    Transform { x: Address, factors: Address, out: Address, width: u32, _pad: u32 }
    Levels { levels: Address, grids: Address, outputs: u32, groups: u32 }
    Expand { matrix: Levels, out: Address }
    Project { matrix: Levels, x: Address, out: Address, rows: u32, _pad: u32 }
    Recur {
        x: Address, spans: Address, states: Address,
        filters: Address, decay_rates: Address, step_biases: Address, scale: Address, out: Address,
        key_heads: u32, key_dim: u32, value_dim: u32, taps: u32, eps: f32, _pad: u32
    }
    Normalize {
        x: Address, residual: Address, scale: Address, bias: Address, out: Address,
        width: u32, row_stride: u32, eps: f32, _pad: u32
    }
    Rotate {
        qkv: Address, cos: Address, sin: Address, slots: Address,
        queries: Address, keys: Address, values: Address,
        heads: u32, kv_heads: u32, head_dim: u32, pairs: u32
    }
    Task { first_row: u32, start: u32, end: u32, seen: u32, table: u32 }
    Attend {
        queries: Address, keys: Address, values: Address, tasks: Address, tables: Address,
        out: Address, partial: Address,
        rows: u32, query_stride: u32, key_stride: u32, group: u32, head_dim: u32, aligned: u32,
        scale: f32, _pad: u32
    }
    Merge { partial: Address, out: Address, splits: u32, head_dim: u32 }
    CopyBlocks { cache: Address, pairs: Address, plane_vectors: u64, block_vectors: u32, count: u32 }
    Place { slot: u32, part: u32, nudges: u32 }
    Shift {
        cache: Address, places: Address,
        directions: [Address; MOST_NUDGES], strengths: [f32; MOST_NUDGES],
        plane_slots: u64, layers: u32, kv_heads: u32, head_dim: u32, _pad: u32
    }
    List { start: u32, count: u32 }
    Order {
        row: u32, filters: Filters, biases: List, penalties: List, banned: List, allowed: List,
        report: List
    }
    Sample { logits: Address, orders: Address, scores: Address, results: Address, vocabulary: u32, _pad: u32 }
}

/// `c = aᵀ b` in cuBLAS's terms: column-major, `a` is k x m, `b` is k x n, and none is padded.
#[derive(Clone, Copy)]
pub struct Gemm {
    pub a: Address,
    pub b: Address,
    pub c: Address,
    pub m: usize,
    pub n: usize,
    pub k: usize,
}

/// A thread block for each row and each [`THREADS`] of `width`.
fn by_rows<Args>(kernel: &'static str, rows: usize, width: usize, args: Args) -> Launch<Args> {
    Launch { kernel, grid: [rows, width.div_ceil(THREADS), 1], threads: THREADS, args }
}

/// Whole warps that cover `width` in about `each` passes.
fn threads_for(width: u32, each: usize) -> usize {
    (width as usize).div_ceil(each).next_multiple_of(WARP).min(1024)
}

impl Finish {
    pub fn over(self, rows: usize) -> Launch<Self> {
        by_rows("finish", rows, self.width as usize, self)
    }
}

impl Gather {
    pub fn over(self, rows: usize) -> Launch<Self> {
        by_rows("gather", rows, self.width as usize, self)
    }
}

impl Attenuate {
    pub fn over(self, rows: usize) -> Launch<Self> {
        by_rows("attenuate", rows, self.width as usize, self)
    }
}

impl Transform {
    pub fn over(self, rows: usize) -> Launch<Self> {
        by_rows("transform", rows, self.width as usize / 2, self)
    }
}

impl Expand {
    pub fn of(self, bits: Bits) -> Launch<Self> {
        let kernel = if bits == Bits::Four { "expand4" } else { "expand8" };
        by_rows(kernel, self.matrix.outputs as usize, self.matrix.groups as usize, self)
    }
}

impl Project {
    pub fn of(self, bits: Bits) -> Launch<Self> {
        let kernel = if bits == Bits::Four { "project4" } else { "project8" };
        let grid = [self.matrix.outputs.div_ceil(16) as usize, self.rows.div_ceil(32) as usize, 1];
        Launch { kernel, grid, threads: 8 * WARP, args: self }
    }
}

impl Recur {
    pub fn over(self, spans: usize, heads: usize) -> Result<Launch<Self>> {
        let Self { key_dim, value_dim, taps, .. } = self;
        if key_dim.max(value_dim) > 128 || taps > 4 {
            bail!("there is no kernel for memories of {key_dim} x {value_dim} with {taps} taps");
        }
        Ok(Launch { kernel: "recur", grid: [spans, heads, 1], threads: 128, args: self })
    }
}

impl Normalize {
    pub fn over(self, rows: usize, vectors: usize) -> Launch<Self> {
        Launch {
            kernel: "normalize",
            grid: [rows, vectors, 1],
            threads: threads_for(self.width, 4),
            args: self,
        }
    }
}

impl Rotate {
    pub fn over(self, rows: usize) -> Launch<Self> {
        by_rows(
            "rotate",
            rows,
            ((self.heads + 2 * self.kv_heads) * self.head_dim / 2) as usize,
            self,
        )
    }
}

impl Attend {
    /// Fills in `aligned` and `scale`.
    pub fn over(mut self, tasks: usize, kv_heads: usize, splits: usize) -> Result<Launch<Self>> {
        let Some(&(_, kernel)) = ATTEND_KERNELS.iter().find(|(width, _)| self.head_dim <= *width)
        else {
            bail!("there is no kernel for heads of {}", self.head_dim)
        };
        let starts = [self.queries, self.keys, self.values, 2 * u64::from(self.head_dim)];
        self.aligned = starts.iter().all(|start| start.is_multiple_of(16)).into();
        self.scale = std::f32::consts::LOG2_E / (self.head_dim as f32).sqrt();
        Ok(Launch { kernel, grid: [tasks, kv_heads, splits], threads: 128, args: self })
    }
}

impl Merge {
    pub fn over(self, vectors: usize) -> Launch<Self> {
        Launch {
            kernel: "merge",
            grid: [vectors, 1, 1],
            threads: threads_for(self.head_dim, 1),
            args: self,
        }
    }
}

impl CopyBlocks {
    pub fn over(self, planes: usize) -> Launch<Self> {
        let grid = [(self.block_vectors as usize).div_ceil(THREADS), planes, 1];
        Launch { kernel: "copy_blocks", grid, threads: THREADS, args: self }
    }
}

impl Shift {
    pub fn over(self, places: usize) -> Result<Launch<Self>> {
        if self.head_dim > 256 {
            bail!("there is no kernel for heads of {}", self.head_dim);
        }
        Ok(by_rows("shift", places, (self.layers * self.kv_heads) as usize * WARP, self))
    }
}

impl Sample {
    pub fn over(self, draws: usize) -> Launch<Self> {
        Launch {
            kernel: "sample",
            grid: [draws, 1, 1],
            threads: threads_for(self.vocabulary, 16),
            args: self,
        }
    }
}
