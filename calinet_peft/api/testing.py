"""`test`: the user's own regression suite."""

from contextlib import ExitStack
from typing import Any

from calinet_peft.errors import CaliNetError, counted
from calinet_peft.evaluation.replies import WHOLE_REPLY
from calinet_peft.evaluation.suite import Suite
from calinet_peft.facts.readers.cases import Case, CaseSource, read_cases
from calinet_peft.models.endpoints import base_address, check_apart, connect
from calinet_peft.models.environment import served_by, settings_of
from calinet_peft.models.loading import Loaded, load
from calinet_peft.report.testing import TestRun
from calinet_peft.runtime.progress import showing_progress
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.answer import Answer


def test(
    model: Any,
    cases: CaseSource,
    *,
    base: Any = None,
    tokenizer: Any = None,
    max_tokens: int = WHOLE_REPLY,
    sheet: str | None = None,
    split: str | None = None,
    endpoint: str | None = None,
    base_endpoint: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    progress: bool = True,
) -> TestRun:
    """Run your own tests on a model, an adapter or a merged folder. The result is true if all of them pass.

    Args:
        cases: A table's path or its rows. A row has a `prompt` or `messages`, with `says`, `never_says` or
            `unchanged`, and perhaps `system` and `name`.
        base: The model that `unchanged` compares with. By default, `model` without its adapter.
        max_tokens: The longest chat reply to allow for.
        sheet, split: As in `read_facts`.
        endpoint: The address of an OpenAI-compatible server, which then gets the prompts. `model` and `base` are its
            names for the models.
        base_endpoint: That of another server, which has `base`.

    The other arguments are those of `assess`.
    """
    if max_tokens < 1:
        raise CaliNetError(f"`max_tokens` is {max_tokens}. Give 1 or more.")
    rows = read_cases(cases, sheet, split)
    compared, address = [case for case in rows if case.unchanged], base_address(base, endpoint, base_endpoint)
    if endpoint is not None and address is not None:
        if compared and base is None:
            raise _no_base(compared[0], "a served model")
        with ExitStack() as servers, showing_progress(progress):
            server = servers.enter_context(connect(model, endpoint, tokenizer=tokenizer, device=device, dtype=dtype))
            suite, replies, told = Suite(rows, server, max_tokens), dict[Case, Answer](), {}
            if compared:
                check_apart(server, served_base := servers.enter_context(connect(base, address)))
                replies = Suite(compared, served_base, max_tokens).replies(unchanged=True)
                told = {"base": served_base.name, "base_endpoint": served_base.url}
            return _result(suite, replies, server.name, told | served_by(server))
    loaded = load(model, tokenizer, device, dtype)
    if compared and base is None and loaded.adapted is None:
        raise _no_base(compared[0], loaded.name)
    with showing_progress(progress), loaded.at_rest():
        suite = Suite(rows, make_scorer(loaded.base, loaded.tokenizer), max_tokens)
        if base is None or not compared:
            return run_suite(suite, loaded)
        other = load(base, tokenizer, device, dtype)
        with other.at_rest():
            replies = Suite(compared, make_scorer(other.base, other.tokenizer), max_tokens).replies(unchanged=True)
        return run_suite(suite, loaded, replies, base=other.adapter_name or other.name)


test.__test__ = False  # type: ignore[attr-defined]  # or pytest would collect it wherever it is imported


def run_suite(suite: Suite, loaded: Loaded, base_replies: dict[Case, Answer] | None = None, **told: str) -> TestRun:
    """Without `base_replies`, those are the model's own with its adapter off. `told` joins the settings."""
    if base_replies is None:
        with loaded.without_adapter():
            base_replies = suite.replies(unchanged=True)
    return _result(suite, base_replies, loaded.name, settings_of(loaded, **told))


def _no_base(case: Case, name: str) -> CaliNetError:
    return CaliNetError(
        f"{case.origin}: unchanged compares with a base model, and {name} has no adapter to switch off. Name the model "
        "that it was made from with --base."
    )


def _result(suite: Suite, base_replies: dict[Case, Answer], name: str, settings: dict[str, Any]) -> TestRun:
    results, notes = suite.run(base_replies), []
    if count := sum(result.cut_off for result in results):
        notes.append(
            f"In {counted(count, 'test')} the reply had not ended after {suite.max_tokens:,} tokens or when the "
            "context was full, and only that much was checked. `calinet test --max-tokens` allows for more."
        )
    passed = all(result.passed for result in results)
    return TestRun(name, passed, results, {"max_tokens": suite.max_tokens} | settings, notes)
