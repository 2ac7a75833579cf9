/* The products of a chunk of entries with a panel: a range of the columns of W or R that fits the
 * vector registers. Included once for each PANEL_LANES, the number of doubles in a vector.
 *
 * A panel is n_vectors vectors. The last ends where the panel does, so it may overlap the previous
 * one; both then hold the same values there.
 */

INLINE void PANEL_FUNCTION(const entry_chunk *X, int transposed, int n_vectors, int64_t n_columns,
                           const double *operand, double *out) {
    typedef double vector __attribute__((vector_size(8 * PANEL_LANES), aligned(8), may_alias));
#define VECTOR(row, v) \
    (*(vector *)((row) + ((v) < n_vectors - 1 ? (v) * PANEL_LANES : n_columns - PANEL_LANES)))
    const int64_t width = X->width;
    const int64_t n_rows = X->n_rows;
    const int64_t should_prefetch = X->should_prefetch;
    const int distance = PANEL_PREFETCH_DISTANCE / (n_vectors * PANEL_LANES > 16 ? 2 : 1);
    const double *by_feature = transposed ? out : operand;
    for (int64_t i = 0; i < n_rows; i++) {
        const double *sample_row = (transposed ? operand : out) + i * width;
        vector sample_panel[MAX_PANEL_VECTORS], feature_panel[MAX_PANEL_VECTORS];
        UNROLL for (int v = 0; v < n_vectors; v++) sample_panel[v] = VECTOR(sample_row, v);
        const int64_t stop = X->indptr[i + 1];
        for (int64_t k = X->indptr[i]; k < stop; k++) {
            if (should_prefetch) {
                uint64_t offset = X->offsets[k + distance];
                UNROLL for (int j = 0; j < n_vectors * PANEL_LANES; j += 8)
                    prefetch(by_feature, FL_F64, offset + j);
                prefetch(by_feature, FL_F64, offset + n_columns - 1);
            }
            const double *feature_row = by_feature + X->offsets[k];
            const double value = X->values[k];
            UNROLL for (int v = 0; v < n_vectors; v++) feature_panel[v] = VECTOR(feature_row, v);
            UNROLL for (int v = 0; v < n_vectors; v++) {
                if (transposed) VECTOR(feature_row, v) = feature_panel[v] + value * sample_panel[v];
                else sample_panel[v] += value * feature_panel[v];
            }
        }
        if (!transposed) {
            UNROLL for (int v = 0; v < n_vectors; v++) VECTOR(sample_row, v) = sample_panel[v];
        }
    }
#undef VECTOR
}
#undef PANEL_LANES
#undef PANEL_FUNCTION
