"""Hosts of a test's own: network namespaces on one bridge, which this process is on too."""

import os
import subprocess
from contextlib import contextmanager
from dataclasses import dataclass


def ip(command):
    subprocess.run(["ip", *command.split()], check=True)


@dataclass(frozen=True)
class Host:
    name: str
    address: str

    @property
    def prefix(self):
        """Runs a command there."""
        return ["ip", "netns", "exec", self.name]

    def link(self, state):
        ip(f"link set {self.name} {state}")


@contextmanager
def hosts(count):
    """Needs root. The addresses are from the range that is set aside for benchmarks."""
    bridge, network = f"fer{os.getpid()}", f"198.18.{os.getpid() % 250}"
    made = [Host(f"{bridge}-{n}", f"{network}.{n + 2}") for n in range(count)]
    try:
        ip(f"link add {bridge} up type bridge")
        ip(f"addr add {network}.1/24 dev {bridge}")
        for host in made:
            ip(f"netns add {host.name}")
            ip(f"link add {host.name} up master {bridge} type veth peer eth0 netns {host.name}")
            ip(f"-n {host.name} addr add {host.address}/24 dev eth0")
            ip(f"-n {host.name} link set eth0 up")
            ip(f"-n {host.name} link set lo up")
        yield made
    finally:
        commands = [f"{kind} del {host.name}" for host in made for kind in ("link", "netns")]
        for command in [*commands, f"link del {bridge}"]:
            subprocess.run(["ip", *command.split()], check=False)
