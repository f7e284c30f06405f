"""Transformers' padded rows and columns, and the pool's packed tokens and positions."""

import functools

import torch


class Columns:
    """`real` marks the tokens among all columns so far, and `fed` those of the last columns that a batch has."""

    def __init__(self, real: torch.Tensor, fed: torch.Tensor, device: torch.device) -> None:
        self.real, self.fed, self.device = real, fed, device
        self.rows, self.width = fed.shape
        self.past = real.shape[1] - self.width
        self.counts: list[int] = fed.numpy().sum(1).tolist()
        self.tokens = sum(self.counts)
        self.places = None if self.tokens == fed.numel() else fed.nonzero().to(device).unbind(1)

    @functools.cached_property
    def is_padded(self) -> bool:
        return not self.real.all()

    @functools.cached_property
    def fed_rows(self) -> list[int]:
        """The batch's rows."""
        return [row for row, count in enumerate(self.counts) if count]

    def packed(self, tensor: torch.Tensor) -> torch.Tensor:
        """From [row][head][column][channel] to [token][head][channel], without a copy if there is no padding."""
        if self.places is not None:
            tokens = tensor.transpose(1, 2)[self.places]
        else:
            tokens = tensor.squeeze(2) if self.width == 1 else tensor.transpose(1, 2).flatten(0, 1)
        strides = tokens.stride()
        return tokens if strides[2] == 1 and 0 not in strides else tokens.clone(memory_format=torch.contiguous_format)

    def unpacked(self, tokens: torch.Tensor) -> torch.Tensor:
        """From [token] to [row][column]."""
        if self.places is None:
            return tokens.unsqueeze(1) if self.width == 1 else tokens.unflatten(0, (self.rows, self.width))
        padded = tokens.new_zeros(self.rows, self.width, *tokens.shape[1:])
        padded[self.places] = tokens
        return padded

    def by_position(self, bias: torch.Tensor) -> torch.Tensor:
        """From [1 or row][head][column][key's column] to [token][head][key's position]."""
        bias = bias.expand(self.rows, -1, -1, -1)
        if self.is_padded:
            columns = (~self.real).argsort(dim=1, stable=True).to(self.device)
            bias = bias.gather(3, columns[:, None, None].expand_as(bias))
        return self.packed(bias)

    def by_column(self, tensor: torch.Tensor) -> torch.Tensor:
        """From [row][position] to [row][column], for all columns so far. Padding repeats a token."""
        if not self.is_padded:
            return tensor
        positions = (self.real.cumsum(1) - 1).clamp_min(0).to(self.device)
        return tensor[torch.arange(self.rows, device=self.device)[:, None], positions]

    def chosen(self, indices: torch.Tensor, run: int) -> tuple[torch.Tensor, int]:
        """From [row][head][column][choice], which name runs of columns, to what `attend` takes and its `run_tokens`."""
        if self.is_padded:  # a run of columns is then no run of positions
            columns = (indices[..., None].long() * run + torch.arange(run, device=self.device)).flatten(-2)
            positions = torch.where(self.real, self.real.cumsum(1) - 1, -1)
            positions = torch.nn.functional.pad(positions, (1, 1), value=-1).to(self.device)
            indices = positions.gather(1, (columns.flatten(1) + 1).clamp(0, positions.shape[1] - 1)).view_as(columns)
            run = 1
        return self.packed(indices).int().contiguous(), run
