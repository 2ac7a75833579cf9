"""Starts a Dask cluster on this host, distributes data to it, and counts its network traffic."""

import itertools
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

from bench.workloads import Matrix

BLOCKS_PER_WORKER = 2  # on two workers, about Dask's default 128 MiB of `ctr` or `dense`


@contextmanager
def start_cluster(worker_count: int) -> Iterator[Client]:
    """Each worker is a process with one thread."""
    variables = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")
    with (
        LocalCluster(
            n_workers=worker_count,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},  # for its HTTP health routes
            env=variables,
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def scatter_rows(client: Client, array: Matrix) -> da.Array:
    """Return a Dask array of equal blocks that are in the workers' memory."""
    addresses = sorted(client.nthreads()) * BLOCKS_PER_WORKER
    bounds = np.arange(len(addresses) + 1) * array.shape[0] // len(addresses)
    name = f"bench-{uuid.uuid4().hex}"
    futures = {}
    for index, (start, stop) in enumerate(itertools.pairwise(bounds)):
        key = (name, index, *[0] * (array.ndim - 1))
        futures |= client.scatter({key: array[start:stop]}, workers=addresses[index], direct=True)
    chunks = (tuple(np.diff(bounds).tolist()), *((length,) for length in array.shape[1:]))
    return da.Array(futures, name, chunks, meta=array[:0])


def wait_until_idle(client: Client) -> None:
    """A running task continues after its future is released."""
    while any(client.run(lambda dask_worker: dask_worker.state.executing_count).values()):
        time.sleep(0.1)


def _count_socket_bytes() -> list[int]:
    """Return the bytes that this process has received and sent since the first call."""
    from tornado.iostream import IOStream

    def add_counter(method: Callable, index: int) -> Callable:
        def call_and_count(stream: IOStream, buffer: memoryview) -> int | None:
            byte_count = method(stream, buffer)
            IOStream.byte_counts[index] += byte_count or 0
            return byte_count

        return call_and_count

    if not hasattr(IOStream, "byte_counts"):
        IOStream.byte_counts = [0, 0]
        IOStream.read_from_fd = add_counter(IOStream.read_from_fd, 0)
        IOStream.write_to_fd = add_counter(IOStream.write_to_fd, 1)
    return IOStream.byte_counts


def count_traffic(client: Client) -> np.ndarray:
    """Return the cumulative tasks, bytes received and bytes sent, as means over the workers."""
    task_count = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.n_tasks)
    byte_counts = list(client.run(_count_socket_bytes).values())
    return np.r_[task_count, np.sum(byte_counts, axis=0)] / len(byte_counts)
