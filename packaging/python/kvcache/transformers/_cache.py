"""The cache that `generate` takes."""

import functools
import inspect
import math
import os
from collections.abc import Callable
from types import MappingProxyType
from typing import Any

import torch
import transformers

import kvcache
from kvcache.transformers import _encoder, _rotary, _weights
from kvcache.transformers._columns import Columns
from kvcache.transformers._device import Cpu, Cuda
from kvcache.transformers._inputs import Inputs
from kvcache.transformers._layers import Views
from kvcache.transformers._memory import default_pool_bytes
from kvcache.transformers._pieces import Piece, joined, pieces
from kvcache.transformers._routing import CACHE_KEYWORDS, Forward, Generate, Positions, Prompt, RoutedCache, refuse
from kvcache.transformers._sequences import Sequences
from kvcache.transformers._step import Step
from kvcache.transformers._survey import describe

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
        read_share: the share of a long context that each generated token reads. It may be a `SelectiveReading`.
        slow_memory: a second region of the pool, to which old blocks move.
        cache_dir: a folder of at most `cache_dir_mib`, in which prompts outlive the process.
        identity: names the weights in that folder, instead of a hash of them all.
        checkpoint_spacing: a model with states saves them for reuse at each multiple of this too.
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
        read_share: float | kvcache.SelectiveReading = 1.0,
        slow_memory: kvcache.SlowMemoryConfig | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_dir_mib: float = 8192,
        identity: str | None = None,
        checkpoint_spacing: int = 0,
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
        self._kept = kept = describe(model, self._stamp)
        self._device, self._has_encoder = kept.device, bool(model.config.is_encoder_decoder)
        self._parameters = inspect.signature(model.forward).parameters
        self._kernels = _kernels_on(model, self._device)
        self._steady_length = _rotary.steady_length(config)
        self._has_windows = any(any(layer.reach) for layer in kept.layers)
        budget = kvcache.TokenBudget(tokens=budget, sinks=sinks) if isinstance(budget, int) else budget
        needs_all = kept.streams or self._has_encoder or kept.is_gathered
        if needs_all and eviction.startswith(("window", "sink", "budget")):
            raise ValueError(f"eviction ({eviction}) drops tokens, but {type(model).__name__} needs them all")
        moves_sinks = eviction in ("sink-window", "sink_window") or budget.context > 0
        self._rotations = _rotary.rotations(model) if moves_sinks else []

        usual = "bf16" if kept.dtype == torch.bfloat16 else "f16"
        storage = storage or usual
        shape = kept.shape(kvcache.IndexFormat[storage if storage in ("f32", "f16", "bf16") else usual])
        storage = f"latent-{storage}" if any(layer.is_latent for layer in kept.layers) else storage
        reading = (
            read_share if isinstance(read_share, kvcache.SelectiveReading) else kvcache.SelectiveReading(read_share)
        )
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
                prompts=kvcache.PromptCacheConfig(checkpoint_spacing=checkpoint_spacing),
                reading=reading,
                slow_memory=slow_memory or kvcache.SlowMemoryConfig(),
            )
            """The `kvcache.Cache`, for its statistics."""
            self._sequences = Sequences(self.pool, limits, bool(kept.states))
            self._folder = None if cache_dir is None else (os.fspath(cache_dir), int(cache_dir_mib * 2**20), identity)
            self._open_folder()
        self._views = Views(kept, self.pool)

        self.salt = ""
        """Prompts share tokens only if this was equal when they came."""
        self.cached_tokens: list[int] = []
        """For each row of the latest prompts: the tokens that were reused. For an encoder-decoder, its encoder's."""
        self._is_starting = self._goes_on = self._takes_back = False
        self._prompt = Prompt()
        self._most_drafts = 0
        self._open_span: Inputs | None = None
        """The latest pass, while it is not committed because it may have ended inside an image."""
        for method in (Forward, Generate, Positions):
            method.attach(model, self)

    # What Transformers calls.

    @property
    def _is_user_defined(self) -> bool:
        return True

    @_is_user_defined.setter
    def _is_user_defined(self, _: bool) -> None:
        """`generate` sets this as it starts. A cache that then looks empty is given all of the input."""
        self._is_starting, self._takes_back = not self._goes_on or self._prompt.is_embedded, False

    def _expect(self, prompt: Prompt | None) -> None:
        self._prompt = prompt or Prompt()
        self._is_starting, self._goes_on = prompt is not None and prompt.is_whole, not self._prompt.is_whole

    def get_seq_length(self, layer_idx: int = 0) -> int:
        if self._pass is not None:
            return self._pass.columns(layer_idx)
        return 0 if self._is_starting else int(self._sequences.real.shape[1])

    def __len__(self) -> int:
        return self._kept.places

    def reset(self) -> None:
        """Ends the sequences, whose tokens stay cached. Only a loop of your own over `forward` needs this."""
        with self._kernels.current():
            self._sequences.release()

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **_: Any) -> None:
        self._takes_back, self._most_drafts = True, recurrent_states_to_keep

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Some models' `generate` insists on an `EncoderDecoderCache`, and leaves it alone if it `is_updated`."""
        return transformers.EncoderDecoderCache if self._has_encoder and self._pass is None else type(self)

    is_updated = MappingProxyType({0: True})
    _has_encoder = False

    @property
    def self_attention_cache(self) -> transformers.Cache:
        """Empty, as is `cross_attention_cache`. Whisper's `generate` copies the two into its output."""
        if not self._has_encoder:
            raise AttributeError("only an encoder-decoder model's cache has two parts")
        return _encoder.StandIn(self._kept.layers, len(self._sequences.rows), 0)

    cross_attention_cache = self_attention_cache

    def crop(self, tokens_to_remove: int) -> None:
        """A negative count is taken off the end, and a positive one is the length to keep."""
        count, columns, self._open_span = int(tokens_to_remove), self._sequences.real.shape[1], None
        with self._kernels.current():
            self._sequences.crop(count if count > 0 else max(columns + count, 0))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.batch_select_indices(torch.arange(len(self._sequences.rows)).repeat_interleave(repeats))

    def batch_select_indices(self, indices: Any) -> None:
        self._open_span = None
        with self._kernels.current():
            self._sequences.select(torch.arange(len(self._sequences.rows))[torch.as_tensor(indices).cpu()].tolist())

    # A forward pass.

    def _serve(self, forward: Callable[..., Any], named: dict[str, Any]) -> Any:
        inputs = Inputs(named, self._model.config, self._config, bool(self._kept.layers))
        sequences = self._sequences
        may_be_new = self._is_starting or inputs.mask is not None or named.get("use_cache") is False
        may_be_new &= not self._goes_on
        self._is_starting = self._goes_on = False
        with self._kernels.current():
            is_new = may_be_new and not inputs.follow(sequences.real.shape[1])
            if sequences.are_lost and not is_new:
                raise ValueError("a call failed in a change that cannot be undone: reset the cache, and start again")
            if is_new or not sequences.rows:
                self._start_request(inputs)
            real = inputs.real(sequences.real)
            if (earlier := self._take_open_span(inputs)) is not None:
                inputs = inputs.after(earlier)
                sequences.crop(real.shape[1] - inputs.width)
            if self._has_windows and inputs.mask is not None and _has_gaps(real):
                raise ValueError("a window counts padding between tokens, and PagedCache does not: pad on the left")
            try:
                if self._has_encoder:
                    forward = self._with_encoder(forward, named, inputs.rows)
                output, hits = self._run(forward, inputs, real)
                sequences.finish(hits, real)
            except BaseException:
                sequences.undo()
                self._open_span = None
                raise
            sequences.shifts = inputs.shifts
            if any(hits) or not self.cached_tokens:
                self.cached_tokens = [row.cached_tokens for row in sequences.rows]
            if not self._takes_back and self._open_span is None:
                sequences.commit()
        return output

    def _take_open_span(self, inputs: Inputs) -> Inputs | None:
        """The last pass, if these go on with its last image. Those tokens see each other, so it must run again."""
        earlier, self._open_span = self._open_span, None
        if earlier is None or earlier.media is None or inputs.media is None:
            return None
        return earlier if (earlier.media.marked[:, -1] & inputs.media.marked[:, 0]).any() else None

    def _run(self, forward: Callable[..., Any], inputs: Inputs, real: torch.Tensor) -> tuple[Any, list[int]]:
        """Returns the output, and how many of its tokens each row found in the cache."""
        sequences, new, width = self._sequences, real[:, -inputs.width :], inputs.width
        has_states, all_rows, drafts = sequences.has_states, list(range(inputs.rows)), self._drafts(inputs, new)
        is_shared = self._is_shared(inputs, real)
        if is_shared and inputs.positions is None and "position_ids" in self._parameters:
            # Or a model may count each piece from 0, or shift what follows a hit by another request's images.
            columns = torch.arange(real.shape[1] - width, real.shape[1], device=self._device)
            inputs.named["position_ids"] = columns.expand(inputs.rows, -1)
        is_cut = has_states and self._can_cut(inputs, real, is_shared)
        if has_states and not is_cut and not real.all():  # the padding passes through the states
            is_shared = False
        unwanted, media = 0 if has_states and not is_cut else inputs.unwanted, inputs.media
        ends_in_image = media is not None and bool(media.marked[:, -1].any())
        reusable = new[:, :unwanted].sum(1).tolist() if unwanted and not ends_in_image else [0] * inputs.rows
        is_prompt = real.shape[1] - drafts <= self._prompt.columns
        hits = sequences.begin(inputs.tokens(real, is_shared), reusable, drafts, is_shared, is_prompt)
        fed = new & (new.cumsum(1) > torch.tensor(hits)[:, None]) if any(hits) else new
        if not is_cut or not fed.any():
            skipped = min(int((fed.any(0).cumsum(0) == 0).sum()), unwanted) if any(hits) else 0
            if media is not None and media.marked[:, skipped:].any():  # Models differ in how they index its types.
                skipped = 0
            step = self._step(all_rows, Columns(real, fed[:, skipped:], self._device), drafts * has_states)
            if media is not None and skipped == 0:
                step.ahead, step.is_shared = media.ahead(), step.is_shared and any(hits)
            output = self._forward(step, forward, inputs.without(skipped))
            if step.sees_past_runs:
                sequences.stop_sharing()
            self._open_span = inputs if ends_in_image and step.mask_positions else None
            return output, hits

        outputs: list[tuple[Piece, Any]] = []
        next_chunk = functools.partial(sequences.next_chunk, longest_continuation=self._kept.longest_continuation)
        for piece in pieces(real, fed, drafts, next_chunk):
            rows, begin, end = piece
            layout = Columns(real[rows, : end - width or None], fed[rows, begin:end], self._device)
            step = self._step(rows, layout, drafts * (end == width))
            outputs.append((piece, self._forward(step, forward, inputs.of(piece))))
            if media is not None and step.mask_positions:
                refuse(self._model, "it has states, and masks by which an image's tokens may see each other")
            if end < width:
                sequences.commit_step(rows, end - begin)
        if outputs[0][0] == (all_rows, 0, width):
            return outputs[0][1], hits
        return joined(outputs, inputs.rows, width, unwanted), hits

    def _step(self, rows: list[int], layout: Columns, drafts: int) -> Step:
        table_rows = self._sequences.reserve(rows, layout.counts, drafts)
        batch = self._kernels.prepare(self.pool)
        step = Step(self._model, self._views, self._kernels.context, batch, layout, table_rows, drafts)
        step.is_shared = self._sequences.are_shared
        if self._rotations and (plan := self.pool.plan()).sink_positions != plan.positions:
            distances = torch.tensor(plan.sink_positions) - torch.tensor(plan.positions)
            step.sink_moves = (self._rotations, distances.to(self._device))
        return step

    def _forward(self, step: Step, forward: Callable[..., Any], named: dict[str, Any]) -> Any:
        with step.routed(self):
            output = forward(**named)
            step.end()
        self.pool.observe()
        return output

    def _drafts(self, inputs: Inputs, new: torch.Tensor) -> int:
        """How many of a pass's last columns may be cropped. Drafts have logits, as does the token before them."""
        if not self._takes_back:
            return 0
        kept = inputs.named.get("logits_to_keep")
        drafts = min(self._most_drafts, inputs.width, kept - 1 if isinstance(kept, int) and kept else inputs.width)
        return drafts if new[:, inputs.width - drafts :].all() else 0

    def _can_cut(self, inputs: Inputs, real: torch.Tensor, is_shared: bool) -> bool:
        if "logits_to_keep" not in self._parameters or not inputs.wants_only_logits:
            return False
        knows_positions = inputs.positions is not None or "position_ids" not in self._parameters
        return is_shared or (knows_positions and real.shape[1] <= self._steady_length and inputs.are_text)

    def _with_encoder(self, forward: Callable[..., Any], named: dict[str, Any], rows: int) -> Callable[..., Any]:
        """Stores the encoder's keys if the request is new. Returns a forward pass that takes them for cached."""
        encoded = _encoder.encoded(self._model, named)
        if not self._sequences.rows:
            if len(encoded[0]) != rows:
                raise ValueError(f"the encoder's rows ({len(encoded[0])}) must be as many as the decoder's ({rows})")
            self._store_encoder_keys(encoded[0])
        pair = transformers.EncoderDecoderCache(self, _encoder.StandIn(self._kept.layers, *encoded[0].shape[:2]))
        changes = {name: pair for name in CACHE_KEYWORDS if named.get(name) is self}

        def paired(**inputs: Any) -> Any:
            output = forward(**inputs | changes | {"encoder_outputs": encoded, "use_cache": True})
            if isinstance(output, tuple):
                return tuple(self if each is pair else each for each in output)
            return type(output)(**{name: self if each is pair else each for name, each in output.items()})

        return paired

    def _store_encoder_keys(self, hidden: torch.Tensor) -> None:
        """Once for each distinct row of the encoder's output, unless they are cached."""
        sequences, columns = self._sequences, hidden.shape[1]
        found: dict[kvcache.MediaRange, kvcache.Admission] = {}
        unwritten: dict[int, int] = {}
        for row, each in enumerate(hidden):
            prompt, options = _encoder.request_of(each)
            if (name := options["media"][0]) in found:
                sequences.encoders.append(found[name].id)
            else:
                found[name] = sequences.admit_encoder(prompt, options)
                unwritten |= {row: found[name].cached_tokens} if found[name].reserved_tokens else {}
            self.cached_tokens.append(found[name].cached_tokens)
        if unwritten:
            fed = torch.arange(columns) >= torch.tensor([*unwritten.values()])[:, None]
            batch, layout = self._kernels.prepare(self.pool), Columns(torch.ones_like(fed), fed, self._device)
            _encoder.EncoderStep(self._model, self._views, self._kernels.context, batch, layout).run(
                hidden[[*unwritten]]
            )
        sequences.commit_encoders()

    def _start_request(self, inputs: Inputs) -> None:
        self._sequences.release()
        self._sequences.scope, self.cached_tokens, self._open_span = self._scope(inputs), [], None
        if (stamp := _weights.stamp(self._model)) != self._stamp or self._sequences.has_stale_tiers():
            self.pool.invalidate()
            self._open_folder()
            self._stamp = stamp

    def _scope(self, inputs: Inputs) -> dict[str, Any]:
        if not isinstance(self.salt, str | bytes):
            raise TypeError(f"salt must be str or bytes, and not {type(self.salt).__name__}")
        precision = [str(torch.get_autocast_dtype(self._device.type))] * torch.is_autocast_enabled(self._device.type)
        dropout = ["training"] * self._model.training
        return {"salt": self.salt, "adapter": " ".join(inputs.token_types + precision + dropout)}

    def _is_shared(self, inputs: Inputs, real: torch.Tensor) -> bool:
        return (
            self._sequences.are_shared
            and real.shape[1] <= self._steady_length
            and self._scope(inputs) == self._sequences.scope
            and not self._has_encoder
            and not (self._kept.counts_columns and not real.all())
            and not (self._kept.has_own_positions and inputs.positions is None)
            and inputs.are_plain(real, self._sequences.shifts)
        )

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
