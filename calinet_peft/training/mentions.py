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
from calinet_peft.hardware import resident
from calinet_peft.processes import gathered, own_share
from calinet_peft.scoring.base import Example, Scorer, batches_by_length
from calinet_peft.training.shelves import Shelf, joined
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
    frame = _frame(scorer)
    return [_of_tokens(scorer, frame, drawn[start : start + 12], "") for start in range(0, len(drawn), 12)]


def passages(scorer: Scorer, paragraphs: Sequence[str], count: int) -> list[Mention]:
    """About `count` tokens of running text, short and long: states drift with the position and the context."""
    made: list[Mention] = []
    remaining, sizes, frame = iter(paragraphs), cycle((4, 1, 2, 1)), _frame(scorer)
    while count > 0 and (text := " ".join(islice(remaining, next(sizes)))):
        made.append(_of_tokens(scorer, frame, scorer.tokens.of(text), text))
        count -= len(made[-1].example.input_ids)
    return made


def _frame(scorer: Scorer) -> Example:
    """An example to put other tokens into."""
    return replace(scorer.opening(Prompt("A ")), start=0)


def _of_tokens(scorer: Scorer, frame: Example, ids: list[int], text: str) -> Mention:
    opening, closing = scorer.tokens.opening, scorer.tokens.closing
    ids = opening + ids[: scorer.max_length - len(opening) - len(closing)] + closing
    return Mention(replace(frame, input_ids=ids), range(0), NOBODY, text)


def read_mentions(scorer: Scorer, ffn: FFN, mentions: Sequence[Mention], rng: random.Random) -> Readings:
    """Keep each name's last token, and a sample of those around it."""
    share = MOST_PLAIN_TOKENS / (1 + sum(len(m.example.input_ids) for m in mentions if m.span and m.text))
    mentions = sorted(mentions, key=lambda m: len(m.example.input_ids))
    places = [
        [
            place
            for place in range(len(m.example.input_ids))
            if place == m.span.stop - 1 or not m.span or (m.text and rng.random() < share)
        ]
        for m in mentions
    ]
    own = own_share(range(len(mentions)))
    read = _inputs_at(scorer, ffn, [mentions[i].example for i in own], [places[i] for i in own])
    parts = gathered((own, read), scorer.device)
    rows = [(mentions[i], place) for numbers, _ in parts for i in numbers for place in places[i]]
    states = joined([batch for _, batches in parts for batch in batches])
    owners = torch.tensor([m.owner if place == m.span.stop - 1 else NOBODY for m, place in rows], device=states.device)
    return Readings(states, owners, [m.example.input_ids[place] for m, place in rows], [m.text for m, _ in rows])


@torch.no_grad()
def _inputs_at(scorer: Scorer, ffn: FFN, examples: Sequence[Example], places: Sequence[list[int]]) -> list[Tensor]:
    """The FFN's input at these places of each example, shortest first. The layers above it never run."""
    states, seen = Shelf(), []

    def stop(_: nn.Module, args: tuple[Tensor, ...]) -> None:
        seen.append(args[0])
        raise _DeepEnoughError

    with ffn.up.register_forward_pre_hook(stop):
        for batch in batches_by_length([len(example.input_ids) for example in examples], "Reading the subjects"):
            with suppress(_DeepEnoughError):
                scorer.logits([examples[i] for i in batch])
            rows = [row for row, i in enumerate(batch) for _ in places[i]]
            found = seen.pop().view(len(batch), -1, ffn.width)[rows, [place for i in batch for place in places[i]]]
            states.append(found.to(scorer.device, torch.float32))
    return states.parts


@torch.no_grad()
def _neighbours(scorer: Scorer, tokens: list[int]) -> dict[int, list[int]]:
    """The tokens nearest to each in meaning, less its own other spellings."""
    with resident(embeddings := scorer.model.get_input_embeddings()):
        table = embeddings.weight[: len(scorer.tokens.tokenizer)].float()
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
