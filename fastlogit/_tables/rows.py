"""Encoded rows, which all have the same number of entries."""

from typing import Any, NamedTuple, Self

import numpy as np

from fastlogit._tables.plan import Plan


class EncodedRows(NamedTuple):
    indices: np.ndarray  # (n_rows, entry_count)
    values: np.ndarray  # the same shape, or with no columns if every value is 1

    @classmethod
    def allocate(cls, plan: Plan, row_count: int) -> Self:
        indices = np.empty((row_count, plan.entry_count), np.int32)
        return cls(indices, np.ones((row_count, plan.entry_count if plan.has_values else 0)))

    def to_csr(self, n_features: int) -> Any:
        """Return a view, with unsorted indices. Values that are all 1 are a read-only broadcast."""
        import scipy.sparse as sp

        row_count, entry_count = self.indices.shape
        size = self.indices.size
        index_dtype = np.int32 if size < 2**31 else np.int64
        X = sp.csr_array((row_count, n_features))  # the constructor would scan and copy the arrays
        X.data = self.values.ravel() if self.values.size else np.broadcast_to(1.0, size)
        X.indices = self.indices.ravel().astype(index_dtype, copy=False)
        X.indptr = np.arange(0, size + 1, entry_count, dtype=index_dtype)
        return X
