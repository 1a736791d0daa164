"""Importing the package, in a fresh process."""

import peft
import pytest
import torch

import tiny
from calinet_peft import CaliNetConfig
from calinet_peft._plugin import register

RELOAD = """
import torch, transformers
model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained({base!r}), "adapter")
torch.save(model(**torch.load("inputs.pt")).logits.detach(), "logits.pt")
"""


@pytest.mark.parametrize("imports", ["import calinet_peft, peft", "import peft, calinet_peft"])
def test_a_bare_import_lets_peft_load_an_adapter(imports, python, model_folder, tmp_path):
    model = tiny.fill_slots(peft.get_peft_model(tiny.model("gpt2"), CaliNetConfig())).eval()
    model.save_pretrained(tmp_path / "adapter")
    torch.save(tiny.inputs("gpt2"), tmp_path / "inputs.pt")
    python("-c", imports + RELOAD.format(base=str(model_folder("gpt2"))))
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), tiny.logits(model, "gpt2"))


def test_the_package_and_its_command_line_load_no_torch(python):
    code = "import sys, calinet_peft, calinet_peft.cli; print({'torch', 'peft', 'transformers'} & set(sys.modules))"
    assert python("-c", code).strip() == "set()"


def test_a_peft_that_has_changed_is_named(monkeypatch):
    monkeypatch.delattr(peft.mapping, "PEFT_TYPE_TO_TUNER_MAPPING")
    with pytest.raises(ImportError, match="cannot register with peft"):
        register()
