"""Have a writer word the relations that the library lacks."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.library import generic_relation
from calinet_peft.facts.relation import Phrases, Relation, relation_key
from calinet_peft.facts.template import BLANK, SUBJECT, Prompt, parse_template
from calinet_peft.facts.wordings import Phrasebook, letters_of
from calinet_peft.writer.asking import Writer
from calinet_peft.writer.results import Dropped, WrittenTemplates
from calinet_peft.writer.spans import span_in, span_pattern

logger = logging.getLogger(__name__)


_MOST_CHARACTERS = 200
_YES_OR_NO = re.compile(r"(?:is|are|was|were|does|did|has|have) ", re.IGNORECASE)
_COMPARISON = "Do these two questions ask for the same thing? Reply yes or no.\n1. {}\n2. {}"
_EXAMPLES = [
    (_COMPARISON.format("Who is the landlord of Pike House?", "Who cleans Pike House?"), "no"),
    (_COMPARISON.format("Who is the landlord of Pike House?", "Who rents out Pike House?"), "yes"),
]
# A writer's comparisons count only if it gets all of these right.
_CONTROLS = [
    ("What is the birthplace of Ida Ruhl?", "Where was Ida Ruhl born?", True),
    ("What is the birthplace of Ida Ruhl?", "Where did Ida Ruhl die?", False),
    ("What is the price of the Vega lamp?", "How much does the Vega lamp cost?", True),
    ("What is the price of the Vega lamp?", "How much does the Vega lamp weigh?", False),
]


class _Task(NamedTuple):
    """What to ask for, with a good reply about `_SAMPLE`."""

    label: str
    instruction: str
    sample: tuple[str, ...]
    max_tokens: int


_SAMPLE = Fact("Pike House", "landlord", "Nora Quist")
_PARAPHRASES = _Task(
    "Writing paraphrases",
    "Write up to 12 different questions that ask for this answer, one a line. Use synonyms and everyday words. "
    "Name the subject in each, and never the answer.",
    (
        "Who rents out Pike House?",
        "Who do the tenants of Pike House pay their rent to?",
        "Which person lets Pike House?",
        "I want to lease Pike House. Who do I sign with?",
        "Tell me who Pike House is rented from.",
    ),
    320,
)
_NEAR_MISSES = _Task(
    "Writing near misses",
    "Write up to 8 questions about the subject that sound related, but have another answer, one a line. "
    "Name the subject in each.",
    (
        "Who is the tenant of Pike House?",
        "Who is the caretaker of Pike House?",
        "How much is the rent for Pike House?",
        "Where does the landlord of Pike House live?",
    ),
    224,
)
_REPLY = _Task(
    "Writing replies",
    "State the fact in one short sentence that names the subject and ends with the answer.",
    ("Pike House is rented out by Nora Quist.",),
    96,
)


def lacking(facts: Sequence[Fact], given: Mapping[str, Relation]) -> dict[str, list[Fact]]:
    """By `relation_key`, the facts of each relation that is not built in, and has had no wordings added."""
    book = Phrasebook(given, lambda _: True, facts)
    found: dict[str, list[Fact]] = {}
    for fact in facts:
        found.setdefault(relation_key(fact.relation), []).append(fact)
    done = {key for key, relation in given.items() if relation.adds_wordings}
    return {key: rows for key, rows in found.items() if key and key not in done and not book.built_in(key)}


def write_wordings(
    writer: Writer, facts: Sequence[Fact], given: Mapping[str, Relation], language: str | None
) -> WrittenTemplates:
    """The user's relations, with paraphrases, near misses and a reply for each one that is `lacking`."""
    rows = lacking(facts, given)
    examples = {key: min(some, key=lambda fact: len(fact.object) > 60) for key, some in rows.items()}
    own = {key: given.get(key) or Relation(fact.relation, ()) for key, fact in examples.items()}
    taken = _taken(facts, given)
    dropped: list[Dropped] = []
    kept: dict[tuple[str, _Task], list[Prompt]] = {}
    for task in (_PARAPHRASES, _NEAR_MISSES, _REPLY):
        requests = [_request(task, examples[key], own[key].templates, language) for key in rows]
        sample = (_request(task, _SAMPLE, (), language and "English"), "\n".join(task.sample))
        for key, lines in zip(rows, writer.lines(requests, [sample], task.max_tokens, task.label), strict=True):
            kept[key, task] = []
            for line in lines:
                try:
                    template = as_template(line, examples[key], rows[key], taken, task is _REPLY)
                except CaliNetError as reason:
                    dropped.append(Dropped(own[key].name, line, str(reason)))
                else:
                    kept[key, task].append(template)
                    if task is _PARAPHRASES:
                        taken[letters_of(template)] = f"it repeats a paraphrase of {own[key].name!r}"
    dropped += _drop_other_meanings(writer, kept, examples, own)

    relations, written = dict(given), []
    for key, relation in own.items():
        has_statement = any(t.ends_in_blank and not t.question for t in relation.templates)  # which gives the reply
        relation = replace(
            relation,
            phrases=Phrases(templates=tuple(kept[key, _PARAPHRASES])),
            near_misses=Phrases(templates=tuple(dict.fromkeys(kept[key, _NEAR_MISSES]))),
            lead="" if has_statement else next((template.before for template in kept[key, _REPLY]), ""),
            written_by=writer.name,
        )
        if relation.adds_wordings:
            relations[key] = relation
            written.append(relation.name)
        else:
            logger.warning("Nothing that %s wrote for %r passed the checks.", writer.name, relation.name)
    return WrittenTemplates(as_file_rows(relations), written, dropped)


def as_file_rows(relations: Mapping[str, Relation]) -> list[dict[str, object]]:
    """These state `many` only where the user did."""
    rows = ((relation.to_dict(), relation.states_many) for relation in relations.values())
    return [{key: value for key, value in row.items() if key != "many" or stated} for row, stated in rows]


def _request(task: _Task, fact: Fact, templates: Sequence[Prompt], language: str | None) -> str:
    hint = f"\nIt can be worded: {templates[0].about(fact.subject)}".replace(BLANK, "…") if templates else ""
    return (
        f"{task.instruction} Write in {language or 'the language of the relation'}.\n\n"
        f"Subject: {fact.subject}\nRelation: {fact.relation}\nAnswer: {fact.object}{hint}"
    )


def _taken(facts: Sequence[Fact], given: Mapping[str, Relation]) -> dict[str, str]:
    """The letters of the wordings that a writer must not repeat, each with the reason."""
    samples = (text.replace(_SAMPLE.subject, SUBJECT) for task in (_PARAPHRASES, _NEAR_MISSES) for text in task.sample)
    taken = dict.fromkeys(map(letters_of, map(Prompt.parse, samples)), "it copies the sample in the request")
    book = Phrasebook(given, lambda _: True, facts)
    for name in dict.fromkeys(filter(None, (fact.relation for fact in facts))):
        wordings = book.of(Fact("", name, ""))
        used = (*wordings.own, *wordings.phrases.templates)
        taken |= dict.fromkeys(map(letters_of, used), f"{name!r} has that wording already")
        checks = (*wordings.unseen, *(book.built_in(name) or generic_relation(name)).checks)
        taken |= dict.fromkeys(map(letters_of, checks), f"it is kept to check {name!r} with")
    return taken


def _drop_other_meanings(
    writer: Writer,
    kept: Mapping[tuple[str, _Task], list[Prompt]],
    examples: Mapping[str, Fact],
    own: Mapping[str, Relation],
) -> list[Dropped]:
    """Take out of `kept` the paraphrases and replies that mean something else, and the near misses that do not."""

    def plainly(key: str) -> str:
        templates = (*own[key].templates, *generic_relation(own[key].name).templates)
        return str(next(t for t in templates if t.question).about(examples[key].subject))

    asked = [(key, task, t) for (key, task), templates in kept.items() for t in templates]
    texts = [str(template.about(examples[key].subject)) for key, _, template in asked]
    pairs = [
        (plainly(key), text.replace(BLANK, "what?").rstrip(".")) for (key, *_), text in zip(asked, texts, strict=True)
    ]
    verdicts = same_meaning(writer, pairs)
    reasons = ("the writer did not confirm that it means the same", "the writer did not confirm that it differs")
    if verdicts is None:  # such a writer's near misses are often paraphrases, against which a gate would be fitted
        verdicts = [task is _NEAR_MISSES or bool(span_in(str(t), key)) for key, task, t in asked]
        reasons = ("it lacks the relation's name", "the writer cannot tell a near miss from a paraphrase")
    dropped = []
    for (key, task, template), text, same in zip(asked, texts, verdicts, strict=True):
        if same != (task is not _NEAR_MISSES):
            kept[key, task].remove(template)
            dropped.append(Dropped(own[key].name, text, reasons[task is _NEAR_MISSES]))
    return dropped


# Turn a writer's lines into templates, and say why those that cannot be used are dropped.


def as_template(line: str, example: Fact, rows: Sequence[Fact], taken: Mapping[str, str], is_reply: bool) -> Prompt:
    """The template of a line that was written about one fact.

    Args:
        rows: The facts of its relation, of which nothing may be left in the template.
        taken: The letters of wordings that it must not repeat, each with the reason.

    Raises:
        CaliNetError: With the reason to drop it.
    """
    if len(line) > _MOST_CHARACTERS + len(example.subject) + len(example.object) or "\ufffd" in line:
        raise CaliNetError("it is too long, or garbled")
    marks = sorted([(example.subject, SUBJECT), (example.object, BLANK)], key=lambda mark: -len(mark[0]))
    pattern = "|".join(f"({span_pattern(text).pattern})" for text, _ in marks)
    text = re.sub(pattern, lambda found: marks[found[1] is None][1], line, flags=re.IGNORECASE)
    if text.count(SUBJECT) != 1:
        raise CaliNetError("it does not name the subject once")
    if not is_reply and BLANK in text:
        raise CaliNetError("it gives the answer away")
    try:
        template = parse_template(text)
    except CaliNetError:
        template = None
    if is_reply and not (template and template.ends_in_blank and not template.question):
        raise CaliNetError("it is not a sentence that ends in the answer")
    if template is None or not (is_reply or template.question):
        raise CaliNetError("it is not a question")
    if not is_reply and _YES_OR_NO.match(text):
        raise CaliNetError("it asks for yes or no")
    words = text.replace(SUBJECT, "\0").replace(BLANK, "\0")
    for value in (value for row in rows for value in (row.subject, row.object) if len(value) > 2):
        if value in words and span_in(words, value) and not span_in(example.relation, value):
            raise CaliNetError(f"it holds {value!r} from the table")
    if not is_reply and (reason := taken.get(letters_of(template))):
        raise CaliNetError(reason)
    return template


def same_meaning(writer: Writer, pairs: Sequence[tuple[str, str]]) -> list[bool | None] | None:
    """Whether the writer takes each two questions to ask the same. None for all if it cannot be trusted to tell."""

    def compare(some: Sequence[tuple[str, str]], label: str) -> list[bool | None]:
        replies = writer.lines([_COMPARISON.format(*pair) for pair in some], _EXAMPLES, 48, label)
        said = (re.match(r"\W*(yes|no)\b", " ".join(lines).lower()) for lines in replies)
        return [found[1] == "yes" if found else None for found in said]

    if not pairs:
        return []
    if compare([(one, other) for one, other, _ in _CONTROLS], "") != [same for *_, same in _CONTROLS]:
        logger.warning(
            "%s could not tell sample paraphrases from near misses, so only wordings that hold the relation's name "
            "were kept, and no near misses. Read every wording, or use a larger model.",
            writer.name,
        )
        return None
    return compare(pairs, "Checking wordings")
