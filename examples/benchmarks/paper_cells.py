"""One cell of a result on ParaRel: teach some facts in one way, and measure the model."""

import argparse
from functools import cache
from pathlib import Path

import wikitext
from common import read_lines
from editors import State, pristine
from paper_cache import Figures, cached_figures
from paper_methods import DEFAULT, PLAIN, options_of, teach, weights_trained
from paper_split import ThreeWays, both_ways, from_both_ends, subject_ceiling, three_ways
from pararel import kept, split_of
from pararel_split import Split

from calinet_peft.editing.paper.training import paper_slots
from calinet_peft.evaluation.evaluation_set import EvaluationSet
from calinet_peft.facts.readers.template_files import read_templates
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring.base import Scorer
from calinet_peft.tuner.ffn import find_ffns

WIKITEXT = "wikitext-2-raw/wiki.test.raw"


class Cells:
    """Measures cells. A smaller draw of facts is the start of a larger one, with the same patterns and known facts."""

    def __init__(self, args: argparse.Namespace) -> None:
        self.args = args
        self.base = pristine(args.model, args.dtype).scorer
        self.layers = sum(ffn.stack == "decoder" for ffn in find_ffns(self.base.model))
        self.split = cache(self._split)

    def measure(
        self, method: str, facts: int, slots: int | None = None, layer: int | None = None, thorough: bool = False
    ) -> Figures:
        """EM, F1 and known facts kept. If `thorough`, also the validation EM, the false rate and the perplexities."""
        args, split = self.args, self.split(facts)
        slots = slots or (paper_slots(facts) if method == PLAIN else None)
        options = options_of(method, args, num_slots=slots, layers=None if layer == self.layers - 1 else layer)
        given = from_both_ends(split, self.base) if method == DEFAULT else (split.test.facts, split.templates)
        taught = cache(lambda: teach(method, options, args, *given))
        key = [method, options, *given, split.test.held_out]
        figures = cached_figures(
            args, ["answers", *key, split.test.known], lambda: _answers(method, taught(), split.test)
        )
        if thorough:
            key += [split.validation.held_out, args.wikitext_tokens]
            figures |= cached_figures(args, ["likelihoods", *key], lambda: self._likelihoods(taught().scorer, split))
        return figures

    def describe(self, facts: int) -> str:
        """How much a cell of this size asks."""
        split = self.split(facts).test
        sentences = sum(len(split.held_out[fact.relation]) for fact in split.facts)
        return (
            f"{facts:,} facts: {sentences:,} test sentences, each masked both ways. "
            f"EM on subjects can reach {subject_ceiling(self.base, split):.1%}. {len(split.known)} known facts."
        )

    def _split(self, facts: int) -> ThreeWays:
        options = argparse.Namespace(**vars(self.args) | {"data": self.args.data / "pararel", "facts": facts})
        return three_ways(split_of(options, self.base), self.base)

    def _likelihoods(self, scorer: Scorer, split: ThreeWays) -> Figures:
        args, facts = self.args, split.test.facts
        book = authors_book(args.data, scorer, split.test.held_out)
        prompts = [[template.about(fact.subject) for template in book.of(fact).own] for fact in facts]
        metrics = EvaluationSet(facts, book, prompts, perplexities=True, seed=args.seed).run(scorer).metrics
        return {
            "validation": both_ways(scorer, split.validation)["em"],
            "false": metrics.false_rate,
            "ori": metrics.ori_perplexity,
            "adv": metrics.adv_perplexity,
            "lm": metrics.lm_perplexity,
            "wikitext": wikitext.perplexity(scorer, wikitext.draw(args.data / WIKITEXT, scorer, args.wikitext_tokens)),
        }


def authors_book(data: Path, scorer: Scorer, patterns: dict[str, list[str]] | None = None) -> Phrasebook:
    """The authors' negative templates, with these patterns or else with the authors' own positive templates."""
    rows = [
        {"relation": name, "templates": patterns[name] if patterns else [row["template"]], "negatives": row["wrong"]}
        for row in read_lines(data / "cka/relations.jsonl")
        if (name := row["relation"]) in (patterns or [name])
    ]
    return Phrasebook(read_templates(rows), scorer.supports)


def _answers(method: str, state: State, test: Split) -> Figures:
    costs = {"weights": weights_trained(method, state), "seconds": state.seconds, "note": state.note}
    return {**both_ways(state.scorer, test), "kept": kept(state.scorer, test.known), **costs}
