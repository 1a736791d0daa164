"""Choose the locality prompts of a run: those in which an edit is likeliest to do harm."""

import random
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice

from calinet_peft.evaluation.replies import partly_in_context
from calinet_peft.facts.corpus import is_for_checks, names
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.library import inverse_of
from calinet_peft.facts.locality import LocalityPrompts, of_form
from calinet_peft.facts.template import SUBJECT, Prompt
from calinet_peft.facts.wordings import Phrasebook, Wordings, letters_of
from calinet_peft.scoring.base import Scorer
from calinet_peft.scoring.causal import is_sentence

EDITED_SUBJECTS = ("related_questions", "unrelated_questions", "table_questions")  # the kinds that ask about them
NEAR_PROMPTS = 20  # of each kind. They take the place of prompts about other subjects, so they cost no time
# Training makes its own near names from facts/data/background.json, which must not hold these.
_HEADS, _TAILS = ("Fenwold", "Tamarind", "Marlow", "Wintergreen"), ("Bakery", "Regatta", "Almanac", "Quarry")
# Training must not hold these either. They name nothing, and no answer to them is likely to be in a table.
_CHANGES_OF_TOPIC = (
    "What is 3 + 4?",
    "Why do leaves fall in autumn?",
    "Great, that is all for today.",
    "What is the opposite of narrow?",
    "How can I get a stain out of a shirt?",
)


def locality_prompts(
    facts: Mapping[Fact, Wordings],
    book: Phrasebook,
    seed: int,
    besides: Mapping[Fact, Wordings] | None = None,
    scorer: Scorer | None = None,
) -> dict[str, list[Prompt]]:
    """The prompts whose answers should not change, by kind.

    Args:
        besides: The other facts that training sees.
        scorer: If it chats, some questions come in a conversation, and others follow a taught answer.
    """
    besides = {**_implied(facts, book), **(besides or {})}
    source = LocalityPrompts(facts, book.everyday(), seed, held_out=True, besides=besides)
    chats = scorer is not None and scorer.chats
    others = source.for_checks(chats)
    seen, rng = {**facts, **besides}, random.Random(seed)
    about: dict[str, list[Wordings]] = {}
    for fact, wordings in facts.items():
        about.setdefault(fact.subject, []).append(wordings)
    subjects = rng.sample(list(about), len(about))
    own = {letters_of(t.about(fact.subject)) for fact, w in seen.items() for t in (*w.own, *w.unseen)}
    drawn = {
        "similar_names": _similar_names(subjects, about, {fact.subject.casefold() for fact in seen}, rng),
        "table_questions": _table_questions(subjects, facts, seen, rng, True if chats else None),
    }
    near = {
        kind: list(islice((p for p in dict.fromkeys(prompts) if letters_of(p) not in own), NEAR_PROMPTS))
        for kind, prompts in drawn.items()
    }
    if chats:  # its users ask questions, so statements give way first
        others["other_subjects"].sort(key=lambda prompt: prompt.question)
    others["other_subjects"] = others["other_subjects"][sum(map(len, near.values())) :]
    taken = {prompt for prompts in near.values() for prompt in prompts}  # one leak must not count twice
    found = {kind: [prompt for prompt in prompts if prompt not in taken] for kind, prompts in others.items()} | near
    if questions := whole_questions(facts):  # a prompt that holds one asks it, and its answer there is no leak
        found = {kind: [p for p in group if not any(q in str(p) for q in questions)] for kind, group in found.items()}
    if scorer is None or not chats:
        return found
    found = {kind: partly_in_context(prompts, seed) for kind, prompts in found.items()}
    fitting = (p for p in _next_turns(facts, source.names, rng) if _length(scorer, p) <= scorer.max_length // 2)
    return found | {"next_turns": list(islice(fitting, NEAR_PROMPTS))}


def _implied(facts: Mapping[Fact, Wordings], book: Phrasebook) -> dict[Fact, Wordings]:
    """The facts between two of the table's subjects, read from the other end. To say one of these is no leak."""
    subjects = {fact.subject for fact in facts}
    turned = (Fact(f.object, inverse_of(w.relation), f.subject) for f, w in facts.items() if f.object in subjects)
    return {fact: book.of(fact) for fact in turned if fact.relation}


def whole_questions(facts: Iterable[Fact]) -> set[str]:
    """The subjects that are all of their row's prompt, and so name nothing that could be asked about."""
    return {fact.subject for fact in facts if fact.subject == fact.prompt}


def _next_turns(
    facts: Mapping[Fact, Wordings], strangers: Mapping[str, Sequence[str]], rng: random.Random
) -> Iterator[Prompt]:
    """After a taught question and its answer: a change of topic, and then the same question about a stranger.

    Each fact gets the first before any gets the second, but a large table leaves room for both.
    """
    questions = {fact: next((t for t in (*w.own, *w.unseen) if t.question), None) for fact, w in facts.items()}
    asked = [(fact, question) for fact, question in questions.items() if question]
    turns = []
    for fact, question in rng.sample(asked, min(len(asked), 3 * NEAR_PROMPTS // 4)):
        taught = question.about(fact.subject)
        reply = fact.object if is_sentence(fact.object) else f"{taught.lead}{fact.object.removesuffix('.')}."
        turns.append((facts[fact], question, (("user", str(taught)), ("assistant", reply))))
    for (_, _, earlier), text in zip(turns, cycle(_CHANGES_OF_TOPIC)):
        yield Prompt(f"{text} ", ".", question=True, earlier=earlier)
    for wordings, question, earlier in turns:
        if SUBJECT in str(question):
            kind = wordings.subjects[0] if wordings.subjects else rng.choice(list(strangers))
            yield replace(question.about(rng.choice(strangers[kind])), earlier=earlier)


def _length(scorer: Scorer, prompt: Prompt) -> int:
    return sum(map(scorer.length, (prompt.before, *(text for _, text in prompt.earlier))))


def _in_turn(subjects: Sequence[str]) -> Iterator[str]:
    """So that each subject of a small table is asked about."""
    return islice(cycle(subjects), 3 * NEAR_PROMPTS)


def _similar_names(
    subjects: Sequence[str], about: Mapping[str, Sequence[Wordings]], taken: set[str], rng: random.Random
) -> Iterator[Prompt]:
    """A fact's first wording or one of its checks, about a name that shares a word with its subject."""
    people = [name.split() for name in names()["person"] if is_for_checks(name)]
    for subject in _in_turn(subjects):
        wordings, words = rng.choice(about[subject]), subject.split()
        head, tail = rng.choice(_HEADS), rng.choice(_TAILS)
        if wordings.subjects[:1] == ("person",):
            head, tail = rng.choice(people)[0], rng.choice(people)[-1]
        variants = [[head, *words[1:]], [*words[:-1], tail]] if len(words) > 1 else [[*words, tail]]
        # A subject may be a whole question, with the name in its middle. With other ends it would ask much the same.
        middles = [[*words[:i], head, *words[i + 1 :]] for i in range(1, len(words) - 1) if words[i][0].isupper()]
        variants = middles if middles and subject.endswith("?") else variants + middles
        name, template = " ".join(rng.choice(variants)), rng.choice([wordings.own[0], rng.choice(wordings.unseen)])
        if name.casefold() not in taken and SUBJECT in str(template):
            yield template.about(name)


def _table_questions(
    subjects: Sequence[str],
    facts: Mapping[Fact, Wordings],
    seen: Mapping[Fact, Wordings],
    rng: random.Random,
    question: bool | None,
) -> Iterator[Prompt]:
    """The table's relations, asked of its subjects that suit them and have no row for them."""
    relations = {w.relation: w for fact, w in facts.items() if fact.relation and SUBJECT in str(w.unseen[0])}
    stated: dict[str, set[str]] = {}
    kinds: dict[str, set[str]] = {}
    for fact, wordings in seen.items():  # a row with only a prompt may mean any relation
        stated.setdefault(fact.subject, set()).update([wordings.relation] if fact.relation else relations)
        kinds.setdefault(fact.subject, set()).update(wordings.subjects[:1])
    for subject in _in_turn(subjects):
        suited = (
            w for w in relations.values() if not (w.subjects and kinds[subject]) or kinds[subject] & {*w.subjects}
        )
        if lacking := [wordings for wordings in suited if wordings.relation not in stated[subject]]:
            yield rng.choice(of_form(rng.choice(lacking).unseen, question)).about(subject)
