"""GSM8K accuracy with transformers in float32, on the prompts that `ferrule bench` sends.

python benchmarks/gsm8k.py MODEL gsm8k-test.jsonl
"""

import argparse
from copy import deepcopy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ferrule.tools.bench.gsm8k import STOP, last_number, read_questions


def answers(model, tokenizer, shots_cache, questions, most_tokens):
    """Greedily, as one batch that a row leaves when it ends. Padding sits after the shots."""
    cache, width = deepcopy(shots_cache), max(map(len, questions))
    cache.batch_repeat_interleave(len(questions))
    shots = [1] * cache.get_seq_length()
    ids = torch.tensor([[0] * (width - len(q)) + q for q in questions])
    mask = torch.tensor([shots + [0] * (width - len(q)) + [1] * len(q) for q in questions])
    outputs, texts = [[] for _ in questions], [""] * len(questions)
    live = list(range(len(questions)))
    while live:
        positions = mask.cumsum(1)[:, -ids.shape[1] :] - 1
        logits = model(ids, mask, positions, cache, logits_to_keep=1).logits
        ids, kept = logits.argmax(-1), []
        for row, (number, token) in enumerate(zip(live, ids[:, 0].tolist(), strict=True)):
            outputs[number].append(token)
            text = tokenizer.decode(outputs[number], skip_special_tokens=True)
            texts[number] = min((text.partition(stop)[0] for stop in STOP), key=len)
            ended = token == tokenizer.eos_token_id or texts[number] != text
            kept += [] if ended or len(outputs[number]) == most_tokens else [row]
        if len(kept) < len(live):
            cache.batch_select_indices(torch.tensor(kept, dtype=int))
        live, ids = [live[row] for row in kept], ids[kept]
        mask = torch.cat([mask[kept], torch.ones_like(ids)], 1)
    return texts


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("path", type=Path)
    parser.add_argument("--num-shots", type=int, default=8)
    parser.add_argument("--num-questions", type=int, default=200)
    parser.add_argument("--max-new-tokens", type=int, default=512)
    parser.add_argument("--parallel", type=int, default=10)
    o = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(o.model)
    model = AutoModelForCausalLM.from_pretrained(o.model, dtype=torch.float32)
    requests, labels = read_questions(o.path, o.num_shots, o.num_questions, o.max_new_tokens)
    prompts = [tokenizer.encode(request.prompt) for request in requests]
    shared = next(n for n, tokens in enumerate(zip(*prompts, strict=False)) if len(set(tokens)) > 1)
    cache = model(torch.tensor([prompts[0][:shared]]), logits_to_keep=1).past_key_values
    right = 0
    for first in range(0, len(prompts), o.parallel):
        questions = [prompt[shared:] for prompt in prompts[first : first + o.parallel]]
        texts = answers(model, tokenizer, cache, questions, o.max_new_tokens)
        right += sum(last_number(text) == labels[first + n] for n, text in enumerate(texts))
        print(f"{right} of {first + len(texts)} right", flush=True)


if __name__ == "__main__":
    main()
