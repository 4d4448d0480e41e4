//! What an instruction set offers, and the macros that each architecture declares its own with.

use super::layout::{Element, Line, Square};
use super::microkernel::{Operands, Panel};
use super::vector::Vector;

/// No microkernel has more rows.
pub const MOST_ROWS: usize = 12;

/// Holding a value of the type proves that this CPU can run it.
pub trait InstructionSet: Copy + Send + Sync + 'static {
    type Vector: Vector;

    /// The most rows that are multiplied at once. They are called a *strip*.
    const ROWS: usize;

    fn detect() -> Option<Self>;

    /// Runs `work` compiled for this instruction set. Only what is inlined into it benefits.
    fn vectorized(self, work: impl FnOnce());
}

/// A way to multiply floats, which serves attention as well as products.
pub trait Path: InstructionSet {
    /// How activations are read.
    type Left: Element;
    /// How weights, keys and values are stored.
    type Right: Element;

    /// `sums = left · right`, for as many rows as `sums` has.
    fn multiply<'a>(
        self,
        left: &[Line<Self::Left>],
        right: impl Panel<'a, Square<Self::Right>>,
        sums: &mut [Line<f32>],
    );
}

/// A way to multiply integers of the form `O`.
pub trait IntegerPath<O: Operands<Self::Vector>>: InstructionSet {
    /// As [`Path::multiply`].
    fn multiply(self, left: &[O::Left], right: &[O::Right], sums: &mut [Line<f32>]);
}

/// The items of an [`InstructionSet`], which needs `is_detected!` in scope.
macro_rules! features {
    ($vector:ty, rows: $rows:literal, needs: $($feature:tt),+) => {
        type Vector = $vector;

        const ROWS: usize = $rows;

        fn detect() -> Option<Self> {
            ($(is_detected!($feature))&&+).then_some(Self(std::marker::PhantomData))
        }

        #[inline(always)]
        fn vectorized(self, work: impl FnOnce()) {
            $(#[target_feature(enable = $feature)])+
            fn enabled(work: impl FnOnce()) {
                work()
            }
            // SAFETY: only `detect` makes a `Self`, and it found these features.
            unsafe { enabled(work) }
        }
    };
}

/// Runs the microkernel that has as many rows as `sums`. Each microkernel is listed as its rows x
/// its registers of sums for each row.
macro_rules! run_microkernel {
    ($set:ident, $operands:ty, ($($rows:literal x $width:literal),+), $left:expr, $right:expr, $sums:expr) => {
        match $sums.len() {
            $($rows => $set.vectorized(
                #[inline(always)]
                // SAFETY: holding the instruction set proves that the CPU has it.
                || unsafe { microkernel::multiply::<Self::Vector, $operands, $rows, $width>($left, $right, $sums) },
            ),)+
            rows => unreachable!("there is no microkernel of {rows} rows"),
        }
    };
}

/// The items of a [`Path`].
macro_rules! float_path {
    ($left:ty, $right:ty, $microkernels:tt) => {
        type Left = $left;
        type Right = $right;

        #[inline(never)]
        fn multiply<'a>(self, left: &[Line<$left>], right: impl Panel<'a, Square<$right>>, sums: &mut [Line<f32>]) {
            run_microkernel!(self, Floats<$left, $right>, $microkernels, left, right, sums)
        }
    };
}

/// An instruction set's [`IntegerPath`]s, for weights of eight bits and of four.
macro_rules! integer_paths {
    ($set:ty, $bytes:ty, $microkernels:tt) => {
        integer_paths!(@one $set, $bytes, $microkernels);
        integer_paths!(@one $set, Nibbles<$bytes>, $microkernels);
    };
    (@one $set:ty, $operands:ty, $microkernels:tt) => {
        impl IntegerPath<$operands> for $set {
            #[inline(never)]
            fn multiply(
                self,
                left: &[<$operands as Operands<Self::Vector>>::Left],
                right: &[<$operands as Operands<Self::Vector>>::Right],
                sums: &mut [Line<f32>],
            ) {
                run_microkernel!(self, $operands, $microkernels, left, right.iter(), sums)
            }
        }
    };
}

pub(super) use {features, float_path, integer_paths, run_microkernel};
