"""`make_dataset`: the rows for training slots with `Trainer`, or in a loop of one's own."""

from typing import Any

from calinet_peft.editing.paper.examples import make_examples
from calinet_peft.editing.paper.trainer_rows import anchor_examples, as_row
from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation.cka import spelling_problem
from calinet_peft.evaluation.token_conflicts import check_twins
from calinet_peft.facts.readers.inputs import Inputs
from calinet_peft.facts.readers.reading import FactSource
from calinet_peft.facts.readers.template_files import TemplateSource
from calinet_peft.facts.revision import apart_from, check_conflicts
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.models.loading import load
from calinet_peft.scoring import make_scorer


def make_dataset(
    model: Any,
    facts: FactSource,
    *,
    tokenizer: Any = None,
    templates: TemplateSource | None = None,
    keep: FactSource | None = None,
    mask_subject: bool = False,
    anchors: int | None = None,
    seed: int = 0,
) -> list[dict[str, list[int]]]:
    """Each fact in each wording that `calibrate` would teach, then the anchors, as the model's own loss takes them.

    A row has `input_ids` and `labels`, and for a seq2seq model `decoder_input_ids`. Only answers have labels.

    Args:
        keep: Facts that must not change. They get rows like the others.
        mask_subject: Also teach the subject from the object.
        anchors: At most how many prompts about other things to add, each labelled with the first token that the
            base model answers. By default, four for each row of a fact.
        seed: Seeds the choice of anchors.

    The other arguments are those of `assess`.
    """
    if anchors is not None and (type(anchors) is not int or anchors < 0):
        raise CaliNetError(f"`anchors` is {anchors!r}. Give a whole number, or 0 for none.")
    inputs = Inputs.read(facts, templates, keep)
    loaded = load(model, tokenizer)
    with loaded.at_rest(), loaded.without_adapter():
        scorer = make_scorer(loaded.base, loaded.tokenizer)
        book = Phrasebook(inputs.templates, scorer.supports, inputs.facts, inputs.keep)
        check_conflicts(inputs.facts, book)
        check_twins(inputs.facts, inputs.keep, book, scorer.tokens)
        kept = apart_from(inputs.facts, inputs.keep, book)
        for fact in (*inputs.facts, *kept):
            if problem := spelling_problem(scorer, fact):
                raise CaliNetError(f"{fact.origin or fact}: {problem}")
        wordings = {fact: book.of(fact) for fact in (*inputs.facts, *kept)}
        examples = make_examples(scorer, wordings, mask_subject)
        examples += anchor_examples(scorer, book, inputs.facts, wordings, len(examples), anchors, seed)
    return [as_row(example, shifted=loaded.base.can_generate()) for example in examples]
