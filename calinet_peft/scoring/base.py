"""The scoring interface, and all that its three forms share."""

import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.template import Prompt
from calinet_peft.runtime.hardware import device_of
from calinet_peft.runtime.memory import batch_scale
from calinet_peft.runtime.processes import shared
from calinet_peft.runtime.products import quick_float32
from calinet_peft.runtime.progress import progress_bar
from calinet_peft.scoring.answer import Answer
from calinet_peft.scoring.tokens import Tokens

MAX_PROMPT_TOKENS = 512
BATCH_TOKENS = 1536  # large enough for fast matrix products on a CPU, small enough for a laptop's memory


SHOWN, HIDDEN = (2, 10), (2, 8)  # tokens in a stretch. Pretraining hides fewer, but these are the states that matter


@dataclass(frozen=True)
class Example:
    """A prompt and its answer, as tokens.

    Attributes:
        input_ids: What the model, or its encoder, reads.
        start: The first position of the output at which a label is due. The others follow it.
        labels: What the model should write: the answer, with any tokens that open and close it.
        answer: The labels that spell the answer itself.
        decoder_ids: What the decoder reads, in a seq2seq model.
        context: How many of the input's tokens come before a chat's last message.
    """

    input_ids: list[int]
    start: int
    labels: list[int]
    answer: range
    decoder_ids: list[int] = field(default_factory=list)
    context: int = 0

    def until(self, count: int) -> "Example":
        """With its first `count` labels, and without the tokens that a decoder reads only to write the others."""
        if count == len(self.labels):
            return self
        written = "decoder_ids" if self.decoder_ids else "input_ids"
        answer = range(self.answer.start, min(self.answer.stop, count))
        cut = {written: getattr(self, written)[: self.start + count]}
        return replace(self, labels=self.labels[:count], answer=answer, **cut)

    def bare(self) -> "Example":
        """With no labels but the answer's own."""
        labels, start = self.labels[self.answer.start : self.answer.stop], self.start + self.answer.start
        return replace(self.until(max(1, self.answer.stop)), start=start, labels=labels, answer=range(len(labels)))


@dataclass(frozen=True)
class Score:
    """For each token of an answer: its log-probability, and its rank in the vocabulary, counted from 1."""

    log_probs: list[float]
    ranks: list[int]


class Scorer(ABC):
    """Asks one model about blanks. Code that uses it never needs to know what kind of model that is."""

    first_ordinary_position = 0
    reads_ahead = True  # a token's state depends on the tokens after it
    chats = False  # questions go through a chat template

    def __init__(self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
        self.model = model
        self.tokens = Tokens(tokenizer)
        config = getattr(model.config, "text_config", None) or model.config  # a multimodal model keeps it there
        self.positions = positions = getattr(config, "max_position_embeddings", None)
        self.max_length = min(MAX_PROMPT_TOKENS, positions - 2) if positions else MAX_PROMPT_TOKENS  # RoBERTa skips 2

    @property
    def device(self) -> torch.device:
        """Where the model's inputs go, and its logits come back."""
        return device_of(self.model)

    @cached_property
    def batch_scale(self) -> int:
        """By how much its batches are larger than on a CPU."""
        return batch_scale(self.model.num_parameters(), self.device)

    @cached_property
    def vocabulary(self) -> range:
        """The tokens that the model can read. A tokenizer may have added some that have no embedding."""
        embeddings: Any = self.model.get_input_embeddings()
        return range(min(len(self.tokens.tokenizer), len(embeddings.weight)))

    @property
    def thinks(self) -> bool:
        """Whether its chat template lets it think before it replies."""
        return False

    def supports(self, prompt: Prompt) -> bool:
        """Whether the model can use a wording with its blank in this place."""
        return True

    def length(self, text: str) -> int:
        """How many tokens a text takes."""
        return len(self.tokens.of(text))

    @abstractmethod
    def _encode(self, prompt: Prompt, answer: str) -> Example: ...

    @abstractmethod
    def _answer(self, prompts: Sequence[Prompt], max_tokens: int, label: str) -> list[Answer]: ...

    @abstractmethod
    def blank(self, example: Example) -> range:
        """The positions of the input that stand for the answer: its masks, or the last token before it."""

    @abstractmethod
    def passage(self, ids: list[int], rng: random.Random) -> Example:
        """Running text as the model met it in pretraining, to read states from. Its one label is a stand-in."""

    def encode(self, prompt: Prompt, answer: str) -> Example:
        """The tokens of a prompt with this answer in its blank."""
        example = self._encode(prompt, answer)
        self._check_length(prompt, max(len(example.input_ids), len(example.decoder_ids)))
        return example

    def opening(self, prompt: Prompt) -> Example:
        """The tokens of a prompt up to the choice of its answer's first token, whose label is a stand-in."""
        example = self.encode(prompt, "a")
        return example.until(example.answer.start + 1)

    @torch.no_grad()
    def answer(self, prompts: Sequence[Prompt], max_tokens: int, label: str = "") -> list[Answer]:
        """Decode each prompt's answer, freely and greedily, allowing for `max_tokens` tokens of it."""
        return shared(lambda share: self._answer(share, max_tokens, label), prompts)

    def says(self, answer: Answer, expected: str) -> bool:
        """Whether an answer is the expected one, as this tokenizer spells it: an uncased model cannot capitalise."""
        return not self.tokens.unspellable(expected) and answer.equals(self.tokens.text(self.tokens.of(expected)))

    @torch.no_grad()
    def score(self, examples: Sequence[Example], label: str = "") -> list[Score]:
        """How likely each answer is, token by token."""
        return shared(lambda share: self._score(share, label), examples)

    def _score(self, examples: Sequence[Example], label: str) -> list[Score]:
        scores: dict[int, Score] = {}
        examples = [example.bare() for example in examples]
        # Answers differ in length as much as prompts do, and few examples share both: small batches pad less.
        for batch in self.batches(examples, label, BATCH_TOKENS // 2):
            chosen = [examples[i] for i in batch]
            logits = self.logits(chosen).float()
            labels = torch.tensor([token for e in chosen for token in e.labels], device=logits.device).long()
            own = logits.gather(1, labels[:, None])
            sizes = [len(e.labels) for e in chosen]
            log_probs = (own[:, 0] - logits.logsumexp(1)).cpu().split(sizes)
            ranks = ((logits > own).sum(1) + 1).cpu().split(sizes)
            for i, log_prob, rank in zip(batch, log_probs, ranks, strict=True):
                scores[i] = Score(log_prob.tolist(), rank.tolist())
        return [scores[i] for i in range(len(examples))]

    def logits(self, examples: Sequence[Example]) -> Tensor:
        """One forward pass. Returns (labels, vocabulary), example after example."""
        input_ids, mask = self._pad([e.input_ids for e in examples])
        inputs = {"input_ids": input_ids, "attention_mask": mask}
        tokens = mask
        if examples[0].decoder_ids:
            inputs["decoder_input_ids"], tokens = self._pad([e.decoder_ids for e in examples])
        uncached = {"use_cache": False} if self.model.can_generate() else {}
        return self._forward(inputs | uncached, self._blanks(examples, tokens))[0]

    def prefill(
        self, examples: Sequence[Example], counts: Sequence[int], until: nn.Module | None = None
    ) -> tuple[Callable[[], Tensor], list[int]]:
        """Read up to `counts` tokens of each input now, where the model can cache them, and no higher than `until`.

        Returns a function that runs the rest to give `logits`, and how many tokens of each input it leaves out.
        """
        return partial(self.logits, examples), [0] * len(examples)

    def batches(self, examples: Sequence[Example], label: str = "", budget: int = BATCH_TOKENS) -> Iterator[list[int]]:
        """The examples' indices, in batches of like length and of about `budget` tokens on a CPU."""
        budget *= self.batch_scale
        lengths = [len(e.input_ids) + len(e.decoder_ids) + len(e.labels) for e in examples]
        # An encoder and a decoder are each padded. A length of answer that can fill batches alone gets its own.
        tokens: Counter[int] = Counter()
        for example, length in zip(examples, lengths, strict=True):
            tokens[len(example.decoder_ids)] += length
        groups = [len(e.decoder_ids) if tokens[len(e.decoder_ids)] >= 2 * budget else 0 for e in examples]
        return batches_by_length(lengths, label, groups, budget)

    def about_to_answer(self, prompts: Sequence[Prompt]) -> AbstractContextManager[None]:
        """Let `answer` reuse what `score` computes for these prompts. The model must not change meanwhile."""
        return nullcontext()

    def _forward(self, inputs: dict[str, Any], blanks: Tensor) -> tuple[Tensor, Any]:
        """Run the model with its output head only where the (batch, length) mask `blanks` is true.

        Returns the logits, (blanks, vocabulary), and the model's own output.
        """
        narrowed = []

        def narrow(_: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
            narrowed.append(True)
            return (args[0][blanks.to(args[0].device)][None],)

        head = self.model.get_output_embeddings()
        with head.register_forward_pre_hook(narrow, prepend=True), quick_float32(self.model):
            output = self.model(**inputs | {"attention_mask": inputs["attention_mask"].long()})
        logits = output.logits.squeeze(0) if narrowed else output.logits[blanks]
        if not logits.requires_grad and not logits.amax(-1).isfinite().all():  # training reports its own divergence
            raise CaliNetError(
                "The model's output is not finite. Run it in float32 (--dtype float32); if it is already, its weights "
                "are damaged."
            )
        return logits, output

    def _blanks(self, examples: Sequence[Example], like: Tensor, skipped: Sequence[int] | None = None) -> Tensor:
        """True where a label is due, in a mask like this one, which leaves out the `skipped` tokens of each row."""
        spans = (
            torch.tensor([(e.start, e.start + len(e.labels)) for e in examples]) - torch.tensor(skipped or [0])[:, None]
        )
        places = torch.arange(like.shape[1])
        return ((spans[:, :1] <= places) & (places < spans[:, 1:])).to(like)

    def _pad(self, rows: Sequence[list[int]], left: bool = False) -> tuple[Tensor, Tensor]:
        """Token ids and their mask, (rows, longest)."""
        width = max(map(len, rows))

        def padded(row: list[Any], filler: int) -> list[Any]:
            gap = [filler] * (width - len(row))
            return gap + row if left else row + gap

        ids = torch.tensor([padded(row, self.tokens.padding) for row in rows], device=self.device)
        return ids, torch.tensor([padded([True] * len(row), False) for row in rows], device=ids.device)

    def _limit(self, prompt: Prompt) -> int:
        """The most tokens that a prompt may take with its answer."""
        return self.max_length

    def _check_length(self, prompt: Prompt, length: int) -> None:
        if length > self.max_length and length > self._limit(prompt):
            raise CaliNetError(
                f"The prompt {str(prompt)[:60]!r}… takes {length} tokens with its answer, and the limit for this "
                f"model is {self._limit(prompt)}. Shorten it."
            )


class _HighEnoughError(Exception):
    """Ends a forward pass."""


@contextmanager
def stopping_at(module: nn.Module | None, call: int = 1, before: bool = False) -> Iterator[None]:
    """Leave the block, and the forward pass in it, after this call of a module or `before` it."""
    calls = count(1)

    def stop(*_: object) -> None:
        if next(calls) == call:
            raise _HighEnoughError

    with ExitStack() as stack, suppress(_HighEnoughError):
        if module is not None:
            stack.enter_context((module.register_forward_pre_hook if before else module.register_forward_hook)(stop))
        yield


def batches_by_length(
    lengths: Sequence[int], label: str, groups: Sequence[int] | None = None, budget: int = BATCH_TOKENS
) -> Iterator[list[int]]:
    """Indices in batches that need little padding, behind a progress bar. A batch never mixes `groups`."""
    group = groups or [0] * len(lengths)
    batches: list[list[int]] = []
    for i in sorted(range(len(lengths)), key=lambda i: (group[i], lengths[i])):
        if not batches or group[batches[-1][0]] != group[i] or (len(batches[-1]) + 1) * lengths[i] > budget:
            batches.append([])
        batches[-1].append(i)
    with progress_bar(label, len(lengths)) as bar:
        for batch in batches:
            yield batch
            bar.update(len(batch))


def stretches(ids: list[int], rng: random.Random) -> Iterator[tuple[list[int], list[int]]]:
    """Hide stretches of a text, as the pretraining of masked and seq2seq models does.

    Gives the tokens in order, as pairs of some to show and some to hide. Only the last pair may hide none.
    """
    start = 0
    while start < len(ids):
        middle = start + rng.randint(*SHOWN)
        end = middle + rng.randint(*HIDDEN)
        yield ids[start:middle], ids[middle:end]
        start = end
