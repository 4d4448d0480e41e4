//! What the microkernel needs of a register. Each architecture's folder has the instructions.

/// A register of 32-bit words. Every method needs the register's instruction set.
pub trait Vector: Copy {
    const WORDS: usize = size_of::<Self>() / 4;

    unsafe fn splat(word: f32) -> Self;

    /// Reads and widens an f16 for each word. `from` is aligned to their total size.
    unsafe fn load_f16(from: *const u16) -> Self;

    /// `self + a · b`
    unsafe fn mul_add(self, a: Self, b: Self) -> Self;

    /// Each word's larger magnitude. They are compared as bits, so a NaN is the largest.
    unsafe fn larger_magnitude(self, other: Self) -> Self;

    /// Writes the lowest byte of each word.
    unsafe fn store_low_bytes(self, to: *mut i8);

    /// Word `i` changes places with word `i ^ span`, where `span` is a power of two.
    unsafe fn swap_words(self, span: usize) -> Self;

    /// Adds the dot product of each word's four bytes, in integers. Those of `a` are signed.
    unsafe fn dot_quads(self, a: Self, b: Self) -> Self;

    /// The low or the high four bits of each byte.
    unsafe fn nibbles(self, high: bool) -> Self;

    unsafe fn integers_as_floats(self) -> Self;

    /// The first or second bf16 of each word, as f32.
    unsafe fn widen(self, second: bool) -> Self;

    /// Adds the dot product of each word's two bf16.
    unsafe fn dot_bf16(self, a: Self, b: Self) -> Self {
        // SAFETY: these need the same instruction set as this method.
        unsafe {
            self.mul_add(a.widen(false), b.widen(false)).mul_add(a.widen(true), b.widen(true))
        }
    }

    #[inline(always)]
    unsafe fn add(self, other: Self) -> Self {
        // SAFETY: these need the same instruction set as this method.
        unsafe { self.mul_add(other, Self::splat(1.0)) }
    }

    /// Merges the words whose indices differ only by some of `spans`, and returns the first four.
    #[inline(always)]
    unsafe fn fold_words<const N: usize>(
        mut self,
        spans: [usize; N],
        merge: impl Fn(Self, Self) -> Self,
    ) -> [f32; 4] {
        // SAFETY: the caller has the instruction set, and every register has four words or more.
        unsafe {
            for span in spans {
                if span < Self::WORDS {
                    self = merge(self, self.swap_words(span));
                }
            }
            std::mem::transmute_copy(&self)
        }
    }

    /// Asks for memory that will soon be read. Any address will do.
    fn prefetch(address: *const u8);
}
