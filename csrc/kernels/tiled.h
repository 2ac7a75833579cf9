/* X·w and Xᵀ·r for the tiled entries of rare columns; contract.py describes the format.
 *
 * Tasks partition the rows in X·w and the columns in Xᵀ·r, so neither needs a copy of its result
 * for each thread, and the layout alone determines the order of each sum.
 */

enum { ROW_PREFETCH_DISTANCE = 1024, CELL_UNROLL_FACTOR = 4 };

/* The entries of one cell whose values are all 1, or its other entries. */
typedef struct {
    int64_t nnz;
    const uint32_t *packed_indices;
    const void *values;
} cell_segment;

typedef struct {
    const fl_tiled_matrix *X;
    int64_t n_partitions;
    const int64_t *partition_bounds;
    fl_dtype row_dtype;
    void *by_row; /* the output of X·w, or the residuals */
    double *scratch;
    int squared;
    double scale, l2;
    fl_dtype coef_dtype;
    const void *coef;
    void *out;
} tiled_arguments;

INLINE int64_t count_tiles(const fl_tiled_matrix *X) {
    return ((X->n_columns - 1) >> X->width_bits) + 1;
}

INLINE cell_segment get_cell_segment(const fl_tiled_matrix *X, int64_t cell, int has_values) {
    int64_t value_count = X->value_starts[cell + 1] - X->value_starts[cell];
    int64_t boundary = X->cell_starts[cell + 1] - value_count;
    int64_t start = has_values ? boundary : X->cell_starts[cell];
    return (cell_segment){
        .nnz = has_values ? value_count : boundary - start,
        .packed_indices = offset_pointer(X->packed_indices, FL_I32, start),
        .values = offset_pointer(X->values, X->value_dtype, X->value_starts[cell])};
}

/* Rows ascend within a cell and into the next, but too sparsely for the hardware prefetcher. */
INLINE void prefetch_cell(cell_segment X, fl_dtype value_dtype, int64_t k, const void *by_row,
                          fl_dtype row_dtype) {
    prefetch(by_row, row_dtype, X.packed_indices[k] % BLOCK_ROWS + ROW_PREFETCH_DISTANCE);
    prefetch(X.packed_indices, FL_I32, k + ENTRY_PREFETCH_DISTANCE);
    if (value_dtype != FL_ONES) prefetch(X.values, value_dtype, k + ENTRY_PREFETCH_DISTANCE);
}

INLINE void entry_matvec(cell_segment X, fl_dtype value_dtype, int64_t k, fl_dtype coef_dtype,
                         const void *w, fl_dtype row_dtype, void *z) {
    uint32_t row = X.packed_indices[k] % BLOCK_ROWS;
    uint32_t column = X.packed_indices[k] >> BLOCK_BITS;
    if (row_dtype == FL_F32) {
        float term = ((const float *)w)[column];
        ((float *)z)[row] += value_dtype == FL_ONES ? term : term * ((const float *)X.values)[k];
    } else {
        double *sum = (double *)z + row;
        *sum = muladd_entry(X.values, value_dtype, k, 0, load_value(w, coef_dtype, column), *sum);
    }
}

INLINE void cell_segment_matvec(cell_segment X, fl_dtype value_dtype, fl_dtype coef_dtype,
                                const void *w, fl_dtype row_dtype, void *z) {
    int64_t k = 0;
    for (; k + CELL_UNROLL_FACTOR <= X.nnz; k += CELL_UNROLL_FACTOR) {
        prefetch_cell(X, value_dtype, k, z, row_dtype);
        UNROLL for (int j = 0; j < CELL_UNROLL_FACTOR; j++)
            entry_matvec(X, value_dtype, k + j, coef_dtype, w, row_dtype, z);
    }
    for (; k < X.nnz; k++) entry_matvec(X, value_dtype, k, coef_dtype, w, row_dtype, z);
}

INLINE void cell_matvec(const fl_tiled_matrix *X, int64_t cell, fl_dtype coef_dtype, const void *w,
                        fl_dtype row_dtype, void *z) {
    cell_segment valued = get_cell_segment(X, cell, 1);
    cell_segment_matvec(get_cell_segment(X, cell, 0), FL_ONES, coef_dtype, w, row_dtype, z);
    if (row_dtype == FL_F32 || X->value_dtype == FL_F32)
        cell_segment_matvec(valued, FL_F32, coef_dtype, w, row_dtype, z);
    else cell_segment_matvec(valued, FL_F64, coef_dtype, w, row_dtype, z);
}

static fl_result tiled_matvec_partition(const void *context, int64_t partition,
                                        int64_t next_partition) {
    const tiled_arguments *args = context;
    const fl_tiled_matrix *X = args->X;
    int64_t start_block = args->partition_bounds[partition];
    int64_t stop_block = args->partition_bounds[next_partition];
    int64_t first_row = X->block_starts[start_block];
    int64_t width = INT64_C(1) << X->width_bits;
    int64_t line_length = CACHE_LINE_BYTES / get_itemsize(args->coef_dtype);
    memset(offset_pointer(args->by_row, args->row_dtype, first_row), 0,
           (X->block_starts[stop_block] - first_row) * get_itemsize(args->row_dtype));
    for (int64_t tile = 0; tile < count_tiles(X); tile++) {
        int64_t first_cell = tile * X->n_blocks;
        const int64_t *cell_starts = X->cell_starts + first_cell;
        const void *w = offset_pointer(args->coef, args->coef_dtype, tile * width);
        /* If most of the tile's cache lines are needed, a sequential read beats random misses. */
        if (cell_starts[stop_block] - cell_starts[start_block] > width / line_length)
            for (int64_t k = 0; k < width; k += line_length) prefetch(w, args->coef_dtype, k);
        for (int64_t block = start_block; block < stop_block; block++) {
            int64_t cell = first_cell + block;
            void *z = offset_pointer(args->by_row, args->row_dtype, X->block_starts[block]);
            if (args->row_dtype == FL_F32) cell_matvec(X, cell, FL_F32, w, FL_F32, z);
            else if (args->coef_dtype == FL_F32) cell_matvec(X, cell, FL_F32, w, FL_F64, z);
            else cell_matvec(X, cell, FL_F64, w, FL_F64, z);
        }
    }
    return (fl_result){0};
}

static void tiled_matvec(int thread_count, const fl_tiled_matrix *X, int64_t n_partitions,
                         const int64_t *partition_bounds, fl_dtype coef_dtype, const void *coef,
                         fl_dtype row_dtype, void *out) {
    tiled_arguments args = {X, n_partitions, partition_bounds, row_dtype, out,
                            .coef_dtype = coef_dtype, .coef = coef};
    parallel_reduce(thread_count, tiled_matvec_partition, &args, n_partitions, 1);
}

INLINE void entry_rmatvec(cell_segment X, fl_dtype value_dtype, int64_t k, int squared,
                          fl_dtype row_dtype, const void *r, double *sums) {
    double *sum = sums + (X.packed_indices[k] >> BLOCK_BITS);
    double residual = load_value(r, row_dtype, X.packed_indices[k] % BLOCK_ROWS);
    *sum = muladd_entry(X.values, value_dtype, k, squared, residual, *sum);
}

INLINE void cell_segment_rmatvec(cell_segment X, fl_dtype value_dtype, int squared,
                                 fl_dtype row_dtype, const void *r, double *sums) {
    int64_t k = 0;
    for (; k + CELL_UNROLL_FACTOR <= X.nnz; k += CELL_UNROLL_FACTOR) {
        prefetch_cell(X, value_dtype, k, r, row_dtype);
        UNROLL for (int j = 0; j < CELL_UNROLL_FACTOR; j++)
            entry_rmatvec(X, value_dtype, k + j, squared, row_dtype, r, sums);
    }
    for (; k < X.nnz; k++) entry_rmatvec(X, value_dtype, k, squared, row_dtype, r, sums);
}

INLINE void cell_rmatvec(const fl_tiled_matrix *X, int64_t cell, int squared, fl_dtype row_dtype,
                         const void *r, double *sums) {
    cell_segment valued = get_cell_segment(X, cell, 1);
    cell_segment_rmatvec(get_cell_segment(X, cell, 0), FL_ONES, 0, row_dtype, r, sums);
    if (row_dtype == FL_F32 || X->value_dtype == FL_F32)
        cell_segment_rmatvec(valued, FL_F32, squared, row_dtype, r, sums);
    else cell_segment_rmatvec(valued, FL_F64, squared, row_dtype, r, sums);
}

static fl_result tiled_rmatvec_partition(const void *context, int64_t partition,
                                         int64_t next_partition) {
    const tiled_arguments *args = context;
    const fl_tiled_matrix *X = args->X;
    int64_t width = INT64_C(1) << X->width_bits;
    int64_t start_tile = count_tiles(X) * partition / args->n_partitions;
    int64_t stop_tile = count_tiles(X) * next_partition / args->n_partitions;
    double *sums = args->scratch + partition * width;
    fl_result result = {0};
    for (int64_t tile = start_tile; tile < stop_tile; tile++) {
        int64_t column = tile * width;
        int64_t n = MIN(width, X->n_columns - column);
        memset(sums, 0, n * sizeof *sums);
        for (int64_t block = 0; block < X->n_blocks; block++) {
            int64_t cell = tile * X->n_blocks + block;
            const void *r = offset_pointer(args->by_row, args->row_dtype, X->block_starts[block]);
            if (args->squared) cell_rmatvec(X, cell, 1, FL_F64, r, sums);
            else if (args->row_dtype == FL_F32) cell_rmatvec(X, cell, 0, FL_F32, r, sums);
            else cell_rmatvec(X, cell, 0, FL_F64, r, sums);
        }
        result.squared_norm += store_gradient(args->coef_dtype, n, sums, args->scale, args->l2,
                                              offset_pointer(args->coef, args->coef_dtype, column),
                                              offset_pointer(args->out, args->coef_dtype, column));
    }
    return result;
}

static double tiled_rmatvec(int thread_count, const fl_tiled_matrix *X, fl_dtype row_dtype,
                            const void *residuals, int squared, int64_t n_partitions,
                            double *scratch, double scale, double l2, fl_dtype coef_dtype,
                            const void *coef, void *out) {
    tiled_arguments args = {X,       n_partitions, NULL, row_dtype,  (void *)residuals, scratch,
                            squared, scale,        l2,   coef_dtype, coef,              out};
    return parallel_reduce(thread_count, tiled_rmatvec_partition, &args, n_partitions, 1)
        .squared_norm;
}
