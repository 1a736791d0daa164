import json
import shutil
from pathlib import Path

import pytest
import short_runs
import torch
import transformers
from peft import get_peft_model
from safetensors.torch import load_file, save_file

import tiny
from calinet_peft import CaliNetConfig

HEADER = "subject,relation,object\n"
SAVED = {"adapter_config.json", "adapter_model.safetensors", "calibration.json", "README.md"}


@pytest.fixture
def adapter(model_folder, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(model_folder("gpt2"))
    tiny.fill_slots(get_peft_model(base, CaliNetConfig())).save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter"


def read(path):
    return json.loads(Path(path).read_text("utf-8"))


def test_help_lists_the_commands(python):
    listed = python("-m", "calinet_peft", "--help").split()
    assert {"facts", "assess", "calibrate", "evaluate", "ask"} <= set(listed)


def test_facts(calinet, facts_file):
    run = calinet("facts", facts_file, "--json", "read.json")
    assert run.code == 0
    assert [json.loads(line) for line in run.out.splitlines()] == read("read.json")["facts"] == tiny.FACTS


def test_the_templates_say_which_cells_are_lists(calinet, model_folder):
    Path("facts.csv").write_text(f"{HEADER}Zorvia,sponsor,Acme; Cog\n")
    Path("many.jsonl").write_text('{"relation": "sponsor", "many": true}')
    for command in (["facts"], ["assess", model_folder("gpt2")]):
        assert (
            calinet(*command, "facts.csv", "--templates", "many.jsonl", "--json", "out.json", "--overwrite").code == 0
        )
        assert [fact["object"] for fact in read("out.json")["facts"]] == ["Acme", "Cog"]


@pytest.mark.parametrize("family", ["t5", "bart", "bert", "llama"])
def test_assess(family, calinet, model_folder, facts_file):
    run = calinet("assess", model_folder(family), facts_file, "--first-token", "--json", "scores.json")
    assert run.code == 0
    assert "False rate" in run.out
    assert "Scoring facts" in run.err
    assert "Scoring facts" not in run.out
    saved = read("scores.json")
    assert [{key: fact[key] for key in tiny.FACTS[0]} for fact in saved["facts"]] == tiny.FACTS
    assert saved["false_rate"] == pytest.approx(sum(fact["cka"] < 1 for fact in saved["facts"]) / len(tiny.FACTS))
    assert saved["settings"]["first_token"]


def test_calibrate_then_ask_and_evaluate(calinet, model_folder, facts_file):
    base = model_folder("t5")
    base_files = {path: path.read_bytes() for path in base.iterdir()}
    Path("fixed").mkdir()
    Path("fixed/notes.txt").write_text("mine")

    run = calinet("calibrate", base, facts_file, "-o", "fixed", "--overwrite", "--seed", 3, "--json", "result.json")
    assert run.code == 0
    assert {"Before", "After", "Unchanged"} <= set(run.out.split())
    assert "Training tokens" in run.err
    assert {path.name for path in Path().iterdir()} == {"fixed", "result.json"}
    assert {path.name for path in Path("fixed").iterdir()} == SAVED | {"notes.txt"}
    assert {path: path.read_bytes() for path in base.iterdir()} == base_files
    assert "import calinet_peft" in Path("fixed/README.md").read_text()
    result = read("result.json")
    assert result == read("fixed/calibration.json")
    assert result["settings"]["seed"] == 3
    assert all(fact["subject"] in run.out for fact in result["facts"] if not fact["correct"])

    prompt = "The capital of Zorvia is [Y]."
    run = calinet("ask", "fixed", prompt, "--json", "reply.json")
    assert "With the adapter:    Port Royal\n" in run.out
    assert calinet("ask", base, prompt).out == read("reply.json")["base_answer"] + "\n"

    run = calinet("evaluate", "fixed", facts_file, "--seed", 3, "--quiet", "--json", "measured.json")
    assert (run.code, run.err) == (0, "")
    measured = read("measured.json")
    assert measured["side_effects"] == result["side_effects"]
    for state in ("before", "after"):
        assert measured[state]["exact_match"] == result[state]["exact_match"]


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (None, "facts.csv"),
        ("", "facts.csv"),
        (HEADER, "facts.csv"),
        ("subject,relation\nZorvia,capital\n", "object"),
        (HEADER + "Japan,capital,東京\n", "cannot spell"),
        (HEADER + "Ob " * 300 + ",capital,Welsh\n", "Shorten"),
        (HEADER + "Ob,capital,Welsh\nOb,P36,Royal\n", "line 3"),
    ],
    ids=["no file", "empty file", "no rows", "no column", "unspellable", "too long", "conflict"],
)
def test_a_bad_table(table, message, refused, model_folder):
    if table is not None:
        Path("facts.csv").write_text(table, "utf-8")
    refused(message, "calibrate", model_folder("bert"), "facts.csv", "-o", "new/fixed", "--json", "result.json")


def test_a_wide_table(calinet, refused, model_folder):
    Path("firms.csv").write_text("Name,HQ,Code\nOb,Welsh,007\nOb,Welsh,8\nBex,,9\n")
    options = ("firms.csv", "--subject", "name", "--column", "HQ")
    run = calinet("facts", *options, "--column", "Code=ticker")
    assert [json.loads(line)["object"] for line in run.out.splitlines()] == ["Welsh", "007", "8", "9"]
    for warning in ("'HQ' is empty (firms.csv, line 4)", "line 3 repeats", "ticker is '007' (firms.csv, line 2)"):
        assert warning in run.err
    for command in ("assess", "evaluate"):
        assert (
            calinet(command, model_folder("gpt2"), *options, "--json", command, "--html", f"{command}.html").code == 0
        )
        assert Path(f"{command}.html").read_text("utf-8").count("is empty (firms.csv, line 4).</li>") == 1
        assert [fact["object"] for fact in read(command)["facts"]] == ["Welsh"]
    refused("Two rows conflict", "calibrate", model_folder("gpt2"), *options, "--column", "Code", "-o", "fixed")
    refused("only to FACTS", "calibrate", "adapter", "--withdraw", *options, "-o", "fixed")


def test_a_template_without_its_blank(refused, model_folder, facts_file):
    Path("t.jsonl").write_text(json.dumps({"relation": "capital", "templates": ["[X] has a capital."]}))
    refused("no blank", "calibrate", model_folder("bert"), facts_file, "-o", "fixed", "--templates", "t.jsonl")


@pytest.mark.parametrize("name", ["nobody/no-such-model", "./missing", "."])
def test_an_unknown_model(name, refused, facts_file):
    refused("No model could be loaded", "calibrate", name, facts_file, "-o", "fixed")


def test_a_model_without_a_head(refused, facts_file):
    tiny.model("bert").bert.save_pretrained("headless")
    tiny.tokenizer("bert").save_pretrained("headless")
    refused("no language-model head", "calibrate", "headless", facts_file, "-o", "fixed")


def test_a_model_without_a_known_ffn(refused, facts_file):
    tokenizer = tiny.tokenizer("gpt2")
    config = transformers.MambaConfig(vocab_size=len(tokenizer), hidden_size=16, num_hidden_layers=1)
    transformers.MambaForCausalLM(config).save_pretrained("mamba")
    tokenizer.save_pretrained("mamba")
    refused("no feed-forward network", "calibrate", "mamba", facts_file, "-o", "fixed")


def test_a_model_without_a_tokenizer(refused, facts_file):
    tiny.model("bert").save_pretrained("bare")
    refused("No tokenizer", "assess", "bare", facts_file)


def test_pickled_weights(refused, model_folder, facts_file):
    shutil.copytree(model_folder("gpt2"), "pickled", ignore=shutil.ignore_patterns("*.safetensors"))
    torch.save(tiny.model("gpt2").state_dict(), "pickled/pytorch_model.bin")
    refused("safetensors", "assess", "pickled", facts_file)


def test_diverged_training_keeps_the_old_adapter(refused, model_folder, facts_file, adapter, monkeypatch):
    short_runs.configure(monkeypatch, value_rate=torch.inf)
    refused("diverged", "calibrate", model_folder("bert"), facts_file, "-o", adapter, "--overwrite", "--json", "r.json")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["-o", "mine"], "--overwrite"),
        (["-o", "mine/notes.txt"], "is a file"),
        (["-o", "mine/notes.txt/fixed"], "not a folder"),
        (["-o", "fixed", "--json", "mine/notes.txt"], "--overwrite"),
        (["-o", "fixed", "--json", "mine"], "is a folder"),
        (["-o", "fixed", "--json", "fixed"], "--json"),
        (["-o", "fixed", "--layer", "7"], "no layer 7"),
        (["-o", "fixed", "--slots", "0"], "--slots"),
        (["-o", "fixed", "--recipe", "subject"], "--recipe"),
        (["-o", "fixed", "--activation", "sparkle"], "activation"),
        (["-o", "fixed", "--device", "abacus"], "no device"),
        (["-o", "fixed", "--dtype", "int3"], "dtype"),
        (["-o", "fixed", "--keep", "absent.csv"], "absent.csv"),
    ],
    ids=str,
)
def test_bad_options(options, message, refused, model_folder, facts_file):
    Path("mine").mkdir()
    Path("mine/notes.txt").write_text("mine")
    refused(message, "calibrate", model_folder("gpt2"), facts_file, *options)


@pytest.mark.parametrize(("prompt", "message"), [("", "empty"), ("[Y] is big.", "left to right")])
def test_a_bad_prompt(prompt, message, refused, model_folder):
    refused(message, "ask", model_folder("gpt2"), prompt)


def test_adding_to_an_adapter_and_withdrawing_from_it(calinet, refused, model_folder):
    rows = {"a.csv": "Zorvia,capital,Welsh\n", "b.csv": "Quilla Bex,capital,otter\n"}
    for name, row in rows.items():
        Path(name).write_text(HEADER + row)
    options = ["-o", "fixed", "--overwrite", "-q"]
    assert calinet("calibrate", model_folder("llama"), "a.csv", *options).code == 0
    assert "Checked 1 earlier fact again" in calinet("calibrate", "fixed", "b.csv", *options).out
    assert "withdrew 1" in calinet("calibrate", "fixed", "--withdraw", "a.csv", *options).out
    assert [fact["subject"] for fact in read("fixed/calibration.json")["facts"]] == ["Quilla Bex"]
    refused("No facts", "calibrate", "fixed", *options)


def test_an_adapter_with_a_missing_tensor(refused, adapter):
    path = adapter / "adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(path).items() if "value" not in name}, path)
    refused("did not load", "ask", adapter, "Bex speaks")


def test_an_adapter_on_the_wrong_base(refused, adapter, model_folder):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(read(path) | {"base_model_name_or_path": str(model_folder("llama"))}))
    refused("did not load", "ask", adapter, "Bex speaks")


def test_terminal_codes_and_markup_stay_text(calinet, model_folder):
    row = {"subject": "[/b]O\x1b[2Jb", "relation": "pet\u202e", "object": "\x9b31m"}
    Path("odd.jsonl").write_text(json.dumps(row))
    runs = [
        calinet("facts", "odd.jsonl"),
        calinet("assess", model_folder("gpt2"), "odd.jsonl", "--quiet"),
        calinet("evaluate", model_folder("gpt2"), "odd.jsonl", "--quiet"),
        calinet("facts", "absent\x1b[2J.csv"),
    ]
    assert [run.code for run in runs] == [0, 0, 0, 2]
    assert all("[/b]O" in run.out for run in runs[:3])
    assert not set("\x1b\x9b\u202e") & {char for run in runs for char in run.out + run.err}


def test_reports(calinet, refused, model_folder, tmp_path):
    Path("facts.csv").write_text(HEADER + "Zorvia,capital,Welsh\n")
    refused("which this command reads", "assess", "no-such-model", "facts.csv", "--csv", "facts.csv", "--overwrite")
    reports = ("--html", "fixed/report.html", "--csv", "fixed/report.csv")
    assert calinet("calibrate", model_folder("gpt2"), "facts.csv", "-o", "fixed", *reports).code == 0
    assert "--csv fixed/report.csv</pre>" in Path("fixed/report.html").read_text("utf-8")
    assert '"Zorvia","capital","Welsh"' in Path("fixed/report.csv").read_text("utf-8")
    for command in ("assess", "evaluate"):
        assert calinet(command, "fixed", "facts.csv", *reports, "--overwrite").code == 0
        assert f"with the adapter <b><bdi>{tmp_path / 'fixed'}<" in Path("fixed/report.html").read_text("utf-8")


def test_json_never_replaces_an_input(refused, adapter):
    Path("facts.csv").write_text(HEADER + "Zorvia,capital,Welsh\n")
    refused("which this command reads", "facts", "facts.csv", "--json", "facts.csv", "--overwrite")
    refused("a file of the model", "ask", adapter, "Ob is", "--json", adapter / "adapter_config.json", "--overwrite")


def test_explain_takes_a_wide_table(calinet, refused, adapter):
    Path("firms.csv").write_text("Name,HQ,Motto\nOb,Welsh,\nBex,Royal," + "q " * 600)
    assert "2 facts run" in calinet("explain", adapter, "firms.csv", "--subject", "Name", "--column", "HQ").out
    refused("firms.csv, line 3: The prompt", "explain", adapter, "firms.csv", "--subject", "Name")


@pytest.mark.parametrize("flag", ["--keep", "--withdraw"])
def test_a_wide_table_beside_the_facts_gets_a_remedy_that_works(flag, refused, facts_file):
    Path("firms.csv").write_text("Name,HQ\nOb,Welsh\n")
    for message in (f"{flag}: firms.csv, line 1", "save what `calinet facts` prints"):
        refused(message, "calibrate", "no-such-model", facts_file, flag, "firms.csv", "-o", "fixed")


def test_a_table_in_the_models_place(refused, facts_file):
    refused("the model comes first", "assess", facts_file, "no-such-model")
    refused("the model comes first", "calibrate", facts_file, "-o", "fixed")


def test_facts_checks_templates_and_heeds_many(calinet, refused):
    Path("facts.csv").write_text(HEADER + "Ob,sponsor,Welsh\nOb,sponsor,Royal\n")
    Path("t.jsonl").write_text('{"relation": "sponsor", "many": true}')
    assert "conflict" in calinet("facts", "facts.csv").err
    assert calinet("facts", "facts.csv", "--templates", "t.jsonl").err == ""
    Path("t.jsonl").write_text('{"relation": "sponsor", "templates": ["[X] has one."]}')
    refused("no blank", "facts", "facts.csv", "--templates", "t.jsonl")
