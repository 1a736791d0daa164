"""Join a run's tables to what its adapter held."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from calinet_peft.adapters.previous import PreviousAdapter
from calinet_peft.errors import CaliNetError, counted, listed
from calinet_peft.evaluation.token_conflicts import check_twins, twin_conflicts
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.library import canonical_name
from calinet_peft.facts.readers.inputs import Inputs
from calinet_peft.facts.relation import Phrases, Relation
from calinet_peft.facts.revision import Revision, Topic, check_conflicts, other_names, revise, topics_of
from calinet_peft.facts.wordings import Phrasebook, letters_of
from calinet_peft.report.comparison import FactResult
from calinet_peft.scoring.tokens import Tokens
from calinet_peft.storage import REPORT

MOST_FACTS = 20_000


def check_size(facts: Sequence[Fact]) -> None:
    if len(facts) > MOST_FACTS:
        raise CaliNetError(f"That makes {len(facts):,} facts, and one adapter takes {MOST_FACTS:,}. Split the table.")


def joined(
    previous: PreviousAdapter, given: Inputs, withdraw: Sequence[Fact], tokens: Tokens
) -> tuple[Inputs, Revision]:
    """All that the adapter should now hold. Where the two disagree, what is `given` wins."""
    if withdraw and not previous.facts:
        raise CaliNetError(
            f"Facts can be withdrawn only from an adapter that lists them. Give its folder, with its {REPORT}, as the "
            "model."
        )
    templates = _joined_templates(previous.templates, given.templates)
    book = Phrasebook(templates, lambda _: True, previous.facts, given.facts, withdraw, [*previous.keep, *given.keep])
    revision = revise(previous.facts, given.facts, withdraw, book)
    check_conflicts(given.facts, book)
    if previous.facts:
        try:
            check_conflicts(revision.facts, book)
        except CaliNetError as error:
            raise CaliNetError(f"{error} To remove a row of the adapter's, name it in --withdraw.") from None
    check_size(revision.facts)
    if not revision.facts:
        raise CaliNetError("That would withdraw every fact of the adapter. Use the base model without it.")
    contradicted = revise(previous.keep, revision.facts, [], book).replaced
    stale = {*contradicted, *_displaced(previous.facts, previous.keep, book)}
    stale |= {
        kept for fact, kept in twin_conflicts([*given.facts, *previous.keep], book, tokens) if fact in given.facts
    }
    keep = revise([fact for fact in previous.keep if fact not in stale], given.keep, [], book).facts
    check_twins(revision.facts, keep, book, tokens)
    other_names(revision.facts, keep)  # which refuses a new name that is an earlier subject's
    return Inputs(revision.facts, book.templates, keep), revision


def losses(previous: PreviousAdapter, now: Inputs, results: Sequence[FactResult], book: Phrasebook) -> list[str]:
    """Warnings on earlier facts that the new adapter has lost, and on facts to keep that it may have."""
    said, warnings = set(previous.said), []
    if lost := [f for f, r in zip(now.facts, results, strict=True) if f in said and not r.first_wording.correct]:
        warnings.append(
            f"Lost {counted(len(lost), 'earlier fact')} ({listed(list(map(str, lost)))}) that the adapter had right. "
            "Give those facts again, with --recipe auto or with another --seed."
        )
    if displaced := _displaced(now.facts, now.keep, book):
        warnings.append(
            f"Could not protect {counted(len(displaced), 'fact')} to keep ({listed(list(map(str, displaced)))}): "
            "another object of the same relation is taught, and may be said in its place. Give such a fact among "
            "those to teach."
        )
    return warnings


def _displaced(facts: Sequence[Fact], keep: Sequence[Fact], book: Phrasebook) -> list[Fact]:
    """The facts to keep on a topic that is taught with other objects only, as a relation that allows many can be."""
    topics = topics_of([*facts, *keep], book)
    taught: dict[Topic, set[str]] = {}
    for fact in facts:
        taught.setdefault(topics[fact], set()).update((fact.object, *fact.aliases))
    return [kept for kept in keep if kept.object not in taught.get(topics[kept], {kept.object})]


def _joined_templates(previous: Mapping[str, Relation], given: Mapping[str, Relation]) -> dict[str, Relation]:
    """A row changes what it states, be it the templates, the added wordings or `many`, and leaves the rest."""
    stored = {canonical_name(key): relation for key, relation in previous.items()}
    renewed = set(map(canonical_name, given))
    templates = {key: relation for key, relation in previous.items() if canonical_name(key) not in renewed}
    for key, relation in given.items():
        old = stored.get(canonical_name(key), relation)
        many = relation.many if relation.states_many else old.many
        means = previous.get(key, relation).means if relation.means is None else relation.means
        worded = relation if relation.templates else old
        added = relation if relation.adds_wordings else old
        meant = set(map(letters_of, worded.templates))
        near = Phrases(templates=tuple(t for t in added.near_misses.templates if letters_of(t) not in meant))
        wordings = replace(added, templates=worded.templates, negatives=worded.negatives, near_misses=near)
        stated = worded.states_many or relation.states_many
        templates[key] = replace(wordings, name=relation.name, many=many, states_many=stated, means=means)
    return templates
