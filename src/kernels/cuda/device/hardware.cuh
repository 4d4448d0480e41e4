// The instructions that the kernels use beyond plain C++. `../emulator/shim.h` has each for the host.

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>
#include <stdint.h>

#define DEVICE __device__ __forceinline__

// `blocks` of it must fit a multiprocessor at once.
#define KERNEL(name, Args, threads, blocks, body)                                                           \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __grid_constant__ Args args) { \
        body(args);                                                                                         \
    }

#define MULTIPLY_FRAGMENTS(type)                                                   \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type ".f32 "    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])      \
                 : "r"(left[0]), "r"(left[1]), "r"(left[2]), "r"(left[3]), "r"(upper), "r"(lower))

struct Bf16 {
    static DEVICE float widen(uint16_t x) { return __bfloat162float(__ushort_as_bfloat16(x)); }
    static DEVICE uint16_t narrow(float x) { return __bfloat16_as_ushort(__float2bfloat16_rn(x)); }
    // A warp adds the product of a 16 x 16 and a 16 x 8 matrix to `sums`.
    static DEVICE void multiply(float (&sums)[4], const uint32_t (&left)[4], uint32_t upper, uint32_t lower) {
        MULTIPLY_FRAGMENTS("bf16");
    }
};

struct F16 {
    static DEVICE float widen(uint16_t x) { return __half2float(__ushort_as_half(x)); }
    static DEVICE uint16_t narrow(float x) { return __half_as_ushort(__float2half_rn(x)); }
    static DEVICE void multiply(float (&sums)[4], const uint32_t (&left)[4], uint32_t upper, uint32_t lower) {
        MULTIPLY_FRAGMENTS("f16");
    }
};

DEVICE uint32_t shared_address(const void* pointer) { return (uint32_t)__cvta_generic_to_shared(pointer); }

#define LOAD_FRAGMENTS(modifier)                                                                  \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];"   \
                 : "=r"(fragments[0]), "=r"(fragments[1]), "=r"(fragments[2]), "=r"(fragments[3]) \
                 : "r"(shared_address(row))                                                       \
                 : "memory")

// A warp loads four 8 x 8 matrices from shared memory. Each lane names one row.
DEVICE void load_fragments(uint32_t (&fragments)[4], const uint16_t* row) { LOAD_FRAGMENTS(""); }
DEVICE void load_fragments_transposed(uint32_t (&fragments)[4], const uint16_t* row) { LOAD_FRAGMENTS(".trans"); }

// Starts to copy 16 aligned bytes into shared memory.
DEVICE void start_copy(uint16_t* to, const uint16_t* from) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;"
                 :
                 : "r"(shared_address(to)), "l"(__cvta_generic_to_global(from))
                 : "memory");
}

// Waits for this thread's copies.
DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

DEVICE float from_lane(float x, uint32_t lane) { return __shfl_sync(0xffffffff, x, lane); }
