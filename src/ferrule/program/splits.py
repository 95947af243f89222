"""How a linear is divided among ranks. Model files declare it; planning.placement applies it.

As in Megatron-LM, a linear's columns are its outputs and its rows are its inputs, although a
checkpoint stores the transpose.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Replicated:
    """Every rank computes all the outputs."""


@dataclass(frozen=True)
class Column:
    """Ranks divide the outputs anywhere. It begins an MLP, which a `Row` linear ends.

    Under DP attention an MLP runs on the tokens of all groups, so it can hold no state.
    """


@dataclass(frozen=True)
class QueryHeads:
    """The outputs are `heads` equal heads, each on the rank that holds its group's KV head."""

    heads: int
    kv_heads: int

    @property
    def count(self) -> int:
        return self.heads


@dataclass(frozen=True)
class KvHeads:
    """The outputs are `kv_heads` equal heads. With more ranks than that, several hold each."""

    heads: int
    kv_heads: int

    @property
    def count(self) -> int:
        return self.kv_heads


@dataclass(frozen=True)
class Row:
    """Ranks divide the inputs as the value that it reads is divided, and add up their outputs."""


@dataclass(frozen=True)
class VocabParallel:
    """Ranks divide the tokens of an embedding or an output head."""


HeadSplit = QueryHeads | KvHeads
Split = Replicated | Column | HeadSplit | Row | VocabParallel
