"""The cache that `generate` takes."""

import inspect
import math
import os
from collections.abc import Callable
from typing import Any

import torch
import transformers

import kvcache
from kvcache.transformers import _rotary, _weights
from kvcache.transformers._device import Cpu, Cuda
from kvcache.transformers._inputs import Inputs
from kvcache.transformers._layers import describe
from kvcache.transformers._memory import default_pool_bytes
from kvcache.transformers._routing import Forward, RoutedCache, refuse
from kvcache.transformers._sequences import Sequences
from kvcache.transformers._step import Step

# Without that sign, a second call to `generate` would be taken to continue the first.
if (
    "_is_user_defined"
    not in inspect.unwrap(transformers.GenerationMixin._prepare_cache_for_generation).__code__.co_names
):
    raise ImportError(f"PagedCache cannot tell when `generate` starts in Transformers {transformers.__version__}")


class PagedCache(RoutedCache):
    """Pass it to `generate` as `cache`, call after call. Each reuses whatever prefix its rows share with earlier ones.

    Args:
        storage: f32, f16, bf16, int8, fp8 or int4. By default it is f16, or bf16 for such a model.
        eviction: as for `kvcache.Cache`.
        pool_mib: by default, eight whole contexts or half of the free memory, whichever is less.
        budget, sinks: the tokens that a sequence keeps under an eviction that drops some, and how many are its first.
        cache_dir: a folder of at most `cache_dir_mib`, in which prompts outlive the process.
        identity: names the weights in that folder, instead of a hash of them all.
        limits: by default, 1,024 rows.

    Raises:
        UnsupportedModelError: if the model would not give its own answers.
    """

    def __init__(
        self,
        model: Any,
        storage: str | None = None,
        eviction: str = "lru",
        pool_mib: float | None = None,
        budget: int | kvcache.TokenBudget = 1024,
        sinks: int = 4,
        *,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_mib: float = 8192,
        identity: str | None = None,
        limits: kvcache.SequenceLimits | None = None,
    ) -> None:
        super().__init__()
        for name, mib in (("pool_mib", pool_mib), ("cache_dir_mib", cache_dir_mib)):
            if mib is not None and not 0 < mib < 2**40:
                raise ValueError(f"{name} ({mib}) must be above 0, and below 2^40")
        if cache_dir is not None and "tiers" not in kvcache.components():
            raise ValueError(f"cache_dir needs tiers: {kvcache.why_missing('tiers')}")
        self._model = model = model.get_base_model() if hasattr(model, "get_base_model") else model
        self._config = config = model.config.get_text_config(decoder=True)
        self._stamp = _weights.stamp(model)
        survey = describe(model, self._stamp)
        self._device, self._counts_columns = survey.device, survey.counts_columns
        self._kernels = _kernels_on(model, self._device)
        self._steady_length = _rotary.steady_length(config)
        self._has_windows = any(any(layer.reach) for layer in survey.layers)
        budget = kvcache.TokenBudget(tokens=budget, sinks=sinks) if isinstance(budget, int) else budget
        moves_sinks = eviction in ("sink-window", "sink_window") or budget.context > 0
        self._rotations = _rotary.rotations(model) if moves_sinks else []

        shape = kvcache.ModelShape(layer_specs=[layer.spec() for layer in survey.layers])
        storage = storage or ("bf16" if survey.dtype == torch.bfloat16 else "f16")
        storage = f"latent-{storage}" if survey.layers[0].is_latent else storage
        context = getattr(config, "max_position_embeddings", None) or 0
        size = math.ceil(pool_mib * 2**20) if pool_mib else default_pool_bytes(shape, storage, context, self._device)
        limits = limits or kvcache.SequenceLimits(sequences=1024)
        with self._kernels.current():
            self.pool = kvcache.Cache(
                shape,
                pool_bytes=size,
                storage=storage,
                eviction=eviction,
                backend=self._kernels.backend,
                budget=budget,
                limits=limits,
            )
            """The `kvcache.Cache`, for its statistics."""
            self._sequences = Sequences(self.pool, limits)
            self._folder = None if cache_dir is None else (os.fspath(cache_dir), int(cache_dir_mib * 2**20), identity)
            self._open_folder()
        self._layers = [(layer, self.pool.view().layer(index)) for index, layer in enumerate(survey.layers)]

        self.salt = ""
        """Prompts share tokens only if this was equal when they came."""
        self.cached_tokens: list[int] = []
        """For each row of the latest prompts: the tokens that were reused."""
        self._is_starting = self._takes_back = False
        Forward.attach(model, self)

    # What Transformers calls.

    @property
    def _is_user_defined(self) -> bool:
        return True

    @_is_user_defined.setter
    def _is_user_defined(self, _: bool) -> None:
        """`generate` sets this as it starts. A cache that then looks empty is given the whole prompt."""
        self._is_starting, self._takes_back = True, False

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self._pass is not None:
            return self._pass.columns(layer_idx)
        return 0 if self._is_starting else int(self._sequences.real.shape[1])

    def __len__(self) -> int:
        return len(self._layers)

    def reset(self) -> None:
        """Ends the sequences, whose tokens stay cached. Only a loop of your own over `forward` needs this."""
        with self._kernels.current():
            self._sequences.release()

    def activate_past_recording(self, **_: Any) -> None:
        self._takes_back = True

    def get_recurrent_states_to_keep(self, layer_idx: int | None = None) -> int:
        return 0

    def crop(self, tokens_to_remove: int) -> None:
        """A negative count is taken off the end, and a positive one is the length to keep."""
        count, columns = int(tokens_to_remove), self._sequences.real.shape[1]
        with self._kernels.current():
            self._sequences.crop(count if count > 0 else max(columns + count, 0))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._sequences.rows)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        with self._kernels.current():
            self._sequences.select(torch.arange(len(self._sequences.rows))[torch.as_tensor(indices).cpu()].tolist())

    # A forward pass.

    def _serve(self, forward: Callable[..., Any], named: dict[str, Any]) -> Any:
        inputs, sequences = Inputs(named, self._config), self._sequences
        may_be_new = self._is_starting or inputs.mask is not None or named.get("use_cache") is False
        self._is_starting = False
        with self._kernels.current():
            if not sequences.rows or (may_be_new and not inputs.follow(sequences.real.shape[1])):
                self._start_request(inputs)
            real = inputs.real(sequences.real)
            tokens, new = inputs.tokens(real), real[:, -inputs.width :]
            if self._has_windows and inputs.mask is not None and _has_gaps(real):
                raise ValueError("a window counts padding between tokens, and PagedCache does not: pad on the left")
            try:
                reusable = new[:, : inputs.unwanted].sum(1).tolist() if inputs.unwanted else [0] * inputs.rows
                hits = sequences.begin(tokens, reusable, self._is_shared(inputs, real))
                skipped, fed = _past_hits(new, hits, inputs.unwanted)
                step = self._step(real, fed)
                with step.routed(self):
                    output = forward(**inputs.without(skipped))
                step.end()
                self.pool.observe()
            except BaseException:
                sequences.undo()
                raise
            sequences.finish(tokens, hits, real)
            if any(hits) or not self.cached_tokens:
                self.cached_tokens = [row.cached_tokens for row in sequences.rows]
            if not self._takes_back:
                sequences.commit()
        return output

    def _start_request(self, inputs: Inputs) -> None:
        self._sequences.release()
        self._sequences.scope, self.cached_tokens = self._scope(inputs), []
        if (stamp := _weights.stamp(self._model)) != self._stamp:
            self.pool.invalidate()
            self._open_folder()
            self._stamp = stamp

    def _scope(self, inputs: Inputs) -> dict[str, Any]:
        precision = [str(torch.get_autocast_dtype(self._device.type))] * torch.is_autocast_enabled(self._device.type)
        return {"salt": self.salt, "adapter": " ".join(inputs.token_types + precision)}

    def _is_shared(self, inputs: Inputs, real: torch.Tensor) -> bool:
        return (
            self._sequences.are_shared
            and real.shape[1] <= self._steady_length
            and self._scope(inputs) == self._sequences.scope
            and not (self._counts_columns and not real.all())
            and inputs.are_plain(real)
        )

    def _step(self, real: torch.Tensor, fed: torch.Tensor) -> Step:
        batch = self._kernels.prepare(self.pool)
        step = Step(self._model, self._layers, self._kernels.context, batch, real, fed, self._device)
        step.is_shared = self._sequences.are_shared
        if self._rotations and (plan := self.pool.plan()).sink_positions != plan.positions:
            distances = torch.tensor(plan.sink_positions) - torch.tensor(plan.positions)
            step.sink_moves = (self._rotations, distances.to(self._device))
        return step

    def _open_folder(self) -> None:
        if self._folder is None:
            return
        folder, size, identity = self._folder
        if identity is not None and self._sequences.tiers is not None:
            raise ValueError(f"the weights have changed since they were named {identity!r}: make a new PagedCache")
        tiers = kvcache.Tiers(self.pool, kvcache.ModelIdentity(identity or _weights.digest(self._model)))
        tiers.add(kvcache.DiskStore(folder, size))
        self._sequences.tiers = tiers


def _kernels_on(model: Any, device: torch.device) -> Cpu | Cuda:
    if device.type not in ("cpu", "cuda"):
        refuse(model, f"it is on {device}, and not on the CPU or CUDA")
    if device.type == "cuda" and "cuda" not in kvcache.components():
        refuse(model, f"it is on {device}, and {kvcache.why_missing('cuda')}")
    return Cuda(device) if device.type == "cuda" else Cpu()


def _has_gaps(real: torch.Tensor) -> bool:
    starts = real[:, 0] + (real[:, 1:] & ~real[:, :-1]).sum(1)
    return bool((starts > 1).any())


def _past_hits(new: torch.Tensor, hits: list[int], unwanted: int) -> tuple[int, torch.Tensor]:
    """The leading columns that no row has to compute, and which of the others each does."""
    if not any(hits):
        return 0, new
    fed = new & (new.cumsum(1) > torch.tensor(hits)[:, None])
    skipped = min(int((fed.any(0).cumsum(0) == 0).sum()), unwanted)
    return skipped, fed[:, skipped:]
