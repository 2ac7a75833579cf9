/* Forwards each call to the kernels of the selected instruction set. */
#include "common.h"

static const kernel_table *selected = &fl_portable_kernels;

/* Returns NULL if the CPU does not support `isa`. */
static const kernel_table *get_kernel_table(fl_isa isa) {
#ifdef __x86_64__
    int has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (isa == FL_AVX2 && has_avx2) return &fl_avx2_kernels;
    if (isa == FL_AVX512 && has_avx2 && __builtin_cpu_supports("avx512f") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vl"))
        return &fl_avx512_kernels;
#endif
    return isa == FL_PORTABLE ? &fl_portable_kernels : NULL;
}

int fl_is_isa_supported(fl_isa isa) { return get_kernel_table(isa) != NULL; }

void fl_select_isa(fl_isa isa) {
    if (fl_is_isa_supported(isa)) selected = get_kernel_table(isa);
}

void fl_apply_elementwise(int thread_count, fl_function function, int64_t n, fl_dtype dtype,
                          const void *x, void *out) {
    selected->apply_elementwise(thread_count, function, n, dtype, x, out);
}

fl_result fl_evaluate_logistic_loss(int thread_count, int64_t n_rows, fl_dtype y_dtype,
                                    const void *y, fl_dtype dtype, const void *logits,
                                    fl_dtype weight_dtype, const void *weight, double scale,
                                    int compute_sum, void *loss, void *grad, void *hess) {
    return selected->evaluate_logistic_loss(thread_count, n_rows, y_dtype, y, dtype, logits,
                                            weight_dtype, weight, scale, compute_sum, loss, grad,
                                            hess);
}

fl_result fl_evaluate_line_search(int thread_count, int64_t n_rows, const double *y,
                                  const double *logits, const double *direction, double step,
                                  const double *weight) {
    return selected->evaluate_line_search(thread_count, n_rows, y, logits, direction, step, weight);
}

fl_result fl_evaluate_linear_loss(int thread_count, fl_layout layout, int64_t n_rows,
                                  int64_t n_columns, int64_t nnz, int64_t padding,
                                  fl_dtype value_dtype, const void *values, fl_dtype index_dtype,
                                  const void *indices, fl_dtype indptr_dtype, const void *indptr,
                                  int64_t n_partitions, const int64_t *partition_bounds,
                                  fl_dtype coef_dtype, const void *coef, double intercept,
                                  const double *offset, const double *y, const double *row_weight,
                                  double *logits, double *residuals, double *partial_gradients,
                                  int is_interleaved, int squared) {
    return selected->evaluate_linear_loss(thread_count, layout, n_rows, n_columns, nnz, padding,
                                          value_dtype, values, index_dtype, indices, indptr_dtype,
                                          indptr, n_partitions, partition_bounds, coef_dtype, coef,
                                          intercept, offset, y, row_weight, logits, residuals,
                                          partial_gradients, is_interleaved, squared);
}

fl_result fl_evaluate_sliced_loss(int thread_count, const fl_sliced_matrix *X, int64_t n_partitions,
                                  const int64_t *partition_bounds, const fl_linear_pass *pass,
                                  fl_dtype dtype, double residual_scale, void *row_buffer,
                                  double *partial_gradients) {
    return selected->evaluate_sliced_loss(thread_count, X, n_partitions, partition_bounds, pass,
                                          dtype, residual_scale, row_buffer, partial_gradients);
}

void fl_tiled_matvec(int thread_count, const fl_tiled_matrix *X, int64_t n_partitions,
                     const int64_t *partition_bounds, fl_dtype coef_dtype, const void *coef,
                     fl_dtype row_dtype, void *out) {
    selected->tiled_matvec(thread_count, X, n_partitions, partition_bounds, coef_dtype, coef,
                           row_dtype, out);
}

double fl_tiled_rmatvec(int thread_count, const fl_tiled_matrix *X, fl_dtype row_dtype,
                        const void *residuals, int squared, int64_t n_partitions, double *scratch,
                        double scale, double l2, fl_dtype coef_dtype, const void *coef, void *out) {
    return selected->tiled_rmatvec(thread_count, X, row_dtype, residuals, squared, n_partitions,
                                   scratch, scale, l2, coef_dtype, coef, out);
}

double fl_reduce_gradients(int thread_count, int64_t n_partitions, int64_t n_columns,
                           int64_t stride, const double *partial_gradients, double scale, double l2,
                           fl_dtype dtype, const void *coef, void *out) {
    return selected->reduce_gradients(thread_count, n_partitions, n_columns, stride,
                                      partial_gradients, scale, l2, dtype, coef, out);
}

fl_result fl_evaluate_softmax_loss(int thread_count, int64_t n_rows, int64_t n_classes,
                                   const int64_t *class_indices, const void *soft_labels,
                                   fl_dtype dtype, const void *logits, const double *weight,
                                   double scale, void *loss, void *grad, void *proba) {
    return selected->evaluate_softmax_loss(thread_count, n_rows, n_classes, class_indices,
                                           soft_labels, dtype, logits, weight, scale, loss, grad,
                                           proba);
}

fl_result fl_csr_matmul(int thread_count, int64_t n_rows, int64_t n_columns, int64_t nnz,
                        fl_dtype value_dtype, const void *values, fl_dtype index_dtype,
                        const void *indices, fl_dtype indptr_dtype, const void *indptr,
                        int64_t n_partitions, const int64_t *partition_bounds, int64_t width,
                        int transposed, int squared, const double *operand, double *out) {
    return selected->csr_matmul(thread_count, n_rows, n_columns, nnz, value_dtype, values,
                                index_dtype, indices, indptr_dtype, indptr, n_partitions,
                                partition_bounds, width, transposed, squared, operand, out);
}

fl_result fl_compute_entropy(int thread_count, int is_divergence, int across_distributions,
                             int64_t n_distributions, int64_t n_classes, fl_dtype dtype,
                             const void *p, const int64_t *p_starts, int64_t p_stride,
                             const void *q, const int64_t *q_starts, int64_t q_stride,
                             double log_base, double *out) {
    return selected->compute_entropy(thread_count, is_divergence, across_distributions,
                                     n_distributions, n_classes, dtype, p, p_starts, p_stride, q,
                                     q_starts, q_stride, log_base, out);
}

fl_result fl_evaluate_probability_loss(int thread_count, int64_t n_rows, fl_dtype y_dtype,
                                       const void *y, fl_dtype dtype, const void *proba,
                                       fl_dtype weight_dtype, const void *weight, void *loss) {
    return selected->evaluate_probability_loss(thread_count, n_rows, y_dtype, y, dtype, proba,
                                               weight_dtype, weight, loss);
}
