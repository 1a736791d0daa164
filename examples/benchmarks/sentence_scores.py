"""Compare the probes' sentence scores with those of minicons, for agreement and for speed.

pip install --no-deps minicons wonderwords  # its other needs are here already, or come with `pip install pandas`
python examples/benchmarks/sentence_scores.py BLIMP
"""

import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import typer
from common import machine
from minicons.scorer import IncrementalLMScorer, MaskedLMScorer

from calinet_peft.analysis.probes.items import Choice
from calinet_peft.analysis.probes.measuring import make_sentence_scorer
from calinet_peft.analysis.probes.reading import read_sets
from calinet_peft.models.loading import load
from calinet_peft.report.text import table

TOLERANCE = 1e-3


def main(
    data: Path,
    model: str = "google-bert/bert-base-cased",
    task: str = "blimp",
    limit: int = 1,
    batch_size: int = 16,
    seed: int = 1,
) -> None:
    """DATA holds BLiMP, or CATs with --task cats. LIMIT items are drawn from each subset. MODEL is masked or causal."""
    if task not in ("blimp", "cats"):
        raise SystemExit("Give --task blimp or --task cats: the other tasks score no whole sentences.")
    [drawn] = read_sets(task, data, limit, seed)
    questions = [question[:2] for item in drawn.items if isinstance(item, Choice) for question in item.questions]
    sentences = [text for _, texts in questions for text in texts]
    loaded = load(model, device="cpu")
    base, tokenizer = loaded.base, loaded.tokenizer
    if not hasattr(tokenizer, "batch_encode_plus"):  # minicons calls it, and transformers 5 has dropped it
        tokenizer.batch_encode_plus = tokenizer.__call__
    causal = base.can_generate()
    peer = (IncrementalLMScorer if causal else MaskedLMScorer)(base, "cpu", tokenizer=tokenizer)
    options = {"bos_token": not make_sentence_scorer(base, tokenizer).tokens.opening} if causal else {}

    def ours() -> list[float]:
        return [score for scores in make_sentence_scorer(base, tokenizer).scores(questions) for score in scores or ()]

    def theirs(order: list[int]) -> list[float]:
        found: dict[int, float] = {}
        for start in range(0, len(order), batch_size):
            batch = order[start : start + batch_size]
            found.update(zip(batch, peer.sequence_score([sentences[i] for i in batch], **options), strict=True))
        return [found[i] for i in range(len(order))]

    as_read = list(range(len(sentences)))
    by_length = sorted(as_read, key=lambda i: len(tokenizer(sentences[i]).input_ids))
    peer.sequence_score(sentences[:2], **options)  # the first pass pages the weights in
    own, own_time = timed(ours)
    rows, gaps = [("calinet-peft", f"{own_time:.1f}", "", "")], []
    for name, order in (("minicons", as_read), ("minicons, sorted by length for it", by_length)):
        scores, seconds = timed(lambda: theirs(order))  # noqa: B023 (it is called at once)
        gaps.append(max(abs(a - b) for a, b in zip(own, scores, strict=True)))
        rows.append((name, f"{seconds:.1f}", f"{seconds / own_time:.2f}", f"{gaps[-1]:.1e}"))

    print(f"{model}, {len(sentences)} sentences of {task}; minicons {version('minicons')} in batches of {batch_size}\n")
    print(table(("", "CPU seconds", "Times ours", "Largest difference"), rows, numbers=(1, 2, 3)))
    print(f"\n{machine()}")
    if max(gaps) > TOLERANCE:
        raise SystemExit(f"The scores differ by more than {TOLERANCE}.")


def timed(work: Callable[[], list[float]]) -> tuple[list[float], float]:
    start = time.process_time()
    return work(), time.process_time() - start


if __name__ == "__main__":
    typer.run(main)
