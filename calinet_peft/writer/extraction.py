"""Have a writer read facts out of sentences, and keep those that the sentences bear out."""

import re
from collections.abc import Sequence

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.readers import limits
from calinet_peft.facts.readers.passages import Sentence
from calinet_peft.facts.relation import relation_key
from calinet_peft.writer.asking import Writer
from calinet_peft.writer.results import Dropped, Extraction
from calinet_peft.writer.spans import span_in

_TASK = (
    "List the facts that the sentence states, one a line, as: subject | relation | answer. The subject is a name, "
    "never a pronoun. The relation is a short noun in the sentence's language. Copy the answer exactly from the "
    "sentence. If it states no fact, write: none"
)
_PRONOUNS = {"he", "she", "it", "they", "we", "i", "you", "this", "that", "his", "her", "its", "their", "our"}
_MOST_RELATION_WORDS = 6
_TOKENS = 256


def _request(sentence: str, context: Sequence[str] = ()) -> str:
    earlier = f"Context: {' / '.join(text[:300] for text in context)}\n" if context else ""
    return f"{_TASK}\n\n{earlier}Sentence: {sentence}"


_EXAMPLES = [
    (
        _request("Harlow Mills was founded in 1921 by Edda Crane."),
        "Harlow Mills | year founded | 1921\nHarlow Mills | founder | Edda Crane",
    ),
    (_request("Please read this page with care."), "none"),
    (_request("He plays the oboe.", ["Staff", "Tomas Reik joined us last week."]), "Tomas Reik | instrument | oboe"),
]


def extract(writer: Writer, sentences: Sequence[Sentence]) -> Extraction:
    """Each sentence is asked about alone, so that a row's source is known and is not the writer's claim."""
    too_long = f"it has over {limits.MAX_CELL_CHARACTERS:,} characters, and was not read"
    dropped = [Dropped(s.place, s.text, too_long) for s in sentences if len(s.text) > limits.MAX_CELL_CHARACTERS]
    sentences = [s for s in sentences if len(s.text) <= limits.MAX_CELL_CHARACTERS]
    replies = writer.lines([_request(s.text, s.context) for s in sentences], _EXAMPLES, _TOKENS, "Reading sentences")
    sources: dict[Fact, str] = {}
    for sentence, lines in zip(sentences, replies, strict=True):
        if not lines:
            dropped.append(Dropped(sentence.place, sentence.text, "the writer gave no whole line for it"))
        for line in lines:
            if line.lower().strip(".") == "none" or re.fullmatch(r"[-|: ]+|\W*subject\W+relation\W+answer\W*", line):
                continue
            try:
                sources.setdefault(_checked(line, sentence), sentence.text)
            except CaliNetError as reason:
                dropped.append(Dropped(sentence.place, line, str(reason)))
    return Extraction(writer.name, list(sources), list(sources.values()), dropped)


def _checked(line: str, sentence: Sentence) -> Fact:
    """The subject and the answer are spelt as the text has them."""
    parts = [part.strip() for part in line.strip("|").split("|", 2)]
    if len(parts) < 3 or not all(parts):
        raise CaliNetError("it is not a subject, a relation and an answer")
    named, relation, said = parts
    answer = next(filter(None, (span_in(sentence.text, text) for text in _forms(said))), "")
    if not answer:
        raise CaliNetError(f"its answer is not in {sentence.text!r}")
    texts = (sentence.text, *reversed(sentence.context))
    subject = next(filter(None, (span_in(text, form) for text in texts for form in _forms(named))), "")
    if not subject:
        raise CaliNetError(f"its subject is neither in {sentence.text!r} nor just above it")
    if subject.lower() in _PRONOUNS and not (subject.isupper() and len(subject) > 1):
        raise CaliNetError("its subject is a pronoun")
    if subject.casefold() == answer.casefold():
        raise CaliNetError("its answer is its subject")
    if not relation_key(relation) or len(relation.split()) > _MOST_RELATION_WORDS or span_in(relation, answer):
        raise CaliNetError("its relation is not a short name, or holds the answer")
    return Fact(subject, relation, answer, origin=sentence.place)


def _forms(text: str) -> list[str]:
    """A writer may add quotes or a full stop. The stop is kept where it ends an abbreviation."""
    is_abbreviation = re.search(r"(?:\b[A-Za-z]|\b(?:Inc|Ltd|Co|Jr|Sr))\.$", text)
    return [text] * bool(is_abbreviation) + [text.removesuffix("."), text.strip('"“”*`.。 ')]
