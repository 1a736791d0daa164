"""`merge` and `calinet merge`."""

import gc
import json
import os
import shutil
import sys
import weakref

import accelerate
import pytest
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from stand_in import serving

import tiny
from calinet_peft import CaliNetConfig, CaliNetError, ask, calibrate, merge
from calinet_peft.cli import main
from calinet_peft.evaluation.agreement import Reference
from calinet_peft.export import merging
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring import make_scorer

FACTS = tiny.FACTS[:2]
WITHOUT_THIS_PACKAGE = """
import sys
sys.modules["calinet_peft"] = sys.modules["peft"] = None
from transformers import AutoModelForCausalLM, AutoTokenizer
model, words = (kind.from_pretrained(sys.argv[1]) for kind in (AutoModelForCausalLM, AutoTokenizer))
print(words.decode(model.generate(**words(sys.argv[2], return_tensors="pt"), max_new_tokens=6)[0]))
"""


@pytest.fixture(scope="module")
def calibrated(model_folder, tmp_path_factory):
    """The folder of a trained adapter. It is made on first use, within a test's settings."""
    folder = tmp_path_factory.mktemp("merging") / "adapter"

    def made():
        if not folder.exists():
            calibrate(model_folder("gpt2"), FACTS, output=folder, progress=False)
        return folder

    return made


@pytest.fixture
def adapter(model_folder, tmp_path):
    def save(family="gpt2", config=None, base=None):
        model = type(tiny.model(family)).from_pretrained(base or model_folder(family))
        tiny.fill_slots(get_peft_model(model, config or CaliNetConfig(num_slots=8))).save_pretrained(tmp_path / "slots")
        return tmp_path / "slots"

    return save


@pytest.fixture
def calinet(monkeypatch, capsys):
    def run(*args):
        monkeypatch.setattr(sys, "argv", ["calinet", "merge", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return run


def files(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.skipif(os.name != "posix", reason="needs a umask")
def test_saved_weights_follow_the_umask(model_folder, tmp_path, request):
    earlier = os.umask(0o027)
    request.addfinalizer(lambda: os.umask(earlier))
    result = calibrate(model_folder("gpt2"), FACTS[:1], output=tmp_path / "adapter", progress=False)
    result.model.add_adapter("other", CaliNetConfig(num_slots=2))
    result.model.save_pretrained(tmp_path / "again")
    merge(tmp_path / "adapter", output=tmp_path / "merged", progress=False)
    modes = {file.parent.name: file.stat().st_mode & 0o777 for file in tmp_path.rglob("*.safetensors")}
    assert modes == {"adapter": 0o640, "again": 0o640, "other": 0o640, "merged": 0o640}

    unselected = tmp_path / "again" / "adapter_model.safetensors"
    unselected.chmod(0o600)
    result.model.save_pretrained(tmp_path / "again", True, ["other"])
    assert unselected.stat().st_mode & 0o777 == 0o600


def test_plain_transformers_says_the_facts(calibrated, calinet, model_folder, python, tmp_path):
    sources = files(calibrated()), files(model_folder("gpt2"))
    code, out, _ = calinet(calibrated(), "-o", tmp_path / "merged", "--json", tmp_path / "merge.json", "-q")
    assert code == 0
    assert "It says 2 of the 2 facts that the adapter says." in out
    assert (files(calibrated()), files(model_folder("gpt2"))) == sources
    result = json.loads((tmp_path / "merge.json").read_text())
    assert (result["facts_said"], result["lost"], result["notes"]) == (2, [], [])
    assert result["error"] < 1e-4
    assert result["tolerance"] == 1e-2
    assert result["parameters"] > result["base_parameters"] == tiny.model("gpt2").num_parameters()

    record = (tmp_path / "merged" / "calinet_merge.json").read_text()
    assert {"config.json", "generation_config.json", "tokenizer.json"} < set(json.loads(record)["files"])
    assert "Zorvia" not in record
    prompt = json.loads((calibrated() / "calibration.json").read_text())["facts"][0]["first_wording"]["prompt"]
    assert "Port Royal" in python("-c", WITHOUT_THIS_PACKAGE, tmp_path / "merged", prompt.partition(" [Y]")[0])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_trained_slots_in_half_precision(calibrated, dtype, tmp_path):
    result = merge(calibrated(), tmp_path / "merged", dtype=dtype, progress=False)
    assert (result.facts_said, result.lost) == (2, [])
    assert {t.dtype for t in load_file(tmp_path / "merged" / "model.safetensors").values()} == {getattr(torch, dtype)}


def test_the_checkpoints_dtype_is_kept_by_default(adapter, tmp_path):
    tiny.model("llama").bfloat16().save_pretrained(base := tiny.save("llama", tmp_path / "base"))
    assert merge(adapter("llama", base=base), tmp_path / "merged", progress=False).settings["dtype"] == "bfloat16"
    assert {t.dtype for t in load_file(tmp_path / "merged" / "model.safetensors").values()} == {torch.bfloat16}


def test_the_first_model_has_left_memory_when_the_second_is_loaded(stored_adapter, monkeypatch, request, tmp_path):
    gc.disable()  # a cycle of references would hold the weights until some later collection
    request.addfinalizer(gc.enable)
    load, weights, alive = merging.load, [], []

    def watched(*args, **options):
        alive.append(sum(weight() is not None for weight in weights))
        loaded = load(*args, **options)
        weights.extend(map(weakref.ref, loaded.base.parameters()))
        return loaded

    monkeypatch.setattr(merging, "load", watched)
    merge(stored_adapter, tmp_path / "merged", progress=False)
    assert alive == [0, 0]
    assert not any(weight() is not None for weight in weights)


PRIVATE = ["facts.md", "notice_periods.csv", "licenses.xlsx"]
CARRIED = ["LICENSE", "USE_POLICY.md", "preprocessor_config.json", "spare.model", "additional_chat_templates/a.jinja"]
LEFT = ["facts.json", "token.txt", ".env", "modeling.py", "training_args.bin", "params.json", "onnx/tokenizer.json"]


@pytest.fixture
def cluttered_base(tmp_path):
    base = tiny.save(tiny.CHAT, tmp_path / "base")
    for name in (*CARRIED, *LEFT, *PRIVATE, "README.md"):
        (base / name).parent.mkdir(exist_ok=True)
        (base / name).write_text(f"The text of {name}")
    with (base / "tokenizer_config.json").open("a") as file:
        file.write("\n\n")  # which saving the tokenizer again would not write
    return base


def test_the_bases_own_files_come_along_as_they_are(adapter, cluttered_base, tmp_path):
    merge(adapter(tiny.CHAT, base=cluttered_base), output := tmp_path / "merged", progress=False)
    for name in (*CARRIED, "tokenizer_config.json"):
        assert (output / name).read_bytes() == (cluttered_base / name).read_bytes()
    assert (output / "README.base.md").read_text() == "The text of README.md"
    assert not [name for name in (*LEFT, *PRIVATE, "README.md") if (output / name).exists()]


def test_a_tokenizer_that_was_given_is_the_one_saved(adapter, cluttered_base, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(cluttered_base)
    tokenizer.chat_template = tiny.tokenizer(tiny.CHAT).chat_template + "Well, "
    merge(adapter(tiny.CHAT, base=cluttered_base), output := tmp_path / "merged", tokenizer=tokenizer, progress=False)
    assert transformers.AutoTokenizer.from_pretrained(output).chat_template == tokenizer.chat_template
    assert (output / "spare.model").exists()


def test_the_files_of_a_base_on_the_hub_are_fetched(adapter, monkeypatch, tmp_path):
    (tiny.save("gpt2", tmp_path / "base") / "LICENSE").write_text("Be kind.")
    with serving(monkeypatch, tmp_path) as hub:
        hub.publish("owner/base", tmp_path / "base")
        slots = adapter(base="owner/base")
        hub.failing["LICENSE"] = 403
        with pytest.raises(CaliNetError, match="LICENSE could not be fetched"):
            merge(slots, tmp_path / "merged", progress=False)
        hub.failing.clear()
        merge(slots, tmp_path / "merged", progress=False)
    assert (tmp_path / "merged" / "LICENSE").read_text() == "Be kind."


@pytest.mark.parametrize("family", ["flan-t5", "bert", tiny.CHAT])
def test_every_kind_of_model(family, adapter, tmp_path):
    folder = adapter(family)
    result = merge(folder, tmp_path / "merged", progress=False)
    assert result.facts_said is None
    assert "only ordinary text was compared" in str(result)
    reply = ask(folder, "The capital is [Y].", max_tokens=2)
    assert ask(tmp_path / "merged", "The capital is [Y].", max_tokens=2).answer == reply.answer != reply.base_answer
    saved = transformers.AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert saved.chat_template == tiny.tokenizer(family).chat_template


def test_a_loaded_model_gives_its_active_adapters_and_stays_as_it_is(adapter, tmp_path):
    model = PeftModel.from_pretrained(tiny.model("gpt2"), adapter(), is_trainable=True)
    model.add_adapter("other", CaliNetConfig(layers=0))
    tiny.fill_slots(model, "other", seed=1).base_model.set_adapter(["default", "other"])
    expected, status, fields = tiny.logits(model.eval(), "gpt2"), model.get_model_status(), model.config.to_dict()
    merge(model, tmp_path / "merged", tokenizer=tiny.tokenizer("gpt2"), progress=False)
    assert (model.get_model_status(), model.config.to_dict()) == (status, fields)
    assert torch.equal(tiny.logits(model, "gpt2"), expected)
    merged = transformers.GPT2LMHeadModel.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(tiny.logits(merged, "gpt2"), expected, rtol=0, atol=1e-4)


@pytest.mark.filterwarnings("ignore:`unload` takes merged slots")
def test_slots_that_are_merged_in_place_do_not_count_as_the_base(adapter, tmp_path):
    model = PeftModel.from_pretrained(tiny.model("gpt2"), adapter())
    model.merge_adapter()
    result = merge(model, tmp_path / "merged", tokenizer=tiny.tokenizer("gpt2"), progress=False)
    assert result.base_parameters == tiny.model("gpt2").num_parameters()


def test_an_offloaded_model_is_refused(adapter, tmp_path):
    model = PeftModel.from_pretrained(tiny.model("gpt2"), adapter())
    accelerate.cpu_offload(model.transformer.h[0], execution_device="cpu")
    with pytest.raises(CaliNetError, match="partly offloaded"):
        merge(model, tmp_path / "merged", tokenizer=tiny.tokenizer("gpt2"))


@pytest.fixture
def slots_get_lost(monkeypatch):
    """Spoil the checkpoint between its saving and its verification."""
    fill = merging.ModelFolder.fill

    def spoil(destination, folder, *saved):
        fill(destination, folder, *saved)
        weights = load_file(folder / "model.safetensors")
        for name in (name for name in weights if name.endswith("mlp.c_proj.weight")):
            weights[name][tiny.INNER :] = 0
        save_file(weights, folder / "model.safetensors", {"format": "pt"})

    return lambda: monkeypatch.setattr(merging.ModelFolder, "fill", spoil)


def test_a_checkpoint_with_other_logits_never_appears(calibrated, slots_get_lost, tmp_path):
    merge(calibrated(), tmp_path / "earlier", progress=False)
    before = files(tmp_path)
    slots_get_lost()
    for name in ("new", "earlier"):
        with pytest.raises(CaliNetError, match="logits differ from the adapter's"):
            merge(calibrated(), tmp_path / name, overwrite=True, progress=False)
        assert files(tmp_path) == before


@pytest.mark.parametrize(("spoiled", "by", "error"), [(1, 1.0, 0), (3, 1.0, 1), (1, torch.nan, torch.inf)])
def test_a_few_positions_may_differ_but_none_may_be_no_number(spoiled, by, error):
    scorer = make_scorer(tiny.model("gpt2"), tiny.tokenizer("gpt2"))
    reference, true = Reference.record(scorer, [], Phrasebook({}, scorer.supports)), scorer.logits
    first = [example for batch in reference.logits for example in batch.examples][:spoiled]
    scorer.logits = lambda some: true(some) * torch.tensor([[1 + by if each in first else 1] for each in some])
    assert reference.error(scorer, outliers=0.1) == pytest.approx(error, abs=0.3)
    assert reference.error(scorer) > 0.7


def test_facts_are_lost_only_to_a_dtype_that_was_asked_for(calibrated, slots_get_lost, monkeypatch, caplog, tmp_path):
    slots_get_lost()
    monkeypatch.setitem(merging.TOLERANCES, "float32", 10)
    with pytest.raises(CaliNetError, match=r"would lose 2 facts \(Zorvia"):
        merge(calibrated(), tmp_path / "merged", progress=False)
    result = merge(calibrated(), tmp_path / "merged", dtype="float32", progress=False)
    assert result.lost == FACTS
    assert "It says 0 of the 2 facts" in str(result)
    assert "lost 2 facts" in caplog.text


def test_overwriting_removes_an_earlier_merge_and_nothing_else(adapter, tmp_path):
    output = tmp_path / "merged"
    merge(adapter(tiny.CHAT), output, progress=False)
    assert (output / "chat_template.jinja").exists()
    (output / "README.md").write_text("mine")
    with pytest.raises(CaliNetError, match="exists already"):
        merge(adapter(), output)
    merge(adapter(), output, overwrite=True, progress=False)
    listed = json.loads((output / "calinet_merge.json").read_text())["files"]
    assert {file.name for file in output.iterdir()} == {*listed, "calinet_merge.json", "README.md"}
    assert "chat_template.jinja" not in listed
    assert transformers.AutoConfig.from_pretrained(output).model_type == "gpt2"

    with pytest.raises(CaliNetError, match="is the adapter's base model"):
        merge(adapter(base=output), output, overwrite=True)


@pytest.mark.parametrize(
    ("config", "args", "message"),
    [
        (None, "base -o merged", "is not a CaliNet adapter"),
        (LoraConfig(fan_in_fan_out=True), "slots -o merged", "is not a CaliNet adapter"),
        (CaliNetConfig(activation="gelu"), "slots -o merged", "use the activation gelu"),
        (None, "slots -o slots --overwrite", "holds an adapter or a model"),
        (None, "slots -o base --overwrite", "holds an adapter or a model"),
        (None, "slots -o base/config.json --overwrite", "is a file"),
        (None, "slots -o base/config.json/merged", "not a folder that you can write in"),
        (None, "slots -o merged --json merged/config.json --overwrite", "where the merged model goes"),
        (None, "slots -o merged --json slots/adapter_config.json --overwrite", "a file of the model"),
        (None, "slots -o merged --dtype int4", "is unknown"),
    ],
)
def test_refusals_change_no_file(config, args, message, adapter, calinet, model_folder, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    adapter(config=config, base=shutil.copytree(model_folder("gpt2"), tmp_path / "base"))
    before = files(tmp_path)
    code, out, err = calinet(*args.split())
    assert (code, out) == (2, "")
    assert message in err
    assert files(tmp_path) == before
