"""Small random models of real families, and an uncached pass to compare with. KVCACHE_TEST_DEVICE says where."""

import copy
import inspect
import os
from typing import Any

import torch
import transformers

DEVICE = os.environ.get("KVCACHE_TEST_DEVICE", "cpu")
VOCABULARY = 211
WINDOWED, FULL, LINEAR, INDEXED = "sliding_attention", "full_attention", "linear_attention", "indexed_attention"

# Each is set if the family has it.
SIZES = dict(  # noqa: C408
    vocab_size=VOCABULARY,
    vocab_size_per_layer_input=VOCABULARY,
    hidden_size=48,
    hidden_size_per_layer_input=4,
    intermediate_size=40,
    intermediate_size_mlp=40,
    moe_intermediate_size=24,
    num_hidden_layers=4,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=16,
    num_experts=2,
    num_local_experts=2,
    n_routed_experts=2,
    num_experts_per_tok=2,
    n_group=1,
    topk_group=1,
    first_k_dense_replace=1,
    shared_intermediate_size=24,
    shared_expert_intermediate_size=24,
    linear_num_heads=2,
    linear_head_dim=8,
    linear_num_key_heads=1,
    linear_num_value_heads=2,
    linear_key_head_dim=8,
    linear_value_head_dim=12,
    mamba_n_heads=4,
    mamba_d_head=24,
    mamba_d_state=6,
    mamba_chunk_size=32,
    index_topk=12,
    index_n_heads=40,  # With few, many scores are 0, and the choice among those is arbitrary.
    index_head_dim=12,
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
    tie_word_embeddings=False,
)
ALTERNATING = {"sliding_window": 19, "layer_types": [WINDOWED, FULL] * 2}
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 20}
LATENT_HEADS = LATENT | {"head_dim": 8, "num_key_value_heads": 4}
REUSED_CHOICES = LATENT_HEADS | {"indexer_types": ["full", "shared", "full", "full"]}
HYBRID = {"num_hidden_layers": 3, "layer_types": [LINEAR, FULL, LINEAR]}
SPARSE_HYBRID = {"num_hidden_layers": 2, "layer_types": [LINEAR, INDEXED]}
BIASED = {"num_hidden_layers": 2, "layer_types": ["hybrid_sliding", "hybrid"], "sliding_window_size": 19}
BIASED |= {
    "swa_num_attention_heads": 4,
    "swa_num_key_value_heads": 1,
    "swa_head_dim": 16,
}
BIASED |= {"unpadded_vocab_size": VOCABULARY}
BIASED |= {"d_rel": 3, "rel_extent": 28, "log_scaling_n_floor": 20, "logits_mup_width_multiplier": 1.0}
SEQ2SEQ = {"d_model": 48, "decoder_start_token_id": 1}
SPECIFICS: dict[str, dict[str, Any]] = {
    "gpt_oss": ALTERNATING,
    "muse_glimmer_text": {"sliding_window": 19},
    "deepseek_v3": LATENT_HEADS,
    "mistral": {"sliding_window": 19},
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 7},
    "gemma3_text": ALTERNATING | {"query_pre_attn_scalar": 16},
    "llama4_text": {"attention_chunk_size": 21, "floor_scale": 12},
    "gemma4_text": ALTERNATING | {"num_kv_shared_layers": 2, "global_head_dim": 24},
    "mimo_v2_flash": ALTERNATING | {"head_dim": 24, "v_head_dim": 16},
    "stablelm": {"partial_rotary_factor": 0.5},
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
    "qwen3_5_text": HYBRID,
    "qwen3_next": HYBRID,
    "granitemoehybrid": HYBRID,
    "kimi_linear": HYBRID | LATENT_HEADS | {"num_experts_per_token": 2},
    "nemotron_h": {"layers_block_type": [LINEAR, "mlp", FULL, "moe"], "mamba_num_heads": 4, "mamba_head_dim": 12}
    | {"ssm_state_size": 6, "n_groups": 1, "chunk_size": 32, "moe_shared_expert_intermediate_size": 24},
    "lfm2": {"layer_types": ["conv", "conv", FULL, "conv"]},
    "bamba": {"num_hidden_layers": 2, "attn_layer_indices": [1]},
    "falcon_h1": {"num_hidden_layers": 2, "mamba_d_ssm": 96},
    "jamba": {"num_hidden_layers": 2, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba": {"num_hidden_layers": 2, "layers_block_type": ["hybrid", "hybrid"], "tie_word_embeddings": True},
    "mamba2": {"num_hidden_layers": 2, "num_heads": 6, "n_groups": 1, "state_size": 6, "chunk_size": 32},
    "recurrent_gemma": {"lru_width": 48},
    "deepseek_v32": LATENT_HEADS | {"num_hidden_layers": 2},
    "glm_moe_dsa": REUSED_CHOICES,
    "mistral_large4_text": REUSED_CHOICES | {"no_rope_layers": [1, 0, 1, 0], "kv_source_layers": [0, 1, 0, 1]},
    "minimax_m3_vl_text": {"num_hidden_layers": 2, "layer_types": [INDEXED, FULL], "rotary_dim": 8}
    | {"index_n_heads": 2, "index_block_size": 4, "index_topk_blocks": 4},
    "qwen4_text": SPARSE_HYBRID
    | {"hc_lowrank": 4, "indexer_n_heads": 40, "indexer_head_dim": 16, "indexer_budget": 12},
    "glm5_next_text": SPARSE_HYBRID | LATENT_HEADS | {"qk_rope_head_dim": 0, "index_kpool": 3},
    "deepseek_v4": {"num_hidden_layers": 3, "num_key_value_heads": 1, "sliding_window": 19, "index_topk": 5}
    | {"layer_types": ["compressed_sparse_attention", "heavily_compressed_attention", WINDOWED]}
    | {"compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 12}}
    | {"q_lora_rank": 16, "o_groups": 2, "o_lora_rank": 8, "hc_sinkhorn_iters": 2},
    "kolibri1_1": {"layer_types": [WINDOWED, INDEXED, INDEXED], "num_hidden_layers": 3, "sliding_window": 19}
    | {"index_num_heads": 2, "index_pool_size": 24, "index_compression": 4, "index_num_local_tokens": 3}
    | {"index_num_sink_tokens": 2, "mlp_only_intermediate_size": 24},
    "doge": {"num_hidden_layers": 2},
    "qwen3_vl_text": {"num_hidden_layers": 2},
    "inkling_text": BIASED,
    "inkling2_text": BIASED,
    "t5": SEQ2SEQ | {"d_kv": 8, "d_ff": 40, "num_layers": 2, "num_heads": 4},
    "t5gemma": dict.fromkeys(("encoder", "decoder"), SIZES | ALTERNATING | {"sliding_window": 7}),
    "bart": SEQ2SEQ
    | {f"{part}_{name}": 2 for part in ("encoder", "decoder") for name in ("layers", "attention_heads")}
    | {"encoder_ffn_dim": 40, "decoder_ffn_dim": 40, "forced_eos_token_id": None},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
PATCHES = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
PATCHES |= {"patch_size": 2, "temporal_patch_size": 1, "num_position_embeddings": 16}
IMAGE_MODELS: dict[str, dict[str, Any]] = {
    "qwen3_vl": {"vision_config": PATCHES | {"deepstack_visual_indexes": [0]}, "image_token_id": VOCABULARY - 1},
    "qwen3_5": {"vision_config": PATCHES, "image_token_id": VOCABULARY - 1},
    "paligemma": {
        "vision_config": TOWER | {"image_size": 24, "patch_size": 8, "projection_dim": 48},
        "projection_dim": 48,
        "image_token_index": VOCABULARY - 1,
    },
    "muse_glimmer": {"vision_config": TOWER, "out_hidden_size": 64, "projector_hidden_size": 16},
    "mistral_large4": {"vision_config": TOWER | {"head_dim": 8}},
    "glm5_next": {
        "vision_config": {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        | {"out_hidden_size": 48, "projection_intermediate_size": 16}
    },
    "gemma3": {
        "vision_config": TOWER | {"image_size": 24, "patch_size": 4},
        "mm_tokens_per_image": 9,
        "image_token_index": VOCABULARY - 1,
    },
}


def config_of(family: str, **changes: Any) -> Any:
    if family in IMAGE_MODELS:
        text = config_of("gemma" if family == "paligemma" else family + "_text", **changes)
        return transformers.AutoConfig.for_model(
            family, text_config=text, tie_word_embeddings=False, **copy.deepcopy(IMAGE_MODELS[family])
        )
    known = transformers.AutoConfig.for_model(family).to_dict()
    sizes = {name: size for name, size in SIZES.items() if name in known}
    return transformers.AutoConfig.for_model(family, **sizes | copy.deepcopy(SPECIFICS.get(family, {})) | changes)


def small(family: str, **changes: Any) -> Any:
    """Its weights are large enough for attention to matter, and its states forget slowly."""
    config = config_of(family, **changes)
    kind = transformers.AutoModelForImageTextToText if family in IMAGE_MODELS else transformers.AutoModelForCausalLM
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else kind
    torch.manual_seed(3)
    model = kind.from_config(config, dtype=torch.float32, attn_implementation="eager")
    for name, weight in model.requires_grad_(False).named_parameters():
        if name.endswith(("A_log", "dt_bias")):
            weight.normal_(-3 if name.endswith("A_log") else -1, 0.5)
        elif weight.ndim > 1 or "sink" in name:
            weight.normal_(std=0.15 if weight.ndim > 1 else 1)
    return model.eval().to(DEVICE)


def prompts(*lengths: int, seed: int = 0) -> dict[str, torch.Tensor]:
    """Padded on the left."""
    ids = torch.randint(2, VOCABULARY - 1, (len(lengths), max(lengths)), generator=torch.Generator().manual_seed(seed))
    mask = (torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]).long()
    return {"input_ids": (ids * mask).to(DEVICE), "attention_mask": mask.to(DEVICE)}


def using(model: Any, cache: Any) -> dict[str, Any]:
    """The keyword for a cache, in this version of Transformers."""
    return {"cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values": cache}


def generate(model: Any, inputs: dict[str, Any], cache: Any = None, **options: Any) -> Any:
    usual = {"max_new_tokens": 8, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(**inputs, **({} if cache is None else using(model, cache)), **usual | options)


def error(found: torch.Tensor, expected: torch.Tensor) -> float:
    """Relative, of the worst token."""
    return float(((found - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)).max())


def uncached_error(model: Any, inputs: dict[str, Any], output: Any) -> float:
    """Of `generate`'s logits, against a pass without a cache over each row alone."""
    logits, errors = torch.stack(output.logits, 1), []
    for row, mask in enumerate(inputs["attention_mask"]):
        ids = output.sequences[row, None, int((mask == 0).sum()) : -1]
        errors.append(error(logits[row], model(ids, use_cache=False).logits[0, -logits.shape[1] :]))
    return float(torch.tensor(errors).max())  # which, unlike Python's, keeps a NaN
