//! The inner kernels of 64-bit ARM. Instructions with no stable intrinsic are in `asm!`.

use std::arch::aarch64::*;
use std::arch::asm;

use super::super::vector::Vector;

impl Vector for float32x4_t {
    #[inline(always)]
    unsafe fn splat(word: f32) -> Self {
        // SAFETY: the caller has NEON.
        unsafe { vdupq_n_f32(word) }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        let wide;
        // SAFETY: the caller has NEON, and 4 values to read.
        unsafe {
            asm!(
                "fcvtl {wide:v}.4s, {narrow:v}.4h",
                wide = lateout(vreg) wide,
                narrow = in(vreg) vld1_u16(from),
                options(pure, nomem, nostack),
            );
        }
        wide
    }

    #[inline(always)]
    unsafe fn mul_add(self, a: Self, b: Self) -> Self {
        // SAFETY: the caller has NEON.
        unsafe { vfmaq_f32(self, a, b) }
    }

    #[inline(always)]
    unsafe fn larger_magnitude(self, other: Self) -> Self {
        // SAFETY: the caller has NEON.
        unsafe {
            let a = vreinterpretq_u32_f32(vabsq_f32(self));
            let b = vreinterpretq_u32_f32(vabsq_f32(other));
            vreinterpretq_f32_u32(vmaxq_u32(a, b))
        }
    }

    #[inline(always)]
    unsafe fn store_low_bytes(self, to: *mut i8) {
        // SAFETY: the caller has NEON, and room for 4 bytes.
        unsafe {
            let halves = vmovn_u32(vreinterpretq_u32_f32(self));
            let bytes = vmovn_u16(vcombine_u16(halves, halves));
            to.cast::<u32>().write_unaligned(vget_lane_u32::<0>(vreinterpret_u32_u8(bytes)));
        }
    }

    #[inline(always)]
    unsafe fn swap_words(self, span: usize) -> Self {
        // SAFETY: the caller has NEON.
        unsafe { if span == 1 { vrev64q_f32(self) } else { vextq_f32::<2>(self, self) } }
    }

    #[inline(always)]
    unsafe fn dot_quads(self, a: Self, b: Self) -> Self {
        // SAFETY: only the path that has detected this instruction multiplies bytes.
        unsafe { sdot(self, a, b) }
    }

    #[inline(always)]
    unsafe fn nibbles(self, high: bool) -> Self {
        // SAFETY: the caller has NEON.
        unsafe {
            let bytes = vreinterpretq_u8_f32(self);
            vreinterpretq_f32_u8(match high {
                false => vandq_u8(bytes, vdupq_n_u8(0xf)),
                true => vshrq_n_u8::<4>(bytes),
            })
        }
    }

    #[inline(always)]
    unsafe fn integers_as_floats(self) -> Self {
        // SAFETY: the caller has NEON.
        unsafe { vcvtq_f32_s32(vreinterpretq_s32_f32(self)) }
    }

    #[inline(always)]
    unsafe fn widen(self, second: bool) -> Self {
        // SAFETY: the caller has NEON.
        unsafe {
            let words = vreinterpretq_u32_f32(self);
            vreinterpretq_f32_u32(match second {
                false => vshlq_n_u32::<16>(words),
                true => vandq_u32(words, vdupq_n_u32(!0xffff)),
            })
        }
    }

    #[inline(always)]
    unsafe fn dot_bf16(self, a: Self, b: Self) -> Self {
        // SAFETY: only the path that has detected this instruction has a bf16 left side.
        unsafe { bfdot(self, a, b) }
    }

    #[inline(always)]
    fn prefetch(address: *const u8) {
        // SAFETY: every 64-bit ARM has the instruction, and it reads nothing.
        unsafe {
            asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags))
        }
    }
}

#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
    // SAFETY: it only computes, and this function has its feature.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}

#[inline]
#[target_feature(enable = "bf16")]
fn bfdot(mut sum: float32x4_t, a: float32x4_t, b: float32x4_t) -> float32x4_t {
    // SAFETY: it only computes, and this function has its feature.
    unsafe {
        asm!(
            "bfdot {:v}.4s, {:v}.8h, {:v}.8h",
            inout(vreg) sum, in(vreg) a, in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sum
}
