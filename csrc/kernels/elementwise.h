/* Kernels over vectors with one element for each row. */

typedef struct {
    fl_function function;
    fl_dtype dtype;
    const void *x;
    void *out;
} elementwise_arguments;

static fl_result apply_elementwise_range(const void *context, int64_t start, int64_t stop) {
    const elementwise_arguments *args = context;
    for (int64_t row = start; row < stop; row += BLOCK_SIZE) {
        int n = (int)MIN(BLOCK_SIZE, stop - row);
        void *x = offset_pointer(args->x, args->dtype, row);
        void *out = offset_pointer(args->out, args->dtype, row);
        if (args->dtype == FL_F32) apply_block_f32(args->function, n, x, out);
        else apply_block_f64(args->function, n, x, out);
    }
    return (fl_result){0};
}

static void apply_elementwise(int thread_count, fl_function function, int64_t n, fl_dtype dtype,
                              const void *x, void *out) {
    elementwise_arguments args = {function, dtype, x, out};
    parallel_reduce(thread_count, apply_elementwise_range, &args, n, GRAIN_SIZE);
}

typedef struct {
    fl_dtype y_dtype, dtype, weight_dtype;
    const void *y, *logits, *weight;
    double scale;
    int compute_sum;
    void *loss, *grad, *hess;
} logistic_arguments;

/* Converts weights to float64. Returns their sum and status. */
INLINE fl_result read_weights(int n, fl_dtype dtype, const void *source, double *weight) {
    double sum = 0;
    int64_t status = 0;
    SIMD_REDUCE(+ : sum) for (int i = 0; i < n; i++) {
        weight[i] = load_value(source, dtype, i);
        sum += weight[i];
    }
    SIMD_REDUCE(| : status) for (int i = 0; i < n; i++)
        status |= ((weight[i] >= 0) & (weight[i] < INFINITY)) ? 0 : FL_INVALID_WEIGHT;
    return (fl_result){.weight_sum = sum, .status = (int)status};
}

static fl_result evaluate_logistic_range(const void *context, int64_t start, int64_t stop) {
    const logistic_arguments *args = context;
    ALIGNED double weight_buffer[BLOCK_SIZE];
    double *weight = args->weight ? weight_buffer : NULL;
    fl_result result = {0};
    for (int64_t row = start; row < stop; row += BLOCK_SIZE) {
        int n = (int)MIN(BLOCK_SIZE, stop - row);
        if (weight) {
            void *source = offset_pointer(args->weight, args->weight_dtype, row);
            accumulate_result(&result, args->weight_dtype == FL_F32
                                           ? read_weights(n, FL_F32, source, weight)
                                           : read_weights(n, FL_F64, source, weight));
        }
        if (!args->y) continue;
        void *y = offset_pointer(args->y, args->y_dtype, row);
        void *z = offset_pointer(args->logits, args->dtype, row);
        void *loss = offset_pointer(args->loss, args->dtype, row);
        void *grad = offset_pointer(args->grad, args->dtype, row);
        void *hess = offset_pointer(args->hess, args->dtype, row);
        accumulate_result(
            &result, args->dtype == FL_F32
                         ? evaluate_logistic_block_f32(n, args->y_dtype, y, z, weight, args->scale,
                                                       args->compute_sum, loss, grad, hess)
                         : evaluate_logistic_block_f64(n, args->y_dtype, y, z, weight, args->scale,
                                                       args->compute_sum, loss, grad, hess));
    }
    return result;
}

static fl_result evaluate_logistic_loss(int thread_count, int64_t n_rows, fl_dtype y_dtype,
                                        const void *y, fl_dtype dtype, const void *logits,
                                        fl_dtype weight_dtype, const void *weight, double scale,
                                        int compute_sum, void *loss, void *grad, void *hess) {
    logistic_arguments args = {y_dtype, dtype,       weight_dtype, y,    logits, weight,
                               scale,   compute_sum, loss,         grad, hess};
    return parallel_reduce(thread_count, evaluate_logistic_range, &args, n_rows, GRAIN_SIZE);
}

typedef struct {
    const double *y, *logits, *direction, *weight;
    double step;
} line_search_arguments;

static fl_result evaluate_line_search_range(const void *context, int64_t start, int64_t stop) {
    const line_search_arguments *args = context;
    ALIGNED double z[BLOCK_SIZE], grad[BLOCK_SIZE], hess[BLOCK_SIZE];
    fl_result result = {0};
    for (int64_t row = start; row < stop; row += BLOCK_SIZE) {
        int n = (int)MIN(BLOCK_SIZE, stop - row);
        const double *direction = args->direction + row;
        const double *weight = offset_pointer(args->weight, FL_F64, row);
        double derivative = 0;
        double curvature = 0;
        SIMD for (int i = 0; i < n; i++)
            z[i] = MULADD(args->step, direction[i], args->logits[row + i]);
        accumulate_result(&result, evaluate_logistic_block_f64(n, FL_F64, args->y + row, z, weight,
                                                               1, 1, NULL, grad, hess));
        SIMD_REDUCE(+ : derivative, curvature) for (int i = 0; i < n; i++) {
            derivative += grad[i] * direction[i];
            curvature += hess[i] * direction[i] * direction[i];
        }
        accumulate_result(&result, (fl_result){.derivative = derivative, .curvature = curvature});
    }
    return result;
}

static fl_result evaluate_line_search(int thread_count, int64_t n_rows, const double *y,
                                      const double *logits, const double *direction, double step,
                                      const double *weight) {
    line_search_arguments args = {y, logits, direction, weight, step};
    return parallel_reduce(thread_count, evaluate_line_search_range, &args, n_rows, GRAIN_SIZE);
}
