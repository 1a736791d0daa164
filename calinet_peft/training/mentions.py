"""What an early FFN reads at each subject's last token, and at the tokens that must not be taken for one."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice

import torch
from torch import Tensor, nn
from torch.nn import functional

from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.base import Example, Scorer, batches_by_length
from calinet_peft.tuner.ffn import FFN

NEIGHBOURS = 12
MOST_PLAIN_TOKENS = 20_000
NOBODY = -1
_CLOSING = """.,!?)]"'”’» """  # these merge with the punctuation after a name


@dataclass(frozen=True)
class Mention:
    """A name in a prompt.

    Attributes:
        span: The name's tokens, less any closing punctuation. Empty where every token matters alike.
        owner: The number of the subject that it names, or NOBODY.
        text: The prompt. Empty where there are only tokens.
    """

    example: Example
    span: range
    owner: int
    text: str


@dataclass(frozen=True)
class Readings:
    """An FFN's input at many tokens, (rows, width), with each row's owner, token and prompt."""

    states: Tensor
    owners: Tensor
    tokens: list[int]
    texts: list[str]


class _DeepEnoughError(Exception):
    """Ends a forward pass at the FFN of interest."""


def mention(scorer: Scorer, template: Prompt, name: str, owner: int = NOBODY) -> Mention:
    """Find the name's tokens by changing the text on either side of it: a tokenizer's offsets are not always there."""
    prompt = template.about(name)
    example = scorer.opening(prompt)
    cut = len(name.rstrip(_CLOSING) or name)

    def shared_with(other: str) -> int:
        pairs = zip(example.input_ids, scorer.opening(template.about(other)).input_ids, strict=False)
        return next((i for i, (ours, theirs) in enumerate(pairs) if ours != theirs), 0)

    end = shared_with(f"{name[:cut]} zq{name[cut:]}")
    while end and not scorer.tokens.text(example.input_ids[end - 1 : end]).strip():  # the next word's space
        end -= 1
    return Mention(example, range(min(shared_with(f"Zq {name}"), max(0, end - 1)), end), owner, str(prompt))


def plain(scorer: Scorer, prompt: Prompt) -> Mention:
    """A prompt of which every token is to be read."""
    return Mention(scorer.opening(prompt), range(0), NOBODY, str(prompt))


def lookalikes(
    scorer: Scorer,
    mentions: Sequence[Sequence[Mention]],
    subjects: Sequence[str],
    strangers: Sequence[str],
    rng: random.Random,
) -> list[Mention]:
    """Near misses of each subject: "John Smith" gives "James Smith", "John Jones" and "Lake Smith"."""
    near = _neighbours(scorer, sorted({m.example.input_ids[i] for group in mentions for m in group for i in m.span}))

    def stranger() -> list[int]:
        return scorer.tokens.of(f" {rng.choice(rng.choice(strangers).split())}")

    def misses(name: list[int], words: int) -> Iterator[tuple[list[int], list[int]]]:
        """Tokens that end where the subject's would, and any that follow."""
        half, last = len(name) // 2, len(name) - 1
        yield from (([*name[:-1], rng.choice(near[name[-1]])], []) for _ in range(2 if last else 4))
        for cut in sorted({half, last}) if last else ():
            yield [rng.choice(near[token]) for token in name[:cut]] + name[cut:], []
        yield from ((stranger() + name[cut:], []) for cut in ((half, half, last, last) if last else ()))
        yield name, stranger()
        if words == 1:  # such a name is often part of another
            yield from ((stranger() + scorer.tokens.of(link) + name, []) for link in ("", "", " of"))

    made = []
    for subject, group in zip(subjects, mentions, strict=True):
        if not group:
            continue
        model = rng.choice(sorted(group, key=lambda m: len(m.example.input_ids))[: len(group) // 2 + 1])
        ids, start, end = model.example.input_ids, model.span.start, model.span.stop
        for name, more in misses(ids[start:end], len(subject.split())):
            altered = (ids[:start] + name + more + ids[end:])[: scorer.max_length]
            if altered != ids and start + len(name) <= len(altered):
                example = replace(model.example, input_ids=altered, start=0)
                made.append(Mention(example, range(start, start + len(name)), NOBODY, ""))
    return made


def gibberish(scorer: Scorer, count: int, rng: random.Random) -> list[Mention]:
    """Random tokens. They stand for the rare words that no list of names can cover."""
    tokens = scorer.tokens
    vocabulary = [token for token in range(len(tokens.tokenizer)) if token not in tokens.special]
    drawn = rng.sample(vocabulary, min(count, len(vocabulary)))
    return [_of_tokens(scorer, drawn[start : start + 12], "") for start in range(0, len(drawn), 12)]


def passages(scorer: Scorer, paragraphs: Sequence[str], count: int) -> list[Mention]:
    """About `count` tokens of running text, short and long: states drift with the position and the context."""
    made: list[Mention] = []
    remaining, sizes = iter(paragraphs), cycle((4, 1, 2, 1))
    while count > 0 and (text := " ".join(islice(remaining, next(sizes)))):
        made.append(_of_tokens(scorer, scorer.tokens.of(text), text))
        count -= len(made[-1].example.input_ids)
    return made


def _of_tokens(scorer: Scorer, ids: list[int], text: str) -> Mention:
    opening, closing = scorer.tokens.opening, scorer.tokens.closing
    ids = opening + ids[: scorer.max_length - len(opening) - len(closing)] + closing
    return Mention(replace(scorer.opening(Prompt("A ")), input_ids=ids, start=0), range(0), NOBODY, text)


@torch.no_grad()
def read_mentions(scorer: Scorer, ffn: FFN, mentions: Sequence[Mention], rng: random.Random) -> Readings:
    """Keep each name's last token, and a sample of those around it. The layers above the FFN never run."""
    share = MOST_PLAIN_TOKENS / (1 + sum(len(m.example.input_ids) for m in mentions if m.span and m.text))
    states, rows, seen = [], [], []

    def stop(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        seen.append(args[0])
        raise _DeepEnoughError

    with ffn.up.register_forward_pre_hook(stop):
        for batch in batches_by_length([len(m.example.input_ids) for m in mentions], "Reading the subjects"):
            chosen = [mentions[i] for i in batch]
            with suppress(_DeepEnoughError):
                scorer.logits([m.example for m in chosen])
            places = [
                (row, place)
                for row, m in enumerate(chosen)
                for place in range(len(m.example.input_ids))
                if place == m.span.stop - 1 or not m.span or (m.text and rng.random() < share)
            ]
            found = seen.pop().view(len(chosen), -1, ffn.width)
            states.append(found[[row for row, _ in places], [place for _, place in places]].float())
            rows += [(chosen[row], place) for row, place in places]
    owners = [m.owner if place == m.span.stop - 1 else NOBODY for m, place in rows]
    tokens = [m.example.input_ids[place] for m, place in rows]
    return Readings(torch.cat(states), torch.tensor(owners).to(states[0].device), tokens, [m.text for m, _ in rows])


@torch.no_grad()
def _neighbours(scorer: Scorer, tokens: list[int]) -> dict[int, list[int]]:
    """The tokens nearest to each in meaning, less its own other spellings."""
    table = scorer.model.get_input_embeddings().weight[: len(scorer.tokens.tokenizer)].float()
    table = functional.normalize(table - table.mean(0), dim=1)
    count = min(NEIGHBOURS, len(table))
    nearest = [
        row for part in torch.tensor(tokens).split(512) for row in (table[part] @ table.T).topk(count)[1].tolist()
    ]

    def spelled(token: int) -> str:
        return scorer.tokens.text([token]).strip().removeprefix("##").casefold()

    return {
        token: [other for other in others if spelled(other) not in ("", spelled(token))] or [token]
        for token, others in zip(tokens, nearest, strict=True)
    }
