"""A child process must not wait for a lock that another thread held during the fork."""

import os

import pytest


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    "module, lock",
    [("_functions.continuous", "_warning_filters.lock"), ("_dask.schedulers", "_dask_config.lock")],
)
def test_lock_is_free_in_a_forked_child(run_python, module, lock):
    if "dask" in module:
        pytest.importorskip("dask")
    output = run_python(f"""
        import os, threading
        import fastlogit.{module} as module

        holder = threading.Thread(target=module.{lock}.acquire)
        holder.start()
        holder.join()
        if not os.fork():
            os._exit(0 if module.{lock}.acquire(blocking=False) else 1)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
    """)
    assert output == "0\n"
