import pytest
import short_runs

import tiny
from calinet_peft import CaliNetError
from calinet_peft.editing.suitability import check_trainable
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns

REFORMER = {"attn_layers": ["local"] * 2, "axial_pos_embds": False, "num_hidden_layers": None}


def test_a_model_that_gives_no_gradient_is_refused():
    scorer = make_scorer(tiny.stranger("reformer", **REFORMER).requires_grad_(False), tiny.tokenizer("roberta"))
    with pytest.raises(CaliNetError, match="no gradient"):
        check_trainable(scorer, find_ffns(scorer.model))


def test_an_ffn_that_reads_pooled_tokens_is_refused_and_its_neighbours_are_not():
    scorer = make_scorer(tiny.stranger("funnel", **tiny.FUNNEL), tiny.tokenizer("roberta"))
    ffns = find_ffns(scorer.model)
    check_trainable(scorer, [ffns[0], ffns[-1]])
    with pytest.raises(CaliNetError, match=ffns[1].name):
        check_trainable(scorer, ffns)


def test_calibrate_refuses_before_it_asks_the_model_anything():
    model = tiny.stranger("reformer", **REFORMER)
    rows = short_runs.rows_read(model)
    with pytest.raises(CaliNetError, match="no gradient"):
        short_runs.run("roberta", model)
    assert len(rows) < 10


@pytest.mark.parametrize(("depth", "kind"), [(tiny.LAYERS, "token"), (tiny.DEEP, "fact")])
def test_a_model_that_pads_prompts_further_is_calibrated(depth, kind, monkeypatch):
    short_runs.smallest(monkeypatch)
    result = short_runs.run("roberta", tiny.stranger("longformer", attention_window=64, num_hidden_layers=depth))
    assert kind in short_runs.kinds(result)
    assert result.after.first_wording_match == 1
