"""kvcache-size. Further arguments replace the two files that record_*.py made with Transformers 5.27."""

import json
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

PROGRAM = sys.argv.pop(1)
RECORDED = Path(sys.argv.pop(1)) if len(sys.argv) > 1 else Path(__file__).with_name("sizes.jsonl")
CACHES = Path(sys.argv.pop(1)) if len(sys.argv) > 1 else Path(__file__).with_name("caches.jsonl")
QWEN = {"model_type": "qwen3_5", "text_config": {}}
LLAMA = {
    "model_type": "llama",
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "hidden_size": 8192,
}


def without(config, field):
    return {name: value for name, value in config.items() if name != field}


class Size(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def run_on(self, config, *flags):
        (self.folder / "config.json").write_bytes(config if isinstance(config, bytes) else json.dumps(config).encode())
        return subprocess.run([PROGRAM, self.folder, *map(str, flags)], capture_output=True, text=True, check=False)

    def size(self, config, tokens, *flags):
        result = self.run_on(config, "--tokens", tokens, "--json", *flags)
        self.assertEqual(result.returncode, 0, result.stderr)
        return json.loads(result.stdout)

    def assert_refused(self, cause, config, *flags):
        result = self.run_on(config, *(flags or ("--tokens", 1)))
        self.assertEqual((result.returncode, result.stdout), (1, ""), cause)
        self.assertIn(cause, result.stderr)

    def test_every_family_agrees_with_transformers(self):
        for expected, config in map(json.loads, RECORDED.read_text(encoding="utf-8").splitlines()):
            with self.subTest(config["model_type"]):
                self.assertEqual(self.size(config, 20_000)["total_bytes"], expected)

    def test_states_indexes_and_cross_attention_are_what_transformers_holds(self):
        for expected, config in map(json.loads, CACHES.read_text(encoding="utf-8").splitlines()):
            with self.subTest(config):
                encoder = ["--encoder-tokens", 1500] if expected["cross_attention_bytes"] else []
                found = self.size(config, 256, "--batch", 3, *encoder)
                self.assertEqual({name: found[name] / 3 for name in expected}, expected)
                self.assertEqual((found["all_bytes"], found["left_out"]), (3 * sum(expected.values()), []))
                self.assertGreaterEqual(found["rounded_bytes"], found["all_bytes"])

    def test_a_state_counts_against_the_memory(self):
        found = self.size(QWEN, 1024, "--memory", "1GiB")
        self.assertEqual((found["total_bytes"], found["state_bytes"]), (32 << 20, 49.5 * 2**20))
        self.assertEqual(found["sequences_that_fit"], 12)
        self.assertIn("24 layers with a state of", self.run_on(QWEN, "--tokens", 1).stdout)

    def test_the_length_of_an_encoders_output(self):
        decoder = {"decoder_layers": 4, "decoder_attention_heads": 6, "d_model": 384}
        whisper = self.size({"model_type": "whisper", "max_source_positions": 1500} | decoder, 10)
        self.assertEqual((whisper["cross_attention_bytes"], whisper["notes"]), (1500 * 4 * 384 * 4, []))
        bart = self.size({"model_type": "bart"} | decoder, 10)
        self.assertEqual(bart["cross_attention_bytes"], bart["total_bytes"])
        self.assertIn("--encoder-tokens", bart["notes"][0])
        images = LLAMA | {"model_type": "mllama", "cross_attention_layers": [3, 8]}
        found = self.size(images, 1, "--encoder-tokens", "4,100")
        self.assertEqual((found["total_bytes"], found["cross_attention_bytes"]), (78 * 4096, 2 * 4100 * 4096))
        self.assert_refused("has no cross-attention", LLAMA, "--tokens", 1, "--encoder-tokens", 5)

    def test_what_it_cannot_size_is_named(self):
        new = LLAMA | {"model_type": "brand_new", "layer_types": ["mamba", "full_attention"] * 40}
        self.assertRegex(self.size(new, 1)["left_out"][0], "state of 40 layers, since .*mamba_d_state")
        self.assertRegex(self.run_on(new | {"mamba_d_state": 16}, "--tokens", 1).stdout, "Left out: .*mamba_n_groups")
        self.assertIn("recurrent state", self.size({"model_type": "rwkv"}, 1)["left_out"][0])
        self.assert_refused("linear_key_head_dim (0)", QWEN | {"text_config": {"linear_key_head_dim": 0}})
        self.assert_refused("is too large", QWEN | {"text_config": {"linear_num_value_heads": 2 * 10**9}})

    def test_layers_that_are_described_one_by_one(self):
        def total(**stated):
            return self.size(LLAMA | {"num_hidden_layers": 4} | stated, 1000)["total_bytes"]

        head = 2 * 128 * 2  # the bytes of a token in one KV head
        blocks = [{"n_heads_in_group": 8}, {"no_op": True}, {"replace_with_linear": True, "n_heads_in_group": None}]
        blocks = [{"attention": each} for each in [*blocks, {"n_heads_in_group": 32, "window_length": 100}]]
        self.assertEqual(total(model_type="nemotron-nas", block_configs=blocks), (8 * 1000 + 2 * 100) * head)
        self.assertEqual(total(model_type="deci", num_key_value_heads_per_layer=[4, 2, 1, 4]), 11 * 1000 * head)
        self.assertEqual(total(per_layer_config={"01": {"skip": ["attention"]}}), 3 * 8 * 1000 * head)
        self.assertEqual(total(kv_sharing_modes=["own", "reuse", "reuse", "own"]), 2 * 8 * 1000 * head)
        mimo = {"model_type": "mimo_v2_flash", "head_dim": 192, "v_head_dim": 128, "sliding_window": 100}
        mimo |= {"hybrid_layer_pattern": [1, 0, 0, 0], "swa_num_key_value_heads": 2, "swa_v_head_dim": 64}
        self.assertEqual(total(**mimo), 2 * (3 * 8 * 320 * 1000 + 2 * 256 * 100))

        searched = LLAMA | {"model_type": "nemotron-nas", "num_hidden_layers": 1}
        self.assert_refused("block_configs must have an entry for each", searched | {"block_configs": blocks})
        odd = {"block_configs": [{"attention": {"n_heads_in_group": 7}}]}
        self.assert_refused("block_configs.0.attention.n_heads_in_group (7) must divide", searched | odd)
        self.assert_refused('has the key "80"', LLAMA | {"per_layer_config": {"80": {}}})
        self.assert_refused("per_layer_config.2.head_dim (0)", LLAMA | {"per_layer_config": {"2": {"head_dim": 0}}})

    def test_families_with_their_own_code(self):
        core = {"hidden_size": 4096, "num_attention_heads": 32, "num_layers": 10}
        for kv_heads, stated in (
            (2, {"model_type": "chatglm", "multi_query_attention": True, "multi_query_group_num": 2}),
            (32, {"model_type": "chatglm", "multi_query_group_num": 2}),
            (8, {"model_type": "RefinedWeb", "n_head_kv": 8}),
            (1, {"model_type": "mpt", "attn_config": {"attn_type": "multiquery_attention"}}),
            (4, {"model_type": "brand_new", "num_key_value_heads": 4}),
            (0, {"model_type": "mamba2"}),
        ):
            self.assertEqual(self.size(core | stated, 1)["bytes_per_token"], 10 * kv_heads * 128 * 4, stated)

    def test_the_table_and_what_fits(self):
        table = self.run_on(LLAMA, "--tokens", "128,000", "--memory", 141, "GB").stdout
        self.assertIn("total_bytes      41943040000 = 41.9 GB (39.1 GiB)", table)
        self.assertRegex(table, r"int4 +88,320 .* 12\n")
        found = self.size(LLAMA, 1000, "--batch", 3, "--storage", "FP8", "--memory", "1GiB")
        self.assertEqual((found["total_bytes"], found["rounded_bytes"]), (3000 * 166_400, 3024 * 166_400))
        self.assertEqual(found["sequences_that_fit"], 6)

    def test_the_bookkeeping_is_counted(self):
        found = self.size(LLAMA, 1000, "--batch", 30)
        pool, bookkeeping = found["rounded_bytes"], found["bookkeeping_bytes"]
        self.assertTrue(0 < bookkeeping < 0.03 * pool)
        self.assertEqual(self.size(LLAMA, 1000, "--memory", pool)["sequences_that_fit"], 29)
        self.assertEqual(self.size(LLAMA, 1000, "--memory", pool + 2 * bookkeeping)["sequences_that_fit"], 30)

    def test_numbers_as_people_type_them(self):
        for text, tokens in {
            "128k": 128_000,
            "128K": 131_072,
            "1.5m": 1_500_000,
            "32_768": 32_768,
            "1e6": 10**6,
        }.items():
            self.assertEqual(self.size(LLAMA, text)["tokens"], tokens)
        for text, size in {"80GB": 80 * 10**9, "80 GiB": 80 << 30, "80g": 80 << 30, "1.5tb": 15 * 10**11}.items():
            self.assertEqual(self.size(LLAMA, 1, "--memory", text)["memory_bytes"], size)
        for text in ("1,5k", "128.000", "0", "1.5", "12x", "", "3g"):
            self.assert_refused("--tokens", LLAMA, "--tokens", text)
        self.assert_refused("overflows", LLAMA, "--tokens", "1m", "--batch", "1e12")
        self.assert_refused("overflows", LLAMA, "--tokens", 1, "--memory", "16EiB")

    def test_files_as_people_save_them(self):
        text = "// mine\r\n" + json.dumps(LLAMA | {"limit": float("inf"), "hidden_size": 8192.0}, indent=1)
        for encoding in ("utf-8-sig", "utf-16"):
            self.assertEqual(self.size(text.encode(encoding), 1)["bytes_per_token"], 327_680)
        self.assert_refused("line 1, column 9", b'{"a": 1,}')
        self.assert_refused("nested more than 64 deep", b"[" * 100_000)

    def test_it_names_the_field_and_does_not_guess(self):
        new = LLAMA | {"model_type": "brand_new"}
        self.assert_refused("num_hidden_layers is missing", without(LLAMA, "num_hidden_layers"))
        self.assert_refused("hidden_size is missing", without(LLAMA, "hidden_size"))
        self.assert_refused(
            "text_config.num_key_value_heads is missing", {"text_config": without(new, "num_key_value_heads")}
        )
        self.assert_refused("layer_types is missing", new | {"sliding_window": 512})
        self.assert_refused("layer_types is missing", new | {"mamba_d_state": 16})
        self.assert_refused("layer_types has 1 entries", LLAMA | {"layer_types": ["full_attention"]})
        self.assert_refused("qk_rope_head_dim is missing", new | {"kv_lora_rank": 512})
        self.assert_refused("num_attention_heads (0)", LLAMA | {"num_attention_heads": 0})
        self.assert_refused("is_encoder_decoder", new | {"is_encoder_decoder": True})


if __name__ == "__main__":
    unittest.main()
