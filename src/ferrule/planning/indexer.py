"""The scratch memory for an indexer's scores, which would otherwise be rows times the context."""

from ferrule.program.ops import Indexer
from ferrule.program.program import Program
from ferrule.protocol.plan import Plan

# 128 MiB of fp32: at a context of 200,000, a row for each core or for each SM of an H100.
MOST_SCORES = 2**25


def row_scores(op: Indexer, context_length: int) -> int:
    """For one row. Each choice's scores fill whole vectors, with one to spare."""
    blocks = -(-context_length // (op.ratio or op.block))
    return op.out.heads * (-(-blocks // 16) + 1) * 16


def most_scores(program: Program, plan: Plan) -> int:
    """How many the executor holds. A step with more takes its rows in several turns."""
    row = max((row_scores(op, plan.context_length) for op in program.indexers), default=0)
    return max(row, min(row * plan.max_batch_tokens, MOST_SCORES))
