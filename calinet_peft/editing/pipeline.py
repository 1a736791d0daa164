"""The editing method: fact slots. A slot fires only where its subject has been named and its relation is asked.

Three FFNs in a row take part. The attention between the first two carries the subject from its name to the blank:

1. In the key FFN, a subject's key fires on one token of its name, and writes the subject's code (subjects/).
2. In the relay FFN, the subject's relay fires where that code has arrived, and swaps it for a steady copy.
   One slot that all subjects share steers the blank's attention to the question.
3. In the fact FFN, a fact's slot fires where that copy is and its relation's gate opens (gates/).
   It adds a value, which the layers above turn into the answer (values/).

So no fact slot fires until an edited subject is named. The layers, and the maps that write and read codes, are found
once for each model (profiling/).

Keys and gates are linear problems on the frozen model's states. A value is trained on its own answer alone, so a fact
can be added or taken out without touching any other.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from operator import index
from typing import Any

from calinet_peft.editing.cache import Cache
from calinet_peft.editing.checkpoint import DeadEndError, Stage, checkpointed
from calinet_peft.editing.codes import Code, outgrown
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Sampler
from calinet_peft.editing.gates.fact_gates import Gates
from calinet_peft.editing.profiling.profile import Profile, profile_of
from calinet_peft.editing.requests import Edit
from calinet_peft.editing.run import Run
from calinet_peft.editing.slots import Activation, Group, firing, joined, select
from calinet_peft.editing.subjects.keys import CANCELLER, KEY, fit_keys, subject_slots
from calinet_peft.editing.subjects.names import Names, read_names
from calinet_peft.editing.subjects.relays import NOBODY, Subject, numbers_in_use
from calinet_peft.editing.subjects.steering_slots import check_unsteered, steering_slots
from calinet_peft.editing.values.abstention import ABSTAIN, abstain_slots
from calinet_peft.editing.values.mending import mend
from calinet_peft.editing.values.teaching import InForm, teach_values
from calinet_peft.editing.values.token_slots import edits_firing
from calinet_peft.facts.relation import Phrases
from calinet_peft.runtime.processes import by_main, moved
from calinet_peft.runtime.progress import progress_note
from calinet_peft.scoring.base import Scorer


@dataclass(frozen=True)
class Edited:
    """An adapter's slots, with what a later run needs in order to change some facts and leave the others' slots alone.

    Attributes:
        numbers: That of each subject's code.
        topics: The `Edit.topic` of all that the slots were fitted for or against.
        steps: Those that this run took.
        aliases: The other names that subjects have keys for.
        among: The highest number of a code that it has ever had in use, which sets its readers' thresholds.
    """

    groups: Sequence[Group] = ()
    code: Code | None = None
    numbers: dict[str, int] = field(default_factory=dict)
    topics: Sequence[str] = ()
    steps: int = 0
    aliases: Mapping[str, Sequence[str]] = field(default_factory=dict)
    among: int = 0

    def pairs_less(self, edits: set[str]) -> list[Group]:
        """Its pairs of slots, less those that answer the edits with these ids."""
        return select(self.groups, lambda kind, subject, edit: edit not in edits)

    def state(self) -> dict[str, Any]:
        """For the adapter's report, which lists the groups too."""
        state = {"code": self.code and self.code.to_dict(), "numbers": self.numbers, "topics": list(self.topics)}
        aliases = {subject: list(names) for subject, names in self.aliases.items()}
        return state | {"aliases": aliases, "among": self.among}

    @classmethod
    def from_state(cls, groups: Sequence[Group], state: dict[str, Any]) -> "Edited":
        """Empty if its code has other maps than this method's. Its facts are then taught afresh."""
        code = state["code"] and Code.from_dict(state["code"])
        if state["code"] and not code:
            return cls()
        aliases, among = dict(state.get("aliases", {})), index(state.get("among", 0))
        return cls(groups, code, dict(state["numbers"]), state["topics"], aliases=aliases, among=among)


def edit(
    scorer: Scorer,
    edits: Sequence[Edit],
    kept: Sequence[Edit],
    previous: Edited,
    activation: Activation,
    config: EditingConfig,
    cache: Cache,
    seed: int,
    unknown: Collection[str] = (),
) -> Edited:
    """Slots that answer the `edits` and leave the `kept` questions alone. `previous` slots stay if they can.

    Args:
        unknown: Those of the edits' subjects about which a chat model is to answer no other question.
    """
    run = Run(
        Sampler(scorer), activation, config, seed, [group for group in previous.groups if group.kind == "inherited"]
    )
    stage = Stage("code", Code)  # a resumed run's slots must meet the same maps, even if the cache has been lost
    profile = profile_of(run.sampler, run.ffns, config, cache, previous.code or stage.saved or None)
    if unknown and not profile:
        raise DeadEndError("This model has no room for fact slots, so it cannot abstain. Leave out --abstain.")
    edits = edits if profile else [replace(each, aliases=()) for each in edits if not each.question.derived]
    if stage.saved is None:
        stage.save(lambda: profile.code if profile else [], final=True)
    settled = set(previous.topics)
    fresh = [each for each in (*edits, *kept) if each.topic not in settled]
    newly_kept = [each for each in kept if each.topic not in settled]
    taught = {owner for group in previous.groups for owner in group.edits}
    with run.running(run.inherited):
        in_the_way = edits_firing(run.sampler, run.ffns[-1], activation, previous.groups, newly_kept)
    abstained = {subject for group in previous.groups if group.kind == ABSTAIN for subject in group.subjects}
    in_the_way |= {each.id for each in edits if (each.subject in abstained) != (each.subject in unknown)}
    in_the_way |= {each.id for each in edits if set(each.aliases) - set(previous.aliases.get(each.subject, ()))}
    in_the_way |= {each.overrules for each in fresh if each.overrules}  # whose gate must open on its yes or no too
    pending = [each for each in edits if each.id not in taught or each.id in in_the_way]
    gates, numbers, in_use = None, dict[str, int](), set[int]()
    if profile:
        run.sinks, in_use = profile.sinks, numbers_in_use(profile, run.inherited)
        if not (in_use or previous.numbers):
            by_main(partial(check_unsteered, profile, run.inherited, activation))
        numbers = _numbered([each.subject for each in edits], previous.numbers, in_use)
        gates = Gates(profile, cache, [*edits, *kept])
        gates.prepare({each.subject for each in (*pending, *fresh)} & set(numbers))  # cached, so with no slots running

    among = max([previous.among, *numbers.values(), *in_use])
    with run.running(run.inherited):
        if profile:
            _teach_subjects(run, profile, edits, kept, newly_kept, numbers, previous, in_use, among)
            run.groups += select(previous.groups, lambda kind, subject, edit: kind == ABSTAIN and subject in unknown)
            teach = partial(abstain_slots, run, profile, numbers)
            run.in_batches("Training abstentions", sorted(set(unknown) - abstained), teach)
        unmoved = taught - in_the_way
        pending += [each for each in edits if each.id in unmoved and gates and gates.confuses(each, settled)]
        lasting = {each.id for each in edits} - {each.id for each in pending}
        pending += [each for each in edits if each.id in lasting and each.overrules and each.overrules not in lasting]
        lasting -= {each.id for each in pending}
        run.groups += select(previous.groups, lambda kind, subject, edit: edit in lasting)
        learned = dict[InForm, bool]()
        if gates:
            keys = gates.keys(run, pending, numbers)
            pending = [replace(each, question=gates.question_of(each)) for each in pending]
            learned = teach_values(run, gates.profile, keys, [each for each in edits if each.id in lasting], pending)
        mend(run, edits, kept, pending, learned, [group for group in previous.groups if group.kind != "inherited"])
    topics = [each.topic for each in (*edits, *kept)]
    run.groups = joined(run.groups)
    code, groups = profile.code if profile else None, run.finished(run.groups)
    aliases = {each.subject: each.aliases for each in edits if each.aliases}
    return Edited([*run.inherited, *groups], code, numbers, topics, run.steps, aliases, among)


def _teach_subjects(
    run: Run,
    profile: Profile,
    edits: Sequence[Edit],
    kept: Sequence[Edit],
    newly_kept: Sequence[Edit],
    numbers: dict[str, int],
    previous: Edited,
    in_use: set[int],
    among: int,
) -> None:
    """Make slots for the subjects that need them, and keep the previous slots of the others.

    A previous subject needs new ones if a name that is new or gone begins as its own does, or sets off its keys.
    All do if the adapter has outgrown them.

    Args:
        in_use: The codes that inherited slots read.
        among: As for `Edited`.
    """
    aliases = {each.subject: each.aliases for each in edits}
    called = {name: subject for subject in numbers for name in (subject, *aliases[subject])}
    before = {name: subject for subject in previous.numbers for name in (subject, *previous.aliases.get(subject, ()))}
    new = {*called, *(each.subject for each in newly_kept)} - set(before)
    changed = new | {name for name, _ in called.items() ^ before.items()}
    begun = {start for name in changed for start in _starts(name)}
    stale = {owner for name, owner in called.items() if name in begun or not changed.isdisjoint(_starts(name))}
    stale |= {before[name] for name in changed & set(before)} & set(numbers)
    if has_grown := bool(previous.numbers) and outgrown(previous.among, among):
        progress_note(f"The adapter has outgrown its keys, so those of all {len(numbers):,} subjects are fitted again.")
        stale |= set(numbers)
    names = Names.empty(profile)
    if new or stale:
        everyone = {*called, *(each.subject for each in kept)}
        names = moved(checkpointed("names", lambda: read_names(profile, everyone, called, run.seed), Names), "cpu")
    keys = select(previous.groups, lambda kind, subject, edit: kind in (KEY, CANCELLER))
    set_off = firing(keys, run.activation(profile.ffns[0]), names.only(new))
    stale |= {name for group in set_off for name in group.subjects}

    def overrides(subject: str) -> bool:
        if profile.sampler.scorer.reads_ahead:  # a shorter name's key sees the rest of this one, and stays silent
            return False
        starts = (start for name in (subject, *aliases[subject]) for start in _starts(name))
        return any(called.get(start, subject) != subject for start in starts)

    phrases: dict[str, Phrases] = {}
    for each in (*edits, *kept):
        phrases[each.subject] = phrases.get(each.subject, Phrases()) + Phrases(templates=each.question.own)
    subjects = [
        Subject(name, number, phrases[name], overrides(name), aliases[name], run.sampler.stem(name, names.words))
        for name, number in numbers.items()
        if name in stale
    ]
    common = select(previous.groups, lambda kind, subject, edit: subject == NOBODY.name and not has_grown)
    if not (common or NOBODY.number in in_use or profile.sampler.scorer.reads_ahead):
        subjects.append(NOBODY)
    run.groups += common if common or in_use else moved(by_main(partial(steering_slots, profile)), "cpu")

    def teach(batch: Sequence[Subject]) -> tuple[list[Group], int]:
        return subject_slots(profile, batch, fit_keys(profile, batch, names, run.seed), among, run.seed), 0

    with run.running(run.groups):
        run.in_batches("Fitting keys", subjects, teach)
    lasting = set(numbers) - stale
    run.groups += select(
        previous.groups, lambda kind, subject, edit: kind != ABSTAIN and not edit and subject in lasting
    )


def _numbered(names: Sequence[str], previous: dict[str, int], in_use: set[int]) -> dict[str, int]:
    """A subject keeps its number, and a new one takes the lowest that is free, since the first codes differ most."""
    numbers = {name: previous[name] for name in names if name in previous}
    taken = {NOBODY.number, *numbers.values(), *in_use}
    free = (number for number in range(len(names) + len(taken)) if number not in taken)
    return numbers | {name: next(free) for name in dict.fromkeys(names) if name not in numbers}


def _starts(name: str) -> Iterator[str]:
    """All that a name begins with, itself too."""
    return (name[:length] for length in range(1, len(name) + 1))
