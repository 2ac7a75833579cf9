"""The validated settings of stochastic training."""

from typing import NamedTuple

OPTIMIZERS = ("sgd", "adagrad", "adam", "ftrl")


class Options(NamedTuple):
    """None means "auto", except in `half_life`, where it disables forgetting."""

    optimizer: str
    learning_rate: float | None
    batch_size: int | None
    decay_power: float
    decay_steps: float
    momentum: float
    average: bool
    alpha: float | None
    l1_ratio: float
    factor_alpha: float | None
    half_life: float | None
    fit_intercept: bool
    shuffle: bool

    @property
    def is_preconditioned(self) -> bool:
        return self.learning_rate is None

    def get_state_signature(self) -> tuple[object, ...]:
        """Options with equal signatures interpret an optimizer state in the same way."""
        rate = self.learning_rate if self.optimizer == "ftrl" else self.is_preconditioned
        return self.optimizer, rate, self.average, self.fit_intercept
