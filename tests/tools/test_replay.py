"""kvcache-replay, against a plain simulator, and the claims about `adaptive`."""

import json
import random
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

PROGRAM = sys.argv.pop(1)


def run(*arguments):
    return subprocess.run([PROGRAM, *map(str, arguments)], capture_output=True, text=True, check=False)


def lines(*arguments):
    result = run(*arguments, "--json")
    assert result.returncode == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def rates(*arguments):
    return [line["hit_rate"] for line in lines(*arguments)]


def small_trace():
    dice, talks, fresh = random.Random(1), [], iter(range(1, 10**6))
    for time in range(600):
        ids = [*dice.choice([[0], *talks[-30:]])[:20], *(next(fresh) for _ in range(dice.randint(0, 4)))]
        talks.append(ids)
        length = 512 * len(ids) + dice.randint(1, 200)
        yield {"timestamp": 90 * time, "input_length": length, "output_length": 9, "hash_ids": [*ids, next(fresh)]}


def simulate(requests, capacity, policy):
    """Evicts the least leaf, by looking at all of them."""
    cached, hits = {}, 0
    prompts = [request["hash_ids"][:-1] for request in requests]
    for now, ids in enumerate(prompts):
        hits += sum(each in cached for each in ids)
        for parent, each in zip([None, *ids], ids, strict=False):
            block = cached.setdefault(each, {"parent": parent, "fifo": now, "uses": 0})
            block |= {"lru": now, "lfu": (block["uses"], now), "uses": block["uses"] + 1}
            block["optimum"] = -next((t for t in range(now + 1, len(prompts)) if each in prompts[t]), 10**9)
        while len(cached) > capacity:
            leaves = cached.keys() - {block["parent"] for block in cached.values()} - set(ids)
            del cached[min(leaves, key=lambda each: cached[each][policy])]
    return 512 * hits / sum(request["input_length"] for request in requests)


def simulate_checkpoints(requests):
    """With room for all: a hit ends at a state, which is saved at a prompt's end and where it leaves what is cached."""
    keys, states, hits = set(), set(), 0
    for request in requests:
        ids = request["hash_ids"][:-1]
        hits += max((depth + 1 for depth, each in enumerate(ids) if each in states), default=0)
        states |= {ids[-1], *[each for each in ids if each in keys][-1:]}
        keys |= set(ids)
    return 512 * hits / sum(request["input_length"] for request in requests)


class Replay(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.file = Path(folder.name) / "trace.jsonl"
        self.requests = list(small_trace())
        self.text = "".join(json.dumps(request) + "\n" for request in self.requests)
        self.file.write_text(self.text, encoding="utf-8")

    def write(self, requests):
        self.file.write_text("".join(json.dumps(request) + "\n" for request in requests), encoding="utf-8")

    def test_hit_rates_equal_a_plain_simulation(self):
        for policy in ("lru", "fifo", "lfu", "optimum"):
            # The manager needs one block more, for the end of the request.
            (found,) = rates(self.file, "--eviction", policy, "--capacity-blocks", 40 + (policy != "optimum"))
            self.assertAlmostEqual(found, simulate(self.requests, 40, policy), msg=policy)

    def model(self, model_type, **stated):
        path = self.file.with_name("config.json")
        path.write_text(json.dumps({"model_type": model_type, "text_config": stated}), encoding="utf-8")
        return ["--model", path.parent, "--eviction", "lru"]

    def test_a_hit_on_a_model_with_states_ends_at_a_checkpoint(self):
        self.write(self.requests[::2])  # so that many prompts branch where none has ended
        flags = [self.file, *self.model("qwen3_5"), "--checkpoint-spacing", "0,512", "--capacity-blocks", 10_000]
        checkpoints, everywhere = rates(*flags)
        self.assertAlmostEqual(checkpoints, simulate_checkpoints(self.requests[::2]))
        self.assertAlmostEqual(everywhere, simulate(self.requests[::2], 10_000, "lru"))
        self.assertLess(checkpoints, everywhere)
        self.assertRegex(run(*flags).stdout, "blocks +lru +lru/512\n")

    def test_a_capacity_is_the_same_memory_with_any_model(self):
        small = [self.file, "--capacity-blocks", "10,80"]
        plain = lines(*small, *self.model("llama"))
        self.assertEqual([line["hit_rate"] for line in plain], rates(*small, "--eviction", "lru"))
        self.assertEqual(plain[1]["pool_bytes"], 80 * 512 * 524_288)
        self.assertGreater(rates(*small, *self.model("gemma3", sliding_window=512))[1], plain[1]["hit_rate"])
        self.assertLess(rates(*small, *self.model("qwen3_5"))[1], plain[1]["hit_rate"])

    def test_a_model_that_cannot_be_replayed_is_refused(self):
        for cause, model_type, stated, *flags in (
            ("has no layer with a state", "llama", {}, "--checkpoint-spacing", 512),
            ("cannot size the recurrent state", "llama", {"layer_types": ["mamba", "attention"] * 16}),
            ("config.json: text_config.head_dim (0)", "llama", {"head_dim": 0}),
            ("raise --capacity-blocks", "qwen3_5", {}, "--capacity-blocks", 4),
            ("excludes", "llama", {}, "--timed"),
        ):
            result = run(self.file, *self.model(model_type, **stated), *flags)
            self.assertEqual((result.returncode > 0, result.stdout), (True, ""))
            self.assertIn(cause, result.stderr)

    def test_files_read_the_same_however_they_were_saved(self):
        expected = lines(self.file, "--capacity-blocks", 40)
        extra = self.text.replace("{", '{"user": {"a": 1}, ').replace("\n", "\r\n \r\n").replace(": 9,", ": 9.0,")
        for data in (extra.encode("utf-8-sig"), self.text.rstrip().encode("utf-16")):
            self.file.write_bytes(data)
            self.assertEqual(lines(self.file, "--capacity-blocks", 40), expected)

    def test_an_id_may_cover_any_number_of_tokens(self):
        pair = [{"timestamp": 0, "input_length": 40, "output_length": 1, "hash_ids": [1, 2, last]} for last in (3, 4)]
        self.write(pair)
        self.assertEqual(set(rates(self.file, "--tokens-per-id", 16, "--block-size", 16)), {0.4})
        self.assertEqual(lines(self.file, "--tokens-per-id", 16)[0]["block_size"], 16)
        self.assertEqual(set(rates(self.file, "--tokens-per-id", 14)), {28 / 80})
        self.assertIn("--tokens-per-id", run(self.file).stderr)

        expected = [simulate(self.requests, 40, policy) * 16 / 512 for policy in ("lru", "optimum")]
        short = [each | {"input_length": 16 * len(each["hash_ids"]) - 9, "output_length": 9} for each in self.requests]
        self.write(short)
        scale = sum(each["input_length"] for each in self.requests) / sum(each["input_length"] for each in short)
        for policy, blocks, rate in zip(("lru", "optimum"), (41, 40), expected, strict=True):
            (found,) = rates(self.file, "--tokens-per-id", 16, "--eviction", policy, "--capacity-blocks", blocks)
            self.assertAlmostEqual(found, rate * scale, msg=policy)

    def test_timestamps_may_be_in_seconds(self):
        flags = [self.file, "--timed", "--gpus", 1, "--capacity-blocks", 400]
        self.write([each | {"timestamp": 125 * index} for index, each in enumerate(self.requests)])
        expected = lines(*flags)
        self.write([each | {"timestamp": index / 8} for index, each in enumerate(self.requests)])
        self.assertEqual(lines(*flags, "--timestamp-unit", "s"), expected)
        self.assertNotEqual(lines(*flags), expected)

    def test_a_bad_line_is_named(self):
        good = self.requests[0]
        for line, cause in (
            ('{"timestamp": 0', "not one JSON object"),
            ('{"timestamp": 0}', "input_length is missing"),
            (json.dumps(good | {"output_length": -1}), "output_length (-1)"),
            (json.dumps(good | {"input_length": 10**12}), "from 0 to 16777216"),
            (json.dumps(good | {"input_length": 99999}), "one for each 512 of the 99999"),
        ):
            self.file.write_text(f"{json.dumps(good)}\n\n{line}\n", encoding="utf-8")
            result = run(self.file)
            self.assertEqual((result.returncode, result.stdout), (1, ""))
            self.assertIn("line 3: ", result.stderr)
            self.assertIn(cause, result.stderr)

    def test_the_table_the_plot_and_the_pool_that_matches(self):
        plot = self.file.with_suffix(".svg")
        table = run(self.file, "--capacity-blocks", "3,40", "--plot", plot).stdout
        self.assertRegex(table, r"blocks +fifo +lru +lfu +adaptive +optimum\n +3( +0\.\d{4}){5}\n")
        self.assertEqual(len(ElementTree.parse(plot).findall("{*}polyline")), 5)
        (line,) = lines(self.file, "--capacity-blocks", 40, "--eviction", "lfu", "--match-lru")
        fewer, enough = rates(
            self.file, "--eviction", "lru", "--capacity-blocks", line["lru_blocks"] - 1, line["lru_blocks"]
        )
        self.assertTrue(fewer < line["hit_rate"] <= enough)

    def test_one_timed_request_costs_what_the_model_says(self):
        self.file.write_text('{"timestamp": 5, "input_length": 1000, "output_length": 3, "hash_ids": [1, 2]}')
        (line,) = lines(self.file, "--timed", "--gpus", 1, "--eviction", "lru", "--capacity-blocks", 9)
        prefill = 1000 * (140e9 + 500 * 4 * 128 * 64 * 80) / 5e14
        self.assertAlmostEqual(line["ttft_p99_ms"], 1e3 * prefill)
        self.assertAlmostEqual(line["tokens_per_s"], 3 / (prefill + (2 * 70e9 + 2003 * 327_680) / 3.8e12))
        self.assertIn("raise --capacity-blocks", run(self.file, "--timed", "--capacity-blocks", 1).stderr)

    def test_paging_wastes_little_and_serves_more_at_once(self):
        paged, reserved = lines("--workload", "h200")
        self.assertLess(paged["wasted_share"], 0.04)
        self.assertGreater(paged["concurrency"], 2 * reserved["concurrency"])
        self.assertGreater(paged["preemptions"], 0)


class Adaptive(unittest.TestCase):
    def test_it_is_never_far_under_lru(self):
        for workload in ("chat", "agents", "documents", "scan", "shifting"):
            found = rates("--workload", workload, "--eviction", "lru,adaptive", "--capacity-blocks", "1000,8000")
            for lru, adaptive in zip(found[::2], found[1::2], strict=True):
                self.assertGreaterEqual(adaptive, 0.98 * lru, workload)


if __name__ == "__main__":
    unittest.main()
