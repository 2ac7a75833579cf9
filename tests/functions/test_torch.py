import copy
import tracemalloc

import numpy as np
import pytest

import fastlogit as fl

torch = pytest.importorskip("torch")

from torch.autograd import forward_ad, gradcheck, gradgradcheck  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402
from torch.nn.functional import binary_cross_entropy_with_logits as reference_loss  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from fastlogit.torch import LogisticLoss, logistic_loss  # noqa: E402

REDUCTIONS = ["mean", "sum", "none"]
WEIGHT_NAMES = [(), ("weight",), ("pos_weight",), ("weight", "pos_weight")]


def make_problem(names=(), dtype=torch.float64, n_rows=4):
    """Soft targets, a weight of either sign for each row, and a pos_weight for each column."""
    rng = np.random.default_rng(0)
    arrays = 3 * rng.normal(size=(n_rows, 3)), rng.uniform(0.1, 0.9, (n_rows, 3))
    weights = {"weight": np.linspace(-1, 2, n_rows)[:, None], "pos_weight": [0, 0.5, 4]}
    z, y = (torch.tensor(array, dtype=dtype, requires_grad=True) for array in arrays)
    return z, y, {name: torch.tensor(weights[name], dtype=dtype) for name in names}


def compute_loss_and_gradients(function, z, y, **options):
    """The loss and its gradients, under an upstream gradient that varies."""
    loss = function(z, y, **options)
    upstream = torch.linspace(-2, 1, loss.numel(), dtype=loss.dtype).reshape(loss.shape)
    return loss, *torch.autograd.grad(loss, [t for t in (z, y) if t.requires_grad], upstream)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_matches_pytorch(backend, reduction, dtype):
    for names in WEIGHT_NAMES:
        z, soft, options = make_problem(names, dtype, n_rows=100)
        for y in (soft, soft.detach().round()):
            actual = compute_loss_and_gradients(logistic_loss, z, y, reduction=reduction, **options)
            assert "fastlogit" in actual[0].grad_fn.name().lower()
            assert_close(
                actual,
                compute_loss_and_gradients(reference_loss, z, y, reduction=reduction, **options),
            )


@pytest.mark.parametrize("names", WEIGHT_NAMES)
@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.slow
def test_first_and_second_derivatives(reduction, names):
    z, y, options = make_problem(names)

    def compute_loss(z, y):
        return logistic_loss(z, y, reduction=reduction, **options)

    assert gradcheck(compute_loss, (z, y), check_forward_ad=True, check_batched_grad=True)
    assert gradgradcheck(compute_loss, (z, y))


def test_tails_and_special_values(backend):
    z = torch.tensor([40, -800, np.inf, -np.inf, np.inf, np.nan], dtype=float, requires_grad=True)
    loss = logistic_loss(z, torch.tensor([1, 1, 1, 0, 0.25, 1]).double(), reduction="none")
    loss.sum().backward()
    tail = 4.248354255291589e-18
    np.testing.assert_allclose(loss.detach(), [tail, 800, 0, 0, np.inf, np.nan], rtol=1e-15)
    np.testing.assert_allclose(z.grad, [-tail, -1, 0, 0, 0.75, np.nan], rtol=1e-15)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_label_dtypes_and_conventions(dtype):
    z, y, options = make_problem(["pos_weight"], dtype)
    y = y.detach().round()

    def compute_derivatives(labels):
        loss = logistic_loss(z, labels, **options)
        (grad,) = torch.autograd.grad(loss, z, create_graph=True)
        return loss, grad, *torch.autograd.grad(grad.sum(), z)

    for labels in (y.bool(), y.long(), y.byte(), 2 * y - 1, 2 * y.int() - 1):
        assert_close(compute_derivatives(labels), compute_derivatives(y))


@pytest.mark.parametrize("names", [(), ("pos_weight",)])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_targets_outside_the_range_by_rounding_are_clamped(reduction, names):
    z, y, options = make_problem(names, torch.float32)
    y = y.detach()
    y[0] = torch.tensor([1 + 2**-22, -(2**-23), 1])
    pair = (
        compute_loss_and_gradients(function, z, y, reduction=reduction, **options)
        for function in (logistic_loss, reference_loss)
    )
    assert_close(*pair)
    assert y.max() > 1


def test_strided_scalar_and_empty_tensors():
    z, y, _ = make_problem()
    for select in (lambda t: t.T, lambda t: t[::2, 1], lambda t: t[0, 0], lambda t: t[:0]):
        for reduction in REDUCTIONS:
            options = {"reduction": reduction, "pos_weight": torch.tensor(2)}
            pair = (
                compute_loss_and_gradients(function, select(z), select(y), **options)
                for function in (logistic_loss, reference_loss)
            )
            assert_close(*pair, equal_nan=True)


def test_tensors_are_neither_copied_nor_changed():
    z = torch.zeros(10**6, requires_grad=True)
    y = torch.ones(10**6)
    weight = torch.ones(10**6)
    logistic_loss(z, y, weight).backward()  # loads the backend
    tracemalloc.start()
    loss = logistic_loss(z, y, weight)
    forward_peak = tracemalloc.get_traced_memory()[1]
    loss.backward()
    backward_peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    if fl.runtime_info()["backend"] != "numpy":
        assert max(forward_peak, backward_peak) < 1.1 * z.nbytes  # the gradient alone
    assert not z.any() and y.all() and y.untyped_storage().resizable()
    assert_close(z.grad, torch.full_like(z, -1e-6), rtol=1e-6, atol=0)


@pytest.mark.filterwarnings("ignore:size_average and reduce")
def test_unsupported_input_falls_back_to_pytorch():
    z, y, _ = make_problem()
    z = z.detach()
    y = y.detach()
    for arguments in [(z.half(), y.half()), (z.float(), y), (z, y, None, False)]:
        assert_close(logistic_loss(*arguments), reference_loss(*arguments), rtol=0, atol=0)
    assert logistic_loss(z.to("meta"), y.to("meta")).is_meta
    per_row = (
        torch.vmap(torch.func.grad(function))(z, y) for function in (logistic_loss, reference_loss)
    )
    assert_close(*per_row)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(z, y)
        assert_close(
            *(
                forward_ad.unpack_dual(function(dual, y)).tangent
                for function in (logistic_loss, reference_loss)
            )
        )


def test_works_without_autograd_and_under_autocast():
    z, y, _ = make_problem(dtype=torch.float32)
    for mode in (torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")):
        with mode():
            assert_close(logistic_loss(z, y), reference_loss(z, y))


def test_module_loads_a_pytorch_state_dict():
    z, y, options = make_problem(["weight", "pos_weight"])
    original = torch.nn.BCEWithLogitsLoss(reduction="sum", **options)
    module = LogisticLoss(reduction="sum", **{k: torch.ones_like(v) for k, v in options.items()})
    module.load_state_dict(original.state_dict())
    assert_close(
        compute_loss_and_gradients(copy.deepcopy(module), z, y),
        compute_loss_and_gradients(original, z, y),
    )


@pytest.mark.slow
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_compiles_to_one_graph(reduction):
    graphs = []

    def record_graph(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    module = LogisticLoss(reduction=reduction, **make_problem(["pos_weight"])[2])
    compiled = torch.compile(module, backend=record_graph, fullgraph=True)
    for n_rows in (4, 7, 9):
        z, y, _ = make_problem(n_rows=n_rows)
        assert_close(
            compute_loss_and_gradients(compiled, z, y), compute_loss_and_gradients(module, z, y)
        )
    assert len(graphs) == 2 and all("fastlogit.loss" in code for code in graphs)
    torch.library.opcheck(torch.ops.fastlogit.loss, (z.T, y.T, None, None, reduction))


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"pre_dispatch": True}, {"tracing_mode": "symbolic"}])
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_make_fx_graph_depends_on_its_inputs(reduction, options):
    def compute_loss(z, y):
        return logistic_loss(z, y, reduction=reduction)

    def compute_loss_and_gradient(z, y):
        return compute_loss_and_gradients(compute_loss, z, y)

    z, y, _ = make_problem()
    y = y.detach()
    for function in (compute_loss, compute_loss_and_gradient):
        graph = make_fx(function, **options)(z, y)
        assert_close(graph(z + 1, y / 2), function(z + 1, y / 2))


def test_make_fx_traces_the_backward_pass_of_an_eager_loss():
    z, y, _ = make_problem()
    loss = logistic_loss(z, y.detach())
    graph = make_fx(lambda upstream: torch.autograd.grad(loss, z, upstream))(
        torch.ones(()).double()
    )
    upstream = torch.tensor(3.0).double()
    assert_close(graph(upstream), torch.autograd.grad(reference_loss(z, y), z, upstream))


@pytest.mark.parametrize(
    "target, options, error, message",
    [
        ([0, 2], {}, ValueError, r"\[1\] = 2"),
        ([0, 2], {"pos_weight": torch.tensor(0)}, ValueError, r"\[1\] = 2"),
        ([0, 1.001], {}, ValueError, r"\[1\] = 1.001"),
        ([0, -1], {}, ValueError, "mixes labels"),
        ([[0], [1]], {}, ValueError, "input's shape"),
        ([0, 1], {"reduction": "max"}, ValueError, "reduction"),
        ([0, 1], {"pos_weight": torch.tensor([1, -1])}, ValueError, r"pos_weight\[1\] = -1"),
        ([0, 1], {"weight": torch.ones(3)}, RuntimeError, "must match"),
        ([0, 1], {"weight": 2.0}, TypeError, "weight"),
    ],
)
def test_invalid_input_is_named(target, options, error, message):
    with pytest.raises(error, match=message):
        logistic_loss(torch.zeros(2), torch.tensor(target), **options)
