// Every kernel, in both 16-bit types. Each takes one struct, which `../launch.rs` mirrors.

#ifdef __CUDACC__
#include "hardware.cuh"
#else
#include "../emulator/shim.h"
#endif

namespace {
#include "reduce.cuh"
// These need the reductions.
#include "attention.cuh"
#include "cache.cuh"
#include "levels.cuh"
#include "rows.cuh"
#include "select.cuh"
// These need the sigmoid and the selections.
#include "recurrence.cuh"
#include "sample.cuh"
}  // namespace

#define IN_BOTH_TYPES(name, Args, threads)      \
    KERNEL(name##_bf16, Args, threads, 1, name<Bf16>) \
    KERNEL(name##_f16, Args, threads, 1, name<F16>)

#define ATTENTION(width, blocks)                                                        \
    KERNEL(attend##width##_bf16, Attend, ATTEND_THREADS, blocks, (attend<Bf16, width>)) \
    KERNEL(attend##width##_f16, Attend, ATTEND_THREADS, blocks, (attend<F16, width>))

#define FOR_BITS(name, bits, Args)                                   \
    KERNEL(name##bits##_bf16, Args, 256, 1, (name<Bf16, bits>)) \
    KERNEL(name##bits##_f16, Args, 256, 1, (name<F16, bits>))

FOR_BITS(project, 4, Project)
FOR_BITS(project, 8, Project)
FOR_BITS(expand, 4, Expand)
FOR_BITS(expand, 8, Expand)
IN_BOTH_TYPES(transform, Transform, 256)
ATTENTION(32, 3)
ATTENTION(64, 3)
ATTENTION(80, 3)
ATTENTION(128, 3)
ATTENTION(256, 2)
IN_BOTH_TYPES(merge, Merge, 256)
IN_BOTH_TYPES(rotate, Rotate, 256)
IN_BOTH_TYPES(copy_blocks, CopyBlocks, 256)
IN_BOTH_TYPES(shift, Shift, 256)
IN_BOTH_TYPES(finish, Finish, 256)
IN_BOTH_TYPES(attenuate, Attenuate, 256)
IN_BOTH_TYPES(gather, Gather, 256)
IN_BOTH_TYPES(recur, Recur, RECUR_THREADS)
IN_BOTH_TYPES(normalize, Normalize, 1024)
IN_BOTH_TYPES(sample, Sample, 1024)
