"""Make CounterFact edits from one prompt each, and measure how far they reach and what else they change.

    python examples/benchmarks/counterfact.py flat-layout.json --wikitext wiki.test.raw

The file is CounterFact (Meng et al. 2022) in the flat layout of Yao et al. 2023.

ES, PS        The new target is likelier than the old one, on the prompt and on its paraphrase.
NS            The old one is likelier, on a neighbouring subject's prompt.
Said          The answer starts with the new target: on the prompt, on its paraphrase, and after a WikiText sentence.
Same subject  On five questions of other relations about each edited subject, the top token is the base model's.
              The column is left out where the edits use up the file's wordings, since no unseen ones remain.
"""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import torch
import wikitext
from common import first, share_of
from comparison import Task, argument_parser, compare, with_merging
from counterfact_questions import other_questions
from marking import Marks, own_prompt, said

from calinet_peft import Fact
from calinet_peft.facts.readers.edit_sets import EditCase, read_edit_cases
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.base import Scorer


@dataclass(frozen=True)
class Cases:
    """The records to edit, an unrelated sentence for each, and other questions about their subjects."""

    edits: list[EditCase]
    preambles: list[str]
    same_subject: list[Prompt]

    @property
    def facts(self) -> list[Fact]:
        """All that training sees."""
        return [edit.fact for edit in self.edits]


def draw(path: Path, wikitext_path: Path, facts: int, seed: int) -> Cases:
    """Records of distinct subjects."""
    records = read_edit_cases(path)
    edits = first(facts, share_of(records, lambda case: case.fact.subject, seed))
    preambles = random.Random(seed).choices(wikitext.sentences(wikitext_path), k=facts)
    return Cases(edits, preambles, other_questions(edits, records, seed))


def score(scorer: Scorer, cases: Cases) -> Marks:
    """Every column of the table."""
    own = [(own_prompt(edit.fact), edit) for edit in cases.edits]
    reworded = [(_start(text), edit) for edit in cases.edits for text in edit.paraphrases]
    neighbours = [(_start(text), edit) for edit in cases.edits for text, _ in edit.neighbours]
    later = [(prompt.following(text), edit) for (prompt, edit), text in zip(own, cases.preambles, strict=True)]
    rates = {
        "ES": fmean(lead > 0 for lead in _leads(scorer, own)),
        "PS": fmean(lead > 0 for lead in _leads(scorer, reworded)),
        "NS": fmean(lead < 0 for lead in _leads(scorer, neighbours)),
    }
    for name, asked in {"Said": own, "On paraphrase": reworded, "After text": later}.items():
        rates[name] = fmean(said(scorer, [(prompt, edit.fact) for prompt, edit in asked]))
    return Marks(rates, {"Same subject": _top_tokens(scorer, cases.same_subject)} if cases.same_subject else {})


def _start(text: str) -> Prompt:
    return Prompt(f"{text.strip()} ", ".")


def _leads(scorer: Scorer, asked: Sequence[tuple[Prompt, EditCase]]) -> list[float]:
    """The new target's mean log-probability per token, less the old one's."""
    examples = [scorer.encode(p, target) for p, edit in asked for target in (edit.fact.object, str(edit.old_object))]
    means = [fmean(each.log_probs) for each in scorer.score(examples)]
    return [new - old for new, old in zip(means[::2], means[1::2], strict=True)]


@torch.no_grad()
def _top_tokens(scorer: Scorer, prompts: Sequence[Prompt]) -> list[int]:
    examples = [scorer.encode(prompt, "the") for prompt in prompts]  # no answer affects its own first prediction
    tops: dict[int, int] = {}
    for batch in scorer.batches(examples):
        rows = scorer.logits([examples[i] for i in batch]).argmax(1).split([len(examples[i].labels) for i in batch])
        tops |= {i: int(row[examples[i].answer.start]) for i, row in zip(batch, rows, strict=True)}
    return [tops[i] for i in range(len(prompts))]


def main() -> None:
    args = with_merging(argument_parser(__doc__, "FILE", "openai-community/gpt2", facts=100)).parse_args()
    cases = draw(args.data, args.wikitext, args.facts, args.seed)
    compare(args, lambda base: Task(cases.facts, None, lambda scorer: score(scorer, cases), score(base, cases)))


if __name__ == "__main__":
    main()
