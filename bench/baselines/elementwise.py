"""The peers' elementwise functions, under fastlogit's names."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Library(NamedTuple):
    functions: dict[str, Callable[..., Any]]
    to_array: Callable[[np.ndarray], Any] = np.asarray  # to the peer's array type; never timed


def _load_numpy(threads: int) -> Library:
    """The usual one-line formulas, without input checks or accurate tails."""

    def compute_loss(y: np.ndarray, z: np.ndarray) -> float:
        return (np.logaddexp(0, z) - y * z).mean()

    def compute_loss_and_grad(y: np.ndarray, z: np.ndarray) -> tuple[float, np.ndarray]:
        return compute_loss(y, z), (1 / (1 + np.exp(-z)) - y) / len(z)

    def compute_grad_and_hess(y: np.ndarray, z: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        p = 1 / (1 + np.exp(-z))
        return p - y, p * (1 - p)

    return Library(
        {
            "softplus": lambda z: np.logaddexp(0, z),
            "log_sigmoid": lambda z: -np.logaddexp(0, -z),
            "sigmoid": lambda z: 1 / (1 + np.exp(-z)),
            "logit": lambda p: np.log(p / (1 - p)),
            "logistic_loss": compute_loss,
            "logistic_loss_and_grad": compute_loss_and_grad,
            "logistic_grad_and_hess": compute_grad_and_hess,
        }
    )


def _load_scipy(threads: int) -> Library:
    from scipy.special import expit, log_expit, softplus

    return Library({"softplus": softplus, "log_sigmoid": log_expit, "sigmoid": expit})


def _load_sklearn(threads: int) -> Library:
    from sklearn._loss import HalfBinomialLoss
    from sklearn.utils._openmp_helpers import _openmp_effective_n_threads

    binomial_loss = HalfBinomialLoss()

    def compute_loss_and_grad(y: np.ndarray, z: np.ndarray) -> tuple[float, np.ndarray]:
        n_threads = _openmp_effective_n_threads()
        losses, gradient = binomial_loss.loss_gradient(y, z, n_threads=n_threads)
        gradient /= len(z)
        return losses.mean(), gradient

    return Library({"logistic_loss_and_grad": compute_loss_and_grad})


def _load_torch(threads: int) -> Library:
    import torch
    from torch.nn import functional

    def compute_loss_and_grad(y: Any, z: Any) -> tuple[Any, Any]:  # autograd is slower
        loss = functional.binary_cross_entropy_with_logits(z, y)
        return loss, torch.sigmoid(z).sub_(y).div_(len(z))

    def to_tensor(array: np.ndarray) -> Any:
        torch.set_num_threads(threads)  # on every call, since starting Numba's pool can reset it
        return torch.from_numpy(array)

    functions = {
        "softplus": functional.softplus,
        "log_sigmoid": functional.logsigmoid,
        "sigmoid": torch.sigmoid,
        "logistic_loss_and_grad": compute_loss_and_grad,
    }
    return Library(functions, to_tensor)


def compile_with_torch(function: Callable[..., Any]) -> Callable[..., Any]:
    """Specialize for one shape, and raise an error rather than fall back to eager mode."""
    import torch

    torch.compiler.reset()  # earlier cases would count toward the recompilation limit
    return torch.compile(function, fullgraph=True, dynamic=False)


def _load_torch_compile(threads: int) -> Library:
    def wrap_in_python(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *tensors: function(*tensors)  # the compiler traces only Python frames

    functions, to_tensor = _load_torch(threads)
    compiled = {
        name: compile_with_torch(wrap_in_python(eager)) for name, eager in functions.items()
    }
    return Library(compiled, to_tensor)


def compute_jax_loss_and_grad(y: Any, z: Any) -> tuple[Any, Any]:
    import jax

    return (jax.nn.softplus(z) - y * z).mean(), (jax.nn.sigmoid(z) - y) / len(z)


def compile_with_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    import jax

    compiled = jax.jit(function)
    return lambda *arrays: jax.block_until_ready(compiled(*arrays))


def _load_jax(threads: int) -> Library:
    import jax

    jax.config.update("jax_enable_x64", True)
    functions = {
        "softplus": jax.nn.softplus,
        "log_sigmoid": jax.nn.log_sigmoid,
        "sigmoid": jax.nn.sigmoid,
        "logistic_loss_and_grad": compute_jax_loss_and_grad,
    }
    compiled = {name: compile_with_jax(function) for name, function in functions.items()}
    return Library(compiled, jax.device_put)


_LOADERS = {
    "numpy": _load_numpy,
    "scipy": _load_scipy,
    "sklearn": _load_sklearn,
    "torch": _load_torch,
    "torch_compile": _load_torch_compile,
    "jax": _load_jax,
}


def load_library(peer: str, threads: int) -> Library:
    return _LOADERS[peer](threads)
