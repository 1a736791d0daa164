"""Read vectors as tokens, through whatever follows the model's last layer.

The model runs on one token while a hook swaps that layer's output for the vectors. So its final norm, its head and
any scaling or capping between them are its own, whatever the family.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from calinet_peft.analysis.explain.findings import Token
from calinet_peft.scoring.base import Scorer
from calinet_peft.tuner.ffn import FFN

_VECTORS_AT_ONCE = 128


def states_of(output: Any) -> Tensor:
    """The hidden states in a layer's output."""
    return output if isinstance(output, Tensor) else output[0]


class Readout:
    """From states and values to the vocabulary."""

    def __init__(self, scorer: Scorer, ffns: Sequence[FFN]) -> None:
        self.cased = scorer.tokens.of("A") != scorer.tokens.of("a")
        self._model = scorer.model
        self._tokenizer = scorer.tokens.tokenizer
        self._size = len(self._tokenizer)
        self._token = torch.tensor([[scorer.tokens.padding]], device=scorer.model.device)
        self._last = ffns[-1]
        self._block = scorer.model.get_submodule(self._last.block)
        self._texts: dict[int, str] = {}

    def logits(self, states: Tensor, norms: Sequence[nn.Module] = ()) -> Tensor:
        """The logits, (n, vocabulary), if the last layer gave these states, (n, width), after some `norms`."""

        def swap(_: nn.Module, args: Any, output: Any) -> Any:
            swapped = states[:, None].to(states_of(output))
            for norm in norms:
                swapped = norm(swapped)
            return swapped if isinstance(output, Tensor) else (swapped, *output[1:])

        with self._block.register_forward_hook(swap):
            return self._run().reshape(len(states), -1).float().cpu()

    def top_tokens(self, values: Tensor, stack: str, count: int) -> list[list[str]]:
        """The tokens that each value, (n, width), favours most."""
        found = []
        for chunk in values.split(_VECTORS_AT_ONCE):
            unit = functional.normalize(chunk, dim=1)
            scores = (unit @ self._embeddings.T if stack == "encoder" else self._favour(unit))[:, : self._size]
            ids = scores.topk(min(count, scores.shape[1])).indices.tolist()
            found += [[self.text(i) for i in row] if value.any() else [] for row, value in zip(ids, chunk, strict=True)]
        return found

    def likeliest(self, probabilities: Tensor, count: int) -> list[Token]:
        """The top of one distribution."""
        best, ids = probabilities.topk(min(count, len(probabilities)))
        return [Token(i, self.text(i), p) for i, p in zip(ids.tolist(), best.tolist(), strict=True)]

    def text(self, token: int) -> str:
        """A token without its leading space. A bare space or part of a character keeps its name in the vocabulary."""
        if token not in self._texts:
            name = self._tokenizer.convert_ids_to_tokens(token) if token < self._size else None
            text = self._tokenizer.decode([token], clean_up_tokenization_spaces=False).strip(" ") if name else ""
            self._texts[token] = text if text and "\ufffd" not in text else name or f"<unused {token}>"
        return self._texts[token]

    def _favour(self, unit: Tensor) -> Tensor:
        """A value's logits less its opposite's. Biases, which favour frequent tokens whatever the value, cancel."""
        scaled = unit * unit.shape[1] ** 0.5
        towards, away = self.logits(torch.cat([scaled, -scaled]), self._norms).chunk(2)
        return towards - away

    @cached_property
    def _norms(self) -> list[nn.Module]:
        """The norms between the last FFN and the end of its layer, as in BERT and BART."""
        called: list[nn.Module] = []
        with ExitStack() as hooks:
            for module in self._block.modules():
                if module is self._last.down or [p.dim() for p in module.parameters()] in ([1], [1, 1]):
                    hooks.enter_context(module.register_forward_hook(lambda module, *_: called.append(module)))
            self._run()
        return called[len(called) - called[::-1].index(self._last.down) :]

    @cached_property
    def _embeddings(self) -> Tensor:
        """No head reads an encoder, so its values are compared with the tokens that it takes in."""
        embed = self._model.get_input_embeddings()
        ids = torch.arange(min(self._size, embed.num_embeddings), device=self._token.device)
        return functional.normalize(embed(ids).float().cpu(), dim=1)

    def _run(self) -> Tensor:
        inputs: dict[str, Any] = {"input_ids": self._token, "attention_mask": torch.ones_like(self._token)}
        if self._model.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = self._token
        return self._model(**inputs, **{"use_cache": False} if self._model.can_generate() else {}).logits
