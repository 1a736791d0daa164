"""`probe`: any model in any form, series of checkpoints, discriminators, and the example that fine-tunes."""

import json
import random
import runpy
from dataclasses import replace
from pathlib import Path
from xml.etree import ElementTree

import datasets
import pytest
import stand_in
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model

import tiny
from calinet_peft import CaliNetConfig, CaliNetError, Probing, ask, assess, calibrate, evaluate, explain, probe
from calinet_peft.analysis.probes.items import TASKS
from calinet_peft.analysis.probes.measuring import score_sets
from calinet_peft.analysis.probes.models import list_models
from calinet_peft.analysis.probes.reading import read_sets
from calinet_peft.models.loading import load
from calinet_peft.report.plots import figure_of

ANSWERS = {"Zorvia": "city", "Quilla": "country", "Hudd": "language", "Bex": "company"}
CLOZES = [{"template": "[X] is the [Y].", "sub_label": s, "obj_label": o} for s, o in ANSWERS.items()]
PAIRS = [
    {"sentence_good": f"{subject} is the {right}.", "sentence_bad": f"{subject} is the {wrong}."}
    for subject, right in ANSWERS.items()
    for wrong in ANSWERS.values()
    if wrong != right
]
DATA = dict.fromkeys(TASKS) | {"lama": CLOZES, "blimp": PAIRS}


def overall(result):
    return {(row.model, row.task): row for row in result.results if row.subset == "all"}


def figures(result):
    return [(row.task, row.subset, row.count, row.value) for row in result.results]


@pytest.mark.parametrize("family", ["bert", "gpt2", "t5", "bart", "flan-t5"])
def test_every_kind_of_model_takes_every_task(family, model_folder, tmp_path):
    result = probe({"tiny": model_folder(family)}, TASKS, DATA, limit=2, progress=False)
    rows = overall(result)
    assert [(task, row.metric, row.count) for (_, task), row in rows.items()] == [
        ("lama", "p_at_1", 2),
        ("cats", "accuracy", 4),
        ("blimp", "accuracy", 2),
        ("swag", "accuracy", 2),
        ("hellaswag", "accuracy", 2),
        ("pep3k", "auc", 2),
    ]
    assert all(row.low <= row.value == getattr(row, row.metric) <= row.high for row in result.results)
    result.save(tmp_path / "result.json")
    assert Probing.load(tmp_path / "result.json") == result


def test_a_model_that_learns_the_sentences_gets_them_right():
    model, words = tiny.model("gpt2"), tiny.tokenizer("gpt2")
    events = [{"text": f"{s} is {o}", "label": int(ANSWERS[s] == o)} for s in ANSWERS for o in ANSWERS.values()]
    cats = [{"sentences": [pair["sentence_bad"], pair["sentence_good"]], "label": 1} for pair in PAIRS]
    endings = [{"ctx": f"{s} is the", "endings": list(ANSWERS.values()), "label": i} for i, s in enumerate(ANSWERS)]
    data = {"lama": CLOZES, "blimp": PAIRS, "pep3k": events, "cats": cats, "hellaswag": endings}
    before = probe(model, data, data, tokenizer=words, progress=False)
    texts = [text.format(*fact) for fact in ANSWERS.items() for text in ("{} is the {}.", "The {} can is the {}.")]
    rows = [torch.tensor(words(start + text).input_ids) for text in texts for start in (words.bos_token, "")]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=words.eos_token_id)
    optimiser = torch.optim.Adam(model.parameters(), 3e-3)
    for _ in range(100):
        model(ids, labels=ids).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    assert max(row.value for row in before.results) < 0.9
    after = probe(model, data, data, tokenizer=words, progress=False)
    assert {row.task: row.value for row in after.results} == dict.fromkeys(data, 1)


def test_a_model_that_scores_everything_alike_gets_nothing_right():
    model = tiny.model("gpt2")
    torch.nn.init.zeros_(model.lm_head.weight)
    result = probe(
        model, ["lama", "blimp"], DATA | {"blimp": PAIRS[:2]}, tokenizer=tiny.tokenizer("gpt2"), progress=False
    )
    assert figures(result) == [("lama", "all", 4, 0), ("blimp", "all", 2, 0)]


def test_a_model_in_training_is_left_as_it_was():
    model = tiny.fill_slots(get_peft_model(tiny.model("bert"), CaliNetConfig(num_slots=4))).train()
    model.get_base_model().bert.embeddings.eval().register_forward_hook(lambda *_: torch.rand(1) * 0 + _[2])

    def state():
        modules = [(m.training, len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()]
        return modules, [p.requires_grad for p in model.parameters()], torch.get_rng_state().tolist(), random.getstate()

    before, models = state(), [model.get_base_model(), model]
    runs = [
        probe(models, ["lama", "blimp"], DATA, tokenizer=tiny.tokenizer("bert"), limit=4, progress=False) for _ in "12"
    ]
    assert state() == before
    assert runs[0] == runs[1]


def test_an_adapter_scores_alike_saved_or_loaded_and_its_base_is_scored_without_it(model_folder, tmp_path):
    base = load(model_folder("bert")).base
    adapted = tiny.fill_slots(get_peft_model(base, CaliNetConfig(num_slots=64, layers=[0, 1])))
    adapted.save_pretrained(tmp_path)
    result = probe([base, adapted, model_folder("bert"), tmp_path], "pep3k", device="cpu", limit=16, progress=False)
    name = str(model_folder("bert"))
    assert [row.model for row in result.results] == [name, f"{name} + adapter", f"{name} (2)", str(tmp_path)]
    values = [row.auc for row in result.results]
    assert values[0] == values[2] != values[1] == values[3]


def test_a_merged_adapter_stays_merged_when_its_base_is_listed():
    options = {"tokenizer": tiny.tokenizer("gpt2"), "progress": False}
    slots = tiny.fill_slots(get_peft_model(tiny.model("gpt2"), CaliNetConfig(num_slots=64, layers=[0, 1])))
    lora = get_peft_model(tiny.model("gpt2"), LoraConfig(init_lora_weights=False, fan_in_fan_out=True))
    apart = figures(probe([tiny.model("gpt2"), slots], "pep3k", **options))
    for model in (slots, lora):
        model.merge_adapter()
    assert figures(probe([slots.get_base_model(), slots], "pep3k", **options)) == apart != apart[::-1]
    with pytest.raises(CaliNetError, match=r"Call unmerge_adapter\(\) first"):
        probe([lora, lora.get_base_model()], "pep3k", **options)
    assert [model.get_model_status().merged_adapters for model in (slots, lora)] == [["default"]] * 2


@pytest.mark.parametrize("family", ["bert", "roberta"])
def test_a_vocabulary_narrows_the_ranking_and_skips_other_answers(family, tmp_path):
    loaded = load(tiny.model(family), tiny.tokenizer(family))
    (tmp_path / "words.txt").write_text("city\ncountry\nlanguage\nunspellable\n")

    def outcomes(vocabulary):
        scored = score_sets(loaded, read_sets("lama", CLOZES, vocabulary=vocabulary), "tiny")
        assert [outcome.item.subject for outcome in scored.outcomes["lama"]] == list(ANSWERS)
        return [outcome.value for outcome in scored.outcomes["lama"]], scored.notes

    words, expected = loaded.tokenizer, []
    tokens = [words(f" {answer}", add_special_tokens=False).input_ids[0] for answer in ANSWERS.values()]
    for subject, token in zip(ANSWERS, tokens, strict=True):
        ids = words(f"{subject} is the{words.mask_token}.", return_tensors="pt").input_ids
        logits = loaded.base(ids).logits[ids == words.mask_token_id][0]
        expected.append([int((among >= logits[token]).sum()) for among in (logits, logits[tokens], logits[tokens[:3]])])
    whole, answers, listed = map(list, zip(*expected, strict=True))
    assert outcomes(None) == (whole, [])
    assert outcomes("answers") == (answers, [])
    note = "tiny skipped 1 of 4 items of lama, since the answer is not in the vocabulary."
    assert outcomes(tmp_path / "words.txt") == ([*listed[:3], None], [note])


def test_models_that_skip_different_items_are_flagged(model_folder):
    rows = [*CLOZES, CLOZES[0] | {"template": "The [Y] is [X]."}]
    result = probe([model_folder("bert"), model_folder("gpt2")], "lama", rows, progress=False)
    assert [(row.count, row.skipped) for row in result.results] == [(5, 0), (4, 1)]
    assert "skipped different items of lama" in str(result)


def test_a_wrong_name_at_the_end_stops_the_run_before_any_scoring(model_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "calinet_peft.analysis.probes.measuring.score_sets", lambda *_: pytest.fail("A model was scored.")
    )
    for last, message in ((tmp_path, "No model could be loaded"), (3, "The model is a int")):
        with pytest.raises(CaliNetError, match=message):
            probe([model_folder("gpt2"), last], "swag")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Checkpoints whose tokenizer lies in the folder above them."""
    folder = tmp_path_factory.mktemp("run")
    for step in (100, 20, 3):
        tiny.model("gpt2", seed=step).save_pretrained(folder / f"checkpoint-{step}")
    tiny.tokenizer("gpt2").save_pretrained(folder)
    (folder / "checkpoint-best").mkdir()
    return folder


def test_a_folder_of_checkpoints_gives_curves_in_the_order_of_the_steps(run):
    result = probe({"mlm": run}, ["lama", "pep3k"], DATA, progress=False)
    events = [row for row in result.results if row.task == "pep3k"]
    assert [(r.model, r.series, r.step) for r in events] == [(f"mlm/checkpoint-{n}", "mlm", n) for n in (3, 20, 100)]
    alone = probe(tiny.model("gpt2", seed=20), "pep3k", tokenizer=tiny.tokenizer("gpt2"), progress=False)
    assert events[1].auc == alone.results[0].auc != events[0].auc
    factual, commonsense = figure_of(result.results[::-1]).axes
    assert (factual.get_title(), commonsense.get_title()) == ("Factual", "Commonsense")
    assert commonsense.lines[0].get_xydata().tolist() == [[row.step, row.auc] for row in events]


def test_a_model_beside_a_series_is_a_level_line_and_every_run_has_its_own_style(run, model_folder):
    rows = probe({"run": run, "base": model_folder("gpt2")}, "pep3k", limit=8, progress=False).results
    [axes] = figure_of(rows).axes
    curve, level = axes.lines
    assert curve.get_xydata().tolist() == [[row.step, row.auc] for row in rows[:3]]
    assert list(level.get_ydata()) == [rows[3].auc] * 2
    assert [text.get_text() for text in axes.get_legend().texts] == ["pep3k (AUC), run", "pep3k (AUC), base"]
    runs = [replace(row, model=f"{name}/{row.step}", series=name) for name in "abcdef" for row in rows[:3]]
    assert len({(line.get_linestyle(), line.get_marker()) for line in figure_of(runs).axes[0].lines}) == 6


def test_a_folder_with_a_model_of_its_own_points_to_its_checkpoints(tmp_path, caplog):
    (tmp_path / "checkpoint-5").mkdir()
    (tmp_path / "config.json").touch()
    probed_models = list_models([tmp_path, tmp_path / "checkpoint-5"])
    assert [(probed.series, probed.step) for probed in probed_models] == [(None, None), (str(tmp_path), 5)]
    assert "give its checkpoint-* folders" in caplog.text


def test_revisions_of_one_model_are_a_series(monkeypatch, tmp_path):
    with stand_in.serving(monkeypatch, tmp_path) as hub:
        first = hub.publish("acme/lm", tiny.save("gpt2", tmp_path / "lm"))
        tiny.model("gpt2", seed=1).save_pretrained(tmp_path / "lm")
        second = hub.publish("acme/lm", tmp_path / "lm")
        rows = probe([f"acme/lm@{second}", f"acme/lm@{first}"], "pep3k", progress=False).results
    assert rows[0].auc == probe(tmp_path / "lm", "pep3k", progress=False).results[0].auc != rows[1].auc
    assert figure_of(rows).axes[0].lines[0].get_xydata().tolist() == [[1, rows[0].auc], [2, rows[1].auc]]


def test_steps_are_read_from_revisions_but_not_from_hashes():
    names = [
        "a/b@step3000",
        "a/b@step_20k",
        "a/b@stage1-step500-tokens3B",
        "a/b@1234abc",
        "a/b@1234567",
        "a/b@v2",
        "a/b",
    ]
    assert [probed.step for probed in list_models(names)] == [3000, 20_000, 500, None, None, None, None]


def test_labels_stay_text_in_the_table_and_the_plot(model_folder, tmp_path):
    labels = ["_$\\frac{$ <script>", "[bold]\x1b[31m"]
    result = probe(dict.fromkeys(labels, model_folder("gpt2")), "swag", limit=2, progress=False)
    shown = [labels[0], "[bold]\\x1b[31m"]
    assert all(label in str(result) for label in shown)
    result.save_plot(tmp_path / "plot.svg")
    assert set(shown) <= set(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    with pytest.raises(CaliNetError, match="exists already"):
        result.save_plot(tmp_path / "plot.svg")


@pytest.fixture(scope="module")
def discriminator(tmp_path_factory):
    """Trained to notice that a subject's answer was replaced by another's."""
    torch.manual_seed(0)
    config = tiny.model("electra", initializer_range=0.1).config
    model, words = tf.ElectraForPreTraining(config).eval(), tiny.tokenizer("electra")
    cases = [(subject, answer) for subject in ANSWERS for answer in ANSWERS.values()]
    batch = words([f"{subject} is the {answer}." for subject, answer in cases], padding=True, return_tensors="pt")
    replaced = torch.tensor([-1 if ANSWERS[s] == answer else words.vocab[answer] for s, answer in cases])
    optimiser = torch.optim.Adam(model.parameters(), 2e-3)
    for _ in range(120):
        model(**batch, labels=batch.input_ids == replaced[:, None]).loss.backward()
        optimiser.step()
        optimiser.zero_grad()
    folder = tmp_path_factory.mktemp("discriminator")
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


def test_a_discriminator_ranks_what_it_learned_first(discriminator):
    result = probe(discriminator, TASKS, DATA, limit=12, progress=False)
    rows = {task: row for (_, task), row in overall(result).items()}
    assert [(rows[task].count, rows[task].value) for task in ("lama", "blimp")] == [(4, 1), (12, 1)]
    assert all(row.count and not row.skipped for row in rows.values())
    assert "is a discriminator, and ranked only the answers" in str(result)
    shifted = [row | {"obj_label": other["obj_label"]} for row, other in zip(CLOZES, CLOZES[::-1], strict=True)]
    assert probe(discriminator, "lama", shifted, progress=False).results[0].p_at_1 == 0


def test_a_discriminator_takes_an_adapter(discriminator, tmp_path):
    model = tf.AutoModelForPreTraining.from_pretrained(discriminator)
    torch.manual_seed(0)
    model = get_peft_model(model, LoraConfig(target_modules=["value", "dense"], init_lora_weights=False))
    model.save_pretrained(tmp_path)
    plain, saved, loaded = probe([discriminator, tmp_path, model], "pep3k", progress=False).results
    assert plain.auc != saved.auc == loaded.auc


def test_no_command_puts_a_discriminator_under_a_random_head(discriminator):
    commands = [
        lambda model: ask(model, "Zorvia is the [Y]."),
        *(
            lambda model, command=command: command(model, tiny.FACTS)
            for command in (assess, calibrate, evaluate, explain)
        ),
    ]
    itself = tf.AutoModelForPreTraining.from_pretrained(discriminator)
    under_a_head = tf.AutoModelForMaskedLM.from_pretrained(discriminator)
    for command in commands:
        for model in (discriminator, itself):
            with pytest.raises(CaliNetError, match=r"is an ELECTRA discriminator.*Only `probe`"):
                command(model)
    for command in (*commands, lambda model: probe(model, "swag")):
        with pytest.raises(CaliNetError, match="head is random"):
            command(under_a_head)


@pytest.mark.parametrize("task", ["swag", "hellaswag"])
def test_the_example_fine_tunes_on_choices(task, model_folder, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    options = list(ANSWERS.values())
    turns = [(options[-i:] + options[:-i], i) for i in range(4)] * 2  # "city" is always right
    path = tmp_path / "rows"
    if task == "swag":
        header = "startphrase,sent1,sent2,ending0,ending1,ending2,ending3,label\n"
        path.write_text(header + "".join(f"It is. The,It is.,The,{','.join(o)},{i}\n" for o, i in turns))
    else:
        rows = ({"ctx_a": "It is.", "ctx_b": "the", "endings": o, "label": i} for o, i in turns)
        path.write_text("\n".join(map(json.dumps, rows)))
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "fine_tune_on_choices.py"))
    example["main"](str(model_folder("bert")), task, path, path, tmp_path / "tuned", epochs=15, rate=3e-3)
    assert capsys.readouterr().out.endswith(" zero-shot, 100.0% fine-tuned\n")
    assert tf.AutoConfig.from_pretrained(tmp_path / "tuned").architectures == ["BertForMultipleChoice"]
