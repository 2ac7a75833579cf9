"""What stochastic training keeps between calls, and the coefficients that it encodes."""

import dataclasses
from typing import NamedTuple, Self

import numpy as np

from fastlogit._sgd import defaults, optimizers
from fastlogit._sgd.feature_table import SCALE, FeatureTable
from fastlogit._sgd.frequent_features import FrequentFeatures
from fastlogit._sgd.optimizers import OptimizerConfig, ParameterPenalty
from fastlogit._sgd.options import OPTIMIZERS, Options
from fastlogit._sgd.passes import Parameters, Penalty, read_all, read_slots
from fastlogit._sgd.row_sketch import RowSketch

CACHE_BYTES = 1 << 18
MAX_FEATURES = 2**31 - 2
FACTOR_STREAM, ROW_STREAM, SEARCH_STREAM = range(3)  # of random numbers


class Coefficients(NamedTuple):
    """`values` has a row for the intercept, then one for each of `features`. The rest are 0."""

    features: np.ndarray
    values: np.ndarray


@dataclasses.dataclass
class TrainingState:
    """Random draws depend on the seed and the counts alone.

    Training writes to a table of its own, and leaves it in `pending`. So a `snapshot` can train
    while this state is read, and replacing one state by the other is a single assignment.
    """

    model: str  # "linear", "softmax" or "fm"
    options: Options
    seed: int
    n_features: int
    table: FeatureTable
    frequent: FrequentFeatures
    sketch: RowSketch
    pending: FeatureTable | None = None
    is_table_shared: bool = False  # with the state that this one is a snapshot of

    mean_row_length: float = 0.0  # in non-zeros
    row_length: float = 0.0  # the mean at the last change of the learning rate
    overlap: float = 0.0  # the mean number of features that two rows share
    auto_learning_rate: float = 1.0
    pass_count: int = 0
    time: float = 0.0  # rows trained on, repeats included
    discount_time: float = 0.0  # in half-lives

    # `half_life` discounts the rest.
    step_count: float = 0.0
    processed_rows: float = 0.0  # repeats included
    row_count: float = 0.0  # of the last `fit` and each `partial_fit` since
    assumed_rows: float = 0.0  # among those, the ones that assigned coefficients represent
    weighted_rows: float = 0.0  # those in `total_weight`: each time that a call brings them
    total_weight: float = 0.0
    total_penalty: Penalty = Penalty(0.0, 0.0, 0.0)  # noqa: RUF009  (beside the summed loss)
    hypergradient_variance: float = 0.0

    summed_alpha: float = 0.0  # alpha times `row_count`; 0 until "auto" has chosen one
    factor_alpha_multiplier: float = 1.0  # of the noise level, for "auto"
    last_penalty: Penalty = Penalty(0.0, 0.0, 0.0)  # noqa: RUF009  (beside the mean loss)

    @classmethod
    def create(cls, model: str, options: Options, seed: int, n_features: int, width: int) -> Self:
        require_valid_width(n_features)
        state_size = optimizers.get_state_size(options)
        table = FeatureTable(np.empty(0, np.int32), width, state_size)
        frequent = FrequentFeatures.create(width if model == "softmax" else 1)
        return cls(model, options, seed, n_features, table, frequent, RowSketch.create())

    @property
    def width(self) -> int:
        return self.table.states.shape[1]

    @property
    def n_logits(self) -> int:
        return self.width if self.model == "softmax" else 1

    @property
    def factor_scale(self) -> float:
        return (
            defaults.compute_factor_scale(self.row_length)
            if self.options.is_preconditioned
            else 1.0
        )

    def get_random(self, stream: int, position: int = 0) -> np.random.Generator:
        return np.random.default_rng([self.seed, stream, position])

    def get_table(self) -> FeatureTable:
        """With the pending update applied, which overwrites the table of earlier snapshots."""
        if self.pending is not None:
            if self.table.size == 1 or self.pending.is_direct:  # it then holds every feature
                self.table = self.pending
                self.is_table_shared = False
            elif self.table is not self.pending:
                self.table.update(self.pending)
            self.pending = None
        return self.table

    def release_unused_slots(self) -> None:
        """After training, which may have given every feature a slot."""
        table = self.pending or self.table
        if table.is_mostly_unused():
            self.table = table.compact(self.frequent.features)
            self.pending = None

    def snapshot(self, copy_table: bool) -> Self:
        table = self.get_table()
        return dataclasses.replace(
            self,
            table=table.copy() if copy_table else table,
            frequent=self.frequent.copy(),
            is_table_shared=not copy_table,
        )

    def get_alpha(self) -> float:
        if self.options.alpha is not None:
            return self.options.alpha
        return self.summed_alpha / max(1.0, self.row_count)

    def get_factor_alpha(self) -> float:
        if self.options.factor_alpha is not None:
            return self.options.factor_alpha
        row_count = self.row_count - self.assumed_rows
        noise = defaults.compute_noise_factor_alpha(self.row_length, self.overlap, row_count)
        return self.factor_alpha_multiplier * noise

    def get_penalty(self) -> Penalty:
        """Beside the mean loss."""
        alpha = self.get_alpha()
        l1_ratio = self.options.l1_ratio
        return Penalty(alpha * l1_ratio, alpha * (1 - l1_ratio), self.get_factor_alpha())

    def get_optimizer_config(self) -> OptimizerConfig:
        options = self.options
        is_preconditioned = options.is_preconditioned
        # Nothing else stops one huge row from throwing plain SGD's coefficients.
        max_step = defaults.compute_base_learning_rate(self.row_length) / 2
        return OptimizerConfig(
            kind=OPTIMIZERS.index(options.optimizer),
            learning_rate=options.learning_rate or self.auto_learning_rate,
            decay_power=options.decay_power,
            decay_steps=options.decay_steps,
            momentum=options.momentum,
            damping=defaults.get_damping(options.optimizer, is_preconditioned),
            max_step=max_step if is_preconditioned else 0.0,
            is_implicit=is_preconditioned,
            average=options.average,
            curvature_gain=defaults.CURVATURE_GAIN if is_preconditioned else 0.0,
        )

    def get_parameters(self, table: FeatureTable) -> Parameters:
        _, width, state_size = table.states.shape
        return Parameters(
            states=table.states,
            scales=table.statistics[SCALE],
            frequent_numbers=np.empty(0, np.int32),
            width=width,
            state_size=state_size,
            n_logits=self.n_logits,
            factor_scale=self.factor_scale,
            exceeds_cache=table.states.nbytes > CACHE_BYTES,
            config=self.get_optimizer_config(),
        )

    def read(self, table: FeatureTable, slots: np.ndarray | None = None) -> np.ndarray:
        """The coefficients that the model predicts with. Slot 0 can only come first."""
        if slots is None:
            return read_all(self.get_parameters(table), table.size, self.total_penalty, True)
        return read_slots(self.get_parameters(table), slots, self.total_penalty)

    def assign(
        self, table: FeatureTable, slots: np.ndarray, outputs: np.ndarray, values: np.ndarray
    ) -> None:
        """Set single parameters, so that `read` gives `values`. The arrays are broadcast."""
        slots, outputs = (index.ravel() for index in np.broadcast_arrays(slots, outputs))
        scale = table.statistics[SCALE].take(slots)
        scale[scale == 0] = 1
        is_linear = outputs < self.n_logits
        penalty_scale = np.where(is_linear & (slots > 0), scale, 0)
        l1, l2, factor_l2 = self.total_penalty
        l2_of_theta = np.where(
            is_linear, l2 * penalty_scale * penalty_scale, factor_l2 * self.factor_scale**2
        )
        total = ParameterPenalty(l1 * penalty_scale, l2_of_theta)
        flat_states = table.states.reshape(-1, table.states.shape[2])
        indices = slots.astype(np.intp) * self.width + outputs
        states = flat_states.take(indices, axis=0)
        theta = values.ravel() / np.where(is_linear, scale, scale * self.factor_scale)
        optimizers.assign_theta(self.get_optimizer_config(), states, theta, total, self.time)
        flat_states[indices] = states

    def get_coefficients(self) -> Coefficients:
        table = self.get_table()
        return Coefficients(table.get_features().copy(), self.read(table))

    def set_coefficients(self, coefficients: Coefficients) -> None:
        """Move the table to them where they differ from it. Step sizes are kept."""
        table = self.get_table()
        slots = np.arange(len(coefficients.values))
        if not np.array_equal(coefficients.features, table.get_features()):
            slots[1:] = table.insert(coefficients.features)
        values = np.zeros((table.size, self.width))
        values[slots] = coefficients.values
        # Another CPU may round the stored coefficients differently.
        is_changed = np.abs(self.read(table) - values) > 1e-13 * abs(values)
        changed_slots, outputs = np.nonzero(is_changed)
        self.assign(table, changed_slots, outputs, values[is_changed])

    def compute_penalty(self, coefficients: Coefficients) -> float:
        """Beside the mean loss, for the result of `get_coefficients`."""
        l1, l2, factor_l2 = self.get_penalty()
        linear = coefficients.values[1:, : self.n_logits]
        total = l2 / 2 * np.einsum("jk,jk", linear, linear)
        if l1:
            total += l1 * np.abs(linear).sum()
        if self.model == "fm":
            scale = self.table.statistics[SCALE, 1 : self.table.size, None]
            theta = coefficients.values[1:, 1:] / np.where(scale == 0, 1, scale)
            total += factor_l2 / 2 * np.einsum("jk,jk", theta, theta)
        return float(total)


def require_valid_width(n_features: int) -> None:
    if n_features > MAX_FEATURES:
        raise ValueError(f"X may have at most {MAX_FEATURES} features, got {n_features}")
