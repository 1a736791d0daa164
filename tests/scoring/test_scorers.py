"""The scorers, against plain transformers."""

from dataclasses import replace
from functools import cache

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

import tiny
from calinet_peft import CaliNetError
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring import make_scorer
from calinet_peft.scoring.causal import CausalScorer
from calinet_peft.scoring.masked import MaskedScorer

ALL = (*tiny.FAMILIES, tiny.CHAT)
CAPITAL = Prompt.parse("The capital of Zorvia is [Y].")
QUESTION = Prompt.parse("What is the capital of Zorvia?")
PROMPTS = [CAPITAL, Prompt.parse("Bex speaks"), QUESTION, Prompt.parse("As its mascot, in 1987, Hudd United had [Y].")]
OBJECTS = ["Port Royal", "Welsh", "Naypyidaw", "otter"]

scorer_of = cache(tiny.scorer)


def as_the_family_writes(family, answer):
    """The source, and the text that holds the answer, in the family's own markup."""
    start = "The capital of Zorvia is"
    if family in tiny.MASKED:
        return None, f"{start} {answer}."
    return {
        "t5": (f"{start} <extra_id_0>.", f"<extra_id_0> {answer}"),
        "mt5": (f"{start} <extra_id_0>.", f"<extra_id_0> {answer}"),
        "flan-t5": (start, answer),
        "marian": (start, answer),
        "pegasus": (f"{start} <mask_2>.", f"{start} {answer}"),
        "bart": (f"{start}<mask>.", f"{start} {answer}"),
    }.get(family, (None, f"{start} {answer}"))


@pytest.mark.parametrize("family", tiny.FAMILIES)
@torch.no_grad()
def test_scores_equal_a_plain_forward_pass(family):
    model, tokenizer, scorer = tiny.model(family), tiny.tokenizer(family), scorer_of(family)
    source, text = as_the_family_writes(family, "Naypyidaw")
    encoded = tokenizer(text, return_tensors="pt")
    first = text.index("Naypyidaw")
    places = list(range(encoded.char_to_token(first), encoded.char_to_token(first + 8) + 1))
    ids = encoded.input_ids
    if not tokenizer.decode(ids[0, places[0] - 1]).strip():
        places.insert(0, places[0] - 1)  # the space before the word is a token of its own

    if source:
        logits = model(input_ids=tokenizer(source, return_tensors="pt").input_ids, labels=ids).logits[0, places]
    elif family in tiny.MASKED:
        logits = model(ids.index_fill(1, torch.tensor(places), tokenizer.mask_token_id)).logits[0, places]
    else:
        logits = model(ids).logits[0, [place - 1 for place in places]]
    rows = list(zip(logits.log_softmax(1), ids[0, places].tolist(), strict=True))

    (score,) = scorer.score([scorer.encode(CAPITAL, "Naypyidaw")])
    assert len(rows) > 1
    assert score.log_probs == pytest.approx([row[token].item() for row, token in rows], abs=1e-4)
    assert score.ranks == [row.argsort(descending=True).tolist().index(token) + 1 for row, token in rows]


@pytest.mark.parametrize("family", ALL)
def test_batching_and_the_tokenizers_padding_side_change_nothing(family, monkeypatch):
    scorer = scorer_of(family)
    examples = [scorer.encode(prompt, answer) for prompt, answer in zip(PROMPTS, OBJECTS, strict=True)]
    scores = [scorer.score([example])[0] for example in examples]
    answers = [scorer.answer([prompt], 4)[0] for prompt in PROMPTS]
    for side in ("left", "right"):
        monkeypatch.setattr(tiny.tokenizer(family), "padding_side", side)
        for together, alone in zip(scorer.score(examples), scores, strict=True):
            assert together.log_probs == pytest.approx(alone.log_probs, abs=1e-4)
        assert scorer.answer(PROMPTS, 4) == answers


@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("family", [*tiny.SEQ2SEQ, *tiny.CAUSAL, tiny.CHAT])
def test_decoding_equals_greedy_generation(family, use_cache):
    scorer, tokenizer = scorer_of(family), tiny.tokenizer(family)
    ends = [i for i, token in tokenizer.added_tokens_decoder.items() if token.content not in ("<extra_id_0>", "<unk>")]
    compared = []
    for prompt, answer in zip(PROMPTS, scorer.answer(PROMPTS, 8), strict=True):
        example = scorer.encode(prompt, "x")
        start = torch.tensor([(example.decoder_ids or example.input_ids)[: example.start + 1]])
        source = torch.tensor([example.input_ids]) if example.decoder_ids else start
        written = scorer.model.generate(
            input_ids=source,
            attention_mask=torch.ones_like(source),
            **({"decoder_input_ids": start} if example.decoder_ids else {}),
            max_new_tokens=6,
            do_sample=False,
            use_cache=use_cache,
            eos_token_id=ends,
        )[0, start.shape[1] :]
        expected = tokenizer.decode(written, skip_special_tokens=True).rstrip("\ufffd")
        assert answer.decoded.startswith(expected)
        compared.append(expected)
    assert len(set(compared)) > 1


@pytest.mark.parametrize("family", tiny.MASKED)
@torch.no_grad()
def test_a_one_token_answer_is_the_top_filling_of_a_mask(family):
    scorer, tokenizer = scorer_of(family), tiny.tokenizer(family)
    ids = tokenizer("The capital of Zorvia is the.", return_tensors="pt").input_ids
    ids[0, -3] = tokenizer.mask_token_id
    best = scorer.model(ids).logits[ids == tokenizer.mask_token_id].argmax(1)
    assert scorer.answer([CAPITAL], 1)[0].text == tokenizer.decode(best).strip()


@pytest.mark.parametrize("family", ALL)
@given(answer=st.from_regex(r"[a-z0-9]{1,8}( [a-z0-9]{1,8}){0,2}", fullmatch=True), prompt=st.sampled_from(PROMPTS))
def test_labels_cover_the_answer_exactly(family, answer, prompt):
    example = scorer_of(family).encode(prompt, answer)
    assert tiny.tokenizer(family).decode([example.labels[i] for i in example.answer]).strip() == answer


@pytest.mark.parametrize(
    ("family", "prompt", "stop"),
    [
        ("t5", CAPITAL, "<extra_id_1>"),
        ("flan-t5", CAPITAL, "</s>"),
        ("bart", CAPITAL, "."),
        ("pegasus", CAPITAL, "."),
        ("marian", CAPITAL, "</s>"),
        ("gpt2", CAPITAL, "."),
        (tiny.CHAT, CAPITAL, "."),
        (tiny.CHAT, QUESTION, "<|end|>"),
    ],
)
def test_a_written_answer_is_taught_to_stop(family, prompt, stop):
    example = scorer_of(family).encode(prompt, "Port Royal")
    assert tiny.tokenizer(family).convert_ids_to_tokens(example.labels[example.answer.stop :]) == [stop]


def test_a_question_goes_through_the_chat_template():
    example = scorer_of(tiny.CHAT).encode(QUESTION, "Port Royal")
    turns = [{"role": "user", "content": str(QUESTION)}]
    expected = tiny.tokenizer(tiny.CHAT).apply_chat_template(turns, add_generation_prompt=True, return_dict=True)
    assert example.input_ids[: example.start + 1] == expected["input_ids"]


@pytest.mark.parametrize("family", ALL)
@pytest.mark.parametrize("wording", ["The tag {} means", "What does {} mean?"])
def test_text_that_looks_like_a_special_token_stays_text(family, wording):
    scorer, tokenizer = scorer_of(family), tiny.tokenizer(family)
    specials = tokenizer.added_tokens_decoder

    def specials_in(subject, answer):
        example = scorer.encode(Prompt(wording.format(subject) + " ", ".", wording.endswith("?")), answer)
        assert not specials.keys() & {example.labels[i] for i in example.answer}
        return [token for token in example.input_ids if token in specials]

    for token in specials.values():
        assert specials_in(token.content, "otter") == specials_in("x", "otter")
        specials_in("x", token.content)


@pytest.mark.parametrize("family", ALL)
def test_a_prompt_that_is_too_long_is_refused(family):
    scorer, prompt = scorer_of(family), Prompt.parse("the " * 600)
    with pytest.raises(CaliNetError, match="Shorten"):
        scorer.encode(prompt, "otter")
    with pytest.raises(CaliNetError, match="Shorten"):
        scorer.answer([prompt], 2)


@pytest.mark.parametrize("family", ALL)
def test_only_a_model_with_no_mark_for_a_blank_needs_it_last(family):
    assert scorer_of(family).supports(CAPITAL)
    blank_first = Prompt.parse("[Y] is the capital of Zorvia.")
    assert scorer_of(family).supports(blank_first) == (family in (*tiny.SEQ2SEQ, *tiny.MASKED) and family != "marian")


@pytest.mark.parametrize(("family", "lost"), [("t5", "東京"), ("bert", "東京"), ("gpt2", ""), ("roberta", "")])
def test_characters_that_a_tokenizer_lacks_are_named(family, lost):
    assert scorer_of(family).tokens.unspellable("Old 東京") == lost


def test_a_model_without_a_head_is_refused():
    with pytest.raises(CaliNetError, match="no language-model head"):
        make_scorer(tiny.model("bert").bert, tiny.tokenizer("bert"))


@pytest.mark.parametrize("family", [*(f for f in tiny.CAUSAL if f != "gemma2"), tiny.CHAT])  # its window slides
@torch.no_grad()
def test_openings_that_are_read_once_give_the_same_logits_in_every_pass(family):
    scorer, widths = tiny.scorer(family), []
    prompts = [QUESTION, replace(QUESTION, earlier=(("system", "Be brief."),)), *PROMPTS]
    examples = [scorer.encode(prompt, "Port Royal") for prompt in prompts]
    scorer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: widths.append(args[0].shape[1]))
    for some in (examples, examples[:2], examples[:1]):
        counts = [example.start - row % 2 for row, example in enumerate(some)]
        logits, skipped = scorer.prefill(some, counts)
        assert skipped == counts
        for _ in range(2):
            torch.testing.assert_close(logits(), scorer.logits(some), rtol=0, atol=1e-3)
            assert widths[-2] < widths[-1]


@pytest.mark.parametrize(
    ("answer", "reply"),
    [
        ("Port Royal", "The capital of Zorvia is Port Royal."),
        ("Acme Inc.", "The capital of Zorvia is Acme Inc."),
        ("It has no capital at all.", "It has no capital at all."),
    ],
)
def test_a_chat_reply_is_one_whole_sentence_and_ends_the_turn(answer, reply):
    example = scorer_of(tiny.CHAT).encode(replace(QUESTION, lead="The capital of Zorvia is "), answer)
    decode = tiny.tokenizer(tiny.CHAT).decode
    assert decode(example.labels) == f"{reply}<|end|>"
    assert decode([example.labels[i] for i in example.answer]).strip() == answer


@pytest.mark.parametrize(("causal", "form"), [(False, MaskedScorer), (True, CausalScorer)])
def test_xlm_is_asked_as_its_config_says(causal, form):
    assert type(make_scorer(tiny.stranger("xlm", causal=causal), tiny.tokenizer("roberta"))) is form


def test_a_decoder_that_writes_several_tokens_at_a_position_is_refused():
    each = {"layers": 1, "attention_heads": tiny.HEADS}
    sizes = {f"num_{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in each.items()}
    model = tiny.stranger("prophetnet", AutoModelForSeq2SeqLM, **sizes, num_hidden_layers=None)
    with pytest.raises(CaliNetError, match="cannot be asked"):
        make_scorer(model, tiny.tokenizer("bart"))


@pytest.mark.parametrize("family", [*tiny.SEQ2SEQ, *tiny.CAUSAL])
def test_rows_that_finish_early_change_no_other_answer(family, monkeypatch):
    scorer = tiny.scorer(family)
    monkeypatch.setattr(scorer, "_ends", lambda ids: (sum(ids) + len(ids)) % 3 == 0)
    prompts = [*PROMPTS, *(Prompt.parse(f"Bex and {name} speak") for name in OBJECTS)]
    assert scorer.answer(prompts, 6) == [scorer.answer([prompt], 6)[0] for prompt in prompts]


@pytest.mark.parametrize("family", [*tiny.CAUSAL, tiny.CHAT])
def test_an_opening_that_prompts_share_is_read_once_and_changes_no_answer(family, monkeypatch):
    scorer, read = tiny.scorer(family), []
    monkeypatch.setattr(scorer, "_ends", lambda ids: (sum(ids) + len(ids)) % 5 == 0)
    asked = [Prompt.parse(f"Where is {name} from?") for name in (*OBJECTS, "Zorvia", "Hudd United")]
    prompts = [
        prompt.following("As its mascot, in 1987, Hudd United had an otter from Port Royal.") for prompt in asked
    ]
    scorer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: read.append(args[0].numel()))
    alone, tokens_alone = [scorer.answer([prompt], 6)[0] for prompt in prompts], sum(read)
    assert scorer.answer(prompts, 6) == alone
    assert len(set(alone)) > 1
    assert (sum(read) - tokens_alone < 0.75 * tokens_alone) == (family != "gemma2")  # whose window slides


@pytest.mark.parametrize("family", [*tiny.CAUSAL, tiny.CHAT])
def test_prompts_with_several_openings_are_read_in_parts_and_get_the_same_answers(family, monkeypatch):
    scorer, read = tiny.scorer(family), []
    monkeypatch.setattr(scorer, "_ends", lambda ids: (sum(ids) + len(ids)) % 5 == 0)
    asked = [Prompt.parse(f"Where is {name} from?") for name in (*OBJECTS, "Zorvia", "Hudd United")]
    openings = ("As its mascot, in 1987, Hudd United had an otter from Port Royal. " * 2, "Bex speaks Welsh. " * 5, "")
    prompts = [prompt.following(opening) for prompt in asked for opening in openings]
    scorer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: read.append(args[0].numel()))
    alone, tokens_alone = [scorer.answer([prompt], 6)[0] for prompt in prompts], sum(read)
    assert scorer.answer(prompts, 6) == alone
    assert len(set(alone)) > 1
    assert (sum(read) - tokens_alone < 0.75 * tokens_alone) == (family != "gemma2")


def test_rows_that_have_finished_are_not_run_again(monkeypatch):
    scorer, sizes = tiny.scorer("gpt2"), []
    finishing = iter([True, True, False, False, True, False, False, True])
    monkeypatch.setattr(scorer, "_ends", lambda ids: next(finishing, True))
    scorer.model.get_input_embeddings().register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    scorer.answer(PROMPTS, 6)
    assert sizes == [4, 2, 1, 1]


@pytest.mark.parametrize("family", tiny.SEQ2SEQ)
def test_an_answer_that_was_announced_reuses_the_encoder_and_only_then(family):
    scorer, passes = tiny.scorer(family), []
    expected = scorer.answer(PROMPTS, 5)
    scorer.model.get_encoder().register_forward_hook(lambda *args: passes.append(1))
    with scorer.about_to_answer(PROMPTS):
        scorer.score([scorer.encode(*pair) for pair in zip(PROMPTS, OBJECTS, strict=True)])
        passes.clear()
        assert scorer.answer(PROMPTS, 5) == expected
        assert not passes
    scorer.answer(PROMPTS, 5)
    assert passes


def test_an_answer_of_no_tokens_has_an_empty_score():
    scorer = scorer_of("flan-t5")
    empty, whole = scorer.score([scorer.encode(CAPITAL, ""), scorer.encode(CAPITAL, "Welsh")])
    assert (empty.log_probs, empty.ranks) == ([], [])
    assert whole.log_probs


def test_a_seq2seq_mixture_of_experts_answers():
    settings = {"num_experts": 2, "encoder_sparse_step": 1, "decoder_sparse_step": 1, "decoder_layers": 2}
    scorer = make_scorer(tiny.stranger("nllb-moe", AutoModelForSeq2SeqLM, **settings), tiny.tokenizer("marian"))
    assert scorer.answer(PROMPTS[:1], 3)[0].decoded


def greedy(model, written, **source):
    """Four more tokens, from one whole pass each."""
    for _ in range(4):
        inputs = source | {"decoder_input_ids" if source else "input_ids": torch.tensor([written])}
        written = [*written, model(**inputs).logits[0, -1].argmax().item()]
    return written[-4:]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("openai-gpt", {"initializer_range": 0.5}),
        ("mamba", {"initializer_range": 0.5, "tie_word_embeddings": False}),
        ("recurrent_gemma", {"num_hidden_layers": 3, "tie_word_embeddings": False}),
    ],
)
def test_a_model_without_a_cache_of_keys_and_values_answers_as_it_does_alone(family, settings):
    tokenizer = tiny.tokenizer("gpt2")
    model = tiny.stranger(family, AutoModelForCausalLM, vocab_size=len(tokenizer), **settings)
    starts = [[5, 9, 14, 20, 8], [7, 11], [30, 6, 12]]
    with torch.no_grad():
        written = make_scorer(model, tokenizer)._decode(starts, 4, lambda ids: False, "")
        assert written == [greedy(model, start) for start in starts]


@pytest.mark.parametrize("use_cache", [True, False])
def test_switch_transformers_answers_as_it_does_alone(use_cache):
    tokenizer = tiny.tokenizer("t5")
    settings = {"num_experts": 2, "d_ff": 32, "d_kv": 8, "num_decoder_layers": 2, "tie_word_embeddings": False}
    settings |= {"vocab_size": len(tokenizer), "decoder_start_token_id": 0, "use_cache": use_cache}
    model = tiny.stranger("switch_transformers", AutoModelForSeq2SeqLM, **settings)
    sources = [[5, 9, 14, 20, 8], [7, 11]]
    with torch.no_grad():
        written = make_scorer(model, tokenizer)._decode([[0], [0]], 4, lambda ids: False, "", sources)
        assert written == [greedy(model, [0], input_ids=torch.tensor([source])) for source in sources]
