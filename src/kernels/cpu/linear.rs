//! Products with weights that are packed once, with bias, activation and residual fused in.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Zeroable;
use candle_core::{DType, Result, Tensor, bail};
use half::{bf16, f16};

use super::layout::{Element, Line, SIDE, each_line};
use super::math;
use super::memory::{Output, Pages, values};
use super::multiplier::{Multiplier, Packer, Scale, Scratch};
use super::paths::{InstructionSet, MOST_ROWS};
use super::pool::Pool;
use super::vector::Vector;
use crate::kernels::{Activation, Affine, Linear, Projection, Weight};

/// The size of a *band*: the input rows that one task multiplies by each of its panels. A band has
/// to stay in the L2 cache.
const BAND_BYTES: usize = 256 * 1024;

/// Enough tasks to even out a thread that is delayed, and few enough to keep reads sequential.
const TASKS_PER_THREAD: usize = 8;

pub struct PackedLinear<M: Multiplier> {
    set: M::Set,
    pool: Arc<Pool>,
    inputs: usize,
    outputs: usize,
    /// A *panel* holds the weights of [`SIDE`] outputs. In a gated product, each `gate` panel is
    /// followed by the matching `up` panel.
    panels: Pages<M::Weights>,
    /// This and `biases` have a line for each panel.
    scales: Vec<Line<f32>>,
    biases: Vec<Line<f32>>,
    epilogue: Epilogue,
}

#[derive(Clone, Copy)]
enum Epilogue {
    Activate(Activation),
    Gate,
}

/// One call of `forward`, as its tasks see it.
struct Product<'a, M: Multiplier> {
    rows: usize,
    /// The input, packed in strips of `M::Set::ROWS` rows.
    left: &'a [M::Inputs],
    scales: &'a [Scale],
    residual: Option<&'a [f32]>,
    output: &'a Output,
}

/// One matrix's panels, each with the scales of its outputs.
pub type Panels<'a, M> = Vec<(&'a mut [<M as Multiplier>::Weights], &'a mut Line<f32>)>;

impl<M: Packer> PackedLinear<M> {
    pub fn of_floats(set: M::Set, pool: &Arc<Pool>, weights: &Projection) -> Result<Self> {
        Self::new(set, pool, weights, |weight, panels| {
            let matrix = weight.floats()?.contiguous()?;
            let pack = match matrix.dtype() {
                DType::BF16 => pack_weights::<M, bf16>,
                DType::F16 => pack_weights::<M, f16>,
                _ => pack_weights::<M, f32>,
            };
            pack(set, pool, &matrix, panels)
        })
    }
}

impl<M: Multiplier> PackedLinear<M> {
    /// `pack` fills the panels of one matrix.
    pub fn new(
        set: M::Set,
        pool: &Arc<Pool>,
        weights: &Projection,
        pack: impl Fn(&Weight, Panels<M>) -> Result<()>,
    ) -> Result<Self> {
        let epilogue = match weights {
            Projection::Dense(_, activation) => Epilogue::Activate(*activation),
            Projection::Gated { .. } => Epilogue::Gate,
        };
        let matrices = weights.parts();
        let (outputs, inputs) = matrices[0].weight.dims()?;
        let mut biases = vec![Line::zeroed(); outputs.div_ceil(SIDE) * matrices.len()];
        let mut scales = biases.clone();
        let depth = inputs.div_ceil(M::DEPTH);
        let mut panels = Pages::zeroed(biases.len() * depth)?;
        for (which, Affine { weight, bias }) in matrices.iter().enumerate() {
            if let Some(bias) = bias {
                for (index, bias) in bias.to_dtype(DType::F32)?.to_vec1()?.chunks(SIDE).enumerate()
                {
                    biases[index * matrices.len() + which] = Line::new(bias);
                }
            }
            let panels =
                panels.chunks_mut(depth).zip(&mut scales).skip(which).step_by(matrices.len());
            pack(weight, panels.collect())?;
        }
        Ok(Self { set, pool: pool.clone(), inputs, outputs, panels, scales, biases, epilogue })
    }

    fn depth(&self) -> usize {
        self.inputs.div_ceil(M::DEPTH)
    }

    fn pack_input(&self, x: &[f32], left: &mut [M::Inputs]) -> Vec<Scale> {
        let mut scales = vec![Scale::default(); x.len() / self.inputs];
        let height = M::Set::ROWS;
        let strips = left.chunks_mut(height * self.depth()).zip(scales.chunks_mut(height));
        self.pool.run_each(strips.zip(x.chunks(height * self.inputs)), |((strip, scales), x)| {
            let mut scratch = Scratch::new();
            self.set.vectorized(
                #[inline(always)]
                || {
                    for (row, values) in x.chunks(self.inputs).enumerate() {
                        scales[row] = M::pack_inputs(
                            self.set,
                            strip,
                            scales.len(),
                            row,
                            values,
                            &mut scratch,
                        );
                    }
                },
            );
        });
        scales
    }

    #[inline(always)]
    fn affine(&self, left: (&[M::Inputs], &[Scale]), panel: usize, sums: &mut [Line<f32>]) {
        let weights = &self.panels[panel * self.depth()..][..self.depth()];
        M::product(self.set, left, (weights, &self.scales[panel]), sums);
        let Line(biases) = self.biases[panel];
        for sums in each_line(sums) {
            math::add(sums, &biases);
        }
    }

    /// Computes [`SIDE`] outputs, the `panel`th such group, for one strip of rows.
    #[inline(always)]
    fn project(&self, left: (&[M::Inputs], &[Scale]), panel: usize, sums: &mut [Line<f32>]) {
        if let Epilogue::Activate(activation) = self.epilogue {
            self.affine(left, panel, sums);
            for sums in each_line(sums) {
                math::activate(sums, activation);
            }
            return;
        }
        let gates = &mut [Line::zeroed(); MOST_ROWS][..sums.len()];
        self.affine(left, 2 * panel, gates);
        self.affine(left, 2 * panel + 1, sums);
        for (sums, Line(gates)) in each_line(sums).zip(gates) {
            for lane in 0..SIDE {
                sums[lane] *= math::silu(gates[lane]);
            }
        }
    }

    /// # Safety
    /// No other thread may fill the same strips of the same panels.
    #[inline(always)]
    unsafe fn fill(&self, product: &Product<M>, strips: Range<usize>, panels: Range<usize>) {
        let mut sums = [Line::zeroed(); MOST_ROWS];
        for panel in panels {
            let column = panel * SIDE;
            for strip in strips.clone() {
                let rows = strip * M::Set::ROWS..product.rows.min((strip + 1) * M::Set::ROWS);
                let left = &product.left[rows.start * self.depth()..rows.end * self.depth()];
                rows.clone().for_each(|row| self.prefetch(product, row, column));
                self.project((left, &product.scales[rows.clone()]), panel, &mut sums[..rows.len()]);
                for (row, Line(sums)) in rows.zip(&mut sums) {
                    // SAFETY: the caller has these rows and columns alone.
                    unsafe {
                        // A whole line has its own arm, because a copy of constant length compiles
                        // to a few moves.
                        match self.outputs - column {
                            SIDE.. => self.emit(product, row, column, sums),
                            rest => self.emit(product, row, column, &mut sums[..rest]),
                        }
                    }
                }
            }
        }
    }

    /// A panel's outputs go down the rows, where the hardware's own prefetcher does not follow.
    #[inline(always)]
    fn prefetch(&self, product: &Product<M>, row: usize, column: usize) {
        let prefetch_line = |first: *const f32| {
            for offset in [0, SIDE / 2, SIDE - 1] {
                <M::Set as InstructionSet>::Vector::prefetch(first.wrapping_add(offset).cast());
            }
        };
        prefetch_line(product.output.address(row, column));
        if let Some(residual) = product.residual {
            prefetch_line(&residual[row * self.outputs + column]);
        }
    }

    /// # Safety
    /// As [`Output::write`].
    #[inline(always)]
    unsafe fn emit(&self, product: &Product<M>, row: usize, column: usize, sums: &mut [f32]) {
        if let Some(residual) = product.residual {
            // The copy shows the compiler that the two cannot overlap, so that it vectorises.
            let Line(added) = Line::new(&residual[row * self.outputs + column..][..sums.len()]);
            math::add(sums, &added);
        }
        // SAFETY: passed on to the caller.
        unsafe { product.output.write(row, column, sums) };
    }
}

impl<M: Multiplier> Linear for PackedLinear<M> {
    fn forward(&self, x: &Tensor, residual: Option<&Tensor>) -> Result<Tensor> {
        let (rows, inputs) = x.dims2()?;
        if inputs != self.inputs || residual.is_some_and(|r| r.dims() != [rows, self.outputs]) {
            bail!("{x:?} and {residual:?} do not fit a {} x {} weight", self.outputs, self.inputs);
        }
        let mut workspace = self.pool.take_workspace();
        let left = workspace.items(rows * self.depth());
        let scales = self.pack_input(&values(x)?, left);
        let residual = residual.map(values::<f32>).transpose()?;
        let output = Output::new(rows, self.outputs);
        let product =
            Product { rows, left, scales: &scales, residual: residual.as_deref(), output: &output };

        let strips = rows.div_ceil(M::Set::ROWS);
        let panels = self.outputs.div_ceil(SIDE);
        let bands = size_of_val(product.left).div_ceil(BAND_BYTES).clamp(1, strips.max(1));
        // With many rows a task is long, and the other threads would idle during the last one.
        let tasks = TASKS_PER_THREAD * self.pool.threads() * strips.clamp(1, 4);
        let stripes = tasks.div_ceil(bands).min(panels);
        self.pool.run(bands * stripes, |task| {
            let strips = share(strips, bands, task / stripes);
            let panels = share(panels, stripes, task % stripes);
            self.set.vectorized(
                #[inline(always)]
                // SAFETY: each task has a band and a stripe of its own.
                || unsafe { self.fill(&product, strips, panels) },
            );
        });
        self.pool.return_workspace(workspace);
        // SAFETY: the bands cover every row, and the stripes every column.
        unsafe { output.into_tensor() }
    }
}

/// `S` is the type that `matrix` is stored in.
fn pack_weights<M: Packer, S: Element>(
    set: M::Set,
    pool: &Pool,
    matrix: &Tensor,
    panels: Panels<M>,
) -> Result<()> {
    let inputs = matrix.dim(1)?;
    let matrix = &*values::<S>(matrix)?;
    pool.run_each(
        panels.into_iter().zip(matrix.chunks(SIDE * inputs)),
        |((panel, Line(scales)), rows)| {
            let mut wide = vec![0.0; inputs];
            let mut scratch = Scratch::new();
            set.vectorized(
                #[inline(always)]
                || {
                    for (column, row) in rows.chunks(inputs).enumerate() {
                        wide.iter_mut().zip(row).for_each(|(to, from)| *to = from.widen());
                        scales[column] = M::pack_weights(set, panel, column, &wide, &mut scratch);
                    }
                },
            );
        },
    );
    Ok(())
}

/// The `index`th of `parts` nearly equal shares of `0..total`.
fn share(total: usize, parts: usize, index: usize) -> Range<usize> {
    total * index / parts..total * (index + 1) / parts
}
