"""Train a small PyTorch network on two rings, which no straight line separates.

Run: python examples/train_network.py
"""

import torch

from fastlogit.torch import LogisticLoss


def make_rings(n_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    labels = torch.rand(n_rows) < 0.5
    directions = torch.nn.functional.normalize(torch.randn(n_rows, 2))
    return directions * (1 + labels[:, None]) + 0.15 * torch.randn(n_rows, 2), labels


def main() -> None:
    torch.manual_seed(0)
    X, y = make_rings(1000)
    X_test, y_test = make_rings(1000)
    network = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    criterion = LogisticLoss()  # in place of torch.nn.BCEWithLogitsLoss()
    optimizer = torch.optim.Adam(network.parameters(), lr=0.05)
    for _ in range(150):
        optimizer.zero_grad()
        criterion(network(X).squeeze(1), y).backward()
        optimizer.step()

    with torch.no_grad():
        logits = network(X_test).squeeze(1)
        print(f"held-out loss: {criterion(logits, y_test):.4f}")
        print(f"held-out accuracy: {((logits > 0) == y_test).float().mean():.4f}")


if __name__ == "__main__":
    main()
