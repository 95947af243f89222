"""GSM8K accuracy of Ferrule and of transformers in float32, on the prompts of `ferrule bench`.

    python benchmarks/gsm8k.py MODEL gsm8k-test.jsonl

Token by token, transformers would take hours on two cores. So it reads each of Ferrule's answers in
one pass, and keeps it up to the first token that it would not choose. There it puts its own, and
Ferrule guesses the rest again. Every token of its answer is thus its own greedy choice.
"""

import argparse
from copy import deepcopy
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ferrule
from ferrule.tools.bench.gsm8k import STOP, last_number, read_questions


class Reference:
    def __init__(self, model, prompts):
        self.model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
        columns = enumerate(zip(*prompts, strict=False))
        self.shared = next(n for n, tokens in columns if len(set(tokens)) > 1)
        shots = torch.tensor([prompts[0][: self.shared]])
        self.cache = self.model(shots, logits_to_keep=1).past_key_values

    def correct(self, prompt, guess):
        """Its own tokens, for as far as the guess leads."""
        ids, cache = torch.tensor([prompt[self.shared :] + guess[:-1]]), deepcopy(self.cache)
        logits = self.model(ids, None, None, cache, logits_to_keep=len(guess)).logits
        own = logits[0].argmax(-1).tolist()
        return own[: 1 + next((n for n, token in enumerate(own) if token != guess[n]), len(own))]


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("path", type=Path)
    parser.add_argument("--num-shots", type=int, default=8)
    parser.add_argument("--num-questions", type=int, default=200)
    parser.add_argument("--max-new-tokens", type=int, default=256)
    o = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(o.model)
    requests, labels = read_questions(o.path, o.num_shots, o.num_questions, o.max_new_tokens)
    prompts = [tokenizer.encode(request.prompt) for request in requests]

    def ended(answer):
        stopped = any(stop in tokenizer.decode(answer) for stop in STOP)
        return stopped or tokenizer.eos_token_id in answer or len(answer) == o.max_new_tokens

    def report(name, answers):
        texts = tokenizer.batch_decode(answers, skip_special_tokens=True)
        texts = [min((text.partition(stop)[0] for stop in STOP), key=len) for text in texts]
        right = sum(last_number(text) == label for text, label in zip(texts, labels, strict=True))
        print(f"{name}: {right} of {len(labels)} right", flush=True)

    reference, ours, theirs = Reference(o.model, prompts), [], [[] for _ in prompts]
    with ferrule.Engine(model_path=o.model) as engine:
        while left := [n for n, answer in enumerate(theirs) if not ended(answer)]:
            print(f"{len(left)} answers to go", flush=True)
            limits = (o.max_new_tokens - len(theirs[n]) for n in left)
            params = [{"temperature": 0, "stop": list(STOP), "max_new_tokens": n} for n in limits]
            texts = [prompts[n] + theirs[n] for n in left]
            guesses = [r["output_ids"] for r in engine.generate(None, params, input_ids=texts)]
            if not ours:
                report("Ferrule", ours := guesses)
            for n, text, guess in zip(left, texts, guesses, strict=True):
                theirs[n] += reference.correct(text, guess)
    report("transformers", theirs)
    print(f"{sum(a == b for a, b in zip(ours, theirs, strict=True))} answers are the same")


if __name__ == "__main__":
    main()
