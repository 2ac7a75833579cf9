/* The logistic loss from probabilities, computed in float64 for either dtype. */

INLINE double compute_probability_loss(double t, double p) {
    double p_exponent, q_exponent;
    double p_fraction = split_exponent_subnormal(p, &p_exponent);
    double q_fraction = split_exponent_f64(1 - p, &q_exponent);
    double log_p = log_from_exponent_f64(p_exponent, p_fraction);
    /* Below 1/2, 1 - p is inexact. */
    double log_q = log_from_exponent_f64(p < 0.5 ? 0 : q_exponent, p < 0.5 ? -p : q_fraction);
    log_p = p > 0 ? log_p : -INFINITY;
    log_q = p < 1 ? log_q : -INFINITY;
    /* 0 * p propagates NaN. */
    return 0 * p - multiply_or_zero_f64(t, log_p) - multiply_or_zero_f64(1 - t, log_q);
}

typedef struct {
    fl_dtype y_dtype, dtype, weight_dtype;
    const void *y, *proba, *weight;
    void *loss;
} probability_arguments;

static fl_result evaluate_probability_range(const void *context, int64_t start, int64_t stop) {
    const probability_arguments *args = context;
    static const double zeros[BLOCK_SIZE]; /* at a logit of 0, the error probability is the label */
    ALIGNED double t[BLOCK_SIZE], p[BLOCK_SIZE], weight[BLOCK_SIZE], loss[BLOCK_SIZE];
    fl_result result = {0};
    for (int64_t row = start; row < stop; row += BLOCK_SIZE) {
        int n = (int)MIN(BLOCK_SIZE, stop - row);
        const void *y = offset_pointer(args->y, args->y_dtype, row);
        result.status |= read_labels_f64(n, args->y_dtype, y, zeros, t);
        const void *source = offset_pointer(args->weight, args->weight_dtype, row);
        accumulate_result(&result,
                          !source                        ? read_weights(n, FL_ONES, source, weight)
                          : args->weight_dtype == FL_F32 ? read_weights(n, FL_F32, source, weight)
                                                         : read_weights(n, FL_F64, source, weight));
        for (int i = 0; i < n; i++) p[i] = load_value(args->proba, args->dtype, row + i);
        int64_t is_invalid = 0;
        for (int i = 0; i < n; i++) is_invalid |= (p[i] < 0) | (p[i] > 1);
        SIMD for (int i = 0; i < n; i++)
            loss[i] = multiply_or_zero_f64(weight[i], compute_probability_loss(t[i], p[i]));
        double sum = 0;
        SIMD_REDUCE(+ : sum) for (int i = 0; i < n; i++) sum += loss[i];
        int status = is_invalid ? FL_INVALID_PROBABILITY : 0;
        accumulate_result(&result, (fl_result){.loss = sum, .status = status});
        if (args->loss && args->dtype == FL_F32)
            for (int i = 0; i < n; i++) ((float *)args->loss)[row + i] = (float)loss[i];
        else if (args->loss) memcpy((double *)args->loss + row, loss, n * sizeof *loss);
    }
    return result;
}

static fl_result evaluate_probability_loss(int thread_count, int64_t n_rows, fl_dtype y_dtype,
                                           const void *y, fl_dtype dtype, const void *proba,
                                           fl_dtype weight_dtype, const void *weight, void *loss) {
    probability_arguments args = {y_dtype, dtype, weight_dtype, y, proba, weight, loss};
    return parallel_reduce(thread_count, evaluate_probability_range, &args, n_rows, GRAIN_SIZE);
}
