"""Print prompts.jsonl: the ids that Transformers gives each of prompt_cases.py.

Needs `pip install transformers jinja2`. The tests need only the latter.
"""

import json
import tempfile
from pathlib import Path

import prompt_cases
from prompt_cases import SYSTEM, TEMPLATES, TEXTS, TOKENIZERS
from transformers import PreTrainedTokenizerFast


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in TOKENIZERS.items():
            tokenizer = PreTrainedTokenizerFast.from_pretrained(prompt_cases.write(Path(scratch, name), *case))
            print(json.dumps([name, tokenizer(TEXTS)["input_ids"]]))
        for name, files in TEMPLATES.items():
            folder = prompt_cases.write(Path(scratch, name), "llama3", {}, files)
            chats = [[{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}] for text in TEXTS]
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
            print(json.dumps([name, tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]]))


if __name__ == "__main__":
    main()
