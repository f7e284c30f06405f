"""From a prompt to its ids: files, tokenizers and chat templates. record_prompts.py gave the expected ids."""

import json
import tempfile
import time
import unittest
from pathlib import Path

import prompt_cases
from harness import column, decode, run
from prompt_cases import BYTES, SPLIT, SYSTEM, TEMPLATES, TEXTS, TOKENIZERS, added, config, steps

EXPECTED = dict(map(json.loads, Path(__file__).with_name("prompts.jsonl").read_text(encoding="utf-8").splitlines()))


class Prompts(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.scratch = Path(scratch.name)

    def model(self, variant="llama3", changes=None, files=None):
        folder = prompt_cases.write(Path(tempfile.mkdtemp(dir=self.scratch)), variant, changes or {}, files or {})
        return ["--model", str(folder), "--max-tokens", "1", "--pool-mib", "1"]

    def ids(self, prompts, *arguments, **options):
        return column(decode(prompts, *arguments, **options), "prompt_ids")

    def assert_refused(self, causes, *arguments, **options):
        result = run(*arguments, **options)
        self.assertEqual((result.returncode, result.stdout), (1, ""), causes)
        for cause in causes:
            self.assertIn(cause, result.stderr)

    def test_tokenizer_options_equal_transformers(self):
        for name, case in TOKENIZERS.items():
            with self.subTest(name):
                self.assertEqual(self.ids(TEXTS, "--raw", *self.model(*case)), EXPECTED[name])

    def test_other_tokenizer_options_are_refused(self):
        for cause, changes, files in (
            ("dropout", {"model": {"dropout": 0.1}}, {}),
            ("end_of_word_suffix", {"model": {"end_of_word_suffix": "</w>"}}, {}),
            ("single_word", added(single_word=True), {}),
            ("Contiguous", steps(SPLIT | {"behavior": "Contiguous"}, BYTES), {}),
            ("NFC", {"normalizer": {"type": "NFC"}}, {}),
            ("split_special_tokens", {}, config(split_special_tokens=True)),
            ("fix_mistral_regex", {}, config(fix_mistral_regex=True)),
            ("added_tokens.json", {}, {"added_tokens.json": {"<new>": 900}}),
            ("WordPiece", {"decoder": {"type": "Sequence", "decoders": [{"type": "WordPiece"}]}}, {}),
        ):
            self.assert_refused([cause, "not supported"], "--raw", "--prompt=a", *self.model("llama3", changes, files))

    def test_usual_decoders_and_tokens_listed_twice_are_accepted(self):
        spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
        pieces = {"type": "Sequence", "decoders": [spaces, *({"type": x} for x in ("ByteFallback", "Fuse", "Strip"))]}
        for name, decoder in (("llama3", {"type": "ByteLevel"}), ("llama2", pieces)):
            model = self.model(name, {"decoder": decoder}, {"added_tokens.json": {"<s>": 0}})
            self.assertEqual(self.ids(TEXTS, "--raw", *model), self.ids(TEXTS, "--raw", *self.model(name)))

    def test_chat_templates_equal_transformers(self):
        for name, files in TEMPLATES.items():
            with self.subTest(name):
                self.assertEqual(self.ids(TEXTS, "--system", SYSTEM, *self.model(files=files)), EXPECTED[name])

    def test_a_template_knows_the_date(self):
        model = self.model(files={"chat_template.jinja": "{{ strftime_now('%d %b %Y') }}"})
        before, found, after = time.strftime("%d %b %Y"), self.ids(["a"], *model), time.strftime("%d %b %Y")
        self.assertIn(found[0], [ids[1:] for ids in self.ids([before, after], "--raw", *model)])

    def test_a_template_that_fails_is_refused(self):
        for cause, files in (
            ("it has none", {}),
            ("no system role", config(chat_template="{{ raise_exception('no system role') }}")),
            ("Unexpected end of template", config(chat_template="{% if true %}")),
            ("does not state its bos_token", config(chat_template="{{ bos_token }}")),
            ("named default", config(chat_template=[{"name": "rag", "template": "a"}])),
            ("unsafe", config(chat_template="{{ messages.__class__.__name__ }}")),
            ("2,000,000 characters", config(chat_template="{{ 'a' * 2000000 }}")),
            ("sanitize_control_tokens", config(chat_template="a", sanitize_control_tokens=True)),
        ):
            self.assert_refused([cause, "pass --raw"], "--prompt=a", *self.model(files=files))

    def test_a_prompt_is_text_to_the_template(self):
        model = self.model(files={"chat_template.jinja": "<s>{{ messages[0].content }}"})
        prompts = ["{{ 1 + 1 }} {% if %}", "'\"\\n $HOME \x01 🙂"]
        self.assertEqual(self.ids(prompts, *model), self.ids(prompts, "--raw", *model))
        self.assert_refused(["UTF-8"], *model, "--prompt", b"caf\xe9")

    def test_a_prompt_comes_from_a_file_or_standard_input_in_order(self):
        model, file, text = ["--raw", *self.model()], self.scratch / "a prompt.txt", "the café\nkeys\n"
        expected = self.ids([text, "piped", "typed"], *model)
        for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")):
            file.write_text(text, encoding=encoding, newline=newline)
            found = self.ids(["typed"], *model, "--prompt-file", str(file), "--prompt-file", "-", stdin="piped")
            self.assertEqual(found, expected)

    def test_a_prompt_may_be_longer_than_an_argument(self):
        model = self.model(files={"chat_template.jinja": "{{ messages[0].content }}"})
        flags = [*model, "--eviction", "sink-window", "--budget", "16", "--prompt-file", "-"]
        self.assertEqual(self.ids([], *flags, stdin="</s>" * 50_000), [[1] * 50_000])

    def test_a_bad_prompt_file_is_named(self):
        model, file = ["--raw", *self.model()], self.scratch / "prompt.txt"
        self.assert_refused(["cannot read", "prompt.txt"], *model, "--prompt-file", str(file))
        self.assert_refused(["Is a directory"], *model, "--prompt-file", str(self.scratch))
        for content, cause in ((b"", "is empty"), (b"caf\xe9", "UTF-8"), (b"a" * (17 << 20), "limit of 16 MiB")):
            file.write_bytes(content)
            self.assert_refused([cause, "prompt.txt"], *model, "--prompt-file", str(file))
        self.assertIn("--prompt or --prompt-file is required", run(*model).stderr)


if __name__ == "__main__":
    unittest.main()
