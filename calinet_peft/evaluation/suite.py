"""Run a user's own tests on a model."""

from collections.abc import Sequence
from dataclasses import dataclass

from calinet_peft.errors import CaliNetError
from calinet_peft.evaluation.judge import judge
from calinet_peft.evaluation.mentions import Lexicon
from calinet_peft.evaluation.replies import WHOLE_REPLY, chats, message_to, whole_answers
from calinet_peft.facts.readers.cases import Case
from calinet_peft.facts.readers.refusals import Refusals
from calinet_peft.facts.template import BLANK, Prompt
from calinet_peft.scoring import Answerer
from calinet_peft.scoring.answer import Answer
from calinet_peft.scoring.base import Scorer

BLANK_TOKENS = 12


@dataclass(frozen=True)
class CaseResult:
    """A test and its outcome.

    Attributes:
        earlier: The messages before the prompt, each with its `role` and `content`.
        base_reply: The base model's reply, if the test is `unchanged`.
        cut_off: The reply had not ended when its tokens ran out.
        failures: A sentence for each check that failed.
    """

    name: str
    origin: str
    prompt: str
    earlier: list[dict[str, str]]
    says: list[str]
    never_says: list[str]
    unchanged: bool
    reply: str
    base_reply: str | None
    cut_off: bool
    failures: list[str]
    passed: bool


class Suite:
    """Cases that a model can be asked. Making one refuses any that it cannot, and runs nothing."""

    def __init__(self, cases: Sequence[Case], scorer: Answerer, max_tokens: int = WHOLE_REPLY) -> None:
        self.cases, self.scorer, self.max_tokens = cases, scorer, max_tokens
        self._prompts: dict[Case, Prompt] = {}
        with Refusals() as refusals:
            for case in cases:
                with refusals.at(case.origin):
                    self._prompts[case] = self._prompt(case)

    def replies(self, unchanged: bool) -> dict[Case, Answer]:
        """To the cases that are `unchanged`, or to the rest. Two models get the same batches, and so round alike."""
        groups: dict[int, list[Case]] = {}
        for case in self._prompts:
            if case.unchanged == unchanged:
                groups.setdefault(self._blank_tokens(case), []).append(case)
        found: dict[Case, Answer] = {}
        for tokens, cases in groups.items():
            prompts = [self._prompts[case] for case in cases]
            answers = whole_answers(self.scorer, prompts, tokens, self.max_tokens, "Running your tests")
            found.update(zip(cases, answers, strict=True))
        return found

    def run(self, base_replies: dict[Case, Answer]) -> list[CaseResult]:
        """`base_replies` are the base model's `replies` to the cases that are unchanged."""
        replies = self.replies(unchanged=False) | self.replies(unchanged=True)
        return [self._result(case, replies[case], base_replies.get(case)) for case in self.cases]

    def _prompt(self, case: Case) -> Prompt:
        if case.earlier or (self.scorer.chats and BLANK not in case.prompt):
            return message_to(self.scorer, case.prompt, case.earlier)
        prompt = Prompt.parse(case.prompt)
        if not self.scorer.supports(prompt):
            raise CaliNetError("The model reads from left to right. End the prompt with [Y], or ask a question.")
        if isinstance(self.scorer, Scorer):
            self.scorer.encode(prompt, " ".join("a" * self._blank_tokens(case)))  # it may be too long
        return prompt

    def _blank_tokens(self, case: Case) -> int:
        if chats(self.scorer) and (case.earlier or BLANK not in case.prompt):
            return 0
        spellings = (text for answer in (*case.says, *case.never_says) for text in (answer, f" {answer}"))
        return max([BLANK_TOKENS, *(1 + self.scorer.length(text) for text in spellings)])

    def _result(self, case: Case, reply: Answer, base: Answer | None) -> CaseResult:
        failures = []
        if case.says and (fault := judge(self.scorer, reply, case.says, case.prompt)):
            failures.append(f"It should say {' or '.join(map(repr, case.says))}, but it {fault}.")
        mentioned = Lexicon([*case.never_says, *case.says]).held_by(reply.text)
        failures += [f"It says {text!r}, which it never should." for text in mentioned if text in case.never_says]
        if base is not None and base.text != reply.text:
            failures.append("It differs from the base model's reply.")
        return CaseResult(
            name=case.name,
            origin=case.origin,
            prompt=case.prompt,
            earlier=[{"role": role, "content": text} for role, text in case.earlier],
            says=list(case.says),
            never_says=list(case.never_says),
            unchanged=case.unchanged,
            reply=reply.text,
            base_reply=None if base is None else base.text,
            cut_off=reply.cut_off,
            failures=failures,
            passed=not failures,
        )
