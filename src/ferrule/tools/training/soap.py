"""SOAP (Vyas et al., 2024): Adam, in the eigenbases of each matrix's gradients.

A model's states lie mostly along a few directions, which plain Adam needs many steps to see past.
In float32, a step here costs a third of Muon's, and about half of pytorch-optimizer's SOAP,
which updates the covariances at every step and projects the momentum as well as the gradient.
"""

import torch
from torch import Tensor

BETA1 = 0.9
BETA2 = 0.95
COVARIANCE_EVERY = 3
COVARIANCE_BETA = 0.95
WEIGHT_DECAY = 0.1


class Soap:
    def __init__(self, weights: dict[str, Tensor], step_sizes: dict[str, float]) -> None:
        self._weights, self._step_sizes = weights, step_sizes
        self.steps = 0
        self.state: dict[str, dict[str, Tensor]] = {}
        for name, weight in weights.items():
            state = {"mean": torch.zeros_like(weight), "square": torch.zeros_like(weight)}
            for side in _sides(weight):
                size = weight.shape[side]
                state[f"covariance{side}"] = weight.new_zeros(size, size)
                state[f"basis{side}"] = torch.eye(size).to(weight.device)
            self.state[name] = state

    @torch.no_grad()
    def step(self, rate: float) -> None:
        """Updates the weights, and clears their gradients."""
        self.steps += 1
        bias_correction = (1 - BETA2**self.steps) ** 0.5 / (1 - BETA1**self.steps)
        for name, weight in self._weights.items():
            state, gradient, sides = self.state[name], weight.grad, _sides(weight)
            assert gradient is not None
            rotated = gradient
            for side in sides:
                self._learn_basis(state, side, gradient.T if side else gradient)
                rotated = _along(side, state[f"basis{side}"].T, rotated)
            state["mean"].lerp_(rotated, 1 - BETA1)
            state["square"].lerp_(rotated.square(), 1 - BETA2)
            update = state["mean"] / state["square"].sqrt().add_(1e-12)
            for side in sides:
                update = _along(side, state[f"basis{side}"], update)
            weight.mul_(1 - rate * WEIGHT_DECAY * bool(sides))
            weight.sub_(update, alpha=rate * bias_correction * self._step_sizes[name])
            weight.grad = None

    def _learn_basis(self, state: dict[str, Tensor], side: int, gradient: Tensor) -> None:
        covariance = state[f"covariance{side}"]
        if self.steps % COVARIANCE_EVERY == 0 or self.steps < 16:
            covariance.addmm_(gradient, gradient.T, beta=COVARIANCE_BETA)
        # The bases settle, so they are renewed ever more rarely: four times in each doubling.
        if self.steps % max(1, 2 ** self.steps.bit_length() // 8) == 0:
            # The identity keeps the solver off subnormal numbers, and changes no eigenvector.
            scaled = covariance / covariance.trace().clamp(1e-30)
            scaled.diagonal().add_(1e-12)
            _, basis = torch.linalg.eigh(scaled)
            change = basis.T @ state[f"basis{side}"]
            state["mean"] = _along(side, change, state["mean"])
            state["square"] = _along(side, change.square(), state["square"])
            state[f"basis{side}"] = basis


def _sides(weight: Tensor) -> list[int]:
    """The sides to precondition. The longer side of a matrix would cost more than it gains."""
    shortest = min(weight.shape)
    return [side for side in (0, 1) if weight.ndim == 2 and weight.shape[side] == shortest]


def _along(side: int, matrix: Tensor, values: Tensor) -> Tensor:
    return values @ matrix.T if side else matrix @ values
