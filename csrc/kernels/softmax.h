/* The softmax loss, its gradient and the probabilities, a tile of rows at a time.
 *
 * With e = exp(logit - maximum logit), a row's sum of e is represented as 1 + remainder, so that a
 * remainder far below the rounding error of 1 still affects the loss and the gradient.
 */

static const double ROW_SUM_TOLERANCE = 1e-3;

typedef struct {
    int64_t n_classes;
    const int64_t *class_indices;
    const void *soft_labels;
    fl_dtype dtype;
    const void *logits;
    const double *weight;
    double scale;
    void *loss, *grad, *proba;
} softmax_arguments;

INLINE int64_t get_tile_row_count(int64_t n_classes) {
    if (n_classes <= MAX_TRANSPOSED_CLASSES)
        return MIN(BLOCK_SIZE, TILE_SIZE / n_classes / 64 * 64);
    return n_classes < TILE_SIZE ? TILE_SIZE / n_classes : 1;
}

/* log(1 + x) for finite x >= 0. */
INLINE double log1p_positive(double x) {
    double exponent;
    double f = split_exponent_f64(1 + x, &exponent);
    return log_from_exponent_f64(x > 1 ? exponent : 0, x > 1 ? f : x);
}

#define CALL_TYPED(function, ...) \
    (args->dtype == FL_F32 ? function##_f32(__VA_ARGS__) : function##_f64(__VA_ARGS__))

/* Returns the weighted loss. label_sum is the sum of each row's soft labels. */
static double compute_softmax_losses(const softmax_arguments *args, int64_t row, int n,
                                     const double *label_sum, const double *remainder,
                                     const double *label_deficit, const double *weight) {
    ALIGNED double loss[BLOCK_SIZE];
    double sum = 0;
    SIMD for (int i = 0; i < n; i++)
        loss[i] = multiply_or_zero_f64(
            weight[i], MULADD(label_sum[i], log1p_positive(remainder[i]), label_deficit[i]));
    SIMD_REDUCE(+ : sum) for (int i = 0; i < n; i++) sum += loss[i];
    for (int i = 0; args->loss && i < n; i++) {
        if (args->dtype == FL_F32) ((float *)args->loss)[row + i] = (float)(args->scale * loss[i]);
        else ((double *)args->loss)[row + i] = args->scale * loss[i];
    }
    return sum;
}

static fl_result evaluate_softmax_tile(const softmax_arguments *args, int64_t row, int n) {
    union { ALIGNED float f32[TILE_SIZE]; double f64[TILE_SIZE]; } e_buffer, label_buffer;
    ALIGNED double weight[BLOCK_SIZE], max_logit[BLOCK_SIZE], label_deficit[BLOCK_SIZE],
        remainder[BLOCK_SIZE], argmax_sum[BLOCK_SIZE], other_sum[BLOCK_SIZE], label_sum[BLOCK_SIZE],
        factor[BLOCK_SIZE];
    const int64_t k = args->n_classes;
    const int64_t *class_indices = offset_pointer(args->class_indices, FL_I64, row);
    void *z = offset_pointer(args->logits, args->dtype, row * k);
    void *t = offset_pointer(args->soft_labels, args->dtype, row * k);
    void *grad = offset_pointer(args->grad, args->dtype, row * k);
    void *proba = offset_pointer(args->proba, args->dtype, row * k);
    void *output = grad ? grad : proba;
    void *e = k <= MAX_TRANSPOSED_CLASSES ? &e_buffer : output;
    fl_result result = {0};
    SIMD for (int i = 0; i < n; i++) weight[i] = label_sum[i] = 1;
    if (args->weight) result = read_weights(n, FL_F64, args->weight + row, weight);

    CALL_TYPED(load_tile, n, k, z, e);
    CALL_TYPED(compute_deficits, n, k, e, max_logit);
    int64_t is_invalid = 0;
    if (class_indices) {
        for (int i = 0; i < n; i++) is_invalid |= (uint64_t)class_indices[i] >= (uint64_t)k;
        if (is_invalid) return (fl_result){.status = result.status | FL_INVALID_LABEL};
        CALL_TYPED(gather_deficits, n, k, e, class_indices, label_deficit);
    } else if (t) {
        if (k <= MAX_TRANSPOSED_CLASSES) {
            CALL_TYPED(load_tile, n, k, t, (void *)&label_buffer);
            t = &label_buffer;
        }
        is_invalid = CALL_TYPED(average_deficits, n, k, e, t, label_deficit);
    }

    CALL_TYPED(exponentiate_tile, n * k, e, z, output);
    CALL_TYPED(sum_by_argmax, n, k, e, e, argmax_sum, other_sum);
    SIMD for (int i = 0; i < n; i++) {
        /* The softmax is undefined if all logits are -inf, or if several are +inf. */
        double n_ties = argmax_sum[i] - 1;
        double extreme = n_ties > 0 ? -fabs(max_logit[i]) : max_logit[i];
        double sum = n_ties + other_sum[i];
        remainder[i] = extreme == -INFINITY ? NAN : sum;
        factor[i] = 1 / (1 + remainder[i]);
    }
    if (proba) CALL_TYPED(store_tile, n, k, e, factor, proba);
    if (t) {
        CALL_TYPED(sum_by_argmax, n, k, e, t, argmax_sum, other_sum);
        SIMD for (int i = 0; i < n; i++) label_sum[i] = argmax_sum[i] + other_sum[i];
        for (int i = 0; i < n; i++)
            is_invalid |= fabs(label_sum[i] - 1) <= ROW_SUM_TOLERANCE ? 0 : 1;
        result.status |= is_invalid ? FL_INVALID_LABEL : 0;
    }
    if (class_indices || t)
        result.loss =
            compute_softmax_losses(args, row, n, label_sum, remainder, label_deficit, weight);
    if (grad) {
        if (class_indices) CALL_TYPED(subtract_hard_labels, n, k, e, class_indices, remainder);
        else CALL_TYPED(subtract_soft_labels, n, k, e, t, argmax_sum, other_sum, remainder);
        SIMD for (int i = 0; i < n; i++)
            factor[i] = multiply_or_zero_f64(args->scale * weight[i], factor[i]);
        CALL_TYPED(store_tile, n, k, e, factor, grad);
    }
    return result;
}
#undef CALL_TYPED

static fl_result evaluate_softmax_range(const void *context, int64_t start, int64_t stop) {
    const softmax_arguments *args = context;
    const int64_t n = get_tile_row_count(args->n_classes);
    fl_result result = {0};
    for (int64_t row = start; row < stop; row += n)
        accumulate_result(&result, evaluate_softmax_tile(args, row, (int)MIN(n, stop - row)));
    return result;
}

static fl_result evaluate_softmax_loss(int thread_count, int64_t n_rows, int64_t n_classes,
                                       const int64_t *class_indices, const void *soft_labels,
                                       fl_dtype dtype, const void *logits, const double *weight,
                                       double scale, void *loss, void *grad, void *proba) {
    softmax_arguments args = {n_classes, class_indices, soft_labels, dtype, logits,
                              weight,    scale,         loss,        grad,  proba};
    int64_t grain_size = (n_classes < TILE_SIZE ? 4 : 1) * get_tile_row_count(n_classes);
    return parallel_reduce(thread_count, evaluate_softmax_range, &args, n_rows, grain_size);
}
