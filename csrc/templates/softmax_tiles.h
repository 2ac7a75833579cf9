/* The stages of the softmax on a tile of n rows by k classes. Included once for each precision.
 *
 * With at most MAX_TRANSPOSED_CLASSES classes, the tile is column-major and vectors span rows.
 * Otherwise it is row-major and vectors span the classes of one row. The deficit of a class is the
 * maximum logit of its row minus its own, and e is exp(-deficit).
 */
#ifndef SOFTMAX_TILES_SHARED
#define SOFTMAX_TILES_SHARED

enum { MAX_TRANSPOSED_CLASSES = 32, TILE_SIZE = 2048 };

#define FOR_EACH_ELEMENT(statement)                                                   \
    if (k <= MAX_TRANSPOSED_CLASSES)                                                  \
        for (int64_t c = 0; c < k; c++) {                                             \
            SIMD for (int64_t i = 0; i < n; i++) {                                    \
                const int64_t index = c * n + i;                                      \
                statement;                                                            \
            }                                                                         \
        }                                                                             \
    else                                                                              \
        for (int64_t i = 0; i < n; i++) {                                             \
            SIMD for (int64_t index = i * k; index < (i + 1) * k; index++) statement; \
        }

/* A constant number of classes turns the strided accesses into shuffles. */
#define TRANSPOSE_FIXED(n_classes, statement) \
    SIMD for (int64_t i = 0; i < n; i++) { UNROLL for (int c = 0; c < n_classes; c++) statement; }
#define TRANSPOSE(statement)                           \
    if (k == 2) { TRANSPOSE_FIXED(2, statement) }      \
    else if (k == 3) { TRANSPOSE_FIXED(3, statement) } \
    else if (k == 4) { TRANSPOSE_FIXED(4, statement) } \
    else for (int64_t c = 0; c < k; c++) for (int64_t i = 0; i < n; i++) statement;

INLINE int64_t get_tile_index(int64_t n, int64_t k, int64_t row, int64_t class_index) {
    return k <= MAX_TRANSPOSED_CLASSES ? class_index * n + row : row * k + class_index;
}
#endif

static void TYPED(load_tile)(int64_t n, int64_t k, const real *rows, real *tile) {
    if (k <= MAX_TRANSPOSED_CLASSES) {
        TRANSPOSE(tile[c * n + i] = rows[i * k + c])
    } else if (tile != rows) {
        memcpy(tile, rows, n * k * sizeof *tile);
    }
}

/* Writes the tile in row-major order, with each row multiplied by its factor. */
static void TYPED(store_tile)(int64_t n, int64_t k, const real *tile, const double *factors,
                              real *rows) {
    ALIGNED real factor[BLOCK_SIZE];
    SIMD for (int64_t i = 0; i < n; i++) factor[i] = (real)factors[i];
    if (k <= MAX_TRANSPOSED_CLASSES) {
        TRANSPOSE(rows[i * k + c] = factor[i] * tile[c * n + i])
    } else {
        for (int64_t i = 0; i < n; i++) {
            SIMD for (int64_t index = i * k; index < (i + 1) * k; index++)
                rows[index] = factor[i] * tile[index];
        }
    }
    int has_zero_factor = 0;
    for (int64_t i = 0; i < n; i++) has_zero_factor |= factor[i] == 0;
    for (int64_t i = 0; has_zero_factor && i < n; i++) /* 0 * NaN must be 0 */
        if (factor[i] == 0) memset(rows + i * k, 0, k * sizeof *rows);
}

/* Maps a float's bits to an integer with the same ordering, and is its own inverse.
 * Compilers vectorize a maximum of integers, but not of floats. */
INLINE real_bits TYPED(to_sort_key)(real_bits bits) {
    return bits < 0 ? bits ^ ~TYPED(to_bits)((real)-0.0) : bits;
}

/* Replaces each logit by its deficit. */
static void TYPED(compute_deficits)(int64_t n, int64_t k, real *tile, double *max_logit) {
    ALIGNED real maximum[BLOCK_SIZE];
    if (k <= MAX_TRANSPOSED_CLASSES) {
        SIMD for (int64_t i = 0; i < n; i++) maximum[i] = tile[i];
        for (int64_t c = 1; c < k; c++) {
            SIMD for (int64_t i = 0; i < n; i++)
                maximum[i] = tile[c * n + i] > maximum[i] ? tile[c * n + i] : maximum[i];
        }
    } else {
        for (int64_t i = 0; i < n; i++) {
            real_bits max_key = TYPED(to_sort_key)(TYPED(to_bits)(-INFINITY));
            for (int64_t index = i * k; index < (i + 1) * k; index++) {
                real_bits key = TYPED(to_sort_key)(TYPED(to_bits)(tile[index]));
                max_key = key > max_key ? key : max_key;
            }
            maximum[i] = TYPED(from_bits)(TYPED(to_sort_key)(max_key));
        }
    }
    FOR_EACH_ELEMENT(tile[index] = tile[index] == maximum[i] ? 0 : maximum[i] - tile[index])
    SIMD for (int64_t i = 0; i < n; i++) max_logit[i] = maximum[i];
}

/* This stage is compute-bound, so it also prefetches the next tile's input and output. */
static void TYPED(exponentiate_tile)(int64_t size, real *tile, const real *input,
                                     const real *output) {
    for (int64_t start = 0; start < size; start += 64) {
        UNROLL for (int offset = 0; offset < 64; offset += CACHE_LINE_BYTES / sizeof(real)) {
            prefetch(input, REAL_DTYPE, size + start + offset);
            prefetch(output, REAL_DTYPE, size + start + offset);
        }
        int64_t stop = MIN(size, start + 64);
        SIMD for (int64_t index = start; index < stop; index++)
            tile[index] = TYPED(exp_negative)(tile[index]);
    }
}

/* Each row's sum of `values` over its argmax classes, where e is 1, and over the other classes. */
static void TYPED(sum_by_argmax)(int64_t n, int64_t k, const real *e, const real *values,
                                 double *argmax_sum, double *other_sum) {
    if (k <= MAX_TRANSPOSED_CLASSES) {
        SIMD for (int64_t i = 0; i < n; i++) argmax_sum[i] = other_sum[i] = 0;
        for (int64_t c = 0; c < k; c++) {
            SIMD for (int64_t i = 0; i < n; i++) {
                real value = values[c * n + i];
                real argmax_value = e[c * n + i] == 1 ? value : 0;
                argmax_sum[i] += argmax_value;
                other_sum[i] += value - argmax_value;
            }
        }
        return;
    }
    /* Eight explicit accumulators: one loses accuracy wherever the compiler does not vectorize. */
    for (int64_t i = 0; i < n; i++, e += k, values += k) {
        ALIGNED double argmax_lanes[8] = {0};
        ALIGNED double other_lanes[8] = {0};
        int64_t c = 0;
        for (; c + 8 <= k; c += 8) {
            SIMD for (int lane = 0; lane < 8; lane++) {
                real value = values[c + lane];
                real argmax_value = e[c + lane] == 1 ? value : 0;
                argmax_lanes[lane] += argmax_value;
                other_lanes[lane] += value - argmax_value;
            }
        }
        double argmax_total = 0;
        double other_total = 0;
        for (; c < k; c++) {
            real argmax_value = e[c] == 1 ? values[c] : 0;
            argmax_total += argmax_value;
            other_total += values[c] - argmax_value;
        }
        UNROLL for (int lane = 0; lane < 4; lane++) {
            argmax_total += argmax_lanes[lane] + argmax_lanes[lane + 4];
            other_total += other_lanes[lane] + other_lanes[lane + 4];
        }
        argmax_sum[i] = argmax_total;
        other_sum[i] = other_total;
    }
}

/* The deficit of each row's labeled class. */
static void TYPED(gather_deficits)(int64_t n, int64_t k, const real *deficits,
                                   const int64_t *class_indices, double *label_deficit) {
    for (int64_t i = 0; i < n; i++)
        label_deficit[i] = deficits[get_tile_index(n, k, i, class_indices[i])];
}

/* Each row's mean deficit under the soft labels t. Returns whether any t is negative or NaN. */
static int TYPED(average_deficits)(int64_t n, int64_t k, const real *deficits, const real *t,
                                   double *label_deficit) {
    if (k <= MAX_TRANSPOSED_CLASSES) {
        SIMD for (int64_t i = 0; i < n; i++) label_deficit[i] = 0;
        for (int64_t c = 0; c < k; c++) {
            SIMD for (int64_t i = 0; i < n; i++)
                label_deficit[i] += TYPED(multiply_or_zero)(t[c * n + i], deficits[c * n + i]);
        }
    } else {
        for (int64_t i = 0; i < n; i++) {
            double sum = 0;
            SIMD_REDUCE(+ : sum) for (int64_t index = i * k; index < (i + 1) * k; index++)
                sum += TYPED(multiply_or_zero)(t[index], deficits[index]);
            label_deficit[i] = sum;
        }
    }
    real_bits is_invalid = 0;
    for (int64_t index = 0; index < n * k; index++) is_invalid |= t[index] >= 0 ? 0 : 1;
    return (int)is_invalid;
}

/* This and subtract_soft_labels turn e into the gradient times 1 + remainder, with no cancellation
 * at the argmax. */
static void TYPED(subtract_hard_labels)(int64_t n, int64_t k, real *e, const int64_t *class_indices,
                                        const double *remainder) {
    for (int64_t i = 0; i < n; i++) {
        real *labeled = e + get_tile_index(n, k, i, class_indices[i]);
        *labeled = (real)(((double)*labeled - 1) - remainder[i]);
    }
}

INLINE real TYPED(compute_gradient_numerator)(real e, real t, double argmax_sum, double other_sum,
                                              double remainder) {
    double at_argmax = (other_sum + (argmax_sum - t)) - t * remainder;
    double elsewhere = (argmax_sum + other_sum) * e - t * (1 + remainder);
    return (real)((double)e == 1 ? at_argmax : elsewhere);
}

static void TYPED(subtract_soft_labels)(int64_t n, int64_t k, real *e, const real *t,
                                        const double *argmax_sum, const double *other_sum,
                                        const double *remainder) {
    FOR_EACH_ELEMENT(e[index] = TYPED(compute_gradient_numerator)(e[index], t[index], argmax_sum[i],
                                                                  other_sum[i], remainder[i]))
}
