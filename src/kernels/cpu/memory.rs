//! Memory that kernels read and write: tensors' contents, large buffers and shared outputs.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};

use bytemuck::{AnyBitPattern, Zeroable};
use candle_core::{
    CpuStorage, Device, InplaceOp1, Layout, Result, Storage, Tensor, WithDType, bail,
};
use memmap2::MmapMut;

use super::layout::Line;

/// Borrows the contents of a contiguous tensor in host memory.
pub fn values<T: WithDType>(tensor: &Tensor) -> Result<impl Deref<Target = [T]>> {
    let (storage, layout) = tensor.storage_and_layout();
    match layout.contiguous_offsets() {
        Some((start, end)) if tensor.device().is_cpu() && tensor.dtype() == T::DTYPE => {
            Ok(Values { storage, range: start..end, element: PhantomData })
        }
        _ => bail!("a CPU kernel needs contiguous {:?} values, not {tensor:?}", T::DTYPE),
    }
}

struct Values<S, T> {
    storage: S,
    range: Range<usize>,
    element: PhantomData<T>,
}

impl<S: Deref<Target = Storage>, T: WithDType> Deref for Values<S, T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        let Storage::Cpu(storage) = &*self.storage else { unreachable!("`values` checked") };
        &storage.as_slice().expect("`values` checked")[self.range.clone()]
    }
}

/// Lends `change` the contents of a contiguous f32 tensor in host memory.
pub fn change_values(tensor: &Tensor, change: impl Fn(&mut [f32]) -> Result<()>) -> Result<()> {
    tensor.inplace_op1(&Change(change))
}

struct Change<F>(F);

impl<F: Fn(&mut [f32]) -> Result<()>> InplaceOp1 for Change<F> {
    fn name(&self) -> &'static str {
        "change"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> Result<()> {
        match (storage, layout.contiguous_offsets()) {
            (CpuStorage::F32(values), Some((start, end))) => self.0(&mut values[start..end]),
            _ => bail!("a CPU kernel needs contiguous f32 values to change"),
        }
    }
}

/// Zeroed memory that costs nothing until it is touched, in huge pages where the system has them.
pub struct Pages<T> {
    map: MmapMut,
    len: usize,
    item: PhantomData<T>,
}

impl<T: Zeroable + Copy> Pages<T> {
    pub fn zeroed(len: usize) -> Result<Self> {
        let Some(bytes) = len.checked_mul(size_of::<T>()) else { bail!("out of address space") };
        let map = MmapMut::map_anon(bytes)?;
        // Only a hint, which Linux refuses if it has no huge pages.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self { map, len, item: PhantomData })
    }
}

impl<T> Deref for Pages<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the map is page-aligned, holds `len` items, and began as zeros, a valid `T`.
        unsafe { std::slice::from_raw_parts(self.map.as_ptr().cast(), self.len) }
    }
}

impl<T> DerefMut for Pages<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the map is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.map.as_mut_ptr().cast(), self.len) }
    }
}

/// Memory that is kept from one operation to the next, so that it is neither allocated nor cleared.
#[derive(Default)]
pub struct Workspace(Vec<Line<f32>>);

impl Workspace {
    /// Returns `len` items, with whatever the last user left in them. `T` must have no padding.
    pub fn items<T: AnyBitPattern>(&mut self, len: usize) -> &mut [T] {
        const { assert!(align_of::<T>() <= align_of::<Line<f32>>()) };
        let lines = (len * size_of::<T>()).div_ceil(size_of::<Line<f32>>());
        if lines > self.0.len() {
            self.0.resize(lines, Line::zeroed());
        }
        // SAFETY: there is room, it is aligned, and any bits make a `T`.
        unsafe { std::slice::from_raw_parts_mut(self.0.as_mut_ptr().cast(), len) }
    }
}

/// A matrix that several threads fill, each with rectangles of its own.
pub struct Output {
    /// Has room for the matrix, and no length until it is filled.
    values: Vec<f32>,
    start: *mut f32,
    rows: usize,
    columns: usize,
}

// SAFETY: the only access through a shared reference is `write`, whose callers never write the same
// elements.
unsafe impl Sync for Output {}

impl Output {
    pub fn new(rows: usize, columns: usize) -> Self {
        let mut values = Vec::with_capacity(rows * columns);
        Self { start: values.as_mut_ptr(), values, rows, columns }
    }

    /// Where an element will be, so that it can be prefetched.
    #[inline(always)]
    pub fn address(&self, row: usize, column: usize) -> *const f32 {
        self.start.wrapping_add(row * self.columns + column)
    }

    /// # Safety
    /// No other thread may write the same elements.
    #[inline(always)]
    pub unsafe fn write(&self, row: usize, column: usize, values: &[f32]) {
        assert!(row < self.rows && column + values.len() <= self.columns);
        // SAFETY: the range is inside the allocation, and the caller has it alone.
        unsafe {
            let to = self.start.add(row * self.columns + column);
            to.copy_from_nonoverlapping(values.as_ptr(), values.len());
        }
    }

    /// # Safety
    /// Every element must have been written.
    pub unsafe fn into_tensor(mut self) -> Result<Tensor> {
        // SAFETY: that is the capacity asked for, and the caller has filled it.
        unsafe { self.values.set_len(self.rows * self.columns) };
        Tensor::from_vec(self.values, (self.rows, self.columns), &Device::Cpu)
    }
}
