/* All kernels, compiled once for each instruction set.
 *
 * The including file defines KERNEL_TABLE, LANE_COUNT (doubles in a vector), WIDEN_VECTOR (float to
 * double) and MULADD_VECTOR, and optionally TARGET and HAS_FMA.
 */
#define EXPANDED_PRAGMA(text) PRAGMA(text)
#if defined(TARGET) && defined(__clang__)
EXPANDED_PRAGMA(clang attribute push(__attribute__((target(TARGET))), apply_to = function))
#elif defined(TARGET)
EXPANDED_PRAGMA(GCC target(TARGET))
#endif

/* Contraction is off, so that a loop's vector body and its scalar tail round identically. */
#ifdef HAS_FMA
#define MULADD(a, b, c) _Generic((a) * (b), float: __builtin_fmaf, double: __builtin_fma)(a, b, c)
#else
#define MULADD(a, b, c) ((a) * (b) + (c))
#endif

/* Each header depends only on those above it. */
#include "arrays.h"
#include "parallel.h"
#include "polynomials.h"

#define TEMPLATE "templates/scalar_math.h"
#include "templates/instantiate.h"
#define TEMPLATE "templates/elementwise_blocks.h"
#include "templates/instantiate.h"
#define TEMPLATE "templates/softmax_tiles.h"
#include "templates/instantiate.h"

#include "kernels/elementwise.h"

#include "kernels/csr.h"
#include "kernels/dense.h"

#include "kernels/linear.h"

#include "kernels/entropy.h"
#include "kernels/matmul.h"
#include "kernels/sliced.h"
#include "kernels/softmax.h"
#include "kernels/tiled.h"

#include "kernels/probabilities.h"

#define INITIALIZE_KERNEL_POINTER(name) .name = name,
const kernel_table KERNEL_TABLE = {FOR_EACH_KERNEL(INITIALIZE_KERNEL_POINTER)};

#if defined(TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif
