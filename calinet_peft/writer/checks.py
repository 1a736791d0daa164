"""Turn a writer's lines into templates, and say why those that cannot be used are dropped."""

import logging
import re
from collections.abc import Mapping, Sequence

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.template import BLANK, SUBJECT, Prompt, parse_template
from calinet_peft.facts.wordings import letters_of
from calinet_peft.writer.asking import Writer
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
            "%s could not tell sample paraphrases from near misses, so meanings were checked only by the words of the "
            "relation's name. Read every wording, or use a larger model.",
            writer.name,
        )
        return None
    return compare(pairs, "Checking wordings")
