"""The README's config file, with real models: chat and its adapter, vectors, ranks and pictures."""

import base64
import io
import re
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import yaml
from peft import LoraConfig, get_peft_model
from PIL import Image, ImageDraw
from transformers import AutoModelForCausalLM

from tests.support.server import Server

README = Path(__file__).parents[2] / "README.md"
pytestmark = pytest.mark.full


def write_peft_adapter(model, folder):
    torch.manual_seed(0)
    config = LoraConfig(r=8, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    get_peft_model(AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)


def red_circle():
    picture, file = Image.new("RGB", (512, 512), "white"), io.BytesIO()
    ImageDraw.Draw(picture).ellipse((100, 100, 400, 400), fill="red")
    picture.save(file, "PNG")
    url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def chat(server, model, content):
    messages = [{"role": "user", "content": content}]
    options = {"max_tokens": 16, "temperature": 0, "logprobs": True}
    (choice,) = server.post("/v1/chat/completions", model=model, messages=messages, **options)[
        "choices"
    ]
    return choice["message"]["content"], [t["logprob"] for t in choice["logprobs"]["content"]]


def ask_each(server):
    texts = ["A red fox hunts mice.", "Wolves howl at night.", "The fox catches a mouse."]
    question = "What is the capital of France?"
    colour = {"type": "text", "text": "What colour is the circle?"}
    ranked = server.post("/v1/rerank", query="Who howls?", documents=texts)
    return {
        "base": chat(server, "chat", question),
        "adapter": chat(server, "chat:sql", question),
        "vectors": [row["embedding"] for row in server.post("/v1/embeddings", input=texts)["data"]],
        "ranks": [(row["index"], row["score"]) for row in ranked],
        "picture": chat(server, "vision", [red_circle(), colour]),
    }


def test_the_readmes_config_file_serves_all_four_and_outlasts_their_workers(tmp_path, monkeypatch):
    (text,) = re.findall(r"```yaml\n(.*?)```", README.read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    Path("models.yaml").write_text(text)
    write_peft_adapter(yaml.safe_load(text)["models"]["chat"]["model-path"], "adapters/sql")
    one_tile = "--mm-process-config", '{"image": {"do_image_splitting": false}}'

    with Server(None, "--config", "models.yaml", *one_tile) as server:
        names = [card["id"] for card in server.http.get("/v1/models").json()["data"]]
        answers = ask_each(server)
        children = psutil.Process(server.process.pid).children()
        workers = [child for child in children if "ferrule.worker" in child.cmdline()]
        for worker in workers:
            worker.kill()
        after_the_kill = ask_each(server)

    assert (names, len(workers)) == (["chat", "sql", "embed", "rerank", "vision"], 4)
    assert "Paris" in answers["base"][0]
    assert answers["adapter"][1] != answers["base"][1]
    fox, wolves, other_fox = np.array(answers["vectors"])
    assert fox @ other_fox > fox @ wolves + 0.2
    assert answers["ranks"][0][0] == 1
    assert "red" in answers["picture"][0].lower()
    assert after_the_kill == answers
