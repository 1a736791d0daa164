"""A gate's slots. They write its tag at the blank, and take it off one layer later, where fact slots read it.

A gate reads the blank before any subject's code has reached it, since the code would blur which relation is asked.
So a tag is written whoever is asked about. It is trained to be faint, and on its own it stands for no answer.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.codes import code_vector, tag_vector
from calinet_peft.editing.data import seeded
from calinet_peft.editing.profile import Profile
from calinet_peft.editing.rehearsal import Rehearsal
from calinet_peft.editing.requests import Question
from calinet_peft.editing.slots import VALUES, Group, steps
from calinet_peft.facts.phrasing import draw_name

GATE, TAG_ERASER = "gate", "tag eraser"
TAG_WEIGHT = 1.15  # in a fact's key, where the code has 1. No code arrives so strongly that it makes up for a tag
ERASER_RAMP = (0.3, 0.7)
ELSEWHERE = -1.0  # the most that a key of the fact FFN may score away from its blanks, before any code arrives there
SAME_TAG = 0.9  # a cosine
MOST_SOUGHT = 4096  # tags, among slots that nothing lists


@dataclass(frozen=True)
class Tag:
    """What one gate writes.

    Attributes:
        number: That of its vector, among those of its form.
        question: A digest of what the gate was fitted for and against.
        edits: The ids of the edits whose slots read it.
    """

    form: str
    number: int
    question: str
    edits: tuple[str, ...]

    @property
    def id(self) -> str:
        """It stands in a `Group` where an edit's id would."""
        return f"{self.form} {self.number}"


def gate_slots(profile: Profile, tags: Sequence[Tag], questions: Sequence[Question], keys: Tensor) -> list[Group]:
    """The steps of gates of one form, with these keys, (gates, width + 1), and their erasers."""
    form, config = tags[0].form, profile.config
    blanks, size = profile.background.blanks[form], config.subjects_per_batch
    written = _vectors(profile, tags) @ profile.code.tag[profile.sampler.forms.index(form)]
    parts = (slice(start, start + size) for start in range(0, len(tags), size))
    changes = torch.cat([_changes(profile, form, questions[part], written[part]) for part in parts])
    erasing = blanks.confined(_readers(profile, tags), 1, ELSEWHERE)
    weights = (
        steps(profile.ffns[0], keys, config.gate_ramp, blanks.noise[0].one, written),
        steps(profile.ffns[1], erasing, ERASER_RAMP, blanks.noise[1].one, -changes),
    )
    labels = [next(filter(None, (question.relation, *question.phrases.terms)), "") for question in questions]
    kinds = zip(profile.ffns, (GATE, TAG_ERASER), weights, strict=True)
    return [Group(ffn.name, kind, own, labels, [tag.id for tag in tags]) for ffn, kind, own in kinds]


def _changes(profile: Profile, form: str, questions: Sequence[Question], written: Tensor) -> Tensor:
    """The mean change that each tag leaves after the fact FFN, on its own question about built-in names."""
    sampler, drawn = profile.sampler, []
    for number, question in enumerate(questions):
        rng = seeded("tags", question.name, form)
        for _ in range(2 * profile.config.eraser_contexts):
            template = sampler.draw(question.phrases, form, rng, question.unseen) or sampler.draw_any(rng, form)
            mention = sampler.mention(replace(template, earlier=()), draw_name(rng))
            drawn += [(number, mention.example)] if mention else []
    examples, owners = [example for _, example in drawn], torch.tensor([number for number, _ in drawn])
    places = [sampler.scorer.blank(example) for example in examples]
    rehearsal = Rehearsal(profile, examples, [0] * len(examples), [place.start for place in places])
    where = rehearsal.mask(places)[..., None]
    change = (rehearsal.run(where * written[owners, None])[1] - rehearsal.stream) * where
    owned = functional.one_hot(owners, len(questions)).T.float()
    return owned @ change.sum(1) / (owned @ where.sum(1)).clamp(min=1) / rehearsal.gain(where[..., 0])


def fact_keys(profile: Profile, tags: Sequence[Tag], numbers: Sequence[int]) -> Tensor:
    """For tags of one form, keys that score 1 where the tag meets the code of that number, and about 0 on either."""
    blanks = profile.background.blanks[tags[0].form]
    matches = (
        torch.stack(list(map(code_vector, numbers))) @ profile.code.arrived[profile.sampler.forms.index(tags[0].form)]
    )
    return blanks.confined(matches + TAG_WEIGHT * (_readers(profile, tags) - blanks.noise[1].one), 1, ELSEWHERE)


def tags_in_use(profile: Profile, form: str, inherited: Sequence[Group]) -> set[int]:
    """The tags that these slots write. An adapter that has lost its list of facts says so nowhere else."""
    values = [group.weights[VALUES].T for group in inherited if group.module == profile.ffns[0].name]
    if not values:
        return set()
    maps = profile.code.tag[profile.sampler.forms.index(form)]
    written = torch.stack([tag_vector(number, len(maps)) for number in range(MOST_SOUGHT)]) @ maps
    cosines, numbers = (functional.normalize(torch.cat(values), dim=1) @ functional.normalize(written, dim=1).T).max(1)
    return set(numbers[cosines > SAME_TAG].tolist())


def _vectors(profile: Profile, tags: Sequence[Tag]) -> Tensor:
    return torch.stack([tag_vector(tag.number, profile.code.tag.shape[1]) for tag in tags])


def _readers(profile: Profile, tags: Sequence[Tag]) -> Tensor:
    return _vectors(profile, tags) @ profile.code.tagged[profile.sampler.forms.index(tags[0].form)]
