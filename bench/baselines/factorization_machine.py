"""A factorization machine in PyTorch."""

from typing import Any

import numpy as np
import scipy.sparse as sp


class TorchFM:
    """For one-hot rows, in float32, with prebuilt batches and PyTorch's cheapest optimizer.

    One lookup fetches a feature's coefficient and factors. Plain SGD adds sparse gradients in
    place, whereas Adagrad and SparseAdam must sort them first.
    """

    def __init__(self, X: sp.csr_array, y: np.ndarray, n_factors: int, batch_size: int) -> None:
        import torch

        torch.manual_seed(0)
        row_lengths = np.diff(X.indptr)
        padding_index = X.shape[1]
        indices = np.full((len(y), row_lengths.max()), padding_index)
        indices[np.arange(row_lengths.max()) < row_lengths[:, None]] = X.indices
        self.indices = torch.from_numpy(indices)
        labels = torch.from_numpy(y).float()
        self._batches = list(
            zip(self.indices.split(batch_size), labels.split(batch_size), strict=True)
        )
        self._embedding = torch.nn.Embedding(
            padding_index + 1, 1 + n_factors, padding_index, sparse=True
        )
        self._embedding.weight.data *= 0.01
        self._intercept = torch.nn.Parameter(labels.mean().logit())
        self._optimizer = torch.optim.SGD([self._embedding.weight, self._intercept], lr=0.5)
        self._loss = torch.nn.BCEWithLogitsLoss()

    def compute_logits(self, indices: Any) -> Any:
        vectors = self._embedding(indices)
        sums = vectors.sum(1)  # slicing after the sums is cheaper than before
        squares = (vectors * vectors).sum(1)
        return self._intercept + sums[:, 0] + (sums * sums - squares)[:, 1:].sum(1) / 2

    def train(self, epochs: int) -> None:
        for indices, labels in self._batches * epochs:
            self._optimizer.zero_grad()
            self._loss(self.compute_logits(indices), labels).backward()
            self._optimizer.step()
