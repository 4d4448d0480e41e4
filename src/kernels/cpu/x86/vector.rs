//! The inner kernels of x86-64.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;

use super::super::vector::Vector;

/// What multiplies bytes on a CPU that has no VNNI. Each word is taken as two 16-bit halves.
pub trait Halves: Vector {
    /// Adds the dot product of each half's two bytes, and wraps around. Those of `a` are signed,
    /// and those of `b` are not. That dot product itself has to fit 16 bits.
    unsafe fn dot_halves(self, a: Self, b: Self) -> Self;

    /// The sum of each word's halves, as f32.
    unsafe fn join_halves(self) -> Self;
}

impl Vector for __m512 {
    #[inline(always)]
    unsafe fn splat(word: f32) -> Self {
        // SAFETY: the caller has AVX-512.
        unsafe { _mm512_set1_ps(word) }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller has AVX-512, and 16 values to read.
        unsafe { _mm512_cvtph_ps(from.cast::<__m256i>().read()) }
    }

    #[inline(always)]
    unsafe fn mul_add(self, a: Self, b: Self) -> Self {
        // SAFETY: the caller has AVX-512.
        unsafe { _mm512_fmadd_ps(a, b, self) }
    }

    #[inline(always)]
    unsafe fn larger_magnitude(self, other: Self) -> Self {
        // SAFETY: the caller has AVX-512.
        unsafe {
            let a = _mm512_castps_si512(_mm512_abs_ps(self));
            let b = _mm512_castps_si512(_mm512_abs_ps(other));
            _mm512_castsi512_ps(_mm512_max_epi32(a, b))
        }
    }

    #[inline(always)]
    unsafe fn store_low_bytes(self, to: *mut i8) {
        // SAFETY: the caller has AVX-512, and room for 16 bytes.
        unsafe { _mm_storeu_si128(to.cast(), _mm512_cvtepi32_epi8(_mm512_castps_si512(self))) }
    }

    #[inline(always)]
    unsafe fn swap_words(self, span: usize) -> Self {
        // SAFETY: the caller has AVX-512.
        unsafe {
            match span {
                1 => _mm512_permute_ps::<0b10_11_00_01>(self),
                2 => _mm512_permute_ps::<0b01_00_11_10>(self),
                4 => _mm512_shuffle_f32x4::<0b10_11_00_01>(self, self),
                _ => _mm512_shuffle_f32x4::<0b01_00_11_10>(self, self),
            }
        }
    }

    #[inline(always)]
    unsafe fn dot_quads(self, a: Self, b: Self) -> Self {
        // SAFETY: the caller has AVX-512 VNNI.
        unsafe {
            let words = _mm512_castps_si512;
            _mm512_castsi512_ps(_mm512_dpbusd_epi32(words(self), words(b), words(a)))
        }
    }

    #[inline(always)]
    unsafe fn nibbles(self, high: bool) -> Self {
        // SAFETY: the caller has AVX-512.
        unsafe {
            let shift = _mm512_set1_epi32(4 * i32::from(high));
            let shifted = _mm512_srlv_epi32(_mm512_castps_si512(self), shift);
            _mm512_castsi512_ps(_mm512_and_si512(shifted, _mm512_set1_epi8(0xf)))
        }
    }

    #[inline(always)]
    unsafe fn integers_as_floats(self) -> Self {
        // SAFETY: the caller has AVX-512.
        unsafe { _mm512_cvtepi32_ps(_mm512_castps_si512(self)) }
    }

    #[inline(always)]
    unsafe fn widen(self, second: bool) -> Self {
        // SAFETY: the caller has AVX-512.
        unsafe {
            let words = _mm512_castps_si512(self);
            _mm512_castsi512_ps(match second {
                false => _mm512_slli_epi32::<16>(words),
                true => _mm512_and_si512(words, _mm512_set1_epi32(!0xffff)),
            })
        }
    }

    #[inline(always)]
    unsafe fn dot_bf16(self, a: Self, b: Self) -> Self {
        // SAFETY: only the path that has detected AVX-512 BF16 has a bf16 left side, and both
        // register types are 512 plain bits.
        unsafe {
            _mm512_dpbf16_ps(self, transmute::<Self, __m512bh>(a), transmute::<Self, __m512bh>(b))
        }
    }

    #[inline(always)]
    fn prefetch(address: *const u8) {
        __m256::prefetch(address);
    }
}

impl Halves for __m512 {
    #[inline(always)]
    unsafe fn dot_halves(self, a: Self, b: Self) -> Self {
        // SAFETY: the caller has AVX-512.
        unsafe {
            let words = _mm512_castps_si512;
            let products = _mm512_maddubs_epi16(words(b), words(a));
            _mm512_castsi512_ps(_mm512_add_epi16(words(self), products))
        }
    }

    #[inline(always)]
    unsafe fn join_halves(self) -> Self {
        // SAFETY: the caller has AVX-512.
        unsafe {
            _mm512_cvtepi32_ps(_mm512_madd_epi16(_mm512_castps_si512(self), _mm512_set1_epi16(1)))
        }
    }
}

impl Vector for __m256 {
    #[inline(always)]
    unsafe fn splat(word: f32) -> Self {
        // SAFETY: the caller has AVX2.
        unsafe { _mm256_set1_ps(word) }
    }

    #[inline(always)]
    unsafe fn load_f16(from: *const u16) -> Self {
        // SAFETY: the caller has F16C, and 8 values to read.
        unsafe { _mm256_cvtph_ps(from.cast::<__m128i>().read()) }
    }

    #[inline(always)]
    unsafe fn mul_add(self, a: Self, b: Self) -> Self {
        // SAFETY: the caller has FMA.
        unsafe { _mm256_fmadd_ps(a, b, self) }
    }

    #[inline(always)]
    unsafe fn larger_magnitude(self, other: Self) -> Self {
        // SAFETY: the caller has AVX2.
        unsafe {
            let no_sign = _mm256_set1_epi32(i32::MAX);
            let a = _mm256_and_si256(_mm256_castps_si256(self), no_sign);
            let b = _mm256_and_si256(_mm256_castps_si256(other), no_sign);
            _mm256_castsi256_ps(_mm256_max_epi32(a, b))
        }
    }

    #[inline(always)]
    unsafe fn store_low_bytes(self, to: *mut i8) {
        // SAFETY: the caller has AVX2, and room for 8 bytes.
        unsafe {
            let every_fourth = _mm256_set1_epi32(i32::from_le_bytes([0, 4, 8, 12]));
            let bytes = _mm256_shuffle_epi8(_mm256_castps_si256(self), every_fourth);
            let upper = _mm256_extracti128_si256::<1>(bytes);
            _mm_storel_epi64(to.cast(), _mm_unpacklo_epi32(_mm256_castsi256_si128(bytes), upper));
        }
    }

    #[inline(always)]
    unsafe fn swap_words(self, span: usize) -> Self {
        // SAFETY: the caller has AVX2.
        unsafe {
            match span {
                1 => _mm256_permute_ps::<0b10_11_00_01>(self),
                2 => _mm256_permute_ps::<0b01_00_11_10>(self),
                _ => _mm256_permute2f128_ps::<1>(self, self),
            }
        }
    }

    #[inline(always)]
    unsafe fn dot_quads(self, a: Self, b: Self) -> Self {
        // SAFETY: the caller has AVX-VNNI.
        unsafe {
            let words = _mm256_castps_si256;
            _mm256_castsi256_ps(_mm256_dpbusd_avx_epi32(words(self), words(b), words(a)))
        }
    }

    #[inline(always)]
    unsafe fn nibbles(self, high: bool) -> Self {
        // SAFETY: the caller has AVX2.
        unsafe {
            let shift = _mm256_set1_epi32(4 * i32::from(high));
            let shifted = _mm256_srlv_epi32(_mm256_castps_si256(self), shift);
            _mm256_castsi256_ps(_mm256_and_si256(shifted, _mm256_set1_epi8(0xf)))
        }
    }

    #[inline(always)]
    unsafe fn integers_as_floats(self) -> Self {
        // SAFETY: the caller has AVX2.
        unsafe { _mm256_cvtepi32_ps(_mm256_castps_si256(self)) }
    }

    #[inline(always)]
    unsafe fn widen(self, second: bool) -> Self {
        // SAFETY: the caller has AVX2.
        unsafe {
            let words = _mm256_castps_si256(self);
            _mm256_castsi256_ps(match second {
                false => _mm256_slli_epi32::<16>(words),
                true => _mm256_and_si256(words, _mm256_set1_epi32(!0xffff)),
            })
        }
    }

    #[inline(always)]
    fn prefetch(address: *const u8) {
        // SAFETY: every x86-64 has the instruction, and it reads nothing.
        unsafe { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }
    }
}

impl Halves for __m256 {
    #[inline(always)]
    unsafe fn dot_halves(self, a: Self, b: Self) -> Self {
        // SAFETY: the caller has AVX2.
        unsafe { add_products_of_bytes(self, a, b) }
    }

    #[inline(always)]
    unsafe fn join_halves(self) -> Self {
        // SAFETY: the caller has AVX2.
        unsafe {
            _mm256_cvtepi32_ps(_mm256_madd_epi16(_mm256_castps_si256(self), _mm256_set1_epi16(1)))
        }
    }
}

/// In `asm!`, or the compiler would regroup an unrolled piece's additions, and run out of registers.
#[inline]
#[target_feature(enable = "avx2")]
fn add_products_of_bytes(mut sum: __m256, signed: __m256, unsigned: __m256) -> __m256 {
    // SAFETY: it only computes, and this function has its feature.
    unsafe {
        asm!(
            "vpmaddubsw {products}, {unsigned}, {signed}",
            "vpaddw {sum}, {sum}, {products}",
            products = out(ymm_reg) _,
            sum = inout(ymm_reg) sum,
            signed = in(ymm_reg) signed,
            unsigned = in(ymm_reg) unsigned,
            options(nomem, nostack, preserves_flags),
        );
    }
    sum
}
