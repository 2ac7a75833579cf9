/* The C declarations of the kernel contract, which fastlogit/_backends/contract.py documents.
 *
 * cffi parses this file too, so it has no preprocessor lines; include it through common.h.
 * An absent optional array is NULL. Only one call at a time may have a thread_count above 1.
 */

/* FL_ONES marks an absent array of values that are all 1. */
typedef enum { FL_ONES, FL_F32, FL_F64, FL_I8, FL_U16, FL_I32, FL_I64 } fl_dtype;
typedef enum { FL_SOFTPLUS, FL_SIGMOID, FL_LOG_SIGMOID, FL_LOGIT } fl_function;
typedef enum { FL_ROW_MAJOR, FL_COLUMN_MAJOR, FL_CSR } fl_layout;
typedef enum { FL_PORTABLE, FL_AVX2, FL_AVX512 } fl_isa;

/* Status flags. */
enum {
    FL_LABEL_MINUS_ONE = 1,
    FL_LABEL_BELOW_ONE = 2,
    FL_INVALID_LABEL = 4,
    FL_INVALID_WEIGHT = 8,
    FL_INVALID_STRUCTURE = 16,
    FL_INVALID_PROBABILITY = 32
};

/* Sums over rows, and the union of their status flags. Each kernel uses the names that apply. */
typedef struct {
    union { double loss, squared_norm, sum_0; };
    union { double weight_sum, residual_sum, derivative, sum_1; };
    union { double curvature, sum_2; };
    int status;
} fl_result;

typedef void (*fl_task)(void *arguments, int64_t task_index);

void fl_parallel_for(fl_task task, void *arguments, int64_t n_tasks, int64_t thread_count);
int fl_is_isa_supported(fl_isa isa);
void fl_select_isa(fl_isa isa);

void fl_apply_elementwise(int thread_count, fl_function function, int64_t n, fl_dtype dtype,
                          const void *x, void *out);

fl_result fl_evaluate_logistic_loss(int thread_count, int64_t n_rows, fl_dtype y_dtype,
                                    const void *y, fl_dtype dtype, const void *logits,
                                    fl_dtype weight_dtype, const void *weight, double scale,
                                    int compute_sum, void *loss, void *grad, void *hess);

fl_result fl_evaluate_line_search(int thread_count, int64_t n_rows, const double *y,
                                  const double *logits, const double *direction, double step,
                                  const double *weight);

fl_result fl_evaluate_linear_loss(int thread_count, fl_layout layout, int64_t n_rows,
                                  int64_t n_columns, int64_t nnz, int64_t padding,
                                  fl_dtype value_dtype, const void *values, fl_dtype index_dtype,
                                  const void *indices, fl_dtype indptr_dtype, const void *indptr,
                                  int64_t n_partitions, const int64_t *partition_bounds,
                                  fl_dtype coef_dtype, const void *coef, double intercept,
                                  const double *offset, const double *y, const double *row_weight,
                                  double *logits, double *residuals, double *partial_gradients,
                                  int is_interleaved, int squared);

typedef struct {
    const void *coef;
    double intercept;
    const double *offset, *y, *row_weight;
    double *logits, *residuals;
    int squared;
} fl_linear_pass;

typedef struct {
    int64_t n_columns;
    const int64_t *block_starts, *slice_starts, *entry_starts, *value_starts;
    const uint8_t *slice_lengths;
    const uint16_t *slice_columns;
    const uint64_t *row_indices;
    fl_dtype value_dtype;
    const void *values;
} fl_sliced_matrix;

fl_result fl_evaluate_sliced_loss(int thread_count, const fl_sliced_matrix *X, int64_t n_partitions,
                                  const int64_t *partition_bounds, const fl_linear_pass *pass,
                                  fl_dtype dtype, double residual_scale, void *row_buffer,
                                  double *partial_gradients);

typedef struct {
    int64_t n_blocks, n_columns;
    int width_bits;
    fl_dtype value_dtype;
    const void *values;
    const uint32_t *packed_indices;
    const int64_t *cell_starts, *value_starts, *block_starts;
} fl_tiled_matrix;

void fl_tiled_matvec(int thread_count, const fl_tiled_matrix *X, int64_t n_partitions,
                     const int64_t *partition_bounds, fl_dtype coef_dtype, const void *coef,
                     fl_dtype row_dtype, void *out);

double fl_tiled_rmatvec(int thread_count, const fl_tiled_matrix *X, fl_dtype row_dtype,
                        const void *residuals, int squared, int64_t n_partitions, double *scratch,
                        double scale, double l2, fl_dtype coef_dtype, const void *coef, void *out);

double fl_reduce_gradients(int thread_count, int64_t n_partitions, int64_t n_columns,
                           int64_t stride, const double *partial_gradients, double scale, double l2,
                           fl_dtype dtype, const void *coef, void *out);

fl_result fl_evaluate_softmax_loss(int thread_count, int64_t n_rows, int64_t n_classes,
                                   const int64_t *class_indices, const void *soft_labels,
                                   fl_dtype dtype, const void *logits, const double *weight,
                                   double scale, void *loss, void *grad, void *proba);

/* csr_matmul, or csr_rmatmul if `transposed`. */
fl_result fl_csr_matmul(int thread_count, int64_t n_rows, int64_t n_columns, int64_t nnz,
                        fl_dtype value_dtype, const void *values, fl_dtype index_dtype,
                        const void *indices, fl_dtype indptr_dtype, const void *indptr,
                        int64_t n_partitions, const int64_t *partition_bounds, int64_t width,
                        int transposed, int squared, const double *operand, double *out);

fl_result fl_compute_entropy(int thread_count, int is_divergence, int across_distributions,
                             int64_t n_distributions, int64_t n_classes, fl_dtype dtype,
                             const void *p, const int64_t *p_starts, int64_t p_stride,
                             const void *q, const int64_t *q_starts, int64_t q_stride,
                             double log_base, double *out);

fl_result fl_evaluate_probability_loss(int thread_count, int64_t n_rows, fl_dtype y_dtype,
                                       const void *y, fl_dtype dtype, const void *proba,
                                       fl_dtype weight_dtype, const void *weight, void *loss);
