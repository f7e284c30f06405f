"""Cuts the forward pass of a model with states into several.

A state takes in every column that the model is given. So a piece has no padding, and none of a row's cached tokens. It
also ends where the pool wants a checkpoint.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch


class Piece(NamedTuple):
    """Some rows of a pass, and its columns from `begin` up to `end`."""

    rows: list[int]
    begin: int
    end: int


def pieces(real: torch.Tensor, fed: torch.Tensor, drafts: int, chunk: Callable[[int, int], int]) -> Iterator[Piece]:
    """Those that cover `fed`, the last columns of `real`. Run each before you take the next.

    `chunk(row, most)` says how many of its next tokens a row should compute. The last `drafts` columns stay together,
    and with the one before them.
    """
    width = fed.shape[1]
    starts = (real.numpy().argmax(1) - (real.shape[1] - width)).tolist()
    waiting = dict(enumerate(fed.tolist()))
    while waiting := {row: marks for row, marks in waiting.items() if True in marks}:
        alike: defaultdict[tuple[int, int, bool], list[int]] = defaultdict(list)
        for row, marks in waiting.items():
            begin = marks.index(True)
            end = [*marks, False].index(False, begin)
            if end - begin > 1 and (stop := begin + chunk(row, end - begin)) < width - drafts:
                end = stop
            marks[begin:end] = [False] * (end - begin)
            # A row that begins has no state, which a model may tell from a state of zeros.
            alike[begin, end, begin == starts[row]].append(row)
        yield from (Piece(rows, begin, end) for (begin, end, _), rows in alike.items())


def joined(outputs: list[tuple[Piece, Any]], rows: int, width: int, unwanted: int) -> Any:
    """The last piece's output, with the logits of all. Those of padding are zeros."""
    output = outputs[-1][1]
    logits = output.logits.new_zeros(rows, width - unwanted, *output.logits.shape[2:])
    for piece, each in outputs:
        if piece.end > unwanted:
            logits[piece.rows, max(piece.begin - unwanted, 0) : piece.end - unwanted] = each.logits
    output.logits = logits
    return output
