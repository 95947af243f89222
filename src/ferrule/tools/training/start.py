"""Where training starts: the sizes of the target's values, and the best linear draft."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ferrule.tools.training.batches import TrainBatch
from ferrule.tools.training.network import Network

RIDGE = 0.05
TINY = 1e-12


@dataclass(frozen=True)
class Moments:
    """Of a row's embedding, the state that it reads and the state that it should give."""

    mean: Tensor  # [3 * hidden]
    covariance: Tensor

    @classmethod
    def measure(cls, embedding: Tensor, batches: Iterable[TrainBatch]) -> "Moments":
        width, count = 3 * embedding.shape[1], 0
        sums = embedding.new_zeros(width, dtype=torch.float64)
        products = sums.new_zeros(width, width)
        for batch in batches:
            tokens, before = batch.tokens[batch.scored], batch.before[batch.scored]
            rows = torch.cat([embedding[tokens], before, batch.wanted], 1)
            sums += rows.sum(0)
            products += rows.T @ rows
            count += len(rows)
        mean = sums / count
        return cls(mean, products / count - mean.outer(mean))

    @property
    def spreads(self) -> list[float]:
        """The root mean square of each of the three, about its mean."""
        return self.covariance.diagonal().view(3, -1).mean(1).clamp(TINY).sqrt().tolist()

    @property
    def state_size(self) -> float:
        """The same for a state, about zero."""
        return float((self.mean.chunk(3)[2].square().mean() + self.spreads[2] ** 2).sqrt())

    def whitener(self) -> Tensor:
        """Weighs a state's error so that no few directions rule it, and the mean state's is 1."""
        hidden = len(self.mean) // 3
        values, vectors = torch.linalg.eigh(self.covariance[-hidden:, -hidden:])
        values = values.clamp(TINY)
        weights = 1 / (values + values.mean())
        whitener: Tensor = vectors * (weights / (weights * values).sum()).sqrt()
        return whitener.float()


@torch.no_grad()
def initialize(network: Network, moments: Moments, generator: torch.Generator) -> None:
    """`fc` is the ridge regression of the next state, to which the layer adds nothing yet."""
    inputs, covariance = 2 * network.hidden, moments.covariance
    ridge = RIDGE * covariance.new_tensor(moments.spreads[:2]).square()
    gram = covariance[:inputs, :inputs] + ridge.repeat_interleave(network.hidden).diag()
    fc = torch.linalg.solve(gram, covariance[:inputs, inputs:]).T
    network.fc_token.copy_(fc[:, : network.hidden])
    network.fc_state.copy_(fc[:, network.hidden :])
    network.fc_bias.copy_(moments.mean[inputs:] - fc @ moments.mean[:inputs])
    sizes = dict.fromkeys("qkv", moments.state_size) | {"gate": 1.0, "up": 1.0}
    for name, size in sizes.items():
        weight = network.get_parameter(name)
        weight.copy_(torch.randn(weight.shape, generator=generator) / (size * network.hidden**0.5))


def step_sizes(moments: Moments) -> dict[str, float]:
    """For each weight, the size of its outputs over that of the varying part of its inputs.

    EAGLE's layer has no norm before attention or after the MLP, so one learning rate would mean
    something else for each target.
    """
    token, state, _ = moments.spreads
    # What the stream gets goes straight into the logits, so it moves by smaller steps.
    output = state / 2
    return {
        "fc_token": output / token,
        "fc_state": output / state,
        **dict.fromkeys("qkv", 1 / state),
        **dict.fromkeys(("gate", "up"), moments.state_size / state),
        **dict.fromkeys(("fc_bias", "o", "down"), output),
    }
