"""What a run holds still while it trains, and whether it measures on other prompts than those."""

from types import SimpleNamespace

import pytest
import short_runs

import tiny
from calinet_peft import CaliNetError, Fact
from calinet_peft.adapters.previous import PreviousAdapter
from calinet_peft.adapters.revising import joined
from calinet_peft.api import calibrating
from calinet_peft.evaluation.evaluation_set import EvaluationSet
from calinet_peft.facts.corpus import names
from calinet_peft.facts.readers.inputs import Inputs
from calinet_peft.facts.revision import apart_from
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring.tokens import Tokens

ARN, BEX = Fact("Zorvia", "capital", "Arn"), Fact("Zorvia", "capital", "Bex")
ASKED = Fact("Zorvia", "capital", "Arn", "Where is Zorvia run from?")
EAST, WEST = (Fact("Zorvia", "shares border with", name) for name in ("Estia", "Wessia"))
OTHER = Fact("Estia", "capital", "Dun")


@pytest.fixture
def rehearse(monkeypatch):
    """Runs `calibrate` without training, and gives the result, the facts to teach and to spare, and the checks."""
    seen = {}

    def edit(job, scorer, plan, kept):
        seen["facts"] = SimpleNamespace(taught=plan.taught, kept=kept)
        return [], {}

    def locality(eval_set, scorer):
        seen["checks"] = {**eval_set.locality, "nearby_facts": list(eval_set.nearby.values())}
        return {}

    monkeypatch.setattr(calibrating, "_edit", edit)
    monkeypatch.setattr(EvaluationSet, "_locality", locality)
    return lambda facts, **options: (short_runs.run("t5", facts=facts, **options), seen["facts"], seen["checks"])


def test_an_object_that_is_not_taught_is_not_kept_against_its_fellow(rehearse):
    unspellable = [Fact(subject, EAST.relation, "東京") for subject in ("Zorvia", "Estia")]
    assert tiny.scorer("t5").tokens.unspellable("東京")
    _, facts, _ = rehearse([EAST, *unspellable])
    assert (list(facts.taught), list(facts.kept)) == ([EAST], unspellable[1:])


def test_what_is_named_to_keep_is_no_longer_a_probe(rehearse):
    _, _, checks = rehearse([ARN])
    question = checks["unrelated_questions"][0]
    country = next(name for name in names()["country"] if any(name in str(p) for p in checks["other_subjects"]))
    keep = [Fact("Zorvia", "", "Welsh", str(question)), Fact(country, "capital", "Welsh")]
    for kept in keep:
        _, facts, checks = rehearse([ARN], keep=[kept])
        anchors = {template.about(kept.subject) for template in facts.kept[kept].taught}
        assert all(checks[kind] for kind in ("unrelated_questions", "other_subjects"))
        assert not anchors & {prompt for prompts in checks.values() for prompt in prompts}


def test_a_well_known_fact_is_checked_unless_training_protects_it(rehearse):
    facts = [Fact("New Norway", "capital", "Arn")]
    for keep, count in (None, 1), ([Fact("Norway", "capital", "Oslo")], 0):
        _, _, checks = rehearse(facts, keep=keep)
        assert sum("Norway" in str(prompt) for prompt in checks["nearby_facts"]) == count


def test_a_rows_own_prompt_is_no_probe(rehearse):
    death = Phrasebook({}, bool).of(Fact("Ob", "place of death", "Ulm")).unseen
    rows = [Fact("Ob", "place of birth", "Ulm"), *(Fact("Ob", "", "Arn", str(template)) for template in death)]
    for seed in range(3):
        _, _, checks = rehearse(rows, seed=seed)
        assert not {template.about("Ob") for template in death} & set(checks["related_questions"])


def test_a_fact_to_keep_that_a_taught_object_may_displace_is_warned_of_once(rehearse):
    result, _, _ = rehearse([EAST], keep=[WEST, EAST, OTHER])
    (warning,) = result.warnings
    assert "Could not protect 1 fact to keep (Zorvia / shares border with / Wessia)" in warning
    assert joined(
        PreviousAdapter([EAST], keep=[WEST, OTHER]), Inputs([ARN], {}, []), [], Tokens(tiny.tokenizer("gpt2"))
    )[0].keep == [OTHER]


@pytest.mark.parametrize(
    ("earlier", "facts", "given", "kept"),
    [
        ([EAST], [], [WEST], [EAST, WEST]),
        ([ARN], [], [ASKED], [ARN, ASKED]),
        ([ARN], [], [ARN], [ARN]),
        ([ARN, EAST], [], [BEX], [EAST, BEX]),
        ([ARN, EAST], [BEX], [], [EAST]),
    ],
)
def test_earlier_facts_to_keep_go_only_where_a_new_row_contradicts_them(earlier, facts, given, kept):
    assert (
        joined(PreviousAdapter([OTHER], keep=earlier), Inputs(facts, {}, given), [], Tokens(tiny.tokenizer("gpt2")))[
            0
        ].keep
        == kept
    )


def test_keeping_what_the_adapter_has_changed_points_to_withdrawal():
    held = Fact("Zorvia", "capital", "Bex", origin="the adapter")
    with pytest.raises(CaliNetError, match="name the adapter's fact in --withdraw"):
        apart_from([held], [ARN], Phrasebook({}, bool))
