/* The fused pass of a linear model on column runs in sliced ELLPACK; contract.py describes the
 * format. The products and each run's sum have the precision of the coefficients. */

enum { SLICE_WIDTH = 8, SLICE_PREFETCH_DISTANCE = 1024 /* in entries */ };

/* The slices of one block whose values are all 1, or its other slices. */
typedef struct {
    int64_t n_slices;
    const uint8_t *lengths;
    const uint16_t *columns;
    const uint64_t *row_indices;
    const void *values;
} sliced_segment;

typedef struct {
    const fl_sliced_matrix *X;
    const int64_t *partition_bounds;
    const fl_linear_pass *pass;
    double residual_scale;
    void *row_buffer;
    double *partial_gradients;
} sliced_arguments;

INLINE sliced_segment get_segment(const fl_sliced_matrix *X, int64_t block, int has_values) {
    int64_t segment = 2 * block + (has_values ? 1 : 0);
    int64_t first_slice = X->slice_starts[segment];
    return (sliced_segment){
        .n_slices = X->slice_starts[segment + 1] - first_slice,
        .lengths = offset_pointer(X->slice_lengths, FL_I8, first_slice),
        .columns = offset_pointer(X->slice_columns, FL_U16, first_slice * SLICE_WIDTH),
        .row_indices = offset_pointer(X->row_indices, FL_U16, X->entry_starts[segment]),
        .values = offset_pointer(X->values, X->value_dtype, X->value_starts[block])};
}

INLINE void prefetch_step(sliced_segment X, fl_dtype value_dtype, int64_t k) {
    prefetch(X.row_indices, FL_U16, k + SLICE_PREFETCH_DISTANCE);
    if (value_dtype != FL_ONES) prefetch(X.values, value_dtype, k + SLICE_PREFETCH_DISTANCE);
}

#define TEMPLATE "templates/sliced_blocks.h"
#include "templates/instantiate.h"

static fl_result evaluate_sliced_loss(int thread_count, const fl_sliced_matrix *X,
                                      int64_t n_partitions, const int64_t *partition_bounds,
                                      const fl_linear_pass *pass, fl_dtype dtype,
                                      double residual_scale, void *row_buffer,
                                      double *partial_gradients) {
    sliced_arguments args = {X,          partition_bounds, pass, residual_scale,
                             row_buffer, partial_gradients};
    range_kernel kernel =
        dtype == FL_F32 ? evaluate_sliced_partition_f32 : evaluate_sliced_partition_f64;
    return parallel_reduce(thread_count, kernel, &args, n_partitions, 1);
}
