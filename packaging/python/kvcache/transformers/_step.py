"""A forward pass whose attention writes to the pool and reads it."""

from typing import Any, NoReturn

import torch
from torch.utils.dlpack import to_dlpack

import kvcache
from kvcache.transformers._latent import Expansion
from kvcache.transformers._layers import Layer, refuse_dropout
from kvcache.transformers._masks import Mask, Reach
from kvcache.transformers._rotary import Rotation
from kvcache.transformers._routing import Pass, refuse


class Step(Pass):
    """`real` marks the tokens among all columns so far, and `fed` those of the pass's columns that the batch has."""

    def __init__(
        self,
        model: Any,
        layers: list[tuple[Layer, kvcache.Layer]],
        context: Any,
        batch: kvcache.Batch,
        real: torch.Tensor,
        fed: torch.Tensor,
        device: torch.device,
    ) -> None:
        super().__init__(model, real.shape[1] - fed.shape[1], fed.shape[1])
        self.layers, self.context, self.batch, self.real, self.fed = layers, context, batch, real, fed
        self.places = None if batch.tokens() == fed.numel() else fed.nonzero().to(device).unbind(1)
        self.tokens = batch.tokens()
        self.is_shared = True
        self.sink_moves: tuple[list[Rotation], torch.Tensor] | None = None
        """Each layer's rotation, and how far each query is from the position at which it sees the sinks."""
        self.done = 0
        self.latest: tuple[int, torch.Tensor, torch.Tensor] | None = None
        self.mask_positions: dict[tuple[Mask, Reach], torch.Tensor | None] = {}

    def update(self, slot: int, first: torch.Tensor, second: torch.Tensor) -> None:
        super().update(slot, first, second)
        self.latest = (slot, first, second)

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Mask, options: Any
    ) -> torch.Tensor:
        refuse_dropout(options)
        if self.done == len(self.layers):
            self.refuse_order()
        layer, view = self.layers[self.done]
        rows, heads, columns, key_size = query.shape
        if columns < self.width:  # a layer without keys of its own may skip the columns that get no logits
            query = torch.nn.functional.pad(query, (0, 0, self.width - columns, 0))
        queries, sink_queries = self.packed(query), None
        if self.sink_moves is not None:
            sink_queries = self.sink_moves[0][self.done].turn(queries, self.sink_moves[1])

        expansion = None
        if layer.keys_from is None:
            if self.latest is None or self.latest[0] != layer.slot:
                self.refuse_order()
            if layer.is_latent:
                expansion = Expansion(module, heads, self.latest[1], value.shape[3])
                queries, (_, key, value) = expansion.absorb(queries), self.latest
                sink_queries = None if sink_queries is None else expansion.absorb(sink_queries)
            # Capsules, because a tensor's own `__dlpack__` costs as much as a short attention.
            kvcache.write(self.context, view, self.batch, to_dlpack(self.packed(key)), to_dlpack(self.packed(value)))
            self.latest = None

        sinks = options.get("s_aux")
        output = queries.new_empty((self.tokens, heads, layer.value_size))
        kvcache.attend(
            self.context,
            view,
            self.batch,
            to_dlpack(queries),
            to_dlpack(output),
            scale=options.get("scaling") or key_size**-0.5,
            soft_cap=options.get("softcap") or 0.0,
            sink_queries=sink_queries,
            sink_logits=None if sinks is None else sinks.detach().float(),
            mask_positions=None if mask.is_plain else self.looking_ahead(mask, layer.reach),
        )
        self.done += 1
        output = self.unpacked(output if expansion is None else expansion.expand(output), rows)
        return output if columns == self.width else output[:, -columns:]

    def end(self) -> None:
        if self.done != len(self.layers):
            self.refuse_order()

    def packed(self, tensor: torch.Tensor) -> torch.Tensor:
        """From [row][head][column][channel] to [token][head][channel], without a copy if there is no padding."""
        if self.places is not None:
            tokens = tensor.transpose(1, 2)[self.places]
        else:
            tokens = tensor.squeeze(2) if self.width == 1 else tensor.transpose(1, 2).flatten(0, 1)
        strides = tokens.stride()
        return tokens if strides[2] == 1 and 0 not in strides else tokens.contiguous()

    def unpacked(self, tokens: torch.Tensor, rows: int) -> torch.Tensor:
        if self.places is None:
            return tokens.unsqueeze(1) if self.width == 1 else tokens.unflatten(0, (rows, self.width))
        padded = tokens.new_zeros(rows, self.width, *tokens.shape[1:])
        padded[self.places] = tokens
        return padded

    def looking_ahead(self, mask: Mask, reach: Reach) -> torch.Tensor | None:
        """The `mask_positions` that stand for the mask, or None if it is causal."""
        if (mask, reach) not in self.mask_positions:
            last = mask.last_seen(reach, self.real, self.fed)
            if last is None:
                refuse(self.model, f"the mask of attention layer {self.done} is not causal, with spans as of images")
            last = last.cpu()[self.fed]
            is_causal = torch.equal(last, (self.real.cumsum(1)[:, self.past :] - 1)[self.fed])
            if self.is_shared and not is_causal:
                refuse(self.model, f"attention layer {self.done} lets plain text see the tokens after it")
            self.mask_positions[mask, reach] = None if is_causal else last.int().to(mask.placeholder.device)
        return self.mask_positions[mask, reach]

    def refuse_order(self) -> NoReturn:
        refuse(self.model, f"with these inputs, it does not run the {len(self.layers)} attention layers that text does")
