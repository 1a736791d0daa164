"""Find the facts that subject slots have left wrong, and those that answer slots then spoil."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from calinet_peft.facts.fact import Fact
from calinet_peft.facts.template import Prompt
from calinet_peft.hardware import fast_precision
from calinet_peft.processes import by_main, moved, shared
from calinet_peft.scoring.base import Scorer
from calinet_peft.training.frozen import latest_inputs
from calinet_peft.training.resuming import remembered
from calinet_peft.training.syllabus import Syllabus
from calinet_peft.tuner.ffn import FFN

SCREENED, FEWEST_SCREENED = 800, 2  # wordings in all, and of each fact
FAINT = 1e-4  # of an FFN's input: slots that add less have not fired

Statement = tuple[Prompt, str]
Delta = Callable[[Tensor], Tensor]


@dataclass
class Checker:
    """Asks the model about taught facts.

    Attributes:
        last: The model's last FFN. Slots there change nothing that it reads, so its inputs tell where they fire.
        heard: For each statement asked without such slots, whether it was said, and that FFN's inputs at its labels.
    """

    scorer: Scorer
    last: FFN
    heard: dict[Statement, tuple[bool, Tensor]] = field(default_factory=dict)

    def still_wrong(self, syllabus: Syllabus, added: Delta | None = None) -> list[Fact]:
        """The facts that fail in their first wording, in two others, or in half of them.

        One stray wording is left, since answer slots do more harm than it does. In a large table, a few wordings
        settle most facts, which are not asked in the rest. Where several objects are right, one stands for all.

        Args:
            added: What slots that now run in the last FFN add to it. Only where they fire is the model asked again.
        """
        taught = {fact: syllabus.taught[fact].taught for fact in syllabus.representatives()}
        count = FEWEST_SCREENED if added else max(FEWEST_SCREENED, SCREENED // max(1, len(taught)))
        sample = {fact: spread(own, count) for fact, own in taught.items()}
        misses = self._misses(syllabus, sample, added)
        doubtful = [fact for fact, missed in misses.items() if sum(missed) == 1 and not missed[0]]
        rest = {fact: [t for t in taught[fact] if t not in sample[fact]] for fact in doubtful}
        marks = misses | {fact: misses[fact] + more for fact, more in self._misses(syllabus, rest, added).items()}
        return [fact for fact, missed in marks.items() if missed[0] or sum(missed) >= min(2, len(missed) / 2)]

    def _misses(
        self, syllabus: Syllabus, facts: Mapping[Fact, Sequence[Prompt]], added: Delta | None
    ) -> dict[Fact, list[bool]]:
        prompts = {fact: [template.about(fact.subject) for template in own] for fact, own in facts.items()}
        asked = [(prompt, answer) for fact in facts for prompt in prompts[fact] for answer in syllabus.right[fact]]
        said = self._untouched(asked, added) if added else {}
        new = [statement for statement in asked if statement not in said]
        cpu, hear = torch.device("cpu"), partial(self._hear, keeping=added is None)
        heard = dict(zip(new, moved(remembered("check", lambda: shared(hear, new, cpu)), cpu), strict=True))
        if added is None:
            self.heard |= heard
        said |= {statement: verdict for statement, (verdict, _) in heard.items()}
        return {
            f: [not any(said[prompt, answer] for answer in syllabus.right[f]) for prompt in prompts[f]] for f in facts
        }

    def _untouched(self, asked: Sequence[Statement], added: Delta) -> dict[Statement, bool]:
        """Whether each was said, for the statements on which the slots are silent."""
        known = [statement for statement in asked if statement in self.heard]

        @torch.no_grad()
        def silences() -> list[bool]:
            found: list[bool] = []
            for start in range(0, len(known), 1024):
                parts = [self.heard[statement][1] for statement in known[start : start + 1024]]
                states = torch.cat(parts)
                silent = added(states).norm(dim=1).cpu() <= FAINT * states.norm(dim=1)
                found += [bool(part.all()) for part in silent.split([len(part) for part in parts])]
            return found

        marks = by_main(silences)  # rounding may differ between devices
        return {statement: self.heard[statement][0] for statement, silent in zip(known, marks, strict=True) if silent}

    @torch.no_grad()
    def _hear(self, asked: Sequence[Statement], keeping: bool) -> list[tuple[bool, Tensor]]:
        """One pass tells: greedy decoding gives an answer exactly when each of its tokens leads after those before."""
        scorer, found = self.scorer, {}
        examples = [scorer.encode(*statement) for statement in asked]
        with fast_precision(scorer.model), latest_inputs([self.last.up]) as latest:
            for batch in scorer.batches(examples, "Checking the facts"):
                chosen = [examples[i] for i in batch]
                tops = scorer.logits(chosen).argmax(1).split([len(example.labels) for example in chosen])
                states = latest[self.last.up].view(len(batch), -1, self.last.width).float().cpu()
                for i, example, top, row in zip(batch, chosen, tops, states, strict=True):
                    kept = row[example.start :][: len(top) if keeping else 0]
                    found[i] = top.tolist() == example.labels, kept.clone()
        return [found[i] for i in range(len(asked))]


def spread(templates: Sequence[Prompt], count: int) -> list[Prompt]:
    """Up to `count` templates, evenly spaced from the first to the last."""
    return list(dict.fromkeys(templates[i * (len(templates) - 1) // max(1, count - 1)] for i in range(count)))
