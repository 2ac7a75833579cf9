"""Encodes any kind of table under a fixed schema."""

from collections.abc import Sequence
from typing import Any

from fastlogit._tables.plan import Plan
from fastlogit._tables.records import RecordEncoder


def encode_to_csr(plan: Plan, table: Any) -> Any:
    """Return a canonical CSR array: sorted indices, with no duplicates and no stored zeros."""
    if isinstance(table, Sequence) and not isinstance(table, str):
        rows = RecordEncoder(plan).encode_all(table)
    else:
        # Only now, as a server of records needs no PyArrow.
        from fastlogit._tables import columns, conversion

        rows = columns.encode_table(
            plan, conversion.convert_to_arrow(table, plan.schema.column_names)
        )
    if not plan.has_values:
        rows.indices.sort(axis=1)  # vectorized, and several times as fast as SciPy's sort
    X = rows.to_csr(plan.schema.n_features)
    if not X.data.flags.writeable:
        X.data = X.data.copy()
    X.sum_duplicates()
    X.eliminate_zeros()
    return X
