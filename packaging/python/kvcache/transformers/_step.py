"""A forward pass that writes to the pool and reads it."""

from typing import Any, NoReturn

import torch
from torch.utils.dlpack import to_dlpack

import kvcache
from kvcache.transformers._attention import attend_by_model, choice_of, refuse_dropout, says_causal
from kvcache.transformers._columns import Columns
from kvcache.transformers._latent import Expansion
from kvcache.transformers._layers import Layer, Views
from kvcache.transformers._masks import Mask, Reach, additive
from kvcache.transformers._rotary import Rotation
from kvcache.transformers._routing import Pass, refuse
from kvcache.transformers._softmax import grouped_product, with_more_keys
from kvcache.transformers._states import StateName, States


class Step(Pass):
    """`table_rows` are those of the batch's sequences, each of which ends in `drafts` drafts."""

    def __init__(
        self,
        model: Any,
        views: Views,
        context: Any,
        batch: kvcache.Batch,
        layout: Columns,
        table_rows: list[int],
        drafts: int,
    ) -> None:
        super().__init__(model, layout.past, layout.width)
        self.views, self.layers, self.context, self.batch = views, views.kept.layers, context, batch
        self.layout, self.table_rows = layout, table_rows
        self.has_dense_masks = views.kept.is_gathered
        self.states = States(depth=min(drafts, self.width - 1))
        if views.states and layout.real[:, : self.past].any():
            self.states.read = self.read_state
            if self.width > 1 and (longest := views.kept.longest_continuation) is not None:
                if longest == 1:
                    refuse(model, "it goes on from a state only one token at a time, and this pass cannot be cut so")
                self.states.stepwise = self.width
        self.is_shared = True
        """Its tokens, or those of its hit, must be fit to share whatever follows their runs."""
        self.ahead: torch.Tensor | int = 0
        """[row][column]: how many more tokens each one's run has, as in an image."""
        self.sees_past_runs = False
        self.sink_moves: tuple[list[Rotation], torch.Tensor] | None = None
        """Each layer's rotation, and how far each query is from the position at which it sees the sinks."""
        self.done = 0
        self.latest: tuple[int, torch.Tensor, torch.Tensor] | None = None
        self.mask_positions: dict[tuple[Mask, Reach], torch.Tensor | None] = {}

    def end(self) -> None:
        self.states.read = lambda _: None  # which ends a cycle of references
        if self.done != len(self.layers) or self.states.latest.keys() != self.views.states.keys():
            self.refuse_order()
        for name in self.views.states:
            self.write_state(name)
        if not self.layers:
            view = self.views.places[0]
            zeros = torch.zeros(self.layout.tokens, 1, view.key_size(), device=self.layout.device)
            kvcache.write(self.context, view, self.batch, zeros, zeros)

    def refuse_order(self) -> NoReturn:
        refuse(self.model, f"with these inputs, it does not run the {len(self.layers)} attention layers that text does")

    # States.

    def read_state(self, name: StateName) -> torch.Tensor:
        if name not in self.views.states:
            refuse(self.model, f"it asks layer {name.slot} for a {name.kind} state that it never stored")
        kind, rows = self.views.kept.states[name], self.layout.fed_rows
        stored = torch.empty(len(rows), kind.size, dtype=torch.uint8, device=self.layout.device)
        if rows:
            kvcache.read_state(self.context, self.views.states[name], self.batch, to_dlpack(stored))
        state = stored.view(kind.dtype).view(len(rows), *kind.shape)
        if len(rows) == self.layout.rows:
            return state
        padded = state.new_zeros(self.layout.rows, *kind.shape)
        padded[rows] = state
        return padded

    def write_state(self, name: StateName) -> None:
        kind, rows, depth = self.views.kept.states[name], self.layout.fed_rows, self.states.depth
        history = [self.states.latest[name], *self.states.earlier.get(name, [])]
        if len(history) <= depth:
            refuse(self.model, f"drafts need the {name.kind} state after each token, and layer {name.slot} gives one")
        for back, state in enumerate(history):
            if state.shape[1:] != kind.shape:
                refuse(self.model, f"the {name.kind} state of layer {name.slot} changes its shape")
            fed = state if len(rows) == self.layout.rows else state[rows]
            stored = fed.to(kind.dtype).contiguous().view(-1).view(torch.uint8).view(len(rows), kind.size)
            kvcache.write_state(self.context, self.views.states[name], self.batch, to_dlpack(stored), back)

    # Index keys.

    def update_stream(
        self, slot: int, name: str, entries: torch.Tensor, counts: torch.Tensor, size: int
    ) -> torch.Tensor:
        if (slot, name) not in self.views.streams:
            self.refuse_order()
        view, layout = self.views.streams[slot, name], self.layout
        own = ((counts[:, 1:] - 1) // size - counts[:, :1] // size).clamp(0, entries.shape[1] - 1)
        by_column = entries.gather(1, own[..., None].expand(-1, -1, entries.shape[2]))
        kvcache.write_index(self.context, view, self.batch, layout.packed(by_column[:, None])[:, 0])

        lengths, columns = layout.real.sum(1).tolist(), layout.real.shape[1]
        held = entries.new_zeros(layout.rows, -(-columns // size), entries.shape[2])
        for row, table_row in zip(layout.fed_rows, self.table_rows, strict=True):
            count = lengths[row] // size
            kvcache.gather_index(self.context, view, table_row, (0, count), held[row, :count])
        if not layout.is_padded or counts[:, -1].tolist() == lengths:
            return held
        if size != 1 or counts[:, -1].tolist() != [columns] * layout.rows:
            refuse(self.model, f"layer {slot} counts padding in its groups of index keys")
        return layout.by_column(held)

    # Attention.

    def update(self, slot: int, first: torch.Tensor, second: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        super().update(slot, first, second)
        self.latest = (slot, first, second)
        if self.done < len(self.layers) and self.layers[self.done].is_gathered:
            self.write(self.layers[self.done])
            return self.gathered(self.layers[self.done], first.dtype)
        if self.done < len(self.layers) and self.layers[self.done].has_bias:  # which may take its size from these
            return first[:, :, :1].expand(-1, -1, self.columns(slot), -1), second
        return first, second

    def attend(
        self, module: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any, options: Any
    ) -> torch.Tensor:
        refuse_dropout(options)
        if mask is None and type(module) in self.views.kept.asides:
            return attend_by_model(module, query, key, value, None, options)
        if self.done == len(self.layers):
            self.refuse_order()
        layer, layout = self.layers[self.done], self.layout
        if layer.is_gathered:
            mask = additive(mask, query.dtype) if mask.dtype == torch.bool else mask
            if key.shape[2] != self.past + self.width:
                refuse(self.model, f"attention layer {self.done} changes keys that it shares with another")
            self.check_look_ahead(
                (mask[..., self.past :] > -1e4).triu(1).any(3).any(1).cpu() & layout.real[:, self.past :]
            )
            self.done += 1
            return attend_by_model(module, query, key, value, mask, options)
        _, heads, columns, key_size = query.shape
        if columns < self.width:  # a layer without keys of its own may skip the columns that get no logits
            query = torch.nn.functional.pad(query, (0, 0, self.width - columns, 0))
        queries, sink_queries = layout.packed(query), None
        if self.sink_moves is not None:
            sink_queries = self.sink_moves[0][self.done].turn(queries, self.sink_moves[1])
        expansion = None
        if layer.is_latent:
            expansion = Expansion(module, heads, layer.value_size, value)
            queries = expansion.absorb(queries, layer.head_size)
            sink_queries = None if sink_queries is None else expansion.absorb(sink_queries, layer.head_size)
        if layer.keys_from is None and not layer.is_cross:
            self.write(layer)

        sinks, scale = options.get("s_aux"), options.get("scaling") or key_size**-0.5
        output = queries.new_empty((layout.tokens, heads, layer.value_size))
        more_logits, more_values = options.get("sinks"), None  # unlike `s_aux`, those are for each query
        if layer.has_more_keys:
            more_logits = (
                grouped_product(query, key[:, :, self.width :].mT) * scale + mask[..., self.past + self.width :]
            )
            more_values = value[:, :, self.width :]
        sums = None if more_logits is None else torch.empty(layout.tokens, heads, device=layout.device)
        # Capsules, because a tensor's own `__dlpack__` costs as much as a short attention.
        kvcache.attend(
            self.context,
            self.views.places[layer.place],
            self.batch.cross() if layer.is_cross else self.batch,
            to_dlpack(queries),
            to_dlpack(output),
            scale=scale,
            soft_cap=options.get("softcap") or 0.0,
            sink_queries=sink_queries,
            sink_logits=None if sinks is None else sinks.detach().float(),
            log_sum_exp=sums,
            **self.encoder_view(module, mask, options) if layer.is_cross else self.view(layer, module, mask, options),
        )
        self.done += 1
        output = layout.unpacked(output if expansion is None else expansion.expand(output))
        if sums is not None:
            output = with_more_keys(output, layout.unpacked(sums), more_logits, more_values)
        return output if columns == self.width else output[:, -columns:]

    def write(self, layer: Layer) -> None:
        if self.latest is None or self.latest[0] != layer.slot:
            self.refuse_order()
        (_, first, second), self.latest = self.latest, None
        view = self.views.places[layer.place]
        if second.shape[3] == 0:
            second = first.new_zeros(*first.shape[:3], view.second_width)
        first, second = self.layout.packed(first), self.layout.packed(second)
        kvcache.write(self.context, view, self.batch, to_dlpack(first), to_dlpack(second))

    def gathered(self, layer: Layer, dtype: torch.dtype) -> tuple[torch.Tensor, torch.Tensor]:
        """The keys and values of all columns, as the stock cache returns them."""
        layout, view = self.layout, self.views.places[layer.place]
        shape = (*layout.real.shape, layer.kv_heads)
        keys, values = (
            torch.zeros(*shape, size, dtype=dtype, device=layout.device) for size in (layer.head_size, layer.value_size)
        )
        for row, table_row in zip(layout.fed_rows, self.table_rows, strict=True):
            count = int(layout.real[row].sum())
            kvcache.gather(self.context, view, table_row, (0, count), keys[row, :count], values[row, :count])
        return layout.by_column(keys).transpose(1, 2), layout.by_column(values).transpose(1, 2)

    def view(self, layer: Layer, module: Any, mask: Any, options: Any) -> dict[str, Any]:
        """The options of `attend` that say which keys each query sees."""
        found: dict[str, Any] = {}
        if layer.has_bias:
            found["mask"] = self.layout.by_position(options["position_bias"])
        if (choice := choice_of(module, options)) is not None:
            found["chosen"], found["run_tokens"] = self.layout.chosen(*choice)
        elif layer.has_more_keys:
            self.mask_before_more_keys(module, mask, layer.reach)
        elif not (request := self.mask_of(module, mask)).is_plain:
            found["mask_positions"] = self.looking_ahead(request, layer.reach)
        elif self.past == 0 < self.width - 1 and self.usual != "eager" and not says_causal(module, options):
            # Which of the two holds then depends on the implementation, and on whether there is padding.
            refuse(self.model, f"attention layer {self.done} is not causal, but its mask is: give the token types")
        return found

    def encoder_view(self, module: Any, mask: Any, options: Any) -> dict[str, Any]:
        bias = options.get("position_bias")
        real = None if mask is None else self.mask_of(module, mask).request["attention_mask"]
        if real is not None and not real.all():
            bias = torch.where(real[:, None, None], 0.0 if bias is None else bias, -torch.inf)
        if bias is not None:
            bias = self.layout.packed(bias.expand(self.layout.rows, -1, self.width, -1))
        return {"is_causal": False, "mask": bias}

    def looking_ahead(self, mask: Mask, reach: Reach) -> torch.Tensor | None:
        """The `mask_positions` that stand for the mask, or None if it is causal."""
        if (mask, reach) not in self.mask_positions:
            real, fed = self.layout.real, self.layout.fed
            new = real[:, self.past :]  # A cached token must not see what follows its run, either.
            last = mask.last_seen(reach, real, new)
            if last is None:
                refuse(self.model, f"the mask of attention layer {self.done} is not causal, with spans as of images")
            if self.past and isinstance(self.ahead, torch.Tensor) and mask.shows_new_keys_to_old_queries(real):
                raise ValueError("the tokens of an earlier pass would see this one's image: give them in one pass")
            own, last = real.cumsum(1)[:, self.past :] - 1, last.cpu()
            self.check_look_ahead((last > own + self.ahead) & new)
            is_causal = torch.equal(last[fed], own[fed])
            self.mask_positions[mask, reach] = None if is_causal else last[fed].int().to(mask.placeholder.device)
        return self.mask_positions[mask, reach]

    def check_look_ahead(self, sees_past_run: torch.Tensor) -> None:
        self.sees_past_runs |= bool(sees_past_run.any())
        if self.is_shared and self.sees_past_runs:
            refuse(self.model, f"attention layer {self.done} lets plain text see the tokens after it")
