"""An interrupted run goes on from its saved work, and no other run does."""

import copy
import shutil

import pytest
import short_runs
import torch
from short_runs import interrupted

import tiny
from calinet_peft import CaliNetError


@pytest.fixture(autouse=True)
def short(monkeypatch):
    short_runs.shorten(monkeypatch)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


@pytest.mark.parametrize(
    ("options", "stops"),
    [
        ({"family": "llama", "layers": 0}, [("slots", 9)]),
        ({"family": "bert", "recipe": "paper"}, [("states", 1), ("slots", 9), ("slots", 5)]),
    ],
    ids=["through the model", "paper"],
)
def test_the_papers_recipe_repeats_only_what_was_lost_and_gives_the_same_files(options, stops, tmp_path, monkeypatch):
    steps, step = [], torch.optim.Adam.step
    monkeypatch.setattr(torch.optim.Adam, "step", lambda optimizer: steps.append(step(optimizer)))
    model = tiny.model(options.get("family", "gpt2"))
    rows = short_runs.rows_read(model)
    short_runs.run(model=model, output=tmp_path / "whole", **options).model.unload()
    whole_rows, whole_steps = len(rows), len(steps)

    steps.clear()
    for stage, save in stops:
        interrupted(stage, save, model=model, output=tmp_path / "fixed", **options)
        assert sorted(path.name for path in tmp_path.iterdir()) == [".calinet-unfinished-fixed", "whole"]
    rows.clear()
    short_runs.run(model=model, output=tmp_path / "fixed", **options)
    assert contents(tmp_path / "fixed") == contents(tmp_path / "whole")
    assert len(steps) == whole_steps + sum(stage == "slots" for stage, _ in stops)
    assert len(rows) < 0.6 * whole_rows  # verification is never kept
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fixed", "whole"]


@pytest.mark.parametrize(
    ("depth", "stages"),
    [
        (tiny.DEEP, ["assessment", "code", "gates", "names", "keys", "subjects", "values"]),
        (tiny.LAYERS, ["answers", "tokens"]),
    ],
    ids=["fact slots", "token slots"],
)
def test_a_run_that_is_stopped_at_each_stage_gives_the_same_files(depth, stages, tmp_path, monkeypatch):
    """Both runs start with an empty cache, so the one that resumes finds entries that it did not have at first."""
    short_runs.smallest(monkeypatch, subjects_per_batch=1)
    model, work = tiny.model("gpt2", depth=depth), tmp_path / ".calinet-unfinished-fixed"
    rows = short_runs.rows_read(model)
    monkeypatch.setenv("CALINET_CACHE", str(tmp_path / "one cache"))
    short_runs.run(model=model, output=tmp_path / "whole").model.unload()
    whole_rows = len(rows)

    monkeypatch.setenv("CALINET_CACHE", str(tmp_path / "another cache"))
    for stage in stages:
        interrupted(stage, 1, model=model, output=tmp_path / "fixed")
        if stage in ("keys", "values", "tokens"):  # between its two batches too
            interrupted(stage, 2, model=model, output=tmp_path / "fixed")
            assert len(list(work.rglob(f"*-{stage}-of-1-by-1.safetensors"))) == 1
    rows.clear()
    short_runs.run(model=model, output=tmp_path / "fixed")
    assert contents(tmp_path / "fixed") == contents(tmp_path / "whole")
    assert len(rows) < 0.75 * whole_rows
    assert not work.exists()


@pytest.fixture(scope="module")
def assessed(tmp_path_factory):
    """A folder with the work of a run that was stopped after its assessment."""
    folder = tmp_path_factory.mktemp("assessed")
    interrupted("states", recipe="paper", output=folder)
    return folder


def resumes(folder, **options):
    """Whether a run takes the assessment that is there. One that makes its own is stopped at saving it."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        short_runs.stop_at(monkeypatch, "assessment", error=LookupError)
        short_runs.stop_at(monkeypatch, "states")
        with pytest.raises((KeyboardInterrupt, LookupError)) as stop:
            short_runs.run(**{"recipe": "paper", "output": folder} | options)
    return stop.type is KeyboardInterrupt


def one_weight_changed():
    model = tiny.model("gpt2")
    model.transformer.h[1].mlp.c_proj.weight.data[5, 7] += 1e-4
    return {"model": model}


def other_config():
    model = tiny.model("gpt2")
    model.config.scale_attn_weights = False
    return {"model": model}


def other_tokenizer():
    tokenizer = copy.deepcopy(tiny.tokenizer("gpt2"))
    tokenizer.backend_tokenizer.pre_tokenizer.add_prefix_space = True
    return {"tokenizer": tokenizer}


@pytest.mark.parametrize(
    "change",
    [
        {"facts": [("Zorvia", "capital", "Port"), short_runs.FACTS[1]]},
        {"facts": short_runs.FACTS[::-1]},
        {"keep": [("Ob", "capital", "Welsh")]},
        {"templates": {"capital": short_runs.TEMPLATES["capital"][:1]}},
        {"seed": 1},
        {"num_slots": 1},
        {"layers": 0},
        one_weight_changed,
        other_config,
        other_tokenizer,
    ],
    ids=lambda change: getattr(change, "__name__", None) or next(iter(change)),
)
def test_the_work_of_another_run_is_not_used(change, assessed):
    assert not resumes(assessed, **change() if callable(change) else change)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("models.environment.version", lambda package: "99"),
        ("adapters.fingerprints.package_digest", lambda: "edited"),
        ("editing.checkpoint.WORK_VERSION", 99),
    ],
    ids=["version", "source", "format"],
)
def test_the_work_of_another_release_is_not_used(name, value, assessed, monkeypatch):
    monkeypatch.setattr(f"calinet_peft.{name}", value)
    assert not resumes(assessed)


def test_the_same_run_resumes_and_says_where_the_facts_lie(assessed, caplog):
    assert resumes(assessed)
    work = assessed / ".calinet-unfinished" / "checkpoints"
    assert f"Resuming an interrupted run, from the work in {work}" in caplog.text
    assert f"holds your facts, is in {work}" in caplog.text
    assert work.stat().st_mode & 0o777 == 0o700
    assert sorted(contents(work)) == [".gitignore", "00000-assessment.safetensors"]


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data.replace(b"Welsh", b"Walsh")])
def test_damaged_work_is_done_again(damage, assessed, tmp_path):
    folder = shutil.copytree(assessed, tmp_path / "fixed")
    assert resumes(folder)
    (file,) = folder.rglob("*.safetensors")
    file.write_bytes(damage(file.read_bytes()))
    assert not resumes(folder)


def test_work_that_was_built_on_a_lost_stage_is_void(tmp_path):
    interrupted("slots", 3, recipe="paper", output=tmp_path)
    work = tmp_path / ".calinet-unfinished" / "checkpoints"
    (work / "00000-assessment.safetensors").unlink()
    interrupted("states", recipe="paper", output=tmp_path)
    assert [file.name for file in work.glob("*.safetensors")] == ["00000-assessment.safetensors"]


def test_the_previous_adapter_stays_until_its_successor_is_whole(tmp_path, model_folder):
    output = tmp_path / "fixed"
    short_runs.run(model=model_folder("gpt2"), recipe="paper", output=output)
    previous = contents(output)
    more = {"model": output, "facts": [("Ob", "capital", "Port")], "recipe": "paper", "overwrite": True}
    interrupted("slots", 5, output=output, **more)
    assert contents(output) == previous


def test_a_run_that_cannot_keep_its_work_goes_on(tmp_path, monkeypatch, caplog):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr("calinet_peft.editing.serialization.save_file", full)
    short_runs.run(recipe="paper", output=tmp_path / "fixed")
    assert caplog.text.count("No space left") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["fixed"]


def test_unfinished_work_does_not_excuse_overwriting(assessed, tmp_path):
    folder = shutil.copytree(assessed, tmp_path / "fixed")
    (folder / "notes.txt").write_text("mine")
    with pytest.raises(CaliNetError, match="exists already"):
        short_runs.run(recipe="paper", output=folder)
