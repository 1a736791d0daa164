"""Sort single words into people, places, organisations and dates."""

import os
import re
from collections.abc import Iterable

import torch
from safetensors import SafetensorError
from transformers import AutoModelForTokenClassification, AutoTokenizer

from calinet_peft.errors import CaliNetError
from calinet_peft.models.hub import Source
from calinet_peft.scoring.base import batches_by_length

LEAST_CONFIDENCE = 0.9
_BEFORE, _AFTER = "About ", "."  # with nothing around them, towns pass for football clubs
_CLASSES = {
    **dict.fromkeys(("PER", "PERSON"), "person"),
    **dict.fromkeys(("LOC", "LOCATION", "GPE"), "place"),
    **dict.fromkeys(("ORG", "ORGANIZATION", "ORGANISATION"), "organisation"),
    "DATE": "date",
}
_DATE = re.compile(
    r"(1[0-9]|20)[0-9]{2}s?|(Mon|Tues|Wednes|Thurs|Fri|Satur|Sun)day"
    r"|January|February|March|April|May|June|July|August|September|October|November|December"
)


class Labeller:
    """A named-entity model, and a rule for dates, which most such models have no class for."""

    def __init__(self, name: str | os.PathLike[str], device: torch.device) -> None:
        self.name = os.path.expanduser(name)
        remedy = "Give the Hub name or the folder of a token classifier, such as dslim/bert-base-NER, in safetensors."
        try:
            source = Source.of(self.name)
            model, report = AutoModelForTokenClassification.from_pretrained(
                **source.for_model(), output_loading_info=True
            )
            self._tokenizer = AutoTokenizer.from_pretrained(**source.for_tokenizer())
        except (OSError, ValueError, RuntimeError, SafetensorError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise CaliNetError(f"The named-entity model {self.name} did not load: {cause} {remedy}") from None
        self._classes = {i: _CLASSES.get(label.upper().split("-")[-1]) for i, label in model.config.id2label.items()}
        if report["missing_keys"] or not any(self._classes.values()):
            raise CaliNetError(f"{self.name} does not label people, places or organisations. {remedy}")
        self._model = model.to(device).eval()

    def classes(self, tokens: Iterable[str], cased: bool) -> dict[str, str]:
        """The class of each token that has one. Tokens of a vocabulary that is not `cased` are given a capital."""
        words = {token: token if cased else token.capitalize() for token in sorted(set(tokens))}
        dates = {word: "date" for word in words.values() if _DATE.fullmatch(word)}
        found = self._ask([word for word in dict.fromkeys(words.values()) if _may_be_name(word)]) | dates
        return {token: found[word] for token, word in words.items() if word in found}

    def _ask(self, words: list[str]) -> dict[str, str]:
        if not words:
            return {}
        encoded = self._tokenizer([f"{_BEFORE}{word}{_AFTER}" for word in words], return_special_tokens_mask=True)
        first = encoded["special_tokens_mask"][0].index(0) + len(self._tokenizer.tokenize(_BEFORE.strip()))
        ids, found = encoded["input_ids"], {}
        lengths = [len(row) for row in ids]
        for batch in batches_by_length(lengths, "Labelling tokens", groups=lengths):
            logits = self._model(input_ids=torch.tensor([ids[i] for i in batch], device=self._model.device)).logits
            confidences, labels = logits[:, first].float().softmax(1).max(1)
            for i, confidence, label in zip(batch, confidences.tolist(), labels.tolist(), strict=True):
                if confidence >= LEAST_CONFIDENCE and (name := self._classes[label]):
                    found[words[i]] = name
        return found


def _may_be_name(word: str) -> bool:
    """A capitalised word of three letters or more, or any word in a script that has no capitals."""
    return word.isalpha() and not word[0].islower() and (len(word) >= 3 or not word[0].isupper())
