"""The Engine follows whatever sentence-transformers saves, as that library itself does."""

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from ferrule import Engine
from ferrule.weights.hub import find_model
from tests.support.checkpoints import with_tokenizer
from tests.support.pooling import write_pooler

TEXTS = ["Hello there", "What Is The Capital of Peru? " * 12]
PAIRS = [("a cat", "A dog."), ("Which way is north? " * 9, "Look at the stars. " * 11)]
EXACT = {"executor": "torch", "device": "cpu", "dtype": "float32", "max_total_tokens": 4096}
PAIR_TEMPLATE = """\
{%- for m in messages if m.role in ("system", "query", "document") -%}
<|im_start|>{{ m.role }} {{ m.content }}<|im_end|>
{%- endfor %}Relevant?"""


def embeddings(replies):
    return np.array([reply["embedding"] for reply in replies])


async def test_dense_stages_prompts_and_length_come_from_the_folder(tmp_path):
    write_pooler(
        with_tokenizer(tmp_path, find_model("intfloat/e5-small-v2", weights=False)),
        "bert",
        vocab_size=30522,
    )
    torch.manual_seed(0)
    stages = [
        modules.Transformer(str(tmp_path), max_seq_length=32),
        modules.Pooling(96, "mean", include_prompt=False),
        modules.Dense(96, 40),
        modules.LayerNorm(40),
        modules.Dense(40, 24, bias=False, activation_function=None),
        modules.Normalize(),
    ]
    prompts = {"query": "find this: ", "document": "keep: "}
    oracle = SentenceTransformer(modules=stages, prompts=prompts, default_prompt_name="document")
    oracle.save(str(tmp_path / "saved"), create_model_card=False)

    with Engine(tmp_path / "saved", dtype="float32", allow_auto_truncate=True) as engine:
        usual, asked = engine.encode(TEXTS), await engine.async_encode(TEXTS, prompt_name="query")

    np.testing.assert_allclose(embeddings(usual), oracle.encode(TEXTS), atol=2e-3)
    np.testing.assert_allclose(embeddings(asked), oracle.encode_query(TEXTS), atol=2e-3)
    assert usual[1]["meta_info"]["prompt_tokens"] == 32


def test_a_chat_model_embeds_with_the_flag(tiny_llama):
    oracle = SentenceTransformer(str(tiny_llama), model_kwargs={"dtype": "float32"})[0]
    inputs = oracle.tokenizer(TEXTS[1], return_tensors="pt")
    expected = oracle.model(**inputs).last_hidden_state[0, -1].detach().numpy()

    with Engine(tiny_llama, is_embedding=True) as engine:
        first, again = engine.encode(TEXTS[1]), engine.encode(TEXTS[1])

    assert first["embedding"] @ expected / np.linalg.norm(expected) == pytest.approx(1, abs=1e-4)
    assert again["embedding"] == first["embedding"]
    assert again["meta_info"]["cached_tokens"] > 0


async def test_a_reranker_with_its_own_template_and_answers(tiny_llama, tmp_path):
    oracle = CrossEncoder(
        str(tiny_llama),
        model_kwargs={"dtype": "float32"},
        processor_kwargs={"chat_template": PAIR_TEMPLATE},
    )
    oracle.save(str(tmp_path), create_model_card=False)

    with Engine(tmp_path) as engine:
        plain, told = engine.rerank(PAIRS), await engine.async_rerank(PAIRS, instruct="Be strict.")
        scores, tokens = engine.score([5, 6], [[7], [8, 9]], [3, 4], apply_softmax=True)
        assert (await engine.async_score([5, 6], [[7], [8, 9]], [3, 4], apply_softmax=True))[
            0
        ] == scores

    np.testing.assert_allclose(embeddings(plain), oracle.predict(PAIRS), atol=0.01)
    np.testing.assert_allclose(
        embeddings(told), oracle.predict(PAIRS, prompt="Be strict."), atol=0.01
    )
    assert (np.sum(scores, 1), tokens) == (pytest.approx([1, 1]), 7)


def test_a_reward_model_scores_the_last_token_that_is_no_padding(tmp_path):
    expected = write_pooler(tmp_path, "llama reward", pad_token_id=2)

    with Engine(tmp_path, skip_tokenizer_init=True) as engine:
        got = engine.encode(input_ids=[5, 2, 6, 2, 2])["embedding"]

    assert got == pytest.approx(expected([5, 2, 6, 2, 2]), abs=0.02)


@pytest.mark.full
@pytest.mark.parametrize("executor", ["native", "torch"])
def test_e5_agrees_with_sentence_transformers(executor):
    folder, texts = find_model("intfloat/e5-small-v2"), [f"query: {text}" for text in TEXTS]

    with Engine(folder, **EXACT if executor == "torch" else {}) as engine:
        got = embeddings(engine.encode(texts))

    assert (got * SentenceTransformer(str(folder)).encode(texts)).sum(1).min() > 0.9999
