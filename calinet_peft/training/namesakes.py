"""Near misses made from a large table's own names, which are the best guess at the names that it leaves out."""

import random
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

from calinet_peft.scoring.base import Scorer
from calinet_peft.scoring.causal import CausalScorer
from calinet_peft.training.mentions import Mention, renamed

OTHER_STARTS, OTHER_ENDINGS, MOST_LONGER = 6, 2, 8
SHORT = 2  # words: such a name often starts a longer one
LONGEST_START, LONGEST_NAME = 3, 12  # words

Words = list[str]


def namesakes(
    scorer: Scorer, mentions: Sequence[Sequence[Mention]], kinds: Mapping[str, Hashable], rng: random.Random
) -> list[Mention]:
    """With "York Minster" and "Bath Abbey" in the table: "York Abbey", and "York Minster" as a rival of "York".

    Args:
        mentions: Those of each subject, in the order of `kinds`.
        kinds: Subjects of one kind lend each other the starts of their names.
    """
    alike: dict[Hashable, list[Words]] = defaultdict(list)
    for subject, kind in kinds.items():
        if 1 < len(words := subject.split()) <= LONGEST_NAME:
            alike[kind].append(words)
    everyone = [words for names in alike.values() for words in names]
    longer = _containing(everyone)

    def tokens(words: Words) -> list[int]:
        return scorer.tokens.of(" " + " ".join(words)) if words else []

    def misses(subject: str) -> Iterator[tuple[Words, int, Words]]:
        """The words before, how many of the subject's last words stay, and the words after."""
        count = len(subject.split())
        for turn in range(OTHER_STARTS):
            kept = 1 if turn % 2 or count <= SHORT else rng.randrange(1, count)
            yield rng.choice(alike[kinds[subject]] or everyone)[:-1][:LONGEST_START], kept, []
        if count <= SHORT:
            yield from (([], count, rng.choice(everyone)[-1:]) for _ in range(OTHER_ENDINGS))
        around = longer.get(subject, [])
        yield from ((before, count, after) for before, after in rng.sample(around, min(MOST_LONGER, len(around))))

    made = []
    for subject, group in zip(kinds, mentions, strict=True):
        models = sorted(group, key=lambda m: len(m.example.input_ids))[: len(group) // 2 + 1]
        for before, kept, after in misses(subject) if group and everyone else ():
            model, words = rng.choice(models), [*before, *subject.split()[-kept:]]
            if before and " ".join(words) in kinds:  # it would be a rival of that subject's own key
                continue
            if not before and isinstance(scorer, CausalScorer):  # what follows a name cannot change its state
                continue
            name = tokens(words) if before else model.example.input_ids[model.span.start : model.span.stop]
            made += renamed(scorer, model, name, tokens(after))
    return made


def _containing(names: Sequence[Words]) -> dict[str, list[tuple[Words, Words]]]:
    """For each run of words within a name, the words before and after it."""
    found = defaultdict(list)
    for words in names:
        for start in range(len(words)):
            for end in range(start + 1, len(words) + bool(start)):
                found[" ".join(words[start:end])].append((words[:start], words[end:]))
    return found
