"""A host other than the first: it keeps its ranks running, which take their steps from host 0."""

import logging
import select
import time
from typing import NoReturn

from ferrule.backends.ranks.followers import end_rank, spawn_rank
from ferrule.backends.ranks.meeting import need_cluster
from ferrule.backends.ranks.messages import Join
from ferrule.core.errors import StartError
from ferrule.core.mesh import meeting_address, mesh_of
from ferrule.core.messages import Failed
from ferrule.core.settings import Settings

log = logging.getLogger("ferrule")

PAUSE_S = 0.25


def keep_ranks(settings: Settings) -> NoReturn:
    """Raises StartError when they are turned away, or host 0 stays away for --dist-timeout."""
    need_cluster("torch")
    mesh, address = mesh_of(settings), meeting_address(settings)
    own = mesh.host(settings.node_rank)
    joins = [Join(settings, None, rank, mesh.share_of_host(rank), address) for rank in own]
    while True:
        log.info("Ranks %d to %d are joining %s.", own[0], own[-1], settings.dist_init_addr)
        ranks = [spawn_rank(join, Failed) for join in joins]
        try:
            channels = {channel.socket: channel for _, channel in ranks}
            ended = select.select(list(channels), [], [])[0][0]
            raise StartError(channels[ended].receive().message)
        except OSError:
            log.warning("A rank has ended, so all start again.")
        finally:
            for process, channel in ranks:
                end_rank(process)
                channel.socket.close()
        time.sleep(PAUSE_S)
