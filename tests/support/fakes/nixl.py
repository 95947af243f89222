"""Stands in for NIXL over UCX's TCP transport, within one process.

As there, a read's bytes come only when the sender's agent makes progress, releasing a handle does
not cancel its read, and an agent has a progress thread that spins unless it is turned off.
"""

import ctypes
import threading
from dataclasses import dataclass

AGENTS = {}


@dataclass
class nixl_agent_config:  # noqa: N801
    enable_prog_thread: bool = True
    enable_listen_thread: bool = False
    backends: tuple = ("UCX",)


@dataclass
class Handle:
    local: list
    remote: list
    peer: object
    state: str = "PROC"
    released: bool = False


class nixl_agent:  # noqa: N801
    def __init__(self, name, config):
        self.name, self.config, self.made_on = name, config, threading.current_thread()
        self.regions, self.reads = [], []  # the reads of its memory that it has yet to answer
        self.stopped, self.polls = False, 0
        AGENTS[name] = self

    def register_memory(self, regions, kind):
        self.regions += [range(start, start + size) for start, size, *_ in regions]

    def get_agent_metadata(self):
        return self.name.encode()

    def add_remote_agent(self, metadata):
        return AGENTS[metadata.decode()].name.encode()

    def get_xfer_descs(self, spans, kind):
        return list(spans)

    def initialize_xfer(self, operation, local, remote, name):
        peer = AGENTS[name.decode()]
        for agent, spans in (self, local), (peer, remote):
            for start, size, _ in spans:
                if not any(start in r and start + size - 1 in r for r in agent.regions):
                    raise RuntimeError("NIXL_ERR_NOT_FOUND")
        return Handle(local, remote, peer)

    def transfer(self, handle):
        handle.peer.reads.append(handle)
        return "PROC"

    def check_xfer_state(self, handle):
        assert not handle.released
        self.polls += 1
        if handle.peer.config.enable_prog_thread:
            handle.peer.progress()
        if handle.state == "ERR":
            raise RuntimeError("NIXL_ERR_REMOTE_DISCONNECT")
        return handle.state

    def release_xfer_handle(self, handle):
        handle.released = True

    def get_new_notifs(self):
        self.polls += 1
        self.progress()
        return {}

    def progress(self):
        while self.reads and not self.stopped:
            read = self.reads.pop(0)
            for (to, size, _), (source, *_) in zip(read.local, read.remote, strict=True):
                ctypes.memmove(to, source, size)
            read.state = "DONE"

    def die(self):
        while self.reads:
            self.reads.pop().state = "ERR"
