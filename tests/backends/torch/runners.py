"""Runners for programs of a test's own choosing, and the steps that such tests share."""

import numpy as np
import torch
from msgspec.structs import replace

from ferrule.backends.devices import open_device
from ferrule.backends.torch.executor import start
from ferrule.config.options import settings_from
from ferrule.models import build_program
from ferrule.planning.planner import make_plan
from ferrule.protocol.request import Request
from ferrule.protocol.step import NewSequence, ScheduledSequence, Step
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.config import read_config

BACKENDS = ["torch_native", "triton"]
PAGES = [5, 2, 7, 0, 3]


def program_of(folder, dtype="float32"):
    return build_program(read_config(folder), dtype)


def start_runner(program, checkpoint, target=None, **options):
    """Its pools start full of NaN, so that reading a wrong slot shows."""
    limits = {"max_total_tokens": 256, "max_running_requests": 4, "chunked_prefill_size": 128}
    usual = {"executor": "torch", "attention_backend": "torch_native", "cuda_graph_max_bs": 0}
    settings = settings_from({"model_path": "model"} | usual | limits | options)
    device, hardware = open_device(settings)
    plan = make_plan(program, settings, hardware)
    if target:
        plan = replace(target.plan, kv=plan.kv, graph_rows=[])
    plan = replace(plan, hidden_width=program.hidden_width)
    runner = start(program, checkpoint, plan, settings, device, np.zeros(1, np.uint64), target)
    runner.cache.pool.view(torch.uint8).fill_(0xFF)
    return runner


def start_model(folder, dtype="float32", **options):
    program = program_of(folder, dtype)
    return start_runner(program, Checkpoint(folder, program), **options)


def new_sequence(tokens, req_index=0, cached=0):
    return NewSequence(req_index, Request(tokens, 1), 0, [], cached)


def step_once(runner, new_sequences, scheduled, masks=None):
    runner.forward(Step(new_sequences, scheduled))
    return runner.sample(masks or {})().results


def logprobs(runner, new_sequences, scheduled):
    """Those of every token, for each logit row of the step."""
    runner.forward(Step(new_sequences, scheduled))
    columns, values = runner.top_logits(10**6)
    return np.take_along_axis(np.array(values), np.argsort(columns), 1)


def last_logprobs(runner, tokens):
    return logprobs(
        runner, [new_sequence(tokens)], [ScheduledSequence(0, 0, len(tokens), PAGES, True)]
    )[0]


def path_to(tree, node):
    """The nodes from the root's child down to this one."""
    return [*path_to(tree, tree[node][1]), node] if node >= 0 else []
