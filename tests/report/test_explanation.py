from calinet_peft.analysis.explain.findings import Firing, Value
from calinet_peft.report.explanation_parts import sections


def slot(index, token, strength):
    firings = [Firing("Ob", "capital", "Arn", "[Y]", token, True, strength)] if strength else []
    return Value("answer", "", 1, [index], None, [token], len(firings), firings, None, None, None)


def test_copies_of_one_token_do_not_crowd_out_the_others():
    slots = [slot(i, *each) for i, each in enumerate([("idle", 0), (".", 0.8), (".", 0.9), ("Arn", 0.1), (".", 0.7)])]
    assert [value.indices for value in sections(slots, 4)[0].shown] == [[2], [3], [1], [4]]
