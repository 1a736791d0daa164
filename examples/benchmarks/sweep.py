"""Try a tiny random model of every family that transformers lists as a seq2seq or masked language model.

    python examples/benchmarks/sweep.py

Models that write text from audio are left out. Any other that cannot be built or run counts as a failure.
"""

import argparse
import copy
import logging
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from peft import PeftModel, get_peft_model
from sweep_models import CLASSES, SEQ2SEQ, is_for_speech, tiny_model, tokenizer
from torch import Tensor, nn

from calinet_peft import CaliNetConfig, CaliNetError, calibrate
from calinet_peft.editing.slots import adding
from calinet_peft.tuner.ffn import find_ffns

TOLERANCE = 1e-4
FACT = {"subject": "Zorvia", "prompt": "The capital of [X] is [Y].", "object": "city"}


def logits(model: Any) -> Tensor:
    ids = torch.randint(10, 200, (2, 12), generator=torch.Generator().manual_seed(1))
    return model(input_ids=ids, **({"decoder_input_ids": ids[:, :5]} if model.config.is_encoder_decoder else {})).logits


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def gap(found: Tensor, expected: Tensor) -> float:
    return ((found - expected).abs().max() / expected.abs().max()).item()


def with_slots(family: str, filled: bool = True) -> PeftModel:
    """Slots beside every FFN."""
    base = tiny_model(family)
    get_peft_model(copy.deepcopy(base), CaliNetConfig())  # a family that is refused by default fails here
    config = CaliNetConfig(num_slots=4, target_modules=[ffn.name for ffn in find_ffns(base)])
    model = get_peft_model(base, config).eval()
    for parameter in model.parameters() if filled else ():
        if parameter.requires_grad:
            nn.init.normal_(parameter, std=0.3)
    return model


def check_tuner(family: str) -> None:
    """A fresh adapter changes nothing; slots add to the FFN's output; they get gradients, reload and unload."""
    plain = tiny_model(family).requires_grad_(False)
    base, fresh = logits(plain), with_slots(family, filled=False).requires_grad_(False)
    require(torch.equal(logits(fresh), base), "a fresh adapter changes the logits")

    model = with_slots(family)
    found = logits(model)
    with ExitStack() as hooks:
        for ffn in find_ffns(plain):
            hooks.enter_context(adding(ffn, model.get_base_model().get_submodule(ffn.name).delta))
        require(gap(found, logits(plain)) < TOLERANCE, "slots do not add to the FFN's output")
    require(gap(found, base) > 100 * TOLERANCE, "slots have no effect")

    logits(model.train()).square().mean().backward()
    trained = {name for name, p in model.named_parameters() if p.grad is not None and p.grad.any()}
    require(trained == {name for name, _ in model.named_parameters() if "calinet_" in name}, "gradients miss slots")

    with TemporaryDirectory() as folder:
        model.save_pretrained(folder, save_embedding_layers=False)
        reloaded = PeftModel.from_pretrained(tiny_model(family), folder)
    require(gap(logits(reloaded), found) < TOLERANCE, "the adapter reloads to other logits")
    require(torch.equal(logits(model.unload().eval()), base), "unloading does not give the base model back")


@torch.no_grad()
def check_merge(family: str) -> None:
    """Plain transformers loads the merged checkpoint, and gives the adapter's logits."""
    model = with_slots(family)
    expected = logits(model)
    merged = model.merge_and_unload()
    with TemporaryDirectory() as folder:
        merged.save_pretrained(folder)
        require(gap(logits(type(merged).from_pretrained(folder)), expected) < TOLERANCE, "the logits differ")


def check_calibrate(family: str) -> None:
    """With every default, the saved adapter says a fact that the model did not."""
    result = calibrate(tiny_model(family), [FACT], tokenizer=tokenizer(masks=family not in SEQ2SEQ), progress=False)
    trial = result.facts[0].first_wording
    require(trial.correct and not trial.correct_before, "the fact was not learned")


CHECKS = {"tuner": check_tuner, "merge": check_merge, "calibrate": check_calibrate}


def outcome(check: Callable[[], None]) -> str:
    try:
        check()
    except CaliNetError as error:
        return f"refused: {error}"
    except Exception as error:
        return f"FAILED: {type(error).__name__}: {error}".partition("\n")[0]
    return ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--families", nargs="+", choices=CLASSES, default=CLASSES, metavar="MODEL_TYPE")
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=["tuner", "merge"])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.disable_progress_bar()

    speech = [family for family in args.families if is_for_speech(family)]
    families = [family for family in args.families if family not in speech]
    passed = dict.fromkeys(args.checks, 0)
    for family in families:
        outcomes = {name: outcome(partial(CHECKS[name], family)) for name in args.checks}
        print(f"{family:24}", *(f"{name} {'no ' if problem else 'yes'} " for name, problem in outcomes.items()))
        for problem in dict.fromkeys(filter(None, outcomes.values())):
            print(f"    {problem}", flush=True)
        passed = {name: count + (not outcomes[name]) for name, count in passed.items()}
    print(f"\ntransformers {transformers.__version__}. Left out, {len(speech)} for speech: {', '.join(speech)}")
    for name, count in passed.items():
        print(f"{name}: {count} of {len(families)}, {count / max(1, len(families)):.0%}")


if __name__ == "__main__":
    main()
