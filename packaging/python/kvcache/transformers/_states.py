"""The tensors that a layer keeps once for each sequence, as Transformers' cache layers do."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch


class StateName(NamedTuple):
    kind: Literal["recurrent", "convolution", "tail"]
    slot: int
    which: int | str


class States:
    """One pass's."""

    def __init__(self, depth: int = 0) -> None:
        self.read: Callable[[StateName], torch.Tensor | None] = lambda _: None
        """Gives a state as it was before the pass, or None if the sequences begin with this one."""
        self.depth = depth
        self.stepwise = depth
        """For how many of its last tokens the model is asked to update its recurrent states one by one."""
        self.latest: dict[StateName, torch.Tensor] = {}
        """The model may change these in place."""
        self.earlier: dict[StateName, list[torch.Tensor]] = {}
        """For drafts: the state without the last token, without the last two, and so on up to `depth`."""

    def get(self, name: StateName) -> torch.Tensor | None:
        if name not in self.latest and (state := self.read(name)) is not None:
            self.latest[name] = state
        return self.latest.get(name)

    def update_recurrent(self, name: StateName, states: torch.Tensor | list[torch.Tensor]) -> torch.Tensor:
        """A list has the state after each of the last tokens."""
        *earlier, self.latest[name] = [states] if isinstance(states, torch.Tensor) else states
        self.earlier[name] = earlier[::-1][: self.depth]
        return self.latest[name]

    def update_convolution(self, name: StateName, inputs: torch.Tensor, kernel: int | None) -> torch.Tensor:
        """Returns the inputs, [row][channel][column], after those that were kept."""
        if (kept := self.get(name)) is None:
            kernel = kernel or inputs.shape[-1]
            joined = _padded(inputs, kernel)
        else:
            kernel, joined = kept.shape[-1], torch.cat([kept, inputs], -1)
        ends = range(joined.shape[-1], joined.shape[-1] - self.depth - 1, -1)
        windows = [_padded(joined[..., max(end - kernel, 0) : end], kernel).clone() for end in ends]
        self.latest[name], *self.earlier[name] = windows
        return joined

    def update_tail(
        self, name: StateName, tail: torch.Tensor, groups: torch.Tensor | None, counts: torch.Tensor, size: int
    ) -> None:
        """A tail holds the inputs of a stream's unfinished group, and `groups` those of each that the pass touched.

        `counts` is [row][column]: the tokens before the pass, and then up to each of its columns.
        """
        self.latest[name], self.earlier[name] = tail, []
        if self.depth == 0 or groups is None:
            return
        groups = torch.cat([groups, tail[:, None]], 1)
        rows, places = (
            torch.arange(*ends, device=tail.device) for ends in ((len(tail),), (size - tail.shape[1], size))
        )
        for back in range(1, self.depth + 1):
            count = counts[:, -1 - back]
            group = groups[rows, count // size - counts[:, 0] // size]
            self.earlier[name].append(group.masked_fill((places >= count[:, None] % size)[..., None], 0))


def _padded(inputs: torch.Tensor, columns: int) -> torch.Tensor:
    missing = columns - inputs.shape[-1]
    return torch.nn.functional.pad(inputs, (missing, 0)) if missing > 0 else inputs
