"""A host other than the first: it keeps its ranks running, which take their steps from host 0."""

import logging
import select
import time
from typing import NoReturn

from ferrule.config.mesh import mesh_of, rendezvous_address
from ferrule.config.settings import Settings
from ferrule.distributed.followers import end_rank, spawn_rank
from ferrule.distributed.messages import Join, Loading
from ferrule.distributed.rendezvous import need_cluster
from ferrule.engine.process import START_STALL_S
from ferrule.protocol.messages import Failed
from ferrule.utils.channel import Channel
from ferrule.utils.errors import StartError

log = logging.getLogger("ferrule")

PAUSE_S = 0.25
RETRY_S = 2.0
LEAST_SILENCE_S = 5.0  # Importing torch holds the GIL for a while.


def keep_ranks(settings: Settings) -> NoReturn:
    """Raises StartError if the first start fails, or later ones fail for --dist-timeout."""
    need_cluster("torch")
    mesh, address = mesh_of(settings), rendezvous_address(settings)
    own = mesh.host(settings.node_rank)
    joins = [Join(settings, None, rank, mesh.share_of_host(rank), address) for rank in own]
    retry_until_s = 0.0
    while True:
        log.info("Ranks %d to %d are joining %s.", own[0], own[-1], settings.dist_init_addr)
        ranks, pause_s = [spawn_rank(join, Failed | Loading) for join in joins], PAUSE_S
        try:
            _watch([channel for _, channel in ranks], settings.watchdog_timeout)
        except OSError:
            log.warning("A rank has ended or hangs, so all start again.")
            retry_until_s = time.monotonic() + settings.dist_timeout
        except StartError as error:  # This host's files may be away, or changed, only for now.
            if time.monotonic() >= retry_until_s:
                raise
            log.error("%s Trying again.", error)
            pause_s = RETRY_S
        finally:
            for process, channel in ranks:
                end_rank(process)
                channel.socket.close()
        time.sleep(pause_s)


def _watch(channels: list[Channel], timeout_s: float) -> NoReturn:
    """Raises OSError when a rank ends or falls silent. Only time spent waiting here counts."""
    left_s = dict.fromkeys(channels, timeout_s + START_STALL_S)
    while min(left_s.values()) > 0:
        time.sleep(PAUSE_S)
        for channel in channels:
            left_s[channel] -= PAUSE_S
            if select.select([channel.socket], [], [], 0)[0]:
                if isinstance(message := channel.receive(), Failed):
                    raise StartError(message.message)
                left_s[channel] = timeout_s + LEAST_SILENCE_S
    raise TimeoutError
