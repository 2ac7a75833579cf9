/* Access to arrays whose dtype is an argument. A constant dtype leaves no branch after inlining. */

enum { CACHE_LINE_BYTES = 64 };
enum { BLOCK_BITS = 12, BLOCK_ROWS = 1 << BLOCK_BITS }; /* of the sliced and tiled formats */

typedef double vector_2xf64 __attribute__((vector_size(16), aligned(8)));

/* A dense or CSR matrix. */
typedef struct {
    fl_layout layout;
    int64_t n_rows, n_columns, nnz;
    fl_dtype value_dtype, index_dtype, indptr_dtype;
    const void *values, *indices, *indptr;
    int64_t padding; /* unused elements after each row, or column, of a dense matrix */
} matrix;

INLINE double load_value(const void *values, fl_dtype dtype, int64_t k) {
    if (dtype == FL_ONES) return 1;
    return dtype == FL_F32 ? ((const float *)values)[k] : ((const double *)values)[k];
}

INLINE int64_t load_index(const void *indices, fl_dtype dtype, int64_t k) {
    return dtype == FL_I32 ? ((const int32_t *)indices)[k] : ((const int64_t *)indices)[k];
}

INLINE int64_t get_itemsize(fl_dtype dtype) {
    static const int64_t sizes[] = {[FL_F32] = 4, [FL_F64] = 8, [FL_I8] = 1,
                                    [FL_U16] = 2, [FL_I32] = 4, [FL_I64] = 8};
    return sizes[dtype];
}

/* &array[k], or NULL for an absent array. */
INLINE void *offset_pointer(const void *array, fl_dtype dtype, int64_t k) {
    return array ? (char *)array + k * get_itemsize(dtype) : NULL;
}

/* Prefetches into the L2 cache, which tracks many more outstanding misses than L1.
 * The address is computed as an integer, since it may lie outside the array. */
INLINE void prefetch(const void *array, fl_dtype dtype, int64_t k) {
    __builtin_prefetch((const void *)((uintptr_t)array + (uintptr_t)k * get_itemsize(dtype)), 0, 2);
}

/* sum + values[k] * factor, with values[k] squared if `squared`. */
INLINE double muladd_entry(const void *values, fl_dtype dtype, int64_t k, int squared,
                           double factor, double sum) {
    if (dtype == FL_ONES) return sum + factor;
    double value = load_value(values, dtype, k);
    return MULADD(squared ? value * value : value, factor, sum);
}

/* Calls the specialization of an INLINE kernel for X->value_dtype. */
#define DISPATCH_VALUE_DTYPE(kernel, X, constant, ...)                       \
    (X->value_dtype == FL_ONES  ? kernel(X, constant, FL_ONES, __VA_ARGS__)  \
     : X->value_dtype == FL_F32 ? kernel(X, constant, FL_F32, __VA_ARGS__)   \
                                : kernel(X, constant, FL_F64, __VA_ARGS__))
