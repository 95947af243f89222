"""A token map holds ids of the whole vocabulary, and each rank had a quarter of the head."""

import random

import torch

from tests.support.checkpoints import with_tokenizer
from tests.support.crowd import crowd, outputs, seeded
from tests.support.families import family_model
from tests.support.random_drafts import write_draft
from tests.support.server import Server

VOCAB = 152064  # Qwen2.5's
LIKELY = range(1000, 49152, 6000)  # The tokenizer here is smaller.
COMMAND = """
    --model {target} --speculative-algorithm EAGLE --speculative-draft-model-path {draft}
    --speculative-num-steps 5 --speculative-eagle-topk 8 --speculative-num-draft-tokens 64
    --mem-fraction 0.6 --tensor-parallel-size 4 --enable-torch-compile --cuda-graph-max-bs 2
    --speculative-token-map {token_map}
"""


def write_target(folder, smollm, layers):
    """Its head favours a few tokens, so that even a random draft guesses some."""
    model = family_model("qwen2", vocab_size=VOCAB, hidden_size=32, num_hidden_layers=layers)
    with torch.no_grad():
        model.lm_head.weight[list(LIKELY)] *= 12
    model.to(torch.bfloat16).save_pretrained(folder)
    return with_tokenizer(folder, smollm)


def test_it_serves_with_the_output_of_plain_decoding(tmp_path, smollm):
    target, smaller = (write_target(tmp_path / str(n), smollm, n) for n in (2, 1))
    draft, token_map = write_draft(tmp_path / "draft", target, "EAGLE"), tmp_path / "freq_32768.pt"
    ids = [*LIKELY, *random.Random(0).sample(range(VOCAB), 32768 - len(LIKELY))]
    torch.save(ids, token_map)
    bodies = [seeded(f"Write function {n}.", n, 16) for n in range(3)]

    def served(command):
        with Server(None, *command.split()) as server:
            replies = crowd(server.port, bodies)
            assert server.metric("num_worker_restarts_total") == 0
            return outputs(replies), [r["meta_info"].get("spec_accept_rate") for r in replies]

    drafted, rates = served(COMMAND.format(target=target, draft=draft, token_map=token_map))

    assert {token * 4 // VOCAB for token in ids} == {0, 1, 2, 3}
    plain = f"--model {target} --tensor-parallel-size 4 --speculative-algorithm NONE"
    assert drafted == served(plain)[0]
    assert min(rates) > 0
    flags = f"--speculative-draft-model-path {draft} --speculative-token-map {token_map}"
    flags += " --speculative-eagle-topk 8"
    assert min(served(f"--model {smaller} --speculative-algorithm EAGLE {flags}")[1]) > 0
