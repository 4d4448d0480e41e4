//! The microkernel: the one loop that multiplies, for every instruction set and number type.

use std::marker::PhantomData;

use candle_core::DType;

use super::layout::{Element, Line, SIDE, Square};
use super::vector::Vector;

/// How far ahead the right side is fetched. Decoding is bound by memory, and the hardware's own
/// prefetcher stops at each page.
pub const PREFETCH_BYTES: usize = 4096;

const CACHE_LINE_BYTES: usize = 64;

/// The pieces of [`SIDE`] columns of a right side, in order of depth.
pub trait Panel<'a, T: 'a>: Iterator<Item = &'a T> + Clone {}

impl<'a, T: 'a, I: Iterator<Item = &'a T> + Clone> Panel<'a, T> for I {}

/// How a number type is read and multiplied in registers of type `V`. Every method needs a CPU with
/// `V`'s instructions. A piece of the left side is read a 32-bit word at a time. A piece of the
/// right side is in steps, and each step has one group for each of [`SIDE`] columns.
pub trait Operands<V: Vector> {
    type Left;
    type Right: 'static;
    const GROUP_BYTES: usize = 4;
    const STEPS: usize = size_of::<Self::Right>() / (SIDE * Self::GROUP_BYTES);
    /// How many words of the left side one group is multiplied by, each in a pass of its own.
    const PASSES: usize = 1;
    /// Whether a register has room for the sum of only one piece. If so, each piece begins at
    /// [`Operands::start`], and is added to a total in memory by [`Operands::drain`].
    const DRAINS: bool = false;
    /// Whether a piece's steps are written out, for a CPU on which a loop's own instructions would
    /// hold up the products.
    const IS_UNROLLED: bool = false;

    /// # Safety
    /// `groups` points to one group for each word of `V`, and is aligned to their total size.
    #[inline(always)]
    unsafe fn load(groups: *const u8, _pass: usize) -> V {
        // SAFETY: passed on to the caller.
        unsafe { groups.cast::<V>().read() }
    }

    unsafe fn dot(sum: V, left: V, right: V) -> V;

    unsafe fn start(_: &Self::Left) -> V {
        unreachable!("these operands do not drain")
    }

    /// What `drain` needs to know of a piece's columns, for a register of them from `first` on.
    #[inline(always)]
    unsafe fn factors(_: &Self::Right, _first: usize) -> [V; 2] {
        // SAFETY: passed on to the caller.
        unsafe { [V::splat(0.0); 2] }
    }

    unsafe fn drain(_total: V, _sum: V, _: &Self::Left, _factors: [V; 2]) -> V {
        unreachable!("these operands do not drain")
    }
}

pub struct Floats<L, R>(PhantomData<(L, R)>);

impl<V: Vector, L: Element, R: Element> Operands<V> for Floats<L, R> {
    type Left = Line<L>;
    type Right = Square<R>;
    const GROUP_BYTES: usize = R::GROUP * size_of::<R>();
    const PASSES: usize = R::GROUP / L::GROUP;

    #[inline(always)]
    unsafe fn load(groups: *const u8, pass: usize) -> V {
        // SAFETY: passed on to the caller.
        unsafe {
            match R::DTYPE {
                DType::F16 => V::load_f16(groups.cast()),
                _ if R::GROUP > L::GROUP => groups.cast::<V>().read().widen(pass == 1),
                _ => groups.cast::<V>().read(),
            }
        }
    }

    #[inline(always)]
    unsafe fn dot(sum: V, left: V, right: V) -> V {
        // SAFETY: passed on to the caller.
        unsafe { if L::GROUP == 1 { sum.mul_add(left, right) } else { sum.dot_bf16(left, right) } }
    }
}

/// `sums = left · right`, for `ROWS` rows, holding `ROWS × WIDTH` registers of sums at a time.
///
/// Each sum is added up in the same order whatever `ROWS` is, so a row's result does not
/// depend on the rows that share its batch.
///
/// # Safety
/// The CPU must have the instructions of `V` and `O`.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges keep the sums in registers")]
pub unsafe fn multiply<'a, V: Vector, O: Operands<V>, const ROWS: usize, const WIDTH: usize>(
    left: &[O::Left],
    right: impl Panel<'a, O::Right>,
    sums: &mut [Line<f32>],
) {
    const { assert!(SIDE.is_multiple_of(WIDTH * V::WORDS)) };
    let sums = &mut sums[..ROWS];
    for first in (0..SIDE).step_by(WIDTH * V::WORDS) {
        // SAFETY: the caller has the instructions. A line holds `WIDTH` aligned registers from
        // `first` on.
        unsafe {
            let mut held = [[V::splat(0.0); WIDTH]; ROWS];
            if O::DRAINS {
                for row in 0..ROWS {
                    *registers(&mut sums[row], first) = held[row];
                }
            }
            for (lines, piece) in left.as_chunks::<ROWS>().0.iter().zip(right.clone()) {
                if O::DRAINS {
                    for row in 0..ROWS {
                        held[row] = [O::start(&lines[row]); WIDTH];
                    }
                }
                add_piece::<V, O, ROWS, WIDTH>(&mut held, lines, piece, first);
                if O::DRAINS {
                    let mut factors = [[V::splat(0.0); 2]; WIDTH];
                    for column in 0..WIDTH {
                        factors[column] = O::factors(piece, first + column * V::WORDS);
                    }
                    for row in 0..ROWS {
                        let totals = registers::<V, WIDTH>(&mut sums[row], first);
                        for column in 0..WIDTH {
                            // Volatile, or the compiler would try to keep the totals in registers.
                            let total = &raw mut totals[column];
                            let (before, sum) = (total.read_volatile(), held[row][column]);
                            total.write_volatile(O::drain(
                                before,
                                sum,
                                &lines[row],
                                factors[column],
                            ));
                        }
                    }
                }
            }
            if !O::DRAINS {
                for row in 0..ROWS {
                    *registers(&mut sums[row], first) = held[row];
                }
            }
        }
    }
}

/// Adds the products of one piece of each side, for the columns from `first` on.
///
/// # Safety
/// As [`multiply`]. The piece has those columns.
#[inline(always)]
#[allow(clippy::needless_range_loop, reason = "constant ranges keep the sums in registers")]
unsafe fn add_piece<V: Vector, O: Operands<V>, const ROWS: usize, const WIDTH: usize>(
    held: &mut [[V; WIDTH]; ROWS],
    lines: &[O::Left; ROWS],
    piece: &O::Right,
    first: usize,
) {
    const {
        assert!(align_of::<O::Right>() >= size_of::<V>() && align_of::<O::Left>() >= 4);
        assert!(O::STEPS * SIDE * O::GROUP_BYTES <= size_of::<O::Right>());
        assert!(O::STEPS * O::PASSES * 4 <= size_of::<O::Left>());
    };
    let register_bytes = V::WORDS * O::GROUP_BYTES;
    // With the passes as the outer loop, AVX2 need not keep a register once it is widened.
    for pass in 0..O::PASSES {
        for_each_step(
            O::STEPS,
            O::IS_UNROLLED,
            #[inline(always)]
            |step| {
                // SAFETY: the caller has the instructions, and the assertions above bound and align
                // every access.
                unsafe {
                    let offset = (step * SIDE + first) * O::GROUP_BYTES;
                    let groups = std::ptr::from_ref(piece).cast::<u8>().add(offset);
                    if pass == 0 {
                        for byte in (0..WIDTH * register_bytes).step_by(CACHE_LINE_BYTES) {
                            V::prefetch(groups.wrapping_add(PREFETCH_BYTES + byte));
                        }
                    }
                    let mut right = [V::splat(0.0); WIDTH];
                    for column in 0..WIDTH {
                        right[column] = O::load(groups.add(column * register_bytes), pass);
                    }
                    for row in 0..ROWS {
                        let words = std::ptr::from_ref(&lines[row]).cast::<f32>();
                        let left = V::splat(words.add(step * O::PASSES + pass).read());
                        for column in 0..WIDTH {
                            held[row][column] = O::dot(held[row][column], left, right[column]);
                        }
                    }
                }
            },
        );
    }
}

/// The compiler would not unroll so long a body by itself.
#[inline(always)]
fn for_each_step(steps: usize, is_unrolled: bool, mut work: impl FnMut(usize)) {
    macro_rules! unrolled {
        ($($step:literal)+) => {{ $(work($step);)+ }};
    }
    match (is_unrolled, steps) {
        (true, 4) => unrolled!(0 1 2 3),
        (true, 16) => unrolled!(0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15),
        _ => {
            for step in 0..steps {
                work(step);
            }
        }
    }
}

/// # Safety
/// `first` is a multiple of a register's words, and the line has `WIDTH` registers from there.
#[inline(always)]
unsafe fn registers<V: Vector, const WIDTH: usize>(
    line: &mut Line<f32>,
    first: usize,
) -> &mut [V; WIDTH] {
    // SAFETY: a line is aligned for any register, and any bits make one.
    unsafe { &mut *line.0.as_mut_ptr().add(first).cast() }
}
