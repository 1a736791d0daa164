"""The two signals that a fact's slot reads at the blank: its subject's code, and its relation's tag.

A key adds a flag and the subject's code to the name's last token. The flag draws the next layer's attention, which
carries the code to the blank. A gate adds its tag at the blank itself. The maps that write and read the two are
trained once for a model, with random codes and tags on any prompts, to be read well and to change little else.
"""

import base64
import random
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cache
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import Batch, block_of, on_stream, spread_of, watching
from calinet_peft.editing.background import Background
from calinet_peft.editing.checkpoint import check_finite
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import CHAT, Sampler, seeded, torch_generator
from calinet_peft.editing.slots import step_height
from calinet_peft.facts.phrasing import draw_answer, draw_name, earlier_turn
from calinet_peft.progress import progress_bar
from calinet_peft.scoring.base import Example
from calinet_peft.tuner.ffn import FFN

SIZE = 32
MOST_SUBJECTS = SIZE**3
FLAG, OVERRIDE = SIZE, SIZE + 1  # rows of `Code.write`
ASKED = 0  # of the two subjects that an example may name; the other was named earlier
SUBJECTS_PER_BATCH, PROMPTS_PER_SUBJECT, HARD_PROMPTS = 3, 4, 6
LARGE_CHANGE = 0.05  # a few tokens have huge states, whose changes would otherwise drown all others
FISHER_DRAWS, ANSWER_TOKENS = 4, 4
MOST_TAG_SIZE = 64
BLANK_WEIGHT = 5.0  # a change at the blank matters this much more than one elsewhere


@dataclass(frozen=True)
class Code:
    """One model's maps. Readers are keys for raw states: a row of width + 1 for each dimension of a code or a tag.

    The last three are stacked in the order of the sampler's forms. A blank that is a token of its own has states that
    vary little, so fainter signals can be read there than in running text.

    Attributes:
        layer: The place of the key FFN among the model's FFNs. The fact FFN follows it, and all readers are its.
        write: From a code, the flag and the override to the key FFN's output, (SIZE + 2, width).
        written: Reads the code on the token that it was added to, and nowhere else.
        arrived: Reads it at a blank, to which attention has carried it.
        tag: From a tag to the key FFN's output.
        tagged: Reads the tag.
    """

    layer: int
    write: Tensor
    written: Tensor
    arrived: Tensor
    tag: Tensor
    tagged: Tensor

    def to_dict(self) -> dict[str, Any]:
        """For an adapter's report: facts that are added later must use the same maps, on whatever machine."""
        tensors = {field.name: getattr(self, field.name).contiguous() for field in fields(self)[1:]}
        return {"layer": self.layer, "maps": base64.b64encode(safetensors.torch.save(tensors)).decode()}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Code":
        return cls(stored["layer"], **safetensors.torch.load(base64.b64decode(stored["maps"])))


def code_vector(number: int) -> Tensor:
    """A word of the dual of a BCH code, with a norm of 1.

    The first 32 are orthogonal. No two of the first 1,024 have a cosine beyond ±0.25, and no two at all beyond ±0.5.
    """
    bits = torch.tensor([number >> bit & 1 for bit in range(15)])
    return (1 - 2 * (bits @ _generator_matrix() % 2)) / SIZE**0.5


def tag_vector(number: int, size: int) -> Tensor:
    """It has a norm of 1. The first `size` are orthogonal, and the others are drawn at random."""
    if number < size:
        return torch.eye(size)[number]
    return torch.tensor(seeded("tag", number).choices((-1.0, 1.0), k=size)) / size**0.5


@cache
def _generator_matrix() -> Tensor:
    """The bits of x, x³ and x⁵, for each x of the field with 32 elements."""
    powers = [1]
    for _ in range(SIZE - 2):
        powers.append(powers[-1] << 1 ^ (0b100101 if powers[-1] & 0b10000 else 0))
    return torch.tensor(
        [[0, *(powers[n * i % 31] >> bit & 1 for i in range(31))] for n in (1, 3, 5) for bit in range(5)]
    )


def train_code(sampler: Sampler, ffns: Sequence[FFN], background: Background, config: EditingConfig) -> Code:
    """Train the maps through the layer of the fact FFN alone."""
    rng = seeded("code")
    with progress_bar("Preparing the code", config.code_batches) as bar:
        batches = []
        for turn in range(max(len(sampler.forms), config.code_batches)):
            form = sampler.forms[-(turn % 3 == 1)]
            batches.append(
                [_Prompts(sampler, ffns, form, draw(sampler, form, rng)) for draw in (_plain_cases, _hard_cases)]
            )
            bar.update()
    generator = torch_generator(rng)
    fisher = _fisher(sampler, ffns[1], [plain.batch.examples for plain, _ in batches[::2]], generator)
    maps = _Maps(ffns, background, [plain for plain, _ in batches], fisher, generator)
    optimizer = torch.optim.Adam(maps.groups(config.code_rate), betas=(0.9, 0.95))
    steps = config.code_steps
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / 10, 1.6 * (1 - n / steps)))
    with progress_bar("Training the code", steps) as bar, torch.enable_grad():
        for step in range(steps):
            plain, hard = batches[step % len(batches)]
            care = min(1, max(0, 3 * step / steps - 0.6))  # first let the code arrive
            (error, change), (tag_error, tag_change) = maps.losses(plain, config.code_ramp), maps.tag_losses(plain)
            error = error + tag_error + config.code_hard_weight * maps.hard_error(hard)
            change = config.code_change_weight * change + config.tag_change_weight * tag_change
            check_finite(loss := error + config.code_noise_weight * maps.noise(plain.form) + care * change)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            bar.update()
    return maps.finished()


def _fisher(sampler: Sampler, ffn: FFN, batches: Sequence[Sequence[Example]], generator: torch.Generator) -> Tensor:
    """The Fisher information of the stream after this FFN, at a blank: how a small change there sways the answer."""
    scorer, gradients = sampler.scorer, []
    for examples in batches:
        blanks, streams = [scorer.blank(example) for example in examples], list[Tensor]()
        batch = Batch(scorer, examples, [blank.start for blank in blanks]).freeze(ffn)

        def watched(stream: Tensor, streams: list[Tensor] = streams) -> Tensor:
            streams.append(stream.detach().requires_grad_())
            return streams[-1]

        with torch.enable_grad(), on_stream(block_of(scorer, ffn), watched):
            logits = batch.run().float()
            for drawn in torch.multinomial(logits.detach().softmax(1).cpu(), FISHER_DRAWS, True, generator=generator).T:
                loss = functional.cross_entropy(logits, drawn.to(logits.device), reduction="sum")
                gradients.append(torch.autograd.grad(loss, streams[-1], retain_graph=True)[0][batch.index(blanks)])
    rows = torch.cat(gradients)
    fisher = rows.T @ rows / len(rows)
    return fisher + 0.1 * fisher.diag().median() * torch.eye(len(fisher), device=fisher.device)


@dataclass(frozen=True)
class _Case:
    """An example, with where each of the two subjects is named. The later `overrides` if it lengthens the other."""

    example: Example
    asked: Sequence[int]
    earlier: Sequence[int] = ()
    overrides: bool = False


def _plain_cases(sampler: Sampler, form: str, rng: random.Random) -> list[_Case]:
    """A few prompts each about a few subjects. They share what comes before them, which then runs once."""
    first, cases = sampler.draw_any(rng, form), list[_Case]()
    while len(cases) < SUBJECTS_PER_BATCH * PROMPTS_PER_SUBJECT:
        name, own = draw_name(rng), list[_Case]()
        for _ in range(3 * PROMPTS_PER_SUBJECT):
            template = replace(sampler.draw_any(rng, form), earlier=first.earlier)
            answer = None if sampler.scorer.reads_ahead else draw_answer(rng)  # whose tokens attend to the blank
            mention = sampler.mention(template, name, answer)
            if mention and (place := sampler.key_place(mention)) is not None:
                labels = len(mention.example.labels)
                own.append(_Case(mention.example.until(min(labels, ANSWER_TOKENS) if answer else labels), [place]))
            if len(own) == PROMPTS_PER_SUBJECT:
                cases += own
                break
        else:
            first = replace(first, earlier=())  # which may have left no room
    return cases


def _hard_cases(sampler: Sampler, form: str, rng: random.Random) -> list[_Case]:
    """Another subject was named earlier, or the name begins with another subject's. Half of them ask about neither."""
    cases = list[_Case]()
    lengthened = not sampler.scorer.reads_ahead and rng.random() < 0.25
    while len(cases) < HARD_PROMPTS:
        other, template = draw_name(rng), replace(sampler.draw_any(rng, form), earlier=())
        name = sampler.longer(other, rng) if lengthened else draw_name(rng)
        if not lengthened and form == CHAT:
            template = replace(template, earlier=earlier_turn(other, rng))
        elif not lengthened:
            template = template.following(earlier_turn(other, rng)[1][1])
        mention = sampler.mention(template, name)
        if not (mention and mention.place and (found := sampler.find(mention.example, other)[:1]) and found[0]):
            continue
        if found[0] < mention.place:
            cases.append(_Case(mention.example, [mention.place] * (lengthened or len(cases) % 2), found, lengthened))
    return cases


class _Prompts:
    """Cases in a batch that runs from the key FFN on, with what the unedited model computes on them."""

    @torch.no_grad()
    def __init__(self, sampler: Sampler, ffns: Sequence[FFN], form: str, cases: Sequence[_Case]) -> None:
        self.form = sampler.forms.index(form)
        scorer, examples = sampler.scorer, [case.example for case in cases]
        cached = min(min(case.example.context, *case.asked, *case.earlier) for case in cases)
        self.batch = Batch(scorer, examples, [cached] * len(cases)).freeze(ffns[0])
        self.block, streams = block_of(scorer, ffns[1]), list[Tensor]()
        with (
            watching(ffns[1:], len(cases)) as states,
            on_stream(block_of(scorer, ffns[0]), streams.append),
            on_stream(self.block, streams.append),
        ):
            self.batch.run(until=self.block)
        (self.states,), (self.below, self.stream) = states, streams

        def mask(places: Sequence[Sequence[int]]) -> Tensor:
            return self.batch.mask(places, self.stream)

        self.named = torch.stack([mask([c.asked for c in cases]), mask([c.earlier for c in cases])], dim=2)
        self.overriding = mask([case.asked if case.overrides else [] for case in cases])
        self.blanks = mask([scorer.blank(example) for example in examples])
        self.tokens = mask([range(cached, len(example.input_ids)) for example in examples])
        # Where each form's readers may fire, (rows, positions, forms).
        ordinary = self.tokens - self.blanks * sampler.has_own_token(form)
        places = (self.blanks * (each == form) if sampler.has_own_token(each) else ordinary for each in sampler.forms)
        self.readable = torch.stack(list(places), dim=2)


class _Maps:
    """The maps while they are trained. Writers are in units of the stream's spread, and readers in whitened space."""

    def __init__(
        self,
        ffns: Sequence[FFN],
        background: Background,
        batches: Sequence[_Prompts],
        fisher: Tensor,
        generator: torch.Generator,
    ) -> None:
        self.fisher, device = fisher, fisher.device
        self.ffns, self.generator, self.device, self.width = ffns, generator, device, ffns[0].width
        self.background, forms = background, list(background.blanks.values())
        self.whiten = torch.stack([form.noise[1].weight[:, :-1] for form in forms]).to(device)
        self.whiten_written = background.whitenings[1].weight[:, :-1].to(device)

        self.spread = spread_of(torch.cat([each.below[each.tokens > 0] for each in batches]))
        at_blanks = ([b.below[b.blanks > 0] for b in batches if b.form == form] for form in range(len(forms)))
        self.blank_spreads = torch.tensor([spread_of(torch.cat(some)) for some in at_blanks], device=device)

        def parameter(norm: float, *shape: int) -> Tensor:
            drawn = torch.randn(*shape, self.width, generator=generator) * norm / self.width**0.5
            return drawn.to(device).requires_grad_()

        self.code, self.flags, self.written = parameter(0.5, SIZE), parameter(0.1, 2), parameter(0.03, SIZE)
        self.arrived, size = parameter(0.03, len(forms), SIZE), max(1, min(MOST_TAG_SIZE, self.width // 4))
        self.tag, self.tagged = parameter(0.1, len(forms), size), parameter(0.03, len(forms), size)

    def groups(self, rate: float) -> list[dict[str, Any]]:
        readers = [self.arrived, self.written, self.tagged]
        shares = [([self.flags], 1.0), ([self.code], 0.4), ([self.tag], 0.15), (readers, 0.06)]
        return [{"params": parameters, "lr": rate * share / self.width**0.5} for parameters, share in shares]

    def noise(self, form: int) -> Tensor:
        """What the readers make of the model's own states, whose variance is 1 in every whitened direction."""
        return self.arrived[form].square().sum() + 0.5 * self.written.square().sum() + self.tagged[form].square().sum()

    def losses(self, prompts: _Prompts, ramp: tuple[float, float]) -> tuple[Tensor, Tensor]:
        """With codes, and tags for half of the subjects: the error in reading them, and the change to the stream."""
        codes = self._drawn(SUBJECTS_PER_BATCH, 2, SIZE).repeat_interleave(PROMPTS_PER_SUBJECT, dim=0)
        tags = self._tags() * (self._drawn(SUBJECTS_PER_BATCH, 1, 1) > 0).repeat_interleave(PROMPTS_PER_SUBJECT, dim=0)
        moved, change = self._run(prompts, self._coded(prompts, codes) + self._tagged(prompts, tags))
        asked, own = codes[:, ASKED, None], prompts.named[..., ASKED]
        arrived = moved @ (self.whiten @ self.arrived.mT)[:, None]
        written = moved @ (self.whiten_written @ self.written.T)

        error = _error(arrived[prompts.form], asked, prompts.blanks, codes) + self._tag_error(prompts, moved, tags)
        for later in arrived[prompts.form + 1 :]:  # the reader for running text must not fire where a reply starts
            error = error + _error(later, 0 * asked, prompts.blanks, codes)
        error = error + 0.3 * (
            _error(written, asked, own, codes) + _error(written, 0 * asked, prompts.tokens - own, codes)
        )
        on = step_height((arrived.detach() * asked).sum(3).permute(1, 2, 0), ramp) * prompts.readable
        on[..., prompts.form] = torch.maximum(on[..., prompts.form], prompts.blanks)
        return error, self._divergence(prompts, change, torch.cat([on, own[..., None]], dim=2))

    def tag_losses(self, prompts: _Prompts) -> tuple[Tensor, Tensor]:
        """The same with tags alone, as where no edited subject is named."""
        tags = self._tags()
        moved, change = self._run(prompts, self._tagged(prompts, tags))
        misread = self._arrived(prompts, moved).square().sum(2)[prompts.blanks > 0].mean()
        return misread + self._tag_error(prompts, moved, tags), self._divergence(
            prompts, change, prompts.blanks[..., None]
        )

    def hard_error(self, prompts: _Prompts) -> Tensor:
        codes = self._drawn(len(prompts.blanks), 2, SIZE)
        moved, _ = self._run(prompts, self._coded(prompts, codes), whole=False)
        wanted = codes[:, ASKED, None] * prompts.named[..., ASKED].amax(1)[:, None, None]
        return _error(self._arrived(prompts, moved), wanted, prompts.blanks, codes)

    @torch.no_grad()
    def finished(self) -> Code:
        def readers(rows: Tensor) -> Tensor:
            pairs = zip(self.background.blanks.values(), functional.pad(rows, (0, 1)).cpu(), strict=True)
            return torch.stack([form.noise[1].fold(own) for form, own in pairs])

        return Code(
            self.background.layer,
            write=torch.cat([self.code, self.flags]).cpu() * self.spread,
            written=self.background.whitenings[1].fold(functional.pad(self.written, (0, 1)).cpu()),
            arrived=readers(self.arrived),
            tag=(self.tag * self.blank_spreads[:, None, None]).cpu(),
            tagged=readers(self.tagged),
        )

    def _drawn(self, *shape: int) -> Tensor:
        return functional.normalize(torch.randn(*shape, generator=self.generator), dim=-1).to(self.device)

    def _tags(self) -> Tensor:
        return self._drawn(SUBJECTS_PER_BATCH, 1, self.tag.shape[1]).repeat_interleave(PROMPTS_PER_SUBJECT, dim=0)

    def _coded(self, prompts: _Prompts, codes: Tensor) -> Tensor:
        flags = torch.stack([prompts.named.sum(2), prompts.overriding], dim=2)
        return (prompts.named @ (codes @ self.code) + flags @ self.flags) * self.spread

    def _tagged(self, prompts: _Prompts, tags: Tensor) -> Tensor:
        return prompts.blanks[..., None] * (tags @ self.tag[prompts.form]) * self.blank_spreads[prompts.form]

    def _arrived(self, prompts: _Prompts, moved: Tensor) -> Tensor:
        return moved @ (self.whiten[prompts.form] @ self.arrived[prompts.form].T)

    def _tag_error(self, prompts: _Prompts, moved: Tensor, tags: Tensor) -> Tensor:
        return _error(moved @ (self.whiten[prompts.form] @ self.tagged[prompts.form].T), tags, prompts.blanks, tags)

    def _run(self, prompts: _Prompts, added: Tensor, whole: bool = True) -> tuple[Tensor, Tensor]:
        """How an addition to the key FFN's output moves the fact FFN's input, and with `whole` the stream after it."""
        streams = [prompts.stream]
        with (
            watching(self.ffns[1:], len(added)) as states,
            self.ffns[0].down.register_forward_hook(lambda _, args, output: output + added.view_as(output).to(output)),
            on_stream(prompts.block, streams.append),
        ):
            prompts.batch.run(until=prompts.block if whole else self.ffns[1].up)
        return states[0] - prompts.states, streams[-1] - prompts.stream

    def _divergence(self, prompts: _Prompts, change: Tensor, firing: Tensor) -> Tensor:
        """What a change does to the answer, once erasers that fire so have taken each subject's mean change off."""
        weights = (prompts.tokens + (BLANK_WEIGHT - 1) * prompts.blanks).view(SUBJECTS_PER_BATCH, -1)
        change, firing = (each.reshape(*weights.shape, -1) for each in (change, firing))
        left = change - firing @ erasers(change, firing, weights)
        divergence = (left @ self.fisher * left).sum(2) / 2
        return (LARGE_CHANGE * (divergence / LARGE_CHANGE).log1p() * weights).sum() / BLANK_WEIGHT / len(prompts.blanks)


def _error(read: Tensor, target: Tensor, where: Tensor, present: Tensor) -> Tensor:
    """The mean squared error at some positions. That along the codes or tags which are `present` costs most."""
    wrong = (read - target).square().sum(2) + 3 * ((read - target) @ present.mT).square().sum(2)
    return (wrong * where).sum() / where.sum().clamp(min=1)


def erasers(change: Tensor, firing: Tensor, weights: Tensor) -> Tensor:
    """The vectors, (..., steps, width), that best explain a change, (..., n, width), by a firing, (..., n, steps)."""
    weighted = (firing * weights[..., None]).mT
    ridge = 0.01 * torch.eye(firing.shape[-1], device=firing.device)
    return torch.linalg.solve(weighted @ firing + ridge, weighted @ change)
