//! Decode steps recorded as CUDA graphs, one for each size of batch.

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use candle_core::{DType, Result, Tensor};

use super::gpu::{Arena, Gpu, Replay};
use super::plan::Plan;

/// A graph has room for this many blocks in each row's table, on average.
const TABLE_BLOCKS: usize = 4096;

/// Runs a network on its input and a plan, both on the device.
pub type Network<'a> = dyn Fn(&Tensor, &Tensor) -> Result<Tensor> + 'a;

#[derive(Default)]
pub struct Graphs {
    by_rows: HashMap<usize, Graph>,
    /// The newest graph's working memory. Graphs run one at a time, so a later graph shares this
    /// memory if it is large enough.
    stores: Option<[Tensor; 2]>,
}

struct Graph {
    replay: Replay,
    input: Tensor,
    plan: Tensor,
    output: Tensor,
    _stores: [Tensor; 2],
}

impl Graphs {
    pub fn has_room_for(plan: &Plan) -> bool {
        plan.words.len() <= capacity(plan)
    }

    /// `plan` is padded to a graph's size, and `x` is not.
    ///
    /// # Safety
    /// What `network` touches, beyond its arguments and the kernels' outputs, must outlive `self`.
    pub unsafe fn run(
        &mut self,
        gpu: &Gpu,
        plan: &Plan,
        x: &Tensor,
        network: &Network,
    ) -> Result<Tensor> {
        let graph = match self.by_rows.entry(plan.layout.rows) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                // SAFETY: passed on to the caller.
                new.insert(unsafe { record(gpu, &mut self.stores, plan, x, network)? })
            }
        };
        gpu.write(&graph.plan, bytemuck::cast_slice(&plan.words))?;
        graph.input.slice_set(x, 0, 0)?;
        (graph.replay)()?;
        graph.output.narrow(0, 0, x.dim(0)?)
    }
}

fn capacity(plan: &Plan) -> usize {
    plan.layout.tables + plan.layout.rows * TABLE_BLOCKS
}

/// # Safety
/// As [`Graphs::run`].
unsafe fn record(
    gpu: &Gpu,
    shared: &mut Option<[Tensor; 2]>,
    step: &Plan,
    x: &Tensor,
    network: &Network,
) -> Result<Graph> {
    let input = Tensor::zeros((step.layout.rows, x.dim(1)?), x.dtype(), x.device())?;
    let plan = Tensor::zeros(capacity(step), DType::U32, x.device())?;
    gpu.write(&plan, bytemuck::cast_slice(&step.words))?;
    // A plain run measures the memory, and lets cuBLAS load what it must not load while recording.
    let (_, needed) = gpu.within(Arena::default(), || network(&input, &plan))?;
    let fits = |stores: &[Tensor; 2]| {
        stores.iter().zip(needed).all(|(store, len)| store.elem_count() >= len)
    };
    let stores = match shared.take().filter(fits) {
        Some(stores) => stores,
        None => [
            gpu.driver.allocate(needed[0], gpu.dtype)?,
            gpu.driver.allocate(needed[1].max(1), DType::F32)?,
        ],
    };
    *shared = Some(stores.clone());

    let mut output = input.clone();
    let mut work = || network(&input, &plan).map(|result| output = result);
    let arena = Arena { stores: Some(stores.clone()), used: [0; 2] };
    // SAFETY: the graph keeps its input, plan and stores, and the caller keeps the rest.
    let (replay, _) = gpu.within(arena, || unsafe { gpu.driver.record(&mut work) })?;
    Ok(Graph { replay, input, plan, output, _stores: stores })
}
