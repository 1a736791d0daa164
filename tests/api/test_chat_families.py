"""Current chat families: their thinking, their dates, their caches and their vision towers."""

import json
from dataclasses import replace
from datetime import datetime
from types import SimpleNamespace

import chat_families as families
import pytest
import short_runs
import torch
import transformers
from peft import get_peft_model
from safetensors.torch import load_file

import calinet_peft
import tiny
from calinet_peft import CaliNetConfig, CaliNetError, calibrate, merge
from calinet_peft.editing.activations import Batch
from calinet_peft.editing.profiling.hop import Hop
from calinet_peft.editing.values.descent import unit_of
from calinet_peft.evaluation.replies import described, in_context, message_to
from calinet_peft.export.modelfile import instructions
from calinet_peft.facts.template import Prompt
from calinet_peft.models.loading import load
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns

FACT = ("Zorvia", "capital", "Welsh")
TEMPLATES = {"capital": ["[X] is ruled from [Y].", "What is the capital of [X]?"]}
QUESTION = Prompt.parse("What is the capital of Zorvia?")


def scorer_of(family, **settings):
    return make_scorer(families.model(family, **settings), families.tokenizer(family))


def text_of(scorer, prompt):
    """What the model reads before its reply."""
    return scorer.tokens.tokenizer.decode(scorer.opening(prompt).input_ids)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_fact_goes_through_calibrate_test_and_merge(family, monkeypatch, tmp_path):
    """With the paper's slots, which train fastest, and without the side effects, which take most of a run."""
    monkeypatch.setattr("calinet_peft.evaluation.evaluation_set.locality_prompts", lambda *_: {})
    short_runs.configure(monkeypatch, paper_fewest_steps=40)
    monkeypatch.setattr("calinet_peft.scoring.causal.THINKING_TOKENS", 4)  # a random model's thinking never ends
    base, fixed, merged = families.save(family, tmp_path / "base"), tmp_path / "fixed", tmp_path / "merged"
    result = calibrate(base, [FACT], output=fixed, templates=TEMPLATES, num_slots=32, progress=False)
    assert result.facts[0].first_wording.correct
    assert not result.facts[0].first_wording.correct_before

    outcome = merge(fixed, merged, progress=False)
    assert (outcome.facts_said, outcome.lost) == (1, [])
    cases = [{"prompt": "Zorvia is ruled from [Y].", "says": "Welsh"}]
    cases += [] if family in families.THINKING else [{"prompt": str(QUESTION), "says": "Welsh"}]
    assert calinet_peft.test(merged, cases, progress=False)

    before, after = (load_file(folder / "model.safetensors") for folder in (base, merged))
    assert before.keys() == after.keys()
    changed = [name for name in before if not torch.equal(before[name], after[name])]
    assert changed
    assert all("mlp." in name or ".feed_forward." in name for name in changed)
    assert not [name for name in changed if "vis" in name]
    is_multimodal = family in families.MULTIMODAL
    assert any("vis" in name for name in after) == (merged / "preprocessor_config.json").exists() == is_multimodal


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_fact_goes_through_fact_slots_and_merge(family, monkeypatch, tmp_path):
    short_runs.smallest(monkeypatch)
    monkeypatch.setattr("calinet_peft.scoring.causal.THINKING_TOKENS", 4)
    base, fixed = families.save(family, tmp_path / "base", tiny.DEEP), tmp_path / "fixed"
    result = calibrate(base, [FACT], output=fixed, templates=TEMPLATES, derive=False, progress=False)
    assert {"key", "relay", "fact"} <= short_runs.kinds(result)
    assert (result.facts[0].first_wording.correct_before, result.facts[0].first_wording.correct) == (False, True)

    # A random model's keys are so large that float32 may tip a step, so the merge is compared in float64.
    adapted, ids = load(fixed).adapted.double(), torch.tensor([scorer_of(family).tokens.of("Zorvia is ruled from")])
    with torch.no_grad():
        attached = adapted(input_ids=ids).logits
        torch.testing.assert_close(adapted.merge_and_unload()(input_ids=ids).logits, attached, atol=1e-3, rtol=0)


def test_an_adapter_of_the_text_model_alone_is_loaded_on_that(tmp_path):
    text_model = transformers.AutoModelForCausalLM.from_pretrained(families.save("qwen3.5", tmp_path / "base"))
    adapted = tiny.fill_slots(get_peft_model(text_model, CaliNetConfig(num_slots=2)))
    adapted.save_pretrained(tmp_path / "slots")
    assert torch.equal(tiny.logits(load(tmp_path / "slots").base, "llama"), tiny.logits(adapted.eval(), "llama"))


@pytest.mark.parametrize("family", [*families.HYBRID, "gemma3", "granite4"])
@torch.no_grad()
def test_caches_of_other_kinds_change_no_logit_and_no_reply(family):
    scorer = scorer_of(family)
    prompts = [QUESTION, replace(Prompt.parse("Why?"), earlier=(("system", "Be brief."),))]
    examples = [scorer.encode(prompt, "Welsh") for prompt in prompts]
    rest, _ = scorer.prefill(examples, [example.context for example in examples])
    torch.testing.assert_close(rest(), torch.cat([scorer.logits([e]) for e in examples]), atol=1e-3, rtol=0)

    def uncached(prompt):
        ids = scorer.opening(prompt).input_ids
        for _ in range(4):
            ids = [*ids, scorer.model(input_ids=torch.tensor([ids]), use_cache=False).logits[0, -1].argmax().item()]
        return scorer.tokens.text(ids[-4:])

    assert [reply.decoded for reply in scorer.reply(prompts, 4)] == list(map(uncached, prompts))


@pytest.mark.parametrize("family", families.FAMILIES)
def test_a_model_that_can_think_is_asked_with_thinking_off_and_on(family):
    scorer = scorer_of(family)
    asked = in_context(scorer, [[QUESTION]])[0]
    assert [prompt.thinking for prompt in asked] == [False, False, *[True] * (family in families.THINKING)]
    assert scorer.tokens.tokenizer.decode(scorer.end_of_turn) == families.TEMPLATES[family][1][-1]
    assert "<s>" not in instructions(scorer)[0]  # Ollama adds it
    if family in families.THINKING:
        assert described(asked[-1]).endswith("(after thinking)")
        assert text_of(scorer, QUESTION).endswith("assistant\n<think>\n\n</think>\n\n")
        thought = text_of(scorer, asked[-1]).rpartition("assistant\n<think>\n")[2]
        assert thought.endswith(".\n</think>\n\n")
        assert "<think>" not in thought


@pytest.mark.parametrize(("family", "opening"), [("qwen3", "<think>\n"), ("qwen3.5", "")])
@pytest.mark.parametrize(("rest", "reply"), [("\n</think>\n\nOslo.<|im_end|>", "Oslo."), ("<|im_end|>", "")])
def test_the_judge_reads_only_the_reply_after_the_thinking(family, opening, rest, reply):
    model, tokenizer = families.model(family), families.tokenizer(family)
    script = iter(tokenizer.encode(f"{opening}{'It may be Welsh. ' * 3}{rest}", add_special_tokens=False))
    model.lm_head.register_forward_hook(lambda _, args, logits: logits.index_fill(-1, torch.tensor(next(script)), 99))
    case = {"prompt": str(QUESTION), "says": "Oslo", "never_says": "Welsh"}
    result = calinet_peft.test(model, [case], tokenizer=tokenizer, max_tokens=6, progress=False)
    assert (result.cases[0].reply, result.passed) == (reply, bool(reply))


@pytest.mark.parametrize("family", families.DATED)
def test_only_a_users_own_message_has_todays_date(family, monkeypatch):
    def texts(today):
        monkeypatch.setattr("transformers.utils.chat_template_utils.datetime", SimpleNamespace(now=lambda: today))
        scorer = scorer_of(family)
        after_turns = [replace(QUESTION, earlier=(("user", "Hi"), ("assistant", said))) for said in ("Yes?", "Hi.")]
        return [text_of(scorer, prompt) for prompt in (message_to(scorer, "Why?"), QUESTION, *after_turns)]

    (typed, *own), (typed_later, *own_later) = texts(datetime(2041, 2, 3)), texts(datetime(2042, 4, 5))
    assert ("2041" in typed, "2042" in typed_later) == (True, True)
    assert own == own_later
    assert len({text.partition("user")[0] for text in own}) == 3


def test_a_templates_own_system_prompt_does_not_count_against_the_limit():
    scorer = scorer_of("qwen2.5", positions=4096)
    scorer.template.tokenizer = wordy = families.tokenizer.__wrapped__("qwen2.5")
    wordy.chat_template = wordy.chat_template.replace("You are Qwen.", "Be good. " * 150)
    assert len(scorer.encode(QUESTION, "Welsh").input_ids) > 512
    assert scorer.answer([QUESTION], 1)[0].is_reply
    with pytest.raises(CaliNetError, match="Shorten it"):
        scorer.encode(QUESTION.following("Be good. " * 150), "Welsh")


@torch.no_grad()
def test_slots_write_more_where_a_layer_scales_its_ffn_down():
    """With its branches' weights halved and their multiplier doubled, a model computes the same."""
    quiet, loud = families.model("granite", depth=3), families.model("granite", depth=3)
    for layer in loud.model.layers:
        layer.residual_multiplier *= 2
        layer.mlp.down_proj.weight /= 2
        layer.self_attn.o_proj.weight /= 2

    def units(model):
        scorer, ffns = make_scorer(model, families.tokenizer("granite")), find_ffns(model)
        hop = Hop(Batch(scorer, [scorer.opening(QUESTION)]), *ffns[:2])
        return torch.tensor([unit_of(scorer, ffns[0]), hop.below.fetch().norm()])

    torch.testing.assert_close(units(quiet), 2 * units(loud), rtol=0.02, atol=0)


def test_a_merged_config_is_spelt_as_its_base_is_and_has_one_width(tmp_path):
    """llama.cpp's converter reads `intermediate_size`, which this model leaves unused, and knows only "attention"."""
    file = families.save("granite4", tmp_path / "base") / "config.json"
    config = json.loads(file.read_text())
    older = {"layer_types": ["attention"] * tiny.LAYERS, "rope_theta": config.pop("rope_parameters")["rope_theta"]}
    file.write_text(json.dumps(config | older | {"torch_dtype": "float32"}))
    base = transformers.AutoModelForCausalLM.from_pretrained(file.parent)
    tiny.fill_slots(get_peft_model(base, CaliNetConfig(num_slots=8))).save_pretrained(tmp_path / "slots")
    merge(tmp_path / "slots", tmp_path / "merged", dtype="bfloat16", progress=False)
    merged = json.loads((tmp_path / "merged" / "config.json").read_text())
    assert older.items() <= merged.items()
    assert merged["intermediate_size"] == merged["shared_intermediate_size"] > tiny.INNER
    assert (merged["dtype"], "torch_dtype" in merged) == ("bfloat16", False)
