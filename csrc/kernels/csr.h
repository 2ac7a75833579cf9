/* X·w and Xᵀ·r on a block of rows of a CSR matrix.
 *
 * The elements of w and of the gradient are `stride` apart. A stride of 2 means that they are
 * interleaved, so X·w has already brought the gradient's cache lines in.
 */

enum {
    CSR_BLOCK_NNZ = 1024, /* so that a block stays in the L1 cache for the second product */
    ENTRY_GROUP_SIZE = 8, /* the unroll factor */
    ENTRY_PREFETCH_DISTANCE = 512,
    MAX_CACHED_COLUMNS = 100000, /* with more, w and the gradient miss L2 and are prefetched */
    COLUMN_PREFETCH_DISTANCE = 160 /* in entries */
};

INLINE int are_indices_in_range(const matrix *X, int64_t start, int64_t stop) {
    if (X->index_dtype == FL_I32) {
        const uint32_t *indices = X->indices; /* a negative index becomes a large one */
        uint32_t maximum = 0;
        for (int64_t k = start; k < stop; k++)
            maximum = indices[k] > maximum ? indices[k] : maximum;
        return start == stop || (maximum <= INT32_MAX && maximum < X->n_columns);
    }
    const uint64_t *indices = X->indices;
    uint64_t last_column = (uint64_t)X->n_columns - 1;
    uint64_t sign_bits = 0;
    for (int64_t k = start; k < stop; k++) sign_bits |= indices[k] | (last_column - indices[k]);
    return !(sign_bits >> 63);
}

/* Converts source[1..n] to int64, and returns whether source[0..n] is non-decreasing. */
INLINE int read_indptr(const void *source, fl_dtype dtype, int n, int64_t *restrict indptr) {
    int64_t has_decrease = 0;
    SIMD_REDUCE(| : has_decrease) for (int i = 1; i <= n; i++) {
        indptr[i] = load_index(source, dtype, i);
        has_decrease |= load_index(source, dtype, i) < load_index(source, dtype, i - 1);
    }
    return !has_decrease;
}

/* Reads the indptr of the block that starts at `row`. Returns its row count, or 0 if its structure
 * is invalid. */
static int read_csr_block(const matrix *X, int64_t row, int64_t stop, int64_t *indptr) {
    int max_rows = (int)MIN(BLOCK_SIZE, stop - row);
    int n = 0;
    indptr[0] = load_index(X->indptr, X->indptr_dtype, row);
    if (indptr[0] < 0) return 0;
    const void *source = offset_pointer(X->indptr, X->indptr_dtype, row);
    for (uint64_t nnz = 0; n < max_rows && nnz < CSR_BLOCK_NNZ;) {
        n = MIN(n + 8, max_rows);
        nnz = (uint64_t)load_index(source, X->indptr_dtype, n) - (uint64_t)indptr[0];
    }
    int is_sorted = X->indptr_dtype == FL_I32 ? read_indptr(source, FL_I32, n, indptr)
                                              : read_indptr(source, FL_I64, n, indptr);
    if (!is_sorted || indptr[n] > X->nnz) return 0;
    return are_indices_in_range(X, indptr[0], indptr[n]) ? n : 0;
}

INLINE void prefetch_entries(const matrix *X, fl_dtype index_dtype, fl_dtype value_dtype,
                             int64_t k) {
    prefetch(X->indices, index_dtype, k);
    if (value_dtype != FL_ONES) prefetch(X->values, value_dtype, k);
}

INLINE void prefetch_columns(const matrix *X, fl_dtype index_dtype, int64_t k, int count,
                             int stride, const double *vector) {
    if (X->n_columns <= MAX_CACHED_COLUMNS) return;
    if (k + COLUMN_PREFETCH_DISTANCE + count > X->nnz) return;
    UNROLL for (int j = 0; j < count; j++)
        prefetch(vector, FL_F64,
                 stride * load_index(X->indices, index_dtype, k + COLUMN_PREFETCH_DISTANCE + j));
}

INLINE void csr_matvec_specialized(const matrix *source, fl_dtype index_dtype, fl_dtype value_dtype,
                                   const int64_t *indptr, int n, int stride, const double *w,
                                   double *z) {
    const matrix X = *source; /* a local copy stays in registers */
    int64_t k = indptr[0];
    for (int i = 0; i < n; i++) {
        double sum = 0;
        int64_t stop = indptr[i + 1];
        if (k + ENTRY_GROUP_SIZE <= stop) {
            double sums[4] = {0};
            for (; k + ENTRY_GROUP_SIZE <= stop; k += ENTRY_GROUP_SIZE) {
                prefetch_entries(&X, index_dtype, value_dtype, k + ENTRY_PREFETCH_DISTANCE);
                prefetch_columns(&X, index_dtype, k, ENTRY_GROUP_SIZE, stride, w);
                UNROLL for (int j = 0; j < ENTRY_GROUP_SIZE; j++) {
                    double coefficient = w[stride * load_index(X.indices, index_dtype, k + j)];
                    sums[j % 4] =
                        muladd_entry(X.values, value_dtype, k + j, 0, coefficient, sums[j % 4]);
                }
            }
            sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        }
        for (; k < stop; k++) {
            prefetch_columns(&X, index_dtype, k, 1, stride, w);
            double coefficient = w[stride * load_index(X.indices, index_dtype, k)];
            sum = muladd_entry(X.values, value_dtype, k, 0, coefficient, sum);
        }
        z[i] = sum;
    }
}

INLINE void scatter_entries(const matrix *X, fl_dtype index_dtype, fl_dtype value_dtype, int64_t k,
                            int count, double residual, int squared, int stride,
                            double *gradient) {
    if (stride == 1) prefetch_columns(X, index_dtype, k, count, 1, gradient);
    UNROLL for (int j = 0; j < count; j++) {
        double *sum = gradient + stride * load_index(X->indices, index_dtype, k + j);
        *sum = muladd_entry(X->values, value_dtype, k + j, squared, residual, *sum);
    }
}

INLINE void csr_rmatvec_specialized(const matrix *source, fl_dtype index_dtype,
                                    fl_dtype value_dtype, const int64_t *indptr, int n,
                                    const double *r, int squared, int stride, double *gradient) {
    const matrix X = *source;
    int64_t k = indptr[0];
    int64_t block_nnz = indptr[n] - k;
    for (int i = 0; i < n; i++) {
        int64_t stop = indptr[i + 1];
        if (k == stop) continue;
        double residual = r[i];
        for (; k + ENTRY_GROUP_SIZE <= stop; k += ENTRY_GROUP_SIZE) {
            prefetch_entries(&X, index_dtype, value_dtype, k + block_nnz);
            scatter_entries(&X, index_dtype, value_dtype, k, ENTRY_GROUP_SIZE, residual, squared,
                            stride, gradient);
        }
        for (; k < stop; k++)
            scatter_entries(&X, index_dtype, value_dtype, k, 1, residual, squared, stride,
                            gradient);
    }
}

#define DISPATCH_CSR_DTYPES(kernel, X, ...)                                          \
    (X->index_dtype == FL_I32 ? DISPATCH_VALUE_DTYPE(kernel, X, FL_I32, __VA_ARGS__) \
                              : DISPATCH_VALUE_DTYPE(kernel, X, FL_I64, __VA_ARGS__))

static void csr_matvec(const matrix *X, const int64_t *indptr, int n, int stride, const double *w,
                       double *z) {
    if (stride == 2) DISPATCH_CSR_DTYPES(csr_matvec_specialized, X, indptr, n, 2, w, z);
    else DISPATCH_CSR_DTYPES(csr_matvec_specialized, X, indptr, n, 1, w, z);
}

static void csr_rmatvec(const matrix *X, const int64_t *indptr, int n, const double *r, int squared,
                        int stride, double *gradient) {
    if (squared) DISPATCH_CSR_DTYPES(csr_rmatvec_specialized, X, indptr, n, r, 1, stride, gradient);
    else if (stride == 2)
        DISPATCH_CSR_DTYPES(csr_rmatvec_specialized, X, indptr, n, r, 0, 2, gradient);
    else DISPATCH_CSR_DTYPES(csr_rmatvec_specialized, X, indptr, n, r, 0, 1, gradient);
}
