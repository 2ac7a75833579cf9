/* Scalar math with no branches or library calls, so that loops over it vectorize.
 *
 * Included once for each precision; fastlogit/_jit/scalar_math.py is the Numba version.
 * docs/math.md derives the formulas. The errors are measured, in units in the last place (ULP),
 * for both precisions, with and without FMA.
 */

#define COUNT_TERMS(coefficients) ((int)(sizeof(coefficients) / sizeof(real)))

/* Two interleaved Horner chains halve the latency. Coefficients start at the lowest power. */
INLINE real TYPED(evaluate_polynomial)(real x, const real *coefficients, int n_terms) {
    real square = x * x;
    real leading = coefficients[n_terms - 1];
    real trailing = coefficients[n_terms - 2];
    UNROLL for (int k = n_terms - 3; k >= 0; k -= 2) {
        leading = MULADD(leading, square, coefficients[k]);
        if (k > 0) trailing = MULADD(trailing, square, coefficients[k - 1]);
    }
    return n_terms % 2 ? MULADD(trailing, x, leading) : MULADD(leading, x, trailing);
}

INLINE real_bits TYPED(to_bits)(real x) { return (union { real x; real_bits bits; }){.x = x}.bits; }
INLINE real TYPED(from_bits)(real_bits bits) {
    return (union { real x; real_bits bits; }){.bits = bits}.x;
}

/* exp(-a). Range: a in [0, inf], or NaN. Error: below 1.2 ULP, subnormal results included. */
INLINE real TYPED(exp_negative)(real a) {
    /* Adding this rounds to an integer k and leaves the exponent field of 2^(k+64) in the low
     * bits. The extra 64 keeps that power normal when the result is subnormal. */
    const real shift = (real)((real_bits)3 << (MANTISSA_BITS - 1)) + EXPONENT_BIAS + 64;
    a = a > EXP_UNDERFLOW_LIMIT ? EXP_UNDERFLOW_LIMIT : a; /* NaN propagates */
    real shifted = MULADD(a, (real)-1.4426950408889634, shift);
    real k = shifted - shift;
    real r = MULADD(k, -(LN2_LOW), MULADD(k, -LN2_HIGH, -a));
    real_bits exponent = TYPED(to_bits)(shifted) & (2 * EXPONENT_BIAS + 1);
    real power = TYPED(from_bits)(exponent << MANTISSA_BITS);
    real tail = TYPED(evaluate_polynomial)(r, EXP_COEFFICIENTS, COUNT_TERMS(EXP_COEFFICIENTS));
    real exp_r = 1 + MULADD(r * r, tail, r);
    return exp_r * power * (real)0x1p-64;
}

/* log(1 + f), as 2 atanh(s), arranged so that the leading term f is exact.
 * Range: f in [-1/2, 1]. Error: below 1.5 ULP. */
INLINE real TYPED(log1p_small)(real f) {
    real s = f / (2 + f);
    real square = s * s;
    real tail =
        TYPED(evaluate_polynomial)(square, ATANH_COEFFICIENTS, COUNT_TERMS(ATANH_COEFFICIENTS));
    return MULADD(s, MULADD(square, tail, -f), f);
}

/* Decomposes x into 2^k (1 + f), with 1 + f in [3/4, 3/2), and returns f.
 * Range: positive normal x. Exact. */
INLINE real TYPED(split_exponent)(real x, real *k) {
    const real_bits mantissa_mask = ((real_bits)1 << MANTISSA_BITS) - 1;
    const real_bits lower_bound = TYPED(to_bits)((real)0.75);
    const real shift = (real)(mantissa_mask + 1); /* its ULP is 1 */
    real_bits bits = (TYPED(to_bits)(x) & ~TYPED(to_bits)((real)-0.0)) - lower_bound;
    real_bits exponent = ((bits >> MANTISSA_BITS) + EXPONENT_BIAS) & (2 * EXPONENT_BIAS + 1);
    *k = TYPED(from_bits)(TYPED(to_bits)(shift) | exponent) - (shift + EXPONENT_BIAS);
    return TYPED(from_bits)((bits & mantissa_mask) + lower_bound) - 1;
}

/* log(2^k (1 + f)). Range: the results of split_exponent. Error: below 1.5 ULP. */
INLINE real TYPED(log_from_exponent)(real k, real f) {
    return MULADD(k, LN2_HIGH, MULADD(k, LN2_LOW, TYPED(log1p_small)(f)));
}

/* log(p / (1 - p)). Range: p in [0, 1]; NaN elsewhere. Error: below 3 ULP. */
INLINE real TYPED(logit)(real p) {
    real smaller = p < (real)0.5 ? p : 1 - p;
    int is_central = smaller > (real)(1.0 / 3); /* the odds minus 1 must be formed exactly */
    int is_tiny = smaller < (real)0x1p-100;     /* the odds may overflow */
    real odds = (1 - (is_central ? 2 * smaller : smaller)) /
                (is_tiny ? smaller * (real)0x1p64 : smaller);
    real k;
    real f = TYPED(split_exponent)(odds, &k);
    real magnitude =
        TYPED(log_from_exponent)(is_central ? 0 : is_tiny ? k + 64 : k, is_central ? odds : f);
    magnitude = smaller > 0 ? magnitude : smaller == 0 ? (real)INFINITY : (real)NAN;
    return p < (real)0.5 ? -magnitude : magnitude;
}

/* factor * value, or 0 if factor is 0, even for an infinite or NaN value. */
INLINE real TYPED(multiply_or_zero)(real factor, real value) {
    return factor == 0 ? 0 : factor * value;
}

/* In these three, e is exp(-|z|), and error_probability is the probability that the label assigns
 * to the class that z does not predict. Range: any z. Error: below 3 ULP; for the gradient at a
 * soft label, of the larger of its two terms. */
INLINE real TYPED(compute_logistic_loss)(real z, real e, real error_probability) {
    return TYPED(log1p_small)(e) + TYPED(multiply_or_zero)(error_probability, ABS(z));
}

INLINE real TYPED(compute_logistic_gradient)(real z, real e, real error_probability) {
    real difference = error_probability - e / (1 + e);
    return z > 0 ? difference : -difference;
}

INLINE real TYPED(compute_logistic_hessian)(real e) { return e / MULADD(e, 2 + e, (real)1); }
