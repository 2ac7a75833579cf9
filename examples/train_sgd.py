"""Train LogisticSGD on a LIBSVM file or a generated click log, and report speed and loss."""

import argparse
import time

import numpy as np
import scipy.sparse as sp

import fastlogit as fl


def make_click_log(n_rows: int) -> tuple[sp.csr_array, np.ndarray]:
    """Impressions with 20 one-hot fields of long-tailed ids, hashed into 2**20 columns."""
    rng = np.random.default_rng(0)
    n_columns = 2**20
    sizes = np.geomspace(4, 100_000, 20).astype(int)
    columns = np.empty((n_rows, sizes.size), np.int32)
    for field, size in enumerate(sizes):
        ids = (size ** rng.random(n_rows)).astype(int)
        columns[:, field] = rng.integers(n_columns, size=size)[ids]
    indptr = np.arange(0, columns.size + 1, sizes.size, dtype=np.int32)
    X = sp.csr_array((np.ones(columns.size), columns.ravel(), indptr), (n_rows, n_columns))
    z = X @ rng.normal(scale=0.4, size=n_columns)
    return X, rng.random(n_rows) < fl.sigmoid(z - z.mean() - 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", nargs="?", help="LIBSVM text, which may be compressed")
    parser.add_argument("--rows", type=int, default=1_000_000, help="of the generated click log")
    arguments = parser.parse_args()
    try:
        X, y = fl.load_libsvm(arguments.file) if arguments.file else make_click_log(arguments.rows)
        print(f"data: {X.shape[0]:,} rows, {X.shape[1]:,} columns, {X.nnz:,} non-zeros", flush=True)
        train_and_report(X, y)
    except (OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")


def train_and_report(X: sp.csr_array, y: np.ndarray) -> None:
    order = np.random.default_rng(0).permutation(y.size)
    training, held_out = np.split(order, [y.size * 9 // 10])
    validation_data = X[held_out], y[held_out]
    X = X[training]
    y = y[training]

    # The first fit in a process loads or compiles the kernels, so it is not timed.
    fl.LogisticSGD(random_state=0).fit(X, y, validation_data=validation_data)

    start = time.perf_counter()
    model = fl.LogisticSGD(random_state=0, verbose=1).fit(X, y, validation_data=validation_data)
    seconds = time.perf_counter() - start

    print("backend: {backend} ({instruction_set}), threads: {threads}".format(**fl.runtime_info()))
    print(f"speed: {model.n_iter_ * y.size / seconds:,.0f} rows a second, {model.n_iter_} epochs")
    print(f"held-out loss: {min(model.validation_history_):.4f}")


if __name__ == "__main__":
    main()
