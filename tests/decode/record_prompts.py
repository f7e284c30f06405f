"""Record in prompts.jsonl the ids that Transformers gives each of prompt_cases.py.

Needs `pip install transformers jinja2`. The tests need only the latter.
"""

import json
import tempfile
from pathlib import Path

import prompt_cases
from prompt_cases import SYSTEM, TEMPLATES, TEXTS, TOKENIZERS
from transformers import PreTrainedTokenizerFast


def main() -> None:
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        for name, case in TOKENIZERS.items():
            tokenizer = PreTrainedTokenizerFast.from_pretrained(prompt_cases.write(Path(scratch, name), *case))
            lines.append([name, tokenizer(TEXTS)["input_ids"]])
        for name, files in TEMPLATES.items():
            folder = prompt_cases.write(Path(scratch, name), "llama3", {}, files)
            chats = [[{"role": "system", "content": SYSTEM}, {"role": "user", "content": text}] for text in TEXTS]
            tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
            lines.append([name, tokenizer.apply_chat_template(chats, add_generation_prompt=True)["input_ids"]])
    Path(__file__).with_name("prompts.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


if __name__ == "__main__":
    main()
