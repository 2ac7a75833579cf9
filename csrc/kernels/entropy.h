/* Entropy, cross entropy and KL divergence of distributions given as counts, in float64.
 *
 * One pass sums the counts and another sums the terms. Both process a strip of lanes, which are
 * either different distributions (across_distributions) or adjacent classes of one.
 *
 * a and b are the counts p and q times powers of two that bring their sums near 1. Logarithms use
 * the exponents and mantissas of p and q themselves, so no ratio overflows or underflows.
 */

enum { STRIP_SIZE = 64 };
typedef enum { COUNT_PASS, CROSS_ENTROPY_PASS, DIVERGENCE_PASS } entropy_pass;

/* The fields of a strip's state: three accumulators, whose meaning each pass documents, and then
 * the constants of each lane's distributions. */
enum {
    SUM_0, SUM_1, SUM_2,
    P_SCALE, Q_SCALE, EXPONENT, FRACTION, DOMINANCE_THRESHOLD, C_HIGH, C_LOW, C_CORRECTION,
    FIELD_COUNT
};
typedef double strip_state[FIELD_COUNT][STRIP_SIZE];

static const double LN2 = 0.6931471805599453;

/* split_exponent, extended to subnormal numbers. */
INLINE double split_exponent_subnormal(double x, double *k) {
    double f = split_exponent_f64(x * (x < 0x1p-1000 ? 0x1p64 : 1), k);
    *k -= x < 0x1p-1000 ? 64 : 0;
    return f;
}

INLINE double get_exponent(double x) {
    double k;
    split_exponent_f64(x, &k);
    return k;
}

/* 2 atanh(s) - 2 s, for |s| <= 1/3. With s = (x - y) / (x + y), 2 atanh(s) is log(x / y). */
INLINE double compute_atanh_tail(double s) {
    const int n_terms = sizeof ATANH_FLOAT64 / sizeof(double);
    return s * (s * s) * evaluate_polynomial_f64(s * s, ATANH_FLOAT64, n_terms);
}

/* Products of 26-bit numbers are exact without FMA. */
INLINE double round_to_26_bits(double x) {
    return from_bits_f64((int64_t)(((uint64_t)to_bits_f64(x) + (1 << 26)) >> 27 << 27));
}

/* The power of two that brings a sum near 1, limited to the range of normal numbers. */
INLINE double compute_scale(double sum) {
    sum = sum > 0x1p-1022 ? sum : 0x1p-1022;
    sum = sum < 0x1p1022 ? sum : 0x1p1022;
    return from_bits_f64(to_bits_f64(0x1p1023) - (to_bits_f64(sum) & to_bits_f64(INFINITY)));
}

/* Adds a · log(Σq / q) to SUM_0. That would cancel for a dominant class, so SUM_2 gets its a
 * instead, and SUM_1 the other classes' b. EXPONENT and FRACTION are split_exponent(Σq). */
INLINE void add_cross_entropy_term(strip_state state, int i, double p, double q) {
    double a = p * state[P_SCALE][i];
    double b = q * state[Q_SCALE][i];
    double k;
    double f = split_exponent_subnormal(q, &k);
    double s = (state[FRACTION][i] - f) / (2 + state[FRACTION][i] + f);
    double term = a * MULADD(state[EXPONENT][i] - k, LN2, 2 * s + compute_atanh_tail(s));
    double term_at_zero_q = p > 0 ? INFINITY : 0;
    term = q > 0 ? term : term_at_zero_q;
    state[SUM_0][i] += b > state[DOMINANCE_THRESHOLD][i] ? 0 : term;
    state[SUM_1][i] += b > state[DOMINANCE_THRESHOLD][i] ? 0 : b;
    state[SUM_2][i] += b > state[DOMINANCE_THRESHOLD][i] ? a : 0;
}

/* Adds a · log(a / cb) - d, which is never negative, to SUM_0 and d = a - cb to SUM_1, where c is
 * about Σa / Σb. log(a / cb) is log(p / q) + EXPONENT · ln 2 - FRACTION. */
INLINE void add_divergence_term(strip_state state, int i, double p, double q) {
    double a = p * state[P_SCALE][i];
    double b = q * state[Q_SCALE][i];
    double b_high = round_to_26_bits(b);
    double b_low = b - b_high;
    double d = MULADD(-state[C_HIGH][i], b_low, MULADD(-state[C_HIGH][i], b_high, a));
    d = MULADD(-state[C_LOW][i], b_low, MULADD(-state[C_LOW][i], b_high, d));
    double correction = state[C_CORRECTION][i] * b;
    d -= correction;
    d = fabs(d) < 0x1p-44 * fabs(correction) ? 0 : d; /* only the correction's rounding error */
    double p_exponent, q_exponent;
    double p_fraction = split_exponent_subnormal(p, &p_exponent);
    double q_fraction = split_exponent_subnormal(q, &q_exponent);
    double a_plus_cb = 2 * a - d;
    double closeness = a_plus_cb - 3 * fabs(d); /* positive if a / cb is in (1/2, 2) */
    double difference = p_fraction - q_fraction;
    double sum = 2 + p_fraction + q_fraction;
    double s = (closeness > 0 ? d : difference) / (closeness > 0 ? a_plus_cb : sum);
    double tail = compute_atanh_tail(s);
    double log_ratio = MULADD(p_exponent - q_exponent + state[EXPONENT][i], LN2,
                              2 * s + tail - state[FRACTION][i]);
    double series_term = MULADD(s, d, a * tail);
    double direct_term = MULADD(a, log_ratio, -d);
    double term = closeness > 0 ? series_term : direct_term;
    double term_at_zero_q = p > 0 ? INFINITY : 0;
    state[SUM_0][i] += q > 0 ? term : term_at_zero_q;
    state[SUM_1][i] += d;
}

static void add_terms(entropy_pass pass, int n, const double *p, const double *q,
                      strip_state state) {
    if (pass == COUNT_PASS) { /* Σa, Σb and the sum of the negative counts */
        SIMD for (int i = 0; i < n; i++) {
            state[SUM_0][i] += p[i] * state[P_SCALE][i];
            state[SUM_1][i] += q[i] * state[Q_SCALE][i];
            state[SUM_2][i] += (p[i] < 0 ? p[i] : 0) + (q[i] < 0 ? q[i] : 0);
        }
    } else if (pass == CROSS_ENTROPY_PASS) {
        SIMD for (int i = 0; i < n; i++) add_cross_entropy_term(state, i, p[i], q[i]);
    } else {
        SIMD for (int i = 0; i < n; i++) add_divergence_term(state, i, p[i], q[i]);
    }
}

typedef struct {
    const void *values;
    const int64_t *starts;
    int64_t stride;
} distributions;

typedef struct {
    int class_thread_count; /* for the classes of one distribution */
    int is_divergence, across_distributions;
    int64_t n_classes;
    fl_dtype dtype;
    distributions p, q;
    double log_base, *out;
} entropy_arguments;

INLINE void load_strip(fl_dtype dtype, distributions source, int across_distributions, int64_t row,
                       int64_t class_index, int n, double *counts) {
    int64_t offset = class_index * source.stride;
    if (across_distributions) {
        for (int i = 0; i < n; i++)
            counts[i] = load_value(source.values, dtype, source.starts[row + i] + offset);
        return;
    }
    const void *values = offset_pointer(source.values, dtype, source.starts[row] + offset);
    if (source.stride == 1) {
        SIMD for (int i = 0; i < n; i++) counts[i] = load_value(values, dtype, i);
    } else {
        for (int i = 0; i < n; i++) counts[i] = load_value(values, dtype, i * source.stride);
    }
}

static void add_strip(const entropy_arguments *args, entropy_pass pass, int64_t row,
                      int64_t class_index, int n, strip_state state) {
    ALIGNED double counts[2][STRIP_SIZE];
    int n_operands = args->q.values ? 2 : 1;
    for (int j = 0; j < n_operands; j++) {
        distributions source = j ? args->q : args->p;
        if (args->dtype == FL_F32)
            load_strip(FL_F32, source, args->across_distributions, row, class_index, n, counts[j]);
        else load_strip(FL_F64, source, args->across_distributions, row, class_index, n, counts[j]);
    }
    add_terms(pass, n, counts[0], counts[n_operands - 1], state);
}

typedef struct {
    const entropy_arguments *entropy;
    entropy_pass pass;
    int64_t row;
    double (*constants)[STRIP_SIZE];
} class_range_arguments;

static fl_result sum_class_range(const void *context, int64_t start, int64_t stop) {
    const class_range_arguments *args = context;
    ALIGNED strip_state state;
    for (int field = 0; field < (args->pass == COUNT_PASS ? EXPONENT : FIELD_COUNT); field++) {
        double value = field > SUM_2 ? args->constants[field][0] : 0;
        for (int i = 0; i < STRIP_SIZE; i++) state[field][i] = value;
    }
    for (int64_t c = start; c < stop; c += STRIP_SIZE)
        add_strip(args->entropy, args->pass, args->row, c, (int)MIN(STRIP_SIZE, stop - c), state);
    UNROLL for (int half = STRIP_SIZE / 2; half; half /= 2)
        UNROLL for (int field = SUM_0; field <= SUM_2; field++)
            for (int i = 0; i < half; i++) state[field][i] += state[field][half + i];
    return (fl_result){
        .sum_0 = state[SUM_0][0], .sum_1 = state[SUM_1][0], .sum_2 = state[SUM_2][0]};
}

/* Sets the accumulators of n distributions; n is 1 unless across_distributions. */
static void run_pass(const entropy_arguments *args, entropy_pass pass, int64_t row, int n,
                     strip_state state) {
    if (!args->across_distributions) {
        class_range_arguments range = {args, pass, row, state};
        fl_result result = parallel_reduce(args->class_thread_count, sum_class_range, &range,
                                           args->n_classes, GRAIN_SIZE);
        state[SUM_0][0] = result.sum_0;
        state[SUM_1][0] = result.sum_1;
        state[SUM_2][0] = result.sum_2;
        return;
    }
    /* Summation in two levels reduces the rounding error. */
    ALIGNED double totals[SUM_2 + 1][STRIP_SIZE] = {{0}};
    for (int64_t start = 0; start < args->n_classes; start += STRIP_SIZE) {
        memset(state, 0, sizeof totals);
        for (int64_t c = start; c < MIN(start + STRIP_SIZE, args->n_classes); c++)
            add_strip(args, pass, row, c, n, state);
        for (int field = SUM_0; field <= SUM_2; field++)
            for (int i = 0; i < STRIP_SIZE; i++) totals[field][i] += state[field][i];
    }
    memcpy(state, totals, sizeof totals);
}

/* Sets the scales, Σa and Σb. Returns whether any distribution is invalid. */
static int sum_counts(const entropy_arguments *args, int64_t row, int n, strip_state state,
                      double *a_sum, double *b_sum) {
    int64_t has_overflow = 0;
    for (int i = 0; i < n; i++) state[P_SCALE][i] = state[Q_SCALE][i] = 1;
    run_pass(args, COUNT_PASS, row, n, state);
    for (int i = 0; i < n; i++) {
        state[P_SCALE][i] = compute_scale(state[SUM_0][i]);
        state[Q_SCALE][i] = compute_scale(state[SUM_1][i]);
        a_sum[i] = state[SUM_0][i] * state[P_SCALE][i];
        b_sum[i] = state[SUM_1][i] * state[Q_SCALE][i];
        has_overflow |= (a_sum[i] == INFINITY) | (b_sum[i] == INFINITY);
    }
    if (has_overflow) {
        run_pass(args, COUNT_PASS, row, n, state);
        for (int i = 0; i < n; i++) {
            a_sum[i] = state[SUM_0][i];
            b_sum[i] = state[SUM_1][i];
        }
    }
    int64_t is_invalid = 0;
    for (int i = 0; i < n; i++)
        is_invalid |= (state[SUM_2][i] < 0) | (a_sum[i] == 0) | (b_sum[i] == 0) |
                      (a_sum[i] == INFINITY) | (b_sum[i] == INFINITY);
    return (int)is_invalid;
}

/* This and compute_divergences leave Σa times the result in SUM_0. */
static void compute_cross_entropies(const entropy_arguments *args, int64_t row, int n,
                                    strip_state state, const double *b_sum) {
    for (int i = 0; i < n; i++) {
        double k;
        state[FRACTION][i] = split_exponent_f64(b_sum[i], &k);
        state[EXPONENT][i] = k - get_exponent(state[Q_SCALE][i]);
        state[DOMINANCE_THRESHOLD][i] = 0.6 * b_sum[i];
    }
    run_pass(args, CROSS_ENTROPY_PASS, row, n, state);
    for (int i = 0; i < n; i++)
        state[SUM_0][i] -= state[SUM_2][i] * log1p_small_f64(-state[SUM_1][i] / b_sum[i]);
}

static void compute_divergences(const entropy_arguments *args, int64_t row, int n,
                                strip_state state, const double *a_sum, const double *b_sum) {
    for (int i = 0; i < n; i++) {
        double c = a_sum[i] / b_sum[i];
        double k;
        state[FRACTION][i] = log1p_small_f64(split_exponent_f64(c, &k));
        state[EXPONENT][i] = get_exponent(state[P_SCALE][i]) - get_exponent(state[Q_SCALE][i]) - k;
        state[C_HIGH][i] = round_to_26_bits(c);
        state[C_LOW][i] = c - round_to_26_bits(c);
        state[C_CORRECTION][i] = 0;
    }
    run_pass(args, DIVERGENCE_PASS, row, n, state);
    /* The rounding of c adds (Σd)² / 2Σa. Where that is significant, Σd / Σb corrects c. */
    int64_t needs_refinement = 0;
    for (int i = 0; i < n; i++) {
        double correction = state[SUM_1][i] / b_sum[i];
        int64_t is_significant =
            state[SUM_1][i] * state[SUM_1][i] > 0x1p-53 * a_sum[i] * state[SUM_0][i];
        state[C_CORRECTION][i] = is_significant ? correction : 0;
        needs_refinement |= is_significant;
    }
    if (needs_refinement) run_pass(args, DIVERGENCE_PASS, row, n, state);
}

static fl_result compute_entropy_range(const void *context, int64_t start, int64_t stop) {
    const entropy_arguments *args = context;
    const int64_t step = args->across_distributions ? STRIP_SIZE : 1;
    ALIGNED strip_state state = {{0}};
    ALIGNED double a_sum[STRIP_SIZE], b_sum[STRIP_SIZE];
    for (int64_t row = start; row < stop; row += step) {
        int n = (int)MIN(step, stop - row);
        if (sum_counts(args, row, n, state, a_sum, b_sum))
            return (fl_result){.status = FL_INVALID_PROBABILITY};
        if (args->is_divergence) compute_divergences(args, row, n, state, a_sum, b_sum);
        else compute_cross_entropies(args, row, n, state, b_sum);
        for (int i = 0; i < n; i++) {
            double total = state[SUM_0][i] > 0 ? state[SUM_0][i] : 0;
            /* 0 * b_sum propagates NaN. */
            args->out[row + i] = (total + 0 * b_sum[i]) / a_sum[i] / args->log_base;
        }
    }
    return (fl_result){0};
}

static fl_result compute_entropy(int thread_count, int is_divergence, int across_distributions,
                                 int64_t n_distributions, int64_t n_classes, fl_dtype dtype,
                                 const void *p, const int64_t *p_starts, int64_t p_stride,
                                 const void *q, const int64_t *q_starts, int64_t q_stride,
                                 double log_base, double *out) {
    int splits_classes = !across_distributions && n_classes > n_distributions * GRAIN_SIZE;
    entropy_arguments args = {.class_thread_count = splits_classes ? thread_count : 1,
                              .is_divergence = is_divergence,
                              .across_distributions = across_distributions,
                              .n_classes = n_classes,
                              .dtype = dtype,
                              .p = {p, p_starts, p_stride},
                              .q = {q, q_starts, q_stride},
                              .log_base = log_base,
                              .out = out};
    int64_t step = across_distributions ? STRIP_SIZE : 1;
    int64_t grain_size = step * (GRAIN_SIZE / (step * n_classes) + 1);
    return parallel_reduce(splits_classes ? 1 : thread_count, compute_entropy_range, &args,
                           n_distributions, grain_size);
}
