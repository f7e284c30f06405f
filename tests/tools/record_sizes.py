"""Print sizes.jsonl: short configs of many families, and the sizes that Transformers' own classes give them.

With --whole, each config is instead printed as Transformers saves it.
"""

import json
import sys
from typing import Any

import transformers.configuration_utils

TOKENS = 20_000
FAMILIES = """afmoe apertus arcee bamba bitnet bloom codegen cohere cohere2 cwm dbrx deepseek_v2 deepseek_v3
deepseek_v32 dots1 ernie4_5 ernie4_5_moe exaone exaone4 exaone_moe falcon falcon_h1 flex_olmo gemma gemma2 gemma3_text
gemma3n_text gemma4_text glm glm4 glm4_moe glm4_moe_lite glm_moe_dsa gpt2 gpt_bigcode gpt_neo gpt_neox gpt_oss gptj
granite granitemoe granitemoehybrid granitemoeshared helium hunyuan_v1_dense hunyuan_v1_moe internlm3 jamba jetmoe
kimi_linear lfm2 lfm2_moe llama llama4_text mimo_v2_flash minicpm3 minimax minimax_m2 ministral ministral3 mistral
mixtral mllama_text_model moshi
mpt nemotron nemotron_h olmo olmo2 olmo3 olmo_hybrid olmoe opt persimmon phi phi3 phi4_multimodal phimoe qwen2
qwen2_5_vl_text qwen2_moe qwen2_vl_text qwen3 qwen3_5_moe_text qwen3_5_text qwen3_moe qwen3_next qwen3_vl_moe_text
qwen3_vl_text recurrent_gemma seed_oss smollm3 solar_open stablelm starcoder2 vaultgemma xglm zamba2"""
SWITCHED_ON = {"use_sliding_window": True, "sliding_window": 700, "max_window_layers": 9}
LATENT = {"kv_lora_rank": 256, "qk_rope_head_dim": 32}
OLD_LAYER_TYPES = transformers.configuration_utils._LEGACY_LAYER_TYPE_REMAP
# What real configs state beside the layers, heads and hidden size. Each is one case.
STATED: dict[str, list[dict[str, Any]]] = {
    "bamba": [{"attn_layer_indices": [3, 9]}],
    "cohere2": [{}, {"sliding_window_pattern": 3}],
    "dbrx": [{"attn_config": {"kv_n_heads": 8}}],
    "falcon": [{}, {"multi_query": False}, {"new_decoder_architecture": True, "num_kv_heads": 8}, {"num_kv_heads": 8}],
    "gemma3_text": [{}, {"sliding_window_pattern": 4, "sliding_window": 512}],
    "gemma4_text": [{}, {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "num_kv_shared_layers": 6}],
    "gpt_bigcode": [{}, {"multi_query": False}],
    "gpt_neo": [{"attention_types": [[["global", "local"], 13]], "attention_layers": ["global", "local"] * 13}],
    "granitemoehybrid": [{"layer_types": ["mamba", "attention"] * 13}],
    "jamba": [{}, {"attn_layer_period": 4, "attn_layer_offset": 0}],
    "kimi_linear": [
        LATENT | {"linear_attn_config": {"full_attn_layers": [4, 26], "kda_layers": [1, 2, 3, *range(5, 26)]}}
    ],
    "lfm2": [{}, {"full_attn_idxs": [2, 5]}],
    "lfm2_moe": [{"layer_types": ["conv", "full_attention"] * 13}],
    "llama": [
        {},
        {"per_layer_config": {"3": {"num_key_value_heads": 8}, "11": {"head_dim": 64, "skip": ["mlp"]}}},
        *({"layer_types": [old_name, "full_attention"] * 13} for old_name in OLD_LAYER_TYPES),
    ],
    "llama4_text": [{}, {"attention_chunk_size": None}, {"no_rope_layers": [1, 0] * 13}],
    "mimo_v2_flash": [{}, {"num_key_value_heads": 8, "v_head_dim": 64, "sliding_window_size": 128}],
    "mistral": [
        {},
        {"sliding_window": None},
        {"head_dim": 128},
        {"per_layer_config": {"0": {"sliding_window": None}, "1": {"sliding_window": 100}}},
    ],
    "mllama_text_model": [{"cross_attention_layers": [3, 8]}],
    "nemotron": [{"num_key_value_heads": 8}],
    "nemotron_h": [{"hybrid_override_pattern": "M-M*" * 6 + "ME"}],
    "phi3": [{}, {"sliding_window": 2047}],
    "qwen3_next": [{}, {"full_attention_interval": 3}],
    "zamba2": [{"layers_block_type": ["mamba", "hybrid"] * 13}],
    **{
        name: [{"sliding_window": 700}, SWITCHED_ON] for name in ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "smollm3")
    },
    **{
        name: [LATENT]
        for name in ("deepseek_v2", "deepseek_v3", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "minicpm3")
    },
}
NESTED = {"gemma3": {"hidden_size": 2560, "num_hidden_layers": 34}, "llava": {"model_type": "llama"}, "llama4": {}}


def kinds_of(config: Any) -> list[str]:
    listed = getattr(config, "layer_types", None) or getattr(config, "attention_layers", None)
    usual = (getattr(layer, "sliding_window", None) for layer in config.per_layer_config)
    return list(listed or ("sliding_attention" if window else "full_attention" for window in usual))


def size_of(config: Any) -> int:
    total = 0
    kinds = kinds_of(config)
    for index, kind in enumerate(kinds[: len(kinds) - getattr(config, "num_kv_shared_layers", 0)]):
        if kind in ("linear_attention", "conv", "mlp", "moe") or index in getattr(config, "cross_attention_layers", []):
            continue
        layer = config.per_layer_config[index]
        heads = getattr(layer, "num_key_value_heads", None) or layer.num_attention_heads
        values = 2 * heads * (getattr(layer, "head_dim", None) or layer.hidden_size // layer.num_attention_heads)
        if config.model_type == "mimo_v2_flash":  # as its attention module has it
            values = heads * (2 if kind == "sliding_attention" else 1) * (layer.head_dim + layer.v_head_dim)
        if hasattr(config, "kv_lora_rank"):
            values = config.kv_lora_rank + config.qk_rope_head_dim
        field = {
            "sliding_attention": "sliding_window",
            "chunked_attention": "attention_chunk_size",
            "local": "window_size",
        }
        total += 2 * values * (min(TOKENS, getattr(layer, field[kind])) if kind in field else TOKENS)
    return total


def main() -> None:
    cases: list[dict[str, Any]] = [{"model_type": name, "text_config": text} for name, text in NESTED.items()]
    for name in FAMILIES.split():
        own_name = transformers.CONFIG_MAPPING[name].attribute_map
        sizes = {"num_hidden_layers": 26, "num_attention_heads": 160, "hidden_size": 7680}
        core = {own_name.get(field, field): value for field, value in sizes.items()}
        cases += [{"model_type": name, **core, **stated} for stated in STATED.get(name, [{}])]
    for case in cases:
        config = transformers.AutoConfig.for_model(**json.loads(json.dumps(case)))
        shown = json.loads(config.to_json_string()) if "--whole" in sys.argv else case
        print(json.dumps([size_of(config.get_text_config()), shown]))


if __name__ == "__main__":
    main()
