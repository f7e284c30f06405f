"""Images and videos as `generate` hands them over: encoded, with a row of features for each placeholder token."""

import hashlib
import itertools
from typing import Any, NamedTuple

import numpy as np
import torch

KEYWORD = "mm_encoder_outputs"
_SHORTEST_RUN = 4  # whose ids have 124 bits of its digest


class _Modality(NamedTuple):
    output: Any
    features: list[torch.Tensor]
    """[placeholder][channel]: the embeddings, and then any that later layers add."""
    numbers: torch.Tensor
    """[row][column]: each placeholder's place among those, or -1."""


class Media:
    """Those of one pass. `marked` is [row][column]: true for a placeholder, and for a token with a type."""

    def __init__(self, marked: torch.Tensor, modalities: dict[str, _Modality]) -> None:
        self.marked, self._modalities = marked, modalities
        self.in_run = marked | torch.nn.functional.pad(marked[:, :-1], (1, 0))
        """A run has the next token too, whose position says how the text goes on."""

    @classmethod
    def of(cls, ids: torch.Tensor, types: list[torch.Tensor], outputs: dict[str, Any], config: Any) -> "Media | None":
        """None if the features cannot be matched with the placeholders."""
        marked, modalities = torch.zeros(ids.shape, dtype=torch.bool), {}
        for each in types:
            marked |= each.cpu() != 0
        for name, output in ((name, output) for name, output in outputs.items() if output is not None):
            token, parts = getattr(config, f"{name}_token_id", None), _parts(output)
            if token is None or not parts:
                return None
            places, features = ids.cpu() == token, [_rows(part) for part in parts]
            if any(len(each) != places.sum() for each in features):
                return None
            marked |= places
            modalities[name] = _Modality(
                output, features, torch.where(places, places.flatten().cumsum(0).view_as(places) - 1, -1)
            )
        return cls(marked, modalities)

    def runs(self) -> list[tuple[int, slice]]:
        """Each one's row and columns."""
        edges = np.argwhere(np.diff(self.in_run.numpy(), prepend=False, append=False)).tolist()
        return [(row, slice(begin, end)) for (row, begin), (_, end) in zip(edges[::2], edges[1::2], strict=True)]

    def can_be_named(self) -> bool:
        return all(columns.stop - columns.start >= _SHORTEST_RUN for _, columns in self.runs())

    def name(self, tokens: list[list[int]], by_column: list[torch.Tensor]) -> None:
        """Gives each run negative ids, which spell a digest of all that it is. `by_column` end in [row][column]."""
        for row, columns in self.runs():
            tensors = [each[..., row, columns] for each in by_column]
            for modality in self._modalities.values():
                numbers = modality.numbers[row, columns]
                tensors += [each[numbers[numbers >= 0]] for each in modality.features if (numbers >= 0).any()]
            digest = hashlib.sha256(repr([(each.shape, each.dtype) for each in tensors]).encode())
            for each in tensors:
                digest.update(each.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy())
            ids = (np.frombuffer(digest.digest(), "<i4") | np.int32(-(2**31))).tolist()
            tokens[row][columns] = itertools.islice(itertools.cycle(ids), columns.stop - columns.start)

    def ahead(self) -> torch.Tensor:
        """[row][column]: how many more tokens its run has."""
        ahead = torch.zeros(self.marked.shape, dtype=torch.long)
        for row, columns in self.runs():
            ahead[row, columns] = torch.arange(columns.stop - columns.start).flip(0)
        return ahead

    def outputs(self, rows: list[int] | slice, columns: slice) -> dict[str, Any]:
        """What the model takes for a part of the pass."""
        found = {}
        for name, (output, features, numbers) in self._modalities.items():
            if (wanted := numbers[rows, columns]).max() >= 0:
                first, *later = map(_like, _parts(output), (each[wanted[wanted >= 0]] for each in features))
                found[name] = type(output)(pooler_output=first, **{"deepstack_features": later} if later else {})
        return found

    def followed_by(self, other: "Media") -> "Media":
        modalities = {}
        for name, (output, features, _) in (self._modalities | other._modalities).items():
            first, second = (
                each._modalities.get(name)
                or _Modality(output, [part[:0] for part in features], torch.full(each.marked.shape, -1))
                for each in (self, other)
            )
            later = torch.where(second.numbers < 0, -1, second.numbers + len(first.features[0]))
            features = [torch.cat(pair) for pair in zip(first.features, second.features, strict=True)]
            modalities[name] = _Modality(output, features, torch.cat([first.numbers, later], 1))
        return Media(torch.cat([self.marked, other.marked], 1), modalities)


def _parts(output: Any) -> list[Any]:
    """Each is a tensor, or has one for each image."""
    embeddings = getattr(output, "pooler_output", None)
    return [] if embeddings is None else [embeddings, *(getattr(output, "deepstack_features", None) or ())]


def _rows(part: Any) -> torch.Tensor:
    return torch.cat([each.flatten(0, -2) for each in ([part] if isinstance(part, torch.Tensor) else part)])


def _like(part: Any, rows: torch.Tensor) -> Any:
    return [rows] if not isinstance(part, torch.Tensor) else rows if part.ndim == 2 else rows[None]
