"""Fits on `distributed` clusters, which these tests start on the loopback interface."""

import os
import signal
import time
from collections import Counter
from concurrent.futures import CancelledError
from types import MethodType

import numpy as np
import pytest

pytest.importorskip("distributed")
pytest.importorskip("dask.dataframe")
import dask
import dask.array as da
import dask.dataframe as dd
import distributed
from support.on_dask import (
    FEATURES,
    REORDERINGS,
    TIMEOUT_SECONDS,
    assert_rows_paired,
    assert_same_model,
    make_clicks,
    make_events,
    make_problem,
    make_users,
    split_rows,
    start_cluster,
)

import fastlogit as fl
from fastlogit._dask.bitmap_vector import BitmapVector
from fastlogit._dask.dataset import DistributedDataset

pytestmark = pytest.mark.slow


@pytest.fixture
def client():
    with start_cluster(2) as client:
        yield client


def count_transfers(client):
    """Count the results that workers have fetched from each other since the last call, by kind."""

    def pop_fetched_keys(dask_worker):
        keys = [key for entry in dask_worker.transfer_incoming_log for key in entry["keys"]]
        dask_worker.transfer_incoming_log.clear()
        return keys

    keys = (key for keys in client.run(pop_fetched_keys).values() for key in keys)
    return Counter(key[0].rpartition("-")[0] for key in keys)


def get_task_states(client):
    return client.run_on_scheduler(
        lambda dask_scheduler: {task.state for task in dask_scheduler.tasks.values()}
    )


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def intercept_submissions(client, hooks):
    """Replace graph submission number i with `hooks[i](submit)`, which must call `submit()`.

    Return a list that receives the set of pinned worker addresses of each submission.
    """
    original_get = client.get
    pinned_addresses = []

    def get_with_hooks(_, graph, keys, **options):
        get_workers = graph.layers["fastlogit"].annotations["workers"]
        hook = hooks.get(len(pinned_addresses), lambda submit: submit())
        pinned_addresses.append({address for key in graph for address in get_workers(key) or ()})
        return hook(lambda: original_get(graph, keys, **options))

    client.get = MethodType(get_with_hooks, client)
    return pinned_addresses


def add_workers(client, count):
    expected_count = len(client.nthreads()) + count
    client.cluster.scale(len(client.cluster.worker_spec) + count)
    wait_until(lambda: len(client.nthreads()) == expected_count)


def remove_all_workers(client):
    client.cluster.scale(0)
    wait_until(lambda: not client.nthreads() and not client.cluster.workers)


@pytest.mark.parametrize("sparse, n_classes", [(False, 2), (True, 3)])
def test_fit_is_reproducible_and_transfers_no_rows(client, sparse, n_classes):
    X, y = make_problem(sparse=sparse, n_classes=n_classes)
    y = np.array(["a", "b", "c"])[y]
    lazy_X = split_rows(X, 5) * 1.0
    options = {"tol": 1e-14, "class_weight": "balanced"}
    model = fl.LogisticRegression(**options).fit(lazy_X, split_rows(y, 5))
    assert not count_transfers(client)
    assert_same_model(model, fl.LogisticRegression(**options).fit(X, y), 1e-6)
    assert_same_model(model, fl.LogisticRegression(**options).fit(lazy_X, y), 0)
    np.testing.assert_allclose(model.predict_proba(lazy_X).compute(), model.predict_proba(X))
    assert model.score(lazy_X, y) == pytest.approx(model.score(X, y))
    wait_until(lambda: not get_task_states(client))  # the fits have released all their tasks


def test_persisted_blocks_move_only_from_an_overloaded_worker(client):
    X, y = make_problem()
    first, second = client.nthreads()
    for addresses, expected_transfers in [([first, first, second, second], 0), ([second] * 4, 2)]:
        futures = [
            client.submit(np.copy, block, workers=address, pure=False)
            for block, address in zip(np.split(X, 4), addresses, strict=True)
        ]
        lazy_X = da.concatenate([da.from_delayed(future, (150, 6), float) for future in futures])
        lazy_X = lazy_X.persist()
        distributed.wait(lazy_X, TIMEOUT_SECONDS)
        count_transfers(client)
        loss = fl.Objective(lazy_X, y).loss(np.ones(6))
        assert loss == pytest.approx(fl.loss_and_grad(np.ones(6), X, y)[0])
        assert count_transfers(client).total() == expected_transfers


def test_fit_inside_a_task(client):
    def fit_on_dask(X, y):
        return fl.LogisticRegression().fit(da.from_array(X, (150, -1)) + 0, y)

    X, y = make_problem()
    model = client.submit(fit_on_dask, X, y).result(TIMEOUT_SECONDS)
    assert_same_model(model, fl.LogisticRegression().fit(X, y))


@pytest.mark.filterwarnings("error:Sending large graph")
def test_wide_model_does_not_trigger_the_large_graph_warning(client):
    X, y = make_problem(n_columns=2**21, sparse=True)
    w = np.linspace(1, 2, 2**21)
    _, gradient = fl.Objective(split_rows(X, 2), y)(w)
    assert np.abs(gradient - fl.loss_and_grad(w, X, y)[1]).max() < 1e-14


def test_errors_in_tasks_reach_the_caller(client):
    X, y = make_problem()
    X[310, 2] = np.inf
    with pytest.raises(ValueError, match=r"in block 2 of X.*X\[10, 2\] = inf"):
        fl.LogisticRegression().fit(split_rows(X), y)
    with pytest.raises(ZeroDivisionError):
        fl.Objective(split_rows(X).map_blocks(lambda block: 1 / 0, meta=X[:0]), y)


def test_fit_from_libsvm_files(client, tmp_path):
    paths = [tmp_path / f"{day}.svm" for day in range(3)]
    for day, path in enumerate(paths):
        path.write_text("".join(f"{k % 3 // 2} {k % 5}:1 {day + 5}:{k / 9}\n" for k in range(50)))
    model = fl.LogisticRegression().fit(*fl.load_libsvm_dask(paths, block_bytes=600))
    assert_same_model(model, fl.LogisticRegression().fit(*fl.load_libsvm(paths)))


@pytest.mark.parametrize("l1_ratio", [0.0, 1.0])
def test_fit_survives_the_loss_of_one_worker(client, l1_ratio):
    X, y = make_problem(600, 900, sparse=True)
    options = {"l1_ratio": l1_ratio, "tol": 1e-10}
    lost_worker = client.cluster.workers[0]

    def close_worker(submit):
        client.sync(lost_worker.close)  # unlike scaling down, this does not save its data
        wait_until(lambda: lost_worker.address not in client.nthreads())
        return submit()

    def add_worker(submit):
        add_workers(client, 1)
        return submit()

    lazy_X = split_rows(X).persist()
    pinned_addresses = intercept_submissions(client, {8: close_worker, 11: add_worker})
    model = fl.LogisticRegression(**options).fit(lazy_X, split_rows(y))
    assert lost_worker.address in pinned_addresses[8]
    assert pinned_addresses[-1] == set(client.nthreads()), "the new worker has no blocks"
    expected = fl.LogisticRegression(**options).fit(X, y)
    assert_same_model(model, expected, 1e-3)
    assert abs(model.n_iter_ - expected.n_iter_) <= 0.2 * expected.n_iter_ + 1


def test_fit_survives_a_worker_process_that_is_killed_during_a_round():
    X, y = make_problem()
    with start_cluster(1, processes=True) as client:
        ((address, pid),) = client.run(os.getpid).items()

        def kill_worker(submit):
            os.kill(pid, signal.SIGSTOP)  # so that it cannot finish the round
            try:
                futures = submit()
                wait_until(lambda: futures[0].key in client.processing()[address])
            finally:
                os.kill(pid, signal.SIGKILL)
            distributed.wait(futures, TIMEOUT_SECONDS)  # the nanny restarts the process
            return futures

        intercept_submissions(client, {5: kill_worker})
        model = fl.LogisticRegression(tol=1e-14).fit(split_rows(X), y)
        assert address not in client.nthreads()
    assert_same_model(model, fl.LogisticRegression(tol=1e-14).fit(X, y), 1e-6)


@pytest.mark.parametrize("submission_index, is_merged", [(0, True), (5, True), (5, False)], ids=str)
def test_fit_survives_the_replacement_of_all_workers(client, submission_index, is_merged):
    events = make_events()
    frame = dd.from_pandas(events, npartitions=4)
    if is_merged:
        frame = REORDERINGS["merge"](frame)

    def submit_without_workers(submit):
        remove_all_workers(client)
        futures = submit()
        wait_until(lambda: get_task_states(client) & {"no-worker", "queued"})
        add_workers(client, 2)
        distributed.wait(futures, TIMEOUT_SECONDS)
        return futures

    pinned_addresses = intercept_submissions(client, {submission_index: submit_without_workers})
    model = fl.LogisticRegression(tol=1e-14).fit(frame[FEATURES], frame["y"])
    expected = fl.LogisticRegression(tol=1e-14).fit(events[FEATURES], events["y"])
    assert_same_model(model, expected, 1e-5)
    assert pinned_addresses[0].isdisjoint(client.nthreads())
    assert pinned_addresses[-1] == set(client.nthreads())


SGD_OPTIONS = {"alpha": 1e-3, "tol": None, "max_iter": 4, "random_state": 0}


@pytest.mark.parametrize("memory_fraction", [0.3, 0], ids=["resident", "streamed"])
def test_sgd_is_bitwise_identical_after_the_loss_of_workers(client, memory_fraction):
    """A row that was dropped or counted twice would change the result."""
    X, y = make_problem(600, 900, sparse=True)
    lost_worker = client.cluster.workers[0]

    def fit():
        with dask.config.set({"fastlogit.memory-fraction": memory_fraction}):
            return fl.LogisticSGD(**SGD_OPTIONS).fit(split_rows(X) * 1.0, split_rows(y))

    def close_worker_during_round(submit):
        futures = submit()
        client.sync(lost_worker.close)
        return futures

    def replace_all_workers(submit):
        remove_all_workers(client)
        futures = submit()
        add_workers(client, 2)
        return futures

    expected = fit()
    assert not count_transfers(client)
    hooks = {6: close_worker_during_round, 9: replace_all_workers}
    pinned_addresses = intercept_submissions(client, hooks)
    assert_same_model(fit(), expected, 0)
    assert pinned_addresses[0].isdisjoint(client.nthreads())
    assert pinned_addresses[-1] == set(client.nthreads())


def test_interrupted_sgd_frees_the_workers(client):
    frame = dd.from_pandas(make_clicks(), npartitions=4)
    X = fl.TableEncoder(256, drop=["click"]).fit_transform(frame)

    def interrupt(submit):
        distributed.wait(submit(), TIMEOUT_SECONDS)
        raise KeyboardInterrupt

    def count_results():
        return sum(map(len, client.has_what().values()))

    intercept_submissions(client, {7: interrupt})
    model = fl.LogisticSGD(**SGD_OPTIONS)
    with pytest.raises(KeyboardInterrupt) as caught:  # which keeps the fit's frames alive
        model.fit(X, frame["click"], validation_data=(X, frame["click"]))
    wait_until(lambda: not count_results())
    assert caught.tb is not None
    assert not hasattr(model, "classes_")


def test_objective_survives_new_workers_but_not_a_scheduler_restart(client):
    X, y = make_problem()
    objective = fl.Objective(split_rows(X), y)
    expected = objective.loss(np.ones(6))
    remove_all_workers(client)
    add_workers(client, 1)
    wait_until(lambda: "no-worker" not in get_task_states(client))
    assert objective.loss(np.ones(6)) == expected
    remove_all_workers(client)  # so that the restart has no worker to wait for
    client.restart(timeout=TIMEOUT_SECONDS, wait_for_workers=False)
    with pytest.raises(CancelledError, match="Client.restart"):
        objective.loss(np.ones(6))


@pytest.mark.parametrize("scope", ["array", "call"])
def test_annotations_are_preserved(client, scope):
    worker = client.cluster.workers[1]
    client.sync(worker.set_resources, disk=1)
    address = worker.address
    X, y = make_problem()
    expected = fl.Objective(X, y).loss(np.ones(6))

    def assert_loss_is_correct(read_block, **annotations):
        with dask.annotate(**annotations if scope == "array" else {}):
            lazy_X = split_rows(X).map_blocks(read_block, meta=X[:0])
        with dask.annotate(**annotations if scope == "call" else {}):
            assert fl.Objective(lazy_X + 0, y).loss(np.ones(6)) == pytest.approx(expected)

    def fail_first_attempt(block, block_id=None):
        failed_blocks = vars(distributed.get_worker()).setdefault("failed_blocks", set())
        if block_id not in failed_blocks:
            failed_blocks.add(block_id)
            raise OSError("transient read error")
        return block

    def require_worker(block):
        assert distributed.get_worker().address == address
        return block

    assert_loss_is_correct(fail_first_attempt, retries=2)
    assert_loss_is_correct(require_worker, workers=address)
    assert_loss_is_correct(require_worker, resources={"disk": 1})


def test_rows_stay_paired_after_peer_to_peer_shuffles(client):
    events = make_events()
    for reorder in REORDERINGS.values():
        frame = reorder(dd.from_pandas(events, npartitions=3))
        assert_rows_paired(frame[FEATURES], frame["y"], events)
        # Unlike a disk shuffle, it gives separate conversions the same order.
        assert_rows_paired(frame[FEATURES].to_dask_array(), frame["y"], events)


def test_dataframe_from_parquet_to_predictions(client, tmp_path):
    events = make_events()
    dd.from_pandas(events, npartitions=4).to_parquet(tmp_path)
    frame = dd.read_parquet(tmp_path)
    count_transfers(client)
    model = fl.LogisticRegression().fit(frame[FEATURES], frame["y"], frame["weight"])
    assert not count_transfers(client)
    assert list(model.feature_names_in_) == FEATURES
    expected = model.predict_proba(events[FEATURES])
    np.testing.assert_allclose(model.predict_proba(frame[FEATURES]).compute(), expected)
    merged = frame.merge(make_users(), broadcast=False)
    expected = model.score(events[FEATURES], events["y"])
    assert model.score(merged[FEATURES], merged["y"]) == pytest.approx(expected)


def test_lineage_of_persisted_arrays_comes_from_the_scheduler(client):
    def persist_arrays(frame):
        return dask.persist(frame[FEATURES].to_dask_array(), frame["y"].to_dask_array())

    events = make_events()
    frame = dd.from_pandas(events, npartitions=4)
    assert_rows_paired(*persist_arrays(frame), events)
    shuffled = frame.shuffle("user", shuffle_method="disk")
    with pytest.raises(ValueError, match="X and y may have different row orders"):
        fl.Objective(*persist_arrays(shuffled))
    with pytest.raises(ValueError, match="X and y may have different row orders"):
        fl.Objective(shuffled[FEATURES].persist(), shuffled["y"].persist())
    assert_rows_paired(*persist_arrays(shuffled.persist()), events)


def test_reduction_tree_over_multithreaded_workers():
    def multiply_gram(block, w):
        X = block.data.X
        return X.T @ (X @ w), [block.name.split()[1]], [fl.get_config()]

    X, y = make_problem(1170, 20_000, sparse=True)
    w = np.linspace(1, 2, 20_000)
    with start_cluster(6, threads=2) as client, fl.config_context("numpy", threads=8):
        dataset = DistributedDataset(split_rows(X, 9), y, None, None)
        product, block_order, configs = dataset.map_reduce(multiply_gram, BitmapVector(w))
        transfers = count_transfers(client)
        _, gradient = fl.Objective(split_rows(X, 9), y)(w)
    np.testing.assert_allclose(product, X.T @ (X @ w), atol=1e-12)
    np.testing.assert_allclose(gradient, fl.loss_and_grad(w, X, y)[1], atol=1e-14)
    assert "".join(block_order) == "061728345"
    # Tasks use the caller's backend, and share the threads of their worker.
    assert configs == [{"backend": "numpy", "threads": count} for count in [1] * 6 + [2] * 3]
    # Two workers communicate with the client. Each other one receives and returns one vector.
    assert transfers.pop("fastlogit-broadcast_task") == transfers.total() == 4
    assert set(transfers) == {"fastlogit-map_blocks", "fastlogit-reduce_results"}
