"""What a reader must know to trust a result."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from calinet_peft.errors import counted, listed, listed_places
from calinet_peft.evaluation.evaluation_set import EvaluationSet, Prediction, Snapshot
from calinet_peft.evaluation.locality import EDITED_SUBJECTS, whole_questions
from calinet_peft.evaluation.mentions import Lexicon, keys_of
from calinet_peft.facts.fact import ABSTENTION, Fact
from calinet_peft.facts.library import find_relation
from calinet_peft.facts.meanings import describe_meanings
from calinet_peft.facts.revision import conflicts, right_answers
from calinet_peft.facts.template import SUBJECT, Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring.tokens import Tokens

LISTED = 8
SENTENCE_WORDS = 5  # an object of this length may be a whole reply by itself
# The verdict repeats the notes that end so.
BARE = "right replies are the bare answer, with no sentence around it."
PLAIN_TEXT = "when the model continues plain text, without its chat template."


def notes_on(facts: Sequence[Fact], book: Phrasebook, tokens: Tokens | None, verified: bool = False) -> list[str]:
    """Notes on the facts and their wordings, and on the strength of the verification when there was one."""
    notes = {
        "Generic wordings were used for {}, which the library lacks. Templates of your own will reach further.": (
            fact.relation for fact in facts if book.of(fact).source == "generic" and not find_relation(fact.relation)
        ),
        "The checks repeat the name of {}, so they do not show how the facts hold when it is put in other words.": (
            fact.relation for fact in facts if verified and book.of(fact).source == "generic"
        ),
        "No other wording was at hand for {}, so the check was a taught wording after a new sentence.": (
            fact.relation or str(fact.prompt) for fact in facts if verified and not book.of(fact).reworded
        ),
        "The rows conflict on {}: they give several objects where the relation allows one.": (
            f"{rows[0].subject} / {rows[0].relation or rows[0].prompt} ({listed_places([row.origin for row in rows])})"
            for rows in conflicts(facts, book)
        ),
        "Any of the table's objects counts as the right answer for {}.": (
            f"{fact.subject} / {fact.relation}"
            for fact, right in right_answers(facts, book).items()
            if set(right) - {fact.object, *fact.aliases}
        ),
        "The tokenizer cannot spell all of {}, so the model may confuse it with a similar subject.": (
            fact.subject for fact in facts if tokens is not None and tokens.unspellable(fact.subject)
        ),
        "The prompt does not name {}, so training could not tell it from other subjects. Spell it as its row does.": (
            fact.subject for fact in facts if SUBJECT not in str(book.of(fact).own[0])
        ),
        "The templates for {} match no relation in the table.": book.unused(facts),
    }
    found = [note.format(listed) for note, names in notes.items() if (listed := _listed(names))]
    return [*found, *describe_meanings(facts, book.meanings)]


def notes_on_checks(eval_set: EvaluationSet, after: Snapshot, chats: bool) -> list[str]:
    """How many subjects the search for leaks reached, and how a chat model replied."""
    notes = [*_on_sample(eval_set)]
    if chats:
        notes += [*_on_forms(eval_set, after), *_on_bare_replies(eval_set, after), *_on_abstentions(eval_set, after)]
    return notes


def _on_sample(eval_set: EvaluationSet) -> Iterator[str]:
    questions = whole_questions(eval_set.facts)
    subjects = {keys_of(fact.subject): fact.subject for fact in eval_set.facts if fact.subject not in questions}
    names, prompts = (
        Lexicon(subjects.values()),
        (p for kind in EDITED_SUBJECTS for p in eval_set.locality.get(kind, ())),
    )
    asked = {mention.answer for prompt in prompts for mention in names.find(str(prompt))}
    if eval_set.locality and len(asked) < len(subjects):
        yield (
            f"Other questions were asked about a sample of {len(asked):,} of the {len(subjects):,} subjects. "
            "To check others, run evaluate with another --seed."
        )


def _answers(eval_set: EvaluationSet, after: Snapshot) -> Iterator[tuple[Fact, Prompt, Prediction]]:
    for fact, prompts, answers in zip(eval_set.facts, eval_set.prompts, after.answers, strict=True):
        yield from ((fact, prompt, said) for prompt, said in zip(prompts, answers, strict=True))


def _on_forms(eval_set: EvaluationSet, after: Snapshot) -> Iterator[str]:
    """A chat model has other slots for plain text than for a conversation. One figure for both describes neither."""
    text, chat = (
        [bool(said.correct) for _, prompt, said in _answers(eval_set, after) if prompt.question == question]
        for question in (False, True)
    )
    if text and chat and not all(text + chat):
        yield (
            f"Of the test wordings, {sum(chat):,} of {len(chat):,} are right when they are asked in a conversation, "
            f"and {sum(text):,} of {len(text):,} {PLAIN_TEXT}"
        )


def _on_bare_replies(eval_set: EvaluationSet, after: Snapshot) -> Iterator[str]:
    bare = [
        keys_of(said.answer) == keys_of(fact.object)
        for fact, prompt, said in _answers(eval_set, after)
        if prompt.question and said.correct and len(fact.object.split()) < SENTENCE_WORDS
    ]
    if 2 * sum(bare) > len(bare):
        yield f"{sum(bare):,} of {len(bare):,} {BARE}"


def _on_abstentions(eval_set: EvaluationSet, after: Snapshot) -> Iterator[str]:
    untaught = [
        said.answer == ABSTENTION
        for kind in eval_set.locality.keys() & EDITED_SUBJECTS
        for prompt, said in zip(eval_set.locality[kind], after.locality.get(kind, ()), strict=False)
        if prompt.question
    ]
    if any(untaught):
        yield (
            f'{sum(untaught):,} of {len(untaught):,} untaught questions about edited subjects get "{ABSTENTION}" '
            "That does not count as a side effect."
        )


def notes_on_abstaining(facts: Sequence[Fact], unknown: Collection[str]) -> list[str]:
    """For a run that was asked to abstain: the subjects for which it does, and those for which it does not."""
    subjects = list(dict.fromkeys(fact.subject for fact in facts))
    new, known = ([subject for subject in subjects if (subject in unknown) == wanted] for wanted in (True, False))
    abstains = (
        f"The model abstains on {counted(len(new), 'subject')} that it did not seem to know: {listed(new)}. "
        "To exempt one, name a fact about it in --keep."
    )
    exempt = f"The model does not abstain on {listed(known)}, which it may know, or which the prompts do not name."
    return [abstains] * bool(new) + [exempt] * bool(known)


def notes_on_carrying(count: int) -> list[str]:
    """For so many facts whose checks may be carried over from the adapter's last run."""
    note = (
        f"No slot that this run changed fires in the checks of {counted(count, 'earlier fact')}, so the last run's "
        "answers to those still stand. `calinet evaluate` asks every fact again."
    )
    return [note] if count else []


def notes_on_names(aliases: Mapping[str, Sequence[str]]) -> list[str]:
    """Which other names were taught, since some of them are our guesses."""
    pairs = [f"{name} for {subject}" for subject, names in aliases.items() for name in names]
    return [f"These other names were taught: {listed(pairs, LISTED)}."] if pairs else []


def notes_on_quantisation(kind: str | None) -> list[str]:
    """For an adapter that was trained on a base with this quantisation."""
    note = (
        f"The adapter was trained and verified on a base in {kind}. It also loads on the unquantised base, whose "
        "states differ, so run `calinet evaluate` before you use it there."
    )
    return [note] if kind else []


def _listed(names: Iterable[str]) -> str:
    distinct = [f"'{name}'" for name in dict.fromkeys(names)]
    return ", ".join(distinct[:LISTED]) + (f" and {len(distinct) - LISTED} more" if len(distinct) > LISTED else "")
