"""Train the maps that write and read codes: once for a model, with random codes on any prompts.

They learn to be read well, and to change little else.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import spread_of
from calinet_peft.editing.checkpoint import check_finite
from calinet_peft.editing.codes import BLANK_WEIGHT, SIZE, Code, erasers
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import Sampler, seeded, torch_generator
from calinet_peft.editing.profiling.background import Background
from calinet_peft.editing.profiling.code_prompts import (
    PROMPTS_PER_SUBJECT,
    SUBJECTS_PER_BATCH,
    Prompts,
    hard_cases,
    plain_cases,
)
from calinet_peft.editing.profiling.fisher import fisher_information
from calinet_peft.editing.slots import step_height
from calinet_peft.runtime.progress import progress_bar
from calinet_peft.tuner.ffn import FFN

ASKED = 0  # of the two subjects that an example may name; the other was named earlier
LARGE_CHANGE = 0.05  # a few tokens have huge states, whose changes would otherwise drown all others
FISHER_BATCHES = 20
GAIN_AVERAGING, FAINTEST_GAIN = 0.2, 0.25
LOUD_ENOUGH = 0.8


def train_code(sampler: Sampler, ffns: Sequence[FFN], background: Background, config: EditingConfig) -> Code:
    """First the way from the name to the blank, and then the relay. Each is trained through one layer alone."""
    rng, plain, hard = seeded("code"), list[Prompts](), list[Prompts]()
    with progress_bar("Preparing the code", config.code_batches) as bar:
        for turn in range(max(len(sampler.forms), config.code_batches)):
            form = sampler.forms[-(turn % 2)]
            plain.append(Prompts(sampler, ffns, form, plain_cases(sampler, form, rng)))
            hard.append(Prompts(sampler, ffns[:2], form, hard_cases(sampler, form, rng)))
            bar.update()
    generator = torch_generator(rng)
    fishers = fisher_information(
        sampler.scorer, ffns[1:], [each.examples for each in plain[:FISHER_BATCHES]], generator
    )
    arrival = _Arrival(background, plain, fishers[0], generator, config)
    relay = _Relay(background, plain, fishers[1], generator, config)

    def arrival_losses(step: int) -> tuple[Tensor, Tensor]:
        """Running text goes first. A flag that has learned to draw one token's attention never learns to draw all."""
        turn = (2 * step + 1 if len(sampler.forms) > 1 and 3 * step < config.code_steps else step) % len(plain)
        error, change = arrival.losses(plain[turn])
        return error + config.code_hard_weight * arrival.hard_error(hard[turn]), change

    _minimise("Training the code", arrival.groups, arrival_losses, config.code_steps)
    _minimise("Training the relay", relay.groups, lambda n: relay.losses(plain[n % len(plain)]), config.relay_steps)
    return Code(background.layer, *arrival.finished(), background.steering, *relay.finished())


def _minimise(
    label: str, groups: list[dict[str, Any]], losses: Callable[[int], tuple[Tensor, Tensor]], steps: int
) -> None:
    """`losses` gives a step's error in reading, and its change to the model, which counts once the signal arrives."""
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: min(1, (n + 1) / 10, 1.6 * (1 - n / steps)))
    with progress_bar(label, steps) as bar, torch.enable_grad():
        for step in range(steps):
            error, change = losses(step)
            check_finite(loss := error + min(1, max(0, 3 * step / steps - 0.6)) * change)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            bar.update()


class _Maps:
    """Those of one hop, while they are trained. Writers are in units of the stream's spread, and readers are whitened.

    Args:
        hop: 0 for the way to the relay FFN, and 1 for that to the fact FFN.
    """

    def __init__(
        self, hop: int, background: Background, fisher: Tensor, generator: torch.Generator, config: EditingConfig
    ) -> None:
        self.fisher, self.generator, self.config, self.width = fisher, generator, config, len(fisher)
        self.whitenings = [form.noise[hop] for form in background.blanks.values()]
        self.whiten = torch.stack([whitening.weight[:, :-1] for whitening in self.whitenings]).to(fisher.device)
        self.groups: list[dict[str, Any]] = []

    def parameter(self, norm: float, rate: float, *shape: int) -> Tensor:
        drawn = torch.randn(*shape, self.width, generator=self.generator) * norm / self.width**0.5
        found = drawn.to(self.fisher.device).requires_grad_()
        self.groups.append({"params": [found], "lr": self.config.code_rate * rate / self.width**0.5})
        return found

    def drawn(self, *shape: int) -> Tensor:
        """Random codes."""
        return functional.normalize(torch.randn(*shape, SIZE, generator=self.generator), dim=-1).to(self.fisher.device)

    def folded(self, readers: Tensor) -> Tensor:
        pairs = zip(self.whitenings, functional.pad(readers.detach(), (0, 1)).cpu(), strict=True)
        return torch.stack([whitening.fold(own) for whitening, own in pairs])

    def divergence(self, prompts: Prompts, change: Tensor, firing: Tensor) -> Tensor:
        """What a change does to the answer, once erasers that fire so have taken each subject's mean change off."""
        weights = (prompts.tokens + (BLANK_WEIGHT - 1) * prompts.blanks).view(SUBJECTS_PER_BATCH, -1)
        change, firing = (each.reshape(*weights.shape, -1) for each in (change, firing))
        left = change - firing @ erasers(change, firing, weights)
        divergence = (left @ self.fisher * left).sum(2) / 2
        return (LARGE_CHANGE * (divergence / LARGE_CHANGE).log1p() * weights).sum() / BLANK_WEIGHT / len(prompts.blanks)


class _Arrival(_Maps):
    """From the name to the blank."""

    def __init__(
        self,
        background: Background,
        batches: Sequence[Prompts],
        fisher: Tensor,
        generator: torch.Generator,
        config: EditingConfig,
    ) -> None:
        super().__init__(0, background, fisher, generator, config)
        self.everywhere = background.whitenings[1]
        self.whiten_written = self.everywhere.weight[:, :-1].to(fisher.device)
        self.spread = spread_of(torch.cat([each.hops[0].below.fetch()[each.tokens > 0] for each in batches]))
        self.code, self.flags = self.parameter(0.5, 0.4, SIZE), self.parameter(0.1, 1.5, 2)
        self.written = self.parameter(0.03, 0.025, SIZE)
        self.arrived = self.parameter(0.03, 0.025, len(self.whitenings), SIZE)
        self.flagged = self.parameter(0.03, 0.025, 1)

    def losses(self, prompts: Prompts) -> tuple[Tensor, Tensor]:
        codes = self.drawn(SUBJECTS_PER_BATCH, 2).repeat_interleave(PROMPTS_PER_SUBJECT, dim=0)
        moved, change = prompts.hops[0].run(self._coded(prompts, codes))
        asked, own = codes[:, ASKED, None], prompts.named[..., ASKED]
        arrived = moved @ (self.whiten @ self.arrived.mT)[:, None]
        written = moved @ (self.whiten_written @ self.written.T)

        error = self._arrival_error(prompts, moved, codes)
        for later in arrived[prompts.form + 1 :]:  # the reader for running text must not fire where a reply starts
            error = error + _error(later, 0 * asked, prompts.blanks, codes)
        error = error + 0.3 * (
            _error(written, asked, own, codes) + _error(written, 0 * asked, prompts.tokens - own, codes)
        )
        # The model's own states have a variance of 1 in every whitened direction.
        noise = self.arrived[prompts.form].square().sum() + 0.5 * self.written.square().sum()
        noise = noise + self.config.flag_noise_weight * self.flagged.square().sum() * (prompts.form == 0)
        on = step_height((arrived.detach() * asked).sum(3).permute(1, 2, 0), self.config.code_ramp) * prompts.readable
        on[..., prompts.form] = torch.maximum(on[..., prompts.form], prompts.blanks)
        divergence = self.divergence(prompts, change, torch.cat([on, own[..., None]], dim=2))
        return error + self.config.code_noise_weight * noise, self.config.code_change_weight * divergence

    def hard_error(self, prompts: Prompts) -> Tensor:
        codes = self.drawn(len(prompts.blanks), 2)
        moved, _ = prompts.hops[0].run(self._coded(prompts, codes), whole=False)
        return self._arrival_error(prompts, moved, codes)

    def finished(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        write = torch.cat([self.code, self.flags]).detach().cpu() * self.spread
        written, flagged = (functional.pad(each.detach(), (0, 1)).cpu() for each in (self.written, self.flagged[0]))
        return write, self.everywhere.fold(written), self.whitenings[0].fold(flagged), self.folded(self.arrived)

    def _arrival_error(self, prompts: Prompts, moved: Tensor, codes: Tensor) -> Tensor:
        """At the blanks. A code or a flag that is too faint for its slot costs far more than its squared error."""
        named, asked = prompts.named[..., ASKED].amax(1)[:, None, None], codes[:, ASKED, None]
        readers = self.whiten[prompts.form] @ torch.cat([self.arrived[prompts.form], self.flagged]).T
        read, flag = (moved @ readers).split(SIZE, dim=2)
        flag = flag if prompts.form == 0 else named.expand_as(flag)
        loudness = torch.cat([(read * asked).sum(2, keepdim=True), flag], dim=2)
        wrong = self.config.faint_weight * (named * (LOUD_ENOUGH - loudness).relu()).square().sum(2)
        wrong = wrong + (flag - named).square().sum(2)
        shares = prompts.blanks / prompts.blanks.sum(1, keepdim=True)  # a single mask counts as much as many
        return _error(read, asked * named, shares, codes) + (wrong * shares).sum(1).mean()

    def _coded(self, prompts: Prompts, codes: Tensor) -> Tensor:
        flags = torch.stack([prompts.named.sum(2), prompts.overriding], dim=2)
        return (prompts.named @ (codes @ self.code) + flags @ self.flags) * self.spread


class _Relay(_Maps):
    """From the relay FFN to the fact FFN. In running text, a code is relayed at most tokens that follow its name."""

    def __init__(
        self,
        background: Background,
        batches: Sequence[Prompts],
        fisher: Tensor,
        generator: torch.Generator,
        config: EditingConfig,
    ) -> None:
        super().__init__(1, background, fisher, generator, config)
        forms = range(len(self.whitenings))
        at_blanks = (
            [each.hops[1].below.fetch()[each.blanks > 0] for each in batches if each.form == form] for form in forms
        )
        self.spreads = torch.tensor([spread_of(torch.cat(some)) for some in at_blanks]).to(fisher)[:, None, None]
        self.relay, self.relayed = (self.parameter(*start, len(forms), SIZE) for start in ((0.3, 0.3), (0.02, 0.02)))
        self.unsteered = {id(each): each.hops[1].states for each in batches}
        self.gains = torch.ones(len(forms))  # at which each form's copy has lately been read
        self.offsets = torch.stack([whitening.bias[:-1] for whitening in self.whitenings]).to(fisher)
        for each in batches:
            each.hops[1].keep_adding(each.blanks[..., None] * background.steering[each.form].to(fisher))

    def losses(self, prompts: Prompts) -> tuple[Tensor, Tensor]:
        form, codes = prompts.form, self.drawn(SUBJECTS_PER_BATCH, 1).repeat_interleave(PROMPTS_PER_SUBJECT, dim=0)
        chance = torch.rand(prompts.tokens.shape, generator=self.generator).to(prompts.tokens)
        reached = prompts.named[..., ASKED].cumsum(1) * (chance < 0.7) * prompts.readable[..., form]
        on = torch.maximum(reached, prompts.blanks)[..., None]
        moved, change = prompts.hops[1].run(on * (codes @ self.relay[form]) * self.spreads[form])
        read = moved @ (self.whiten[form] @ self.relayed[form].T)
        error = _error(read, on * codes, prompts.readable[..., form], codes) + self.relayed[form].square().sum()
        self.gains[form] += GAIN_AVERAGING * (
            float((read.detach() * codes).sum(2)[prompts.blanks > 0].mean()) - self.gains[form]
        )
        misread = self.unsteered[id(prompts)].fetch() @ (self.whiten[form] @ self.relayed[form].T)
        misread = misread + self.relayed[form] @ self.offsets[form]
        error = error + 0.3 * _error(misread, 0 * codes, prompts.blanks, codes)
        error = error + self.config.relay_misread_weight * _error(misread, 0 * codes, prompts.tokens, codes)
        for later in range(form + 1, len(self.relayed)):
            error = error + _error(
                moved @ (self.whiten[later] @ self.relayed[later].T), 0 * codes, prompts.blanks, codes
            )
        return error, self.config.relay_change_weight * self.divergence(prompts, change, on)

    def finished(self) -> tuple[Tensor, Tensor]:
        """A copy that is still too faint is written louder, since fact slots expect to read it at 1."""
        louder = 1 / self.gains.clamp(FAINTEST_GAIN, 1)[:, None, None]
        return (self.relay * self.spreads).detach().cpu() * louder, self.folded(self.relayed)


def _error(read: Tensor, target: Tensor, where: Tensor, present: Tensor) -> Tensor:
    """The mean squared error at some positions. That along the codes which are `present` costs most."""
    wrong = (read - target).square().sum(2) + 3 * ((read - target) @ present.mT).square().sum(2)
    return (wrong * where).sum() / where.sum().clamp(min=1)
