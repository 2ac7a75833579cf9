"""An implicit step: it minimizes a block's loss plus a proximal term, so it cannot overshoot."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from fastlogit._sgd.block_loss import BlockLoss, Evaluation
from fastlogit._solvers import line_search

MAX_ITERATIONS = 40
NOISE_FRACTION = 0.05  # of the decrease that a gradient of pure noise predicts


class ProximalProblem(NamedTuple):
    """In whitened coordinates: loss(step) + ⟨linear_term, step⟩ + ⟨step, proximal · step⟩ / 2."""

    loss: BlockLoss
    whiten: Callable[[np.ndarray], np.ndarray]
    unwhiten: Callable[[np.ndarray], np.ndarray]
    linear_term: np.ndarray
    proximal: np.ndarray
    curvature: np.ndarray  # an estimate of the Hessian's diagonal


class ImplicitStep(NamedTuple):
    step: np.ndarray
    evaluation: Evaluation  # after the step
    iteration_count: int


def _compute_lbfgs_direction(
    gradient: np.ndarray, curvature: np.ndarray, history: list[tuple[np.ndarray, np.ndarray]]
) -> np.ndarray:
    direction = -gradient
    projections = []
    for step, gradient_change in reversed(history):
        projections.append(np.vdot(step, direction) / np.vdot(step, gradient_change))
        direction -= projections[-1] * gradient_change
    direction /= curvature
    for step, gradient_change in history:
        correction = np.vdot(gradient_change, direction) / np.vdot(step, gradient_change)
        direction += (projections.pop() - correction) * step
    return direction


def _evaluate_length(
    loss: BlockLoss,
    start: Evaluation,
    change: np.ndarray,
    proximal_terms: tuple[float, float],
    length: float,
) -> tuple[float, float, float]:
    """The objective's increase along a direction, and its two derivatives."""
    slope, curvature = proximal_terms
    trial = loss.evaluate(start.logits + length * change)
    increase = trial.loss - start.loss * (1 + line_search.ROUNDING_TOLERANCE)
    return (
        increase + length * (slope + length * curvature / 2),
        float(np.vdot(trial.residuals, change)) + slope + length * curvature,
        float(np.vdot(loss.compute_curvature(trial.residuals) * change, change)) + curvature,
    )


def solve_proximal_problem(
    problem: ProximalProblem, evaluation: Evaluation, gradient: np.ndarray, noise: float
) -> ImplicitStep:
    """L-BFGS from a step of 0, where the objective has `gradient`.

    `noise` is the expected value of ⟨gradient, gradient / curvature⟩ at the true coefficients.
    """
    loss = problem.loss
    step = np.zeros_like(gradient)
    history: list[tuple[np.ndarray, np.ndarray]] = []
    for _ in range(MAX_ITERATIONS):
        direction = _compute_lbfgs_direction(gradient, problem.curvature, history)
        slope = float(np.vdot(gradient, direction))
        if not slope < 0:
            break
        change = loss.matmul(problem.unwhiten(direction))
        proximal_terms = (
            float(np.vdot(problem.linear_term + problem.proximal * step, direction)),
            float(np.vdot(problem.proximal * direction, direction)),
        )
        trial = functools.partial(_evaluate_length, loss, evaluation, change, proximal_terms)
        length = line_search.search_step_size(trial, slope, 1.0)
        step += length * direction
        evaluation = loss.evaluate(evaluation.logits + length * change)
        previous = gradient
        gradient = problem.whiten(loss.rmatmul(evaluation.residuals))
        gradient += problem.linear_term + problem.proximal * step
        if not length * np.vdot(direction, gradient - previous) > 0:
            break
        history.append((length * direction, gradient - previous))
        if np.vdot(gradient, gradient / problem.curvature) <= NOISE_FRACTION * noise:
            break
    return ImplicitStep(step, evaluation, len(history))
