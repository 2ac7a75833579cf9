/* X·W and Xᵀ·R for a CSR matrix X, where W and R have several columns.
 *
 * Entries are first decoded to one format, a chunk at a time, so the inner loops are specialized
 * for the number of columns and not also for each index dtype and value dtype.
 */

enum { CHUNK_SIZE = 1024, PANEL_PREFETCH_DISTANCE = 32, MAX_PANEL_VECTORS = 8 };

typedef struct {
    int64_t n_rows, width, should_prefetch;
    int64_t indptr[BLOCK_SIZE + 1];
    uint64_t offsets[CHUNK_SIZE + PANEL_PREFETCH_DISTANCE]; /* of each entry's row in W or Xᵀ·R */
    double values[CHUNK_SIZE];
} entry_chunk;

#define PANEL_LANES 1
#define PANEL_FUNCTION multiply_panel_x1
#include "templates/panel.h"
#define PANEL_LANES 2
#define PANEL_FUNCTION multiply_panel_x2
#include "templates/panel.h"
#define PANEL_LANES MIN(4, LANE_COUNT)
#define PANEL_FUNCTION multiply_panel_x4
#include "templates/panel.h"
#define PANEL_LANES LANE_COUNT
#define PANEL_FUNCTION multiply_panel_full
#include "templates/panel.h"

/* Selects the smallest panel that holds n columns. */
INLINE void multiply_panel(const entry_chunk *X, int transposed, int64_t n, const double *operand,
                           double *out) {
    if (n <= 2) multiply_panel_x1(X, transposed, 2, n, operand, out);
    else if (n <= 4) multiply_panel_x2(X, transposed, 2, n, operand, out);
    else if (n <= 8 && LANE_COUNT >= 4) multiply_panel_x4(X, transposed, 2, n, operand, out);
    else if (n <= 2 * LANE_COUNT) multiply_panel_full(X, transposed, 2, n, operand, out);
    else if (n <= 3 * LANE_COUNT) multiply_panel_full(X, transposed, 3, n, operand, out);
    else if (n <= 4 * LANE_COUNT) multiply_panel_full(X, transposed, 4, n, operand, out);
    else if (n <= 5 * LANE_COUNT) multiply_panel_full(X, transposed, 5, n, operand, out);
    else if (n <= 6 * LANE_COUNT) multiply_panel_full(X, transposed, 6, n, operand, out);
    else if (n <= 7 * LANE_COUNT) multiply_panel_full(X, transposed, 7, n, operand, out);
    else multiply_panel_full(X, transposed, 8, n, operand, out);
}

static void multiply_chunk(const entry_chunk *X, int transposed, const double *operand,
                           double *out) {
    for (int64_t j = 0; j < X->width; j += MAX_PANEL_VECTORS * LANE_COUNT) {
        int64_t n_columns = MIN(MAX_PANEL_VECTORS * LANE_COUNT, X->width - j);
        if (transposed) multiply_panel(X, 1, n_columns, operand + j, out + j);
        else multiply_panel(X, 0, n_columns, operand + j, out + j);
    }
}

/* The indices after the n entries are not validated yet, and are used only to prefetch. */
INLINE void decode_chunk(const matrix *X, fl_dtype index_dtype, fl_dtype value_dtype, int64_t start,
                         int64_t n, int squared, entry_chunk *chunk) {
    const uint64_t width = chunk->width;
    const void *indices = X->indices;
    const void *values = X->values;
    int64_t n_readable = MIN(n + PANEL_PREFETCH_DISTANCE, X->nnz - start);
    SIMD for (int64_t k = 0; k < n_readable; k++)
        chunk->offsets[k] = (uint64_t)load_index(indices, index_dtype, start + k) * width;
    for (int64_t k = n_readable; k < n + PANEL_PREFETCH_DISTANCE; k++) chunk->offsets[k] = 0;
    SIMD for (int64_t k = 0; k < n; k++)
        chunk->values[k] = load_value(values, value_dtype, start + k);
    if (squared) {
        SIMD for (int64_t k = 0; k < n; k++) chunk->values[k] *= chunk->values[k];
    }
}

typedef struct {
    matrix X;
    const int64_t *partition_bounds;
    int64_t width;
    int transposed, squared;
    const double *operand;
    double *out;
} matmul_arguments;

/* Adds the product of a block of n rows to out. A row may span several chunks. */
static void multiply_block(const matmul_arguments *args, const int64_t *indptr, int64_t n,
                           const double *operand, double *out) {
    const matrix *X = &args->X;
    entry_chunk chunk;
    chunk.width = args->width;
    chunk.should_prefetch = X->n_columns * args->width > MAX_CACHED_COLUMNS / 2;
    int64_t row = 0;
    for (int64_t start = indptr[0]; start < indptr[n]; start += CHUNK_SIZE) {
        int64_t size = MIN(CHUNK_SIZE, indptr[n] - start);
        DISPATCH_CSR_DTYPES(decode_chunk, X, start, size, args->squared, &chunk);
        while (indptr[row + 1] <= start) row++;
        int64_t i = 0;
        for (chunk.indptr[0] = 0; chunk.indptr[i] < size; i++)
            chunk.indptr[i + 1] = MIN(size, indptr[row + i + 1] - start);
        chunk.n_rows = i;
        if (args->transposed) multiply_chunk(&chunk, 1, operand + row * args->width, out);
        else multiply_chunk(&chunk, 0, operand, out + row * args->width);
    }
}

static fl_result multiply_partitions(const void *context, int64_t start_partition,
                                     int64_t stop_partition) {
    const matmul_arguments *args = context;
    const int64_t width = args->width;
    const int64_t size = args->X.n_columns * width;
    int64_t indptr[BLOCK_SIZE + 1];
    for (int64_t partition = start_partition; partition < stop_partition; partition++) {
        if (args->transposed && size)
            memset(args->out + partition * size, 0, size * sizeof(double));
        int64_t stop = args->partition_bounds[partition + 1];
        for (int64_t row = args->partition_bounds[partition], n; row < stop; row += n) {
            n = read_csr_block(&args->X, row, stop, indptr);
            if (n == 0) return (fl_result){.status = FL_INVALID_STRUCTURE};
            if (args->transposed) {
                multiply_block(args, indptr, n, args->operand + row * width,
                               offset_pointer(args->out, FL_F64, partition * size));
            } else {
                memset(args->out + row * width, 0, n * width * sizeof(double));
                multiply_block(args, indptr, n, args->operand, args->out + row * width);
            }
        }
    }
    return (fl_result){0};
}

static fl_result csr_matmul(int thread_count, int64_t n_rows, int64_t n_columns, int64_t nnz,
                            fl_dtype value_dtype, const void *values, fl_dtype index_dtype,
                            const void *indices, fl_dtype indptr_dtype, const void *indptr,
                            int64_t n_partitions, const int64_t *partition_bounds, int64_t width,
                            int transposed, int squared, const double *operand, double *out) {
    matrix X = {FL_CSR,       n_rows, n_columns, nnz,    value_dtype, index_dtype,
                indptr_dtype, values, indices,   indptr, 0};
    matmul_arguments args = {X, partition_bounds, width, transposed, squared, operand, out};
    return parallel_reduce(thread_count, multiply_partitions, &args, n_partitions, 1);
}
