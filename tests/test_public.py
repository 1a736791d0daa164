"""What docs/public.md promises. A break fails here; an addition passes, and joins these lists when it is released."""

import inspect
import re
from dataclasses import fields, is_dataclass
from operator import attrgetter
from typing import get_args, get_type_hints

import pytest
from typer import BadParameter
from typer.main import get_command

import calinet_peft
from calinet_peft.cli import app

RUNNING = "tokenizer=None, device=None, dtype=None, progress=True"
DRAWING = "limit=None, seed=0, vocabulary=None"
REPORTED = ("Assessment", "Evaluation", "Calibration")
PLOTTED = ("Probing", "PruningSweep")
RESULTS = (*REPORTED, *PLOTTED, "Explanation", "Reply", "Merge", "Pruning", "Upload")

CALLS = {
    "read_facts": "source, *, subject=None, columns=None, sheet=None, split=None, templates=None",
    "assess": f"model, facts, *, templates=None, first_token=False, contrast='relation', distributed=False, {RUNNING}",
    "calibrate": "model, facts=None, *, output=None, overwrite=False, templates=None, keep=None, withdraw=None, "
    "recipe='auto', select=None, mask_subject=None, num_slots=None, layers=None, stack=None, "
    f"target_modules=None, activation=None, seed=0, distributed=False, {RUNNING}",
    "evaluate": f"model, facts, *, templates=None, keep=None, seed=0, distributed=False, {RUNNING}",
    "ask": "model, prompt, *, max_tokens=12, tokenizer=None, device=None, dtype=None, progress=False",
    "explain": "adapter, facts=None, *, prompt=None, values=(), meanings=False, ner_model=None, top=10, "
    f"templates=None, seed=0, {RUNNING}",
    "merge": f"adapter, output, *, overwrite=False, {RUNNING}",
    "push": "adapter, repo, *, private=None, revision=None, token=None, base_model=None, include_facts=False, "
    "dry_run=False, create_pr=False, commit_message=None, commit_description=None, tags=None",
    "probe": f"models, task, data=None, *, {DRAWING}, {RUNNING}",
    "prune": f"model, amount, output, *, per_layer=False, overwrite=False, {RUNNING}",
    "sweep_pruning": f"model, task, data=None, *, amounts=(0.1, 0.2, 0.3, 0.4), per_layer=False, {DRAWING}, {RUNNING}",
    "make_dataset": "model, facts, *, tokenizer=None, templates=None, keep=None, mask_subject=False, anchors=None, "
    "seed=0",
    "CaliNetConfig": "*, num_slots=64, slot_pattern=None, layers=None, stack=None, target_modules=None, "
    "activation=None, dropout=0, modules_to_save=None, ffn_layout=None, check_base=True",
    "Fact": "subject, relation, object, prompt=None, *, aliases=()",
    "Fact.to_dict": "self",
    "Collator": "tokenizer",
    "ProbeCallback": f"task, data=None, *, every, output=None, overwrite=False, tokenizer=None, {DRAWING}",
    "IteratedReset": "every, amount=0.2, *, until=None, per_layer=False",
    "IteratedReset.before_step": "self, model, optimizer, steps_done",
    "Explanation.save_html": "self, path, overwrite=False, *, command=None",
    **{f"{name}.to_dict": "self" for name in RESULTS},
    **{f"{name}.save": "self, path, *, overwrite=False" for name in RESULTS},
    **{f"{name}.load": "path" for name in (*REPORTED, *PLOTTED, "Explanation")},
    **{f"{name}.save_html": "self, path, overwrite=False, *, command=None, reading=()" for name in REPORTED},
    **{f"{name}.save_csv": "self, path, overwrite=False" for name in REPORTED},
    **{f"{name}.save_plot": "self, path, *, overwrite=False" for name in PLOTTED},
}

# By the way from a result, since the classes of its parts are private. Those after a + are not in the JSON.
FACT = "subject relation object"
TRIAL = "prompt before after correct_before correct"
METRICS = "exact_match f1 first_wording_match false_rate ori_perplexity adv_perplexity lm_perplexity"
PROBE_ROW = "model task subset kind count skipped metric value low high p_at_1 p_at_10 accuracy auc series step"
COMPARED = {
    "": "model_name before after facts side_effects settings notes + wrong",
    ".before": METRICS,
    ".after": METRICS,
    ".facts": f"{FACT} row_prompt wordings calibrated cka_before cka first_wording answers correct problem aliases",
    ".facts.first_wording": TRIAL,
    ".facts.answers": TRIAL,
    ".side_effects": "kind count unchanged changes",
    ".side_effects.changes": TRIAL,
}
ATTRIBUTES = [
    *((name + part, keys) for name in ("Evaluation", "Calibration") for part, keys in COMPARED.items()),
    ("Calibration", "changes warnings + model tokenizer"),
    ("Calibration.changes", "earlier earlier_correct added replaced withdrawn"),
    ("Fact", f"{FACT} prompt + aliases origin"),
    ("Assessment", "model_name false_rate facts settings notes"),
    ("Assessment.facts", f"{FACT} prompt wordings cka rank answer correct problem aliases + is_false"),
    ("Reply", "prompt answer base_answer"),
    ("Explanation", "model_name fact_count values meanings trace settings notes"),
    ("Explanation.values", "kind stack layer indices subject tokens fired_by firings effect in_prompt meaning"),
    ("Explanation.values.firings", f"{FACT} prompt token writing strength"),
    ("Explanation.meanings", "kind stack count shares"),
    ("Explanation.trace", "prompt answer base_answer layers"),
    ("Explanation.trace.layers", "layer before after"),
    ("Explanation.values.effect", "id text probability"),
    ("Explanation.trace.layers.before", "id text probability"),
    ("Explanation.trace.layers.after", "id text probability"),
    ("Merge", "model_name folder base_parameters parameters error tolerance prompts facts_said lost settings notes"),
    ("Upload", "repo revision files notes url private + commit"),
    ("Probing", "results settings notes"),
    ("Probing.results", PROBE_ROW),
    ("Pruning", "model_name folder amount parameters weights zeros layers settings notes"),
    ("Pruning.layers", "name weights zeros + sparsity"),
    ("PruningSweep", "model_name results settings notes"),
    ("PruningSweep.results", f"{PROBE_ROW} amount relative_loss"),
]

# What is in brackets may be left out. An option takes a value after =, perhaps of a|b, and what ends in ... repeats.
EVERY = "[--json=] [--overwrite] [--seed=]"
QUIET = f"{EVERY} [--quiet] [-q]"
MODEL = f"{QUIET} [--device=] [--dtype=]"
TABLE = "[--templates=] [--subject=] [--column=...] [--columns=...] [--sheet=] [--split=]"
PROBES = "[--data=...] [--limit=] [--vocabulary=] [--plot=]"
COMMANDS = {
    "facts": f"FACTS {TABLE} {EVERY}",
    "assess": f"MODEL FACTS [--first-token] [--contrast=relation|object] [--html=] [--csv=] {TABLE} {MODEL}",
    "calibrate": "MODEL [FACTS] --output= -o= [--keep=] [--withdraw=] [--recipe=auto|paper] "
    "[--select=failing|cka] [--mask-subject] [--no-mask-subject] [--slots=] [--layer=...] [--stack=encoder|decoder] "
    f"[--activation=] [--html=] [--csv=] {TABLE} {MODEL}",
    "evaluate": f"MODEL FACTS [--keep=] [--html=] [--csv=] {TABLE} {MODEL}",
    "ask": f"MODEL PROMPT [--max-tokens=] {MODEL}",
    "explain": "ADAPTER [FACTS] [--prompt=] [--value=...] [--meanings] [--ner-model=] [--top=] [--html=] "
    f"{TABLE} {MODEL}",
    "merge": f"ADAPTER --output= -o= {MODEL}",
    "push": "ADAPTER REPO [--private] [--public] [--revision=] [--token=] [--base-model=] [--include-facts] "
    f"[--dry-run] {QUIET}",
    "probe": f"MODEL... --task=... [--tokenizer=] {PROBES} {MODEL}",
    "prune": f"MODEL [--amount=...] [--output=] [-o=] [--per-layer] [--sweep] [--task=...] {PROBES} {MODEL}",
}


def check_call(promised, function):
    """Every call that the promised parameters allow must still work, and mean the same."""
    old, new = inspect.signature(eval(f"lambda {promised}: None")).parameters, inspect.signature(function)
    positional = {name: name for name, p in old.items() if p.kind == p.POSITIONAL_OR_KEYWORD}
    defaults = {name: p.default for name, p in old.items() if p.default is not p.empty}
    assert new.bind_partial(*positional).arguments == positional
    new.bind(**dict.fromkeys(old))
    shortest = new.bind(**dict.fromkeys(old.keys() - defaults))
    shortest.apply_defaults()
    assert defaults.items() <= shortest.arguments.items()


def check_command(promised, name):
    """Parse the shortest line that the usage allows, and then that line with each other word. Nothing runs."""
    command = get_command(app).commands[name]
    words = [re.fullmatch(r"(\[?)([\w-]+)(=?)([\w|]*)(\.*)]?", word).groups() for word in promised.split()]

    def typed(flag, value):
        return f"{flag}{'=' * flag.startswith('--')}{value}" if flag.startswith("-") else flag

    def parsed(*more):
        shortest = [typed(flag, 29) for optional, flag, *_ in words if not optional]
        return command.make_context(name, [*shortest, *more]).params

    for optional, flag, takes_value, choices, repeats in words:
        if not flag.startswith("-"):
            found = parsed(*[flag] * bool(optional or repeats))
            assert found[flag.lower() + "s" * bool(repeats)] in (flag, (flag, flag), [flag, flag])
        elif not takes_value:
            assert parsed(flag) != parsed(), flag
        elif repeats:
            assert parsed(typed(flag, 1), typed(flag, 2)) != parsed(typed(flag, 2)), flag
        else:
            for value in (choices or "1").split("|"):
                assert value in map(str, parsed(typed(flag, value)).values()), flag


def part_of(hint):
    """The dataclass in a type such as `list[Token] | None`."""
    return hint if is_dataclass(hint) else next(filter(None, map(part_of, get_args(hint))), None)


def test_the_names_are_exported():
    assert {"CaliNetError", *(name.partition(".")[0] for name in CALLS)} <= set(calinet_peft.__all__)
    assert all(getattr(calinet_peft, name).__name__ == name for name in calinet_peft.__all__)
    assert issubclass(calinet_peft.CaliNetError, ValueError)


@pytest.mark.parametrize("name", CALLS)
def test_calls_keep_working(name):
    check_call(CALLS[name], attrgetter(name)(calinet_peft))


def test_results_keep_their_attributes_and_keys():
    for path, promised in ATTRIBUTES:
        name, *parts = path.split(".")
        kind = getattr(calinet_peft, name)
        for part in parts:
            kind = part_of(get_type_hints(kind)[part])
        keys, _, others = promised.partition("+")
        assert set(keys.split()) <= {f.name for f in fields(kind) if f.repr or parts}, path
        assert set(others.split()) <= {*dir(kind), *(f.name for f in fields(kind))}, path


@pytest.mark.parametrize("name", COMMANDS)
def test_command_lines_keep_working(name):
    check_command(COMMANDS[name], name)


@pytest.mark.parametrize("now", ["a, b=1, *, c=2, new=3", "a, b=1, new=3, *, c=2", "a=0, b=1, c=2"])
def test_an_added_parameter_passes(now):
    check_call("a, b=1, *, c=2", eval(f"lambda {now}: None"))


@pytest.mark.parametrize(
    "now", ["a, b=1", "a, new=3, b=1, *, c=2", "a, *, b=1, c=2", "a, /, b=1, c=2", "a, b=1, c=0", "a, b=1, *, c=2, new"]
)
def test_a_broken_signature_fails(now):
    with pytest.raises((AssertionError, TypeError)):
        check_call("a, b=1, *, c=2", eval(f"lambda {now}: None"))


@pytest.mark.parametrize(
    "once",
    ["MODEL", "FACTS MODEL", "MODEL [FACTS]", "MODEL FACTS MORE"]
    + [f"MODEL FACTS [{option}]" for option in ("--gone", "--json", "--quiet=", "--contrast=both", "--sheet=...")],
)
def test_a_broken_command_fails_and_an_added_option_passes(once):
    check_command("MODEL FACTS [--contrast=object]", "assess")
    with pytest.raises((AssertionError, BadParameter.__base__)):  # typer does not export its usage error
        check_command(once, "assess")
