"""The models that the examples use. `python -m tests.examples.models` downloads them."""

import json
import os
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "docs" / "examples"
GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_COMMON = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]
_TOKENIZER = ["tokenizer_config.json", "vocab.json", "merges.txt"]
FILES = {
    GPT2: [*_COMMON, *_TOKENIZER],
    DISTILGPT2: [*_COMMON, *_TOKENIZER],
    SMOLLM2: [*_COMMON, *_TOKENIZER, "special_tokens_map.json"],
}


def fetch(*models):
    """Downloads whatever the cache lacks, and touches no network if it lacks nothing."""
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    for model in models or FILES:
        for name in FILES[model]:
            if not isinstance(try_to_load_from_cache(model, name), str):
                hf_hub_download(model, name)


def offline():
    """The environment for a program that is to use the fetched models."""
    return {**os.environ, "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}


_PLAIN = """
import json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
name, prompts, max_tokens = json.loads(sys.argv[1])
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
texts = []
for prompt in prompts:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=max_tokens, do_sample=False)
    texts.append(tokenizer.decode(ids[0, inputs.input_ids.shape[1]:], skip_special_tokens=True))
print(json.dumps(texts))
"""


def plain_texts(model, prompts, max_tokens):
    """The greedy continuations by transformers alone, in one process of its own."""
    command = [sys.executable, "-c", _PLAIN, json.dumps([model, prompts, max_tokens])]
    env = {**offline(), "OMP_NUM_THREADS": "1"}
    return json.loads(subprocess.check_output(command, env=env, timeout=170))


if __name__ == "__main__":
    fetch()
