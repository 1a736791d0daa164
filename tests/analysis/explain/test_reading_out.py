"""Tokens by layer and by value, against the model's own forward pass."""

import pytest
import torch
from peft import LoraConfig, get_peft_model

import tiny
from calinet_peft import CaliNetConfig, explain
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring import make_scorer

PROMPT = "The capital of Zorvia is [Y]."


def explained(model, family, *facts, **options):
    return explain(model, *facts, tokenizer=tiny.tokenizer(family), progress=False, **options)


@torch.no_grad()
def real_output(model, family, trace, asked_like=None):
    """The model's probabilities where its answer starts."""
    scorer, prompt = make_scorer(asked_like or model, tiny.tokenizer(family)), Prompt.parse(trace.prompt)
    example = scorer.encode(prompt, trace.answer) if trace.answer else scorer.opening(prompt)
    decoder = {"decoder_input_ids": torch.tensor([example.decoder_ids])} if example.decoder_ids else {}
    logits = model(input_ids=torch.tensor([example.input_ids]), **decoder).logits
    return logits[0, example.start + example.answer.start].float().softmax(0)


def count_hooks(model):
    return sum(len(module._forward_hooks) + len(module._forward_pre_hooks) for module in model.modules())


def assert_is_top(tokens, probabilities):
    best, ids = probabilities.topk(len(tokens))
    assert [token.id for token in tokens] == ids.tolist()
    assert [token.probability for token in tokens] == pytest.approx(best.tolist(), rel=1e-3)


@pytest.mark.parametrize("family", [*tiny.FAMILIES, tiny.CHAT])
def test_the_last_row_is_the_real_output_and_the_model_is_left_alone(family):
    model = tiny.fill_slots(get_peft_model(tiny.model(family), CaliNetConfig(num_slots=4)))
    prompt = "What is the capital of Zorvia?" if family == tiny.CHAT else PROMPT
    hooks = count_hooks(model)
    trace = explained(model, family, tiny.FACTS, prompt=prompt, values=["0:1"]).trace
    assert count_hooks(model) == hooks

    first, *_, last = trace.layers
    assert len(trace.layers) == (model.config.num_hidden_layers if family == "albert" else tiny.LAYERS)
    assert first.before == first.after
    assert last.before != last.after
    assert_is_top(last.after, real_output(model.get_base_model(), family, trace))
    assert_is_top(last.before, real_output(tiny.model(family), family, trace, model.get_base_model()))
    tiny.assert_untouched(model.unload(), family)


@pytest.mark.parametrize(
    ("family", "path"), [("gpt2", "transformer.h"), ("bert", "bert.encoder.layer"), ("t5", "decoder.block")]
)
def test_an_earlier_row_is_the_output_of_a_model_that_ends_there(family, path):
    model = tiny.model(family)
    trace = explained(model, family, prompt=PROMPT).trace
    assert trace.base_answer is None
    assert trace.layers[0].before is None

    model.get_submodule(path)[1].register_forward_hook(
        lambda _, args, output: args[0] if isinstance(output, torch.Tensor) else (args[0], *output[1:])
    )
    assert_is_top(trace.layers[0].after, real_output(model, family, trace))


@pytest.mark.parametrize("family", ["bart", "bert", "llama"])
def test_half_precision_reads_the_same_first_tokens(family):
    def first_tokens(dtype):
        model = tiny.fill_slots(get_peft_model(tiny.model(family).to(dtype), CaliNetConfig(num_slots=2, layers=0)))
        result = explained(model, family, tiny.FACTS, prompt=PROMPT, values="0:3")
        return [value.tokens for value in result.values]

    for full, half in zip(first_tokens(torch.float32), first_tokens(torch.bfloat16), strict=True):
        assert full[0] in half[:3]


def test_another_kind_of_adapter_is_traced_too():
    torch.manual_seed(0)
    model = get_peft_model(tiny.model("llama"), LoraConfig(target_modules=["down_proj"], init_lora_weights=False))
    result = explained(model, "llama", prompt=PROMPT)
    assert result.values == []
    assert_is_top(result.trace.layers[-1].after, real_output(model.get_base_model(), "llama", result.trace))
    assert_is_top(result.trace.layers[-1].before, real_output(tiny.model("llama"), "llama", result.trace))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_top_tokens_are_those_that_a_value_drives_the_model_to(family):
    model = tiny.model(family)
    _, down = tiny.projections(model, family)
    value = down.weight[7] if family == "gpt2" else down.weight[:, 7]

    def driven(strength):
        with down.register_forward_hook(lambda _, args, output: output + strength * value):
            return tiny.logits(model, family)[0, -1]

    words = tiny.tokenizer(family)
    expected = [words.decode([i]).strip(" ") for i in (driven(1e6) - driven(-1e6)).topk(5).indices.tolist()]

    adapted = get_peft_model(model, CaliNetConfig(num_slots=2))
    next(p for name, p in adapted.named_parameters() if "calinet_value" in name).data[:, 1] = value * 0.01
    zero, slot, original = explained(adapted, family, values="-1:7", top=5).values
    assert zero.tokens == []
    assert slot.tokens == original.tokens
    readable = [(found, text) for found, text in zip(slot.tokens, expected, strict=True) if text.strip("\ufffd")]
    assert readable
    assert all(found == text for found, text in readable)
    assert (original.kind, original.layer, original.indices) == ("original", 1, [7])


@pytest.mark.parametrize("family", ["flan-t5", "bart"])
def test_an_encoders_value_is_read_as_the_nearest_input_token(family):
    model = get_peft_model(tiny.model(family), CaliNetConfig(num_slots=1, stack="encoder"))
    (token,) = tiny.tokenizer(family)(" capital", add_special_tokens=False).input_ids
    values = next(p for name, p in model.named_parameters() if "calinet_value" in name)
    values.data[:, 0] = model.get_input_embeddings().weight[token]
    result = explained(model, family)
    assert (result.values[0].stack, result.values[0].tokens[0]) == ("encoder", "capital")
    assert "nearest input embeddings" in " ".join(str(result).split())
