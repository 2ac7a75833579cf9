"""Train a logistic model of 2**22 hashed features with a custom AdaGrad loop."""

import argparse

import numpy as np
import scipy.sparse as sp

import fastlogit as fl


def train_adagrad(
    X: sp.csr_array, y: np.ndarray, batch_size: int = 500, learning_rate: float = 0.05
) -> np.ndarray:
    """Run two epochs. A step reads and updates only the features that occur in its batch."""
    w = np.zeros(X.shape[1] + 1, np.float32)  # w[-1] is the intercept
    squared_gradient_sums = np.full_like(w, 1e-5)
    rng = np.random.default_rng(0)
    for _ in range(2):
        for rows in np.array_split(rng.permutation(y.size), max(1, y.size // batch_size)):
            _, grad = fl.loss_and_grad(w, X, y, rows=rows, fit_intercept=True, sparse_output=True)
            indices = grad.coords[0]
            squared_gradient_sums[indices] += grad.data**2
            w[indices] -= learning_rate * grad.data / np.sqrt(squared_gradient_sums[indices])
    return w


def make_click_log(n_samples: int, n_features: int = 2**22) -> tuple[sp.csr_array, np.ndarray]:
    """Generate 20 one-hot fields of long-tailed ids, hashed into `n_features` columns."""
    rng = np.random.default_rng(0)
    level_counts = np.geomspace(4, 100_000, 20).astype(int)
    indices = np.empty((n_samples, level_counts.size), np.int32)
    for field, level_count in enumerate(level_counts):
        ids = (level_count ** rng.random(n_samples)).astype(int)
        indices[:, field] = rng.integers(n_features, size=level_count)[ids]
    indptr = np.arange(0, indices.size + 1, level_counts.size, dtype=np.int32)
    values = np.ones(indices.size, np.float32)
    X = sp.csr_array((values, indices.ravel(), indptr), (n_samples, n_features))
    logits = X @ rng.normal(scale=0.4, size=n_features)
    return X, rng.random(n_samples) < fl.sigmoid(logits - logits.mean() - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500_000, help="size of the generated data set")
    X, y = make_click_log(parser.parse_args().rows)
    train_size = y.size * 9 // 10
    w = train_adagrad(X[:train_size], y[:train_size])

    held_out = slice(train_size, None)
    click_rate = np.full(y.size - train_size, y[:train_size].mean())
    logits = fl.matvec(X, w[:-1], rows=held_out) + w[-1]
    print(
        f"held-out loss of the click rate: {fl.binary_cross_entropy(y[held_out], click_rate):.4f}"
    )
    print(f"held-out loss of the model: {fl.logistic_loss(y[held_out], logits):.4f}")


if __name__ == "__main__":
    main()
