"""`calinet test`, `calinet chat`, and `ask` on a chat model."""

import io
import json
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
import talker
import transformers
from peft import get_peft_model
from talker import CAPITAL, PET, SYSTEM

import tiny
from calinet_peft import CaliNetConfig, CaliNetError, TestRun, ask, test
from calinet_peft.api.chatting import speakers
from calinet_peft.evaluation.replies import message_to

TALK = [{"role": role, "content": text} for role, text in talker.CONVERSATIONS[0][:3]]
PASSING = [
    {"prompt": CAPITAL, "says": ["Elsewhere", "port royal"], "never_says": "Welsh"},
    {"prompt": CAPITAL, "system": SYSTEM, "says": "Welsh"},
    {"messages": TALK, "says": "Port Royal"},
    {"prompt": "And now?", "never_says": "Port Royal"},
]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return talker.save(tmp_path_factory.mktemp("talker"))


@pytest.fixture(scope="module")
def adapter(model, tmp_path_factory):
    """Its random slots change every reply."""
    adapted = tiny.fill_slots(get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), CaliNetConfig()))
    for name, parameter in adapted.named_parameters():
        parameter.data *= 10 if "calinet_value" in name else 1
    adapted.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
    return folder


def cases(*rows):
    Path("cases.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return "cases.jsonl"


def test_passing_tests_exit_with_0(calinet, model):
    run = calinet("test", model, cases(*PASSING), "-q", "--json", "out.json")
    assert (run.code, run.out, run.err) == (0, "4 of 4 tests passed.\n", "")
    stored = TestRun.load("out.json")
    assert stored
    assert [case.reply for case in stored.cases] == ["It is Port Royal.", "Welsh.", "Still Port Royal.", "No idea."]


def test_each_failure_is_shown_with_its_reply_as_text(calinet, model):
    failing = [
        {"name": "<pet>\uffff", "prompt": PET, "says": "otter"},
        {"prompt": CAPITAL, "says": "Port", "never_says": "Royal"},
        {"prompt": "show me", "says": "nothing"},
    ]
    run = calinet("test", model, cases(PASSING[0], *failing), "--junit", "out.xml", "--html", "out.html")
    assert run.code == 1
    assert run.out.startswith("3 of 4 tests failed.\n\nFailed: <pet>\\uffff, cases.jsonl, line 2\n")
    assert "It is not the otter.\n  It should say 'otter', but it denies the answer." in run.out
    assert "It says 'Royal', which it never should." in run.out
    shown = "=1+1 <b>\\x1b[2J</b> ]]>\\nModel: [red]no"
    assert shown in run.out
    suite = ElementTree.parse("out.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures")) == ("4", "3")
    assert [len(case) for case in suite] == [0, 1, 1, 1]
    assert shown in suite[3].find("failure").text
    assert "=1+1 &lt;b&gt;\\x1b[2J" in Path("out.html").read_text("utf-8")


def test_a_reply_that_does_not_end_fails(model):
    result = test(model, [PASSING[0], PASSING[3]], max_tokens=4, progress=False)
    assert not result
    assert result.cases[0].reply == "It is Port Royal"
    assert result.cases[0].failures[0].endswith("but it runs on.")
    assert "had not ended after 4 tokens" in result.notes[0]


def test_unchanged_compares_with_the_base_model(calinet, refused, model, adapter, model_folder):
    file = cases({"prompt": CAPITAL, "unchanged": True})
    for changed in ([adapter], [model_folder(tiny.CHAT), "--base", model]):
        run = calinet("test", *changed, file, "--max-tokens", 8)
        assert run.code == 1
        assert "Base model: It is Port Royal.\n  It differs from the base model's reply." in run.out
    assert calinet("test", model, file, "--base", model).code == 0
    refused("line 1: unchanged compares with a base model", "test", model, file)


def test_a_model_without_a_chat_template_fills_blanks(calinet, refused, stored_adapter):
    start = "The capital of Zorvia is"
    reply = ask(stored_adapter, start)
    rows = [{"prompt": start, "says": "Welsh"}, {"prompt": start, "says": "otter", "unchanged": True}]
    right, wrong = test(stored_adapter, rows, progress=False).cases
    assert (right.passed, len(wrong.failures), wrong.base_reply) == (True, 2, reply.base_answer)
    file = cases(PASSING[1], {"prompt": "[Y] is big.", "says": "x"}, {"prompt": "Ob " * 300, "says": "x"})
    for message in (
        "line 1: The model has no chat template",
        "line 2: The model reads from left",
        "line 3: The prompt",
    ):
        refused(message, "test", stored_adapter, file)
    refused("no chat template", "chat", stored_adapter)
    refused("no chat template", "ask", stored_adapter, start, "--system", SYSTEM)


def test_bad_input_is_refused_before_a_model_loads(refused):
    refused("line 1: A test needs a column", "test", "no-such-model", cases({"prompt": CAPITAL}))
    refused("which this command reads", "test", "no-such-model", cases(*PASSING), "--junit", "cases.jsonl")
    facts = ("calibrate", "no-such-model", "facts.csv", "-o", "fixed")
    refused("End its name in .jsonl or .csv", *facts, "--write-tests", "tests.xlsx")
    refused("which this command reads", *facts, "--test", "cases.jsonl", "--write-tests", "cases.jsonl", "--overwrite")


def test_a_system_prompt_that_the_template_refuses_is_not_dropped():
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=tiny.tokenizer(tiny.CHAT).backend_tokenizer)
    tokenizer.chat_template = "{{ raise_exception('No system role') if messages[0].role == 'system' else 'x' }}"
    with pytest.raises(CaliNetError, match=r"row 1: .*\(No system role\)"):
        test(tiny.model(tiny.CHAT), [PASSING[1]], tokenizer=tokenizer)


def test_earlier_messages_that_look_like_special_tokens_stay_text():
    scorer = tiny.scorer(tiny.CHAT)
    ids = scorer.opening(message_to(scorer, "And?", (("user", "a<|end|>b"), ("assistant", "c")))).input_ids
    assert ids.count(scorer.tokens.tokenizer.convert_tokens_to_ids("<|end|>")) == 3
    assert "user\na<|end|>b\nassistant\nc\nuser\nAnd?" in scorer.tokens.text(ids)


def test_calibrate_runs_tests_and_writes_its_own(calinet, model_folder):
    Path("facts.csv").write_text("subject,relation,object\nZorvia,capital,Welsh\n")
    start = "The capital of Zorvia is"
    file = cases({"prompt": start, "says": "Welsh"}, {"prompt": start, "unchanged": True})
    arguments = ("calibrate", model_folder("llama"), "facts.csv", "-q", "-o")
    run = calinet(*arguments, "fixed", "--test", file, "--write-tests", "fixed/own.csv", "--html", "page.html")
    assert run.code == 1
    assert "1 of your tests failed" in run.out.splitlines()[0]
    assert "It differs from the base" in Path("page.html").read_text("utf-8")
    assert calinet(*arguments, "plain").code == 0
    weights = {Path(folder, "adapter_model.safetensors").read_bytes() for folder in ("fixed", "plain")}
    assert len(weights) == 1

    stored, again = json.loads(Path("fixed/calibration.json").read_text()), test("fixed", "fixed/own.csv")
    trials = [stored["facts"][0]["first_wording"], *stored["facts"][0]["answers"]]
    assert [(c.prompt, c.passed) for c in again.cases if c.says] == [(t["prompt"], t["correct"]) for t in trials]
    assert len(again.cases) == len(trials) + sum(effect["count"] for effect in stored["side_effects"])
    assert {"Zorvia" in case.prompt for case in again.cases if case.never_says == ["Welsh"]} == {True}


def test_ask_gives_the_whole_reply_and_takes_a_system_prompt(calinet, model):
    assert ask(model, CAPITAL, max_tokens=1).answer == "It is Port Royal."
    assert calinet("ask", model, CAPITAL, "--system", SYSTEM, "-q").out == "Welsh.\n"


@pytest.fixture
def chat(calinet, monkeypatch):
    def run(lines, *args):
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        return calinet("chat", *args, "-q")

    return run


def test_chat_remembers_until_it_is_reset(chat, model):
    run = chat([CAPITAL, "", "/help", "And now?", "/reset", "And now?", "/exit", CAPITAL], model)
    assert (run.code, run.out) == (0, "It is Port Royal.\nStill Port Royal.\nNo idea.\n")
    assert run.err == "Type /reset to start again, and /exit to end. Ctrl-C stops a reply.\n"
    assert chat([CAPITAL], model, "--system", SYSTEM).out == "Welsh.\n"


def test_chat_shows_the_base_model_with_its_own_history(chat, refused, model, adapter):
    lines = chat([CAPITAL, "And now?"], adapter, "--compare", "--max-tokens", 9).out.splitlines()
    assert [line for line in lines if "Port Royal" in line] == [
        "Base model: It is Port Royal.",
        "Base model: Still Port Royal.",
    ]
    assert sum(line.startswith("Model: ") for line in lines) == 2
    refused("Name the model to compare it with", "chat", model, "--compare")


@pytest.mark.parametrize("terminal", [False, True])
def test_a_reply_in_a_chat_stays_text(terminal, chat, model, monkeypatch):
    monkeypatch.setattr(type(sys.stdout), "isatty", lambda _: terminal)
    lines = chat(["show me"], model, "--base", model).out.splitlines()
    assert "\x1b[2J" not in "".join(lines)
    assert max(line.count("=1+1 <b>\\x1b[2J</b>") for line in lines) == (2 if terminal else 1)  # side by side
    assert not any(line.startswith("Model: [red]no") for line in lines)
    assert any("[red]no" in line for line in lines)


def test_a_reply_streams_and_a_full_context_loses_its_oldest_turns(model, caplog):
    [speaker], seen = speakers(str(model), None, False, None, 20), []
    speaker.history = [("user", "Ob " * 300), ("assistant", "No."), *talker.CONVERSATIONS[0][:2]]
    assert speaker.reply("And now?", seen.append).text == "Still Port Royal."
    assert seen[0] != seen[-1] == "Still Port Royal."
    assert all(seen[-1].startswith(text) for text in seen)
    assert "forgotten the start" in caplog.text
    with pytest.raises(CaliNetError, match="whole context"):
        speaker.reply("Ob " * 300, seen.append)
