"""Tokenizers and chat templates, each with an option or a place that a reader could overlook."""

import json
from pathlib import Path
from typing import Any

import tiny_models
from tiny_models import Json

TEXTS = ["the  keys</s> then <s>the 12 XY é\n", " the\nthe <pad> token"]
SYSTEM = ' "é" <b> '
TOKENS = {"bos_token": "<s>", "eos_token": {"__type": "AddedToken", "content": "</s>", "normalized": False}}
TURNS = "{% for m in messages %}{{ '[' + m['role'] + ']' + m.content | trim + eos_token + '\\n' }}{% endfor %}"
BLOCKS = """{{- bos_token }}
{# a comment #}
{% if date is not defined %}
    {% set date = "1 Jan 2000" %}
{% endif %}
{% set seen = namespace(turns=0) %}
{% for m in messages %}
    {% if m.role == "system" %}{{ m | tojson }} on {{ date }}{% continue %}{% endif %}
    {% generation %}{{ m.content.strip()[::-1] }}{% endgeneration %}
    {% set seen.turns = seen.turns + 1 %}
{% endfor %}
{% if tools is none and add_generation_prompt %}
{{ seen.turns }}{{ pad_token }}{{ image_token }}:
{% endif %}
"""

SPLIT = {"type": "Split", "pattern": {"Regex": r"\p{L}+"}, "behavior": "Isolated", "invert": False}
BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": False}
MARKS = {"type": "Metaspace", "replacement": "▁"}


def steps(*pre_tokenizers: Json) -> Json:
    return {"pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers}}


def added(**options: bool) -> Json:
    return {"added_tokens": [token | options for token in tiny_models.tokenizer("llama2")["added_tokens"]]}


def with_end() -> Json:
    processor = tiny_models.tokenizer("llama3")["post_processor"]
    processor["single"] = [*processor["single"], processor["single"][0]]
    return {"post_processor": processor}


def config(**fields: Any) -> Json:
    return {"tokenizer_config.json": fields}


UNKNOWN = {"byte_fallback": False, "unk_token": "</s>"}
# The variant, changes to its tokenizer.json, and other files.
TOKENIZERS: dict[str, tuple[str, Json, Json]] = {
    "invert, isolated": ("llama3", steps(SPLIT | {"invert": True}, BYTES), {}),
    "invert, removed": ("llama3", steps(SPLIT | {"invert": True, "behavior": "Removed"}, BYTES), {}),
    "removed": ("llama3", steps(SPLIT | {"behavior": "Removed", "pattern": {"String": " "}}, BYTES), {}),
    "empty matches": ("llama3", steps(SPLIT | {"pattern": {"Regex": "^t|(?=y)"}}, BYTES), {}),
    "split after bytes": ("llama3", steps(BYTES, SPLIT), {}),
    "add_prefix_space": ("llama3", steps(SPLIT, BYTES | {"add_prefix_space": True, "use_regex": True}), {}),
    "end token": ("llama3", with_end(), {}),
    "normalized": ("llama2", added(normalized=True), {}),
    "lstrip": ("llama3", added(lstrip=True), {}),
    "rstrip": ("mistral", added(rstrip=True), {}),
    "no byte_fallback": ("llama2", {"model": {"byte_fallback": False}}, {}),
    "unk_token": ("llama2", {"model": UNKNOWN}, {}),
    "fuse_unk": ("llama2", {"model": UNKNOWN | {"fuse_unk": True}}, {}),
    "spaces as they are": ("llama2", {"normalizer": None}, {}),
    "metaspace splits": ("mistral", steps(MARKS | {"prepend_scheme": "always", "split": True}), {}),
    "metaspace never": ("mistral", steps(MARKS | {"prepend_scheme": "never", "split": False}), {}),
    "special tokens of the config": ("llama3", {}, config(pad_token="<pad>", additional_special_tokens=["the"])),
    "added_tokens_decoder": (
        "llama3",
        {},
        config(added_tokens_decoder={"0": {"content": "<s>", "lstrip": True}, "300": {"content": "XY"}}),
    ),
}
TEMPLATES: dict[str, Json] = {
    "a start token before the turns": config(chat_template="{{ bos_token }}" + TURNS, **TOKENS),
    "blocks, filters and tests": config(chat_template=BLOCKS, image_token="<i>", pad_token=None, **TOKENS),
    "the file comes first": config(chat_template=TURNS, **TOKENS) | {"chat_template.jinja": BLOCKS},
    "a named file": config(chat_template=BLOCKS, **TOKENS) | {"additional_chat_templates/default.jinja": TURNS},
    "a list": config(
        chat_template=[{"name": "tool_use", "template": BLOCKS}, {"name": "default", "template": TURNS}], **TOKENS
    ),
    "special_tokens_map": config(chat_template=TURNS, eos_token="<s>") | {"special_tokens_map.json": TOKENS},
}


def write(folder: Path, variant: str, changes: Json, files: Json) -> Path:
    tokenizer = tiny_models.tokenizer(variant)
    tokenizer |= changes | {"model": tokenizer["model"] | changes.get("model", {})}
    tiny_models.write_model(folder, variant)
    for name, content in (files | {"tokenizer.json": tokenizer}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content), encoding="utf-8")
    return folder
