"""Print caches.jsonl: short configs, and the bytes that Transformers' own cache holds once each model has run.

The models have their full widths, and run on PyTorch's meta device, which computes only shapes. With --whole, each
config is instead printed as Transformers saves it.
"""

import json
import sys
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch
import transformers

TOKENS, ENCODER_TOKENS = 256, 1500
FULL, LINEAR, INDEXED = "full_attention", "linear_attention", "indexed_attention"
HYBRID = {"layer_types": [LINEAR, FULL, LINEAR, LINEAR]}
LATENT = {"kv_lora_rank": 256, "qk_rope_head_dim": 32, "num_key_value_heads": 32}
DELTA = {"linear_num_key_heads": 4, "linear_num_value_heads": 12, "linear_key_head_dim": 64}
DELTA |= {"linear_value_head_dim": 96, "linear_conv_kernel_dim": 3}
MAMBA = {"mamba_d_state": 48, "mamba_d_conv": 3, "mamba_expand": 4}
KDA = {"head_dim": 64, "num_heads": 6, "short_conv_kernel_size": 3, "full_attn_layers": [2], "kda_layers": [1, 3, 4]}
SEQ2SEQ = {"decoder_layers": 3, "decoder_attention_heads": 8, "d_model": 512, "encoder_layers": 1}
# What each case states beside the layers, heads and hidden size.
STATED: dict[str, list[dict[str, Any]]] = {
    "bailing_hybrid": [HYBRID | LATENT | {"linear_head_dim": 64, "linear_num_heads": 6, "linear_conv_kernel_dim": 4}],
    "bamba": [{"attn_layer_indices": [1]}, MAMBA | {"attn_layer_indices": [1], "mamba_n_groups": 2}],
    "bart": [SEQ2SEQ],
    "deepseek_v32": [LATENT, LATENT | {"index_head_dim": 192}],
    "deepseek_v4": [{}, {"compress_ratios": [0, 4, 128, 4], "head_dim": 256, "index_head_dim": 64}],
    "falcon_h1": [{}, MAMBA | {"mamba_d_ssm": None}],
    "falcon_mamba": [{}, {"expand": 16, "intermediate_size": 8192}],
    "glm5_next_text": [LATENT | {"qk_rope_head_dim": 0}, LATENT | {"qk_rope_head_dim": 0, "index_kpool": 8}],
    "glm_moe_dsa": [LATENT | {"indexer_types": ["full", "shared"] * 2}, LATENT | {"index_topk_freq": 3}],
    "gpt2": [{"add_cross_attention": True}],
    "granitemoehybrid": [HYBRID],
    "inkling_text": [
        {"local_layer_ids": [0, 2, 3], "sliding_window_size": 100},
        {"swa_head_dim": 64, "conv_kernel_size": 3},
    ],
    "jamba": [MAMBA | {"attn_layer_period": 4, "attn_layer_offset": 1}, {"attn_layer_offset": 1}],
    "kimi_linear": [LATENT | HYBRID, LATENT | {"linear_attn_config": KDA}],
    "lfm2": [{"full_attn_idxs": [1]}, {"full_attn_idxs": [1], "conv_L_cache": 5}],
    "lfm3": [{"layer_types": ["conv", FULL] * 2, "conv_L_cache": 7, "num_key_value_heads": 4, "head_dim": 128}],
    "lfm2_moe": [{"layer_types": ["conv", FULL] * 2}],
    "mamba": [{}, {"state_size": 8, "conv_kernel": 3, "expand": 3}],
    "mamba2": [{}, {"num_heads": 64, "head_dim": 128, "n_groups": 2, "state_size": 64}],
    "minimax": [{}],
    "minimax_m3_vl_text": [
        {},
        {"sparse_attention_config": {"sparse_attention_freq": [0, 1, 1, 1], "sparse_index_dim": 192}},
        {"layer_types": [FULL, INDEXED] * 2},
    ],
    "mistral_large4_text": [LATENT, LATENT | {"kv_source_layers": [0, 1, 0, 3], "index_topk_pattern": "FSFF"}],
    "nemotron_h": [
        {"hybrid_override_pattern": "M-*E"},
        {"hybrid_override_pattern": "MM*-", "mamba_num_heads": 32, "ssm_state_size": 64, "n_groups": 2},
    ],
    "olmo_hybrid": [{}, DELTA],
    "qwen3_5_moe_text": [{}],
    "qwen3_5_text": [{}, DELTA],
    "qwen3_next": [{}],
    "qwen4_text": [{}, {"indexer_head_dim": 128, "indexer_compress_ratio": 8, "partial_rotary_factor": 0.25}],
    "recurrent_gemma": [{}, {"lru_width": 2048, "conv1d_width": 3}],
    "t5": [{"num_decoder_layers": 3, "d_kv": 32}, {}],
    "whisper": [SEQ2SEQ | {"encoder_attention_heads": 8, "max_source_positions": ENCODER_TOKENS}],
    "zamba2": [{"layers_block_type": ["mamba", "hybrid"] * 2}],
}


def bytes_in(tensors: Iterable[Any]) -> int:
    return sum(tensor.nbytes for tensor in tensors if isinstance(tensor, torch.Tensor))


def keys_and_values(layer: Any, config: Any) -> int:
    keys, values = getattr(layer, "keys", None), getattr(layer, "values", None)
    if keys is None:
        return 0
    held: int = keys.shape[-2]
    seen = held + 1 if held < TOKENS else held  # a window's next query also sees itself
    # DeepSeek V4's values are a copy of its keys.
    return bytes_in([keys] if config.model_type == "deepseek_v4" else [keys, values]) // held * seen


def run(config: Any) -> tuple[Any, Any]:
    with torch.device("meta"), torch.no_grad():
        model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="eager").eval()
        for name, module in model.named_modules():
            if name.endswith("experts"):  # routing depends on values
                module.forward = lambda hidden, *_, **__: hidden
        ids = torch.zeros(1, TOKENS, dtype=torch.long)
        encoded = torch.zeros(1, ENCODER_TOKENS, config.hidden_size, dtype=torch.bfloat16)
        inputs: dict[str, Any] = {"input_ids": ids}
        if config.is_encoder_decoder:
            inputs = {"decoder_input_ids": ids, "encoder_outputs": (encoded,)}
        elif getattr(config, "add_cross_attention", False):
            inputs["encoder_hidden_states"] = encoded
        elif config.model_type == "recurrent_gemma":
            inputs["past_key_values"] = transformers.DynamicCache(config=config)
        output = model(**inputs, use_cache=True)
    caches = (each.get(name) for each in (output, inputs) for name in ("past_key_values", "cache_params"))
    return model, next(cache for cache in caches if cache is not None)


def sizes_of(model: Any, cache: Any) -> dict[str, int]:
    found: Counter[str] = Counter()
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        found["total_bytes"] += keys_and_values(layer, model.config)
        found["index_bytes"] += bytes_in(getattr(layer, "compressed_states", {}).values())
        found["recurrent_bytes"] += bytes_in(getattr(layer, "recurrent_states", {}).values())
        for name in ("conv_states", "compression_tails"):
            found["convolution_bytes"] += bytes_in(getattr(layer, name, {}).values())
    # MiniMax has a cache of its own, and RecurrentGemma's modules keep their states themselves.
    found["recurrent_bytes"] += bytes_in(getattr(cache, "linear_cache", []))
    found["recurrent_bytes"] += bytes_in(getattr(module, "recurrent_states", None) for module in model.modules())
    found["convolution_bytes"] += bytes_in(getattr(module, "conv1d_state", None) for module in model.modules())
    crossed = cache.cross_attention_cache.layers if hasattr(cache, "cross_attention_cache") else []
    return {**found, "cross_attention_bytes": sum(keys_and_values(layer, model.config) for layer in crossed)}


def main() -> None:
    for name, cases in STATED.items():
        own_name = transformers.CONFIG_MAPPING[name].attribute_map
        sizes = {"num_hidden_layers": 4, "num_attention_heads": 32, "hidden_size": 4096}
        core = {own_name.get(field, field): value for field, value in sizes.items()}
        for stated in cases:
            case = {"model_type": name, **core, **stated}
            config = transformers.AutoConfig.for_model(**json.loads(json.dumps(case)))
            shown = json.loads(config.to_json_string()) if "--whole" in sys.argv else case
            print(json.dumps([sizes_of(*run(config)), shown]))


if __name__ == "__main__":
    main()
