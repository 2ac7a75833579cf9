"""The values that "auto" resolves to. They hold for features whose non-zeros are about 1."""

import math

import numpy as np

from fastlogit._threads import ROW_WORK, WORK_PER_THREAD

MAX_BATCH_SIZE = 16384
MANY_ROWS = 1 << 19  # an epoch of more needs only half as many steps
MAX_SGD_BATCH_SIZE = 64  # plain SGD's rate cannot grow with more, so rare features would lag
MAX_LOGITS = 1 << 21  # rows times classes held at a time
LARGE_BATCH_WORK = 1 << 15  # in matrix entries; it repays several calls from Python
BLOCK_ENTRIES = 1 << 18
MIN_BLOCK_ROWS = 64
MIN_BLOCKS_PER_EPOCH = 16
DENSE_FREQUENCY = 0.25  # a feature that is in this fraction of the rows counts as dense
ROWS_PER_FEATURE = 20  # this many rows determine a dense feature's coefficient well
MIN_RUNS_PER_BATCH = 512
MAX_RUN_LENGTH = 16
ADAPTIVE_OPTIMIZERS = ("adagrad", "ftrl")  # their rate depends on the row length alone
DAMPING = 0.3  # about one row's residual
CURVATURE_GAIN = 0.25  # FTRL's steps approach Newton's, times the reciprocal of this
PRIOR_LOGIT_VARIANCE = 6.0
FEW_FEATURES = 32


def compute_batch_size(
    optimizer: str, row_count: float, frequency: np.ndarray, n_logits: int
) -> int:
    """About a hundred steps an epoch, or two dozen if that makes each a large batch."""
    row_length = max(1.0, float(frequency.sum()))
    threaded = min(math.ceil(2.5 * WORK_PER_THREAD / row_length), row_count // 24)
    size = max(row_count // (64 if row_count >= MANY_ROWS else 128), 8)
    if threaded * row_length >= LARGE_BATCH_WORK:
        size = max(size, threaded)
    feature_count = int(np.count_nonzero(frequency))
    # Dense features take Newton steps, of which a few are enough if each has many rows.
    min_rows = max(LARGE_BATCH_WORK / row_length, ROWS_PER_FEATURE * feature_count * n_logits)
    if row_length > DENSE_FREQUENCY * feature_count and row_count // 32 >= min_rows:
        size = max(size, row_count // 32)
    limit = MAX_SGD_BATCH_SIZE if optimizer == "sgd" else MAX_BATCH_SIZE
    return int(min(size, limit, max(1, MAX_LOGITS // n_logits)))


def is_large_batch(batch_size: int, row_length: float, width: int) -> bool:
    return batch_size * row_length * width >= LARGE_BATCH_WORK


def compute_batches_per_block(
    batch_size: int, row_count: float, row_length: float, n_logits: int
) -> int:
    """A block of small batches is one call from Python, and one step for frequent features."""
    max_rows = min(max(MIN_BLOCK_ROWS, row_count // MIN_BLOCKS_PER_EPOCH), MAX_LOGITS // n_logits)
    return max(1, int(min(max_rows, BLOCK_ENTRIES / (row_length + ROW_WORK)) // batch_size))


def compute_run_length(batch_size: int) -> int:
    """The consecutive rows that shuffling keeps together, so that they are read sequentially."""
    return min(max(1, batch_size // MIN_RUNS_PER_BATCH), MAX_RUN_LENGTH)


def compute_overlap(frequency: np.ndarray, row_count: int) -> float:
    """The mean number of features that two different rows have in common."""
    with_itself = float(frequency.sum())
    if row_count == 1:
        return with_itself
    with_any = float(np.einsum("j,j", frequency, frequency))
    return max(0.0, (row_count * with_any - with_itself) / (row_count - 1))


def compute_base_learning_rate(row_length: float) -> float:
    """A step of this size in every coefficient moves a logit by about 2."""
    return 2 / math.sqrt(row_length + 1)


def compute_learning_rate(
    optimizer: str, momentum: float, row_length: float, overlap: float, batch_size: int
) -> float:
    if optimizer == "sgd":
        # Rows that overlap set the curvature. A batch averages out noise.
        stable = 1.5 * math.sqrt(min(batch_size, MAX_SGD_BATCH_SIZE)) / (overlap + 1)
        return min(stable, 8 * batch_size / (row_length + 1)) * (1 - momentum)
    return compute_base_learning_rate(row_length) / (6 if optimizer == "adam" else 1)


def get_momentum(optimizer: str, is_preconditioned: bool) -> float:
    """A rare feature's momentum dates from epochs ago, so a long memory makes it oscillate."""
    if optimizer != "adam":
        return 0.0
    return 0.5 if is_preconditioned else 0.9


def get_damping(optimizer: str, is_preconditioned: bool) -> float:
    if optimizer == "adam":
        return 1e-8
    if is_preconditioned:
        return DAMPING
    return 1.0 if optimizer == "ftrl" else 1e-10


def compute_initial_penalty(frequency: np.ndarray, mean_squares: np.ndarray) -> float:
    """The summed penalty whose Gaussian prior gives logits a moderate variance.

    Features in large units do not raise it. Among a few features, which cannot overfit much, it
    leaves a dense one in small units learnable.
    """
    penalty = np.einsum("j,j", frequency, np.minimum(mean_squares, 1)) / PRIOR_LOGIT_VARIANCE
    if np.count_nonzero(frequency) <= FEW_FEATURES:
        penalty = min(penalty, 100 * mean_squares.min(initial=np.inf, where=frequency >= 0.5))
    return float(penalty) or 1 / PRIOR_LOGIT_VARIANCE


def compute_noise_factor_alpha(row_length: float, overlap: float, row_count: float) -> float:
    """Factors shrink to 0 unless the pairs' gradients have a spectral norm above their penalty.

    Labels of pure noise give two parts of that norm. This admits a little of the first, from the
    features that rows share, but not the second, which is one row fitting its own label.
    """
    row_count = max(1.0, row_count)
    unshared = max(0.0, row_length - overlap)
    return (0.35 * math.sqrt(overlap * row_count) + overlap / 2 + 0.75 * unshared**1.5) / row_count


def compute_initial_factor_range(row_length: float, n_factors: int) -> float:
    """The width of the uniform draw, at which interactions start small beside a logit."""
    return compute_base_learning_rate(row_length) / n_factors**0.25


def compute_factor_scale(row_length: float) -> float:
    """Times the linear learning rate. A row's pairs grow with the square of its length."""
    return min(1.0, 3 / (row_length + 1)) ** 0.7
