"""Other questions about CounterFact's subjects, made from the prompts of its other records.

The flat layout names no relations. A record's neighbour is asked about the same relation, though, and often in another
template. So templates count as one relation when any chain of records and their neighbours links them.
"""

import random
from collections.abc import Iterator, Sequence

from calinet_peft.facts.corpus import frames
from calinet_peft.facts.library import built_in_relations
from calinet_peft.facts.phrasing import everything_else
from calinet_peft.facts.readers.edit_sets import EditCase
from calinet_peft.facts.template import SUBJECT, Prompt, parse_template, template_of_row
from calinet_peft.facts.wordings import letters_of

QUESTIONS = 5


def other_questions(edits: Sequence[EditCase], records: Sequence[EditCase], seed: int) -> list[Prompt]:
    """For each edit, questions about its subject in other relations, in wordings of no edit and not of the library.

    There are none if the edits leave too few such wordings, as 2,000 of them do.
    """
    rng = random.Random(seed)
    relations = relations_of(records)
    seen = {letters_of(template) for template in (*library_wordings(), *map(_template, edits))}
    linked = [template for template, relation in relations.items() if len(relation) > 1]
    unseen = [template for template in linked if letters_of(template) not in seen]
    questions = []
    for edit in edits:
        others = [template for template in unseen if template not in relations[_template(edit)]]
        if len(others) < QUESTIONS:
            return []
        questions += [template.about(edit.fact.subject) for template in rng.sample(others, QUESTIONS)]
    return questions


def library_wordings() -> Iterator[Prompt]:
    """Every built-in statement that training may see, for a relation or against one."""
    relations = built_in_relations()
    for relation in relations:
        yield from (*relation.templates, *relation.negatives)
    for phrases in (everything_else(), *(r.phrases for r in relations), *(r.near_misses for r in relations)):
        yield from phrases.templates
        yield from (parse_template(f.replace("[P]", term)) for f in frames()["statements"] for term in phrases.terms)


def relations_of(records: Sequence[EditCase]) -> dict[Prompt, set[Prompt]]:
    """For each template of the records, all the templates of its relation."""
    relations = {template: {template} for template in map(_template, records)}
    longest_first = sorted(relations, key=lambda template: -len(template.before))
    parts = [(template, *template.before.rstrip().partition(SUBJECT)[::2]) for template in longest_first]
    for record in records:
        own = _template(record)
        for text, _ in record.neighbours:
            found = next((t for t, head, tail in parts if text.startswith(head) and text.endswith(tail)), own)
            if found not in relations[own]:
                joined = relations[own] | relations[found]
                relations.update(dict.fromkeys(joined, joined))
    return relations


def _template(case: EditCase) -> Prompt:
    return template_of_row(str(case.fact.prompt), case.fact.subject)
