/* Includes TEMPLATE for floats of BITS bits: TYPED(f) is f_f32 or f_f64. */
#if BITS == 32
#define real float
#define real_bits int32_t
#define TYPED(name) name##_f32
#define REAL_DTYPE FL_F32
#define MANTISSA_BITS 23
#define EXPONENT_BIAS 127
#define EXP_COEFFICIENTS EXP_FLOAT32
#define ATANH_COEFFICIENTS ATANH_FLOAT32
#define EXP_UNDERFLOW_LIMIT 105.0f /* exp(-a) rounds to 0 for any larger a */
#define LN2_HIGH 0x1.62e4p-1f      /* has so few bits that its product with any exponent is exact */
#define LN2_LOW 0x1.7f7d1cp-20f
#define ABS __builtin_fabsf
#else
#define real double
#define real_bits int64_t
#define TYPED(name) name##_f64
#define REAL_DTYPE FL_F64
#define MANTISSA_BITS 52
#define EXPONENT_BIAS 1023
#define EXP_COEFFICIENTS EXP_FLOAT64
#define ATANH_COEFFICIENTS ATANH_FLOAT64
#define EXP_UNDERFLOW_LIMIT 746.0
#define LN2_HIGH 0x1.62e42ffp-1
#define LN2_LOW -0x1.718432a1b0e26p-35
#define ABS __builtin_fabs
#endif

#include TEMPLATE

#undef real
#undef real_bits
#undef TYPED
#undef REAL_DTYPE
#undef MANTISSA_BITS
#undef EXPONENT_BIAS
#undef EXP_COEFFICIENTS
#undef ATANH_COEFFICIENTS
#undef EXP_UNDERFLOW_LIMIT
#undef LN2_HIGH
#undef LN2_LOW
#undef ABS
