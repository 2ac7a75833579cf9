/* The kernels for AVX-512. */
#include "common.h"

#ifdef __x86_64__
#include <immintrin.h>

#define TARGET "avx2,fma,avx512f,avx512dq,avx512bw,avx512vl"
#define HAS_FMA
#define LANE_COUNT 8
#define WIDEN_VECTOR _mm512_cvtps_pd
#define MULADD_VECTOR _mm512_fmadd_pd
#define KERNEL_TABLE fl_avx512_kernels
#include "isa/kernel_table.h"
#endif
