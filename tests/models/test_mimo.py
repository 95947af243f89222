"""MiMo's prediction layer drafts for it."""

from ferrule.protocol.request import Logprobs, Request
from tests.support.driver import Driver
from tests.support.families import write_family
from tests.support.judge import TOKENS


def test_a_prediction_layer_that_copies_the_model_is_nearly_always_right(tmp_path):
    folder = write_family(tmp_path, "mimo", num_hidden_layers=1)
    request = Request(TOKENS[:100], 60, logprobs=Logprobs(top=2))
    with Driver(folder) as driver:
        (plain,) = driver.run(request)

    with Driver(folder, speculative_algorithm="NEXTN", speculative_num_steps=2) as driver:
        (drafted,) = driver.run(request)

    assert drafted == plain
    assert len(set(plain.tokens)) > 10
    assert drafted.accepted > 30  # of at most 40
