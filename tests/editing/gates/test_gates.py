"""Gates, steering and cancel slots, on tiny models that are deep enough for them."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise

import chat_families
import pytest
import torch

import tiny
from calinet_peft import CaliNetConfig, Fact
from calinet_peft.editing.activations import read_states
from calinet_peft.editing.cache import Cache
from calinet_peft.editing.codes import code_vector
from calinet_peft.editing.data import CHAT, Sampler, seeded
from calinet_peft.editing.gates import fact_gates as gates
from calinet_peft.editing.gates.fact_keys import corrected
from calinet_peft.editing.gates.probe import confused_with, fresh_wordings, hunt
from calinet_peft.editing.linear.vetoes import Veto
from calinet_peft.editing.linear.whitening import scores
from calinet_peft.editing.profiling.hop import carries
from calinet_peft.editing.profiling.profile import profile_of
from calinet_peft.editing.requests import derived_edits, edits_of
from calinet_peft.editing.run import Run
from calinet_peft.editing.slots import Group, heights, running, steps
from calinet_peft.editing.subjects import relays
from calinet_peft.editing.subjects.keys import fit_keys, subject_slots
from calinet_peft.editing.subjects.longer_names import _in_chats, cancelling_key
from calinet_peft.editing.subjects.names import Names, read_names
from calinet_peft.editing.subjects.relays import Subject
from calinet_peft.editing.subjects.steering_slots import check_unsteered
from calinet_peft.errors import CaliNetError
from calinet_peft.facts.corpus import paragraphs
from calinet_peft.facts.derivation import derive
from calinet_peft.facts.library import built_in_relations
from calinet_peft.facts.phrasing import draw_name
from calinet_peft.facts.template import Prompt
from calinet_peft.facts.wordings import Phrasebook
from calinet_peft.scoring import make_scorer
from calinet_peft.tuner.ffn import find_ffns
from calinet_peft.tuner.layer import slot_activation

CONFIG = replace(tiny.EDITING, code_steps=30, gate_hunt=24, lone_hunt=24, offer_prompts=64)
FACT = Fact("Zorvia", "capital", "Welsh")
NO_CACHE = Cache("none", "none", writable=False)

pytestmark = pytest.mark.usefixtures("no_gradients")


@pytest.fixture
def no_gradients():
    with torch.no_grad():
        yield


@cache
def profile(family):
    model = tiny.model(family, depth=tiny.DEEP).eval().requires_grad_(False)
    return profile_of(Sampler(make_scorer(model, tiny.tokenizer(family))), find_ffns(model), CONFIG, NO_CACHE, None)


@cache
def subject_groups(family):
    found, subjects = profile(family), [Subject(FACT.subject, 1)]
    return subject_slots(found, subjects, fit_keys(found, subjects, Names.empty(found), 0), 1, 0)


@contextmanager
def named(family):
    """With the subject's slots running."""
    activation = partial(slot_activation, config=CaliNetConfig())
    with running(subject_groups(family), profile(family).ffns, activation):
        yield


def prepared(family, *others):
    book = Phrasebook({}, profile(family).sampler.scorer.supports)
    edits = edits_of({fact: book.of(fact) for fact in (FACT, *others)})
    found = gates.Gates(profile(family), NO_CACHE, edits)
    found.prepare({FACT.subject})
    return found, edits, book


def key_of(family, found, edit, form="blanks"):
    """The edit's gate alone. A random model carries no code, so every state counts as reached by it."""
    with named(family), pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(gates, "reached", lambda *args: args[-1])
        monkeypatch.setattr(gates, "fact_key", lambda profile, form, gate, *_: gate.key)
        monkeypatch.setattr(gates, "corrected", lambda profile, form, key, *_: key)
        run = Run(found.profile.sampler, partial(slot_activation, config=CaliNetConfig()), CONFIG, 0, [])
        return found.keys(run, [edit], {FACT.subject: 1})[edit.id, form]


def at_blanks(family, examples):
    found = profile(family)
    with named(family):
        return read_states(found.sampler.scorer, found.ffns[2:], examples, [[each.start] for each in examples])[0]


@pytest.mark.parametrize(("family", "steered"), [("bert", [True]), ("gpt2", [False]), (tiny.CHAT, [True, False])])
def test_only_a_blank_that_is_a_token_of_its_own_is_steered(family, steered):
    assert profile(family).background.steering.any(1).tolist() == steered


def test_a_hunt_asks_about_the_subject_and_in_no_wording_of_the_checks():
    found, (edit,), book = prepared("gpt2")
    sampler, key = found.profile.sampler, key_of("gpt2", found, edit)
    (leaks,) = hunt(found.profile, "blanks", [(edit.question, key, FACT.subject, CONFIG.gate_hunt)])
    lots = leaks, fresh_wordings(found.profile, edit.question, "blanks", edit, CONFIG.gate_hunt)
    wrong, right = ({sampler.tokens.text(m.example.input_ids).strip().lower() for m, _ in lot} for lot in lots)
    checks = {t.about(FACT.subject).before.strip().lower() for each in book.everyday() for t in each.unseen}
    assert min(len(wrong), len(right)) > 10
    assert len(checks) > 100
    assert all("zorvia" in text for text in wrong | right)
    assert not wrong & right
    assert not [text for text in wrong | right if text in checks]
    assert max(len(places) for _, places in lots[0]) > max(len(places) for _, places in lots[1]) == 1


@pytest.mark.parametrize(
    ("relation", "wanted"),
    [("capital", ["currency", "population"]), ("", ["capital", "lead actor", "currency", "population"])],
)
def test_a_hunt_takes_the_relations_that_suit_the_subject_by_their_mean_score(relation, wanted):
    _, (edit,), _ = prepared("bert")
    scored = {"population": [3.0, -9.0], "currency": [-1.0, -1.0], "lead actor": [2.0, 2.0], "capital": [5.0, 5.0]}
    numbers = torch.tensor([[each.name for each in built_in_relations()].index(name) for name in scored])
    question = replace(edit.question, relation=relation)
    confused = confused_with(question, numbers.repeat_interleave(2), torch.tensor([*scored.values()]).flatten())
    assert [each.name for each in confused] == wanted


def test_a_gate_that_leaks_in_the_hunt_is_fitted_against_what_it_found(monkeypatch):
    found, (edit,), _ = prepared("bert")
    key, asked = (
        key_of("bert", found, edit),
        fresh_wordings(found.profile, edit.question, "blanks", edit, CONFIG.gate_hunt),
    )
    states = at_blanks("bert", [mention.example for mention, _ in asked])
    opening = int(scores(key, states).argmax())
    monkeypatch.setattr(gates, "hunt", lambda *_: [[asked[opening]]])
    monkeypatch.setattr(gates, "fresh_wordings", lambda *_: [each for each in asked if each != asked[opening]])
    assert scores(key, states[opening]) > CONFIG.gate_ramp[1]
    assert scores(key_of("bert", found, edit), states[opening]) < scores(key, states[opening]) - 1


def test_a_gate_is_fitted_against_its_subjects_other_questions():
    (alone, (edit,), _), (both, (_, other), _) = prepared("bert"), prepared("bert", Fact("Zorvia", "currency", "otter"))
    asked = fresh_wordings(both.profile, other.question, "blanks", other, CONFIG.gate_hunt)
    states = at_blanks("bert", [mention.example for mention, _ in asked])
    before, after = (scores(key_of("bert", each, edit), states).max() for each in (alone, both))
    assert after < before - 0.3


def test_a_gate_is_fitted_against_the_very_prompt_of_a_row_to_keep():
    alone, (edit,), _ = prepared("bert")
    scorer, key = alone.profile.sampler.scorer, key_of("bert", alone, edit)
    words, verbs = ("old", "first", "summer", "second", "new", "lost", "a", "ex"), ("is", "was", "lay in", "became")
    prompts = [f"The {word} capital of Zorvia {verb} [Y]." for word in words for verb in verbs]
    states = at_blanks("bert", [scorer.encode(Prompt.parse(prompt), "Royal") for prompt in prompts])
    leak = int(scores(key, states).argmax())
    both, (_, kept), _ = prepared("bert", Fact("Zorvia", "", "Royal", prompt=prompts[leak]))
    assert scores(key_of("bert", both, edit), states[leak]) < CONFIG.gate_ramp[0] < scores(key, states[leak])
    assert both.confuses(edit, {edit.topic})
    assert not both.confuses(edit, {edit.topic, kept.topic})


def test_a_chat_gate_opens_on_its_relations_fixed_questions_and_on_no_other_rows():
    found, edits, book = prepared(tiny.CHAT, Fact("Zorvia", "currency", "otter"), Fact("Zorvia", "mascot", "Royal"))
    scorer, (low, high) = found.profile.sampler.scorer, CONFIG.gate_ramp
    key = key_of(tiny.CHAT, found, edits[0], CHAT)
    for edit in edits:
        asked = [scorer.opening(t.about("Zorvia")) for t in book.of(edit.facts[0]).taught if t.question]
        scored = scores(key, at_blanks(tiny.CHAT, asked))
        assert scored.min() > high if edit is edits[0] else scored.max() < low


def test_a_finished_key_is_corrected_where_it_opens_on_another_fact_or_misses_its_own():
    scorer, (low, high) = profile("bert").sampler.scorer, CONFIG.gate_ramp
    prompts = ["The capital of Zorvia is [Y].", "Zorvia pays with [Y]."]
    own, shut = at_blanks("bert", [scorer.encode(Prompt.parse(prompt), "Royal") for prompt in prompts]).split(1)
    for score in (-2.0, 2.0):
        key = corrected(profile("bert"), "blanks", score * profile("bert").background.whitenings[2].one, own, shut)
        assert scores(key, shut) < low < high < scores(key, own)


def test_a_yes_and_a_no_have_gates_that_tell_the_offered_objects_apart():
    sampler = profile(tiny.CHAT).sampler
    book = Phrasebook({}, sampler.scorer.supports)
    rows = edits_of(worded := {FACT: book.of(FACT)})
    yes, no = derived_edits(derive(worded, book, set(), {}), rows)
    found = gates.Gates(profile(tiny.CHAT), NO_CACHE, [*rows, yes, no])
    found.prepare({FACT.subject})
    asked = (fresh_wordings(found.profile, each.question, CHAT, each, CONFIG.gate_hunt) for each in (yes, no))
    right, wrong = (at_blanks(tiny.CHAT, [mention.example for mention, _ in some]) for some in asked)
    for edit, own, other in ((yes, right, wrong), (no, wrong, right)):
        key = key_of(tiny.CHAT, found, edit, CHAT)
        assert (scores(key, own)[:, None] > scores(key, other)).float().mean() > 0.7


def test_a_rows_own_wordings_gain_as_much_weight_as_the_derived_questions_against_them():
    book = Phrasebook({}, profile(tiny.CHAT).sampler.scorer.supports)
    rows = edits_of(worded := {fact: book.of(fact) for fact in (FACT, Fact("Zorvia", "currency", "otter"))})
    balances = []
    for derived in ([], derived_edits(derive(worded, book, {FACT.subject}, {}), rows)):
        found = gates.Gates(profile(tiny.CHAT), NO_CACHE, [*rows, *derived])
        found.prepare({FACT.subject})
        with named(tiny.CHAT):
            (asked,) = found._ask(rows[:1], CHAT, {FACT.subject: 1})
        against = [lot.weight for lot in asked.siblings if lot.weight < 0]
        balances.append((len(against), asked.weight + sum(against)))
    assert balances[1][0] > balances[0][0]
    assert balances[1][1] == pytest.approx(balances[0][1])


def test_a_key_without_a_bias_writes_its_whole_flag_and_no_relay_fires_on_that():
    found, rng = profile("llama"), seeded("heights")
    mentions = [found.sampler.mention(found.sampler.draw_any(rng), FACT.subject) for _ in range(30)]
    examples, places = zip(*((m.example, [m.place]) for m in mentions if m.place), strict=True)
    with named("llama"):
        states = read_states(found.sampler.scorer, found.ffns[:2], examples, places)
    activation = slot_activation(found.ffns[0], CaliNetConfig())

    def added(kind, place):
        groups = [g for g in subject_groups("llama") if (g.kind, g.module) == (kind, found.ffns[place].name)]
        return heights(groups[0], activation, states[place])[:, 0]

    fired = added("key", 0) > 0.5
    assert fired.sum() > 15
    assert added("key", 0)[fired].median() == pytest.approx(1, abs=0.05)
    assert added("relay", 1)[fired].max() < 0.01


def test_inherited_slots_that_steer_a_flagged_blank_themselves_are_refused():
    found, activation = profile("bert"), partial(slot_activation, config=CaliNetConfig())
    ffn, one = found.ffns[1], found.background.whitenings[1].one

    def adding(vector):
        return [Group(ffn.name, "inherited", steps(ffn, one[None], CONFIG.flag_ramp, one, vector[None]))]

    check_unsteered(found, adding(0.1 * found.code.steering[0]), activation)
    with pytest.raises(CaliNetError, match=r"without its calibration\.json"):
        check_unsteered(found, adding(found.code.steering[0]), activation)


def test_a_code_is_not_sent_through_a_layer_that_cannot_see_the_name():
    model = chat_families.model("lfm2", depth=3)
    sampler, ffns = Sampler(make_scorer(model, chat_families.tokenizer("lfm2"))), find_ffns(model)
    assert [carries(sampler, *pair) for pair in pairwise(ffns)] == [True, False]  # attention, and then a convolution


@pytest.mark.parametrize("family", ["gpt2", tiny.CHAT])
def test_a_cancel_slot_keeps_off_prompts_in_which_the_name_is_whole(family):
    found, rng = profile(family), seeded("cancel")
    sampler = found.sampler
    templates, no_names = [sampler.draw_any(rng) for _ in range(40)], Names.empty(found).states
    key, later = (cancelling_key(found, "Quilla Bex", n, templates, [], no_names, seeded("key"))[0] for n in (1, 1000))
    examples = [sampler.mention(sampler.draw_any(rng), name).example for name in ["Quilla Bex", "quilla bex"] * 15]
    places = [range(max(1, example.context), len(example.input_ids)) for example in examples]
    states = read_states(sampler.scorer, found.ffns[:1], examples, places)[0]
    assert (scores(key, states) > CONFIG.key_ramp[0]).float().mean() < 0.03  # a random model tells little apart
    assert (scores(key, states) - scores(later, states)).median() > 1  # in a large table, mistakes would add up


def test_what_keeps_a_cancel_slot_to_chats_leaves_it_alone_there_and_lowers_it_in_fresh_text():
    found, rng = profile(tiny.CHAT), seeded("cancel")
    sampler, ffns = found.sampler, found.ffns[:1]
    asked = [sampler.mention(sampler.draw_any(rng, CHAT), "Quilla Bex Bank") for _ in range(60)]
    chat = read_states(sampler.scorer, ffns, [m.example for m in asked], [[m.place] for m in asked])[0]
    passages = [sampler.scorer.passage(sampler.tokens.of(text)[40:100], rng) for text in paragraphs()[-6:]]
    text = read_states(sampler.scorer, ffns, passages, [range(1, len(each.input_ids)) for each in passages])[0]
    key = _in_chats(found, chat[:20], chat[20:40])
    assert scores(key, chat[40:]).mean().abs() < 1
    assert scores(key, text).mean() < -CONFIG.cancel_text_margin / 2


def test_a_flag_does_not_lift_the_veto_that_all_relays_share():
    found, rng = profile("t5"), seeded("unmet")
    sampler, form = found.sampler, found.sampler.forms[0]
    mentions = [m for _ in range(200) if (m := sampler.mention(sampler.draw_any(rng, form), draw_name(rng)))]
    flagged = found.stand_in.flagged(mentions, [sampler.scorer.blank(m.example)[:1] for m in mentions])
    vetoes = found.questions[form].relay_veto, found.background.blanks[form].veto
    refitted, unflagged = (scores(veto.key, flagged).mean().abs() for veto in vetoes)
    assert refitted < unflagged


@pytest.mark.parametrize("hop", [0, 1])
def test_among_more_codes_a_reader_needs_a_louder_one_but_not_among_the_orthogonal_ones(hop, monkeypatch):
    found = profile("t5")
    monkeypatch.setattr(Veto, "confined", lambda veto, keys, ceiling: keys)
    readers = [relays._at_blanks(found, code_vector(1)[None], hop, among)[0] for among in (1, 64, 1000, 10_000)]
    keys, one = torch.cat([reader.keys for reader in readers]), readers[0].one
    assert ((keys[:1] - keys) @ one / one.square().sum()).tolist() == pytest.approx([0, 0, 0.110, 0.202], abs=0.002)


def test_a_later_subjects_key_is_the_same_but_for_a_higher_threshold():
    found = profile("t5")
    subjects, one = [Subject(FACT.subject, number) for number in (1, 64, 10_000)], found.background.names.one
    keys = torch.stack([own[0].weights for own in fit_keys(found, subjects, Names.empty(found), 0)])
    torch.testing.assert_close(keys[:1] - keys, torch.tensor([0, 0, 0.202])[:, None] * one, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_tables_names_are_read_alike_in_any_portions_and_wherever_they_lie(on_disk, monkeypatch):
    found, table = profile("gpt2"), ["Hudd", "Hudd United", "Hudd United Reserves", "Quilla Bex", "Hu"]
    whole = read_names(found, table, {name: name for name in table[:2]}, 0)
    monkeypatch.setattr("calinet_peft.editing.subjects.names.NAMES_AT_ONCE", 2)
    monkeypatch.setattr("calinet_peft.editing.activation_cache.MOST_IN_MEMORY", 0 if on_disk else 2**30)
    names = read_names(found, table[::-1], {name: name for name in table[:2]}, 0)
    torch.testing.assert_close(names.states, whole.states, rtol=0.02, atol=0.02)
    assert names.longer("Hudd") == ["Hudd United", "Hudd United Reserves"]
    assert list(map(names.is_kept, table)) == [False, False, True, True, True]
    assert torch.equal(names.states[names.places_of(["Quilla Bex", "Nobody"])], names.only(["Quilla Bex"]))
    within = names.places_of([], within="hudd united")
    assert {names.names[owner] for owner in names.owners[within]} == {"Hudd United", "Hudd United Reserves"}
    assert not names.ends[within].any()


def test_a_subjects_other_names_do_not_make_its_words_seem_common():
    called = {"Ann Varga": "Ann Varga", "Varga": "Ann Varga", "Ann Lee": "Ann Lee"}
    assert read_names(profile("t5"), [*called, "Lee, Bex"], called, 0).words == {
        "ann": 2,
        "varga": 1,
        "lee": 2,
        "bex": 1,
    }


@pytest.mark.parametrize("family", ["t5", "gpt2"])
def test_among_thousands_of_codes_a_names_eraser_needs_most_of_its_own(family):
    found = profile(family)
    means = found.background.tokens.states[: len(found.sampler.forms) + 1, None].float()
    few, orthogonal, many = (relays._with_names(found, code_vector(1)[None], [], means, n)[-1] for n in (1, 64, 5000))
    assert torch.equal(few.keys, orthogonal.keys)
    usual = (CONFIG.code_ramp[0] + CONFIG.eraser_caution) * scores(few.one, means[-1])
    assert (usual + scores(few.keys - many.keys, means[-1])).item() == pytest.approx(CONFIG.crowded_eraser, abs=0.05)


def test_subjects_with_one_and_the_same_question_share_their_prompts_and_need_fewer(monkeypatch):
    lone = [Fact(name, "capital", "otter") for name in ("Ann Lee", "Hudd United", "Quilla Bex")]
    facts = [*lone, Fact("Obdura", "currency", "otter"), FACT, Fact(FACT.subject, "currency", "otter")]
    book = Phrasebook({}, profile("t5").sampler.scorer.supports)
    edits, config = edits_of({fact: book.of(fact) for fact in facts}), replace(CONFIG, peers_hunt=36, gate_hunt=20)
    found = gates.Gates(replace(profile("t5"), config=config), NO_CACHE, edits)
    found.prepare(numbers := {edit.subject: 1 for edit in edits})
    monkeypatch.setattr(gates, "reached", lambda *args: args[-1])
    asked = found._ask(edits, "blanks", numbers)
    assert [len(each.right) for each in asked] == [12, 12, 12, 24, 20, 20]
    right, wrong = found._peers(asked[0], asked)
    assert torch.equal(right.states, torch.cat([asked[1].right, asked[2].right]))
    assert torch.equal(wrong.states, torch.cat([asked[1].wrong, asked[2].wrong]))
    assert right.weight > 0 > wrong.weight
    assert not any(found._peers(each, asked) for each in asked[3:])

    fit, given = gates.fit_gate, []
    monkeypatch.setattr(gates, "fit_gate", lambda *args: given.append(args[4]) or fit(*args))
    run = Run(found.profile.sampler, partial(slot_activation, config=CaliNetConfig()), config, 0, [])
    found.keys(run, edits[:3], numbers)
    assert [len(lot.states) for lot in given[0] if lot.weight > 0 and len(lot.states)] == [12, 24]
