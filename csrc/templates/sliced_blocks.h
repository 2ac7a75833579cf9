/* X·w and Xᵀ·r on one segment of a sliced matrix. Included once for each precision.
 *
 * z and r are a block's elements, so their random accesses hit the L1 cache. Loads are the
 * bottleneck, so four row indices and four values are read at a time.
 */

typedef real TYPED(vector4) __attribute__((vector_size(4 * sizeof(real)), aligned(4)));

INLINE void TYPED(multiply_by_values)(TYPED(vector4) *terms, const void *values, fl_dtype dtype,
                                      int64_t k, int squared) {
    if (dtype == FL_ONES) return;
    const float *narrow = (const float *)values + k;
    TYPED(vector4) loaded;
    if (dtype == REAL_DTYPE) loaded = *(const TYPED(vector4) *)((const real *)values + k);
    else loaded = (TYPED(vector4)){narrow[0], narrow[1], narrow[2], narrow[3]};
    *terms *= squared ? loaded * loaded : loaded;
}

INLINE void TYPED(segment_matvec)(sliced_segment X, fl_dtype value_dtype, const real *w, real *z) {
    int64_t k = 0;
    for (int64_t slice = 0; slice < X.n_slices; slice++) {
        const uint16_t *columns = X.columns + slice * SLICE_WIDTH;
        TYPED(vector4) coefficients[] = {
            {w[columns[0]], w[columns[1]], w[columns[2]], w[columns[3]]},
            {w[columns[4]], w[columns[5]], w[columns[6]], w[columns[7]]}};
        for (int step = X.lengths[slice]; step > 0; step--, k += SLICE_WIDTH) {
            prefetch_step(X, value_dtype, k);
            UNROLL for (int half = 0; half < SLICE_WIDTH / 4; half++) {
                uint64_t rows = X.row_indices[(uint64_t)k / 4 + half];
                TYPED(vector4) terms = coefficients[half];
                TYPED(multiply_by_values)(&terms, X.values, value_dtype, k + 4 * half, 0);
                UNROLL for (int j = 0; j < 4; j++) z[(uint16_t)(rows >> 16 * j)] += terms[j];
            }
        }
    }
}

/* Each run, of at most 64 terms, is summed in this precision and then added in float64. */
INLINE void TYPED(segment_rmatvec)(sliced_segment X, fl_dtype value_dtype, int squared,
                                   const real *r, double *gradient) {
    int64_t k = 0;
    for (int64_t slice = 0; slice < X.n_slices; slice++) {
        TYPED(vector4) sums[SLICE_WIDTH / 4] = {{0}};
        for (int step = X.lengths[slice]; step > 0; step--, k += SLICE_WIDTH) {
            prefetch_step(X, value_dtype, k);
            UNROLL for (int half = 0; half < SLICE_WIDTH / 4; half++) {
                uint64_t rows = X.row_indices[(uint64_t)k / 4 + half];
                TYPED(vector4) terms = {r[(uint16_t)rows], r[(uint16_t)(rows >> 16)],
                                        r[(uint16_t)(rows >> 32)], r[rows >> 48]};
                TYPED(multiply_by_values)(&terms, X.values, value_dtype, k + 4 * half, squared);
                sums[half] += terms;
            }
        }
        UNROLL for (int lane = 0; lane < SLICE_WIDTH; lane++)
            gradient[X.columns[slice * SLICE_WIDTH + lane]] += sums[lane / 4][lane % 4];
    }
}

static void TYPED(sliced_matvec)(const fl_sliced_matrix *X, int64_t block, const real *w, real *z) {
    sliced_segment valued = get_segment(X, block, 1);
    TYPED(segment_matvec)(get_segment(X, block, 0), FL_ONES, w, z);
    if (X->value_dtype == REAL_DTYPE) TYPED(segment_matvec)(valued, REAL_DTYPE, w, z);
    else TYPED(segment_matvec)(valued, FL_F32, w, z);
}

static void TYPED(sliced_rmatvec)(const fl_sliced_matrix *X, int64_t block, int squared,
                                  const real *r, double *gradient) {
    sliced_segment valued = get_segment(X, block, 1);
    TYPED(segment_rmatvec)(get_segment(X, block, 0), FL_ONES, 0, r, gradient);
    if (squared) TYPED(segment_rmatvec)(valued, X->value_dtype, 1, r, gradient);
    else if (X->value_dtype == REAL_DTYPE)
        TYPED(segment_rmatvec)(valued, REAL_DTYPE, 0, r, gradient);
    else TYPED(segment_rmatvec)(valued, FL_F32, 0, r, gradient);
}

static fl_result TYPED(evaluate_sliced_partition)(const void *context, int64_t partition,
                                                  int64_t next_partition) {
    const sliced_arguments *args = context;
    const fl_sliced_matrix *X = args->X;
    const fl_linear_pass *pass = args->pass;
    const double residual_scale = args->residual_scale;
    double *gradient = offset_pointer(args->partial_gradients, FL_F64, partition * X->n_columns);
    ALIGNED real by_row[BLOCK_ROWS + SLICE_WIDTH]; /* the products, and then the residuals */
    ALIGNED double z[BLOCK_SIZE], r[BLOCK_SIZE];
    fl_result result = {0};
    if (gradient) memset(gradient, 0, X->n_columns * sizeof *gradient);
    for (int64_t block = args->partition_bounds[partition];
         block < args->partition_bounds[next_partition]; block++) {
        int64_t first_row = X->block_starts[block];
        int64_t n_rows = X->block_starts[block + 1] - first_row;
        real *shared_rows = offset_pointer(args->row_buffer, REAL_DTYPE, first_row);
        if (shared_rows && pass->coef) memcpy(by_row, shared_rows, n_rows * sizeof(real));
        else memset(by_row, 0, n_rows * sizeof(real));
        memset(by_row + BLOCK_ROWS, 0, SLICE_WIDTH * sizeof(real));
        if (pass->coef) TYPED(sliced_matvec)(X, block, pass->coef, by_row);
        for (int64_t row = 0; row < n_rows; row += BLOCK_SIZE) {
            int n = (int)MIN(BLOCK_SIZE, n_rows - row);
            SIMD for (int i = 0; i < n; i++) z[i] = by_row[row + i];
            accumulate_result(&result, compute_block_residuals(pass, first_row + row, n, z, r));
            SIMD for (int i = 0; i < n; i++) by_row[row + i] = (real)(residual_scale * r[i]);
        }
        if (shared_rows) memcpy(shared_rows, by_row, n_rows * sizeof(real));
        memset(by_row + BLOCK_ROWS, 0, SLICE_WIDTH * sizeof(real)); /* the padding adds 0 */
        if (gradient) TYPED(sliced_rmatvec)(X, block, pass->squared, by_row, gradient);
    }
    return result;
}
