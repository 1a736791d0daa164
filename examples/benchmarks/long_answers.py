"""Teach facts whose answers are names of several words, in two wordings, and ask for them in a third.

    python examples/benchmarks/long_answers.py KNOWEDIT --wikitext wiki.test.raw

KNOWEDIT holds recent_train.json and ZsRE-test-all.json (Zhang et al. 2024). The facts are the Wikidata statements in
those files: the recent ones, and those that check locality. The wordings in name_relations.jsonl are model-written.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import fmean

from common import first, read_lines, share_of
from comparison import Task, argument_parser, compare, with_merging
from held_out import SeenTemplates
from marking import Marks

from calinet_peft import Fact
from calinet_peft.evaluation.cka import answer_tokens
from calinet_peft.facts.library import built_in_relations, generic_relation
from calinet_peft.facts.readers.edit_sets import read_edit_cases
from calinet_peft.facts.template import SUBJECT, parse_template
from calinet_peft.facts.wordings import letters_of
from calinet_peft.scoring.base import Scorer

FILES = ("recent_train.json", "ZsRE-test-all.json")
RELATIONS = {row["relation"]: row for row in read_lines(Path(__file__).with_name("name_relations.jsonl"))}
TEMPLATES = SeenTemplates(
    {name: row["given"] for name, row in RELATIONS.items()}, (row["asked"] for row in RELATIONS.values())
)
MOST_WORDS = 6
COLUMN = "Third wording"


def draw(folder: Path, scorer: Scorer, facts: int, seed: int) -> list[Fact]:
    """Facts of distinct subjects that the base model can spell, and gets wrong in the third wording."""
    _check_wordings()
    named = (fact for fact in _statements(folder) if _is_long_name(fact))
    spelled = (fact for fact in named if not scorer.tokens.unspellable(f"{fact.subject} {fact.object}"))
    pool = share_of(spelled, lambda fact: fact.subject, seed)
    wrong: list[Fact] = []
    while pool and (missing := facts - len(wrong)):
        chunk, pool = pool[:missing], pool[missing:]
        wrong += [fact for fact, right in zip(chunk, _right(scorer, chunk), strict=True) if not right]
    return first(facts, wrong)


def score(scorer: Scorer, facts: Sequence[Fact]) -> Marks:
    """Exact match in the wording that training did not see."""
    return Marks({COLUMN: fmean(_right(scorer, facts))})


def _right(scorer: Scorer, facts: Sequence[Fact]) -> list[bool]:
    prompts = [parse_template(RELATIONS[fact.relation]["asked"]).about(fact.subject) for fact in facts]
    answers = scorer.answer(prompts, answer_tokens(scorer, facts))
    return [scorer.says(answer, fact.object) for answer, fact in zip(answers, facts, strict=True)]


def _statements(folder: Path) -> Iterator[Fact]:
    """Only a prompt of `found_as` counts. The invented edits of zsRE are questions, and so never do."""
    relations = {prompt: name for name, row in RELATIONS.items() for prompt in row["found_as"]}
    for case in (case for name in FILES for case in read_edit_cases(folder / name)):
        subject = case.fact.subject
        for prompt, answer in ((str(case.fact.prompt), case.fact.object), *case.neighbours):
            if relation := relations.get(prompt.replace(subject, SUBJECT)):
                yield Fact(subject, relation, answer)


def _is_long_name(fact: Fact) -> bool:
    words = fact.object.split()
    return 2 <= len(words) <= MOST_WORDS and words[0][0].isupper() and fact.object not in fact.subject


def _check_wordings() -> None:
    relations = (*built_in_relations(), *map(generic_relation, RELATIONS))
    taken = {letters_of(template) for relation in relations for template in relation.templates}
    for row in RELATIONS.values():
        for text in (*row["given"], row["asked"]):
            if (letters := letters_of(parse_template(text))) in taken:
                raise SystemExit(f"{text!r} is a built-in wording, or comes twice. Reword it.")
            taken.add(letters)


def main() -> None:
    args = with_merging(argument_parser(__doc__, "KNOWEDIT", "google-t5/t5-base", facts=200)).parse_args()

    def prepare(base: Scorer) -> Task:
        facts = draw(args.data, base, args.facts, args.seed)
        return Task(facts, TEMPLATES, lambda scorer: score(scorer, facts), Marks({COLUMN: 0.0}))

    compare(args, prepare)


if __name__ == "__main__":
    main()
