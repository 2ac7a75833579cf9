/* X·w and Xᵀ·r on a block of rows of a dense matrix.
 *
 * A line is a row or a column, whichever is contiguous in memory. Each product is one of two loops:
 * a dot product with each line, or a linear combination of the lines (axpy).
 */

enum {
    COLUMN_MAJOR_BLOCK_SIZE = 512, /* long runs down each column suit the hardware prefetcher */
    ROW_MAJOR_BLOCK_BYTES = 8192,  /* so that a block stays in L1 for the second product */
    LINE_GROUP_SIZE = 4            /* lines processed together, to share the vector's loads */
};

typedef double vector_f64 __attribute__((vector_size(8 * LANE_COUNT), aligned(8)));
typedef float half_vector_f32 __attribute__((vector_size(4 * LANE_COUNT), aligned(4)));

INLINE int64_t get_dense_block_size(const matrix *X, int64_t row, int64_t stop) {
    if (X->layout == FL_COLUMN_MAJOR) return MIN(COLUMN_MAJOR_BLOCK_SIZE, stop - row);
    int64_t cached_rows = ROW_MAJOR_BLOCK_BYTES / (X->n_columns * get_itemsize(X->value_dtype) + 1);
    return MIN(MIN(BLOCK_SIZE, (cached_rows / 8 + 1) * 8), stop - row);
}

typedef struct {
    const void *values;
    int64_t n_lines, length, stride;
    int64_t prefetch_index; /* the next element to prefetch, in the following block */
} dense_block;

INLINE vector_f64 load_vector(const dense_block *x, fl_dtype dtype, int squared, int64_t line,
                              int64_t k) {
    const void *address = (const char *)x->values + (line * x->stride + k) * get_itemsize(dtype);
    vector_f64 loaded;
    if (dtype == FL_F32) loaded = WIDEN_VECTOR(*(const half_vector_f32 *)address);
    else loaded = *(const vector_f64 *)address;
    return squared ? loaded * loaded : loaded;
}

/* Each of the two products prefetches half as much as it reads, so memory is never idle. */
INLINE void prefetch_next_block(dense_block *x, fl_dtype dtype, int n_lines) {
    for (int k = 0; k < n_lines * LANE_COUNT / 2; k += CACHE_LINE_BYTES / get_itemsize(dtype))
        prefetch(x->values, dtype, x->prefetch_index + k);
    x->prefetch_index += n_lines * LANE_COUNT / 2;
}

INLINE double sum_lanes(vector_f64 v) {
    vector_2xf64 sum = {v[0], v[1]};
    UNROLL for (int lane = 2; lane < LANE_COUNT; lane += 2)
        sum += (vector_2xf64){v[lane], v[lane + 1]};
    return sum[0] + sum[1];
}

/* A line's last vector overlaps the previous one; this zeroes the lanes of the overlap. */
INLINE vector_f64 mask_overlap(vector_f64 v, int64_t length) {
    typedef int64_t vector_i64 __attribute__((vector_size(8 * LANE_COUNT), aligned(8)));
    static const int64_t masks[2 * 8] = {[8] = -1, -1, -1, -1, -1, -1, -1, -1};
    vector_i64 mask = *(const vector_i64 *)(masks + 8 - LANE_COUNT + length % LANE_COUNT);
    return (vector_f64)((vector_i64)v & mask);
}

INLINE void dot_lines(dense_block *x, fl_dtype dtype, int squared, int64_t line, int n_lines,
                      const double *vector, double *out) {
    vector_f64 sums[LINE_GROUP_SIZE] = {0};
    double tails[LINE_GROUP_SIZE] = {0};
    int64_t k = 0;
    for (; k + LANE_COUNT <= x->length; k += LANE_COUNT) {
        prefetch_next_block(x, dtype, n_lines);
        UNROLL for (int j = 0; j < n_lines; j++)
            sums[j] = MULADD_VECTOR(load_vector(x, dtype, squared, line + j, k),
                                    *(const vector_f64 *)(vector + k), sums[j]);
    }
    if (k > 0 && k < x->length) {
        k = x->length - LANE_COUNT;
        UNROLL for (int j = 0; j < n_lines; j++)
            sums[j] =
                MULADD_VECTOR(mask_overlap(load_vector(x, dtype, squared, line + j, k), x->length),
                              mask_overlap(*(const vector_f64 *)(vector + k), x->length), sums[j]);
        k = x->length;
    }
    for (; k < x->length; k++)
        UNROLL for (int j = 0; j < n_lines; j++)
            tails[j] = muladd_entry(x->values, dtype, (line + j) * x->stride + k, squared,
                                    vector[k], tails[j]);
    UNROLL for (int j = 0; j < n_lines; j++) out[line + j] += sum_lanes(sums[j]) + tails[j];
}

/* An overlapping last vector accumulates in `tail`, which the caller adds to `out` once. */
INLINE void axpy_lines(dense_block *x, fl_dtype dtype, int squared, int64_t line, int n_lines,
                       const double *factors, double *out, vector_f64 *tail) {
    double factor[LINE_GROUP_SIZE];
    UNROLL for (int j = 0; j < n_lines; j++) factor[j] = factors[line + j];
    int64_t k = 0;
    for (; k + LANE_COUNT <= x->length; k += LANE_COUNT) {
        prefetch_next_block(x, dtype, n_lines);
        vector_f64 sum = *(vector_f64 *)(out + k);
        UNROLL for (int j = 0; j < n_lines; j++)
            sum = MULADD_VECTOR(load_vector(x, dtype, squared, line + j, k),
                                factor[j] - (vector_f64){0}, sum);
        *(vector_f64 *)(out + k) = sum;
    }
    if (k > 0 && k < x->length) {
        k = x->length - LANE_COUNT;
        UNROLL for (int j = 0; j < n_lines; j++)
            *tail = MULADD_VECTOR(load_vector(x, dtype, squared, line + j, k),
                                  factor[j] - (vector_f64){0}, *tail);
        return;
    }
    for (; k < x->length; k++) {
        double sum = 0;
        UNROLL for (int j = 0; j < n_lines; j++)
            sum = muladd_entry(x->values, dtype, (line + j) * x->stride + k, squared, factor[j],
                               sum);
        out[k] += sum;
    }
}

INLINE void dense_gemv_specialized(dense_block x, fl_dtype dtype, int squared, int is_dot,
                                   const double *vector, double *out) {
    int64_t prefetch_start = x.prefetch_index;
    int64_t line = 0;
    vector_f64 tail = {0};
    for (; line + LINE_GROUP_SIZE <= x.n_lines; line += LINE_GROUP_SIZE) {
        x.prefetch_index = prefetch_start + line * x.stride / 2;
        if (is_dot) dot_lines(&x, dtype, squared, line, LINE_GROUP_SIZE, vector, out);
        else axpy_lines(&x, dtype, squared, line, LINE_GROUP_SIZE, vector, out, &tail);
        if (x.length % LANE_COUNT) prefetch_next_block(&x, dtype, LINE_GROUP_SIZE); /* the tails */
    }
    for (; line < x.n_lines; line++)
        if (is_dot) dot_lines(&x, dtype, squared, line, 1, vector, out);
        else axpy_lines(&x, dtype, squared, line, 1, vector, out, &tail);
    if (!is_dot && x.length > LANE_COUNT && x.length % LANE_COUNT)
        *(vector_f64 *)(out + x.length - LANE_COUNT) += mask_overlap(tail, x.length);
}

/* Adds the product of n rows, or of their transpose, with `vector` to `out`. */
static void dense_gemv(const matrix *X, int64_t row, int n, int transposed, int squared,
                       const double *vector, double *out) {
    int is_row_major = X->layout == FL_ROW_MAJOR;
    int is_dot = is_row_major != transposed;
    int64_t stride = (is_row_major ? X->n_columns : X->n_rows) + X->padding;
    int64_t size = is_row_major ? n * stride : 0;
    dense_block x = {
        .values = offset_pointer(X->values, X->value_dtype, is_row_major ? row * stride : row),
        .n_lines = is_row_major ? n : X->n_columns,
        .length = is_row_major ? X->n_columns : n,
        .stride = stride,
        .prefetch_index = transposed ? size + size / 2 : size};
    int is_float32 = X->value_dtype == FL_F32;
    if (is_float32 && squared) dense_gemv_specialized(x, FL_F32, 1, is_dot, vector, out);
    else if (is_float32) dense_gemv_specialized(x, FL_F32, 0, is_dot, vector, out);
    else if (squared) dense_gemv_specialized(x, FL_F64, 1, is_dot, vector, out);
    else dense_gemv_specialized(x, FL_F64, 0, is_dot, vector, out);
}

/* Prefetches the half of the next block that an omitted product would have. */
INLINE void prefetch_half_block(const matrix *X, int64_t row, int64_t n, int transposed) {
    if (X->layout != FL_ROW_MAJOR) return;
    int64_t half = n * X->n_columns / 2;
    int64_t start = (row + n) * (X->n_columns + X->padding) + (transposed ? half : 0);
    for (int64_t k = 0; k < half; k += CACHE_LINE_BYTES / get_itemsize(X->value_dtype))
        prefetch(X->values, X->value_dtype, start + k);
}

INLINE void dense_matvec(const matrix *X, int64_t row, int n, const double *w, double *z) {
    memset(z, 0, n * sizeof *z);
    dense_gemv(X, row, n, 0, 0, w, z);
}

INLINE void dense_rmatvec(const matrix *X, int64_t row, int n, const double *r, int squared,
                          double *gradient) {
    dense_gemv(X, row, n, 1, squared, r, gradient);
}
