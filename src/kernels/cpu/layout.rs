//! The packed forms of a product's two sides, and of the KV cache.

use bytemuck::{AnyBitPattern, Pod, Zeroable};
use candle_core::WithDType;
use half::{bf16, f16};

use crate::kernels::{BLOCK_TOKENS, CacheShape, Part};

/// Matrices are cut into squares of this side, padded with zeros. It equals the tokens in a cache
/// block.
pub const SIDE: usize = BLOCK_TOKENS;

/// A number type that the microkernel can read.
pub trait Element: WithDType + Pod {
    /// How many neighbours in depth are stored together. The bf16 instructions read pairs.
    const GROUP: usize = 1;

    fn narrow(value: f32) -> Self;

    /// As `narrow`, where rounding toward zero will do.
    #[inline(always)]
    fn truncate(value: f32) -> Self {
        Self::narrow(value)
    }

    fn widen(self) -> f32;
}

impl Element for f32 {
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        value
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self
    }
}

impl Element for f16 {
    #[inline(always)]
    fn narrow(value: f32) -> Self {
        Self::from_f32(value)
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        self.to_f32()
    }
}

/// `half`'s own conversions branch on NaN, which keeps loops from vectorising.
impl Element for bf16 {
    const GROUP: usize = 2;

    #[inline(always)]
    fn truncate(value: f32) -> Self {
        Self::from_bits((value.to_bits() >> 16) as u16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> Self {
        let bits = value.to_bits();
        let to_nearest_even = 0x7fff + (bits >> 16 & 1);
        Self::from_bits((bits.wrapping_add(to_nearest_even) >> 16) as u16)
    }

    #[inline(always)]
    fn widen(self) -> f32 {
        f32::from_bits(u32::from(self.to_bits()) << 16)
    }
}

/// [`SIDE`] neighbouring values of one row.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
pub struct Line<T>(pub [T; SIDE]);

// SAFETY: its only field is an array of such values.
unsafe impl<T: Pod> AnyBitPattern for Line<T> {}

impl<T: Element> Line<T> {
    /// Up to [`SIDE`] values, then zeros.
    #[inline(always)]
    pub fn new(values: &[f32]) -> Self {
        let mut line = Self::zeroed();
        for (to, &from) in line.0.iter_mut().zip(values) {
            *to = T::narrow(from);
        }
        line
    }
}

/// Hides from the compiler that the lines are neighbours. It would otherwise vectorise a loop
/// across them, with slow gathers, and not along each one.
#[inline(always)]
pub fn each_line(lines: &mut [Line<f32>]) -> impl Iterator<Item = &mut [f32; SIDE]> {
    lines.iter_mut().map(|Line(line)| std::hint::black_box(line))
}

/// Writes one row of a product's left side, which is laid out as `[depth / SIDE][rows]` lines.
#[inline(always)]
pub fn pack_row<T: Element>(left: &mut [Line<T>], rows: usize, row: usize, values: &[f32]) {
    for_each_part(
        values,
        SIDE,
        #[inline(always)]
        |step, part| left[step * rows + row] = Line::new(part),
    );
}

/// Calls `work` on each `length` values. A shorter last part gets a separate call, so that the main
/// loop has a constant length and vectorises.
#[inline(always)]
pub fn for_each_part(values: &[f32], length: usize, mut work: impl FnMut(usize, &[f32])) {
    let whole = values.len() / length;
    for step in 0..whole {
        work(step, &values[step * length..][..length]);
    }
    if whole * length < values.len() {
        work(whole, &values[whole * length..]);
    }
}

/// A square of a product's right side. *Depth* is the dimension that the product sums over. Each
/// column is cut along it into groups of [`Element::GROUP`] values. All columns' groups at one
/// depth are neighbours, so that a vector load reads them.
#[derive(Clone, Copy, Zeroable)]
#[repr(C, align(64))]
pub struct Square<T>([[T; SIDE]; SIDE]);

impl<T: Element> Square<T> {
    #[inline(always)]
    fn index(depth: usize, column: usize) -> usize {
        (depth / T::GROUP * SIDE + column) * T::GROUP + depth % T::GROUP
    }

    #[inline(always)]
    pub fn get(&self, depth: usize, column: usize) -> T {
        self.0.as_flattened()[Self::index(depth, column)]
    }

    #[inline(always)]
    pub fn set_depth(&mut self, depth: usize, values: &[f32]) {
        let Line(line) = Line::<T>::new(values);
        let groups = self.0[depth % SIDE / T::GROUP * T::GROUP..][..T::GROUP].as_flattened_mut();
        // Every place is written, which vectorises where writing every other one would not.
        for (group, value) in groups.chunks_exact_mut(T::GROUP).zip(line) {
            for (place, old) in group.iter_mut().enumerate() {
                *old = if place == depth % T::GROUP { value } else { *old };
            }
        }
    }

    /// Up to [`SIDE`] values, then zeros.
    #[inline(always)]
    pub fn set_column(&mut self, column: usize, values: &[f32]) {
        let line = Line::<T>::new(values);
        let all = self.0.as_flattened_mut();
        for (step, group) in line.0.chunks_exact(T::GROUP).enumerate() {
            all[Self::index(step * T::GROUP, column % SIDE)..][..T::GROUP].copy_from_slice(group);
        }
    }
}

/// Where the squares of a cache block lie: by layer, then head, then [`Part`].
///
/// Keys are the right side of `queries · keys`, so a token is a column. Values are the right
/// side of `weights · values`, so a token is a step in depth.
#[derive(Clone, Copy)]
pub struct BlockLayout(pub CacheShape);

impl BlockLayout {
    /// Squares that one head's keys, or its values, take in a block.
    pub fn head_squares(self) -> usize {
        self.0.head_dim.div_ceil(SIDE)
    }

    pub fn block_squares(self) -> usize {
        self.0.layers * self.0.kv_heads * 2 * self.head_squares()
    }

    /// The first square, within a block, of one head's keys or values.
    pub fn offset(self, layer: usize, head: usize, part: Part) -> usize {
        ((layer * self.0.kv_heads + head) * 2 + part as usize) * self.head_squares()
    }
}

/// Stores one token's vector in the squares of one head, which `head` starts with.
#[inline(always)]
pub fn store<T: Element>(head: &mut [Square<T>], part: Part, token: usize, vector: &[f32]) {
    let token = token % SIDE;
    for_each_part(
        vector,
        SIDE,
        #[inline(always)]
        |index, values| match part {
            Part::Key => head[index].set_column(token, values),
            Part::Value => head[index].set_depth(token, values),
        },
    );
}

/// The inverse of [`store`].
#[inline(always)]
pub fn load<T: Element>(head: &[Square<T>], part: Part, token: usize, vector: &mut [f32]) {
    let token = token % SIDE;
    for (square, values) in head.iter().zip(vector.chunks_mut(SIDE)) {
        let line = values.iter_mut().zip(0..SIDE);
        match part {
            Part::Key => line.for_each(|(value, dim)| *value = square.get(dim, token).widen()),
            Part::Value => line.for_each(|(value, dim)| *value = square.get(token, dim).widen()),
        }
    }
}
