"""kvkeep.transformers on SmolLM2-135M-Instruct, in FP32."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvkeep.transformers import ModelCache

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "What is the capital of France?",
    "Write a haiku about rain.",
    "Explain what a hash table is.",
    "Write a Python function that reverses a string.",
    "What is 17 times 23?",
    "Translate 'good morning' into Spanish.",
    "List three uses of copper.",
    "Why is the sky blue?",
    "Tell me a short story about a lighthouse.",
    "How do I boil an egg?",
]


@pytest.fixture(scope="module")
def model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(NAME)


def chat(tokenizer, question):
    messages = [{"role": "user", "content": question}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")


def test_greedy_text_is_that_of_transformers_own_cache(model, tokenizer):
    prompts = [chat(tokenizer, question) for question in QUESTIONS]
    expected = [model.generate(**prompt, max_new_tokens=24).tolist() for prompt in prompts]
    cache = ModelCache(model)
    assert [cache.generate(**prompt, max_new_tokens=24).tolist() for prompt in prompts] == expected
    assert cache.pool.stats().prefix_cache_hits >= 9 * 16  # The system prompt.


def test_calibration_brings_quantised_kv_closer_to_the_model(model, tokenizer):
    tokens = chat(tokenizer, " ".join(QUESTIONS))["input_ids"]
    options = {"max_new_tokens": 1, "logits_to_keep": 0}

    def log_probabilities(generate):
        seen = []
        with model.lm_head.register_forward_hook(lambda *call: seen.append(call[2])):
            generate(tokens, **options)
        return seen[0][0].log_softmax(-1)

    def divergence(**settings):
        actual = log_probabilities(ModelCache(model, tokenizer, **settings).generate)
        return float((expected.exp() * (expected - actual)).sum(-1).mean())

    expected = log_probabilities(model.generate)
    calibrated = divergence(kv_cache_dtype="int4")
    uncalibrated = divergence(kv_cache_dtype="int4", kv_constants=b"")
    assert 1e-4 < calibrated < min(0.03, uncalibrated)
