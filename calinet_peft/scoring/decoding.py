"""Greedy decoding, shared by causal and seq2seq models.

`generate` would apply the checkpoint's own generation settings (beams, penalties, forced and banned tokens), and
the answers would then not be the model's most likely ones. This loop also reads a shared system prompt once, and drops
the rows that have finished, which `generate` does not do.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, takewhile
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import CacheLayerMixin, DynamicCache, DynamicLayer, EncoderDecoderCache
from transformers.modeling_outputs import BaseModelOutput, CausalLMOutputWithPast

from calinet_peft.scoring.base import BATCH_TOKENS, Scorer, batches_by_length

# transformers renamed it within the releases that are supported.
CACHE = "cache" if "cache" in CausalLMOutputWithPast.__dataclass_fields__ else "past_key_values"
WORTH_DROPPING = 0.75  # finished rows leave a batch, which copies its cache, once no more than this share is going
WORTH_SHARING = 64  # tokens that reading a batch's common opening once must save, since it takes a pass of its own
OPENING = 8  # tokens that tell one system prompt from another
LIKE_LENGTH = 24  # tokens by which prompts may differ and still be read together


@dataclass
class _Encoded(BaseModelOutput):
    """An encoder's output, with what a mixture of experts also reads from it."""

    router_logits: None = None


class DecodingScorer(Scorer):
    """A scorer whose model writes one token after another."""

    def _decode(
        self,
        starts: Sequence[list[int]],
        steps: int,
        finished: Callable[[list[int]], bool],
        label: str,
        sources: Sequence[list[int]] | None = None,
    ) -> list[list[int]]:
        """Continue each of `starts` until it is `finished`, for at most `steps` tokens. An encoder reads `sources`."""
        lengths = [len(start) + steps + (len(sources[i]) if sources else 0) for i, start in enumerate(starts)]
        unpaddable = [len(start) for start in starts] if sources else None  # BART counts positions from the edge
        budget = 2 * BATCH_TOKENS * self.batch_scale  # a step has one token a row
        groups = unpaddable or _by_opening(starts, lengths, budget)
        written: dict[int, list[int]] = {}
        for batch in batches_by_length(lengths, label, groups, budget):
            batch_sources = [sources[i] for i in batch] if sources else None
            rows = self._decode_batch([starts[i] for i in batch], batch_sources, steps, finished)
            written.update(zip(batch, rows, strict=True))
        return [written[i] for i in range(len(starts))]

    def _decode_batch(
        self,
        starts: list[list[int]],
        sources: list[list[int]] | None,
        steps: int,
        finished: Callable[[list[int]], bool],
    ) -> list[list[int]]:
        ids, fresh = self._pad(starts, left=True)
        seen, source_mask = fresh, None
        takes = inspect.signature(self.model.forward).parameters
        # Switch Transformers would hand the option on to its encoder, which refuses it.
        inputs: dict[str, Any] = {"use_cache": True} if "use_cache" in takes or not sources else {}
        if sources:
            inputs["input_ids"], source_mask = self._pad(sources)
            inputs["attention_mask"] = source_mask
            if (encoded := self._recalled(sources)) is not None:
                inputs |= {"input_ids": None, "encoder_outputs": _Encoded(encoded)}
                source_mask = None
        elif parts := self._worth_parting(starts):
            inputs[CACHE], seen = self._read_apart([start[:-1] for start in starts], parts)
            ids, fresh = self._pad([start[-1:] for start in starts])
            seen = torch.cat([seen, fresh], dim=1)
        elif common := self._worth_sharing(starts):
            inputs[CACHE], ids, fresh, seen = self._after(common, starts)

        written: list[list[int]] = [[] for _ in starts]
        rows, going = list(range(len(starts))), [True] * len(starts)
        for _ in range(steps):
            if sources:
                inputs["decoder_input_ids"] = ids
            else:
                inputs |= {"input_ids": ids, "attention_mask": seen}
                if "position_ids" in takes:
                    inputs["position_ids"] = (seen.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
            blanks = torch.zeros_like(fresh)
            blanks[:, -1] = fresh[:, -1]
            logits, output = self._forward(inputs, blanks)
            if not _can_continue(output.get(CACHE)):
                return self._decode_afresh(starts, sources, steps, finished)

            for place, token in zip(_places(going), logits.argmax(1).tolist(), strict=True):
                written[rows[place]].append(token)
                going[place] = not finished(written[rows[place]])
            if not any(going):
                break
            ids = ids.new_tensor([written[row][-1:] for row in rows])
            fresh = fresh.new_tensor(going)[:, None]
            seen = torch.cat([seen, torch.ones_like(fresh)], dim=1)
            inputs[CACHE] = output[CACHE]
            if source_mask is not None:
                inputs |= {"input_ids": None, "encoder_outputs": _Encoded(output.encoder_last_hidden_state)}
                source_mask = None
            if sum(going) <= WORTH_DROPPING * len(going) and is_plain(inputs[CACHE]):
                left = _places(going)
                _keep_rows(inputs, left)
                ids, fresh, seen = ids[left], fresh[left], seen[left]
                rows, going = [rows[place] for place in left], [True] * len(left)
        return written

    @property
    def _has_plain_cache(self) -> bool:
        """Whether padding may stand between cached tokens and new ones."""
        return False

    def _worth_sharing(self, starts: Sequence[list[int]]) -> list[int]:
        """What all these open with, such as a system prompt, if it can be read once."""
        common = common_start([start[:-1] for start in starts])
        saves = (len(starts) - 1) * len(common) >= WORTH_SHARING
        return common if saves and self._has_plain_cache else []

    def _worth_parting(self, starts: Sequence[list[int]]) -> list[list[int]]:
        """The rows in parts of like opening and length, if reading these apart saves enough padding and repetition."""
        parts: dict[tuple[int, ...], list[int]] = {}
        for row, start in enumerate(starts):
            parts.setdefault((len(start) // LIKE_LENGTH, *start[:OPENING] * (len(start) > LIKE_LENGTH)), []).append(row)
        if len(parts) == 1 or min(map(len, starts)) == 1:
            return []

        def cost(rows: Sequence[list[int]]) -> int:
            saved = (len(rows) - 1) * len(common_start(rows))
            return WORTH_SHARING + len(rows) * max(map(len, rows)) - max(0, saved - WORTH_SHARING)

        saves = sum(cost([starts[row] for row in part]) for part in parts.values()) + WORTH_SHARING < cost(starts)
        return list(parts.values()) if saves and self._has_plain_cache else []

    def _read_apart(self, rows: Sequence[list[int]], parts: Sequence[list[int]]) -> tuple[Any, Tensor]:
        """One cache of all the rows, in their order, and its mask."""
        caches, masks = [], []
        for part in ([rows[row] for row in part] for part in parts):
            cache, ids, _, seen = self._after(self._worth_sharing(part), part)
            caches.append(self._read(ids, seen, cache))
            masks.append(seen)
        width, order = max(mask.shape[1] for mask in masks), torch.tensor(list(chain(*parts))).argsort()

        def joined(tensors: Sequence[Tensor]) -> Tensor:
            """Their last dimension but one is the position."""
            return torch.cat([pad(each, (0, 0, width - each.shape[-2], 0)) for each in tensors])[order]

        for layers in zip(*(cache.layers for cache in caches), strict=True):
            if layers[0].is_initialized:
                layers[0].keys = joined([layer.keys for layer in layers])
                layers[0].values = joined([layer.values for layer in layers])
        return caches[0], joined([mask[..., None] for mask in masks])[..., 0]

    def _after(self, common: list[int], rows: Sequence[list[int]]) -> tuple[Any, Tensor, Tensor, Tensor]:
        """Read what the rows open with once. Gives its cache, the other tokens, their mask, and the mask of both."""
        cache = self._read(*self._pad([common])) if common else None
        if cache is not None:
            cache.batch_repeat_interleave(len(rows))
        ids, fresh = self._pad([row[len(common) :] for row in rows], left=True)
        return cache, ids, fresh, torch.cat([fresh.new_ones(len(rows), len(common)), fresh], dim=1)

    def _read(self, ids: Tensor, seen: Tensor, cache: Any = None) -> Any:
        """The cache with these tokens added. `seen` is the mask of both."""
        last = torch.zeros_like(ids, dtype=torch.bool)
        last[0, -1] = True  # the head needs some position
        places = (seen.cumsum(1) - 1).clamp(min=0)[:, -ids.shape[1] :]
        inputs = {"input_ids": ids, "attention_mask": seen, "position_ids": places, "use_cache": True, CACHE: cache}
        return self._forward(inputs, last)[1][CACHE]

    def _decode_afresh(
        self,
        starts: list[list[int]],
        sources: list[list[int]] | None,
        steps: int,
        finished: Callable[[list[int]], bool],
    ) -> list[list[int]]:
        """Read the whole text at each step. Padding goes on the right, where it cannot enter a recurrent state."""
        written: list[list[int]] = [[] for _ in starts]
        rows = list(range(len(starts)))
        while rows := [row for row in rows if len(written[row]) < steps]:
            ids, mask = self._pad([starts[row] + written[row] for row in rows])
            blanks = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
            inputs = {"input_ids": ids, "attention_mask": mask}
            if sources:
                source, source_mask = self._pad([sources[row] for row in rows])
                inputs = {"input_ids": source, "attention_mask": source_mask, "decoder_input_ids": ids}
            logits, _ = self._forward(inputs, blanks)
            for row, token in zip(rows, logits.argmax(1).tolist(), strict=True):
                written[row].append(token)
            rows = [row for row in rows if not finished(written[row])]
        return written

    def _recalled(self, sources: Sequence[list[int]]) -> Tensor | None:
        """The encoder's output for these sources, padded, if it is known already."""
        return None

    def _run_on_text(self, ids: list[int]) -> str:
        """The text of a continuation. One that the model ended itself closes with a line end."""
        return self.tokens.text(ids) + ("\n" if self._ends(ids) else "")

    def _ends(self, ids: list[int]) -> bool:
        return ids[-1] in self.tokens.special


def common_start(rows: Sequence[list[int]]) -> list[int]:
    return [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*rows, strict=False))]


def _by_opening(starts: Sequence[list[int]], lengths: Sequence[int], budget: int) -> list[int]:
    """A group for each start. Those that open alike get their own, if they can fill a batch alone."""
    tokens: Counter[tuple[int, ...]] = Counter()
    for start, length in zip(starts, lengths, strict=True):
        tokens[tuple(start[:OPENING])] += length
    groups = {opening: i for i, (opening, count) in enumerate(tokens.items(), 1) if count >= budget}
    return [groups.get(tuple(start[:OPENING]), 0) for start in starts]


def _places(going: Sequence[bool]) -> list[int]:
    return [place for place, alive in enumerate(going) if alive]


def _can_continue(cache: Any) -> bool:
    """Whether there is a cache that goes with a growing attention mask. One of recurrent states alone does not."""
    if isinstance(cache, DynamicCache):
        return any(isinstance(layer, CacheLayerMixin) for layer in cache.layers)
    return cache is not None


def is_plain(cache: Any) -> bool:
    """Whether a cache holds keys and values alone. Others may have state that would not lose the same rows."""
    if type(cache) is EncoderDecoderCache:
        return is_plain(cache.self_attention_cache) and is_plain(cache.cross_attention_cache)
    return type(cache) is DynamicCache and all(type(layer) is DynamicLayer for layer in cache.layers)


def _keep_rows(inputs: dict[str, Any], rows: list[int]) -> None:
    inputs[CACHE].reorder_cache(torch.tensor(rows))
    if "encoder_outputs" in inputs:
        inputs["encoder_outputs"] = _Encoded(inputs["encoder_outputs"].last_hidden_state[rows])
        inputs["attention_mask"] = inputs["attention_mask"][rows]
