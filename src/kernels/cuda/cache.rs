//! The paged cache. It keeps the portable cache's storage, so either can do any operation on it.

use std::sync::{Arc, Weak};

use candle_core::{Result, Tensor};

use super::attention::{Heads, PagedPass};
use super::gpu::Gpu;
use super::graphs::Graphs;
use super::launch::{CopyBlocks, MOST_NUDGES, Shift};
use super::plan::{self, Plan};
use crate::kernels::portable::cache::Cache;
use crate::kernels::{
    BLOCK_TOKENS, BlockId, CacheShape, KvCache, Layers, Nudge, Operation, Part, Pass, Rotation,
    Segment,
};

/// One launch writes the cache and the next attends, so these are replaced together.
const ATTENTION: [Operation; 3] =
    [Operation::CacheWrite, Operation::PrefillAttention, Operation::DecodeAttention];

pub struct PagedCache {
    gpu: Arc<Gpu>,
    heads: Heads,
    blocks: usize,
    graphs: Graphs,
    graph_sizes: Vec<usize>,
    most_splits: usize,
    portable: Cache,
    replaced: Vec<Operation>,
    /// The directions that have been uploaded, each kept while the host's copy lives. Unless they
    /// are weighted, each head's direction is scaled to length one.
    directions: Vec<(Weak<[f32]>, Tensor)>,
}

impl PagedCache {
    pub fn new(gpu: Arc<Gpu>, shape: CacheShape, heads: usize, blocks: usize) -> Result<Self> {
        Ok(Self {
            portable: Cache::new(shape, blocks, gpu.dtype, gpu.driver.device())?,
            heads: Heads { queries: heads, keys: shape.kv_heads, head_dim: shape.head_dim },
            graphs: Graphs::default(),
            graph_sizes: Vec::new(),
            most_splits: usize::MAX,
            replaced: Vec::new(),
            directions: Vec::new(),
            gpu,
            blocks,
        })
    }

    fn replaces(&self, operations: &[Operation]) -> bool {
        self.replaced.iter().any(|operation| operations.contains(operation))
    }

    /// The kernels do no bounds checks, so block ids are checked here.
    fn assert_owns(&self, mut blocks: impl Iterator<Item = BlockId>) {
        assert!(blocks.all(|block| (block as usize) < self.blocks), "a block is outside the cache");
    }

    fn plan(&self, segments: &[Segment], rotation: &Rotation, padding: usize) -> Plan {
        let plan = Plan::new(segments, rotation, self.heads.group(), padding);
        assert!(2 * rotation.pairs <= self.heads.head_dim);
        self.assert_owns(plan.words[plan.layout.tables..].iter().copied());
        plan
    }

    fn directions(
        &mut self,
        &Nudge { directions: host, is_weighted, .. }: &Nudge,
    ) -> Result<Tensor> {
        assert_eq!(host.len(), self.portable.shape.dims().iter().product::<usize>());
        self.directions.retain(|(host, _)| host.strong_count() > 0);
        let key = Arc::downgrade(host);
        if let Some((_, known)) = self.directions.iter().find(|(uploaded, _)| uploaded.ptr_eq(&key))
        {
            return Ok(known.clone());
        }
        let mut values = host.to_vec();
        if !is_weighted {
            for head in values.chunks_mut(self.heads.head_dim) {
                let length = head.iter().map(|x| x * x).sum::<f32>().sqrt().max(1e-12);
                head.iter_mut().for_each(|x| *x /= length);
            }
        }
        let uploaded = self.gpu.upload(&values)?;
        self.directions.push((key, uploaded.clone()));
        Ok(uploaded)
    }
}

impl KvCache for PagedCache {
    fn begin<'a>(
        &'a mut self,
        segments: &'a [Segment<'a>],
        rotation: &'a Rotation,
    ) -> Result<Box<dyn Pass + 'a>> {
        if self.replaces(&ATTENTION) {
            return self.portable.begin(segments, rotation);
        }
        let Plan { layout, words, longest_context } = self.plan(segments, rotation, 0);
        let gpu = &*self.gpu;
        let heads = self.heads;
        let planes = &self.portable.layers;
        Ok(Box::new(PagedPass {
            gpu,
            heads,
            planes,
            plan: gpu.upload(&words)?,
            layout,
            longest_context: longest_context.min(self.most_splits.saturating_mul(plan::SHEET)),
        }))
    }

    fn decode(
        &mut self,
        segments: &[Segment],
        rotation: &Rotation,
        x: &Tensor,
        layers: &Layers,
    ) -> Result<Tensor> {
        let size = self.graph_sizes.iter().find(|&&size| size >= segments.len());
        let plan = size.map(|size| self.plan(segments, rotation, size - segments.len()));
        let Some(plan) = plan.filter(Graphs::has_room_for) else {
            return layers(x, &mut *self.begin(segments, rotation)?);
        };
        let gpu = &*self.gpu;
        let heads = self.heads;
        let planes = &self.portable.layers;
        let layout = plan.layout;
        let network = |x: &Tensor, plan: &Tensor| {
            layers(
                x,
                &mut PagedPass {
                    gpu,
                    heads,
                    planes,
                    plan: plan.clone(),
                    layout,
                    longest_context: usize::MAX,
                },
            )
        };
        // SAFETY: a graph is replayed only here, while the same `layers`, and so their weights, and
        // the planes are borrowed.
        unsafe { self.graphs.run(gpu, &plan, x, &network) }
    }

    fn allow_replay(&mut self, rows: usize) -> Vec<usize> {
        let is_off = self.replaces(&ATTENTION) || self.replaces(&[Operation::GraphReplay]);
        self.graph_sizes = plan::graph_sizes(if is_off { 0 } else { rows });
        self.graph_sizes.clone()
    }

    fn limit_splits(&mut self, most: usize) {
        self.most_splits = most;
    }

    fn copy_blocks(&mut self, copies: &[(BlockId, BlockId)]) -> Result<()> {
        if copies.is_empty() || self.replaces(&[Operation::BlockCopy]) {
            return self.portable.copy_blocks(copies);
        }
        let pairs: Vec<BlockId> = copies.iter().flat_map(|&(from, to)| [from, to]).collect();
        self.assert_owns(pairs.iter().copied());
        let gpu = &self.gpu;
        let pairs = self.gpu.upload(&pairs)?;
        let block_vectors = BLOCK_TOKENS * self.heads.keys * self.heads.head_dim / 8;
        let copy = CopyBlocks {
            cache: gpu.address(&self.portable.stored)?,
            pairs: gpu.address(&pairs)?,
            plane_vectors: (self.blocks * block_vectors) as u64,
            block_vectors: block_vectors as u32,
            count: copies.len() as u32,
        };
        // SAFETY: the blocks are in the cache, which has two planes for each layer.
        unsafe { gpu.run(copy.over(2 * self.portable.shape.layers)) }
    }

    fn shift(&mut self, nudges: &[Nudge]) -> Result<()> {
        let places = plan::places(nudges);
        if places.is_empty() || nudges.len() > MOST_NUDGES || self.replaces(&[Operation::Shift]) {
            return self.portable.shift(nudges);
        }
        self.assert_owns(places.iter().map(|place| place.slot / BLOCK_TOKENS as u32));
        let uploaded = self.gpu.upload(&places)?;
        let CacheShape { layers, kv_heads, head_dim } = self.portable.shape;
        let mut shift = Shift {
            cache: self.gpu.address(&self.portable.stored)?,
            places: self.gpu.address(&uploaded)?,
            plane_slots: (self.blocks * BLOCK_TOKENS) as u64,
            layers: layers as u32,
            kv_heads: kv_heads as u32,
            head_dim: head_dim as u32,
            ..Shift::default()
        };
        for (index, nudge) in nudges.iter().enumerate() {
            let directions = self.directions(nudge)?;
            shift.directions[index] = self.gpu.address(&directions)?;
            shift.strengths[index] = nudge.strength;
        }
        // SAFETY: the places are in the cache, and `self` keeps the directions while the nudges do.
        unsafe { self.gpu.run(shift.over(places.len())?) }
    }

    fn use_portable(&mut self, operation: Operation) -> bool {
        self.replaced.push(operation);
        true
    }

    fn read(&self, part: Part, slots: &[u32]) -> Result<Tensor> {
        self.portable.read(part, slots)
    }
}
