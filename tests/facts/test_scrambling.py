import random
import re

import pytest

from calinet_peft.facts.library import generic_relation
from calinet_peft.facts.relation import Phrases
from calinet_peft.facts.scrambling import loosened, scrambled, with_other_blank, with_other_words, without_its_words
from calinet_peft.facts.template import Prompt

NAMES = {"reset procedure": "reset", "firmware version": "firmware", "shop cat": "cat", "stand-up day": "stand-up"}


@pytest.mark.parametrize(("name", "telling"), NAMES.items())
def test_every_scrambled_wording_has_the_names_most_telling_word_and_its_subject(name, telling):
    texts = list(map(str, scrambled(generic_relation(name).phrases, random.Random(0), 100).templates))
    assert len(set(texts)) > 60
    assert all(telling in text and "[X]" in text for text in texts)
    assert any(name not in text and all(word in text for word in name.split()) for text in texts)


@pytest.mark.parametrize("name", NAMES)
def test_a_near_miss_is_never_the_name_itself(name):
    misses = with_other_words(generic_relation(name).phrases, random.Random(0), 50)
    assert misses.terms
    assert misses.templates
    assert not any(name in str(miss) for miss in (*misses.terms, *misses.templates))


@pytest.mark.parametrize("name", ["ID", "reports to", "100%", "颜色"])
def test_a_name_with_no_word_to_move_is_not_scrambled(name):
    assert not scrambled(generic_relation(name).phrases, random.Random(0), 20).templates


@pytest.mark.parametrize("name", ["id", "首都", "sponsored by"])
def test_a_near_miss_loses_the_name_and_not_a_word_of_its_frame(name):
    relation = generic_relation(name)
    misses = with_other_words(Phrases(templates=relation.templates) + relation.phrases, random.Random(0), 20)
    texts = list(map(str, (*misses.terms, *misses.templates)))
    assert texts
    assert not any(re.search(rf"\b{name}\b", text) for text in texts)


def test_a_single_prompt_is_loosened_round_its_rarest_word_which_no_near_miss_has():
    prompt = Prompt.parse("How do I descale my new [X]?")
    loose = list(map(str, loosened(prompt, random.Random(0), 100, str.upper).templates))
    assert len(set(loose)) > 60
    assert all(text.count("[X]") == 1 for text in loose)
    assert sum("descal" in text.lower() for text in loose) > 80
    misses = list(map(str, without_its_words(prompt, random.Random(0), 50).templates))
    assert any(text.startswith("How do I") for text in misses)
    assert not any("descal" in text for text in misses)


@pytest.mark.parametrize("text", ["Who is [X]?", "The mayor, [Y], governs [X].", "Our home is ruled by"])
def test_a_prompt_with_no_word_to_move_is_not_loosened(text):
    prompt, rng = Prompt.parse(text), random.Random(0)
    assert not loosened(prompt, rng, 20, str).templates + without_its_words(prompt, rng, 20).templates


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        ("[X]'s seat is [Y].", {"[X]'s [Y] is Oslo.", "[X]'s seat [Y] Oslo."}),
        ("[Y] rules [X] today.", {"Oslo [Y] [X] today.", "Oslo rules [X] [Y]."}),
        ("[X]: [Y]", {"None"}),
        ("Where is [X]?", {"None"}),
    ],
)
def test_another_blank_takes_a_whole_word_of_a_statement_but_never_its_subject_or_answer(text, wanted):
    assert {str(with_other_blank(Prompt.parse(text), "Oslo", random.Random(seed))) for seed in range(20)} == wanted
