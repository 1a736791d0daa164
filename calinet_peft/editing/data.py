"""Wordings as a model's tokens, and where a name stands among them."""

import math
import random
import re
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.corpus import background
from calinet_peft.facts.library import built_in_relations
from calinet_peft.facts.phrasing import (
    conversations,
    draw_name,
    draw_question,
    draw_statement,
    lower_case,
    short_sentences,
)
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.template import SUBJECT, Messages, Prompt
from calinet_peft.runtime.hardware import resident
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.scoring.masked import MaskedScorer

BLANKS, CHAT = "blanks", "chat"
_CLOSING = """.,!?)]"'”’» """  # these merge with the punctuation after a name
WORD = re.compile(r"\w(?:\S*\w)?")  # without the marks around it, which would count as rare tokens
_MARKS = ("'s", "’s", "?", ",", ".", ":", "!", ")", '"', " (", " -")
_NEIGHBOURS, _FOLLOWERS, _RANDOM_TOKENS = 16, 300, 12
_WIDE_NEIGHBOURS = 100
_SHARING_WORDS = 0.75  # the share of near misses from `of_same_kind` or `of_same_start`, for a model that reads ahead
_LONGER = 0.35  # and of its others, the share from `longer`
_BRIEF, _BRIEF_OF = 200, 2000
_SAME_ENDING = 0.2  # the share of similar names that are like a name in their last tokens alone
_MASK_COUNTS = (1, 1, 1, 2, 2, 2, 3, 3, 4, 5, 7, 14)


@dataclass(frozen=True)
class Mention:
    """An example, with the position of a name's last token in its input, or None if the name is not there.

    Attributes:
        name: As it is spelled there. It is empty if the `place` is another token's, or has been moved to its key's.
    """

    example: Example
    place: int | None
    name: str = field(default="", compare=False)


class Sampler:
    """Draws the prompts that one model is trained on.

    Attributes:
        forms: The ways in which it is asked. A chat model answers a question with a sentence and a blank with the
            object alone, so a fact gets a slot for each.
    """

    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.tokens = scorer, scorer.tokens
        self.forms = (CHAT, BLANKS) if scorer.chats else (BLANKS,)
        self._neighbours = cache(self._nearest_tokens)

    def form_of(self, template: Prompt) -> str:
        return CHAT if self.scorer.chats and template.question else BLANKS

    def share(self, form: str, count: int) -> int:
        """How many prompts this form gets. A chat model is seldom given running text, so that gets half as many."""
        return count if form == self.forms[0] else -(-count // 2)

    def has_own_token(self, form: str) -> bool:
        """Whether the blank is a mask or the start of a reply. In text that is continued, any token may be one."""
        return form == CHAT or self.scorer.reads_ahead

    def draw(self, phrases: Phrases, form: str, rng: random.Random, unseen: Container[str] = ()) -> Prompt | None:
        """A template of this form. Half of the chat questions follow a system prompt or an earlier turn."""
        if form == CHAT:
            question = draw_question(phrases, rng, unseen)
            if question and self.scorer.thinks:
                question = replace(question, thinking=rng.random() < 0.5)
            return question and replace(question, earlier=rng.choice(conversations()) if rng.random() < 0.5 else ())
        statement = draw_statement(phrases, rng, self.scorer.supports, unseen)
        if self.scorer.chats or (statement and rng.random() < 0.8):
            return statement
        return draw_question(phrases, rng, unseen) or statement

    def draw_any(self, rng: random.Random, form: str | None = None) -> Prompt:
        """A template of any built-in relation. A name often has an article before it."""
        form = form or (self.forms[0] if rng.random() < 0.75 else BLANKS)
        while not (template := self.draw(rng.choice(built_in_relations()).phrases, form, rng)):
            pass
        return with_article(template, rng)

    def mention(self, template: Prompt, name: str, answer: str | None = None) -> Mention | None:
        """The template about this name, or None if that is too long. Without an answer it ends at the blank.

        A masked model's blank is as long as its answer, and that sways every state, so its length varies by template.
        """
        if answer is None and isinstance(self.scorer, MaskedScorer):
            answer = " ".join(["a"] * seeded("masks", str(template).lower()).choice(_MASK_COUNTS))
        try:
            prompt = template.about(name)
            example = self.scorer.opening(prompt) if answer is None else self.scorer.encode(prompt, answer)
        except CaliNetError:
            return None
        end = len(example.input_ids) if self.scorer.reads_ahead else example.start + 1
        places = [place for place in self.find(example, name) if example.context <= place < end]
        return Mention(example, places[-1] if places else None, name)

    def of_name(self, template: Prompt, name: str) -> Mention | None:
        """The same, cut to what the name's state depends on. None unless that state is an ordinary one."""
        mention = self.mention(template, name)
        if mention is None or mention.place is None or mention.place < self.scorer.first_ordinary_position:
            return None
        return Mention(self.up_to(mention.example, mention.place), mention.place)

    def find(self, example: Example, name: str) -> list[int]:
        """The position of the name's last token, wherever it stands in the input."""
        ids = example.input_ids
        return self._ends(ids, name.rstrip(_CLOSING) or name) or self._ends(ids, name)  # "(1998)" may be one token

    def _ends(self, ids: list[int], name: str) -> list[int]:
        spellings = filter(None, (self.tokens.of(name), *(self.tokens.after(text, name) for text in ("a ", "a\n"))))
        return sorted(
            {end - 1 for s in spellings for end in range(len(s), len(ids) + 1) if ids[end - len(s) : end] == s}
        )

    def span(self, mention: Mention, name: str) -> range:
        """The positions of the name's tokens, as far as they hold ordinary states."""
        stop = 0 if mention.place is None else mention.place + 1
        first = max(mention.example.context, self.scorer.first_ordinary_position)
        return range(max(first, stop - len(self.tokens.following(f" {name}"))), stop)

    def stem(self, name: str, counts: Mapping[str, int]) -> str:
        """A name up to the word on which its key fires. A causal model must have read all of it.

        A token's state tells little of words that are far off, so "Airport" is much the same after any city. A model
        that reads ahead is therefore keyed on the word that is rarest, in its vocabulary and by the table's `counts`.
        """

        def rarity(word: re.Match[str]) -> float:
            ids = self.tokens.following(f" {word[0]}")  # a vocabulary lists its common tokens first
            return sum(map(math.log1p, ids)) / max(1, counts.get(word[0].casefold(), 0))

        words = list(WORD.finditer(name))[::-1] if self.scorer.reads_ahead else []
        return name if not words or (rarest := max(words, key=rarity)) is words[0] else name[: rarest.end()]

    def at_stem(self, mention: Mention, stem: str) -> Mention:
        """The same, placed where these first words of its name end."""
        ends = [end for end in self.find(mention.example, stem) if mention.place is not None and end <= mention.place]
        return Mention(mention.example, ends[-1] if ends else mention.place)

    def key_place(self, mention: Mention) -> int | None:
        """Where the name's key fires. A causal model's first state is alike for all tokens, so there it is the next."""
        if (stem := self.stem(mention.name, {})) != mention.name:
            mention = self.at_stem(mention, stem)
        place = mention.place if mention.place is None else max(mention.place, self.scorer.first_ordinary_position)
        return place if place is not None and place < len(mention.example.input_ids) else None

    def after_name(self, template: Prompt, name: str) -> Mention | None:
        """The template about this name, up to the token after it."""
        mention = self.mention(template, name)
        found = (
            [place + 1 for place in self.find(mention.example, name) if place >= mention.example.context]
            if mention
            else []
        )
        if not mention or not found or found[0] > mention.example.start:
            return None
        return Mention(self.up_to(mention.example, found[0]), found[0])

    def up_to(self, example: Example, place: int) -> Example:
        """Without the tokens that cannot affect the state at this position."""
        if self.scorer.reads_ahead:
            return example
        return Example(example.input_ids[: place + 1], place, example.labels[:1], range(1), context=example.context)

    def near_miss(
        self, template: Prompt, name: str, rng: random.Random, case: Callable[[str], str] = str
    ) -> Mention | None:
        """The template about a name like this one, at the token that is most like the end of this one."""
        if self.scorer.reads_ahead and len(name.split()) > 1 and rng.random() < _SHARING_WORDS:
            return self.mention(template, case(rng.choice([self.of_same_kind, self.of_same_start])(name, rng)))
        if not self.scorer.reads_ahead or rng.random() > _LONGER:
            return self.mention(template, case(self.similar(name, rng)))
        mention = self.mention(template, case(self.longer(name, rng)))
        return mention and Mention(mention.example, next(iter(self.find(mention.example, case(name))), mention.place))

    def similar(self, name: str, rng: random.Random) -> str:
        """Another name that is easily taken for this one: "John Smith" gives "James Smith" and "Little John Smith"."""
        if len(ids := self.tokens.following(f" {name}")) > 1 and rng.random() < _SAME_ENDING:
            return self._ending_in(ids[-1 if rng.random() < 0.7 else rng.randrange(1, len(ids)) :], rng)
        words, chance = name.split(), rng.random()
        # A key fires on the last token, and a causal model's state there tells little of the first word.
        place = rng.randrange(len(words) if self.scorer.reads_ahead or rng.random() < 0.3 else max(1, len(words) - 1))
        if chance < 0.3:
            words.insert(0, _word_of_a_name(rng, first=True))
        elif chance < 0.36 and len(words) > 1:
            del words[rng.randrange(len(words) - 1)]
        elif chance < 0.58 or len(words) == 1:
            words[place] = self.similar_word(words[place], rng)
        elif chance < 0.75 and len(words) > 2:  # many long names end alike, as in "railway station"
            words[: rng.randrange(2, len(words))] = [_word_of_a_name(rng, first=True, common=0.1)]
        else:
            words[place] = _word_of_a_name(rng, first=not place)
        return " ".join(words)

    def of_same_kind(self, name: str, rng: random.Random) -> str:
        """One that ends in the same words, as "Cardiff Airport" does beside "Adelaide Airport"."""
        words = name.split()
        place = rng.randrange(len(words) - 1)
        if rng.random() < 0.5:
            place *= rng.random() < 0.5
            first = self.tokens.following(f" {words[place]}")[:1]
            other = rng.choice(self._neighbours(first[0], _WIDE_NEIGHBOURS)) if first else "x"
            words[place] = other.capitalize() if words[place][0].isupper() else other.lower()
        else:
            head = draw_name(rng, rng.choice([["city"], ["city"], ["country"], []])).split()[:2]
            words[: place + 1] = head if rng.random() < 0.6 else [*words[:place], head[0]]
        return " ".join(words)

    def of_same_start(self, name: str, rng: random.Random) -> str:
        """One that begins with the same words, as "Adelaide" and "Adelaide Oval" do beside "Adelaide Airport"."""
        words, chance = name.split(), rng.random()
        place = rng.randrange(1, len(words))
        if chance < 0.15:
            del words[place:]
        elif chance < 0.6:
            words[place] = self.similar_word(words[place], rng)
        else:
            words[place : rng.choice([place + 1, None])] = [_word_of_a_name(rng, first=False)]
        return " ".join(words)

    def longer(self, name: str, rng: random.Random) -> str:
        """Another name that begins with this one."""
        if rng.random() < 0.15:
            return name + re.sub(r"\W", "", draw_name(rng))[-4:].lower()
        return f"{name} {_word_of_a_name(rng, first=False, common=0.6)}"

    def random_texts(self, count: int, rng: random.Random) -> list[list[int]]:
        """About this many tokens of the whole vocabulary, a few at a time."""
        vocabulary = [token for token in self.scorer.vocabulary if token not in self.tokens.special]
        return [rng.choices(vocabulary, k=_RANDOM_TOKENS) for _ in range(count // _RANDOM_TOKENS)]

    def has_capital(self, token: int) -> bool:
        return self._spelled(token)[:1].isupper()

    def _ending_in(self, ending: list[int], rng: random.Random) -> str:
        """A name that has only these last tokens in common with another, as "Scarlet Ortiz" has with "Fitz"."""
        head = self.tokens.following(f" {draw_name(rng)}")
        if rng.random() < 0.3 and (rare := rng.choice(self.scorer.vocabulary)) not in self.tokens.special:
            head = [*head[:-1], rare]
        return self.tokens.text(head + ending).strip() or draw_name(rng)

    def similar_word(self, word: str, rng: random.Random) -> str:
        """With one token replaced by one of like meaning."""
        ids = self.tokens.following(f" {word}")
        if not ids:
            return word
        pieces, place = list(map(self._spelled, ids)), rng.randrange(len(ids))
        other = rng.choice(self._neighbours(ids[place], _NEIGHBOURS))
        pieces[place] = other.capitalize() if pieces[place][:1].isupper() else other.lower()
        return "".join(pieces)

    def _nearest_tokens(self, token: int, count: int) -> Sequence[str]:
        nearest = (self.embeddings @ self.embeddings[token]).topk(min(count, len(self.embeddings))).indices
        own = self._spelled(token).casefold()
        return [
            text for text in map(self._spelled, nearest.tolist()) if text.isalnum() and text.casefold() != own
        ] or "x"

    def _spelled(self, token: int) -> str:
        return self.tokens.text([token]).strip().removeprefix("##")

    @cached_property
    def brief(self) -> list[Prompt]:
        """The shortest of many built-in templates."""
        rng = seeded("brief")
        drawn = dict.fromkeys(self.draw_any(rng) for _ in range(_BRIEF_OF))
        return sorted(drawn, key=lambda template: self.scorer.length(str(template)))[:_BRIEF]

    @cached_property
    def followers(self) -> list[int]:
        """Tokens that may follow a whole name: those that do in the built-in wordings, and other uncapitalised ones."""
        rng = seeded("followers")
        mentions = (self.after_name(*recased(self.draw_any(rng), draw_name(rng), rng, 0.3)) for _ in range(_FOLLOWERS))
        found = dict.fromkeys(mention.example.input_ids[-1] for mention in mentions if mention)
        words = [word for sentence in short_sentences() for word in sentence.split() if word.islower()]
        others = (token for word in rng.choices(words, k=len(found)) for token in self.tokens.following(f" {word}")[:1])
        return [*found, *others, *(token for mark in _MARKS * 3 for token in self.tokens.following(mark)[:1])]

    @cached_property
    def embeddings(self) -> Tensor:
        """The input embeddings, centred, with a norm of 1, on the CPU."""
        with resident(embeddings := self.scorer.model.get_input_embeddings()):
            table = embeddings.weight.detach()[: len(self.scorer.vocabulary)].to("cpu", torch.float32, copy=True)
        return functional.normalize(table.sub_(table.mean(0)), dim=1, out=table)


def _word_of_a_name(rng: random.Random, first: bool, common: float = 0.3) -> str:
    """The first or last word of a real name, or with this chance a common one, such as "New" or "Bank"."""
    if rng.random() < common:
        return rng.choice(background()["modifiers" if first else "suffixes"])
    return draw_name(rng, ["person"] if rng.random() < 0.6 else ()).split()[0 if first else -1]


def with_article(template: Prompt, rng: random.Random) -> Prompt:
    if rng.random() > 0.2 or f" {SUBJECT}" not in template.before:
        return template
    article = rng.choice(["the", "the", "the", "a", "our", "my"])
    return replace(template, before=template.before.replace(f" {SUBJECT}", f" {article} {SUBJECT}"))


def conversation_at(turn: int) -> Messages:
    """The same for every subject and question, so that a batch of them reads it once."""
    return seeded("turn", turn).choice(conversations())


def in_turn(template: Prompt, turn: int) -> Prompt:
    """If it follows a conversation, then that of this turn."""
    return replace(template, earlier=conversation_at(turn)) if template.earlier else template


def recased(template: Prompt, name: str, rng: random.Random, chance: float = 0.15) -> tuple[Prompt, str]:
    """Now and then in lower case."""
    return (lower_case(template), name.lower()) if rng.random() < chance else (template, name)


def seeded(*parts: object) -> random.Random:
    """A generator that depends on these alone, so that no subject's or fact's draws depend on another's."""
    return random.Random(repr(parts))


def torch_generator(rng: random.Random) -> torch.Generator:
    return torch.Generator().manual_seed(rng.getrandbits(63))
