/* Declarations for every translation unit. System headers must precede any target pragma. */
#ifndef FASTLOGIT_COMMON_H
#define FASTLOGIT_COMMON_H

/* setup.py rejects the flags on the command line; this catches those that a wrapper script adds. */
#if defined(__FAST_MATH__) || __FINITE_MATH_ONLY__ || (defined(__GCC_IEC_559) && !__GCC_IEC_559)
#error "fastlogit requires IEEE 754 arithmetic: compile without -ffast-math and its component flags"
#endif

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include "fastlogit.h"

/* A constant argument to an INLINE function specializes it, as a template argument would. */
#define INLINE static inline __attribute__((always_inline))
#define PRAGMA(text) _Pragma(#text)
#define SIMD PRAGMA(omp simd)
#ifdef __clang__ /* which applies an unroll count before the trip count is known */
#define UNROLL PRAGMA(clang loop unroll(full))
#else
#define UNROLL PRAGMA(GCC unroll 8)
#endif
#define SIMD_REDUCE(...) PRAGMA(omp simd reduction(__VA_ARGS__))
#define ALIGNED __attribute__((aligned(64)))
#define MIN(a, b) ((a) < (b) ? (a) : (b))

/* Kernel `name` implements the public function fl_`name`. */
#define FOR_EACH_KERNEL(MACRO)    \
    MACRO(apply_elementwise)      \
    MACRO(evaluate_logistic_loss) \
    MACRO(evaluate_line_search)   \
    MACRO(evaluate_linear_loss)   \
    MACRO(evaluate_sliced_loss)   \
    MACRO(tiled_matvec)           \
    MACRO(tiled_rmatvec)          \
    MACRO(reduce_gradients)       \
    MACRO(evaluate_softmax_loss)  \
    MACRO(csr_matmul)             \
    MACRO(compute_entropy)        \
    MACRO(evaluate_probability_loss)

/* One table for each instruction set; dispatch.c selects one. */
#define DECLARE_KERNEL_POINTER(name) __typeof__(fl_##name) *name;
typedef struct {
    FOR_EACH_KERNEL(DECLARE_KERNEL_POINTER)
} kernel_table;

extern const kernel_table fl_portable_kernels, fl_avx2_kernels, fl_avx512_kernels;

#endif
