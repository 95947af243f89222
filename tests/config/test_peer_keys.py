"""The ports between servers and hosts are closed to strangers, and to other releases."""

import pytest

from ferrule.config.options import settings_from
from ferrule.utils.channel import disagreement
from ferrule.utils.errors import StartError

HOSTS = {"model_path": "m", "tp_size": 2, "nnodes": 2}


@pytest.mark.parametrize("address", ["192.0.2.1:5000", "0.0.0.0:5000", "[::]:5000", "head:5000"])
@pytest.mark.parametrize("more", [{}, {"node_rank": 1}, {"api_key": "every client knows it"}])
def test_a_rank_port_that_other_machines_reach_needs_its_own_key(address, more):
    flags = HOSTS | {"dist_init_addr": address} | more

    with pytest.raises(StartError, match="give every host the same --dist-key"):
        settings_from(flags)
    assert settings_from(flags | {"dist_key": "ours"}).nnodes == 2


@pytest.mark.parametrize("address", ["127.0.0.1:5000", "[::1]:5000", "localhost:5000"])
def test_a_rank_port_on_the_loopback_needs_none(address):
    assert settings_from(HOSTS | {"dist_init_addr": address}).dist_key is None


def test_a_peer_that_compares_other_facts_is_named_as_another_release():
    few, more = {"the config": "1"}, {"the config": "1", "the weights": "2"}

    for ours, theirs in (few, more), (more, few):
        assert "different releases of Ferrule" in disagreement(ours, theirs)
        assert "the weights is" in disagreement(ours, theirs)
    assert disagreement(more, more) == ""
