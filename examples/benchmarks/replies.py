"""A chat model's greedy replies, through its chat template and `generate`."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from transformers import DynamicCache, PreTrainedModel, PreTrainedTokenizerBase

from calinet_peft.runtime.hardware import without_cudnn_attention
from calinet_peft.runtime.products import quick_float32
from calinet_peft.scoring.decoding import CACHE

MOST_TOKENS = 64
STRIDE = 4
GREEDY = {"do_sample": False, "num_beams": 1, "repetition_penalty": 1.0}


@dataclass(frozen=True)
class Conversation:
    """Messages to reply to. If `characters` is given, only that much of the reply is needed.

    A reply is cut off after `tokens`.
    """

    messages: list[dict[str, str]]
    characters: int | None = None
    tokens: int = MOST_TOKENS


@dataclass(frozen=True)
class Reply:
    """What the model wrote, and whether it ended its turn by itself."""

    text: str
    stopped: bool


def replies(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, conversations: Sequence[Conversation], batch_size: int
) -> list[Reply]:
    """A reply to each conversation. Those of like length go together, and those with a system prompt apart."""
    texts = [
        tokenizer.apply_chat_template(c.messages, tokenize=False, add_generation_prompt=True) for c in conversations
    ]
    prompts = [tokenizer(text, add_special_tokens=False)["input_ids"] for text in texts]
    found: dict[int, Reply] = {}
    for role in {c.messages[0]["role"] for c in conversations}:
        order = [i for i, c in enumerate(conversations) if c.messages[0]["role"] == role]
        order.sort(key=lambda i: (conversations[i].characters is None, len(prompts[i])))
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            with torch.no_grad(), quick_float32(model), without_cudnn_attention():
                written = _generate(model, tokenizer, [prompts[i] for i in batch], [conversations[i] for i in batch])
            found.update(zip(batch, written, strict=True))
    return [found[i] for i in range(len(conversations))]


def _generate(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompts: list[list[int]], asked: list[Conversation]
) -> list[Reply]:
    """Generate a few tokens at a time, and drop the finished rows, so that one long reply holds up no others."""
    given = model.generation_config.eos_token_id
    ends = [
        end for end in (*(given if isinstance(given, list) else [given]), tokenizer.eos_token_id) if end is not None
    ]
    ids, mask, cache = _started(model, prompts, padding=ends[0])
    width, rows = ids.shape[1], list(range(len(prompts)))
    found: dict[int, Reply] = {}
    while rows:
        options = {
            "max_new_tokens": STRIDE,
            "eos_token_id": ends,
            "pad_token_id": ends[0],
            "use_cache": True,
            CACHE: cache,
        }
        ids = model.generate(input_ids=ids, attention_mask=mask, **options, **GREEDY)
        for row, written in zip(rows, ids[:, width:].tolist(), strict=True):
            end = next((place for place, token in enumerate(written) if token in ends), None)
            text = tokenizer.decode(written[:end], skip_special_tokens=True).strip()
            characters, tokens = asked[row].characters, asked[row].tokens
            if end is not None or len(written) >= tokens or (characters and len(text) > characters):
                found[row] = Reply(text, stopped=end is not None)
        going = [place for place, row in enumerate(rows) if row not in found]
        rows, ids = [rows[place] for place in going], ids[going]
        mask = torch.nn.functional.pad(mask[going], (0, ids.shape[1] - mask.shape[1]), value=1)
        cache.batch_select_indices(torch.tensor(going, dtype=torch.long, device=ids.device))
    return [found[row] for row in range(len(prompts))]


def _started(
    model: PreTrainedModel, prompts: list[list[int]], padding: int
) -> tuple[torch.Tensor, torch.Tensor, DynamicCache]:
    """Token ids and their mask, (rows, longest), and a cache of the opening that all share. Padding follows that."""
    last = min(map(len, prompts)) - 1  # `generate` needs a token of its own to read
    shared = next((place for place in range(last) if len({prompt[place] for prompt in prompts}) > 1), last)
    gaps = [max(map(len, prompts)) - len(prompt) for prompt in prompts]
    padded = [prompt[:shared] + [padding] * gap + prompt[shared:] for prompt, gap in zip(prompts, gaps, strict=True)]
    ids = torch.tensor(padded, device=model.device)
    mask = torch.ones_like(ids)
    for row, gap in enumerate(gaps):
        mask[row, shared : shared + gap] = 0
    cache = DynamicCache(config=model.config)
    if shared:
        model.base_model(input_ids=ids[:1, :shared], use_cache=True, **{CACHE: cache})
        cache.batch_repeat_interleave(len(prompts))
    return ids, mask, cache
