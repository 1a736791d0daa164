import codecs
import csv
import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tiny
from calinet_peft import Assessment, Calibration, CaliNetError, Evaluation, Reply, assess, evaluate, read_facts
from calinet_peft.report.text import printable

STORED = Path(__file__).parents[1] / "stored" / "version-1"


def sheet(result, folder):
    result.save_csv(folder / "sheet.csv", overwrite=True)
    with (folder / "sheet.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def page(result, folder):
    result.save_html(folder / "page.html", overwrite=True)
    return (folder / "page.html").read_text("utf-8")


@pytest.mark.parametrize(("measure", "kind"), [(assess, Assessment), (evaluate, Evaluation)])
def test_a_measured_result_reloads_to_the_same_report(measure, kind, model_folder, tmp_path):
    result = measure(model_folder("gpt2"), tiny.FACTS, progress=False)
    result.save(tmp_path / "result.json")
    loaded = kind.load(tmp_path / "result.json")
    assert loaded == result
    assert page(loaded, tmp_path) == page(result, tmp_path)
    assert "The model has 0 of 3 facts right." in page(loaded, tmp_path)
    rows = sheet(loaded, tmp_path)
    assert [(row["subject"], float(row["cka"])) for row in rows] == [(f.subject, f.cka) for f in result.facts]
    assert ("rank" in rows[0]) == (kind is Assessment)


def test_aliases_are_stored_shown_and_read_again(model_folder, tmp_path):
    aliases = [["Royal", "Port <R>"], ["Cymraeg; Welsh"], []]
    facts = [fact | {"aliases": names} for fact, names in zip(tiny.FACTS, aliases, strict=True)]
    evaluate(model_folder("gpt2"), facts, progress=False).save(tmp_path / "result.json")
    result = Evaluation.load(tmp_path / "result.json")
    assert [fact.aliases for fact in result.facts] == aliases
    assert "or <bdi>Port &lt;R&gt;</bdi>" in page(result, tmp_path)
    assert not any("Any of the table's objects" in note for note in result.notes)
    result.save_csv(tmp_path / "sheet.csv")
    assert [list(fact.aliases) for fact in read_facts(tmp_path / "sheet.csv")] == aliases


def test_a_calibration_reloads_whole(made, tmp_path):
    made.hostile().save(tmp_path / "calibration.json")
    assert Calibration.load(tmp_path) == made.hostile()


def test_the_report_of_a_version_1_adapter_opens(tmp_path):
    result = Calibration.load(STORED)
    assert "1 fact, 1 calibrated, with 16 slots" in str(result)
    assert "<h1>The checks failed: 0 of 1 fact holds, " in page(result, tmp_path)
    assert [(row["subject"], row["result"]) for row in sheet(result, tmp_path)] == [("Zorvia", "Partly right")]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda stored: "{", "is not JSON"),
        (lambda stored: "[]", "has no format_version"),
        (lambda stored: json.dumps(stored | {"format_version": 2}), "Upgrade calinet-peft"),
        (lambda stored: json.dumps(stored | {"facts": []}), "lists no facts"),
        (lambda stored: json.dumps(stored | {"facts": [stored["facts"][0] | {"cka": "high"}]}), "at facts.0.cka"),
    ],
)
def test_a_damaged_result_is_refused(spoil, message, tmp_path):
    (tmp_path / "result.json").write_text(spoil(json.loads((STORED / "calibration.json").read_bytes())))
    with pytest.raises(CaliNetError, match=message):
        Calibration.load(tmp_path / "result.json")


def test_a_missing_result_or_one_of_another_class_is_refused(tmp_path):
    with pytest.raises(CaliNetError, match=r"Cannot read .*calibration\.json"):
        Calibration.load(tmp_path)
    with pytest.raises(CaliNetError, match="the class Assessment"):
        Assessment.load(STORED)


@pytest.mark.parametrize("method", ["save_html", "save_csv"])
def test_a_file_is_replaced_only_when_asked_and_only_whole(method, made, tmp_path, monkeypatch):
    save, path = getattr(made.mixed(), method), tmp_path / "report"
    path.write_text("mine")
    with pytest.raises(CaliNetError, match="exists already"):
        save(path)

    def full_disk(draft, content):
        draft.touch()
        raise OSError("No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(Path, "write_bytes", full_disk)
        with pytest.raises(CaliNetError, match="could not be written"):
            save(path, overwrite=True)
    assert {file: file.read_text() for file in tmp_path.iterdir()} == {path: "mine"}
    save(path, overwrite=True)
    assert "São Tomé" in path.read_text("utf-8")


def test_the_sheet_keeps_the_order_of_the_table_and_reads_as_facts(made, tmp_path):
    result = made.mixed()
    rows = sheet(result, tmp_path)
    labels = ["Already right", "Corrected", "Partly right", "Not scored", "Wrong", "Got worse"]
    assert [row["result"] for row in rows] == labels
    worse = {"said_before": "Port Royal", "said_after": "Newtown", "wordings_right_after": "2", "cka_after": "200.0"}
    assert worse.items() <= rows[-1].items()
    assert (rows[3]["cka_after"], rows[3]["problem"]) == ("", "The tokenizer cannot spell it.")
    assert (tmp_path / "sheet.csv").read_bytes().startswith(codecs.BOM_UTF8)
    again = [(fact.subject, fact.relation, fact.object, fact.prompt) for fact in read_facts(tmp_path / "sheet.csv")]
    assert again == [(fact.subject, fact.relation, fact.object, None) for fact in result.facts]


@given(st.builds(str.__add__, st.sampled_from(["", "=", "+", "-", "@", " =", "\t=", "\r", "＝", '",=']), st.text()))
def test_no_cell_is_a_formula_and_none_is_lost(made, tmp_path_factory, text):
    result = made.calibration([made.fact(text, relation=text, object=text, row_prompt=text, problem=text)])
    (row,) = sheet(result, tmp_path_factory.getbasetemp())
    assert not any(cell.lstrip().startswith(("=", "+", "-", "@", "＝")) for cell in row.values())
    for column in ("subject", "relation", "object", "prompt", "said_after", "problem"):
        assert row[column] in (printable(text), f"'{printable(text)}")


def test_values_stay_as_typed_in_the_sheet(made, tmp_path):
    values = ["007", "1990", "NA", 'a, "b"; c', "Yo-Yo Ma", "東京"]
    assert [row["subject"] for row in sheet(made.calibration(list(map(made.fact, values))), tmp_path)] == values


def test_a_page_over_the_limit_keeps_the_failures_and_says_so(made, tmp_path, monkeypatch):
    monkeypatch.setattr("calinet_peft.report.page.MAX_LISTED", 30)
    text = page(made.large(200), tmp_path)
    assert "holds the first 30 of 200 facts" in text
    assert ">Company 199<" in text
    assert ">Company 198<" not in text


def test_what_a_notebook_stores_is_bounded(made):
    long = "w" * 2000
    facts = [made.fact(long, "-" * 50, "-" * 50, relation=long, object=long, problem=long)] * 300
    result = made.calibration(facts, [made.effect("known_facts", 300, 300)], notes=[long] * 300, model_name=long[:99])
    assert len(result._repr_html_()) < 50_000
    assert "The first 10 of 300 facts" in result._repr_html_()
    assert len(repr(result)) < 200


def test_a_reply_shows_in_a_notebook():
    reply = Reply("<b>[Y]", "<i>", "\x1b")
    assert re.findall(r"<td>(?:<b>)?([^<]*)", reply._repr_html_()) == ["&lt;b&gt;[Y]", "&lt;i&gt;", r"\x1b"]
    assert "adapter" not in replace(reply, base_answer=None)._repr_html_()


def test_the_sheet_loses_its_apostrophes_when_read_again(made, tmp_path):
    values = ["-40", "+93", "@home", "=A1", "'=A1", "'t Hooft"]
    made.calibration([made.fact(text, object=text, aliases=["-x"]) for text in values]).save_csv(tmp_path / "r.csv")
    assert [(f.subject, f.object, f.aliases) for f in read_facts(tmp_path / "r.csv")] == [
        (v, v, ("-x",)) for v in values
    ]
    (tmp_path / "own.csv").write_text("subject,relation,object\na,b,'-40")
    assert read_facts(tmp_path / "own.csv")[0].object == "'-40"
