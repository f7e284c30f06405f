"""The pool's sequences behind the rows of a batch. Transformers counts columns, and the pool each row's real tokens."""

import itertools
import math
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch

import kvcache


@dataclass
class Row:
    id: kvcache.SequenceId
    tokens: list[int]
    """Up to the end of the latest step. The pool may not have been told of the last ones."""
    cached_tokens: int = 0


class Sequences:
    """A step is `begin`, and then `finish`, or `undo` if anything fails."""

    def __init__(self, pool: kvcache.Cache, limits: kvcache.SequenceLimits) -> None:
        self.pool, self.limits = pool, limits
        self.tiers: kvcache.Tiers | None = None
        self.rows: list[Row] = []
        self.real = torch.ones(0, 0, dtype=torch.bool)
        """[row][column]: false for padding."""
        self.scope: dict[str, Any] = {}
        self.are_shared = True
        """All their tokens are plain, so other requests may reuse them."""
        self._staged: list[Row] = []
        self._is_unstored = False
        self._longest_step = 1
        self._unmatched = itertools.count()

    def begin(self, tokens: list[list[int]], reusable: list[int], is_shared: bool) -> list[int]:
        """Reserves a step's tokens. Returns how many each row found in the cache, of at most its `reusable`."""
        self.commit()
        self.are_shared &= is_shared
        if len(tokens) > self.limits.sequences:
            raise ValueError(f"the batch has {len(tokens)} rows, but limits.sequences is {self.limits.sequences}")
        self._longest_step = max(self._longest_step, *map(len, tokens))
        for index, (new, count) in enumerate(zip(tokens, reusable, strict=True)):
            row = self._furthest(self.rows[index] if self.rows else None, new, count if self.are_shared else 0)
            self._staged.append(row or self._fail(tokens))
        hits = [self.pool.length(row.id) - len(row.tokens) for row in self._staged]
        wanted = [(row.id, len(new) - hit) for row, new, hit in zip(self._staged, tokens, hits, strict=True)]
        if not self.pool.reserve([pair for pair in wanted if pair[1]]):
            self._fail(tokens)
        return hits

    def finish(self, tokens: list[list[int]], hits: list[int], real: torch.Tensor) -> None:
        is_prompt = not self.rows or max(map(len, tokens)) > self.limits.rewind
        for old, row in zip(self.rows, self._staged, strict=False):
            if old is not row:
                self.pool.release(old.id)
        self.rows, self._staged, self.real = self._staged, [], real
        for row, new, hit in zip(self.rows, tokens, hits, strict=True):
            # No prompt has a negative id, and no two rows get the same, so nothing ever matches those.
            row.tokens += new if self.are_shared else [-1 - next(self._unmatched) % 2**31] * len(new)
            row.cached_tokens += hit
        self._is_unstored = is_prompt and self.are_shared

    def undo(self) -> None:
        for old, row in itertools.zip_longest(self.rows[: len(self._staged)], self._staged):
            if old is row:
                self.pool.truncate(row.id, len(row.tokens))
            else:
                self.pool.release(row.id)
        self._staged = []

    def commit(self) -> None:
        """Until this, any part of the latest step can be taken back, whatever the windows and the format."""
        for row in self.rows:
            self.pool.commit(row.id, row.tokens[self.pool.length(row.id) :])
        if self.tiers is not None and self._is_unstored:
            for row in self.rows:
                self.tiers.store(row.tokens, **self.scope)
            self.tiers.wait()
        self._is_unstored = False

    def release(self) -> None:
        self.commit()
        while self.rows:
            self.pool.release(self.rows.pop().id)
        self.real, self.are_shared, self._longest_step = self.real[:0, :0], True, 1

    def crop(self, columns: int) -> None:
        """Keeps that many."""
        lengths = self.real[:, :columns].sum(1).tolist()
        for row, length in zip(self.rows, lengths, strict=True):
            if length < (least := self.pool.min_length(row.id)):
                raise ValueError(
                    f"cannot crop a row of {len(row.tokens)} tokens to {length}: its windows or its format keep it at "
                    f"{least} or more, as limits.rewind is {self.limits.rewind}"
                )
        for row, length in zip(self.rows, lengths, strict=True):
            self.pool.truncate(row.id, length)
            del row.tokens[length:]
        self.real = self.real[:, :columns]
        self.commit()

    def select(self, indices: list[int]) -> None:
        """Makes these rows the batch. One that is named again is forked."""
        self.commit()
        chosen = [self.rows[index] for index in indices]
        if len(chosen) > self.limits.sequences:
            raise ValueError(f"the batch has {len(chosen)} rows, but limits.sequences is {self.limits.sequences}")
        unclaimed = {id(row) for row in chosen}
        for row in self.rows:
            if id(row) not in unclaimed:
                self.pool.release(row.id)
        self.rows, self.real = [], self.real[indices]
        for row in chosen:
            if id(row) in unclaimed:
                unclaimed.remove(id(row))
                self.rows.append(row)
            elif (child := self.pool.fork(row.id)) is not None:
                self.rows.append(replace(row, id=child, tokens=row.tokens.copy()))
            else:
                for orphan in {id(each): each for each in chosen if id(each) in unclaimed}.values():
                    self.rows.append(orphan)
                self.release()
                self._fail([each.tokens for each in chosen])

    def _furthest(self, row: Row | None, new: list[int], reusable: int) -> Row | None:
        """The row, or a sequence in its place that has more of the new tokens. None if there is no room."""
        if row is not None and reusable == 0:
            return row
        held = row.tokens if row else []
        prompt = held + new[: reusable + 1] if reusable else []
        if self.tiers is not None and prompt:
            load = self.tiers.fetch(prompt, **self.scope)
            while not load.is_done():
                self.tiers.wait()
        if row is None:
            found = self.pool.admit(prompt, **self.scope, is_deferred=True, do_not_cache=not self.are_shared)
            return None if found is None else Row(found.id, [])
        if self.pool.probe(prompt, **self.scope) <= len(held):
            return row
        found = self.pool.admit(prompt, **self.scope, is_deferred=True, is_resumed=True)
        if found is not None and found.cached_tokens <= len(held):  # a hit shrinks if the pool is short
            self.pool.release(found.id)
            return row
        return row if found is None else replace(row, id=found.id)

    def _fail(self, tokens: list[list[int]]) -> NoReturn:
        held = [len(row.tokens) for row in self.rows] or [0] * len(tokens)
        lengths = [length + len(new) for length, new in zip(held, tokens, strict=True)]
        # No request has these ids, so this is for a pool in which nothing is cached.
        blocks = sum(self.pool.blocks_needed([-(2**31)] * each, each, chunk=self._longest_step) for each in lengths)
        needed, size = (count * self.pool.block_bytes() / 2**20 for count in (blocks, self.pool.statistics().blocks))
        raise MemoryError(
            f"the pool has {size:.2f} MiB, and this request's {sum(lengths)} tokens need "
            f"{math.ceil(needed * 100) / 100:.2f} MiB: raise pool_mib to that, and more for the tokens to come"
        )
