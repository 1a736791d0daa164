"""`explain`: what an adapter's slots hold, what fires them, and how an answer forms."""

from collections.abc import Sequence
from typing import Any

import torch

from calinet_peft.adapters.previous import PreviousAdapter, held_by
from calinet_peft.analysis.explain.banks import original_banks, parse_places, slot_banks
from calinet_peft.analysis.explain.entities import Labeller
from calinet_peft.analysis.explain.meanings import find_meanings
from calinet_peft.analysis.explain.readout import Readout
from calinet_peft.analysis.explain.trace import trace_prompt
from calinet_peft.analysis.explain.values import describe_values, fact_prompts
from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers.inputs import Inputs
from calinet_peft.facts.readers.reading import FactSource
from calinet_peft.facts.readers.template_files import TemplateSource
from calinet_peft.facts.template import Prompt
from calinet_peft.models.environment import settings_of
from calinet_peft.models.loading import load
from calinet_peft.report.explanation import Explanation
from calinet_peft.runtime.progress import showing_progress
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns

NER_MODEL = "dslim/bert-base-NER"
MOST_TOKENS = 30


def explain(
    adapter: Any,
    facts: FactSource | None = None,
    *,
    prompt: str | None = None,
    values: str | Sequence[str] = (),
    meanings: bool = False,
    ner_model: str | None = None,
    top: int = 10,
    tokenizer: Any = None,
    templates: TemplateSource | None = None,
    seed: int = 0,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
) -> Explanation:
    """Show each slot's value as its top tokens, with the facts that fire it.

    Args:
        adapter: An adapter's folder or Hub name, or a PeftModel. A model without slots serves for the rest.
        facts: The facts to run. By default, those that the adapter lists.
        prompt: Also show this prompt's top tokens layer by layer, without and with the adapter.
        values: Also show these values of the model's own FFNs, named like "5:120" or "encoder:5:120".
        meanings: Also find the share of values that mean a person, a place, an organisation or a date. This
            downloads a named-entity model.
        ner_model: Another model for that than dslim/bert-base-NER. Giving one implies `meanings`.
        top: How many tokens to show, up to 30.
        seed: Seeds the sample of values that `meanings` labels.

    The other arguments are those of `assess`.
    """
    if type(top) is not int or not 1 <= top <= MOST_TOKENS:
        raise CaliNetError(f"`top` is {top!r}. Give a whole number from 1 to {MOST_TOKENS}.")
    names = [values] if isinstance(values, str) else list(values)
    places, parsed = parse_places(names), None if prompt is None else Prompt.parse(prompt)
    ner_model = ner_model or (NER_MODEL if meanings else None)
    inputs = Inputs.read(facts, templates, needed=False)
    loaded = load(adapter, tokenizer, device, dtype)
    with showing_progress(progress), loaded.at_rest(), torch.no_grad():
        scorer, ffns = make_scorer(loaded.base, loaded.tokenizer), find_ffns(loaded.base)
        slots = slot_banks(loaded.base, ffns)
        if not (slots or places or parsed or ner_model):
            raise CaliNetError(
                f"{loaded.adapter_name or loaded.name} has no slots to explain. Give a CaliNet adapter, or ask about "
                "the model itself with --prompt, --value or --meanings."
            )
        previous = held_by(loaded) if slots else PreviousAdapter()
        if previous.facts:
            slots = slot_banks(loaded.base, ffns, previous.groups)
        banks, readout = [*slots, *original_banks(ffns, places)], Readout(scorer, ffns)
        inputs = Inputs(inputs.facts or list(previous.facts), inputs.templates or dict(previous.templates), [])
        prompts, notes = fact_prompts(scorer, inputs) if banks else ({}, [])
        trace, traced = trace_prompt(loaded, scorer, ffns, readout, parsed, top) if parsed else (None, None)
        labeller = Labeller(ner_model, loaded.base.device) if ner_model else None
        shares, labels = find_meanings(ffns, readout, banks, labeller, seed) if labeller else ([], {})
        found = describe_values(scorer, ffns, readout, banks, prompts, traced, labels, top)
    settings = settings_of(
        loaded, values=names, ner_model=labeller.name if labeller else None, top=top, seed=seed, **inputs.tables()
    )
    return Explanation(loaded.name, len(prompts), found, shares, trace, settings, notes)
