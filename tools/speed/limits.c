// Prints the most that this machine's cores can do together, with the instructions that our
// kernels use: operations a second in floats and in bytes, and bytes read a second.

#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// Each adds products to register `n`. The number is how many operations that is.
#if defined(__aarch64__)
#define FLOATS(n) "fmla v" #n ".4s, v14.4s, v15.4s\n"
#define BYTES(n) "sdot v" #n ".4s, v14.16b, v15.16b\n"
#define REGISTER(n) "v" #n,
enum { FLOAT_OPERATIONS = 8, BYTE_OPERATIONS = 32 };
#else
#define REGISTER(n) "xmm" #n,
#ifdef __AVX512BW__
#define R "%%zmm"
#define VNNI "vpdpbusd "
enum { REGISTER_BYTES = 64 };
#else
#define R "%%ymm"
#define VNNI "%{vex%} vpdpbusd "
enum { REGISTER_BYTES = 32 };
#endif
#ifdef __AVX512BF16__
#define FLOATS(n) "vdpbf16ps " R "14, " R "15, " R #n "\n"
enum { FLOAT_OPERATIONS = REGISTER_BYTES };
#else
#define FLOATS(n) "vfmadd231ps " R "14, " R "15, " R #n "\n"
enum { FLOAT_OPERATIONS = REGISTER_BYTES / 2 };
#endif
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define BYTES(n) VNNI R "14, " R "15, " R #n "\n"
#else
#define BYTES(n) "vpmaddubsw " R "14, " R "15, " R "13\n vpaddw " R "13, " R #n ", " R #n "\n"
#endif
enum { BYTE_OPERATIONS = 2 * REGISTER_BYTES };
#endif

// Twelve sums that do not wait for each other keep every unit busy.
#define TWELVE(f) f(0) f(1) f(2) f(3) f(4) f(5) f(6) f(7) f(8) f(9) f(10) f(11)
#define RUN(f) __asm__ volatile(TWELVE(f)::: TWELVE(REGISTER) REGISTER(13) "cc")

enum { LOOPS = 100000000, BUFFER_BYTES = 1 << 30, CACHE_LINE_BYTES = 64 };

static double instructions_per_second(int in_bytes) {
    double start = omp_get_wtime();
#pragma omp parallel
    {
#ifndef __aarch64__
        // What was left in a register might be a subnormal, which is slow to multiply.
        __asm__ volatile("vzeroall" ::: TWELVE(REGISTER) "xmm12", "xmm13", "xmm14", "xmm15");
#endif
        if (in_bytes) {
            for (int loop = 0; loop < LOOPS; loop++) RUN(BYTES);
        } else {
            for (int loop = 0; loop < LOOPS; loop++) RUN(FLOATS);
        }
    }
    return 12.0 * LOOPS * omp_get_max_threads() / (omp_get_wtime() - start);
}

static double bytes_read_per_second(void) {
    char *buffer = malloc(BUFFER_BYTES);
    if (!buffer) exit(1);
    memset(buffer, 1, BUFFER_BYTES);
    double start = omp_get_wtime();
#pragma omp parallel for
    for (int at = 0; at < BUFFER_BYTES; at += CACHE_LINE_BYTES) {
        __builtin_prefetch(buffer + at + 4096);
        (void)*(volatile char *)(buffer + at);
    }
    double seconds = omp_get_wtime() - start;
    free(buffer);
    return BUFFER_BYTES / seconds;
}

int main(void) {
    printf("%f\n", FLOAT_OPERATIONS * instructions_per_second(0));
    printf("%f\n", BYTE_OPERATIONS * instructions_per_second(1));
    printf("%f\n", bytes_read_per_second());
}
