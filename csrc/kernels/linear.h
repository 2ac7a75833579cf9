/* The fused pass of a linear model, a block of rows at a time: X·w, the loss, then Xᵀ·r while the
 * block is in cache. Each row partition has its own gradient; reduce_gradients sums them. */

typedef struct {
    matrix X;
    const int64_t *partition_bounds;
    fl_linear_pass pass;
    fl_dtype coef_dtype;
    double *partial_gradients;
    int stride; /* 2 if the gradients are interleaved with the coefficients, else 1 */
} linear_arguments;

/* Computes a block's residuals r from its products z. Returns the loss and the sum of r. */
static fl_result compute_block_residuals(const fl_linear_pass *pass, int64_t row, int n,
                                         double *z, double *r) {
    const double *weight = offset_pointer(pass->row_weight, FL_F64, row);
    fl_result result = {0};
    if (pass->coef) {
        SIMD for (int i = 0; i < n; i++) z[i] += pass->intercept;
        if (pass->offset) {
            SIMD for (int i = 0; i < n; i++) z[i] += pass->offset[row + i];
        }
        if (pass->logits) memcpy(pass->logits + row, z, n * sizeof *z);
    }
    if (pass->y) {
        for (int i = 0; i < n; i += BLOCK_SIZE)
            accumulate_result(&result, evaluate_logistic_block_f64(
                                           MIN(BLOCK_SIZE, n - i), FL_F64, pass->y + row + i, z + i,
                                           offset_pointer(weight, FL_F64, i), 1, 1, NULL, r + i,
                                           NULL));
    } else if (pass->coef && weight) {
        SIMD for (int i = 0; i < n; i++) r[i] = weight[i] * z[i];
    } else {
        memcpy(r, weight ? weight : z, n * sizeof *r);
    }
    double sum = 0;
    SIMD_REDUCE(+ : sum) for (int i = 0; i < n; i++) sum += r[i];
    result.residual_sum = sum;
    if (pass->residuals) memcpy(pass->residuals + row, r, n * sizeof *r);
    return result;
}

static fl_result evaluate_linear_partition(const void *context, int64_t partition,
                                           int64_t next_partition) {
    const linear_arguments *args = context;
    const matrix *X = &args->X;
    const fl_linear_pass *pass = &args->pass;
    const int is_csr = X->layout == FL_CSR;
    const int stride = args->stride;
    double *gradient =
        offset_pointer(args->partial_gradients, FL_F64, partition * X->n_columns * stride);
    const double *w = stride == 2 ? gradient + 1 : pass->coef;
    ALIGNED double z[COLUMN_MAJOR_BLOCK_SIZE], r[COLUMN_MAJOR_BLOCK_SIZE];
    int64_t indptr[BLOCK_SIZE + 1];
    int64_t stop = args->partition_bounds[next_partition];
    fl_result result = {0};
    if (stride == 2) {
        for (int64_t j = 0; j < X->n_columns; j++)
            ((vector_2xf64 *)gradient)[j] =
                (vector_2xf64){0, load_value(pass->coef, args->coef_dtype, j)};
    } else if (gradient) {
        memset(gradient, 0, X->n_columns * sizeof *gradient);
    }
    for (int64_t row = args->partition_bounds[partition], n; row < stop; row += n) {
        n = is_csr ? read_csr_block(X, row, stop, indptr) : get_dense_block_size(X, row, stop);
        if (n == 0) return (fl_result){.status = FL_INVALID_STRUCTURE};
        if (w && is_csr) csr_matvec(X, indptr, (int)n, stride, w, z);
        else if (w) dense_matvec(X, row, (int)n, w, z);
        else prefetch_half_block(X, row, n, 0);
        accumulate_result(&result, compute_block_residuals(pass, row, (int)n, z, r));
        if (gradient && is_csr) csr_rmatvec(X, indptr, (int)n, r, pass->squared, stride, gradient);
        else if (gradient) dense_rmatvec(X, row, (int)n, r, pass->squared, gradient);
        else prefetch_half_block(X, row, n, 1);
    }
    return result;
}

static fl_result evaluate_linear_loss(
    int thread_count, fl_layout layout, int64_t n_rows, int64_t n_columns, int64_t nnz,
    int64_t padding, fl_dtype value_dtype, const void *values, fl_dtype index_dtype,
    const void *indices, fl_dtype indptr_dtype, const void *indptr, int64_t n_partitions,
    const int64_t *partition_bounds, fl_dtype coef_dtype, const void *coef, double intercept,
    const double *offset, const double *y, const double *row_weight, double *logits,
    double *residuals, double *partial_gradients, int is_interleaved, int squared) {
    matrix X = {layout,       n_rows, n_columns, nnz,    value_dtype, index_dtype,
                indptr_dtype, values, indices,   indptr, padding};
    fl_linear_pass pass = {coef, intercept, offset, y, row_weight, logits, residuals, squared};
    linear_arguments args = {X, partition_bounds, pass, coef_dtype, partial_gradients,
                             is_interleaved ? 2 : 1};
    return parallel_reduce(thread_count, evaluate_linear_partition, &args, n_partitions, 1);
}

typedef struct {
    int64_t n_partitions, n_columns, stride;
    const double *partial_gradients;
    double scale, l2;
    fl_dtype dtype;
    const void *coef;
    void *out;
} reduce_arguments;

INLINE double store_gradient_specialized(fl_dtype dtype, int64_t n, const double *sums,
                                         double scale, double l2, const void *coef, void *out) {
    double squared_norm = 0;
    SIMD_REDUCE(+ : squared_norm) for (int64_t j = 0; j < n; j++) {
        double coefficient = l2 == 0 ? 0 : load_value(coef, dtype, j);
        double total = MULADD(scale, sums[j], l2 * coefficient);
        squared_norm += coefficient * coefficient;
        if (dtype == FL_F32) ((float *)out)[j] = (float)total;
        else ((double *)out)[j] = total;
    }
    return squared_norm;
}

/* out = scale * sums + l2 * coef. Returns ‖coef‖², or 0 without reading coef if l2 is 0. */
static double store_gradient(fl_dtype dtype, int64_t n, const double *sums, double scale, double l2,
                             const void *coef, void *out) {
    if (l2 == 0 && dtype == FL_F32)
        return store_gradient_specialized(FL_F32, n, sums, scale, 0, coef, out);
    if (l2 == 0) return store_gradient_specialized(FL_F64, n, sums, scale, 0, coef, out);
    if (dtype == FL_F32) return store_gradient_specialized(FL_F32, n, sums, scale, l2, coef, out);
    return store_gradient_specialized(FL_F64, n, sums, scale, l2, coef, out);
}

INLINE void sum_partitions(const reduce_arguments *args, int stride, int64_t column, int n,
                           double *sums) {
    const double *partial = args->partial_gradients + column * stride;
    SIMD for (int j = 0; j < n; j++) sums[j] = partial[j * stride];
    for (int64_t partition = 1; partition < args->n_partitions; partition++) {
        partial += args->n_columns * stride;
        SIMD for (int j = 0; j < n; j++) sums[j] += partial[j * stride];
    }
}

static fl_result reduce_gradients_range(const void *context, int64_t start, int64_t stop) {
    const reduce_arguments *args = context;
    ALIGNED double sums[BLOCK_SIZE];
    fl_result result = {0};
    for (int64_t column = start; column < stop; column += BLOCK_SIZE) {
        int n = (int)MIN(BLOCK_SIZE, stop - column);
        if (args->stride == 2) sum_partitions(args, 2, column, n, sums);
        else sum_partitions(args, 1, column, n, sums);
        result.squared_norm += store_gradient(args->dtype, n, sums, args->scale, args->l2,
                                              offset_pointer(args->coef, args->dtype, column),
                                              offset_pointer(args->out, args->dtype, column));
    }
    return result;
}

static double reduce_gradients(int thread_count, int64_t n_partitions, int64_t n_columns,
                               int64_t stride, const double *partial_gradients, double scale,
                               double l2, fl_dtype dtype, const void *coef, void *out) {
    reduce_arguments args = {n_partitions, n_columns, stride, partial_gradients, scale, l2,
                             dtype,        coef,      out};
    return parallel_reduce(thread_count, reduce_gradients_range, &args, n_columns, 4 * BLOCK_SIZE)
        .squared_norm;
}
