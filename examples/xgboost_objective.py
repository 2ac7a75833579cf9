"""Give XGBoost fastlogit's derivatives as its objective, and compare with its built-in one.

Run: python examples/xgboost_objective.py
"""

import numpy as np
import xgboost as xgb

import fastlogit as fl


def compute_objective(logits: np.ndarray, data: xgb.DMatrix) -> tuple[np.ndarray, np.ndarray]:
    weight = data.get_weight()  # XGBoost leaves the weights to a custom objective
    return fl.logistic_grad_and_hess(
        data.get_label(), logits, sample_weight=weight if weight.size else None
    )


def main() -> None:
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 5))
    y = rng.random(2000) < fl.sigmoid(2 * X[:, 0] * X[:, 1] + X[:, 2])
    data = xgb.DMatrix(X, y, weight=rng.uniform(0.5, 2, 2000))

    # Both start at a logit of 0, which the built-in objective takes as a probability.
    parameters = {"max_depth": 4, "eta": 0.3}
    custom = xgb.train({**parameters, "base_score": 0.0}, data, 30, obj=compute_objective)
    built_in = xgb.train(
        {**parameters, "base_score": 0.5, "objective": "binary:logistic"}, data, 30
    )

    logits, expected = (model.predict(data, output_margin=True) for model in (custom, built_in))
    print(f"loss with fastlogit: {fl.logistic_loss(y, logits):.6f}")
    print(f"loss with binary:logistic: {fl.logistic_loss(y, expected):.6f}")
    print(f"largest difference in a logit: {np.abs(logits - expected).max():.1e}")


if __name__ == "__main__":
    main()
