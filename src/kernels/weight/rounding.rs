//! Rounds floats to levels, with no data but the weights themselves.

use candle_core::{DType, Result, Tensor};
use half::f16;
use rayon::prelude::*;

use super::{Bits, Form, GROUP, Grid, Quantized, TRANSFORM_WIDTH, transform};

/// The search starts from grids that span a group's range in this many more steps than there are.
/// Clipping the extremes a little makes the steps finer for all the rest.
const EXTRA_STEPS: [f32; 2] = [0.0, 0.8];

/// How often each start is fitted to the levels that it gives.
const REFITS: usize = 2;

pub fn round(matrix: &Tensor, bits: Bits) -> Result<Quantized> {
    let (outputs, inputs) = matrix.dims2()?;
    let is_transformed = bits == Bits::Four && inputs.is_multiple_of(TRANSFORM_WIDTH);
    let mut levels = vec![0; outputs * inputs];
    let mut grids = vec![Grid::default(); levels.len() / GROUP];
    let rows = levels.par_chunks_mut(inputs).zip(grids.par_chunks_mut(inputs / GROUP));
    rows.enumerate().try_for_each(|(row, (levels, grids))| {
        let mut values = matrix.get(row)?.to_dtype(DType::F32)?.to_vec1::<f32>()?;
        if is_transformed {
            values.as_chunks_mut().0.iter_mut().for_each(transform::apply);
        }
        let places = levels.as_chunks_mut().0.iter_mut().zip(grids);
        for (values, (levels, grid)) in values.as_chunks().0.iter().zip(places) {
            *grid = Group::new(values, bits).round(levels);
        }
        Result::Ok(())
    })?;
    Quantized::new(Form { bits, is_transformed }, inputs, levels, &grids)
}

/// Adding this to a small number leaves the nearest integer in the low bits.
const ROUND: f32 = 12_582_912.0;

/// Sums are kept in this many lanes, since the compiler may not reorder floats to vectorise one.
const LANES: usize = 4;

struct Group<'a> {
    values: &'a [f32; GROUP],
    bits: Bits,
    /// The range takes in 0, so that the zero is a small number.
    low: f32,
    high: f32,
    mean: f32,
}

impl<'a> Group<'a> {
    fn new(values: &'a [f32; GROUP], bits: Bits) -> Self {
        let [mut lows, mut highs, mut sums] = [[0.0; LANES]; 3];
        for some in values.as_chunks::<LANES>().0 {
            for lane in 0..LANES {
                lows[lane] = lesser(lows[lane], some[lane]);
                highs[lane] = greater(highs[lane], some[lane]);
                sums[lane] += some[lane];
            }
        }
        let (low, high) =
            (lows.into_iter().fold(0.0, lesser), highs.into_iter().fold(0.0, greater));
        Self { values, bits, low, high, mean: mean(sums) }
    }

    fn round(&self, levels: &mut [u8; GROUP]) -> Grid {
        let Grid { scale, zero } =
            if self.bits == Bits::Four { self.search() } else { self.spanning(0.0) };
        // The levels are chosen for the grid that kernels will have.
        let grid =
            Grid { scale: f16::from_f32(scale).to_f32(), zero: f16::from_f32(zero).to_f32() };
        let nearest = self.nearest(grid);
        for (level, &value) in levels.iter_mut().zip(self.values) {
            *level = nearest(value).to_bits() as u8;
        }
        grid
    }

    fn highest(&self) -> f32 {
        self.bits.highest_level().into()
    }

    fn spanning(&self, extra_steps: f32) -> Grid {
        let scale =
            greater((self.high - self.low) / (self.highest() + extra_steps), f32::MIN_POSITIVE);
        Grid { scale, zero: -self.low / scale - extra_steps / 2.0 }
    }

    fn search(&self) -> Grid {
        let mut best = (self.spanning(0.0), 0.0);
        for extra_steps in EXTRA_STEPS {
            let mut grid = self.spanning(extra_steps);
            for _ in 0..REFITS {
                let Some(fitted @ (next, explained)) = self.fit(grid) else { break };
                best = if explained > best.1 { fitted } else { best };
                grid = next;
            }
        }
        best.0
    }

    /// Gives a value's level, plus [`ROUND`].
    fn nearest(&self, Grid { scale, zero }: Grid) -> impl Fn(f32) -> f32 {
        let (factor, highest) = (greater(scale, f32::MIN_POSITIVE).recip(), self.highest());
        move |value| lesser(greater(value * factor + zero, 0.0), highest) + ROUND
    }

    /// The grid of least squared error for the levels that `start` gives, and how much of the values'
    /// variance it explains. `None` if there is no such grid with a small zero.
    fn fit(&self, start: Grid) -> Option<(Grid, f32)> {
        let nearest = self.nearest(start);
        let [mut sums, mut squares, mut products] = [[0.0; LANES]; 3];
        for some in self.values.as_chunks::<LANES>().0 {
            for lane in 0..LANES {
                let level = nearest(some[lane]) - ROUND;
                sums[lane] += level;
                squares[lane] += level * level;
                products[lane] += level * some[lane];
            }
        }
        let mean_level = mean(sums);
        let variance = mean(squares) - mean_level * mean_level;
        let covariance = mean(products) - mean_level * self.mean;
        let scale = covariance / variance;
        let zero = mean_level - self.mean / scale;
        let is_sound = variance > 0.0 && zero.abs() <= 2.0 * self.highest();
        is_sound.then_some((Grid { scale, zero }, scale * covariance))
    }
}

fn mean(sums: [f32; LANES]) -> f32 {
    // Or the compiler would split the lanes apart in the loop that makes them.
    let [a, b, c, d] = std::hint::black_box(sums);
    (a + c + (b + d)) / GROUP as f32
}

/// One instruction each, unlike `min` and `max`, which look for NaN.
fn lesser(a: f32, b: f32) -> f32 {
    if a < b { a } else { b }
}

fn greater(a: f32, b: f32) -> f32 {
    if a > b { a } else { b }
}

#[cfg(test)]
mod tests {
    use candle_core::Device;

    use super::*;

    fn relative_error(matrix: &Tensor, bits: Bits) -> Result<f32> {
        let size = |values: &Tensor| values.sqr()?.mean_all()?.sqrt()?.to_scalar::<f32>();
        Ok(size(&(round(matrix, bits)?.floats()? - matrix)?)? / size(matrix)?)
    }

    /// The best uniform grid of 16 levels errs by 0.107 on a normal distribution (Max, 1960), and
    /// one that spans each group's range by about 0.078.
    #[test]
    fn the_search_beats_a_grid_that_spans_the_range() -> Result<()> {
        let normal = Tensor::randn(0f32, 0.02, (256, 512), &Device::Cpu)?;
        assert!(relative_error(&normal, Bits::Four)? < 0.075);
        assert!(relative_error(&normal, Bits::Eight)? < 0.005);
        Ok(())
    }

    #[test]
    fn groups_with_no_spread_keep_their_values() -> Result<()> {
        for (inputs, bits) in [(32, Bits::Four), (64, Bits::Four), (32, Bits::Eight)] {
            for value in [0f32, 1e-12, 0.37, -5.0] {
                let matrix = Tensor::full(value, (1, inputs), &Device::Cpu)?.contiguous()?;
                for kept in round(&matrix, bits)?.floats()?.flatten_all()?.to_vec1::<f32>()? {
                    assert!((kept - value).abs() <= 0.3 * value.abs() + 1e-7, "{kept} for {value}");
                }
            }
        }
        Ok(())
    }
}
