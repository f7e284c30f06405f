"""Record in expected.json what Hugging Face Transformers generates, in float32, for the decode tests.

Needs `pip install torch transformers`. The tests need neither.
"""

import json
import tempfile
from pathlib import Path
from typing import Any

import tiny_models
import torch
import transformers
from transformers import AutoModelForCausalLM, DynamicCache, PreTrainedTokenizerFast

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEW_TOKENS = 64
CHAT_PROMPTS = [
    "Explain how a rainbow forms.",
    "Où est le café? Décris la crème brûlée, naïve señor Müller.",
    "Write a story about 🐢 and 🚀, with a 👩‍🔬 who says 你好.",
    "What is 12345 + 67.89, and what happened in 1969?  2024 is  ½ of ٣?",
    "Explain this code:\n\n```python\ndef f(x):\n\tif x <= 1:\n        return [x]\n    return f(x-1) + [x**2]\n```\n",
]
RAW_PROMPTS = [
    "Once upon a time, in 1492, there's a café",
    "for (int i = 0; i < 10; ++i) {\r\n    total += 0x1F;   ",
    " the keys</s> and the values<s>then <|im_end|> I'LL go 🙂",
]


def generate(model: Any, prompt_ids: list[int]) -> list[int]:
    """Greedy, and on past the end of the answer."""
    ids, fed, cache = list(prompt_ids), 0, None
    with torch.no_grad():
        for _ in range(NEW_TOKENS):
            result = model(torch.tensor([ids[fed:]]), past_key_values=cache, use_cache=True)
            fed, cache = len(ids), result.past_key_values
            ids.append(int(result.logits[0, -1].argmax()))
    return ids[len(prompt_ids) :]


def record(name: str, tokenizer: Any, prompts: list[str], chat: bool) -> list[dict[str, Any]]:
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    cases = []
    for prompt in prompts:
        if chat:
            messages = [{"role": "user", "content": prompt}]
            ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
        else:
            ids = tokenizer(prompt)["input_ids"]
        output = generate(model, ids)
        cases.append({"prompt": prompt, "prompt_ids": ids, "output_ids": output})
        if name == MODEL:
            cases[-1]["text"] = tokenizer.decode(output, skip_special_tokens=True)
    return cases


class RoundedCache(DynamicCache):  # type: ignore[misc]
    def update(self, keys: Any, values: Any, *arguments: Any, **options: Any) -> Any:
        return super().update(keys.bfloat16().float(), values.bfloat16().float(), *arguments, **options)


def record_quality(folder: str, tokenizer: Any) -> list[dict[str, Any]]:
    """The figures of kvcache-quality for f32 and bf16 storage."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor(tokenizer(tiny_models.QUALITY_TEXT)["input_ids"][:256])
    with torch.no_grad():
        runs = [model(ids[None], past_key_values=cache).logits[0, :-1] for cache in (None, RoundedCache())]
    exact, _ = logs = [logits.double().log_softmax(-1) for logits in runs]
    return [
        {
            "perplexity": float(torch.nn.functional.nll_loss(found, ids[1:]).exp()),
            "kl": float((exact.exp() * (exact - found)).sum(-1).mean()),
            "top1_agreement": float((exact.argmax(-1) == found.argmax(-1)).double().mean()),
        }
        for found in logs
    ]


def main() -> None:
    # Runs tokenizer.json as it is written. The AutoTokenizer of Transformers 5 rebuilds this model's
    # tokenizer as GPT-2's, without the step that splits digits.
    tokenizer = PreTrainedTokenizerFast.from_pretrained(MODEL)
    sets = {"chat": record(MODEL, tokenizer, CHAT_PROMPTS, True), "raw": record(MODEL, tokenizer, RAW_PROMPTS, False)}
    for variant in tiny_models.VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            tiny_models.write_model(Path(folder), variant)
            tiny = PreTrainedTokenizerFast(tokenizer_file=f"{folder}/tokenizer.json")
            sets[variant] = record(folder, tiny, RAW_PROMPTS, False)
            if variant == "llama3":
                sets["quality"] = record_quality(folder, tiny)

    lines = [f'"transformers": "{transformers.__version__}"']
    for name, cases in sets.items():
        rows = ",\n".join("  " + json.dumps(case, ensure_ascii=False) for case in cases)
        lines.append(f'"{name}": [\n{rows}\n]')
    Path(__file__).with_name("expected.json").write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
