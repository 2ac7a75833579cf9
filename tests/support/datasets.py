"""Seeded synthetic data that tests of several layers share."""

import numpy as np
from scipy import sparse


def sample_labels(logits, rng):
    """Sample 0/1 labels from a vector of logits, or class indices from rows of logits."""
    if logits.ndim == 1:
        return (rng.logistic(size=len(logits)) < logits).astype(int)
    return (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def make_labels(X, n_classes=2, *, logit_std=1.5, seed=0):
    """Sample class indices from a random linear model of X, centered so that no class is rare."""
    rng = np.random.default_rng(seed)
    logits = X @ rng.normal(size=(X.shape[1], n_classes))
    logits = logits - logits.mean(axis=0)
    return sample_labels(logit_std * logits / logits.std(), rng)


def make_sparse_matrix(n_samples, n_features, density, *, seed=0):
    """Return a CSR array with normal values at uniformly random positions."""
    rng = np.random.default_rng(seed)
    return sparse.random_array(
        (n_samples, n_features),
        density=density,
        format="csr",
        rng=rng,
        data_sampler=rng.standard_normal,
    )


def make_classification(n_samples, n_features, *, n_classes=2, density=None, seed=0):
    """Return normal features, dense or CSR with the given density, and noisy class indices."""
    if density is None:
        X = np.random.default_rng(seed).normal(size=(n_samples, n_features))
    else:
        X = make_sparse_matrix(n_samples, n_features, density, seed=seed)
    return X, make_labels(X, n_classes, seed=seed + 1)


def make_read_only(array):
    copy = array.copy()
    copy.flags.writeable = False
    return copy
