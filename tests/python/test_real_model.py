"""SmolLM2, and the samples and examples that use it."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from kvcache.transformers import PagedCache

ROOT = Path(__file__).resolve().parents[2]
NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = [
    "The keeper of the lighthouse climbed the stairs every night, lit the lamp, and wrote in his book that",
    "def fibonacci(n):",
    "The keeper of the lighthouse climbed the stairs every night, lit the lamp, and slept. Où est le café?",
]


@pytest.fixture(scope="module")
def model():
    return transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)


@pytest.fixture(scope="module")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(NAME, padding_side="left")


def test_the_stock_tokens_cold_padded_and_reused(model, tokenizer):
    def tokens(inputs, **options):
        return model.generate(**inputs, max_new_tokens=20, do_sample=False, **options).tolist()

    one, padded = (tokenizer(rows, padding=True, return_tensors="pt") for rows in (PROMPTS[:1], PROMPTS))
    lengths, expected = padded["attention_mask"].sum(1).tolist(), tokens(padded)
    cache = PagedCache(model, storage="f32")
    assert tokens(one, cache=cache) == [expected[0][-lengths[0] - 20 :]]
    assert cache.cached_tokens == [0]
    assert tokens(padded, cache=cache) == expected
    assert cache.cached_tokens[:2] == [lengths[0] - 1, 0] and cache.cached_tokens[2] > 10
    assert tokens(padded, cache=cache) == expected
    assert cache.cached_tokens == [length - 1 for length in lengths]


@pytest.mark.parametrize("page", ["README.md", "docs/python.md"])
def test_the_samples_that_generate(model, tokenizer, page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(model.generation_config, "max_new_tokens", 3)
    samples = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)
    samples = [sample for sample in samples if "PagedCache" in sample]
    assert samples
    names = {"model": model, "inputs": tokenizer("One, two, three, four,", return_tensors="pt")}
    for sample in samples:
        exec(sample, names)
        assert tokenizer.decode(names.pop("output")[0]).startswith("One, two, three, four, five")


def test_the_examples(model, monkeypatch, capsys):
    folder = ROOT / "examples/transformers"
    monkeypatch.setattr(transformers.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: model)
    assert runpy.run_path(str(folder / "paged_cache.py"))["PagedCache"] is PagedCache
    runpy.run_path(str(folder / "generate.py"), run_name="__main__")
    assert re.findall(r"^(\[\d+\]) The sky", capsys.readouterr().out, re.MULTILINE) == ["[0]", "[8]"]

    monkeypatch.setattr(sys, "argv", ["", "--tokens", "70", "--new-tokens", "2", "--storage", "f32", "int4"])
    runpy.run_path(str(folder / "benchmark.py"), run_name="__main__")
    stock, exact, int4 = (float(line.split("|")[-2]) for line in capsys.readouterr().out.splitlines()[2:])
    assert stock == 0 and abs(exact) < 1e-7 and 1e-6 < int4 < 0.5


def test_the_comparison_for_a_gpu_passes_on_the_cpu(monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "results.json"), "--device", "cpu"])
    assert runpy.run_path(str(ROOT / "bench/gpu/compare_generate.py"))["main"]() == 0
    assert len(json.loads((tmp_path / "results.json").read_text())) == 6
