"""Small random models of real families, and an uncached pass to compare with. KVCACHE_TEST_DEVICE says where."""

import inspect
import os
from typing import Any

import torch
import transformers

DEVICE = os.environ.get("KVCACHE_TEST_DEVICE", "cpu")
VOCABULARY = 211
WINDOWED, FULL = "sliding_attention", "full_attention"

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
    pad_token_id=0,
    bos_token_id=1,
    eos_token_id=None,
    tie_word_embeddings=False,
)
ALTERNATING = {"sliding_window": 19, "layer_types": [WINDOWED, FULL] * 2}
LATENT = {"kv_lora_rank": 24, "q_lora_rank": 16, "qk_nope_head_dim": 12, "qk_rope_head_dim": 8, "v_head_dim": 20}
SPECIFICS: dict[str, dict[str, Any]] = {
    "gpt_oss": ALTERNATING,
    "muse_glimmer_text": {"sliding_window": 19},
    "deepseek_v3": LATENT | {"head_dim": 8, "num_key_value_heads": 4},
    "mistral": {"sliding_window": 19},
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 7},
    "gemma3_text": ALTERNATING | {"query_pre_attn_scalar": 16},
    "llama4_text": {"attention_chunk_size": 21, "floor_scale": 12},
    "gemma4_text": ALTERNATING | {"num_kv_shared_layers": 2, "global_head_dim": 24},
    "mimo_v2_flash": ALTERNATING | {"head_dim": 24, "v_head_dim": 16},
    "stablelm": {"partial_rotary_factor": 0.5},
    "gpt2": {"n_embd": 48, "n_layer": 2, "n_head": 4, "scale_attn_by_inverse_layer_idx": True},
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
IMAGE_MODELS: dict[str, dict[str, Any]] = {
    "muse_glimmer": {"vision_config": TOWER, "out_hidden_size": 64, "projector_hidden_size": 16},
    "gemma3": {
        "vision_config": TOWER | {"image_size": 24, "patch_size": 4},
        "mm_tokens_per_image": 9,
        "image_token_index": VOCABULARY - 1,
    },
}


def config_of(family: str, **changes: Any) -> Any:
    if family in IMAGE_MODELS:
        text = config_of(family + "_text", **changes)
        return transformers.AutoConfig.for_model(
            family, text_config=text, tie_word_embeddings=False, **IMAGE_MODELS[family]
        )
    known = transformers.AutoConfig.for_model(family).to_dict()
    sizes = {name: size for name, size in SIZES.items() if name in known}
    return transformers.AutoConfig.for_model(family, **sizes | SPECIFICS.get(family, {}) | changes)


def small(family: str, **changes: Any) -> Any:
    """Its weights are large enough for attention to matter."""
    kind = transformers.AutoModelForImageTextToText if family in IMAGE_MODELS else transformers.AutoModelForCausalLM
    torch.manual_seed(3)
    model = kind.from_config(config_of(family, **changes), dtype=torch.float32, attn_implementation="eager")
    for name, weight in model.requires_grad_(False).named_parameters():
        if weight.ndim > 1 or "sink" in name:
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
