// Runs the kernels' own source on the host, in place of `../device/hardware.cuh`.
//
// Blocks run one after another. A block's threads are coroutines, and each runs until it must wait
// for others, so a missing barrier shows as a wrong result. The tensor-core instructions follow the
// register layouts of NVIDIA's PTX ISA.

#include <math.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include <functional>
#include <vector>

#define DEVICE inline
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))

#define KERNEL(name, Args, threads, blocks, body)                                                  \
    extern "C" void name(const Dim* grid, uint32_t block, const Args* args, size_t size) { \
        require(size == sizeof(Args), "the host's arguments have another size");           \
        require(block <= threads && block % 32 == 0, "the block does not fit the kernel"); \
        launch(*grid, block, [&] { body(*args); });                                        \
    }

namespace {

struct Dim {
    uint32_t x, y, z;
};

struct alignas(16) uint4 {
    uint32_t x, y, z, w;
};

void require(bool holds, const char* otherwise) {
    if (holds) return;
    fprintf(stderr, "emulated kernel: %s\n", otherwise);
    abort();
}

struct Barrier {
    uint32_t members, arrived, round;
};

// Where a coroutine goes on from. Switching with ucontext would cost a system call each time.
using Resume = void* [5];

// Callers must not assume that such a function keeps any register.
#ifdef __clang__
#define SWITCHES __attribute__((noinline, no_sanitize_address))
#else
#define SWITCHES __attribute__((noipa, no_sanitize_address))
#endif

SWITCHES void jump(Resume to) { __builtin_longjmp(to, 1); }

SWITCHES void switch_to(Resume to, Resume own) {
    if (!__builtin_setjmp(own)) jump(to);
}

struct Thread {
    Resume resume;
    alignas(64) char stack[32 * 1024];
    bool done;
    const Barrier* awaited;
    uint32_t awaited_round;
    std::vector<std::pair<uint16_t*, const uint16_t*>> copies;
};

Dim threadIdx, blockIdx, blockDim, gridDim;
Thread threads[1024];
Barrier block_barrier, warp_barriers[32];
Resume scheduler;
std::function<void()> kernel;

void release_if_complete(Barrier& barrier) {
    if (barrier.arrived == barrier.members) barrier = {barrier.members, 0, barrier.round + 1};
}

void wait_at(Barrier& barrier) {
    Thread& thread = threads[threadIdx.x];
    thread.awaited = &barrier;
    thread.awaited_round = barrier.round;
    barrier.arrived++;
    release_if_complete(barrier);
    if (barrier.round == thread.awaited_round) switch_to(scheduler, thread.resume);
}

// A thread that has ended leaves the block's barrier. Its warp's instructions still need it.
void run_thread() {
    for (Thread& thread = threads[threadIdx.x];;) {
        switch_to(scheduler, thread.resume);
        kernel();
        thread.done = true;
        block_barrier.members--;
        release_if_complete(block_barrier);
    }
}

SWITCHES void create(Thread& thread) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack.ss_sp = thread.stack;
    context.uc_stack.ss_size = sizeof thread.stack;
    makecontext(&context, run_thread, 0);
    if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void run_block() {
    block_barrier = {blockDim.x, 0, 0};
    for (Barrier& barrier : warp_barriers) barrier = {32, 0, 0};
    for (threadIdx.x = 0; threadIdx.x < blockDim.x; threadIdx.x++) {
        Thread& thread = threads[threadIdx.x];
        if (!thread.resume[0]) create(thread);
        thread.done = false;
        thread.awaited = nullptr;
        require(thread.copies.empty(), "a copy was never waited for");
    }
    while (block_barrier.members > 0) {
        bool any_ran = false;
        // A warp runs as far ahead of the next as it can.
        for (uint32_t warp = 0; warp < blockDim.x; warp += 32) {
            for (uint32_t lane = 0, waiting = 0; waiting < 32; lane = (lane + 1) % 32) {
                Thread& thread = threads[threadIdx.x = warp + lane];
                const bool waits = thread.done || (thread.awaited && thread.awaited->round == thread.awaited_round);
                waiting = waits ? waiting + 1 : 0;
                if (!waits) switch_to(thread.resume, scheduler);
                any_ran |= !waits;
            }
        }
        require(any_ran, "threads wait for others that never come");
    }
}

void launch(Dim grid, uint32_t block, std::function<void()> body) {
    require(grid.x && grid.y && grid.z && grid.y < 65536 && grid.z < 65536, "CUDA refuses this grid");
    gridDim = grid, blockDim = {block, 1, 1}, kernel = body;
    for (blockIdx.z = 0; blockIdx.z < grid.z; blockIdx.z++) {
        for (blockIdx.y = 0; blockIdx.y < grid.y; blockIdx.y++) {
            for (blockIdx.x = 0; blockIdx.x < grid.x; blockIdx.x++) run_block();
        }
    }
}

void __syncthreads() { wait_at(block_barrier); }

// A coroutine is never interrupted.
uint32_t atomicAdd(uint32_t* sum, uint32_t amount) { return (*sum += amount) - amount; }

uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }

float __uint_as_float(uint32_t x) { return __builtin_bit_cast(float, x); }

// What each lane of the warp gave. Two buffers take turns, since a lane may be one exchange ahead.
template <class Value>
const Value* exchange(const Value& own) {
    static Value buffers[32][2][32];
    Barrier& barrier = warp_barriers[threadIdx.x / 32];
    Value* lanes = buffers[threadIdx.x / 32][barrier.round % 2];
    lanes[threadIdx.x % 32] = own;
    wait_at(barrier);
    return lanes;
}

float from_lane(float x, uint32_t lane) { return exchange(x)[lane]; }

void require_aligned(const void* pointer) { require((uintptr_t)pointer % 16 == 0, "an address is misaligned"); }

// Until the wait, the destination holds NaNs.
void start_copy(uint16_t* to, const uint16_t* from) {
    require_aligned(to), require_aligned(from);
    memset(to, 0xff, 16);
    threads[threadIdx.x].copies.push_back({to, from});
}

void finish_copies() {
    for (auto [to, from] : threads[threadIdx.x].copies) memcpy(to, from, 16);
    threads[threadIdx.x].copies.clear();
}

// Lanes 8i to 8i + 7 name the rows of matrix i. A lane gets two neighbours of row `lane / 4`.
void load_matrices(uint32_t (&fragments)[4], const uint16_t* row, bool transposed) {
    struct Row {
        uint16_t at[8];
    } own;
    require_aligned(row);
    memcpy(&own, row, sizeof own);
    const Row* rows = exchange(own);
    const uint32_t r = threadIdx.x % 32 / 4, c = threadIdx.x % 4 * 2;
    for (uint32_t i = 0; i < 4; i++, rows += 8) {
        const auto at = [&](uint32_t column) -> uint32_t { return transposed ? rows[column].at[r] : rows[r].at[column]; };
        fragments[i] = at(c) | at(c + 1) << 16;
    }
}

void load_fragments(uint32_t (&fragments)[4], const uint16_t* row) { load_matrices(fragments, row, false); }
void load_fragments_transposed(uint32_t (&fragments)[4], const uint16_t* row) { load_matrices(fragments, row, true); }

// `mma.m16n8k16`. Lane 4g + t holds columns 2t and 2t + 1 of the left's rows g and g + 8, then the
// same 8 columns on; and of the right's column g, rows 2t and 2t + 1, then the same 8 rows on.
template <class T>
struct Multiplies {
    static void multiply(float (&sums)[4], const uint32_t (&left)[4], uint32_t upper, uint32_t lower) {
        struct Fragments {
            float left[8], right[4];
        } own;
        for (uint32_t i = 0; i < 8; i++) own.left[i] = T::widen(left[i / 2] >> i % 2 * 16);
        for (uint32_t i = 0; i < 4; i++) own.right[i] = T::widen((i < 2 ? upper : lower) >> i % 2 * 16);
        const Fragments* lanes = exchange(own);
        for (uint32_t i = 0; i < 4; i++) {
            const uint32_t row = threadIdx.x % 32 / 4 + i / 2 * 8, column = threadIdx.x % 4 * 2 + i % 2;
#pragma GCC unroll 16
            for (uint32_t k = 0; k < 16; k++) {
                sums[i] += lanes[row % 8 * 4 + k % 8 / 2].left[k / 8 * 4 + row / 8 * 2 + k % 2] *
                           lanes[column * 4 + k % 8 / 2].right[k / 8 * 2 + k % 2];
            }
        }
    }
};

struct Bf16 : Multiplies<Bf16> {
    static float widen(uint16_t x) { return __builtin_bit_cast(float, (uint32_t)x << 16); }
    static uint16_t narrow(float x) {
        const uint32_t bits = __builtin_bit_cast(uint32_t, x);
        return isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
};

struct F16 : Multiplies<F16> {
    static float widen(uint16_t x) { return __builtin_bit_cast(_Float16, x); }
    static uint16_t narrow(float x) { return __builtin_bit_cast(uint16_t, (_Float16)x); }
};

}  // namespace
