"""lm-evaluation-harness scores a multiple-choice task through the server, as it does transformers
on the same file. With `-s` it prints scores and times. KVKEEP_TEST_ITEMS sets the size."""

import json
import os
import random
import re
import time
from pathlib import Path

import pytest
from harness import COMPUTED, Server
from page_settings import PORT, settings

ITEMS = int(os.environ.get("KVKEEP_TEST_ITEMS", "8"))
SHOTS = 8
# In nats. The server rounds activations and KV to 16 bits, and transformers keeps 32.
NOISE = 0.05

NAMES = ("Ann", "Ben", "Carl", "Dora", "Eve", "Fred", "Gina", "Hugo")
COLOURS = ("red", "green", "blue", "white", "dark brown", "pale yellow")
THINGS = ("hat", "boat", "bicycle", "kettle", "umbrella", "door")


def item(generator):
    names, colours = generator.sample(NAMES, 4), generator.sample(COLOURS, 4)
    thing, label = generator.choice(THINGS), generator.randrange(4)
    facts = (f"{name} has a {colour} {thing}." for name, colour in zip(names, colours, strict=True))
    question = f"{' '.join(facts)}\nQuestion: What colour is {names[label]}'s {thing}?\nAnswer:"
    return {"question": question, "choices": colours, "label": label}


@pytest.fixture(scope="module")
def task(tmp_path_factory):
    """As in MMLU, every question follows the same examples."""
    folder, generator = tmp_path_factory.mktemp("task"), random.Random(1)
    files = {split: str(folder / f"{split}.jsonl") for split in ("train", "test")}
    for split, count in ("train", SHOTS), ("test", ITEMS):
        Path(files[split]).write_text("\n".join(json.dumps(item(generator)) for _ in range(count)))
    return {
        "task": "colours",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": files, "cache_dir": str(folder)},
        "output_type": "multiple_choice",
        "test_split": "test",
        "fewshot_split": "train",
        "fewshot_config": {"sampler": "first_n"},
        "num_fewshot": SHOTS,
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    }


def evaluate(title, task, backend, arguments):
    """The accuracy, and each choice's log-likelihood."""
    import lm_eval  # Late, since it reads the environment as it is imported.
    from lm_eval.api.registry import get_model

    model = get_model(backend).create_from_arg_string(arguments)
    start = time.monotonic()
    results = lm_eval.simple_evaluate(model, tasks=[dict(task)], bootstrap_iters=0)
    accuracy = results["results"]["colours"]["acc,none"]
    print(
        f"\n{title}: accuracy {accuracy:.3f} on {ITEMS} items, in {time.monotonic() - start:.1f} s"
    )
    samples = sorted(results["samples"]["colours"], key=lambda sample: sample["doc_id"])
    return accuracy, [[score for score, _ in sample["filtered_resps"]] for sample in samples]


def test_the_harness_scores_a_task_as_transformers_does_and_hits_the_cache(task, monkeypatch):
    if not (path := os.environ.get("KVKEEP_TEST_MODEL_F16")):
        pytest.skip("KVKEEP_TEST_MODEL_F16 is not set")
    for variable in "HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY":
        monkeypatch.setenv(variable, "1")
    model = Path(path).absolute()
    on_file = f"pretrained={model.parent},gguf_file={model.name},dtype=float32,device=cpu"
    reference_accuracy, reference = evaluate("transformers", task, "hf", on_file)

    command = settings("evaluate.sh", "test")
    backend, arguments = re.search(r"--model (\S+).*--model_args (\S+)", command, re.S).groups()
    results, computed = [], []
    for flag in "--no-enable-prefix-caching", "--enable-prefix-caching":
        flags = "--port", PORT, "--served-model-name", "test", flag
        with Server(*flags, model=model, defaults=()) as server:
            results.append(evaluate(f"kvkeep serve {flag}", task, backend, arguments))
            computed.append(server.metrics()[COMPUTED])
    assert results[0] == results[1]

    accuracy, scores = results[1]
    pairs = list(zip(scores, reference, strict=True))
    worst = max(abs(a - b) for ours, theirs in pairs for a, b in zip(ours, theirs, strict=True))
    print(f"Log-likelihoods differ by at most {worst:.4f}.")
    print(f"Tokens computed: {computed[0]:.0f} without prefix caching, and {computed[1]:.0f} with.")
    assert worst < NOISE
    near_ties = sum(sorted(row)[-1] - sorted(row)[-2] < 2 * worst for row in reference)
    assert round(abs(accuracy - reference_accuracy) * ITEMS) <= near_ties
    assert computed[1] < computed[0] / 4
