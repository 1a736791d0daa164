"""Read a causal model's states on many texts that begin alike, and compute each beginning once.

The texts' tokens make a tree. Its nodes are laid end to end in a row, and a mask lets each attend to its ancestors.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from calinet_peft.editing.activations import TOKENS_PER_BATCH, Places, read_states, watching
from calinet_peft.runtime.hardware import fast_precision
from calinet_peft.scoring.base import Example, Scorer, batches_by_length, stopping_at
from calinet_peft.scoring.decoding import common_start
from calinet_peft.tuner.ffn import FFN

BRANCH_TOKENS = 96  # that a row takes beyond its first text. Attention costs more in a longer row
TOLERANCE = 0.03  # of a state's length, which allows for bfloat16

_takes_trees: WeakKeyDictionary[nn.Module, bool] = WeakKeyDictionary()


@dataclass
class _Tree:
    """Each node's token and its path from the root, which ends in itself. `texts` has some examples' paths."""

    tokens: list[int] = field(default_factory=list)
    paths: list[list[int]] = field(default_factory=list)
    texts: dict[int, list[int]] = field(default_factory=dict)


def read_branching(scorer: Scorer, ffn: FFN, examples: Sequence[Example], places: Places) -> Tensor:
    """As `read_states` for one FFN, (positions, width). It is that, for a model that cannot read a tree."""
    longest = max((len(example.input_ids) for example in examples), default=0)
    if scorer.reads_ahead or not examples or not _takes_masks(scorer, longest) or not _reads_trees(scorer, ffn):
        return read_states(scorer, [ffn], examples, places)[0]
    return _read(scorer, ffn, examples, places)


def _takes_masks(scorer: Scorer, length: int) -> bool:
    """Whether ours may stand for the model's own mask on texts of this length. It would override a sliding window."""
    config = scorer.model.config.get_text_config()
    windows = (getattr(config, name, None) for name in ("sliding_window", "window_size", "attention_chunk_size"))
    is_narrow = any(isinstance(window, int) and 0 < window < length for window in windows)
    return config._attn_implementation in ("eager", "sdpa") and not is_narrow  # flash attention can crash on one


def _reads_trees(scorer: Scorer, ffn: FFN) -> bool:
    """Found by trying. Recurrent layers ignore the mask, and some models refuse it or count positions themselves."""
    if ffn.up not in _takes_trees:
        texts = map(scorer.tokens.of, ("The cat sat on the mat.", "The cat ran off home.", "The dog sat on the mat."))
        examples = [Example(ids, 0, ids[:1], range(1)) for ids in texts]
        places = [range(len(example.input_ids)) for example in examples]
        expected = read_states(scorer, [ffn], examples, places)[0].float()
        try:
            error = (_read(scorer, ffn, examples, places) - expected).norm(dim=1) / expected.norm(dim=1)
        except (RuntimeError, ValueError, TypeError, IndexError):
            error = torch.tensor(torch.inf)
        _takes_trees[ffn.up] = bool(error.max() < TOLERANCE)
    return _takes_trees[ffn.up]


@torch.no_grad()
def _read(scorer: Scorer, ffn: FFN, examples: Sequence[Example], places: Places) -> Tensor:
    texts = [example.input_ids[: max(some, default=0) + 1] for example, some in zip(examples, places, strict=True)]
    trees, found = list(_trees(texts)), dict[int, Tensor]()
    budget = TOKENS_PER_BATCH * scorer.batch_scale
    for chosen in batches_by_length([len(tree.tokens) for tree in trees], "", budget=budget):
        batch = [trees[number] for number in chosen]
        for tree, states in zip(batch, _run(scorer, ffn, batch), strict=True):
            found |= {number: states[[path[place] for place in places[number]]] for number, path in tree.texts.items()}
    return torch.cat([found[number] for number in range(len(examples))])


def _trees(texts: Sequence[list[int]]) -> Iterator[_Tree]:
    """In sorted order, a text shares most with the one before it."""
    tree, path, previous, room = _Tree(), list[int](), list[int](), 0
    for number, text in sorted(enumerate(texts), key=lambda each: each[1]):
        shared = len(common_start([previous, text]))
        if len(tree.tokens) + len(text) - shared > room:
            yield from [tree] if tree.tokens else []
            tree, shared, room = _Tree(), 0, 2 * len(text) + BRANCH_TOKENS
        path, previous = path[:shared], text
        for token in text[shared:]:
            path = [*path, len(tree.tokens)]
            tree.tokens.append(token)
            tree.paths.append(path)
        tree.texts[number] = path
    yield tree


def _run(scorer: Scorer, ffn: FFN, trees: Sequence[_Tree]) -> Tensor:
    """The FFN's input at every node, (trees, nodes, width). Padding attends to itself alone."""
    width, model = max(len(tree.tokens) for tree in trees), scorer.model
    ids, depths = torch.zeros(2, len(trees), width, dtype=torch.long)
    seen = torch.eye(width, dtype=torch.bool).repeat(len(trees), 1, 1)
    for row, tree in enumerate(trees):
        lengths = torch.tensor(list(map(len, tree.paths)))
        ids[row, : len(lengths)], depths[row, : len(lengths)] = torch.tensor(tree.tokens), lengths - 1
        seen[row, torch.repeat_interleave(lengths), [node for path in tree.paths for node in path]] = True
    mask = torch.zeros(seen.shape, dtype=model.dtype).masked_fill(~seen, torch.finfo(model.dtype).min / 2)
    inputs = {"input_ids": ids, "position_ids": depths, "attention_mask": mask[:, None]}
    with watching([ffn], len(trees)) as states, fast_precision(model), stopping_at(ffn.up, before=True):
        model(**{name: tensor.to(scorer.device) for name, tensor in inputs.items()}, use_cache=False)
    return states[0].to("cpu", torch.bfloat16)
