"""What users do with a LoRA, done with slots."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn

import tiny
from calinet_peft import CaliNetConfig, CaliNetError

FORMS = ("t5", "bart", "bert", "gpt2")  # each way of attaching, and each kind of model
TASKS = {"t5": "SEQ_2_SEQ_LM", "bart": "SEQ_2_SEQ_LM", "gpt2": "CAUSAL_LM"}
ATTENTION = {"t5": ["q"], "bart": ["q_proj"], "bert": ["query"], "gpt2": ["c_attn"]}

pytestmark = pytest.mark.filterwarnings("ignore:.*(second time|Already found|fan_in_fan_out)")


def adapted(base, seed=0, **options):
    return tiny.fill_slots(get_peft_model(base, CaliNetConfig(num_slots=8, layers=[0, 1], **options)), seed=seed).eval()


@pytest.fixture
def base_of(model_folder):
    return lambda family, **options: type(tiny.model(family)).from_pretrained(model_folder(family), **options)


@pytest.fixture
def saved(base_of, tmp_path):
    """Save an adapter, and return its folder and its model."""

    def save(family, seed=0):
        model = adapted(base_of(family), seed, task_type=TASKS.get(family))
        model.save_pretrained(tmp_path / f"slots-{seed}")
        return str(tmp_path / f"slots-{seed}"), model

    return save


def assert_alike(found, expected, family):
    torch.testing.assert_close(tiny.logits(found, family), tiny.logits(expected, family), rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FORMS)
def test_every_loader_gives_the_same_model(family, saved, base_of):
    folder, model = saved(family)
    auto = {"bert": peft.AutoPeftModel, "gpt2": peft.AutoPeftModelForCausalLM}.get(
        family, peft.AutoPeftModelForSeq2SeqLM
    )
    inside = base_of(family)
    inside.load_adapter(folder)
    for loaded in (
        inside,
        auto.from_pretrained(folder),
        type(inside).from_pretrained(folder),
        PeftModel.from_pretrained(base_of(family), folder, low_cpu_mem_usage=True),
        pickle.loads(pickle.dumps(model)),
    ):
        assert torch.equal(tiny.logits(loaded, family), tiny.logits(model, family))
    assert_alike(auto.from_pretrained(folder).merge_and_unload(), model, family)


@pytest.mark.parametrize("family", FORMS)
def test_transformers_sets_disables_and_deletes_adapters(family, saved, base_of):
    (first, one), (second, two), model = saved(family), saved(family, seed=1), base_of(family)
    model.load_adapter(first, "one")
    model.load_adapter(second, "two")
    for name, expected in (("one", one), ("two", two)):
        model.set_adapter(name)
        assert_alike(model, expected, family)

    model.set_adapter(["one", "two"])
    two.load_adapter(first, "one")
    two.base_model.set_adapter(["default", "one"])
    assert_alike(model, two, family)
    assert not torch.allclose(tiny.logits(model, family), tiny.logits(one, family), atol=0.01)

    model.disable_adapters()
    assert torch.equal(tiny.logits(model, family), tiny.logits(tiny.model(family), family))
    model.enable_adapters()
    model.delete_adapter("two")
    assert_alike(model, one, family)
    assert not [name for name, _ in model.named_modules() if "two" in name]
    model.delete_adapter("one")
    assert torch.equal(tiny.logits(model, family), tiny.logits(tiny.model(family), family))


def test_active_adapters_add_up():
    model, hidden = adapted(tiny.model("llama")), torch.randn(3, tiny.WIDTH)
    model.add_adapter("other", CaliNetConfig(num_slots=3))
    ffn, outputs = tiny.fill_slots(model, "other", seed=1).get_base_model().model.layers[1].mlp, []
    for names in ([], ["default"], ["other"], ["default", "other"]):
        model.base_model.set_adapter(names)
        outputs.append(ffn(hidden))
    none, first, second, both = outputs
    torch.testing.assert_close(both - none, (first - none) + (second - none), rtol=0, atol=1e-4)


def test_a_batch_that_mixes_adapters_is_refused():
    with pytest.raises(CaliNetError, match="cannot mix"):
        adapted(tiny.model("gpt2"))(**tiny.inputs("gpt2"), adapter_names=["default", "__base__"])


@pytest.mark.parametrize(
    ("family", "task", "text", "options"),
    [
        ("bert", "fill-mask", "The capital is [MASK].", {}),
        ("gpt2", "text-generation", "The capital is", {"max_new_tokens": 5, "do_sample": False}),
    ],
)
def test_pipelines(family, task, text, options, saved, base_of, model_folder):
    def say(model):
        said = transformers.pipeline(task, model, tokenizer=str(model_folder(family)), device="cpu")(text, **options)
        return [each.get("generated_text") or each["sequence"] for each in said]

    folder, model = saved(family)
    assert say(folder) == say(model) == say(model.merge_and_unload()) != say(base_of(family))


@pytest.fixture
def lora(base_of, tmp_path):
    """Save a LoRA, and return its folder and the base model with it merged."""

    def save(family, targets):
        model = get_peft_model(base_of(family), LoraConfig(target_modules=targets, init_lora_weights=False))
        model.save_pretrained(tmp_path / "lora")
        return str(tmp_path / "lora"), model.merge_and_unload()

    return save


@pytest.mark.parametrize("family", FORMS)
@pytest.mark.parametrize("lora_first", [True, False])
def test_beside_a_lora(family, lora_first, lora, saved, base_of):
    style, tuned = lora(family, "all-linear" if lora_first else ATTENTION[family])
    (facts, alone), model = saved(family), base_of(family)
    for name, folder in [("style", style), ("facts", facts)][:: 1 if lora_first else -1]:
        model.load_adapter(folder, name)
    for names, expected in (("style", tuned), ("facts", alone), (["style", "facts"], adapted(copy.deepcopy(tuned)))):
        model.set_adapter(names)
        assert_alike(model, expected, family)


LATER = {
    "load_adapter": lambda model, folder: model.load_adapter(folder, "later"),
    "PeftModel": lambda model, folder: PeftModel.from_pretrained(model, folder, "later"),
    "all-linear": lambda model, _: get_peft_model(model, LoraConfig(target_modules="all-linear"), "later"),
    "default targets": lambda model, _: model.add_adapter(peft.IA3Config(), "later"),
}


@pytest.mark.parametrize("family", FORMS)
@pytest.mark.parametrize("between", [False, True], ids=["after slots", "after a LoRA and slots"])
def test_a_later_adapter_that_would_miss_an_ffn_is_refused_and_changes_nothing(family, between, lora, saved, base_of):
    style, model = lora(family, "all-linear")[0], base_of(family)
    if between:
        model.load_adapter(style, "style")
    model.load_adapter(saved(family)[0], "facts")
    before, expected = (repr(model), dict(model.peft_config)), tiny.logits(model, family)
    for add in LATER.values():
        with pytest.raises(CaliNetError, match=r"cannot reach.*Load this adapter onto the base model first"):
            add(model, style)
        assert (repr(model), model.peft_config) == before
    assert torch.equal(tiny.logits(model, family), expected)


@pytest.mark.parametrize(
    "options",
    [{"modules_to_save": ["up_proj"]}, {"target_parameters": ["mlp.up_proj.weight"]}],
    ids=["saved", "parameter"],
)
def test_a_later_lora_that_names_a_part_of_an_ffn_in_another_way_is_refused(options):
    with pytest.raises(CaliNetError, match=r"acts on model\.layers\.0\.mlp\.up_proj"):
        get_peft_model(adapted(tiny.model("llama")).get_base_model(), LoraConfig(**options), "style")


@pytest.mark.parametrize("family", ["bart", "gpt2"])
def test_a_lora_reaches_an_ffn_whose_slots_were_deleted(family, lora, saved, base_of):
    (style, tuned), model = lora(family, "all-linear"), base_of(family)
    model.load_adapter(saved(family)[0], "facts")
    model.delete_adapter("facts")
    model.load_adapter(style)
    assert_alike(model, tuned, family)


@pytest.mark.parametrize("family", FORMS)
def test_a_lora_under_slots_saves_and_loads_as_it_does_alone(family, lora, saved, base_of, tmp_path):
    style, tuned = lora(family, "all-linear")
    model = PeftModel.from_pretrained(base_of(family), style)
    model.get_base_model().load_adapter(saved(family)[0], "facts")
    model.save_pretrained(tmp_path / "again", selected_adapters=["default"])
    assert_alike(PeftModel.from_pretrained(base_of(family), tmp_path / "again"), tuned, family)
    assert not model.load_adapter(tmp_path / "again", "default", strict_adapter_check="error").missing_keys


@pytest.mark.parametrize("family", ["bart", "gpt2"])
def test_saving_unloading_and_merging_leave_a_lora_alone(family, lora, saved, base_of, tmp_path):
    (style, tuned), (facts, _) = lora(family, ATTENTION[family]), saved(family)
    with_lora = PeftModel.from_pretrained(base_of(family), style, "style").get_base_model()
    model = PeftModel.from_pretrained(with_lora, facts)
    model.save_pretrained(tmp_path / "again", selected_adapters=["default"])
    assert all("calinet_" in name for name in load_file(tmp_path / "again" / "adapter_model.safetensors"))

    for plain, expected in (
        (copy.deepcopy(model).unload(), tuned),
        (model.merge_and_unload(), adapted(copy.deepcopy(tuned))),
    ):
        assert list(plain.peft_config) == ["style"]
        assert "calinet_" not in repr(plain)
        assert_alike(plain, expected, family)


def test_the_name_of_a_lora_is_refused_and_a_refusal_leaves_no_config():
    model = get_peft_model(tiny.model("gpt2"), LoraConfig())
    configs = dict(model.peft_config)
    with pytest.raises(CaliNetError, match="another `adapter_name`"):
        get_peft_model(model.get_base_model(), CaliNetConfig())
    with pytest.raises(CaliNetError, match="no layer 9"):
        get_peft_model(model.get_base_model(), CaliNetConfig(layers=9), "facts")
    assert model.peft_config == configs


def test_a_later_lora_cannot_take_the_name_of_the_slots():
    model = adapted(get_peft_model(tiny.model("gpt2"), LoraConfig(), "style").get_base_model())
    expected = tiny.logits(model, "gpt2")
    for host in (model, model.get_base_model(), copy.deepcopy(model)):
        with pytest.raises(CaliNetError, match="another `adapter_name`"):
            get_peft_model(host, LoraConfig())
    assert isinstance(model.peft_config["default"], CaliNetConfig)
    assert torch.equal(tiny.logits(model, "gpt2"), expected)


@pytest.mark.parametrize("family", ["gpt2", "bart"])
def test_a_lora_does_not_take_slots_for_its_own(family):
    model = get_peft_model(adapted(tiny.model(family)).get_base_model(), LoraConfig(), "style")
    with pytest.raises(CaliNetError, match="Merge or unload that one first"):
        model.merge_and_unload()


@pytest.mark.parametrize("family", ["t5", "bart"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_slots_stay_in_float32_on_a_half_precision_base(family, dtype, saved, base_of):
    folder, exact = saved(family)
    inside = base_of(family, dtype=dtype)
    plain, expected = tiny.logits(inside, family), tiny.logits(exact, family)
    inside.load_adapter(folder)
    for model in (inside, PeftModel.from_pretrained(base_of(family, dtype=dtype), folder)):
        assert {p.dtype for name, p in model.named_parameters() if "calinet_" in name} == {torch.float32}
        assert (tiny.logits(model, family) - expected).norm() < 0.2 * (plain - expected).norm()

    rounded = PeftModel.from_pretrained(base_of(family, dtype=dtype), folder, autocast_adapter_dtype=False)
    assert {p.dtype for name, p in rounded.named_parameters() if "calinet_" in name} == {dtype}
    assert (tiny.logits(rounded, family) - expected).norm() < 0.2 * (plain - expected).norm()


def gradients(model, family):
    torch.manual_seed(0)
    model.zero_grad()
    model(**tiny.inputs(family), use_cache=False).logits.square().mean().backward()
    return [p.grad.clone() for p in model.parameters() if p.requires_grad]


@pytest.mark.parametrize("family", FORMS)
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(family, reentrant):
    model, calls = adapted(tiny.model(family), dropout=0.2).train(), []
    expected = gradients(model, family)
    next(m for name, m in model.named_modules() if "key.default" in name).register_forward_hook(
        lambda *_: calls.append(1)
    )
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    model.enable_input_require_grads()
    torch.testing.assert_close(gradients(model, family), expected)
    assert len(calls) == 2


@pytest.mark.parametrize(
    ("family", "backend", "settings"),
    [
        ("bart", "eager", {"encoder_layers": 0, "decoder_layers": 1}),
        ("bert", "eager", {"num_hidden_layers": 1}),
        ("gpt2", "aot_eager", {"num_hidden_layers": 1}),
    ],
)
def test_compiling_needs_no_graph_break(family, backend, settings):
    model = tiny.fill_slots(get_peft_model(tiny.model(family, **settings), CaliNetConfig())).eval()
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    torch.testing.assert_close(gradients(compiled, family), gradients(model, family))


def test_compiled_slots_follow_a_merge():
    model, hidden = adapted(tiny.model("gpt2")), torch.randn(3, tiny.WIDTH)
    ffn = torch.compile(model.transformer.h[0].mlp, backend="eager", fullgraph=True)
    expected = ffn(hidden)
    model.merge_adapter()
    torch.testing.assert_close(ffn(hidden), expected, rtol=0, atol=1e-4)


@pytest.mark.parametrize("family", FORMS)
def test_threads(family):
    model = adapted(tiny.model(family))
    batches = [{name: ids + i for name, ids in tiny.inputs(family).items()} for i in range(16)]

    @torch.no_grad()
    def logits(batch):
        return model(**batch).logits

    with ThreadPoolExecutor(4) as pool:
        torch.testing.assert_close(list(pool.map(logits, batches)), list(map(logits, batches)))


class Quantised(nn.Linear):
    """Like the layers of bitsandbytes and FP8 checkpoints: a Linear whose weight is of no use as it is."""

    def __init__(self, linear, dtype):
        super().__init__(linear.in_features, linear.out_features, bias=False)
        self.scale = linear.weight.abs().max().item() / 127
        self.weight = nn.Parameter((linear.weight / self.scale).round().to(dtype), requires_grad=False)

    def forward(self, hidden):
        return hidden @ self.weight.to(hidden.dtype).T * self.scale


def quantised(wrap):
    base = tiny.model("llama")
    for name, module in list(base.named_modules()):
        if isinstance(module, nn.Linear) and ".mlp." in name:
            base.set_submodule(name, wrap(module))
    base.is_quantized = True
    return base


@pytest.mark.parametrize("dtype", [torch.int8, torch.float8_e4m3fn])
def test_slots_run_and_train_on_a_quantised_base_and_do_not_merge(dtype, saved):
    (folder, exact), base = saved("llama"), quantised(lambda linear: Quantised(linear, dtype))
    plain, expected = tiny.logits(base, "llama"), tiny.logits(exact, "llama")
    model = PeftModel.from_pretrained(base, folder, is_trainable=True)
    assert (tiny.logits(model, "llama") - expected).norm() < 0.2 * (plain - expected).norm()
    assert all(gradient.any() for gradient in gradients(model, "llama"))
    with pytest.raises(CaliNetError, match="quantised"):
        model.merge_and_unload()


class Packed(nn.Module):
    """Like the layers of GPTQ and AWQ, which are not Linear."""

    def __init__(self, linear):
        super().__init__()
        self.register_buffer("qweight", linear.weight.detach())

    def forward(self, hidden):
        return hidden @ self.qweight.T


def test_a_quantised_base_whose_ffns_are_hidden_is_refused():
    with pytest.raises(CaliNetError, match="load it unquantised"):
        get_peft_model(quantised(Packed), CaliNetConfig())
