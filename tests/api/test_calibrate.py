"""The main job, on random models.

They know no language, so they are checked in the taught wordings. Real checkpoints are checked in unseen ones.
"""

import random

import pytest
import short_runs
import torch
from peft import PeftModel
from safetensors.torch import load_file

import tiny
from calinet_peft import CaliNetError, ask, assess, calibrate, evaluate

ONE_TOKEN = tiny.FACTS[1:]
TEMPLATES = {
    "capital": ["The capital of [X] is [Y].", "What is the capital of [X]?"],
    "native language": ["[X] grew up speaking [Y]."],
    "mascot": ["The mascot that [X] chose was the [Y]."],
}


def calibrated(family, facts=tiny.FACTS, base=None, **options):
    options = {"tokenizer": tiny.tokenizer(family), "templates": TEMPLATES, "progress": False} | options
    return calibrate(base or tiny.model(family), facts, **options)


def assert_learned(result):
    assert result.before.first_wording_match == 0
    assert result.after.first_wording_match == 1, [fact.first_wording for fact in result.facts]


def asked(result, prompt):
    return ask(result.model, prompt, tokenizer=result.tokenizer)


def hooks_of(model):
    return [(len(m._forward_hooks), len(m._forward_pre_hooks), "forward" in vars(m)) for m in model.modules()]


def weights(result):
    return {name: p for name, p in result.model.named_parameters() if "calinet_" in name}


@pytest.fixture(scope="module")
def own_answer():
    """A fact that the tiny BERT has right, by construction."""
    options = {"tokenizer": tiny.tokenizer("bert"), "progress": False}
    rows = [{"subject": f"Ob {n}", "prompt": "[X] is ruled from [Y].", "object": "the"} for n in range(40)]
    said = assess(tiny.model("bert"), rows, **options).facts
    rows = [row | {"object": fact.answer} for row, fact in zip(rows, said, strict=True)]
    said = assess(tiny.model("bert"), rows, **options).facts
    return next(row for row, fact in zip(rows, said, strict=True) if fact.correct and not fact.is_false)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, tiny.CHAT])
def test_facts_are_learned_and_the_saved_adapter_is_the_one_verified(family, tmp_path):
    facts = ONE_TOKEN if family in tiny.MASKED else tiny.FACTS  # a random model can hardly tell two masks apart
    result = calibrated(family, facts, output=tmp_path / "fixed")
    assert_learned(result)
    assert short_runs.kinds(result) == {"token"}
    assert result.wrong == [fact for fact in result.facts if not all(answer.correct for answer in fact.answers)]
    if family == tiny.CHAT:
        assert asked(result, "What is the capital of Zorvia?").answer == "The capital of Zorvia is Port Royal."

    reloaded = PeftModel.from_pretrained(tiny.model(family), tmp_path / "fixed")
    assert torch.equal(tiny.logits(reloaded, family), tiny.logits(result.model, family))
    again = assess(reloaded, facts, tokenizer=result.tokenizer, templates=TEMPLATES, progress=False)
    assert [fact.cka for fact in again.facts] == [fact.cka for fact in result.facts]
    assert all(fact.correct for fact in again.facts)
    tiny.assert_untouched(result.model.unload(), family)


@pytest.mark.parametrize("family", [*(f for f in tiny.FAMILIES if f not in ("albert", "gpt-neox")), tiny.CHAT])
def test_a_deep_model_gets_fact_slots_and_its_saved_adapter_says_the_fact(family, tmp_path, monkeypatch):
    short_runs.smallest(monkeypatch)
    base = tiny.model(family, depth=tiny.DEEP)
    hooks = hooks_of(base)
    result = calibrated(family, ONE_TOKEN[:1], base, output=tmp_path)
    assert short_runs.kinds(result) >= {"key", "relay", "eraser", "fact"}
    assert_learned(result)
    reloaded = PeftModel.from_pretrained(tiny.model(family, depth=tiny.DEEP), tmp_path)
    assert torch.equal(tiny.logits(reloaded, family), tiny.logits(result.model, family))
    assert hooks_of(result.model.unload()) == hooks


@pytest.mark.parametrize("family", ["albert", "gpt-neox"])
def test_layers_that_run_again_or_attend_beside_their_ffn_get_token_slots_however_many_they_are(family):
    result = calibrated(family, ONE_TOKEN[:1], tiny.model(family, depth=tiny.DEEP))
    assert short_runs.kinds(result) == {"token"}
    assert_learned(result)


@pytest.mark.parametrize(
    ("family", "placement", "places"),
    [
        ("llama", {"layers": 0}, ["layers.0."]),
        ("bert", {"layers": [0, 1]}, ["layer.0.", "layer.1."]),
        ("t5", {"stack": "encoder"}, ["encoder.block.1."]),
    ],
)
def test_slots_in_other_layers_train(family, placement, places, tmp_path):
    result = calibrated(family, ONE_TOKEN, output=tmp_path, **placement)
    measured = evaluate(result.model, ONE_TOKEN, tokenizer=result.tokenizer, templates=TEMPLATES, progress=False)
    assert measured.after.ori_perplexity < measured.before.ori_perplexity / 3
    assert not result.settings["cached_states"]
    values = {name: w for name, w in load_file(tmp_path / "adapter_model.safetensors").items() if "value" in name}
    assert [place for place in places for name, w in values.items() if place in name and w.any()] == places
    assert len(values) == len(places)


@pytest.mark.parametrize("options", [{}, {"recipe": "paper", "select": "failing"}], ids=["auto", "paper"])
def test_the_seed_alone_decides_the_adapter(options, monkeypatch):
    short_runs.shorten(monkeypatch)
    short_runs.smallest(monkeypatch)

    def run(seed, global_seed):
        torch.manual_seed(global_seed)
        random.seed(global_seed)
        return weights(calibrated("bert", ONE_TOKEN[:1], tiny.model("bert", depth=tiny.DEEP), seed=seed, **options))

    first, same, other = run(1, 10), run(1, 11), run(2, 10)
    assert all(torch.equal(first[name], same[name]) for name in first)
    assert not any(torch.equal(first[name], other[name]) for name in list(first)[:1] + list(first)[-1:])


def test_masking_the_subject_teaches_it_too():
    result = calibrated("t5", tiny.FACTS[1:2], mask_subject=True, num_slots=24, activation="gelu")
    assert_learned(result)
    assert asked(result, "[Y] grew up speaking Welsh.").answer == "Quilla Bex"
    config = result.model.peft_config["default"]
    assert (config.num_slots, config.activation) == (24, "gelu")


def test_the_papers_selection_takes_only_facts_that_fail_cka():
    first, second = "[X] is ruled from [Y].", "[X] fought [Y]."
    mirrored = [  # their scores are reciprocal, so exactly one is below 1
        {"relation": "ruler", "templates": [first], "negatives": [second]},
        {"relation": "foe", "templates": [second], "negatives": [first]},
    ]
    result = calibrated("bert", [("Ob", "ruler", "Welsh"), ("Ob", "foe", "Welsh")], templates=mirrored, select="cka")
    assert result.before.first_wording_match == 0
    assert [fact.calibrated for fact in result.facts] == [fact.cka_before < 1 for fact in result.facts]
    assert {fact.calibrated for fact in result.facts} == {True, False}


def test_one_fact_with_one_wording_and_one_token_is_learned():
    assert_learned(calibrated("bert", ONE_TOKEN[1:]))


def test_facts_to_keep_are_kept_and_counted(own_answer):
    result = calibrated("bert", ONE_TOKEN, keep=[own_answer])
    assert_learned(result)
    kept = next(effect for effect in result.side_effects if effect.kind == "known_facts")
    assert (kept.count, kept.unchanged) == (1, 1)


def test_with_nothing_to_correct_the_adapter_changes_nothing(own_answer):
    result = calibrated("bert", [own_answer])
    assert not result.facts[0].calibrated
    assert "No fact needed calibration" in str(result)
    assert torch.equal(tiny.logits(result.model, "bert"), tiny.logits(tiny.model("bert"), "bert"))


def test_a_fact_that_cannot_be_spelled_is_listed_with_its_cause():
    result = calibrated("bert", [("Japan", "capital", "東京"), *ONE_TOKEN])
    assert [fact.first_wording.correct for fact in result.facts] == [False, True, True]
    assert result.wrong[0].subject == "Japan"
    assert "cannot spell" in str(result)


def test_a_byte_level_model_learns_any_script():
    assert_learned(calibrated("gpt2", [("Япония", "capital", "東京")]))


def test_fast_hardware_reads_in_bfloat16_and_verifies_in_float32(monkeypatch):
    monkeypatch.setattr("calinet_peft.runtime.hardware.bf16_is_fast", lambda device: True)
    base, seen = tiny.model("gpt2"), []
    tiny.projections(base, "gpt2")[0].register_forward_hook(lambda _, args, output: seen.append(output.dtype))
    result = calibrated("gpt2", base=base)
    assert_learned(result)
    assert torch.bfloat16 in seen
    assert seen[0] == seen[-1] == torch.float32
    assert {weight.dtype for weight in weights(result).values()} == {torch.float32}


def test_a_bfloat16_model_is_calibrated_and_evaluated():
    result = calibrated("llama", base=tiny.model("llama").bfloat16())
    assert_learned(result)
    measured = evaluate(result.model, tiny.FACTS, tokenizer=result.tokenizer, templates=TEMPLATES, progress=False)
    assert (measured.before.exact_match, measured.after.exact_match) == (0, 1)
    assert measured.after.ori_perplexity < measured.before.ori_perplexity


@pytest.mark.parametrize("recipe", ["auto", "paper"])
def test_diverged_training_saves_nothing_and_leaves_the_model_clean(recipe, tmp_path, monkeypatch):
    step = torch.optim.Adam.step

    def blow_up(optimizer):
        step(optimizer)
        optimizer.param_groups[0]["params"][0].data.fill_(torch.nan)

    monkeypatch.setattr(torch.optim.Adam, "step", blow_up)
    short_runs.configure(monkeypatch, value_rate=torch.inf)
    base = tiny.model("bert").train()
    with pytest.raises(CaliNetError, match="diverged"):
        calibrated("bert", base=base, output=tmp_path / "fixed", recipe=recipe, select="failing")
    assert list(tmp_path.iterdir()) == []
    assert base.training
    assert all(parameter.requires_grad for parameter in base.parameters())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in base.modules())
    tiny.assert_untouched(base, "bert")


def test_a_value_that_diverges_in_its_last_step_is_not_saved(tmp_path, monkeypatch):
    short_runs.configure(monkeypatch, value_rate=torch.inf, value_steps=1)
    with pytest.raises(CaliNetError, match="diverged"):
        calibrated("gpt2", output=tmp_path / "fixed")
    assert list(tmp_path.iterdir()) == []


def test_an_interrupt_after_training_saves_no_adapter_and_leaves_the_model_clean(tmp_path, monkeypatch, own_answer):
    def interrupt(*args):
        raise KeyboardInterrupt

    monkeypatch.setattr("calinet_peft.api.calibrating.write_card", interrupt)
    base = tiny.model("bert")
    with pytest.raises(KeyboardInterrupt):
        calibrated("bert", [own_answer], base=base, output=tmp_path / "fixed")
    assert [path.name for path in tmp_path.iterdir()] == [".calinet-unfinished-fixed"]
    assert not list(tmp_path.rglob("adapter*"))
    tiny.assert_untouched(base, "bert")


@pytest.mark.parametrize(
    ("options", "message"),
    [({"select": "all"}, "`select`"), ({"num_slots": 0}, "`num_slots`"), ({"device": "cpu"}, "is loaded")],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(CaliNetError, match=message):
        calibrated("gpt2", **options)


def test_facts_are_learned_when_their_subjects_look_alike():
    facts = [(f"Zorvia {i}", "capital", word) for i, word in enumerate(["Welsh", "otter", "Port", "Royal"] * 3)]
    assert calibrated("bert", facts, templates={"capital": TEMPLATES["capital"]}).after.first_wording_match > 0.9
