"""Fetching by name, from a stand-in for the hub on the loopback address."""

import hashlib
import http.server
import json
import os
import shutil
import tempfile
import threading
import unittest
from pathlib import Path
from urllib.parse import unquote

import tiny_models
from harness import decode, run

COMMIT = "c0ffee" * 6


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        file = self.server.model / unquote(self.path.removesuffix("?stored").rsplit("/", 1)[1])
        exists = self.path.startswith("/owner/tiny/resolve/") and file.exists()
        self.body = file.read_bytes() if exists else b""
        self.server.requests.append((self.path, self.headers["Authorization"]))
        if self.command == "GET" and self.server.redirects and "?" not in self.path:
            self.body = b""
            self.send_response(302)
            self.send_header("Location", f"http://localhost:{self.server.server_port}{self.path}?stored")
        elif self.command == "GET" and self.server.failures:
            self.send_response(self.server.failures.pop())
        else:
            self.send_response(200 if exists else 404)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(self.body).hexdigest()}"')
        self.send_header("Content-Length", str(len(self.body)))
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(self.body[:1000] if self.server.cuts_weights and "safetensors" in self.path else self.body)

    def log_message(self, *_):
        pass


class Hub(unittest.TestCase):
    def setUp(self):
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
        self.server.model = tiny_models.write_model(Path(scratch.name) / "served", "llama3")
        self.server.requests, self.server.failures = [], []
        self.server.cuts_weights = self.server.redirects = False
        threading.Thread(target=self.server.serve_forever, args=(0.01,), daemon=True).start()
        self.addCleanup(self.server.server_close)
        self.addCleanup(self.server.shutdown)
        self.home = Path(scratch.name)
        self.cache = self.home / "a 'cache'"
        self.working = self.home / "working"
        self.working.mkdir()
        inherited = [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_", "XDG_"))]
        self.environment = dict.fromkeys(inherited, "") | {
            "cwd": self.working,
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server.server_port}/",
            "HOME": scratch.name,
            "HF_HUB_CACHE": str(self.cache),
            "no_proxy": "127.0.0.1,localhost",
        }

    def answer(self, **changes):
        return decode(["the"], "--raw", "--model", "owner/tiny", **self.environment | changes)[0]["output_ids"]

    def test_downloads_once_into_the_standard_layout(self):
        first, requests = self.answer(), list(self.server.requests)
        self.assertTrue((self.cache / "models--owner--tiny/snapshots" / COMMIT / "model.safetensors").is_symlink())
        self.assertEqual((self.answer(), self.server.requests), (first, requests))

    def test_a_broken_download_is_not_kept(self):
        self.server.cuts_weights = True
        self.assertIn("could not download", run("--raw", "--model=owner/tiny", "--prompt=a", **self.environment).stderr)
        self.server.cuts_weights = False
        self.assertTrue(self.answer())
        self.assertEqual(list(self.cache.rglob("*.incomplete")), [])

    def test_a_busy_server_is_asked_again(self):
        self.server.failures = [503]
        self.assertTrue(self.answer())
        self.assertEqual(self.server.failures, [])

    def test_a_cached_model_runs_while_the_hub_is_away(self):
        first = self.answer()
        shutil.rmtree(self.cache / "models--owner--tiny/.no_exist")
        self.server.shutdown()
        self.server.server_close()
        self.assertEqual(self.answer(), first)

    def test_paths_are_expanded_as_huggingface_hub_does(self):
        for variables, folder in (
            ({}, ".cache/huggingface/hub"),
            ({"HF_HOME": "~/hf"}, "hf/hub"),
            ({"XDG_CACHE_HOME": "~/xdg"}, "xdg/huggingface/hub"),
            ({"HF_HOME": "~/no", "HUGGINGFACE_HUB_CACHE": "~/old"}, "old"),
            ({"HF_HUB_CACHE": "$HOME/${PART}s/$NOT_SET", "PART": "model"}, "models/$NOT_SET"),
        ):
            self.answer(**{"HF_HUB_CACHE": ""} | variables)
            self.assertTrue((self.home / folder / "models--owner--tiny").is_dir(), variables)
        self.assertEqual(list(self.working.iterdir()), [])

    def test_the_token_is_the_one_that_huggingface_hub_sends(self):
        (self.home / "token").write_text("usual\n")
        (self.home / "other").write_text(" other\r\n")
        for variables, expected in (
            ({}, "Bearer usual"),
            ({"HF_TOKEN_PATH": "~/other"}, "Bearer other"),
            ({"HF_TOKEN_PATH": "~/missing"}, None),
            ({"HF_TOKEN_PATH": "~/other", "HF_TOKEN": "gi\r\nven"}, "Bearer given"),
            ({"HUGGING_FACE_HUB_TOKEN": "old"}, "Bearer old"),
            ({"HF_HUB_DISABLE_IMPLICIT_TOKEN": "Yes"}, None),
        ):
            run("--model=owner/other", "--prompt=a", HF_HOME="~", **self.environment | variables)
            self.assertEqual(self.server.requests.pop()[1], expected, variables)

    def test_the_token_does_not_follow_a_redirect_to_another_host(self):
        self.server.redirects = True
        self.answer(HF_TOKEN="secret")
        sent = {(path.endswith("?stored"), token) for path, token in self.server.requests}
        self.assertEqual(sent, {(False, "Bearer secret"), (True, None)})

    def name_the_shard(self, name):
        (self.server.model / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"all": name}}))

    def test_a_shard_must_have_a_plain_name(self):
        (self.server.model / "model.safetensors").unlink()
        for name in ('a"\noutput = "written"\n', "../config.json", "/config.json", "..", "", "a\\b", "a\0b", 7):
            self.name_the_shard(name)
            shutil.rmtree(self.cache, ignore_errors=True)
            for model in ("owner/tiny", self.server.model):
                result = run("--raw", f"--model={model}", "--prompt=a", **self.environment)
                self.assertIn("not a plain file name", result.stderr, name)
            self.assertTrue(self.server.requests[-1][0].endswith("index.json"))
        self.assertEqual(list(self.working.iterdir()), [])

    def test_a_shards_name_stays_text_in_its_url(self):
        name = "-é 50%2e?#{a,b}.safetensors"
        (self.server.model / "model.safetensors").rename(self.server.model / name)
        self.name_the_shard(name)
        self.assertTrue(self.answer())

    def test_an_unknown_name_is_reported(self):
        result = run("--model", "owner/other", "--prompt", "a", **self.environment)
        self.assertEqual(result.returncode, 1)
        self.assertIn("HTTP 404", result.stderr)
        self.assertFalse(self.cache.exists())


if __name__ == "__main__":
    unittest.main()
