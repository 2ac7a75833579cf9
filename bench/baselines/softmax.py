"""The peers' softmax loss and gradient. Each builder returns the call to time."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from bench.baselines.elementwise import compile_with_torch


def _build_torch(y: np.ndarray, logits: np.ndarray, threads: int) -> Callable:
    import torch

    torch.set_num_threads(threads)
    labels = torch.from_numpy(y)
    inputs = torch.from_numpy(logits)
    minus_ones = torch.full((len(y), 1), -1, dtype=inputs.dtype)

    def compute_loss_and_grad() -> tuple[Any, Any]:  # autograd is slower
        log_probabilities = torch.log_softmax(inputs, 1)
        loss = torch.nn.functional.nll_loss(log_probabilities, labels)
        gradient = log_probabilities.exp_().scatter_add_(1, labels[:, None], minus_ones)
        return loss, gradient.div_(len(labels))

    return compute_loss_and_grad


def _build_torch_compile(y: np.ndarray, logits: np.ndarray, threads: int) -> Callable:
    import torch

    @compile_with_torch
    def compute_loss_and_grad(labels: Any, inputs: Any) -> tuple[Any, Any]:
        log_probabilities = torch.log_softmax(inputs, 1)
        is_label = labels[:, None] == torch.arange(inputs.shape[1])  # fuses, unlike a scatter
        gradient = (log_probabilities.exp() - is_label.to(inputs.dtype)) / len(labels)
        return torch.nn.functional.nll_loss(log_probabilities, labels), gradient

    torch.set_num_threads(threads)
    return partial(compute_loss_and_grad, torch.from_numpy(y), torch.from_numpy(logits))


def _build_sklearn(y: np.ndarray, logits: np.ndarray, threads: int) -> Callable:
    from sklearn._loss import HalfMultinomialLoss

    multinomial_loss = HalfMultinomialLoss(n_classes=logits.shape[1])
    labels = y.astype(logits.dtype)

    def compute_loss_and_grad() -> tuple[float, np.ndarray]:
        losses, gradient = multinomial_loss.loss_gradient(labels, logits, n_threads=threads)
        gradient /= len(labels)
        return losses.mean(), gradient

    return compute_loss_and_grad


SOFTMAX_BUILDERS = {
    "torch": _build_torch,
    "torch_compile": _build_torch_compile,
    "sklearn": _build_sklearn,
}
