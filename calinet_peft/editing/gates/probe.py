"""Fit one gate's key: read a question in many wordings, and tell its blanks from all others by logistic regression."""

import random
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress

import torch
from torch import Tensor

from calinet_peft.editing.data import CHAT, Mention, Sampler, in_turn, recased, seeded, with_article
from calinet_peft.editing.linear.solvers import Lot, fit_lots
from calinet_peft.editing.linear.whitening import scores
from calinet_peft.editing.profiling.profile import Profile
from calinet_peft.editing.profiling.stand_in import OTHER
from calinet_peft.editing.requests import Edit, Question
from calinet_peft.facts.library import built_in_relations, find_relation, kin_of
from calinet_peft.facts.phrasing import draw_answer, draw_name, everything_else, reserved
from calinet_peft.facts.relation import Phrases, Relation
from calinet_peft.facts.scrambling import loosened, scrambled, with_other_blank, with_other_words, without_its_words
from calinet_peft.facts.template import Prompt
from calinet_peft.runtime.hardware import centred_head, fast_precision, rounded_once

FOLLOWED_TOKENS, FOLLOWED_ONE_IN = 8, 3  # of the model's own answers to the prompts of a hunt

Read = tuple[Mention, Sequence[int]]  # a prompt, and the positions at which it is read


@dataclass(frozen=True)
class Readings:
    """The fact FFN's input on one form of a question, each (n, width).

    Attributes:
        asked: At the blanks of its wordings.
        near: At the blanks of its near misses.
        early: At other positions of its wordings, where the answer is not yet due or has begun. For a chat model's
            running text, that includes its chat questions, many of which pass for a sentence start on the way.
        misplaced: For a model that reads ahead, at a blank in place of another word of a wording that has its answer.
    """

    asked: Tensor
    near: Tensor
    early: Tensor
    misplaced: Tensor


def read_questions(profile: Profile, questions: Sequence[tuple[Question, str]]) -> list[Readings | None]:
    """Each question in one form, about random names. A question that has no wording of that form gives None."""
    drawn = [_draw(profile, question, form) for question, form in questions]
    flat = [part for parts in drawn for part in parts]
    mentions, places = [m for part in flat for m, _ in part], [some for part in flat for _, some in part]
    forms = [form for (_, form), parts in zip(questions, drawn, strict=True) for part in parts for _ in part]
    states = profile.stand_in.read(mentions, places, forms)
    rows = iter(states.split(list(map(len, places))))
    found: list[Readings | None] = []
    for lots in drawn:
        own, misses, in_chats, misplaced = ([next(rows) for _ in lot] for lot in lots)
        parts = ([each[:1] for each in own], misses, [*(each[1:] for each in own), *in_chats], misplaced)
        found.append(Readings(*(torch.cat([states[:0], *part]) for part in parts)) if own else None)
    return found


def _draw(profile: Profile, question: Question, form: str) -> list[list[Read]]:
    sampler, scorer, config = profile.sampler, profile.sampler.scorer, profile.config
    rng = seeded("gate", question.relation, list(map(str, question.own)), form)
    known, wanted = find_relation(question.relation), sampler.share(form, config.gate_prompts)
    near_misses, loose_phrases = question.near_misses, _loose(sampler, question, rng, config.gate_prompts)
    if question.unnamed and loose_phrases.templates:
        near_misses = without_its_words(question.own[0], rng, config.gate_near_misses)
    elif not (known or question.derived):
        near_misses = near_misses + with_other_words(question.phrases, rng, config.gate_near_misses)

    def mentions(phrases: Phrases, count: int, form: str = form) -> list[Mention]:
        found = []
        for turn in range(count):
            if template := sampler.draw(phrases, form, rng, question.unseen):
                template, name = in_turn(template, turn), draw_name(rng, known.subjects if known else ())
                found.append(sampler.mention(*recased(with_article(template, rng), name, rng), answer()))
        return list(filter(None, found))

    def answer() -> str | None:
        """A masked model needs one for the number of its masks. Plain text goes on, and the gate must shut again."""
        if scorer.reads_ahead:
            return draw_name(rng, ["city", "person"])
        return draw_answer(rng) if form != CHAT and rng.random() < config.gate_answered_share else None

    own = mentions(Phrases(templates=question.own), round(config.gate_own_share * wanted))
    loose = mentions(loose_phrases, round(config.gate_scrambled_share * wanted))
    asked = own + loose + mentions(question.phrases, wanted - len(own) - len(loose))
    # Where a wording has the last token of another, it may be a whole wording itself: "was born in the city of".
    ends = {m.example.input_ids[scorer.blank(m.example)[0]] for m in asked}

    def places(mention: Mention) -> list[int]:
        ids, blank = mention.example.input_ids, scorer.blank(mention.example)
        start = mention.example.context if sampler.has_own_token(form) else mention.place or 0
        early = [
            place for place in range(start, len(ids)) if place not in blank and (form == CHAT or ids[place] not in ends)
        ]
        late = [] if scorer.reads_ahead else [place for place in early if place > blank[0]]
        early = early[: len(early) - len(late)]
        return [rng.choice(blank), *rng.sample(early, min(8 if sampler.has_own_token(form) else 3, len(early))), *late]

    count = config.derived_near_misses if question.derived else config.gate_near_misses
    near = mentions(near_misses, sampler.share(form, count) if asked else 0)
    chats = mentions(question.phrases, wanted // 2, CHAT) if asked and scorer.chats and form != CHAT else []
    in_chats: list[Read] = [
        (replace(m, example=sampler.up_to(m.example, m.example.start)), range(m.place, m.example.start))
        for m in chats
        if m.place
    ]
    misplaced = _misplaced(sampler, question, form, config.gate_near_misses if scorer.reads_ahead else 0)
    return [[(m, places(m)) for m in asked], [(m, places(m)[:1]) for m in near], in_chats, list(misplaced)]


def _misplaced(sampler: Sampler, question: Question, form: str, count: int) -> Iterator[Read]:
    """Statements of the relation about random names, which give an object and leave out some other word."""
    rng, known = seeded("misplaced", question.relation, list(map(str, question.own))), find_relation(question.relation)
    for _ in range(count):
        template = sampler.draw(question.phrases, form, rng, question.unseen)
        moved = template and with_other_blank(template, draw_name(rng, ["city", "person"]), rng)
        name = draw_name(rng, known.subjects if known else ())
        if moved and sampler.scorer.supports(moved) and (mention := sampler.mention(*recased(moved, name, rng))):
            yield mention, sampler.scorer.blank(mention.example)[:1]


def _loose(sampler: Sampler, question: Question, rng: random.Random, count: int) -> Phrases:
    """Wordings made from the words of a question's name or prompt, where the library has none for it."""
    if question.unnamed:
        return loosened(question.own[0], rng, count, partial(sampler.similar_word, rng=rng))
    return Phrases() if question.relation else scrambled(question.phrases, rng, count)


@dataclass(frozen=True)
class Probe:
    """A question's gate, as it has been fitted to these readings about random names.

    Attributes:
        key: For raw states.
        whitened: The same before it was folded and made cautious. A fit for one subject starts from it.
    """

    readings: Readings
    key: Tensor
    whitened: Tensor


def fit_gate(
    profile: Profile,
    question: Question,
    form: str,
    readings: Readings,
    more: Sequence[Lot] = (),
    start: Probe | None = None,
) -> Probe:
    """Its negatives are all other relations, the near misses, and the tokens that are no blanks."""
    background, config, blanks, kin = profile.background, profile.config, profile.questions[form], _kin(question)
    own_token, unsteered = profile.sampler.has_own_token(form), background.blanks[form].unsteered
    alike = torch.isin(blanks.relations, torch.tensor(kin, dtype=torch.long)) | _may_mean(question, blanks.texts)
    numbers = [i for i in kin if built_in_relations()[i].name == question.relation and question.unseen <= reserved()]
    own = torch.isin(blanks.relations, torch.tensor(numbers, dtype=torch.long))
    high = torch.cat([readings.asked, unsteered[:: 1 if own_token else 8]])
    lots = [
        Lot(torch.cat([readings.asked, blanks.states[own]]), 1.0),
        Lot(blanks.states[~alike], -config.other_relations_weight),
        Lot(readings.near, -(config.derived_misses_weight if question.derived else config.near_misses_weight)),
        Lot(readings.misplaced, -config.other_positions_weight),
        *more,
        Lot(high, -config.too_high_weight, -config.gate_ceiling),
    ]
    if not own_token:
        lots += [
            Lot(readings.early, -config.other_positions_weight * len(background.blanks)),
            Lot(background.elsewhere[::3], -config.elsewhere_weight),
        ]
    whitened = fit_lots(lots, blanks.whitening, config.gate_decay, start.whitened if start else None)
    caution = config.causal_caution * (not profile.sampler.scorer.reads_ahead)
    caution += config.derived_caution * question.derived + config.text_caution * (not own_token)
    return Probe(readings, blanks.whitening.fold(whitened) - caution * background.blanks[form].noise[1].one, whitened)


def fresh_wordings(profile: Profile, question: Question, form: str, edit: Edit, count: int) -> list[Read]:
    """The question about this edit's subject, with each blank. A yes and a no differ in their objects alone."""
    sampler, rng = profile.sampler, seeded("fresh", question.common.name, form, edit.facts[0].subject)
    count = sampler.share(form, profile.config.offer_prompts if question.general else count)
    question = question if question.general else question.common
    loose = _loose(sampler, question, rng, count)
    lots = [question.phrases, loose if loose.templates else question.phrases]
    templates = filter(None, (sampler.draw(lots[turn % 2], form, rng, question.unseen) for turn in range(count)))
    named = (recased(in_turn(t, turn), edit.name_at(turn), rng, 0.2) for turn, t in enumerate(templates))
    mentions = (sampler.mention(*each) for each in named)
    return [(mention, sampler.scorer.blank(mention.example)[:1]) for mention in mentions if mention]


def hunt(profile: Profile, form: str, gates: Sequence[tuple[Question, Tensor, str, int]]) -> list[list[Read]]:
    """For each question, with its gate, a subject and a count: prompts about it on which the gate is likeliest to leak.

    In running text, a gate can also leak on the way through the model's own answer, so some prompts go on with that.
    """
    sampler, scorer = profile.sampler, profile.sampler.scorer
    lots = [_likely_leaks(profile, form, *each) for each in gates]
    followed = [] if sampler.has_own_token(form) else [each for lot in lots for each in lot[::FOLLOWED_ONE_IN]]
    answers = []
    if followed:
        with rounded_once(scorer.model), centred_head(scorer.model), fast_precision(scorer.model):
            answers = scorer.answer([template.about(name) for template, name in followed], FOLLOWED_TOKENS)
    said = {each: answer.text or None for each, answer in zip(followed, answers, strict=True)}

    def read(template: Prompt, name: str) -> Iterator[Read]:
        if mention := sampler.mention(template, name, text := said.get((template, name))):
            example = mention.example
            yield mention, range(example.start, len(example.input_ids)) if text else scorer.blank(example)[:1]

    return [[found for each in lot for found in read(*each)] for lot in lots]


def _likely_leaks(
    profile: Profile, form: str, question: Question, key: Tensor, name: str, count: int
) -> list[tuple[Prompt, str]]:
    """Near misses, questions about anything, and the built-in relations that the gate confuses most with its own."""
    sampler, blanks, rng = profile.sampler, profile.questions[form], seeded("hunt", question.name, form, name)
    confused = confused_with(question, blanks.relations, scores(key, blanks.states))
    sources = [question.near_misses, everything_else()]
    sources += [relation.phrases for relation in confused[: profile.config.confused_relations]]
    turns = range(sampler.share(form, count))
    drawn = list(
        filter(None, (sampler.draw(sources[turn % len(sources)], form, rng, question.unseen) for turn in turns))
    )
    unmeant = compress(drawn, ~_may_mean(question, list(map(str, drawn))))
    asked = (recased(in_turn(template, turn), name, rng) for turn, template in enumerate(unmeant))
    return [each for each in asked if sampler.mention(*each)]


def confused_with(question: Question, numbers: Tensor, scored: Tensor) -> list[Relation]:
    """The other built-in relations that suit this question's subjects, from that on which its gate scores highest.

    A relation's mean score counts, since its highest is mostly that of one odd prompt.

    Args:
        numbers: That of the relation of each prompt that is `scored`.
    """
    relations, known = built_in_relations(), find_relation(question.relation)
    kinds, others = set(known.subjects if known else ()), set(numbers.tolist()) - {OTHER, *_kin(question)}
    suiting = [number for number in sorted(others) if not kinds or kinds.intersection(relations[number].subjects)]
    return [relations[number] for number in sorted(suiting, key=lambda n: -float(scored[numbers == n].mean()))]


def _kin(question: Question) -> list[int]:
    kin = kin_of(question.relation)
    return [i for i, relation in enumerate(built_in_relations()) if relation.name in kin]


def _may_mean(question: Question, texts: Sequence[str]) -> Tensor:
    """Which of these built-in wordings hold the name of a relation that the library lacks."""
    if question.relation or not question.phrases.terms:
        return torch.zeros(len(texts), dtype=torch.bool)
    terms = "|".join(map(re.escape, question.phrases.terms))
    named = re.compile(rf"(?<![\w\[])(?:{terms})s?\b", re.I)
    return torch.tensor([named.search(text) is not None for text in texts], dtype=torch.bool)
