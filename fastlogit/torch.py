"""Drop-in replacements for PyTorch's `binary_cross_entropy_with_logits` and `BCEWithLogitsLoss`.

The kernels run inside two custom operators, which tracers keep in their graphs. In eager mode, the
forward pass also computes the gradient, at little extra cost, and the backward pass returns it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from fastlogit._backends.contract import ABSENT, INVALID_WEIGHT
from fastlogit._config import RuntimeConfig, get_active_config
from fastlogit._functions.logistic import REDUCTIONS
from fastlogit._threads import ROW_WORK
from fastlogit._validation import checks
from fastlogit._validation.scalars import check_choice

try:
    import torch
    from torch import Tensor
    from torch.autograd.forward_ad import unpack_dual
    from torch.nn import functional
    from torch.utils._python_dispatch import is_in_torch_dispatch_mode
except ModuleNotFoundError as error:
    error.add_note("fastlogit.torch needs PyTorch: pip install torch")
    raise

__all__ = ["LogisticLoss", "logistic_loss"]

# Many times the rounding error of float32, in which even float64 targets are often computed.
_TARGET_TOLERANCE = 1e-5
_ARGUMENT_SCHEMA = "Tensor input, Tensor target, Tensor? weight, Tensor? pos_weight, str reduction"
torch.library.define("fastlogit::loss", f"({_ARGUMENT_SCHEMA}) -> Tensor")
torch.library.define("fastlogit::gradient", f"({_ARGUMENT_SCHEMA}, Tensor upstream) -> Tensor")


def _view_as_array(tensor: Tensor) -> np.ndarray:
    # Tensor.numpy() would permanently forbid resizing the caller's tensor.
    return np.from_dlpack(tensor.detach().resolve_neg())


def _get_torch_config() -> RuntimeConfig:
    """Return the active configuration, with the default thread count capped by PyTorch's."""
    config = get_active_config()
    if config.requested_thread_count is None:
        return RuntimeConfig(config.backend, min(config.thread_count, torch.get_num_threads()))
    return config


def _convert_inputs(
    input: Tensor, target: Tensor, pos_weight: Tensor | None, factors: Sequence[Tensor | None]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the labels, the logits, and the product of all weights of each element."""
    y = checks.as_kernel_labels(_view_as_array(target))
    z = checks.as_float_array(_view_as_array(input), "input")
    weights = [_view_as_array(factor) for factor in factors if factor is not None]
    if pos_weight is not None:
        from fastlogit._functions.class_weights import absorb_pos_weight  # imports Numba

        class_weight = _view_as_array(pos_weight)
        is_invalid = ~((class_weight >= 0) & (class_weight < np.inf))
        if is_invalid.any():
            element = checks.format_first_match(class_weight, is_invalid, "pos_weight")
            raise ValueError(f"pos_weight must be finite and not negative, got {element}")
        y, label_weight = absorb_pos_weight(_get_torch_config(), y, class_weight, z.dtype)
        weights.append(label_weight)
    if not weights:
        return y, z, ABSENT
    product = np.broadcast_to(weights[0], z.shape)
    for weight in weights[1:]:
        product = product * weight
    return y, z, checks.as_float_array(product, "weight")


def _clamp_rounding_errors(target: Tensor) -> Tensor | None:
    """Return None unless targets are outside [0, 1] by rounding only, as in a resized mask."""
    if not target.is_floating_point():
        return None
    clamped = target.detach().clamp(0, 1)
    max_excess = (target.detach() - clamped).abs().max()
    return clamped if 0 < max_excess <= _TARGET_TOLERANCE else None


def _run_loss_kernel(
    input: Tensor,
    target: Tensor,
    pos_weight: Tensor | None,
    factors: Sequence[Tensor | None],
    scale: float = 1.0,
    compute_sum: bool = False,
    loss: np.ndarray = ABSENT,
    grad: np.ndarray = ABSENT,
) -> float:
    """Fill `loss` and `grad` with scaled results, and return the unscaled sum of the losses."""
    config = _get_torch_config()
    kernel = config.kernels.evaluate_logistic_loss
    try:
        y, z, weight = _convert_inputs(input, target, pos_weight, factors)
        result = config.run_kernel(
            ROW_WORK * y.size, kernel, y, z, weight, scale, compute_sum, loss, grad, ABSENT
        )
        checks.raise_for_status(result.status & ~INVALID_WEIGHT, y, ABSENT)  # PyTorch allows any
    except ValueError:
        if (clamped := _clamp_rounding_errors(target)) is None:
            raise
        return _run_loss_kernel(input, clamped, pos_weight, factors, scale, compute_sum, loss, grad)
    return result.loss


def _allocate_like(input: Tensor) -> np.ndarray:
    return np.empty(input.shape, checks.FLOAT32 if input.dtype == torch.float32 else checks.FLOAT64)


def _get_reduction_scale(input: Tensor, reduction: str) -> float:
    return 1 / input.numel() if reduction == "mean" else 1.0


@torch.library.impl("fastlogit::loss", "cpu")
def _compute_loss(
    input: Tensor, target: Tensor, weight: Tensor | None, pos_weight: Tensor | None, reduction: str
) -> Tensor:
    if reduction != "none":
        total = _run_loss_kernel(input, target, pos_weight, [weight], compute_sum=True)
        reduced = _get_reduction_scale(input, reduction) * total
        return torch.tensor(reduced, dtype=input.dtype, device=input.device)
    loss = _allocate_like(input)
    _run_loss_kernel(input, target, pos_weight, [weight], loss=loss)
    return torch.from_numpy(loss)


@torch.library.impl("fastlogit::gradient", "cpu")
def _compute_gradient(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    pos_weight: Tensor | None,
    reduction: str,
    upstream: Tensor,
) -> Tensor:
    """Return the gradient of sum(upstream * loss) with respect to the logits."""
    scale = _get_reduction_scale(input, reduction)
    factors = [weight]
    if any(upstream.stride()):
        factors.append(upstream)
    else:  # a scalar, possibly expanded
        scale *= upstream[(0,) * upstream.ndim].item()
    grad = _allocate_like(input)
    _run_loss_kernel(input, target, pos_weight, factors, scale, grad=grad)
    return torch.from_numpy(grad)


@torch.library.register_fake("fastlogit::loss")
def _make_fake_loss(
    input: Tensor, target: Tensor, weight: Any, pos_weight: Any, reduction: str
) -> Tensor:
    return input.new_empty(input.shape if reduction == "none" else ())


@torch.library.register_fake("fastlogit::gradient")
def _make_fake_gradient(input: Tensor, *other_arguments: Any) -> Tensor:
    return input.new_empty(input.shape)


def _save_context(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    input, target, weight, pos_weight, ctx.reduction, *upstream = inputs
    ctx.save_for_backward(input, target, weight, pos_weight, *upstream)


def _apply_weights(ctx: Any, input: Tensor, weight: Tensor | None, upstream: Tensor) -> Tensor:
    scaled = upstream / input.numel() if ctx.reduction == "mean" else upstream
    return scaled if weight is None else scaled * weight


def _backpropagate_loss(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
    z, target, weight, pos_weight = ctx.saved_tensors
    grad_input = None
    grad_target = None
    if ctx.needs_input_grad[0]:
        grad_input = torch.ops.fastlogit.gradient(
            z, target, weight, pos_weight, ctx.reduction, upstream
        )
    if ctx.needs_input_grad[1]:
        derivative = -z
        if pos_weight is not None:
            derivative = functional.logsigmoid(-z) - pos_weight * functional.logsigmoid(z)
        grad_target = _apply_weights(ctx, z, weight, upstream) * derivative
    return grad_input, grad_target, None, None, None


def _backpropagate_gradient(ctx: Any, direction: Tensor) -> tuple[Tensor | None, ...]:
    """Uses PyTorch's own operations, so that derivatives of any order follow."""
    z, target, weight, pos_weight, upstream = ctx.saved_tensors
    y = _convert_signed_labels(target).to(z.dtype)
    class_weight = 1 if pos_weight is None else pos_weight
    positive_proba = torch.sigmoid(z)
    negative_proba = torch.sigmoid(-z)
    weighted = _apply_weights(ctx, z, weight, direction)
    grad_input = weighted * upstream * (1 - y + class_weight * y) * positive_proba * negative_proba
    grad_target = None
    if ctx.needs_input_grad[1]:
        grad_target = -weighted * upstream * (positive_proba + class_weight * negative_proba)
    derivative = (1 - y) * positive_proba - class_weight * y * negative_proba
    grad_upstream = (weighted * derivative).sum_to_size(upstream.shape)
    return grad_input, grad_target, None, None, None, grad_upstream


torch.library.register_autograd("fastlogit::loss", _backpropagate_loss, setup_context=_save_context)
torch.library.register_autograd(
    "fastlogit::gradient", _backpropagate_gradient, setup_context=_save_context
)


def _is_recording_operators() -> bool:
    """Return whether a tracer or a dispatch mode, such as that of `make_fx`, is active.

    It would record the result of a direct kernel call as a constant.
    """
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or is_in_torch_dispatch_mode()


class _FastlogitLoss(torch.autograd.Function):
    """The fused forward and backward pass of a reduced loss whose input requires a gradient."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        input, target, weight, pos_weight, reduction = arguments
        scale = _get_reduction_scale(input, reduction)
        ctx.gradient = _allocate_like(input)
        total = _run_loss_kernel(
            input, target, pos_weight, [weight], scale, compute_sum=True, grad=ctx.gradient
        )
        loss = torch.scalar_tensor(scale * total, dtype=input.dtype, device=input.device)
        _save_context(ctx, arguments, loss)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gradient = ctx.gradient
        ctx.gradient = None  # the caller will own the array, so a second call recomputes it
        is_batched = (
            torch._C._functorch.is_legacy_batchedtensor(upstream)
            or torch._C._are_functorch_transforms_active()
        )
        needs_operator = torch.is_grad_enabled() or is_batched or _is_recording_operators()
        if gradient is None or ctx.needs_input_grad[1] or needs_operator:
            return _backpropagate_loss(ctx, upstream)
        _ = ctx.saved_tensors  # raises if an input has changed since the forward pass
        grad_input = torch.from_numpy(gradient)
        if upstream.item() != 1:
            grad_input.mul_(upstream)
        return grad_input, None, None, None, None


def _convert_signed_labels(target: Tensor) -> Tensor:
    """Replace labels of -1 with 0."""
    return target.masked_fill(target == -1, 0) if target.is_signed() else target


def _is_plain_cpu_tensor(tensor: Tensor) -> bool:
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.device.type == "cpu"
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and unpack_dual(tensor).tangent is None
    )


def _can_use_kernels(input: Tensor, target: Tensor, factors: list[Tensor]) -> bool:
    return (
        not torch._C._are_functorch_transforms_active()
        and all(_is_plain_cpu_tensor(tensor) for tensor in (input, target, *factors))
        and input.dtype in (torch.float32, torch.float64)
        and target.dtype in (input.dtype, torch.bool, torch.int8, torch.int32, torch.int64)
        and input.numel() > 0
        and not any(factor.requires_grad for factor in factors)
    )


def logistic_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """Compute `torch.nn.functional.binary_cross_entropy_with_logits`, with the same arguments.

    float32 and float64 tensors on the CPU go to fastlogit's kernels, which check the targets. All
    others go to PyTorch's function.

    Parameters
    ----------
    input : Tensor
        Logits of any shape.
    target : Tensor
        Labels with the shape of `input`: in [0, 1], or bools, integers or {-1, +1}.
    weight : Tensor, optional
        A factor on each loss. It broadcasts to `input`.
    size_average, reduce : bool, optional
        Deprecated in PyTorch. A call with either goes to PyTorch's function.
    reduction : {"mean", "sum", "none"}, default="mean"
        "mean" divides by the number of elements, whatever the weights.
    pos_weight : Tensor, optional
        A finite, non-negative weight on the positive class. It broadcasts to `input`.

    Returns
    -------
    Tensor
        A scalar or, with reduction="none", a tensor with the shape of `input`.

    Examples
    --------
    >>> import torch
    >>> from fastlogit.torch import logistic_loss
    >>> logits = torch.zeros(2, requires_grad=True)
    >>> logistic_loss(logits, torch.tensor([True, False])).backward()
    >>> logits.grad
    tensor([-0.2500,  0.2500])
    """
    if not isinstance(input, Tensor) or not isinstance(target, Tensor):
        type_names = f"{type(input).__name__} and {type(target).__name__}"
        raise TypeError(f"input and target must be tensors, got {type_names}")
    check_choice(reduction, REDUCTIONS, "reduction")
    if target.shape != input.shape:
        raise ValueError(f"target must have input's shape {input.shape}, got {target.shape}")
    factors = [factor for factor in (weight, pos_weight) if factor is not None]
    if size_average is None and reduce is None and _can_use_kernels(input, target, factors):
        for factor in factors:
            factor.expand_as(input)  # raises unless it broadcasts
        if weight is not None:
            weight = weight.to(input.dtype)
        if pos_weight is not None:
            pos_weight = pos_weight.to(input.dtype)
        needs_gradient = input.requires_grad and torch.is_grad_enabled() and reduction != "none"
        if needs_gradient and not _is_recording_operators():
            return _FastlogitLoss.apply(input, target, weight, pos_weight, reduction)
        return torch.ops.fastlogit.loss(input, target, weight, pos_weight, reduction)
    if not target.is_floating_point():
        target = target.to(input.dtype)
    return functional.binary_cross_entropy_with_logits(
        input, _convert_signed_labels(target), weight, size_average, reduce, reduction, pos_weight
    )


class LogisticLoss(torch.nn.BCEWithLogitsLoss):
    """`torch.nn.BCEWithLogitsLoss`, with its arguments and buffers, computed by `logistic_loss`.

    Parameters
    ----------
    weight : Tensor, optional
        A factor on each loss. It broadcasts to the logits.
    size_average, reduce : bool, optional
        Deprecated in PyTorch, which translates them to `reduction`.
    reduction : {"mean", "sum", "none"}, default="mean"
        "mean" divides by the number of elements, whatever the weights.
    pos_weight : Tensor, optional
        A finite, non-negative weight on the positive class. It broadcasts to the logits.

    Examples
    --------
    >>> import torch
    >>> from fastlogit.torch import LogisticLoss
    >>> criterion = LogisticLoss(reduction="sum")
    >>> criterion(torch.zeros(2), torch.tensor([1.0, 0.0]))
    tensor(1.3863)
    """

    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        """Compute the loss.

        Parameters
        ----------
        input, target : Tensor
            Logits and labels of the same shape, as in `logistic_loss`.

        Returns
        -------
        Tensor
        """
        return logistic_loss(
            input, target, self.weight, reduction=self.reduction, pos_weight=self.pos_weight
        )
