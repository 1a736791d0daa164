"""The share of values in each class of meaning: slots against the model's own values, and against chance."""

import random
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from calinet_peft.analysis.explain.banks import Bank, original_banks, sample_places
from calinet_peft.analysis.explain.entities import Labeller
from calinet_peft.analysis.explain.findings import CLASSES, CODE_KINDS, Meanings
from calinet_peft.analysis.explain.readout import Readout
from calinet_peft.tuner.ffn import FFN

SAMPLE = 300
TOKENS_READ, TOKENS_NEEDED = 30, 4

Member = tuple[int, int]  # a bank, and one of its values


def meaning_of(tokens: Sequence[str], classes: Mapping[str, str]) -> str:
    """The commonest class among a value's top tokens, if enough share it. In a tie, the higher token's wins."""
    commonest = Counter(classes[token] for token in tokens if token in classes).most_common(1)
    return commonest[0][0] if commonest and commonest[0][1] >= TOKENS_NEEDED else "other"


def find_meanings(
    ffns: Sequence[FFN], readout: Readout, banks: Sequence[Bank], labeller: Labeller, seed: int
) -> tuple[list[Meanings], dict[Member, str]]:
    """The shares in each stack that has slots, and the class of each value of `banks` that was labelled."""
    members: dict[tuple[str, str], list[Member]] = {}
    for b, bank in enumerate(banks):
        if bank.kind not in CODE_KINDS:
            members.setdefault((bank.kind, bank.ffn.stack), []).extend((b, i) for i in range(len(bank.columns)))
    drawn = {key: random.Random(seed).sample(each, min(SAMPLE, len(each))) for key, each in members.items()}
    own: dict[Member, list[str]] = {}
    for (_, stack), each in drawn.items():
        vectors = torch.stack([banks[b].vectors[i] for b, i in each])
        own.update(zip(each, readout.top_tokens(vectors, stack, TOKENS_READ), strict=True))

    samples: dict[tuple[str, str], list[list[str]]] = {}
    for stack in dict.fromkeys([stack for kind, stack in drawn if kind != "original"] or [ffns[-1].stack]):
        for (kind, where), each in drawn.items():
            if where == stack and kind != "original":
                samples[kind, stack] = [own[member] for member in each]
        sampled = original_banks(ffns, sample_places(ffns, stack, SAMPLE, random.Random(seed)))
        originals = torch.cat([bank.vectors for bank in sampled])
        noise = torch.randn(SAMPLE, originals.shape[1], generator=torch.Generator().manual_seed(seed % 2**63))
        samples["original", stack] = readout.top_tokens(originals, stack, TOKENS_READ)
        samples["random", stack] = readout.top_tokens(noise, stack, TOKENS_READ)

    every = [*own.values(), *(tokens for sample in samples.values() for tokens in sample)]
    classes = labeller.classes((token for tokens in every for token in tokens), readout.cased)
    shares = []
    for (kind, stack), sample in samples.items():
        counts = Counter(meaning_of(tokens, classes) for tokens in sample)
        shares.append(Meanings(kind, stack, len(sample), {name: counts[name] / len(sample) for name in CLASSES}))
    return shares, {member: meaning_of(tokens, classes) for member, tokens in own.items()}
