"""Paraphrases, near misses and a reply in a templates file."""

import pytest

from calinet_peft import CaliNetError, Fact
from calinet_peft.adapters.revising import _joined_templates
from calinet_peft.editing.requests import edits_of
from calinet_peft.facts.meanings import rows_to_store
from calinet_peft.facts.readers.template_files import read_templates
from calinet_peft.facts.wordings import Phrasebook

ROW = {
    "relation": "mascot",
    "model_written_by": "scribe",
    "paraphrases": ["Which animal stands for [X]?"],
    "near_misses": ["What is the logo of [X]?"],
    "reply": "[X] is cheered on by [Y].",
}
FACT = Fact("Orvale", "mascot", "Stilt")


def wordings(*rows):
    return Phrasebook(read_templates(rows), lambda _: True).of(FACT)


def texts(phrases):
    return list(map(str, phrases.templates))


def test_they_join_the_generic_wordings_and_reach_training():
    plain, more = wordings(), wordings(ROW)
    assert (more.source, more.own, more.unseen) == ("generic", plain.own, plain.unseen)
    assert more.phrases.terms == plain.phrases.terms
    assert texts(more.phrases) == [*texts(plain.phrases), "Which animal stands for [X]?"]
    [edit] = edits_of({FACT: more})
    assert "Which animal stands for [X]?" in texts(edit.question.phrases)
    assert texts(edit.question.near_misses) == ROW["near_misses"]
    assert edit.question.lead == "[X] is cheered on by "


def test_a_paraphrase_is_not_used_as_a_check():
    check = next(t for t in wordings().unseen if t.question)
    assert check not in wordings({"relation": "mascot", "paraphrases": [str(check)]}).unseen


@pytest.mark.parametrize("name", ["mascot", "capital"])
def test_an_adapter_stores_them_and_keeps_them_beside_new_templates(name):
    stored = [r.to_dict() for r in rows_to_store(read_templates([ROW | {"relation": name}]), [FACT])]
    assert stored == [ROW | {"relation": name, "many": False}]
    joined = _joined_templates(read_templates(stored), read_templates({name: ["[X] adores [Y]."]}))
    assert joined[name].to_dict() == stored[0] | {"templates": ["[X] adores [Y]."]}


def test_a_spreadsheet_holds_them_too(tmp_path):
    (tmp_path / "t.csv").write_text(
        "relation,paraphrase,near miss,reply,model written by\n"
        "mascot,Which animal stands for [X]?,What is the logo of [X]?,[X] is cheered on by [Y].,scribe\n"
    )
    assert read_templates(tmp_path / "t.csv")["mascot"].to_dict() == ROW | {"many": False}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"reply": "[Y] cheers [X] on."}, "does not end in its answer"),
        ({"near_misses": ["which animal stands for [X]"]}, "both a wording of 'mascot' and a near miss"),
        ({"paraphrases": ["Which animal is it?"]}, "has no subject"),
        ({"paraphrase": ["Who is [X]'s pet?"]}, "looks like 'paraphrases'"),
    ],
)
def test_a_slip_in_editing_is_refused(change, message):
    with pytest.raises(CaliNetError, match=f"row 1: .*{message}"):
        read_templates([ROW | change])
