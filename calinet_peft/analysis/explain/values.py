"""Describe values: their top tokens, the facts that fire them, and what they do there."""

from collections.abc import Mapping, Sequence

from calinet_peft.analysis.explain.banks import Bank
from calinet_peft.analysis.explain.findings import CODE_KINDS, Firing, Value
from calinet_peft.analysis.explain.firing import Peak, find_effects, find_firing
from calinet_peft.analysis.explain.meanings import Member
from calinet_peft.analysis.explain.readout import Readout
from calinet_peft.errors import at, counted
from calinet_peft.evaluation.replies import first_of_each_form
from calinet_peft.facts.fact import Fact
from calinet_peft.facts.readers.inputs import Inputs
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.storage import REPORT
from calinet_peft.tuner.ffn import FFN


def fact_prompts(scorer: Scorer, inputs: Inputs) -> tuple[dict[Fact, list[Prompt]], list[str]]:
    """The prompts in which each fact is run, and notes on what could not be run."""
    if not inputs.facts:
        return {}, [f"No facts were run, since the model has no {REPORT} that matches it. Give a table of them."]
    book = Phrasebook(inputs.templates, scorer.supports, inputs.facts)
    prompts = {fact: first_of_each_form(scorer, book, fact) for fact in inputs.facts}
    if not (lost := [fact for fact in inputs.facts if scorer.tokens.unspellable(fact.object)]):
        return prompts, []
    for fact in lost:
        prompts.pop(fact, None)
    note = f"Left out {counted(len(lost), 'fact')} whose object the tokenizer cannot spell, such as {lost[0]}."
    return prompts, [note]


def describe_values(
    scorer: Scorer,
    ffns: Sequence[FFN],
    readout: Readout,
    banks: Sequence[Bank],
    prompts: Mapping[Fact, Sequence[Prompt]],
    traced: Example | None,
    meanings: Mapping[Member, str],
    top: int,
) -> list[Value]:
    """Each value of each bank, in order. A fact is run in its prompts, with its object written in the blank."""
    asked = [(fact, prompt) for fact, some in prompts.items() for prompt in some]
    examples = []
    for fact, prompt in asked:
        with at(fact.origin or str(fact)):  # a prompt may be too long
            examples.append(scorer.encode(prompt, fact.object))
    by_facts = find_firing(scorer, banks, ffns[-1], examples, "Running the facts")
    by_traced = find_firing(scorer, banks, ffns[-1], [traced] if traced else [], "")

    def firings(peaks: Sequence[Peak]) -> list[Firing]:
        """The strongest of each fact."""
        found: dict[Fact, Firing] = {}
        for peak in peaks:
            fact, prompt = asked[peak.example]
            where = (str(prompt), readout.text(peak.token), peak.writing, peak.strength)
            found.setdefault(fact, Firing(fact.subject, fact.relation, fact.object, *where))
        return list(found.values())

    values = []
    for b, bank in enumerate(banks):
        tokens = [] if bank.kind in CODE_KINDS else readout.top_tokens(bank.vectors, bank.ffn.stack, top)
        strongest = {i: examples[fired.peaks[0].example] for i, fired in enumerate(by_facts[b]) if fired.peaks}
        effects = {} if bank.ffn is ffns[-1] else find_effects(scorer, readout, bank, strongest, top)
        values += [
            Value(
                kind=bank.kind,
                stack=bank.ffn.stack,
                layer=bank.layer,
                indices=bank.columns[i],
                subject=(bank.subjects[i] or None) if bank.subjects else None,
                tokens=tokens[i] if tokens else [],
                fired_by=len({asked[example][0] for example in fired.examples}),
                firings=firings(fired.peaks),
                effect=effects.get(i),
                in_prompt=next((peak.strength for peak in by_traced[b][i].peaks), None),
                meaning=meanings.get((b, i)),
            )
            for i, fired in enumerate(by_facts[b])
        ]
    return values
