/* The kernels for any CPU: SSE2 on x86-64, NEON on 64-bit Arm. */
#include "common.h"

#if defined(__FP_FAST_FMA) || defined(__aarch64__)
#define HAS_FMA
#endif
#define LANE_COUNT 2
#define WIDEN_VECTOR(floats) __builtin_convertvector(floats, vector_f64)
#define MULADD_VECTOR(a, b, c) ((a) * (b) + (c))
#define KERNEL_TABLE fl_portable_kernels
#include "isa/kernel_table.h"
