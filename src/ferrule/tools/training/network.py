"""The draft in torch. It computes what `models.drafts.eagle` describes, over whole sequences."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from ferrule.tools.training.batches import TrainBatch

HEAD_DIM = 64
EPS = 1e-6
# A high base leaves half of each head nearly unturned, free to match text at any distance.
ROPE_THETA = 1e6


class Network(nn.Module):
    def __init__(self, embedding: Tensor) -> None:
        super().__init__()
        self.embedding = embedding
        self.hidden = hidden = embedding.shape[1]
        # Each head has its own values: copying a token from the context needs their full rank.
        self.heads = max(1, hidden // HEAD_DIM)
        mixed = self.heads * HEAD_DIM
        # Narrower than a target's MLP: data is scarce, and each drafted token pays for the width.
        self.inner = 2 * mixed

        def zeros(*shape: int) -> nn.Parameter:
            return nn.Parameter(embedding.new_zeros(shape))

        # The halves of `fc` are apart, as their inputs differ in size by a factor of ten or more.
        self.fc_token, self.fc_state = zeros(hidden, hidden), zeros(hidden, hidden)
        self.fc_bias = zeros(hidden)
        self.q, self.k, self.v = (zeros(mixed, hidden) for _ in range(3))
        self.o = zeros(hidden, mixed)
        self.gate, self.up = zeros(self.inner, hidden), zeros(self.inner, hidden)
        self.down = zeros(hidden, self.inner)

    def unroll(self, batch: TrainBatch, depth: int) -> Iterator[Tensor]:
        """The states of the scored rows, at each depth of a chain.

        At depth 0 a row reads the target's state. At depth d it reads the draft's own from the
        row before at depth d - 1, so it is a real node only if its rank is d or more.
        """
        tokens = linear(self.embedding[batch.tokens], self.fc_token, self.fc_bias)
        x, turns = tokens + linear(batch.before, self.fc_state), _turns(batch.positions)
        levels = [self._keys_and_values(x, turns, batch.lengths)]
        tokens, x, turns = tokens[batch.scored], x[batch.scored], turns[batch.scored]
        for level in range(depth):
            if level:
                x = tokens + linear(x.detach().roll(1, 0), self.fc_state)
                levels.append(self._keys_and_values(x, turns, batch.scored_lengths))
            queries = _rotate(self._split(x, self.q), turns).split(batch.scored_lengths)
            mixed = [_attend(q, seen) for q, *seen in zip(queries, *levels, strict=True)]
            x = x + linear(torch.cat(mixed), self.o)
            h = rms_norm(x, [self.hidden], eps=EPS)
            x = x + linear(silu(linear(h, self.gate)) * linear(h, self.up), self.down)
            yield x

    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLMEagle"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.heads,
            "head_dim": HEAD_DIM,
            "hidden_act": "silu",
            "rms_norm_eps": EPS,
            "rope_theta": ROPE_THETA,
            "tie_word_embeddings": False,
            "bias": True,
        }

    def eagle_weights(self) -> dict[str, Tensor]:
        """The weights under EAGLE's names."""
        return {
            "fc.weight": torch.cat([self.fc_token, self.fc_state], 1),
            "fc.bias": self.fc_bias,
            **{f"layers.0.self_attn.{n}_proj.weight": getattr(self, n) for n in "qkvo"},
            **{f"layers.0.mlp.{n}_proj.weight": getattr(self, n) for n in ("gate", "up", "down")},
            "layers.0.post_attention_layernorm.weight": torch.ones(self.hidden),
        }

    def _split(self, x: Tensor, weight: Tensor) -> Tensor:
        return linear(x, weight).view(-1, self.heads, HEAD_DIM)

    def _keys_and_values(
        self, x: Tensor, turns: Tensor, lengths: list[int]
    ) -> list[tuple[Tensor, Tensor]]:
        keys, values = _rotate(self._split(x, self.k), turns), self._split(x, self.v)
        return list(zip(keys.split(lengths), values.split(lengths), strict=True))


def _turns(positions: Tensor) -> Tensor:
    """[rows, 1, HEAD_DIM]: cosines, then sines."""
    exponents = torch.arange(0, HEAD_DIM, 2, device=positions.device) / HEAD_DIM
    angles = positions[:, None, None] * ROPE_THETA**-exponents
    return torch.cat([angles.cos(), angles.sin()], -1)


def _rotate(x: Tensor, turns: Tensor) -> Tensor:
    (a, b), (cos, sin) = x.chunk(2, -1), turns.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def _attend(queries: Tensor, levels: list[tuple[Tensor, Tensor]]) -> Tensor:
    """One example. A node sees level 0 up to its chain's root, and its ancestor in each other."""
    rows, depth = len(queries), len(levels) - 1
    masks = []
    for level, (keys, _) in enumerate(levels):
        own = torch.arange(len(keys) - rows, len(keys), device=keys.device)
        ancestors, places = own[:, None] - (depth - level), torch.arange(len(keys)).to(own)
        masks.append(places == ancestors if level else places <= ancestors)
    keys, values = (torch.cat(parts) for parts in zip(*levels, strict=True))
    q, k, v = (x.transpose(0, 1)[None] for x in (queries, keys, values))
    return scaled_dot_product_attention(q, k, v, torch.cat(masks, 1))[0].transpose(0, 1).flatten(1)
