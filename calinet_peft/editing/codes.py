"""The subject code, which tells the blank which edited subject is being asked about.

A key adds a flag and the subject's code to the name's last token. The flag draws the next layer's attention, which
carries the code to the blank. How strongly it arrives varies with the prompt, so a step in that layer's FFN turns it
into a marker of fixed size, which the gates of the layer above can rely on. The maps that write and read the two are
trained once for a model, with random codes on any names, to be read well and to change little else.
"""

import base64
import random
from collections.abc import Sequence
from contextlib import ExitStack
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
from calinet_peft.facts.phrasing import draw_name, earlier_turn
from calinet_peft.progress import progress_bar
from calinet_peft.scoring.base import Example
from calinet_peft.tuner.ffn import FFN

SIZE = 32
MOST_SUBJECTS = SIZE**3
FLAG, OVERRIDE = SIZE, SIZE + 1  # rows of `Code.write`
ASKED = 0  # of the two subjects that an example may name; the other was named earlier
SUBJECTS_PER_BATCH, PROMPTS_PER_SUBJECT, HARD_PROMPTS = 3, 4, 6
LARGE_CHANGE = 0.05  # a few tokens have huge states, whose changes would otherwise drown all others
FISHER_DRAWS = 4
BLANK_WEIGHT = 8.0  # a change at the blank matters this much more than one elsewhere


@dataclass(frozen=True)
class Code:
    """One model's maps. Readers are keys for raw states, (SIZE, width + 1).

    Attributes:
        layer: The place of the key FFN among the model's FFNs. The marker FFN and the gate FFN follow it.
        write: From a code, the flag and the override to the key FFN's output, (SIZE + 2, width).
        arrived: Reads the code at the marker FFN, wherever attention has carried it.
        written: Reads it there on the token that it was added to, and nowhere else.
        mark: From a code to the marker FFN's output, (SIZE, width).
        marked: Reads the marker at the gate FFN.
        marker_states: From a code to the change that its marker makes in the gate FFN's input, (SIZE, width).
    """

    layer: int
    write: Tensor
    arrived: Tensor
    written: Tensor
    mark: Tensor
    marked: Tensor
    marker_states: Tensor

    def to_dict(self) -> dict[str, Any]:
        """For an adapter's report: facts that are added later must use the same maps, on whatever machine."""
        tensors = {field.name: getattr(self, field.name).bfloat16().contiguous() for field in fields(self)[1:]}
        return {"layer": self.layer, "maps": base64.b64encode(safetensors.torch.save(tensors)).decode()}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Code":
        tensors = safetensors.torch.load(base64.b64decode(stored["maps"]))
        return cls(stored["layer"], **{name: tensor.float() for name, tensor in tensors.items()})


def code_vector(number: int) -> Tensor:
    """A word of the dual of a BCH code, with a norm of 1.

    The first 32 are orthogonal. No two of the first 1,024 have a cosine beyond ±0.25, and no two at all beyond ±0.5.
    """
    bits = torch.tensor([number >> bit & 1 for bit in range(15)])
    return (1 - 2 * (bits @ _generator_matrix() % 2)) / SIZE**0.5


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
    """Train the maps through the layers of the three `ffns` alone."""
    rng = seeded("code")
    with progress_bar("Preparing the code", config.code_batches) as bar:
        batches = []
        for _ in range(config.code_batches):
            batches.append([_Prompts(sampler, ffns, draw(sampler, rng)) for draw in (_plain_cases, _hard_cases)])
            bar.update()
    generator = torch_generator(rng)
    fisher = _fisher(sampler, ffns[2], [plain.batch.examples for plain, _ in batches[::2]], generator)
    maps = _Maps(ffns, background, batches[0][0].spreads, fisher, generator)
    optimizer = torch.optim.Adam(maps.groups(config.code_rate), betas=(0.9, 0.95))
    steps = config.code_steps
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / 10, 1.6 * (1 - n / steps)))
    with progress_bar("Training the code", steps) as bar, torch.enable_grad():
        for step in range(steps):
            plain, hard = batches[step % len(batches)]
            care = min(1, max(0, 3 * step / steps - 0.6))  # first let the code arrive
            error, change = maps.losses(plain, config.code_ramp)
            change = config.code_change_weight * change + config.code_relation_weight * maps.blurring(plain)
            error = error + config.code_hard_weight * maps.losses(hard, None)[0]
            check_finite(loss := error + config.code_noise_weight * maps.noise() + care * change)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            bar.update()
    return Code.from_dict(maps.finished(background.layer, [plain for plain, _ in batches[:24]], config).to_dict())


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


def _plain_cases(sampler: Sampler, rng: random.Random) -> list[_Case]:
    """A few prompts each about a few subjects. They share what comes before them, which then runs once."""
    first, cases = sampler.draw_any(rng), list[_Case]()
    while len(cases) < SUBJECTS_PER_BATCH * PROMPTS_PER_SUBJECT:
        name, own = draw_name(rng), list[_Case]()
        for _ in range(3 * PROMPTS_PER_SUBJECT):
            template = replace(sampler.draw_any(rng, sampler.form_of(first)), earlier=first.earlier)
            if (mention := sampler.mention(template, name)) and (place := sampler.key_place(mention)) is not None:
                own.append(_Case(mention.example, [place]))
            if len(own) == PROMPTS_PER_SUBJECT:
                cases += own
                break
        else:
            first = replace(first, earlier=())  # which may have left no room
    return cases


def _hard_cases(sampler: Sampler, rng: random.Random) -> list[_Case]:
    """Another subject was named earlier, or the name begins with another subject's. Half of them ask about neither."""
    form, cases = sampler.form_of(sampler.draw_any(rng)), list[_Case]()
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
    def __init__(self, sampler: Sampler, ffns: Sequence[FFN], cases: Sequence[_Case]) -> None:
        scorer, examples = sampler.scorer, [case.example for case in cases]
        cached = min(min(case.example.context, *case.asked, *case.earlier) for case in cases)
        self.batch = Batch(scorer, examples, [cached] * len(cases)).freeze(ffns[0])
        self.blocks = [block_of(scorer, ffn) for ffn in ffns]
        self.streams: list[Tensor] = []
        with watching(ffns[1:], len(cases)) as self.states, ExitStack() as stack:
            for block in self.blocks:
                stack.enter_context(on_stream(block, self.streams.append))
            self.batch.run(until=self.blocks[-1])

        def mask(places: Sequence[Sequence[int]]) -> Tensor:
            return self.batch.mask(places, self.streams[0])

        self.named = torch.stack([mask([c.asked for c in cases]), mask([c.earlier for c in cases])], dim=2)
        self.overriding = mask([case.asked if case.overrides else [] for case in cases])
        self.blanks = mask([scorer.blank(example) for example in examples])
        self.tokens = mask([range(cached, len(example.input_ids)) for example in examples])
        self.spreads = [spread_of(stream[self.tokens > 0]) for stream in self.streams]


class _Maps:
    """The maps while they are trained. Writers are in units of the stream's spread, and readers in whitened space."""

    def __init__(
        self,
        ffns: Sequence[FFN],
        background: Background,
        spreads: list[float],
        fisher: Tensor,
        generator: torch.Generator,
    ) -> None:
        self.fisher, device = fisher, fisher.device
        self.ffns, self.spreads, self.generator, self.device = ffns, spreads, generator, device
        self.whitenings, self.width = background.whitenings[1:], ffns[0].width
        self.whiten = [whitening.weight[:, :-1].to(device) for whitening in self.whitenings]

        blanks = next(iter(background.blanks.values()))
        directions = functional.normalize(blanks.means()[:-1] - blanks.means()[-1], dim=1)
        self.relations = (blanks.whitening.weight[:, :-1] @ directions.T).to(device)

        def parameter(rows: int, norm: float) -> Tensor:
            return (
                (torch.randn(rows, self.width, generator=generator) * norm / self.width**0.5)
                .to(device)
                .requires_grad_()
            )

        self.code, self.flags, self.mark = parameter(SIZE, 0.5), parameter(2, 0.1), parameter(SIZE, 0.1)
        self.arrived, self.written, self.marked = (parameter(SIZE, 0.03) for _ in range(3))

    def groups(self, rate: float) -> list[dict[str, Any]]:
        shares = [([self.flags], 1.0), ([self.code], 0.4), ([self.mark], 0.15), (self._readers, 0.06)]
        return [{"params": parameters, "lr": rate * share / self.width**0.5} for parameters, share in shares]

    @property
    def _readers(self) -> list[Tensor]:
        return [self.arrived, self.written, self.marked]

    def noise(self) -> Tensor:
        """What the readers make of the model's own states, whose variance is 1 in every whitened direction."""
        return self.arrived.square().sum() + 0.5 * self.written.square().sum() + 2 * self.marked.square().sum()

    def blurring(self, prompts: _Prompts) -> Tensor:
        """How far the last pass moved the blanks along the directions that tell relations apart."""
        return (self.last[prompts.blanks > 0] @ self.relations).square().mean()

    def losses(self, prompts: _Prompts, ramp: tuple[float, float] | None) -> tuple[Tensor, Tensor]:
        """The error in reading the codes, and the change to the model's states. Without a ramp, only `arrived` runs."""
        codes, arrived, written, marked, change = self.run(prompts, ramp)
        asked, own = codes[:, ASKED, None], prompts.named[..., ASKED]
        wanted = asked * own.amax(1)[:, None, None]

        def error(read: Tensor, target: Tensor, where: Tensor) -> Tensor:
            """An error along a subject's own code is the one that costs most."""
            wrong = (read - target).square().sum(2) + 3 * ((read - target) @ codes.mT).square().sum(2)
            return (wrong * where).sum() / where.sum().clamp(min=1)

        total = error(arrived, wanted, prompts.blanks)
        if marked is not None:
            total = total + 0.2 * error(arrived, wanted, own) + error(marked, wanted, prompts.blanks)
            total = total + 0.3 * (error(written, wanted, own) + error(written, 0 * wanted, prompts.tokens - own))
        return total, change

    def run(
        self, prompts: _Prompts, ramp: tuple[float, float] | None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor | None, Tensor]:
        """A pass with new codes. Each subject's mean change is taken off after each layer, as its erasers will do."""
        rows, own = len(prompts.blanks), prompts.named[..., ASKED]
        codes = functional.normalize(torch.randn(rows, 2, SIZE, generator=self.generator), dim=2).to(self.device)
        if ramp:
            codes = codes[::PROMPTS_PER_SUBJECT].repeat_interleave(PROMPTS_PER_SUBJECT, dim=0)
        flags = torch.stack([prompts.named.sum(2), prompts.overriding], dim=2)
        added = (prompts.named @ codes @ self.code + flags @ self.flags) * self.spreads[0]
        weights, found = prompts.tokens + (BLANK_WEIGHT - 1) * prompts.blanks, dict[str, Tensor]()

        def read(place: int, reader: Tensor) -> Tensor:
            return (states[place] - prompts.states[place]) @ (self.whiten[place] @ reader.T)

        def unexplained(stream: Tensor, place: int, firing: Tensor) -> Tensor:
            change = (stream - prompts.streams[place]).view(SUBJECTS_PER_BATCH, -1, self.width)
            firing = firing.view(SUBJECTS_PER_BATCH, -1, firing.shape[-1])
            return (change - firing @ erasers(change, firing, weights.view(SUBJECTS_PER_BATCH, -1))).view_as(stream)

        def erase_and_mark(stream: Tensor) -> Tensor:
            assert ramp is not None
            match = (read(0, self.arrived).detach() * codes[:, ASKED, None]).sum(2)
            found["on"] = on = torch.maximum(step_height(match, ramp) * prompts.tokens, prompts.blanks)[..., None]
            marker = on * (codes[:, ASKED, None] @ self.mark) * self.spreads[1]
            return prompts.streams[1] + unexplained(stream, 1, torch.cat([on, own[..., None]], dim=2)) + marker

        def measure(stream: Tensor) -> None:
            left = unexplained(stream, 2, found["on"])
            divergence = (left @ self.fisher * left).sum(2) / 2
            found["change"] = (LARGE_CHANGE * (divergence / LARGE_CHANGE).log1p() * weights).sum() / weights.amax(
                1
            ).sum()

        with (
            watching(self.ffns[1:], rows) as states,
            self.ffns[0].down.register_forward_hook(lambda _, args, output: output + added.view_as(output).to(output)),
        ):
            if not ramp:
                prompts.batch.run(until=self.ffns[1].up)
                return codes, read(0, self.arrived), torch.empty(0), None, torch.zeros(())
            with on_stream(prompts.blocks[1], erase_and_mark), on_stream(prompts.blocks[2], measure):
                prompts.batch.run(until=prompts.blocks[2])
        self.last = states[1] - prompts.states[1]
        return codes, read(0, self.arrived), read(0, self.written), read(1, self.marked), found["change"]

    @torch.no_grad()
    def finished(self, layer: int, batches: Sequence[_Prompts], config: EditingConfig) -> Code:
        codes, changes = [], []
        for prompts in [*batches] * 4:
            drawn = self.run(prompts, config.code_ramp)[0][:, ASKED]
            codes.append(drawn[prompts.blanks.nonzero()[:, 0]].cpu())
            changes.append(self.last[prompts.blanks > 0].cpu())
        marker_states = torch.linalg.pinv(torch.cat(codes)) @ torch.cat(changes)  # lstsq varies from call to call

        def reader(rows: Tensor, place: int) -> Tensor:
            return self.whitenings[place].fold(functional.pad(rows, (0, 1)).cpu())

        return Code(
            layer,
            write=torch.cat([self.code, self.flags]).cpu() * self.spreads[0],
            arrived=reader(self.arrived, 0),
            written=reader(self.written, 0),
            mark=self.mark.cpu() * self.spreads[1],
            marked=reader(self.marked, 1),
            marker_states=marker_states,
        )


def erasers(change: Tensor, firing: Tensor, weights: Tensor) -> Tensor:
    """The vectors, (..., steps, width), that best explain a change, (..., n, width), by a firing, (..., n, steps)."""
    weighted = (firing * weights[..., None]).mT
    ridge = 0.01 * torch.eye(firing.shape[-1], device=firing.device)
    return torch.linalg.solve(weighted @ firing + ridge, weighted @ change)
