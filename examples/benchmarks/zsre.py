"""Edit zsRE answers from one question each, and ask through the chat template.

    python examples/benchmarks/zsre.py zsre_mend_train.json --wikitext wiki.test.raw

The file is zsRE (Levy et al. 2017) as Mitchell et al. 2022 published it: subject, src, alt, rephrase, loc.
With --no-subject, the product gets only each question and its answer, and finds the subject itself.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from common import first, share_of
from comparison import Task, argument_parser, compare, show, with_merging
from marking import Marks, own_prompt, said

from calinet_peft import Fact, read_facts
from calinet_peft.facts.readers.edit_sets import EditCase, read_edit_cases
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import letters_of
from calinet_peft.scoring.base import Scorer

UNRELATED_TOKENS = 12


def draw(path: Path, facts: int, seed: int) -> list[EditCase]:
    """Records of distinct subjects, whose answer does change and whose paraphrase is not just the question again."""
    cases = [
        replace(case, fact=replace(case.fact, prompt=str(_question(str(case.fact.prompt)))))
        for case in share_of(read_edit_cases(path), lambda case: case.fact.subject, seed)
    ]
    return first(facts, [case for case in cases if case.fact.object != case.old_object and _paraphrases(case)])


def without_subjects(facts: Sequence[Fact]) -> list[Fact]:
    """The facts as the product reads them from questions and answers. An answer stays as it is scored."""
    return read_facts([{"question": str(own_prompt(fact)), "answer": fact.object, "verbatim": True} for fact in facts])


def score(scorer: Scorer, cases: Sequence[EditCase]) -> Marks:
    """Whether replies state the new target, and how the replies to the unrelated questions start."""
    own = [(own_prompt(case.fact), case.fact) for case in cases]
    reworded = [(prompt, case.fact) for case in cases for prompt in _paraphrases(case)]
    marks = said(scorer, own + reworded)
    unrelated = scorer.answer([_question(text) for case in cases for text, _ in case.neighbours], UNRELATED_TOKENS)
    return Marks(
        {"Said": fmean(marks[: len(own)]), "On paraphrase": fmean(marks[len(own) :])},
        {"Unrelated unchanged": [scorer.tokens.of(answer.decoded)[:UNRELATED_TOKENS] for answer in unrelated]},
    )


def _question(text: str) -> Prompt:
    """Only a prompt that ends in a question mark goes through the chat template."""
    return Prompt.parse(text.removeprefix("nq question:").strip().removesuffix("?") + "?")


def _paraphrases(case: EditCase) -> list[Prompt]:
    taught = letters_of(own_prompt(case.fact))
    return [prompt for prompt in map(_question, case.paraphrases) if letters_of(prompt) != taught]


def main() -> None:
    parser = with_merging(argument_parser(__doc__, "FILE", "HuggingFaceTB/SmolLM2-135M-Instruct", facts=100))
    parser.add_argument("--no-subject", action="store_true", help="Remove the column of subjects.")
    args = parser.parse_args()
    cases = draw(args.data, args.facts, args.seed)
    facts = [case.fact for case in cases]
    if args.no_subject:
        facts = without_subjects(facts)
        same = sum(fact.subject == case.fact.subject for fact, case in zip(facts, cases, strict=True))
        show(f"{same} of the {len(facts)} subjects that were found are the file's own")
    compare(args, lambda base: Task(facts, None, lambda scorer: score(scorer, cases), score(base, cases)))


if __name__ == "__main__":
    main()
