"""Tests the plug-in inside stock llama.cpp's own programs: test_llama_cpp.py build/llama-cpp [--whole]"""

import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
import unittest
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

BUILD = Path(sys.argv[1]).resolve()
IS_WHOLE = "--whole" in sys.argv
TEXT = Path(__file__).parents[2] / "LICENSE"
STOCK = {name: value for name, value in os.environ.items() if name != "GGML_BACKEND_PATH"}
PLUGGED = STOCK | {"GGML_BACKEND_PATH": str(BUILD / "bin/libggml-kvcache.so")}
IS_ON = "kvcache: computing flash attention"
GAVE_UP = "kvcache: left attention to ggml"


def run(program, *arguments, environment=PLUGGED):
    command = [BUILD / "bin" / program, *map(str, arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, errors="replace", check=False)
    said = result.stdout + result.stderr
    assert result.returncode == 0, "\n".join(line for line in said.splitlines() if "OK" not in line)[-4000:]
    assert GAVE_UP not in said, said[said.find(GAVE_UP) :][:300]
    return said


class Operations(unittest.TestCase):
    def test_ggmls_cases_agree_with_its_reference_in_two_contexts_at_once(self):
        served = r"type_K=(b?f16|q[48]_0),type_V=(b?f16|q[48]_0)"
        short = [] if IS_WHOLE else ["-p", rf"hsk=(64|72|128|576),.*kv=(\d\d\d?|1024),nb=(\d|75),.*prec=f32,{served}"]
        said = run("test-backend-ops", "-b", "CPU", "-o", "FLASH_ATTN_EXT", "-j", 2, *short)
        self.assertIn(IS_ON, said)
        passed, total = map(int, re.search(r"(\d+)/(\d+) tests passed", said).groups())
        print(f"{passed} of ggml's {total} cases passed", file=sys.stderr)
        self.assertEqual(passed, total)
        self.assertGreater(total, 500)


class Loading(unittest.TestCase):
    def loaded_after(self, *lines):
        """What the plug-in says when it is merely loaded, as under LD_PRELOAD."""
        script = ["from ctypes import *", *lines, "CDLL('./libggml-kvcache.so')"]
        command = [sys.executable, "-c", "\n".join(script)]
        return subprocess.run(command, cwd=BUILD / "bin", env=STOCK, capture_output=True, text=True, check=True).stderr

    def test_it_starts_by_itself_if_the_cpu_back_end_is_there_already(self):
        said = self.loaded_after("CDLL('./libggml.so', RTLD_GLOBAL).ggml_backend_load_all_from_path(b'.')")
        self.assertIn(IS_ON, said)

    def test_it_names_what_a_program_lacks(self):
        self.assertEqual(self.loaded_after(), "")
        said = self.loaded_after("CDLL('./libggml-kvcache.so').ggml_backend_init()")
        self.assertRegex(said, "the plug-in is off, because .* BUILD_SHARED_LIBS=ON")


class Divergence(unittest.TestCase):
    def check(self, model, keys, values, *flags):
        """The plug-in is as close to stock as stock's own two ways of computing attention are to each other."""
        context = 2048 if IS_WHOLE and model == "model" else 512
        with tempfile.TemporaryDirectory() as folder:
            common = ["-m", BUILD / f"{model}.gguf", "-c", context, "--chunks", 1, "-ctk", keys, *flags]
            common += ["--kl-divergence-base", f"{folder}/logits"]
            text = Path(folder, "text")
            text.write_text(TEXT.read_text(encoding="utf-8") * 2, encoding="utf-8")  # the program wants two chunks

            def divergence(*more, environment):
                said = run("llama-perplexity", *common, "--kl-divergence", *more, environment=environment)
                return float(re.search(r"Mean\s+KLD:\s+(\S+)", said).group(1))

            run("llama-perplexity", *common, "-f", text, "-fa", "on", environment=STOCK)
            stock = divergence("-fa", "off", environment=STOCK)  # which cannot quantize values
            if values != "f16":
                run("llama-perplexity", *common, "-f", text, "-fa", "on", "-ctv", values, environment=STOCK)
            ours = divergence("-ctv", values, environment=PLUGGED)
        print(f"KL of {model} in {keys}, {values}: {ours} from stock; stock's own is {stock}", file=sys.stderr)
        self.assertGreater(ours, 5e-6, "the result is stock's own, so the plug-in did not compute it")
        self.assertLess(ours, 1.5 * stock)

    def test_a_real_model(self):
        for keys, values in [("f16", "f16"), ("q8_0", "q8_0"), ("q4_0", "f16"), *[("q4_0", "q4_0")] * IS_WHOLE]:
            with self.subTest(keys=keys, values=values):
                self.check("model", keys, values)

    def test_windows_and_a_soft_cap_in_prompts_and_in_decoding(self):
        for tokens in (128, 2):
            with self.subTest(tokens=tokens):
                self.check("gemma2", "f16", "f16", "-ub", tokens)


@contextmanager
def server(*flags, environment=PLUGGED):
    """Yields a function that posts to it, and one that reads its log."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(path, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, {"Content-Type": "application/json"})
        with opener.open(request, timeout=300) as reply:
            return json.load(reply)

    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w") as output:
        command = [BUILD / "bin/llama-server", "-m", BUILD / "model.gguf", "--port", str(port), *flags]
        process = subprocess.Popen(
            [*command, "--slot-save-path", folder], env=environment, stdout=output, stderr=subprocess.STDOUT
        )

        def log():
            return Path(folder, "log").read_text(errors="replace")

        try:
            while True:
                assert process.poll() is None, log()
                try:
                    post("/health")
                    break
                except OSError:
                    time.sleep(0.1)
            yield post, log
            assert GAVE_UP not in log(), log()
        finally:
            process.terminate()
            process.wait()


def chat(post, question, **options):
    system = "You are a geography teacher. You answer every question in one short sentence. " * 20
    messages = [{"role": "system", "content": system}, {"role": "user", "content": question}]
    reply = post("/v1/chat/completions", {"messages": messages, "temperature": 0, "max_tokens": 16} | options)
    return reply["choices"][0]["message"]["content"], reply["timings"]["cache_n"]


class Server(unittest.TestCase):
    def test_four_chats_at_once_with_prompt_reuse_and_a_saved_slot(self):
        capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome", "Germany": "Berlin"}
        questions = [f"What is the capital of {country}?" for country in capitals]
        for flags in ([], ["-ctk", "q8_0", "-ctv", "q8_0", "-np", "4", "--no-kv-unified"]):
            with self.subTest(flags=flags), server("-c", "4096", *flags) as (post, log), ThreadPoolExecutor(4) as pool:
                self.assertEqual(log().count(IS_ON), 1)
                answers = list(pool.map(lambda slot: chat(post, questions[slot], id_slot=slot), range(4)))
                for (answer, _), capital in zip(answers, capitals.values(), strict=True):
                    self.assertIn(capital, answer)

                answer, reused = chat(post, questions[1], id_slot=1)
                self.assertIn("Tokyo", answer)
                self.assertGreater(reused, 300)

                saved = post("/slots/1?action=save", {"filename": "japan"})["n_saved"]
                post("/slots/3?action=erase", {})
                self.assertEqual(post("/slots/3?action=restore", {"filename": "japan"})["n_restored"], saved)
                self.assertEqual(chat(post, questions[1], id_slot=3), (answer, reused))

    def test_flash_attention_stays_on_in_one_graph_and_the_context_shifts(self):
        with server("-c", "256", "-np", "1", "--context-shift", "-lv", "4") as (post, log):
            prompt = ", ".join(map(str, range(100, 141))) + ","
            reply = post("/completion", {"prompt": prompt, "temperature": 0, "n_predict": 150, "n_keep": 8})
            self.assertEqual(reply["content"], "".join(f" {number}," for number in range(141, 171)))
            self.assertRegex(log(), "context shift")
            self.assertRegex(log(), "Flash Attention.*enabled")
            self.assertEqual(set(re.findall(r"splits = (\d+)", log())), {"1"})

    def test_another_revision_is_declined_and_runs_as_stock(self):
        with tempfile.TemporaryDirectory() as folder:
            source = 'const char* ggml_commit(void) { return "0123abc"; }'
            compile_it = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/other.so"]
            subprocess.run(compile_it, input=source, text=True, check=True)
            with server("-c", "1024", environment=PLUGGED | {"LD_PRELOAD": f"{folder}/other.so"}) as (post, log):
                self.assertRegex(log(), "kvcache: the plug-in is off, because it was built for .* commit 0123abc")
                self.assertNotIn(IS_ON, log())
                self.assertIn("Paris", chat(post, "What is the capital of France?")[0])


if __name__ == "__main__":
    unittest.main(argv=[sys.argv[0], "-v", *(word for word in sys.argv[2:] if word != "--whole")])
