"""Tiny random models of current chat families. Each has a template that was written in the shape of its real one."""

import json
from functools import cache

import torch
import transformers as tf

import tiny

_LOOP = "{% for m in messages %}TURN{% endfor %}{% if add_generation_prompt %}REPLY{% endif %}"
_NO_SYSTEM = "messages[0].role != 'system'"
_EMPTY_THOUGHT = "{{ '<think>\\n\\n</think>\\n\\n' }}"


def _turns(opening, closing, reply=""):
    turn = opening.replace("ROLE", "{{ m.role }}") + "{{ m.content }}" + closing
    return _LOOP.replace("TURN", turn).replace("REPLY", opening.replace("ROLE", "assistant") + reply)


def _chatml(reply=""):
    return _turns("<|im_start|>ROLE\n", "<|im_end|>\n", reply)


def _unless_system(text):
    return f"{{% if {_NO_SYSTEM} %}}{text}{{% endif %}}"


_CHATML = ("<|im_start|>", "<|im_end|>")
_HEADER = "<|start_header_id|>ROLE<|end_header_id|>\n\n"
_ROLE = "<|start_of_role|>ROLE<|end_of_role|>"
TEMPLATES = {  # with their special tokens, of which the last ends a turn
    "llama3": (
        "{{ bos_token }}"
        + _HEADER.replace("ROLE", "system")
        + "Today: {{ strftime_now('%d %b %Y') if strftime_now is defined else 'unknown' }}<|eot_id|>"
        + _turns(_HEADER, "<|eot_id|>"),
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
    ),
    "qwen2.5": (_unless_system("<|im_start|>system\nYou are Qwen.<|im_end|>\n") + _chatml(), _CHATML),
    "qwen3": (_chatml(f"{{% if enable_thinking is false %}}{_EMPTY_THOUGHT}{{% endif %}}"), _CHATML),
    "qwen3.5": (
        _chatml(f"{{% if enable_thinking is false %}}{_EMPTY_THOUGHT}{{% else %}}<think>\n{{% endif %}}"),
        _CHATML,
    ),
    "gemma3": (
        "{{ bos_token }}{% set system = messages[0].content + '\\n\\n' if messages[0].role == 'system' else '' %}"
        "{% for m in messages if m.role != 'system' %}"
        "{% if (m.role == 'user') != (loop.index is odd) %}{{ raise_exception('Take turns') }}{% endif %}"
        "<start_of_turn>{{ m.role | replace('assistant', 'model') }}\n{{ system if loop.first }}{{ m.content | trim }}"
        "<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>model\n{% endif %}",
        ("<start_of_turn>", "<end_of_turn>"),
    ),
    "phi4": (_turns("<|im_start|>ROLE<|im_sep|>", "<|im_end|>"), ("<|im_sep|>", *_CHATML)),
    "smollm3": (
        "<|im_start|>system\nDate: {{ strftime_now('%d %B %Y') }}\n"
        "Mode: {{ '/no_think' if enable_thinking is false else '/think' }}\n"
        + _unless_system("{{ 'Be brief.' if enable_thinking is false else 'Take your time. ' * 4 }}")
        + "<|im_end|>\n"
        + _chatml(f"{{% if enable_thinking is false %}}{_EMPTY_THOUGHT}{{% endif %}}"),
        _CHATML,
    ),
    "lfm2": ("{{ bos_token }}" + _chatml(), _CHATML),
    "granite4": (_turns(_ROLE, "<|end_of_text|>\n"), ("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>")),
    "granite": (
        _unless_system(_ROLE.replace("ROLE", "system") + "It is {{ strftime_now('%B %d, %Y') }}.<|end_of_text|>\n")
        + _turns(_ROLE, "<|end_of_text|>\n"),
        ("<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>"),
    ),
}
FAMILIES = tuple(TEMPLATES)
THINKING = ("qwen3", "qwen3.5", "smollm3")
DATED = ("llama3", "smollm3", "granite")
HYBRID = ("qwen3.5", "lfm2")
MULTIMODAL = ("qwen3.5", "gemma3")


@cache
def tokenizer(family):
    """It is shared, so leave it unchanged."""
    template, specials = TEMPLATES[family]
    names = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    made = tiny._byte_pairs("<s> $A" if "bos_token" in template else "$A", names, specials)
    made.add_tokens(["<think>", "</think>"] if family in THINKING else [])
    made.chat_template = template
    return made


def model(family, depth=tiny.LAYERS, positions=tiny.POSITIONS):
    words = tokenizer(family)
    text = {f"{name}_token_id": getattr(words, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    text |= {"vocab_size": len(words), "max_position_embeddings": positions, "num_hidden_layers": depth}
    text |= {"hidden_size": tiny.WIDTH, "intermediate_size": tiny.INNER}
    text |= {"num_attention_heads": tiny.HEADS, "num_key_value_heads": 2}
    head, vision = {"head_dim": 16}, {"hidden_size": 16, "intermediate_size": 32}

    def in_turn(*kinds):
        return {"layer_types": list(kinds * depth)[:depth]}

    if family == "qwen3.5":
        linear = {f"linear_{part}_head_dim": 8 for part in ("key", "value")}
        linear |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        text |= head | linear | in_turn("linear_attention", "full_attention")
        vision |= {"depth": 1, "num_heads": 2, "out_hidden_size": tiny.WIDTH, "patch_size": 2}
        made = tf.Qwen3_5ForConditionalGeneration(tf.Qwen3_5Config(text_config=text, vision_config=vision))
    elif family == "gemma3":
        text |= head | {"sliding_window": 64} | in_turn("sliding_attention", "full_attention")
        vision |= {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8, "patch_size": 4}
        config = tf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
        made = tf.Gemma3ForConditionalGeneration(config)
    else:
        dense = {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": tiny.INNER}
        dense |= {"position_embedding_type": "rope", "mamba_n_heads": 4, "attention_multiplier": 0.25}
        kind, extra = {
            "llama3": ("llama", {}),
            "qwen2.5": ("qwen2", {}),
            "qwen3": ("qwen3", head),
            "phi4": ("phi3", {"original_max_position_embeddings": positions}),
            "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
            "lfm2": ("lfm2", {"intermediate_size": 140, "block_multiple_of": 32} | in_turn("conv", "full_attention")),
            "granite": ("granite", {"residual_multiplier": 0.5, "logits_scaling": 0.5, "attention_multiplier": 0.25}),
            "granite4": (
                "granitemoehybrid",
                dense | {"residual_multiplier": 0.25, "logits_scaling": 0.5} | in_turn("attention"),
            ),
        }[family]
        made = tf.AutoModelForCausalLM.from_config(tf.AutoConfig.for_model(kind, **text | extra))
    return _tuned(tiny._seeded(made), family)


def save(family, folder, depth=tiny.LAYERS):
    model(family, depth).save_pretrained(folder)
    tokenizer(family).save_pretrained(folder)
    if family in MULTIMODAL:
        (folder / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}))
    return folder


@torch.no_grad()
def _tuned(made, family):
    """Undo what these families do to their weights: both add 1 to each norm's, and Gemma scales the embeddings up."""
    if family == "gemma3":
        made.get_input_embeddings().weight /= tiny.WIDTH**0.5
        made.model.language_model.norm.weight *= tiny.WIDTH**0.5
        made.model.language_model.layers[-1].post_feedforward_layernorm.weight *= 4  # which caps what slots can add
    for name, parameter in made.named_parameters() if family in MULTIMODAL else ():
        if name.endswith("norm.weight") and "language_model" in name and "linear_attn" not in name:
            parameter -= 1
    return made
