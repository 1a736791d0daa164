"""Two real processes. They are launched once, and the checks read their notes."""

import json
from collections import Counter

import pytest
import torch
import two_processes

from calinet_peft import assess, evaluate
from calinet_peft.cli.launching import launch


def test_two_processes(tmp_path):
    done = two_processes.launch(two_processes.__file__, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    notes = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in (0, 1)]
    for check in CHECKS:
        check(*notes)
    left = ["0.json", "1.json", "auto-0", "caches", "resumed", "resumed-paper"]
    assert sorted(path.name for path in tmp_path.iterdir()) == left
    assert sorted(path.name for path in (tmp_path / "caches").iterdir()) == ["alone-0", "together-0"]
    assert json.loads((tmp_path / "auto-0/calibration.json").read_text())["settings"]["processes"] == 2


def test_the_launched_command_prints_and_writes_once(tmp_path, model_folder):
    (tmp_path / "facts.csv").write_text("subject,prompt,object\nZorvia,Zorvia is ruled from,Welsh\n")
    options = ("facts.csv", "-o", "fixed", "--html", "page.html", "--quiet")
    done = two_processes.launch("-m", "calinet_peft", "calibrate", model_folder("gpt2"), *options, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("1 fact, 1 calibrated") == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["facts.csv", "fixed", "page.html"]
    assert json.loads((tmp_path / "fixed/calibration.json").read_text())["settings"]["processes"] == 2


def they_measure_what_one_does(first, second):
    alone = two_processes.measured(evaluate)
    assert first["evaluate"] == second["evaluate"]
    assert first["evaluate"]["after"]["ori_perplexity"] == pytest.approx(alone["after"]["ori_perplexity"], rel=1e-4)
    assert [fact["answers"] for fact in first["evaluate"]["facts"]] == [fact["answers"] for fact in alone["facts"]]
    assert first["assess"] == second["assess"]
    for shared, single in zip(first["assess"]["facts"], first["assess alone"]["facts"], strict=True):
        assert shared == single | {"cka": pytest.approx(single["cka"], rel=1e-4)}


def each_reads_a_share_and_not_the_same_one(first, second):
    """The main process alone trains the subject code and the common value, so its share is the larger."""
    for recipe, alone in (("auto", first["alone"]), ("paper", second["alone"])):
        ours, theirs = (Counter(map(tuple, each[recipe]["rows"])) for each in (first, second))
        assert min(ours.total(), theirs.total()) > len(alone["rows"]) / 3
        assert ours.total() + theirs.total() < 1.1 * len(alone["rows"])
        prompts = Counter({row: count for row, count in ours.items() if len(row) > 1})  # decoding feeds back one token
        assert (prompts & theirs).total() < prompts.total() / 2


def each_teaches_its_own_facts(first, second):
    for recipe in ("auto", "tokens"):
        assert len(first[recipe]["taught"]) == len(second[recipe]["taught"]) == 1
        assert sorted(first[recipe]["taught"] + second[recipe]["taught"]) == sorted(first["alone"]["taught"])


def each_trains_the_papers_slots_on_its_own_half_batch(first, second):
    steps = list(zip(second["alone"]["batches"], first["paper"]["batches"], second["paper"]["batches"], strict=True))
    assert len(steps) == 24
    assert all(len(ours) == len(theirs) == (len(whole) + 1) // 2 for whole, ours, theirs in steps)
    assert first["paper"]["batches"] != second["paper"]["batches"]


def they_end_with_one_adapter_that_has_learned(first, second):
    for recipe in ("auto", "tokens", "through the model", "paper"):
        assert [first[recipe][part] for part in ("slots", "report")] == [second[recipe][p] for p in ("slots", "report")]
    for recipe in ("tokens", "paper"):
        assert first[recipe]["report"]["after"]["first_wording_match"] == 1
    shared, alone = (second[run]["report"] for run in ("tokens", "tokens alone"))
    assert shared["side_effects"][0]["unchanged"] >= alone["side_effects"][0]["unchanged"] - 0.1 > 0


def their_fact_slots_have_the_owners_and_keys_that_one_process_gives_them(first, second):
    def owners(run):
        groups = first[run]["report"]["settings"]["slots"]
        return {(g["module"], g["kind"]): sorted(g["subjects"]) for g in groups if g["kind"] != "token"}

    assert owners("auto") == owners("alone")
    assert {"key", "eraser", "fact"} <= {kind for _, kind in owners("auto")}
    name = next(name for name in first["auto"]["slots"] if "calinet_key.default.weight" in name)
    shared, alone = (torch.tensor(first[run]["slots"][name]) for run in ("auto", "alone"))
    assert shared.shape == alone.shape
    assert (torch.cdist(shared, alone).amin(1) < 0.05 * shared.norm(dim=1)).all()


def a_failure_in_one_ends_both(first, second):
    assert all("different facts" in each["other facts"] for each in (first, second))
    assert all("exists already" in each["output in use"] for each in (first, second))
    assert first["error"] == "CaliNetError: Process 1 failed: MemoryError('no room')"
    assert second["error"] == "MemoryError: no room"
    assert second["interrupt"].startswith("KeyboardInterrupt")
    assert all("Another process has stopped" in first[case] for case in ("interrupt", "death"))


def they_resume(first, second):
    for each in (first, second):
        assert each["resumed"]["slots"] == each["auto"]["slots"]
        assert each["resumed"]["taught"] == []
        assert each["resumed paper"]["slots"] == each["paper"]["slots"]
        assert len(each["resumed paper"]["batches"]) == 24 - 8


CHECKS = (
    they_measure_what_one_does,
    each_reads_a_share_and_not_the_same_one,
    each_teaches_its_own_facts,
    each_trains_the_papers_slots_on_its_own_half_batch,
    they_end_with_one_adapter_that_has_learned,
    their_fact_slots_have_the_owners_and_keys_that_one_process_gives_them,
    a_failure_in_one_ends_both,
    they_resume,
)


def test_a_program_that_was_not_launched_works_alone():
    assert two_processes.measured(assess, distributed=True) == two_processes.measured(assess)


def test_a_command_in_a_clusters_shell_waits_for_no_other_process(monkeypatch):
    monkeypatch.setattr("calinet_peft.runtime.processes.together", lambda: pytest.fail("It tried to join others."))
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    ran = []
    launch(lambda: ran.append(True))
    assert ran
