/* The kernels for AVX2 and FMA. */
#include "common.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET "avx2,fma"
#define HAS_FMA
#define LANE_COUNT 4
#define WIDEN_VECTOR _mm256_cvtps_pd
#define MULADD_VECTOR _mm256_fmadd_pd
#define KERNEL_TABLE fl_avx2_kernels
#include "isa/kernel_table.h"
#endif
