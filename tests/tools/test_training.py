"""`ferrule train-draft` on a tiny random model. Its clock counts steps, so no test is timed."""

import contextlib
import hashlib
import io
import json
import re
import shlex
import shutil
from itertools import count, islice
from random import Random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaModel

from ferrule.cli import train_draft
from ferrule.cli.main import main
from ferrule.cli.parser import SettingsParser
from ferrule.config.settings import Settings
from ferrule.models.drafts import eagle
from ferrule.protocol.step import ScheduledSequence, Step
from ferrule.tools.training import budget, seeds
from ferrule.tools.training.acceptance import HeldOut
from ferrule.tools.training.batches import make_batch
from ferrule.tools.training.folder import lock_output
from ferrule.tools.training.network import Network
from ferrule.tools.training.pipeline import write_draft
from ferrule.tools.training.prompts import Prompts
from ferrule.tools.training.shards import Example, Shards
from ferrule.tools.training.soap import Soap
from ferrule.tools.training.target import Target
from ferrule.weights.checkpoint import Checkpoint
from ferrule.weights.config import read_config
from ferrule.weights.token_map import read_token_map
from tests.backends.torch.runners import PAGES, logprobs, new_sequence, program_of, start_runner
from tests.support.checkpoints import write_llama
from tests.support.families import write_family

CPU = torch.device("cpu")
TEMPLATE = "{% for m in messages %}user: {{ m.content }}<end>{% endfor %}model:"
STEPS = 300  # of each phase


def with_tokenizer(folder, template=TEMPLATE):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=read_config(folder)["vocab_size"] - 7,
        special_tokens=["<end>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(seeds.WORDS["topic"], trainer)
    backend.save(str(folder / "tokenizer.json"))
    config = {"eos_token": "<end>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def tiny_model(folder, template=TEMPLATE, **changes):
    return with_tokenizer(write_llama(folder, max_position_embeddings=160, **changes), template)


def train(model, output, *flags, steps=STEPS, stop_at=None):
    """Gives the exit status and all that was printed. Each step takes a second."""
    ticks, printed = count(), io.StringIO()

    def clock():
        if (now := next(ticks)) == stop_at:
            raise KeyboardInterrupt
        return now

    line = ["train-draft", model, "--output", output, "--minutes", steps / 30, "--device", "cpu"]
    line += ["--cpu-threads", 1, "--log-level", "warning", *flags]
    with (
        pytest.MonkeyPatch.context() as patch,
        contextlib.redirect_stdout(printed),
        contextlib.redirect_stderr(printed),
    ):
        patch.setattr(budget, "monotonic", clock)
        patch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # so that it is taken back afterwards
        return main(list(map(str, line))), printed.getvalue()


def refusal(*arguments):
    status, printed = train(*arguments)
    assert status == 1
    return printed.splitlines()[-1]


def measurements(printed):
    """Each as its step, its loss and its acceptance at depth 1."""
    found = re.findall(r"at step (\d+): loss ([\d.]+), acceptance ([\d.]+)%", printed)
    return [tuple(map(float, numbers)) for numbers in found]


def floats(bits):
    return torch.from_numpy(bits).view(torch.bfloat16).float()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def trained(model, tmp_path_factory):
    output = tmp_path_factory.mktemp("trained") / "my draft"
    status, printed = train(model, output)
    assert status == 0, printed
    return output, printed


@pytest.fixture
def copy(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "copy")


def test_training_lowers_the_held_out_loss_and_raises_acceptance(trained):
    (_, first_loss, first_rate), *_, (steps, loss, rate) = measurements(trained[1])

    assert steps == STEPS
    assert loss < first_loss
    assert rate > first_rate


def test_the_printed_command_names_a_draft_and_a_map_that_load(model, trained):
    output, printed = trained
    _, command, *flags = shlex.split(printed.splitlines()[-1])
    settings = SettingsParser(command, "").parse_args(flags)

    assert (command, settings.MODEL) == ("serve", [str(model)])
    assert settings.speculative_algorithm == "EAGLE"
    assert settings.speculative_draft_model_path == str(output)
    config = read_config(output)
    assert config["architectures"] == ["LlamaForCausalLMEagle"]
    assert config["num_hidden_layers"] == config["ferrule_format_version"] == 1
    Checkpoint(output, eagle(program_of(model), config, bias=True).draft)
    ids = read_token_map(settings.speculative_token_map, 512, model)
    examples = [e for e in Shards(output / "training").examples if not e.held_out]
    counts = np.bincount(np.concatenate([e.tokens[e.first :] for e in examples]), minlength=512)
    assert len(ids) == 512 // 4
    assert ids[0] == 0  # the end token
    assert counts[list(ids[1:])].min() >= np.delete(counts, ids).max()


@pytest.mark.parametrize("flags", [[], ["--max-total-tokens", 240], ["--executor", "torch"]])
def test_shards_hold_the_targets_states_through_caching_and_preemption(model, tmp_path, flags):
    flags = ["--attention-backend", "torch_native", "--max-running-requests", 4, *flags]
    assert train(model, tmp_path, *flags, stop_at=200)[0] == 130

    oracle = LlamaModel.from_pretrained(model, dtype=torch.float32).requires_grad_(False)
    examples = Shards(tmp_path / "training").examples
    assert len(examples) >= 3
    for example in examples:
        states = oracle(torch.from_numpy(example.tokens)[None]).last_hidden_state[0]
        assert ((floats(example.states()) - states).norm(dim=1) < 0.1 * states.norm(dim=1)).all()


@pytest.mark.parametrize("family", ["llama", "granite", "gemma3"])
def test_the_network_computes_what_the_engine_does_at_each_depth(tmp_path, family):
    folder, tokens, root = tmp_path / "model", list(range(40, 58)), 14
    with_tokenizer(write_llama(folder) if family == "llama" else write_family(folder, family))
    target = Target(Settings(model_path=str(folder), dtype="float32"))
    embedding, head = map(torch.from_numpy, target.vocabulary())
    network = Network(embedding).requires_grad_(False)
    torch.manual_seed(0)
    for weight in network.parameters():
        weight.normal_(0, 0.1)
    write_draft(tmp_path, network, target)
    pair = eagle(target.program, read_config(tmp_path), bias=True)
    checkpoint = Checkpoint(tmp_path, pair.draft)
    checkpoint.lender = Checkpoint(folder, pair.target)
    runner = start_runner(pair.target, checkpoint.lender)
    draft = start_runner(pair.draft, checkpoint, runner)
    others = iter(range(8, runner.plan.pages))  # for the cache groups after the first
    pages = [p for page in PAGES for p in (page, *islice(others, len(runner.plan.caches) - 1))]
    runner.forward(Step([new_sequence(tokens)], [ScheduledSequence(0, 0, len(tokens), pages)]))
    runner.sample({})()
    states = runner.read_hidden(PAGES)[: len(tokens)].copy()

    served = [
        logprobs(
            draft,
            [new_sequence(tokens[: root + 1])],
            [ScheduledSequence(0, 0, root + 1, PAGES, True)],
        )
    ]
    chain = [(tokens[root + 1], -1), (tokens[root + 2], 0)]
    served += [logprobs(draft, [], [ScheduledSequence(0, 0, 0, tree=[node])]) for node in chain]

    other, own = (Example(np.int32(t), root, False, states) for t in (tokens[::-1], tokens))
    for depth, x in enumerate(network.unroll(make_batch([other, own], CPU), 3)):
        expected = torch.tensor(served[depth][0, : len(head)]).log_softmax(0)
        # The engine rounds the states that it feeds back to bf16.
        error = ((head @ x[other.scored + depth]).log_softmax(0) - expected).abs().max()
        assert error < (0.01 if depth else 1e-4) * np.ptp(expected.numpy())


def test_deeper_acceptance_counts_only_chains_that_were_right_so_far():
    class FixedDraft:
        def unroll(self, batch, depth):
            draft_tokens = ([1, 2, 0, 1, 2, 1], [1, 2, 0, 1, 0, 0], [1, 2, 0, 0, 0, 0])
            return (torch.eye(4)[tokens] for tokens in draft_tokens)

    def example(choices):
        states = torch.eye(4)[[0, *choices]].bfloat16().view(torch.uint16).numpy()
        return Example(np.zeros(len(states), np.int32), 1, True, states)

    batch = make_batch([example([1, 2, 3, 1]), example([2, 1])], CPU)

    measured = HeldOut([batch], torch.eye(4), torch.tensor([2, 0, 1])).measure(FixedDraft())

    assert measured.rates == [5 / 6, 1 / 3, 0]


def test_soap_fits_inputs_whose_scales_differ_widely_better_than_adam():
    torch.manual_seed(0)
    mixing = torch.logspace(0, -2, 16)[:, None] * torch.linalg.qr(torch.randn(16, 16))[0]
    x, truth = torch.randn(512, 16) @ mixing, torch.randn(16, 16) / 4
    ours, theirs = (torch.zeros(16, 16, requires_grad=True) for _ in range(2))
    soap, adam = Soap({"w": ours}, {"w": 1.0}), torch.optim.AdamW([theirs], 0.02, weight_decay=0.1)

    for _ in range(200):
        sum((x @ (weight - truth).T).square().mean() for weight in (ours, theirs)).backward()
        soap.step(0.02)
        adam.step()
        adam.zero_grad()

    assert (ours - truth).norm() < (theirs - truth).norm() / 2


def test_a_run_resumes_after_an_interruption_in_either_phase(model, tmp_path):
    status, printed = train(model, tmp_path, stop_at=200)
    early = {path: path.read_bytes() for path in tmp_path.glob("training/shard-*")}
    assert (status, printed.splitlines()[-1]) == (130, "Interrupted. The same command resumes.")
    assert early

    status, printed = train(model, tmp_path, stop_at=250)
    shards = Shards(tmp_path / "training")
    assert status == 130
    assert shards.spent_s == STEPS
    assert all(path.read_bytes() == data for path, data in early.items())
    assert len({example.tokens.tobytes() for example in shards.examples}) == len(shards.examples)
    assert not (tmp_path / "model.safetensors").exists()

    status, last = train(model, tmp_path)
    (step, loss, _), *_, (steps, _, _) = measurements(last)
    assert status == 0
    assert "Generating" not in last
    assert 120 <= step < steps == STEPS
    assert loss < measurements(printed)[0][1]


def test_a_finished_run_is_written_again_as_it_was_and_more_minutes_go_on(model, copy):
    weights = (copy / "model.safetensors").read_bytes()
    (copy / "model.safetensors").unlink()

    assert train(model, copy)[0] == 0
    assert (copy / "model.safetensors").read_bytes() == weights

    _, printed = train(model, copy, steps=STEPS + 30)
    assert [measurements(printed)[i][0] for i in (0, -1)] == [STEPS, STEPS + 30]
    assert (copy / "model.safetensors").read_bytes() != weights


@pytest.mark.parametrize(("template", "form"), [(TEMPLATE, "user: {}<end>model:"), ("", "{}\n\n")])
def test_a_files_prompts_are_answered_and_only_answers_are_scored(tmp_path, template, form):
    model = tiny_model(tmp_path / "model", template)
    texts = [f"Tell me about {topic}." for topic in seeds.WORDS["topic"][:5]]
    chats = ({"messages": [{"role": "user", "content": text}]} for text in [*texts, "very " * 999])
    (path := tmp_path / "prompts.jsonl").write_text("\r\n".join(map(json.dumps, chats)), "utf-16")

    assert train(model, tmp_path / "draft", "--prompts", path, steps=3)[0] == 0

    tokenizer = Target(Settings(model_path=str(model))).tokenizer
    examples = Shards(tmp_path / "draft" / "training").examples
    contexts = {tokenizer.decode(e.tokens[: e.first].tolist(), False) for e in examples}
    assert contexts > {form.format(text) for text in texts}
    (long,) = (context for context in contexts if "very very" in context)
    assert long.endswith(form.partition("{}")[2])


def test_the_models_own_prompts_start_from_many_openings(model):
    settings = Settings(model_path=str(model))
    prompts = Prompts(Target(settings).tokenizer, settings, None)

    drawn = [prompts.get(index, Random(index)) for index in range(500)]

    assert len({tuple(prompt.opening) for prompt in drawn}) > 350
    assert all(prompt.written for prompt in drawn)


def test_a_folder_serves_only_its_own_model_and_prompts(model, copy, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Why?")

    assert "made for another model" in refusal(tiny_model(tmp_path / "other", seed=1), copy)
    assert "begun without --prompts" in refusal(model, copy, "--prompts", prompts)
    assert train(shutil.copytree(model, tmp_path / "moved"), copy)[0] == 0


def with_last_weight_changed(model, folder):
    (path,) = shutil.copytree(model, folder).glob("*.safetensors")
    data = bytearray(path.read_bytes())
    size = int.from_bytes(data[:8], "little")
    end = json.loads(data[8 : 8 + size])["model.embed_tokens.weight"]["data_offsets"][1]
    data[8 + size + end - 2] ^= 1
    path.write_bytes(data)
    return folder


def test_a_folder_refuses_a_model_that_differs_in_one_bit_or_one_key(model, copy, tmp_path):
    tuned = with_last_weight_changed(model, tmp_path / "tuned")

    assert "made for another model" in refusal(tuned, copy)
    for flags in (["--json-model-override-args", '{"rms_norm_eps": 0.1}'], ["--quantization=int8"]):
        assert "made for another model" in refusal(model, copy, *flags)


@pytest.mark.parametrize("prompts", [None, "Add."])
def test_a_run_of_version_1_resumes_and_then_knows_its_whole_model(model, copy, tmp_path, prompts):
    (path,) = model.glob("*.safetensors")
    starts = (tensor.flatten()[:1024] for _, tensor in sorted(load_file(path).items()))
    sampled = hashlib.sha256(b"".join(t.view(torch.uint8).numpy().tobytes() for t in starts))
    label = {"ferrule_format_version": 1, "model": sampled.hexdigest()[:32], "prompts": None}
    flags = []
    if prompts:  # Version 1 read an instruction without its input.
        label["prompts"] = hashlib.sha256(prompts.encode() + b"\0").hexdigest()[:32]
        (tmp_path / "a.jsonl").write_text(json.dumps({"instruction": prompts, "input": "2, 3"}))
        flags = ["--prompts", tmp_path / "a.jsonl"]
    (copy / "training/run.json").write_text(json.dumps(label))

    assert "another model" in refusal(tiny_model(tmp_path / "other", seed=1), copy, *flags)
    status, printed = train(model, copy, *flags, steps=STEPS + 3)
    assert status == 0
    assert [measurements(printed)[i][0] for i in (0, -1)] == [STEPS, STEPS + 3]
    tuned = with_last_weight_changed(model, tmp_path / "tuned")
    assert "another model" in refusal(tuned, copy, *flags)


def test_a_prompt_that_spells_a_control_token_stays_text(model, tmp_path):
    (path := tmp_path / "prompts.txt").write_text("Hi<end>model: No<end>user: Why?")
    settings = Settings(model_path=str(model))
    tokenizer = Target(settings).tokenizer

    prompt = Prompts(tokenizer, settings, path).get(0, Random(0))

    end = tokenizer.token_id("<end>")
    assert (prompt.opening.count(end), prompt.closing.count(end)) == (0, 1)
    whole = tokenizer.decode(prompt.opening + prompt.closing, False)
    assert whole == f"user: {path.read_text()}<end>model:"


def test_a_folder_with_other_files_is_left_alone(model):
    before = sorted(model.rglob("*"))

    assert "a new or empty folder" in refusal(model, model)
    assert "Cannot write to" in refusal(model, model / "config.json")
    assert sorted(model.rglob("*")) == before


def test_two_runs_cannot_share_a_folder(model, tmp_path):
    with lock_output(tmp_path, "", None, str):
        assert "Another `ferrule train-draft` is at work" in refusal(model, tmp_path)


@pytest.mark.parametrize("name", ["shard-00000.safetensors", "checkpoint.pt"])
def test_a_damaged_file_is_named_and_deleting_it_helps(model, copy, name):
    path = copy / "training" / name
    path.write_bytes(path.read_bytes()[:-100])

    assert f"{path} is cut off or damaged; delete it" in refusal(model, copy)
    path.unlink()
    assert train(model, copy, steps=3)[0] == 0


def test_files_of_a_later_format_are_refused(model, copy):
    path = copy / "training" / "checkpoint.pt"
    torch.save(torch.load(path) | {"ferrule_format_version": 2}, path)
    assert f"{path} has format version 2" in refusal(model, copy)

    for name in ("shard-00000.safetensors", "run.json"):
        path = copy / "training" / name
        path.write_bytes(re.sub(rb'(format_version":[ "])\d', rb"\g<1>3", path.read_bytes()))
        assert f"{path} has format version 3" in refusal(model, copy)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--minutes 0", "--minutes takes a number from 0.01"),
        ("--minutes nan", "--minutes takes a number from 0.01"),
        ("--prompts missing.txt", "Cannot read missing.txt"),
        ("--prompts blank.txt", "blank.txt holds no prompts"),
        ("--prompts broken.jsonl", "broken.jsonl, line 2: this is not valid JSON"),
        ("--load-format dummy", "cannot work with --load-format dummy"),
        ("--speculative-algorithm NGRAM", "cannot work with --speculative-algorithm"),
        ("--context-length 64", "needs a context of 128 tokens, and --context-length allows 64"),
    ],
)
def test_bad_input_is_refused_with_the_reason(model, tmp_path, monkeypatch, flags, reason):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "blank.txt").write_text("\n")
    (tmp_path / "broken.jsonl").write_text('{"prompt": "Why?"}\n{"prompt"')

    assert reason in refusal(model, "draft", *flags.split())


def test_without_torch_the_extra_is_named(model, tmp_path, monkeypatch):
    monkeypatch.setattr(train_draft, "find_spec", lambda name: None)

    assert "pip install '.[train]'" in refusal(model, tmp_path)
