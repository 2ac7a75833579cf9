"""Pins tasks to workers, in a way that survives the loss of every worker."""

from typing import Any

from distributed import SchedulerPlugin

_PIN_ANNOTATION = "fastlogit_pinned"


def make_pin_annotations(address: str) -> dict[str, Any]:
    return {"workers": [address], "allow_other_workers": True, _PIN_ANNOTATION: True}


class UnpinPlugin(SchedulerPlugin):
    """Unpins a task when the cluster has no worker to run it.

    The scheduler offers such a task only to a new worker that matches its restriction, even with
    `allow_other_workers`, and a restarted worker has a new address.
    """

    name = "fastlogit-unpin"
    idempotent = True

    async def start(self, scheduler: Any) -> None:
        self._scheduler = scheduler

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        if finish == "no-worker":
            task = self._scheduler.tasks[key]
            if task.annotations and task.annotations.get(_PIN_ANNOTATION):
                task.worker_restrictions = None
