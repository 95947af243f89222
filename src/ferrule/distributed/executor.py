"""The model runner of rank 0, whose back ends and controls reach all the ranks.

Speculation is decided here and not on each rank. The tree policy reads a clock and the grammars
are on rank 0, and ranks that disagreed on one pass would wait in a collective for ever.
"""

from collections.abc import Sequence
from typing import Any

from ferrule.distributed.backend import DistributedBackend
from ferrule.distributed.followers import Followers
from ferrule.distributed.messages import ApplyControl
from ferrule.distributed.rank_worker import RankWorker
from ferrule.protocol.controls import Control
from ferrule.protocol.executor import Backend, ControlError
from ferrule.runner.model_runner import ModelRunner


class DistributedExecutor(ModelRunner):
    def __init__(
        self,
        rank_worker: RankWorker,
        followers: Followers,
        draft_tokens: Sequence[int],
        staging: int,
    ) -> None:
        self._rank_worker, self._followers = rank_worker, followers
        super().__init__(rank_worker.model, draft_tokens, staging)

    def close(self) -> None:
        super().close()
        self._followers.close()
        self._rank_worker.communicator.transport.close()

    def _step_backends(self) -> Sequence[Backend]:
        models = range(len(self._model.backends) if self._followers.have_draft else 1)
        return [DistributedBackend(model, self._rank_worker, self._followers) for model in models]

    def _apply(self, control: Control) -> list[Any]:
        mesh, group = self.plan.mesh, getattr(control, "group", None)
        ranks = range(mesh.ranks) if group is None else mesh.group(group * mesh.group_size)
        self._followers.send((rank for rank in ranks if rank), ApplyControl(control))
        # Read every answer before raising, or one would be taken for the next step's.
        answers = [
            self._followers.receive(rank) if rank else self._rank_worker.apply(control)
            for rank in ranks
        ]
        for rank, answer in zip(ranks, answers, strict=True):
            if answer.error is not None:
                raise ControlError(f"Rank {rank}: {answer.error}")
        return [answer.value for answer in answers]
