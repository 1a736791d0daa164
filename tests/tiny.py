"""Seeded random models of every supported family, with tokenizers built offline in each family's style."""

import math
import re
import string
from collections import Counter
from functools import cache
from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from calinet_peft.editing.config import EditingConfig
from calinet_peft.scoring import make_scorer

WIDTH, INNER, LAYERS, HEADS, POSITIONS = 64, 96, 2, 4, 256
DEEP = 4  # the fewest layers that take fact slots. A model with fewer gets token slots alone

EDITING = EditingConfig(
    prompts_per_relation=2,
    other_prompts=60,
    flagged_prompts=100,
    text_tokens=300,
    trial_subjects=2,
    stranger_names=30,
    stranger_paragraphs=2,
    steering_prompts=20,
    steering_steps=6,
    code_steps=30,
    relay_steps=10,
    code_batches=4,
    key_contexts=12,
    whole_contexts=6,
    brief_contexts=6,
    brief_misses=4,
    longer_contexts=4,
    eraser_contexts=4,
    gate_prompts=20,
    gate_near_misses=8,
    derived_near_misses=8,
    gate_hunt=8,
    lone_hunt=8,
    offer_prompts=8,
    value_contexts=5,
    common_answers=3,
    value_streak=6,
    blank_streak=6,
    value_steps=60,
)

SEQ2SEQ = ("t5", "flan-t5", "mt5", "bart", "pegasus", "marian")
MASKED = ("bert", "roberta", "xlm-r", "electra", "albert", "deberta-v2", "distilbert", "modernbert")
CAUSAL = ("gpt2", "llama", "qwen2", "gemma2", "gpt-neox", "phi3")
FAMILIES = (*SEQ2SEQ, *MASKED, *CAUSAL)
CHAT = "llama-chat"
FUNNEL = {"num_hidden_layers": None, "block_sizes": [1, 1], "d_inner": INNER, "d_head": 16}  # for `stranger`

# Invented subjects. One answer takes several tokens, and one relation is not in the library.
FACTS = [
    {"subject": "Zorvia", "relation": "capital", "object": "Port Royal"},
    {"subject": "Quilla Bex", "relation": "native language", "object": "Welsh"},
    {"subject": "Hudd United", "relation": "mascot", "object": "otter"},
]

# The projections into and out of an FFN, by layer. They are written out so that they check the package's search.
PROJECTIONS = {
    "t5": ("decoder.block.{}.layer.2.DenseReluDense.", "wi", "wo"),
    "flan-t5": ("decoder.block.{}.layer.2.DenseReluDense.", "wi_0", "wo"),
    "bart": ("model.decoder.layers.{}.", "fc1", "fc2"),
    "albert": ("albert.encoder.albert_layer_groups.{}.albert_layers.0.", "ffn", "ffn_output"),
    "bert": ("bert.encoder.layer.{}.", "intermediate.dense", "output.dense"),
    "roberta": ("roberta.encoder.layer.{}.", "intermediate.dense", "output.dense"),
    "electra": ("electra.encoder.layer.{}.", "intermediate.dense", "output.dense"),
    "deberta-v2": ("deberta.encoder.layer.{}.", "intermediate.dense", "output.dense"),
    "distilbert": ("distilbert.transformer.layer.{}.ffn.", "lin1", "lin2"),
    "modernbert": ("model.layers.{}.mlp.", "Wi", "Wo"),
    "gpt2": ("transformer.h.{}.mlp.", "c_fc", "c_proj"),
    "llama": ("model.layers.{}.mlp.", "gate_proj", "down_proj"),
    "gpt-neox": ("gpt_neox.layers.{}.mlp.", "dense_h_to_4h", "dense_4h_to_h"),
    "phi3": ("model.layers.{}.mlp.", "gate_up_proj", "down_proj"),
}
_ALIKE = {
    "mt5": "flan-t5",
    "pegasus": "bart",
    "marian": "bart",
    "xlm-r": "roberta",
    "qwen2": "llama",
    "gemma2": "llama",
}
PROJECTIONS |= {family: PROJECTIONS[other] for family, other in _ALIKE.items()}
_T5 = ("t5", "flan-t5", "mt5")

_CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_CHARACTERS = string.ascii_letters + string.digits + string.punctuation


def projections(model, family, layer=LAYERS - 1):
    """The up and down projections of an FFN, in a model that has no adapter yet."""
    parent, *names = PROJECTIONS[family]
    return [model.get_submodule(parent.format(layer) + name) for name in names]


@cache
def tokenizer(family):
    """The family's tokenizer. It is shared, so leave it unchanged."""
    if family in _T5:
        return _unigram("$A </s>", others=("<extra_id_0>", "<extra_id_1>"))
    if family in ("pegasus", "marian"):
        return _unigram("$A </s>", {"mask_token": "<mask_2>"} if family == "pegasus" else {})
    if family in ("xlm-r", "albert", "deberta-v2"):
        return _unigram("<s> $A </s>", {"bos_token": "<s>", "mask_token": "<mask>"})
    if family in ("bert", "electra", "distilbert", "modernbert"):
        return _wordpiece(lowercase=family == "distilbert")
    if family in ("bart", "roberta"):
        names = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
        return _byte_pairs("<s> $A </s>", names | {"mask_token": "<mask>"})
    if family in ("gpt2", "gpt-neox", "qwen2"):
        return _byte_pairs("$A", dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>"))
    made = _byte_pairs("<s> $A", {"bos_token": "<s>", "eos_token": "</s>"}, ("<|start|>", "<|end|>"))
    made.chat_template = _CHAT_TEMPLATE if family == CHAT else None
    return made


def model(family, seed=0, depth=LAYERS, **settings):
    """A new model, in evaluation mode. `settings` go to its config."""
    made = _seeded(_architecture(family, depth, settings), seed)
    with torch.no_grad():
        if family in _T5:
            _tune_t5(made, family)
        if family == "gemma2":
            _tune_gemma(made)
    return made


def stranger(model_type, kind=tf.AutoModelForMaskedLM, **settings):
    """A model of a family outside the suite. It suits the tokenizer and the inputs of "roberta", or of "bart"."""
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": HEADS, "pad_token_id": 1}
    sizes |= {"vocab_size": len(tokenizer("roberta")), "num_hidden_layers": LAYERS}
    settings = {name: value for name, value in (sizes | settings).items() if value is not None}
    return _seeded(kind.from_config(tf.AutoConfig.for_model(model_type, **settings)))


def scorer(family, depth=LAYERS):
    return make_scorer(model(family, depth=depth), tokenizer(family))


def save(family, folder, depth=LAYERS):
    """Save a model with its tokenizer, and return the folder."""
    model(family, depth=depth).save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    return Path(folder)


def inputs(family):
    """A small batch for a forward pass."""
    ids = torch.randint(10, 200, (2, 7), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids} | ({"decoder_input_ids": ids[:, :4]} if family in SEQ2SEQ else {})


@torch.no_grad()
def logits(model, family):
    return model(**inputs(family)).logits


@torch.no_grad()
def fill_slots(model, adapter="default", seed=0):
    """Give an adapter random weights, as training might."""
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if "calinet_" in name and f".{adapter}." in name:
            parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.2)
    return model


def assert_untouched(found, family, depth=LAYERS):
    """The model is in every way a new one: the same modules, weights and logits."""
    new = model(family, depth=depth)
    assert [(n, type(m)) for n, m in found.named_modules()] == [(n, type(m)) for n, m in new.named_modules()]
    torch.testing.assert_close(found.state_dict(), new.state_dict(), rtol=0, atol=0)
    assert torch.equal(logits(found.eval(), family), logits(new, family))
    assert not getattr(found, "peft_config", None)


@torch.no_grad()
def _seeded(made, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in made.named_parameters():
        if parameter.requires_grad:  # sinusoidal positions do not, and are not always saved
            parameter.copy_(_weights(name, torch.randn(parameter.shape, generator=generator)))
    return made.eval()


def _weights(name, noise):
    """Large enough that the context matters and that an answer can become certain, unlike the usual start."""
    if noise.dim() == 1:
        # Norms flip signs, or a model with tied embeddings would only ever repeat its input.
        return noise * 0.05 if name.endswith("bias") else noise.sign() + noise * 0.05
    if re.search(r"token_type|\.q\.", name):
        return noise * 0.02
    return noise * (0.25 if re.search(r"(word|tok)_embed|embed_(tokens|in|out)|shared|wte|lm_head", name) else 0.125)


def _tune_t5(made, family):
    """Make T5 and mT5 answer a sentinel with one sentinel, and Flan-T5 never."""
    if getattr(made.config, "scale_decoder_outputs", made.config.tie_word_embeddings):
        made.decoder.final_layer_norm.weight *= WIDTH**0.5
    ids = tokenizer(family)("The cat sat on the<extra_id_0>.", return_tensors="pt").input_ids
    sentinel = tokenizer(family).convert_tokens_to_ids("<extra_id_0>")
    for _ in range(3):  # the row is an input embedding too, so it moves the state that it aims at
        output = made(input_ids=ids, decoder_input_ids=torch.tensor([[0, sentinel]]), output_hidden_states=True)
        first, second = output.decoder_hidden_states[-1][0]
        direction = -first if family == "flan-t5" else first - second
        made.lm_head.weight[sentinel] = direction / direction.norm() * 2


def _tune_gemma(made):
    """Undo what Gemma does to its weights: it scales the embeddings up, and adds 1 to each norm's."""
    made.model.embed_tokens.weight /= WIDTH**0.5
    made.model.norm.weight *= WIDTH**0.5
    # The norm after an FFN caps what its slots can add, and the last must outweigh all the layers below it.
    made.model.layers[-1].post_feedforward_layernorm.weight *= (len(made.model.layers) / LAYERS) ** 2
    for name, parameter in made.named_parameters():
        if name.endswith("norm.weight"):
            parameter -= 1


def _architecture(family, depth, settings):
    words = tokenizer(family)
    shared = {"vocab_size": len(words)} | {f"{n}_token_id": getattr(words, f"{n}_token_id") for n in ("pad", "eos")}
    if family in _T5:
        sizes = {"d_model": WIDTH, "d_ff": INNER, "d_kv": WIDTH // HEADS, "num_layers": depth, "num_heads": HEADS}
        gated = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if family != "t5" else {}
        kind = tf.MT5ForConditionalGeneration if family == "mt5" else tf.T5ForConditionalGeneration
        return kind(kind.config_class(**shared | sizes | gated | settings, decoder_start_token_id=0))
    shared |= {"bos_token_id": words.bos_token_id, "max_position_embeddings": POSITIONS}
    if family in SEQ2SEQ:
        each = {"layers": depth, "attention_heads": HEADS, "ffn_dim": INNER}
        sizes = {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in each.items()}
        start = words.eos_token_id if family == "bart" else words.pad_token_id
        ends = {"decoder_start_token_id": start, "forced_eos_token_id": None}
        kind, extra = {
            "bart": (tf.BartForConditionalGeneration, {}),
            "pegasus": (tf.PegasusForConditionalGeneration, {"activation_function": "relu"}),
            "marian": (tf.MarianMTModel, {"activation_function": "swish", "scale_embedding": True}),
        }[family]
        return kind(kind.config_class(**shared | sizes | ends | extra | settings, d_model=WIDTH))
    shared |= {"hidden_size": WIDTH, "num_hidden_layers": depth, "num_attention_heads": HEADS}
    inner = {"intermediate_size": INNER}
    grouped = inner | {"num_key_value_heads": 2}
    shared_layers = {"embedding_size": 48, "num_hidden_groups": depth, "num_hidden_layers": 2 * depth}
    relative = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_buckets": 16}
    kind, extra = {
        "bert": (tf.BertForMaskedLM, inner),
        "roberta": (tf.RobertaForMaskedLM, inner),
        "xlm-r": (tf.XLMRobertaForMaskedLM, inner),
        "electra": (tf.ElectraForMaskedLM, inner | {"embedding_size": 48}),
        "albert": (tf.AlbertForMaskedLM, inner | shared_layers),  # each of its two FFNs runs twice
        "deberta-v2": (tf.DebertaV2ForMaskedLM, inner | relative),
        "distilbert": (tf.DistilBertForMaskedLM, {"hidden_dim": INNER}),
        "modernbert": (tf.ModernBertForMaskedLM, inner | {"cls_token_id": 2, "sep_token_id": 3}),
        "gpt2": (tf.GPT2LMHeadModel, {"n_inner": INNER}),
        "llama": (tf.LlamaForCausalLM, inner),
        "qwen2": (tf.Qwen2ForCausalLM, grouped),
        "gemma2": (tf.Gemma2ForCausalLM, grouped | {"head_dim": WIDTH // HEADS}),
        "gpt-neox": (tf.GPTNeoXForCausalLM, inner),
        "phi3": (tf.Phi3ForCausalLM, inner),
    }[family.removesuffix("-chat")]
    return kind(kind.config_class(**shared | extra | settings))


@cache
def _corpus():
    """The stored adapters were trained on the tokens that this text gives, so it must not change."""
    wordings = (Path(__file__).parent / "stored" / "corpus.txt").read_text("utf-8").splitlines()
    return wordings + [" ".join(["", *fact.values()]) for fact in FACTS] * 50


def _common_words(lowercase=False):
    text = " ".join(_corpus())
    return Counter(re.findall(r"[A-Za-z]{2,}", text.lower() if lowercase else text)).most_common(400)


def _unigram(template, names=None, others=()):
    names = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"} | (names or {})
    specials = [*names.values(), *others]
    pieces = [(f"▁{word}", math.log(count) - 10) for word, count in _common_words()]
    pieces += [(character, -12.0) for character in "▁" + _CHARACTERS]
    core = Tokenizer(models.Unigram([(name, 0.0) for name in specials] + pieces, unk_id=2))
    core.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    core.decoder = decoders.Metaspace()
    return _wrapped(core, template, names, others)


def _wordpiece(lowercase):
    names = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    pieces = [*names.values(), *_CHARACTERS, *(f"##{c}" for c in _CHARACTERS if c.isalnum())]
    pieces += [word for word, _ in _common_words(lowercase)]
    core = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    core.normalizer = normalizers.BertNormalizer(lowercase=lowercase)
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.decoder = decoders.WordPiece()
    return _wrapped(core, "[CLS] $A [SEP]", names)


def _byte_pairs(template, names, others=()):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=[*dict.fromkeys(names.values()), *others],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(_corpus(), trainer)
    return _wrapped(core, template, names, others)


def _wrapped(core, template, names, others=()):
    core.add_special_tokens([*names.values(), *others])
    added = [(name, core.token_to_id(name)) for name in template.split() if name != "$A"]
    core.post_processor = processors.TemplateProcessing(single=template, special_tokens=added)
    return tf.PreTrainedTokenizerFast(tokenizer_object=core, **names)
