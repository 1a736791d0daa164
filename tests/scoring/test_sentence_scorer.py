"""Ranks and sentence scores, against the plainest way to compute each: one whole forward pass at a time."""

import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch.utils.flop_counter import FlopCounterMode

import tiny
from calinet_peft import CaliNetConfig, CaliNetError
from calinet_peft.analysis.probes.measuring import make_sentence_scorer
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.sentence_scorer import Unaskable

QUESTIONS = [
    ("", ["The capital of Zorvia is Port Royal.", "The capital of Zorvia is Welsh.", "The capital of Zorvia"]),
    ("", ["The city is in the country.", "The city was in the country."]),
    ("The capital of", ["Zorvia is Port Royal.", "the country", "the city"]),
]
REPLYING = ("flan-t5", "marian")


@torch.no_grad()
def plain_score(model, family, context, text):
    words = tiny.tokenizer(family)
    whole = words(f"{context} {text}".strip(), return_special_tokens_mask=True)
    ids = whole.input_ids
    places = [i for i, special in enumerate(whole.special_tokens_mask) if not special]
    places = places[len(words(context, add_special_tokens=False).input_ids) :]

    def log_probs(ids, written=None):
        decoder = (
            {"decoder_input_ids": torch.tensor([[model.config.decoder_start_token_id, *written]])}
            if written is not None
            else {}
        )
        return model(input_ids=torch.tensor([ids]), **decoder).logits[0].log_softmax(1)

    def hidden(i, token):
        return [*ids[:i], token, *ids[i + 1 :]]

    if family in tiny.MASKED:
        found = [log_probs(hidden(i, words.mask_token_id))[i, ids[i]] for i in places]
    elif family in tiny.CAUSAL:
        start = [] if ids[0] == words.bos_token_id else [words.bos_token_id]
        found = [log_probs(start + ids[:i])[-1, ids[i]] for i in places]
    elif family in REPLYING:
        reply = words(text, add_special_tokens=False).input_ids
        found = [log_probs(words(context).input_ids, reply[:i])[-1, token] for i, token in enumerate(reply)]
    elif words.mask_token:
        found = [log_probs(hidden(i, words.mask_token_id), ids[:i])[-1, ids[i]] for i in places]
    else:
        sentinel = words.convert_tokens_to_ids("<extra_id_0>")
        found = [log_probs(hidden(i, sentinel), [sentinel])[-1, ids[i]] for i in places]
    return torch.stack(found).mean().item()


def assert_plain(model, family, questions=QUESTIONS):
    found = make_sentence_scorer(model, tiny.tokenizer(family)).scores(questions)
    for scores, (context, texts) in zip(found, questions, strict=True):
        assert scores == pytest.approx([plain_score(model, family, context, text) for text in texts], abs=1e-4)
    return found


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_scores_and_ranks_are_those_of_plain_passes(family):
    model = tiny.model(family)
    assert_plain(model, family)

    scorer = make_sentence_scorer(model, tiny.tokenizer(family))
    prompts = [Prompt("The capital of Zorvia is ", "."), Prompt("Quilla Bex was born in the ", ".")]
    cases = [(prompt, word) for prompt in prompts for word in ("the", "is", "a")]
    cases = [case for case in cases if len(scorer.scorer.encode(*case).answer) == 1]
    expected = [score.ranks[0] for score in scorer.scorer.score([scorer.scorer.encode(*case) for case in cases])]
    assert len(set(expected)) > 2
    assert scorer.ranks([scorer.blank(*case) for case in cases], [None] * len(cases)) == expected


@pytest.mark.parametrize("family", ["bert", "albert", "modernbert", "gpt2", "llama", "t5"])
@pytest.mark.parametrize("method", ["calinet", "lora"])
def test_adapters_count_at_every_position_that_matters(family, method):
    model = tiny.model(family)
    before = make_sentence_scorer(model, tiny.tokenizer(family)).scores(QUESTIONS[1:2])
    if method == "calinet":
        tiny.fill_slots(get_peft_model(model, CaliNetConfig(num_slots=4, layers=[0, 1])))
    else:
        torch.manual_seed(0)
        config = LoraConfig(target_modules="all-linear", init_lora_weights=False, fan_in_fan_out=family == "gpt2")
        get_peft_model(model, config)
    assert assert_plain(model.eval(), family, QUESTIONS[1:2])[0] != pytest.approx(before[0], abs=1e-3)


@pytest.mark.parametrize(
    ("model_type", "settings"), [("fnet", {}), ("convbert", {"embedding_size": tiny.WIDTH}), ("funnel", tiny.FUNNEL)]
)
def test_models_that_mix_positions_in_other_ways_score_alike(model_type, settings):
    assert_plain(tiny.stranger(model_type, **settings), "roberta", QUESTIONS[1:])


def test_an_mlp_that_mixes_positions_is_run_whole():
    model = tiny.model("gpt2")
    mlp = model.transformer.h[0].mlp
    mlp.act.register_forward_hook(lambda _, args, output: output.cumsum(1))
    assert_plain(model, "gpt2")


@pytest.mark.parametrize(("model_type", "settings"), [("roberta", {}), ("xlnet", {"d_head": 16, "d_inner": 96})])
def test_a_causal_head_that_sees_the_token_to_score_is_refused(model_type, settings):
    model = tiny.stranger(model_type, tf.AutoModelForCausalLM, **settings)
    with pytest.raises(CaliNetError, match="does not read from left to right"):
        make_sentence_scorer(model, tiny.tokenizer("roberta"))


def operations(work):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def test_the_last_layer_and_the_head_run_at_the_mask_alone():
    model, text = tiny.model("bert"), QUESTIONS[0][1][0]
    scorer = make_sentence_scorer(model, tiny.tokenizer("bert"))
    scorer.scores([("", ["a"])])
    ids = torch.tensor([tiny.tokenizer("bert")(text).input_ids])
    encoder = operations(lambda: model.bert(ids.expand(ids.shape[1] - 2, -1)))
    assert operations(lambda: scorer.scores([("", [text])])) < 0.85 * encoder


def test_a_causal_model_reads_a_shared_context_once():
    scorer = make_sentence_scorer(tiny.model("llama"), tiny.tokenizer("llama"))
    context, endings = "The capital of Zorvia is Port Royal, and the city is in", ["the", "a", "is", "of"]
    scorer.scores([("", ["a"])])
    alone = operations(lambda: scorer.scores([(context, endings[:1])]))
    assert operations(lambda: scorer.scores([(context, endings)])) < 2 * alone


def test_a_causal_model_with_no_start_token_is_given_the_first():
    words = tf.PreTrainedTokenizerFast(tokenizer_object=tiny.tokenizer("gpt2").backend_tokenizer)
    model, ids = tiny.model("gpt2"), torch.tensor([words("The capital of Zorvia").input_ids])
    [[score], lone] = make_sentence_scorer(model, words).scores([("", ["The capital of Zorvia"]), ("", ["a"])])
    assert (score, lone) == (pytest.approx(-model(ids, labels=ids).loss.item(), abs=1e-4), None)


@pytest.mark.parametrize("family", ["bert", "gpt2", "t5"])
def test_texts_that_cannot_be_scored_give_none(family):
    scores = make_sentence_scorer(tiny.model(family), tiny.tokenizer(family)).scores(
        [("", ["the city", "the " * 600]), ("The", ["city", ""]), ("", ["the [MASK] <extra_id_0>"] * 2)]
    )
    assert scores[:2] == [None, None]
    assert scores[2][0] == scores[2][1]


@torch.no_grad()
def test_further_blanks_stay_masked_and_candidates_narrow_the_ranking():
    model, words = tiny.model("bert"), tiny.tokenizer("bert")
    scorer = make_sentence_scorer(model, words)
    blank = scorer.blank(Prompt("The ", " of the "), "city", later=[" is Welsh."])
    assert blank.input_ids == words("The [MASK] of the [MASK] is Welsh.").input_ids
    order = model(torch.tensor([blank.input_ids])).logits[0, 2].argsort(descending=True)
    place = order.tolist().index(blank.labels[0])
    assert scorer.ranks([blank] * 2, [None, order[place - 2 : place + 5]]) == [place + 1, 3]


@pytest.mark.parametrize(
    ("family", "prompt", "word", "later", "reason"),
    [
        ("bert", Prompt("It is ", "."), "Port Royal", (), "not one token"),
        ("bert", Prompt("It is ", "."), "東", (), "not one token"),
        ("bert", Prompt("the " * 600, "."), "city", (), "too long"),
        ("bert", Prompt("The ", " of "), "city", ["the " * 600], "too long"),
        ("gpt2", Prompt("It is a ", " by profession."), "city", (), "in that place"),
        ("t5", Prompt("The ", " of "), "city", ["."], "in that place"),
    ],
)
def test_blanks_that_cannot_be_asked_say_why(family, prompt, word, later, reason):
    with pytest.raises(Unaskable, match=reason):
        make_sentence_scorer(tiny.model(family), tiny.tokenizer(family)).blank(prompt, word, later)
