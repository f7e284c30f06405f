"""The pool's sequences behind the rows of a batch. Transformers counts columns, and the pool each row's real tokens."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeVar, cast

import torch

import kvcache
from kvcache.transformers._inputs import NO_SHIFTS

_Edit = TypeVar("_Edit", bound=Callable[..., None])


def _whole_or_lost(edit: _Edit) -> _Edit:
    """An interrupt would leave the rows and the pool at odds, so it ends the request."""

    @functools.wraps(edit)
    def guarded(sequences: "Sequences", *arguments: Any) -> None:
        try:
            edit(sequences, *arguments)
        except KeyboardInterrupt:
            sequences._end_all(are_lost=True)
            raise

    return cast(_Edit, guarded)


@dataclass
class Row:
    id: kvcache.SequenceId
    tokens: list[int]
    """Up to the end of the latest step. The pool may not have been told of the last ones."""
    prompt_tokens: int = 0
    cached_tokens: int = 0


class Sequences:
    """A pass is `begin`, `reserve` for each of its steps, and then `finish`, or `undo` if anything fails."""

    def __init__(self, pool: kvcache.Cache, limits: kvcache.SequenceLimits, has_states: bool) -> None:
        self.pool, self.limits, self.has_states = pool, limits, has_states
        self.tiers: kvcache.Tiers | None = None
        self.rows: list[Row] = []
        self.real = torch.ones(0, 0, dtype=torch.bool)
        """[row][column]: false for padding."""
        self.scope: dict[str, Any] = {}
        self.are_shared = True
        """All their tokens are plain, so other requests may reuse them."""
        self.shifts = NO_SHIFTS
        """Of each row's next token."""
        self.are_lost = False
        """A call failed after it had begun a change that cannot be undone, as of their states."""
        self.encoders: list[kvcache.SequenceId] = []
        """For each row of the first pass."""
        self._live: dict[kvcache.SequenceId, None] = {}
        """All that must be released, oldest first."""
        self._staged: list[Row] = []
        self._new: list[list[int]] = []
        self._has_reserved = self._is_unstored = False
        self._encoder_requests: list[tuple[list[int], dict[str, Any]]] = []
        self._longest_step = 1
        self._unmatched = itertools.count()

    def begin(
        self, tokens: list[list[int]], reusable: list[int], drafts: int, is_shared: bool, is_prompt: bool
    ) -> list[int]:
        """Returns how many of a pass's tokens each row found in the cache, of at most its `reusable`.

        A single token that follows others is taken for a generated one, unless the pass `is_prompt`.
        """
        self.commit()
        self._check_rows(len(tokens))
        self._longest_step = max(self._longest_step, *map(len, tokens))
        self._new = tokens
        if not (self.are_shared and is_shared):
            self.stop_sharing()
        for index, (new, count) in enumerate(zip(tokens, reusable, strict=True)):
            row = self._furthest(self.rows[index] if self.rows else None, new, count if self.are_shared else 0)
            self._staged.append(row := row or self._fail(tokens))
            if self.encoders and not self.rows:
                self.pool.attach_encoder(row.id, self.encoders[index])
            end = len(row.tokens) + len(new) - drafts
            if end > row.prompt_tokens and (is_prompt or len(new) - drafts > 1 or not row.tokens):
                self.pool.extend_prompt(row.id, end)
                row.prompt_tokens = end
        return [self.pool.length(row.id) - len(row.tokens) for row in self._staged]

    def stop_sharing(self) -> None:
        """From the pass's tokens on. No text has a negative id, and no two rows get the same, so nothing matches."""
        self.are_shared, self._new = False, [[-1 - next(self._unmatched) % 2**31] * len(new) for new in self._new]

    def next_chunk(self, row: int, most: int, longest_continuation: int | None) -> int:
        id = self._staged[row].id
        if longest_continuation is not None and self.pool.length(id) > 0:
            most = min(most, longest_continuation)
        return self.pool.next_chunk(id, most)

    def reserve(self, rows: list[int], counts: list[int], drafts: int) -> list[int]:
        """Each row's tokens end in so many drafts. Returns the table rows of the batch."""
        wanted = [(self._staged[row].id, count) for row, count in zip(rows, counts, strict=True) if count]
        if drafts:  # row by row, which is the order of the batch
            pool = self.pool
            fits = all(pool.reserve(id, count - drafts) and pool.reserve_drafts(id, drafts) for id, count in wanted)
        else:
            fits = self.pool.reserve(wanted)
        if not fits:
            self._fail(self._new, drafts)
        self._has_reserved = True
        return [id.index for id, _ in wanted]

    def commit_step(self, rows: list[int], count: int) -> None:
        """For a step that is not its rows' last."""
        for index in rows:
            row = self._staged[index]
            done = self.pool.length(row.id) - len(row.tokens)
            self.pool.commit(row.id, self._new[index][done : done + count])

    @_whole_or_lost
    def finish(self, hits: list[int], real: torch.Tensor) -> None:
        is_prompt = not self.rows or max(map(len, self._new)) > self.limits.rewind
        for old, row in zip(self.rows, self._staged, strict=False):
            if old is not row:
                self._release(old.id)
        self.rows, self._staged, self.real, self._has_reserved = self._staged, [], real, False
        for row, new, hit in zip(self.rows, self._new, hits, strict=True):
            row.tokens += new
            row.cached_tokens += hit
        self._is_unstored = is_prompt and self.are_shared

    @_whole_or_lost
    def undo(self) -> None:
        are_lost = self.are_lost or (bool(self.rows) and self.has_states and self._has_reserved)
        for old, row in itertools.zip_longest(self.rows[: len(self._staged)], self._staged):
            if old is not row:
                self._release(row.id)
            elif not are_lost:
                self.pool.truncate(row.id, len(row.tokens))
        self._staged, self._has_reserved = [], False
        if are_lost or not self.rows:
            self._end_all(are_lost)

    def admit_encoder(self, prompt: list[int], options: dict[str, Any]) -> kvcache.Admission:
        """Adds one to `encoders`, and reserves the tokens that are not cached."""
        self._check_rows(1)
        self._load(prompt, options)
        found = self._admit(prompt, **options)
        if found is None:
            self._fail([prompt])
        self.encoders.append(found.id)
        self._encoder_requests.append((prompt, options))
        return found

    def commit_encoders(self) -> None:
        for id, (prompt, options) in zip(dict.fromkeys(self.encoders), self._encoder_requests, strict=True):
            self.pool.commit(id, prompt[self.pool.length(id) :])
            if self.tiers is not None:
                self.tiers.store(prompt, **self.scope, **options)
        if self.tiers is not None:
            self.tiers.wait()

    def commit(self) -> None:
        """Until this, any part of the latest step can be taken back, whatever the windows and the format."""
        for row in self.rows:
            self.pool.commit(row.id, row.tokens[self.pool.length(row.id) :])
        if self.tiers is not None and self._is_unstored and not self.has_stale_tiers():
            for row in self.rows:
                self.tiers.store(row.tokens, **self.scope)
            self.tiers.wait()
        self._is_unstored = False

    @_whole_or_lost
    def release(self) -> None:
        self.commit()
        self._end_all()

    @_whole_or_lost
    def crop(self, columns: int) -> None:
        """Keeps that many."""
        lengths = self.real[:, :columns].sum(1).tolist()
        for row, length in zip(self.rows, lengths, strict=True):
            if length < (least := self.pool.min_length(row.id)):
                keepers, reason = "windows or its format", f"limits.rewind is {self.limits.rewind}"
                if self.has_states:
                    keepers, reason = "states", "only those of drafts are recorded"
                raise ValueError(
                    f"cannot crop a row of {len(row.tokens)} tokens to {length}: its {keepers} keep it at {least} or "
                    f"more, as {reason}"
                )
        for row, length in zip(self.rows, lengths, strict=True):
            self.pool.truncate(row.id, length)
            self.are_shared &= not self.shifts.any() or min(row.tokens[length:], default=0) >= 0
            del row.tokens[length:]
        self.real = self.real[:, :columns]
        self.commit()

    @_whole_or_lost
    def select(self, indices: list[int]) -> None:
        """Makes these rows the batch. One that is named again is forked."""
        self.commit()
        chosen = [self.rows[index] for index in indices]
        self._check_rows(len(chosen))
        unclaimed = {id(row) for row in chosen}
        for row in self.rows:
            if id(row) not in unclaimed:
                self._release(row.id)
        self.rows, self.real = [], self.real[indices]
        self.shifts = self.shifts[:, indices] if self.shifts.shape[1] > 1 else self.shifts
        for row in chosen:
            if id(row) in unclaimed:
                unclaimed.remove(id(row))
                self.rows.append(row)
            elif (child := self.pool.fork(row.id)) is not None:
                self._live[child] = None
                self.rows.append(replace(row, id=child, tokens=row.tokens.copy()))
            else:
                self._end_all()
                self._fail([each.tokens for each in chosen])

    def has_stale_tiers(self) -> bool:
        """Whether the pool was invalidated after they were made. They then refuse even to store nothing."""
        try:
            if self.tiers is not None:
                self.tiers.store([])
        except kvcache.UsageError:
            return True
        return False

    def _admit(self, prompt: list[int], **options: Any) -> kvcache.Admission | None:
        if (found := self.pool.admit(prompt, **self.scope, **options)) is not None:
            self._live[found.id] = None
        return found

    def _release(self, id: kvcache.SequenceId) -> None:
        del self._live[id]
        self.pool.release(id)

    def _end_all(self, are_lost: bool = False) -> None:
        self.rows, self._staged, self._has_reserved = [], [], False
        for id in [*reversed(self._live)]:  # so an encoder goes after its readers
            self._release(id)
        self.encoders, self._encoder_requests, self.shifts = [], [], NO_SHIFTS
        self.real, self.are_shared, self.are_lost, self._longest_step = self.real[:0, :0], True, are_lost, 1

    def _check_rows(self, rows: int) -> None:
        if (encoders := len(self._encoder_requests)) + rows > self.limits.sequences:
            more = f" and {encoders} encoder inputs" if encoders else ""
            raise ValueError(f"the batch has {rows} rows{more}, but limits.sequences is {self.limits.sequences}")

    def _load(self, prompt: list[int], options: dict[str, Any]) -> None:
        if self.tiers is not None and prompt and not self.has_stale_tiers():
            load = self.tiers.fetch(prompt, **self.scope, **options)
            while not load.is_done():
                self.tiers.wait()

    def _furthest(self, row: Row | None, new: list[int], reusable: int) -> Row | None:
        """The row, or a sequence in its place that has more of the new tokens. None if there is no room."""
        if row is not None and reusable == 0:
            return row
        held = row.tokens if row else []
        prompt = held + new[: reusable + 1] if reusable else []
        self._load(prompt, {})
        if min(prompt[len(held) :], default=0) < 0:  # Only the whole of an image's ids say which one it is.
            end = self.pool.probe(prompt, **self.scope)
            while end > len(held) and max(prompt[end - 1 : end + 1]) < 0:
                end -= 1
            prompt = prompt[: end + 1]
        if row is None:
            found = self._admit(prompt, is_deferred=True, do_not_cache=not self.are_shared)
            return None if found is None else Row(found.id, [], len(prompt))
        if self.pool.probe(prompt, **self.scope) <= len(held):
            return row
        found = self._admit(prompt, is_deferred=True, is_resumed=True)
        if found is not None and found.cached_tokens <= len(held):  # a hit shrinks if the pool is short
            self._release(found.id)
            return row
        return row if found is None else replace(row, id=found.id, prompt_tokens=len(prompt))

    def _fail(self, tokens: list[list[int]], drafts: int = 0) -> NoReturn:
        held = [len(row.tokens) for row in self.rows] or [0] * len(tokens)
        lengths = [length + len(new) for length, new in zip(held, tokens, strict=True)]
        lengths += [len(prompt) for prompt, _ in self._encoder_requests]
        # No request has these ids, so this is for a pool in which nothing is cached.
        blocks = sum(self.pool.blocks_needed([-(2**31)] * each, each, chunk=self._longest_step) for each in lengths)
        if self.has_states:  # each draft takes one, and so less than a sequence of one token does
            blocks += len(tokens) * drafts * self.pool.blocks_needed([], 1)
        needed, size = (count * self.pool.block_bytes() / 2**20 for count in (blocks, self.pool.statistics().blocks))
        raise MemoryError(
            f"the pool has {size:.2f} MiB, and this request's {sum(lengths)} tokens need "
            f"{math.ceil(needed * 100) / 100:.2f} MiB: raise pool_mib to that, and more for the tokens to come"
        )
