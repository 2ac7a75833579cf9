"""The command-line options of a run, in a form that can be pickled for a worker process."""

import os
from dataclasses import dataclass
from pathlib import Path

from threadpoolctl import threadpool_limits

QUICK_SCALE = 0.02


@dataclass(frozen=True)
class BenchConfig:
    scale: float  # the fraction of each workload's rows to use
    threads: int
    cache_directory: Path

    @property
    def is_full_size(self) -> bool:
        return self.scale >= 1

    def limit_peer_threads(self) -> None:
        # Child processes and libraries that load later read the environment. JAX reads NPROC.
        for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "NPROC"):
            os.environ[name] = str(self.threads)
        threadpool_limits(self.threads)
