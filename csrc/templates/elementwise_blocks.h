/* Elementwise kernels on at most BLOCK_SIZE rows. Included once for each precision.
 *
 * Each stage is a separate loop: short dependency chains overlap better than one long one, and
 * every input is buffered before any output, which may alias it, is written.
 */

static void TYPED(apply_block)(fl_function function, int n, const real *x, real *out) {
    ALIGNED real e[BLOCK_SIZE];
    if (function == FL_LOGIT) {
        SIMD for (int i = 0; i < n; i++) out[i] = TYPED(logit)(x[i]);
    } else if (function == FL_SIGMOID) {
        SIMD for (int i = 0; i < n; i++) {
            real tail = TYPED(exp_negative)(ABS(x[i]));
            out[i] = (x[i] > 0 ? 1 : tail) / (1 + tail);
        }
    } else {
        real sign = function == FL_SOFTPLUS ? 1 : -1; /* log_sigmoid(x) = -softplus(-x) */
        SIMD for (int i = 0; i < n; i++) e[i] = TYPED(exp_negative)(ABS(x[i]));
        SIMD for (int i = 0; i < n; i++) {
            real z = sign * x[i];
            out[i] = sign * ((z > 0 ? z : 0) + TYPED(log1p_small)(e[i]));
        }
    }
}

#define READ_LABELS(type, flag_type, expression)                                \
    do {                                                                        \
        flag_type status = 0;                                                   \
        SIMD_REDUCE(| : status) for (int i = 0; i < n; i++) {                   \
            type t = ((const type *)y)[i];                                      \
            flag_type flag = t == -1 ? FL_LABEL_MINUS_ONE : FL_INVALID_LABEL;   \
            flag = t >= 0 ? FL_LABEL_BELOW_ONE : flag;                          \
            flag = t >= 1 ? FL_INVALID_LABEL : flag;                            \
            status |= t == 1 ? 0 : flag;                                        \
            t = t > 0 ? t : 0;                                                  \
            error_probability[i] = (real)(expression);                          \
        }                                                                       \
        return (int)status;                                                     \
    } while (0)

/* Writes the probability that each label assigns to the class that z does not predict.
 * Returns the labels' status. */
static int TYPED(read_labels)(int n, fl_dtype dtype, const void *y, const real *z,
                              real *error_probability) {
    switch (dtype) {
    case FL_F32: READ_LABELS(float, int32_t, z[i] > 0 ? (real)1 - t : t);
    case FL_F64: READ_LABELS(double, int64_t, z[i] > 0 ? (real)1 - t : t);
    case FL_I8: READ_LABELS(int8_t, int8_t, (z[i] > 0) != (t > 0));
    case FL_I32: READ_LABELS(int32_t, int32_t, (z[i] > 0) != (t > 0));
    default: READ_LABELS(int64_t, int64_t, (z[i] > 0) != (t > 0));
    }
}
#undef READ_LABELS

/* Returns the weighted loss if compute_sum, and the labels' status. Outputs are multiplied by
 * scale * weight. */
static fl_result TYPED(evaluate_logistic_block)(int n, fl_dtype y_dtype, const void *y,
                                                const real *logits, const double *weight,
                                                double scale, int compute_sum, real *loss,
                                                real *grad, real *hess) {
    ALIGNED real z[BLOCK_SIZE], e[BLOCK_SIZE], error_probability[BLOCK_SIZE], factor[BLOCK_SIZE],
        row_loss[BLOCK_SIZE];
    int status = TYPED(read_labels)(n, y_dtype, y, logits, error_probability);
    double sum = 0;
    if (compute_sum && grad && !weight && !loss && !hess) { /* the common case, in fewer passes */
        SIMD for (int i = 0; i < n; i++) e[i] = TYPED(exp_negative)(ABS(logits[i]));
        SIMD_REDUCE(+ : sum) for (int i = 0; i < n; i++) {
            real logit = logits[i];
            sum += TYPED(compute_logistic_loss)(logit, e[i], error_probability[i]);
            grad[i] =
                (real)scale * TYPED(compute_logistic_gradient)(logit, e[i], error_probability[i]);
        }
        return (fl_result){.loss = sum, .status = status};
    }
    SIMD for (int i = 0; i < n; i++) {
        z[i] = logits[i];
        e[i] = TYPED(exp_negative)(ABS(z[i]));
        factor[i] = (real)scale;
    }
    if (weight) {
        SIMD for (int i = 0; i < n; i++) factor[i] = (real)(scale * weight[i]);
    }
    if (compute_sum || loss) {
        SIMD for (int i = 0; i < n; i++)
            row_loss[i] = TYPED(compute_logistic_loss)(z[i], e[i], error_probability[i]);
    }
    if (compute_sum && weight) {
        SIMD_REDUCE(+ : sum) for (int i = 0; i < n; i++)
            sum += weight[i] == 0 ? 0 : weight[i] * row_loss[i];
    } else if (compute_sum) {
        SIMD_REDUCE(+ : sum) for (int i = 0; i < n; i++) sum += row_loss[i];
    }
    if (loss) {
        SIMD for (int i = 0; i < n; i++) loss[i] = TYPED(multiply_or_zero)(factor[i], row_loss[i]);
    }
    if (grad) {
        SIMD for (int i = 0; i < n; i++)
            grad[i] = TYPED(multiply_or_zero)(
                factor[i], TYPED(compute_logistic_gradient)(z[i], e[i], error_probability[i]));
    }
    if (hess) {
        SIMD for (int i = 0; i < n; i++)
            hess[i] = TYPED(multiply_or_zero)(factor[i], TYPED(compute_logistic_hessian)(e[i]));
    }
    return (fl_result){.loss = sum, .status = status};
}
