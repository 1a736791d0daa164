"""Subject slots: a pair for each subject, which together add one vector to its last token wherever it is named."""

import random
from collections.abc import Container, Sequence

import torch
from torch import Tensor, nn

from calinet_peft.facts.template import Prompt
from calinet_peft.hardware import fast_precision
from calinet_peft.scoring.base import Example, Scorer
from calinet_peft.training.anchors import Bystanders, paragraphs
from calinet_peft.training.courses import Courses
from calinet_peft.training.fitting import check_finite
from calinet_peft.training.groups import SLOTS_PER_SUBJECT, Group, slot_weights
from calinet_peft.training.mentions import Mention, gibberish, lookalikes, mention, passages, plain, read_mentions
from calinet_peft.training.resuming import remembered
from calinet_peft.training.slots import SHARPNESS
from calinet_peft.training.subject_keys import RAMP, SubjectKeys, fit_keys
from calinet_peft.training.subject_values import ValueTrainer
from calinet_peft.training.syllabus import Syllabus
from calinet_peft.training.timetable import Timetable
from calinet_peft.training.whitening import Whitening
from calinet_peft.tuner.ffn import FFN

DEPTH = 0.6


def subject_ffn(ffns: Sequence[FFN]) -> FFN | None:
    """Deep enough for a name's last token to know the whole name, with attention after it to carry a value on."""
    stack = [ffn for ffn in ffns if ffn.stack != "decoder"]
    usable = [ffn for ffn in stack if can_read_subjects(ffn, ffns)]
    return usable[min(int(DEPTH * len(stack)), len(usable) - 1)] if usable else None


def can_read_subjects(ffn: FFN, ffns: Sequence[FFN]) -> bool:
    """A decoder never sees the subject's tokens, and no position reads what the last FFN writes at another."""
    return ffn.stack != "decoder" and ffn.name != ffns[-1].name


def train_subject_slots(
    scorer: Scorer, ffn: FFN, syllabus: Syllabus, settled: Container[str], alone: bool, generator: torch.Generator
) -> tuple[list[Group], int]:
    """Slots for every subject that has none yet, and the number of steps taken.

    Args:
        settled: Subjects that have slots already.
        alone: No answer slots will follow.
    """
    rng = random.Random(syllabus.seed)
    bystanders = Bystanders({**syllabus.spared, **syllabus.taught}, syllabus.everyday, syllabus.seed)
    courses = Courses(scorer, syllabus, bystanders.sentences, rng)
    subjects = [subject for subject in courses.facts if subject not in settled]
    if not subjects:
        return [], 0

    def keys_and_draws() -> tuple[SubjectKeys, tuple]:
        return _learn_keys(scorer, ffn, courses, bystanders, subjects, rng), rng.getstate()

    keys, draws = remembered("keys", keys_and_draws, SubjectKeys, Whitening)
    rng.setstate(draws)
    scale = _stream_norm(scorer, ffn, [scorer.opening(Prompt(f"{text} ")) for text in courses.preambles[:4]])
    trainer = ValueTrainer(scorer, ffn, keys, scale, generator)
    timetable = Timetable(trainer, {number: courses.of(subject) for number, subject in enumerate(subjects)}, alone)
    timetable.run(syllabus.effort.pioneers)
    return [paired_slots(ffn, keys, trainer.values * scale, subjects)], timetable.steps


def _learn_keys(
    scorer: Scorer, ffn: FFN, courses: Courses, bystanders: Bystanders, subjects: Sequence[str], rng: random.Random
) -> SubjectKeys:
    share = courses.syllabus.effort.readings
    own = [
        [mention(scorer, frame, name, i) for frame in _thinned(courses.frames(name), share)]
        for i, name in enumerate(subjects)
    ]
    own = [[found for found in group if found.span.stop > scorer.first_ordinary_position] for group in own]
    strangers = [name for pool in bystanders.names.values() for name in pool]
    misses = lookalikes(scorer, own, subjects, strangers, rng)
    others = [
        *(misses if share == 1 else rng.sample(misses, round(share * len(misses)))),
        *gibberish(scorer, min(12_000, 2_000 + 20 * len(subjects)), rng),
        *passages(scorer, rng.sample(paragraphs(), len(paragraphs())), 2_000 + 100 * len(subjects)),
        *_background(scorer, courses.syllabus, bystanders, set(subjects)),
    ]
    with fast_precision(scorer.model):
        readings = read_mentions(scorer, ffn, [*(found for group in own for found in group), *others], rng)
    check_finite(readings.states)
    return fit_keys(readings, subjects, ffn.biased)


def _thinned(frames: Sequence[Prompt], share: float) -> list[Prompt]:
    """An evenly spaced share, from the first."""
    return [frame for i, frame in enumerate(frames) if (i - 1) * share // 1 < i * share // 1]


def _background(scorer: Scorer, syllabus: Syllabus, bystanders: Bystanders, subjects: set[str]) -> list[Mention]:
    """Other names in the facts' wordings, the table's other subjects, and ordinary text."""
    others = {
        f.subject: w for f, w in (*syllabus.spared.items(), *syllabus.taught.items()) if f.subject not in subjects
    }
    prompts = [
        *bystanders.other_subjects(min(2_000, 200 + 3 * len(subjects))),
        *(Prompt(f"{sentence} ") for sentence in bystanders.sentences),
    ]
    return [*(plain(scorer, p) for p in prompts), *(mention(scorer, w.taught[0], name) for name, w in others.items())]


@torch.no_grad()
def _stream_norm(scorer: Scorer, ffn: FFN, examples: Sequence[Example]) -> float:
    """The median, since a few positions of a causal model are far larger than the rest."""
    norms: list[Tensor] = []

    def note(_: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
        norms.append((args[0] if args else kwargs["hidden_states"]).float().norm(dim=-1).flatten())

    with scorer.model.get_submodule(ffn.block).register_forward_pre_hook(note, with_kwargs=True):
        for example in examples:
            scorer.logits([example])
    return torch.cat(norms).median().item()


def paired_slots(ffn: FFN, keys: SubjectKeys, values: Tensor, subjects: Sequence[str]) -> Group:
    """One slot rises from the ramp's foot, and the other cancels its rise from the top. Their sum is a step."""
    low, high = RAMP
    thresholds = keys.keys.new_tensor(RAMP).repeat(len(subjects))[:, None]
    rows = torch.cat([keys.keys.repeat_interleave(SLOTS_PER_SUBJECT, dim=0), -thresholds], dim=1)
    signed = torch.stack([values, -values], dim=1).flatten(0, 1) / (SHARPNESS * (high - low))
    return Group(ffn.name, "subject", slot_weights(ffn, keys.whitening, rows * SHARPNESS, signed), subjects)
