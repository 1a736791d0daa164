import pytest
import torch
import transformers as tf
from peft import get_peft_model

import tiny
from calinet_peft import CaliNetConfig, CaliNetError, explain
from calinet_peft.analysis.explain import meanings
from calinet_peft.analysis.explain.entities import Labeller

LABELS = ["O", "B-PER", "I-LOC", "ORG", "B-MISC"]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def ner(tmp_path_factory):
    """It labels a word by its first piece: Q is a person, Z a place, X an organisation, J other, and K is unsure."""
    words, folder = tiny.tokenizer("bert"), tmp_path_factory.mktemp("ner")
    sizes = {"hidden_size": len(LABELS), "num_hidden_layers": 0, "num_attention_heads": 1}
    config = tf.BertConfig(vocab_size=len(words), id2label=dict(enumerate(LABELS)), **sizes)
    model = tf.BertForTokenClassification(config)
    embeddings, eye = model.bert.embeddings, torch.eye(len(LABELS))
    with torch.no_grad():
        embeddings.position_embeddings.weight.zero_()
        embeddings.token_type_embeddings.weight.zero_()
        embeddings.word_embeddings.weight[:] = eye[0]
        for letter, row in zip("QZXJK", [*eye[1:], eye[1] + eye[2]], strict=True):
            embeddings.word_embeddings.weight[words.convert_tokens_to_ids(letter)] = row
        model.classifier.weight.copy_(eye * 10)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder


@torch.no_grad()
def test_words_are_labelled_by_the_model_and_dates_by_rule(ner):
    labeller = Labeller(ner, CPU)
    named = {"Quorn": "person", "Zembla": "place", "Xerxo": "organisation"}
    dates = dict.fromkeys(("1990", "1880s", "June", "Friday"), "date")
    rest = ["Jolly", "Kestrel", "Hudd", "Zo", "zembla", "##Zembla", "Z3r", "3000", "199", "may", "<pad>"]
    assert labeller.classes([*named, *dates, *rest], cased=True) == named | dates
    assert labeller.classes(["zembla", "june", "##zor"], cased=False) == {"zembla": "place", "june": "date"}


@pytest.mark.parametrize(
    ("tokens", "expected"), [("aaa-----", "other"), ("-a-a-a-a", "place"), ("aaaabbbbb", "date"), ("babababa", "date")]
)
def test_a_value_takes_its_commonest_class_if_four_tokens_share_it(tokens, expected):
    assert meanings.meaning_of(tokens, {"a": "place", "b": "date"}) == expected


def test_shares_are_counted_for_slots_original_values_and_random_directions(ner, monkeypatch):
    monkeypatch.setattr(meanings, "SAMPLE", 40)
    words = tf.PreTrainedTokenizerFast(tokenizer_object=tiny.tokenizer("gpt2").backend_tokenizer)
    words.add_tokens(names := [f"{start}{end}" for start in ("Zor", "Qui") for end in "abcd"])
    ids = torch.tensor(words.convert_tokens_to_ids(names)).view(2, 4)
    torch.manual_seed(0)
    base = tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=len(words), n_embd=256, n_layer=1, n_head=2))
    model = get_peft_model(base, CaliNetConfig(num_slots=4))
    values = next(p for name, p in model.named_parameters() if "calinet_value" in name)
    values.data[:, :3] = base.lm_head.weight[ids].sum(1)[[0, 0, 1]].T

    def run(seed):
        return explain(model, ner_model=ner, values="0:3", seed=seed, tokenizer=words, progress=False)

    result = run(0)
    assert [value.meaning for value in result.values] == ["place", "place", "person", "other", "other"]
    assert [(row.kind, row.count) for row in result.meanings] == [("answer", 4), ("original", 40), ("random", 40)]
    assert result.meanings[0].shares == {"person": 0.25, "place": 0.5, "organisation": 0, "date": 0, "other": 0.25}
    assert result.meanings[1].shares["other"] == 1
    assert "model-labelled" in str(result)
    assert 'class="is-place" style="width: 50.0%"' in result._repr_html_()

    monkeypatch.setattr(meanings, "TOKENS_NEEDED", 1)
    assert run(0).meanings == run(0).meanings != run(1).meanings


def test_a_model_that_labels_no_entities_is_refused(model_folder, tmp_path):
    with pytest.raises(CaliNetError, match="does not label people"):
        Labeller(model_folder("bert"), CPU)
    with pytest.raises(CaliNetError, match="did not load"):
        Labeller(tmp_path, CPU)
