"""Data and clusters for the tests of Dask collections."""

import contextlib
import itertools
import uuid

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from distributed import Client, LocalCluster
from scipy.special import expit

import fastlogit as fl
from support.datasets import make_classification

TIMEOUT_SECONDS = 180
FEATURES = ["a", "b"]


def make_problem(n_rows=600, n_columns=6, sparse=False, n_classes=2):
    """Dense columns are not centered, and sparse rows have up to 8 entries on average."""
    density = min(0.5, 8 / n_columns) if sparse else None
    X, y = make_classification(n_rows, n_columns, n_classes=n_classes, density=density)
    return (X if sparse else X + np.cos(np.arange(n_columns))), y


def stack_blocks(blocks):
    """Return a Dask array of exactly these blocks, even if they are empty or mismatched."""
    name = f"blocks-{uuid.uuid4().hex}"
    row_shape = blocks[0].shape[1:]
    graph = {(name, index, *[0] * len(row_shape)): block for index, block in enumerate(blocks)}
    chunks = (tuple(block.shape[0] for block in blocks), *((size,) for size in row_shape))
    return da.Array(graph, name, chunks, meta=blocks[0][:0])


def split_rows(array, sections=4):
    """`sections` is a number of equal blocks or a list of row indices, as in `np.split`."""
    n_rows = array.shape[0]
    if isinstance(sections, int):
        bounds = np.arange(sections + 1) * n_rows // sections
    else:
        bounds = [0, *sections, n_rows]
    return stack_blocks([array[start:stop] for start, stop in itertools.pairwise(bounds)])


def assert_same_model(model, expected, tolerance=1e-7):
    np.testing.assert_array_equal(model.classes_, expected.classes_, strict=True)
    np.testing.assert_allclose(model.coef_, expected.coef_, rtol=0, atol=tolerance)
    np.testing.assert_allclose(model.intercept_, expected.intercept_, rtol=0, atol=tolerance)


def make_events(row_count=400):
    rng = np.random.default_rng(0)
    events = pd.DataFrame(rng.normal(size=(row_count, 3)), columns=["a", "b", "offset"])
    return events.assign(
        user=rng.integers(40, size=row_count),
        weight=rng.uniform(0.5, 2, row_count),
        y=rng.random(row_count) < expit(3 * events["a"]),
    )


def make_clicks(row_count=800):
    """A raw table, with text and missing values."""
    rng = np.random.default_rng(0)
    sites = rng.integers(10, size=row_count)
    price = np.where(rng.random(row_count) < 0.1, np.nan, rng.lognormal(size=row_count))
    click = rng.random(row_count) < expit(np.cos(sites) * 2 - (price > 1))
    return pd.DataFrame({"site": [f"site{k}" for k in sites], "price": price, "click": click})


def make_users(partition_count=3):
    users = pd.DataFrame({"user": np.arange(40), "age": np.cos(np.arange(40))})
    return dd.from_pandas(users, npartitions=partition_count)


# Each reorders the rows of `make_events()`, and keeps all of them.
REORDERINGS = {
    "merge": lambda frame: frame.merge(make_users(), broadcast=False),
    "sort": lambda frame: frame.sort_values("user"),
    "set_index": lambda frame: frame.set_index("user"),
    "shuffle": lambda frame: frame.shuffle("user"),
}


def assert_rows_paired(X, y, events):
    """The loss does not depend on the order of the rows, but does on their pairing."""
    w = np.array([3.0, -1.0])
    expected = fl.loss_and_grad(w, events[FEATURES], events["y"])[0]
    np.testing.assert_allclose(fl.Objective(X, y).loss(w), expected, rtol=1e-12)


@contextlib.contextmanager
def start_cluster(n_workers, threads=1, processes=False):
    """Workers in this process still serialize all messages, since they communicate over TCP."""
    timeouts = {
        "distributed.comm.timeouts.tcp": TIMEOUT_SECONDS,
        "distributed.scheduler.worker-ttl": None,
    }
    with (
        dask.config.set(timeouts),
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=threads,
            processes=processes,
            protocol="tcp://",
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # for its HTTP health routes
        ) as cluster,
        Client(cluster, timeout=TIMEOUT_SECONDS) as client,
    ):
        yield client
