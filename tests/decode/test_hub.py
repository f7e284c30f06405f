"""Fetching by name, from a stand-in for the hub on the loopback address."""

import hashlib
import http.server
import tempfile
import threading
import unittest
from pathlib import Path

import tiny_models
from harness import decode, run

COMMIT = "c0ffee" * 6


class Handler(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        file = self.server.model / self.path.rsplit("/", 1)[1]
        exists = self.path.startswith("/owner/tiny/resolve/") and file.exists()
        self.body = file.read_bytes() if exists else b""
        self.server.requests += 1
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
        self.server.requests, self.server.cuts_weights = 0, False
        threading.Thread(target=self.server.serve_forever, daemon=True).start()
        self.addCleanup(self.server.server_close)
        self.addCleanup(self.server.shutdown)
        self.cache = Path(scratch.name) / "a 'cache'"
        self.environment = {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server.server_port}",
            "HF_HOME": scratch.name,
            "HF_HUB_CACHE": str(self.cache),
            "HF_HUB_OFFLINE": "",
            "HF_TOKEN": "",
            "no_proxy": "127.0.0.1",
        }

    def answer(self):
        return decode(["the"], "--raw", "--model", "owner/tiny", **self.environment)[0]["output_ids"]

    def test_downloads_once_into_the_standard_layout(self):
        first, requests = self.answer(), self.server.requests
        self.assertTrue((self.cache / "models--owner--tiny/snapshots" / COMMIT / "model.safetensors").is_symlink())
        self.assertEqual((self.answer(), self.server.requests), (first, requests))

    def test_a_broken_download_is_not_kept(self):
        self.server.cuts_weights = True
        self.assertIn("could not download", run("--raw", "--model=owner/tiny", "--prompt=a", **self.environment).stderr)
        self.server.cuts_weights = False
        self.assertTrue(self.answer())
        self.assertEqual(list(self.cache.rglob("*.incomplete")), [])

    def test_an_unknown_name_is_reported(self):
        result = run("--model", "owner/other", "--prompt", "a", **self.environment)
        self.assertEqual(result.returncode, 1)
        self.assertIn("HTTP 404", result.stderr)
        self.assertFalse(self.cache.exists())


if __name__ == "__main__":
    unittest.main()
