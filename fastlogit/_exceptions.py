"""Exceptions that several layers raise or catch."""


class DivergenceError(ValueError, FloatingPointError):
    """Stochastic training overflowed or ended at an implausible loss.

    The learning rate is too high. The model is left as it was before the call.

    Examples
    --------
    >>> import fastlogit as fl
    >>> issubclass(fl.DivergenceError, ValueError)
    True
    """

    __module__ = "fastlogit"  # the path that pickles store


class NonFiniteValueError(ValueError):
    """A feature matrix contains NaN or infinity."""
