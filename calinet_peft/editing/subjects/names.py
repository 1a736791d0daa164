"""The model's states at a table's names. No subject's key may fire on another's."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile

import torch
from torch import Tensor

from calinet_peft.editing.activation_cache import ActivationCache, joined
from calinet_peft.editing.activations import read_states
from calinet_peft.editing.data import WORD, Mention, seeded
from calinet_peft.editing.profiling.profile import Profile
from calinet_peft.runtime.progress import progress_bar

MENTIONS_PER_NAME = 6
NAMES_AT_ONCE = 512


@dataclass(frozen=True)
class Names:
    """The key FFN's input at the tokens of a table's names. A large table's states lie in a temporary file.

    Attributes:
        names: In sorted order.
        states: (n, width).
        owners: The place of each state's name among the `names`, (n,).
        ends: Whether each is its name's last, (n,).
        edited: The names that have keys, each with its subject. The others' facts are to be left alone.
    """

    names: list[str]
    states: Tensor
    owners: Tensor
    ends: Tensor
    edited: dict[str, str]

    @classmethod
    def empty(cls, profile: Profile) -> "Names":
        return cls([], torch.empty(0, profile.ffns[0].width), torch.empty(0).long(), torch.empty(0).bool(), {})

    def __contains__(self, name: str) -> bool:
        return name in self._places

    def only(self, names: Iterable[str]) -> Tensor:
        return self.states[self._owned_by(names)]

    def longer(self, name: str) -> list[str]:
        """The other names that begin with this one."""
        following = (self.names[place] for place in range(bisect_left(self.names, name), len(self.names)))
        return [other for other in takewhile(lambda other: other.startswith(name), following) if other != name]

    def is_kept(self, name: str) -> bool:
        return name not in self.edited

    def places_of(self, names: Iterable[str], within: str | None = None) -> Tensor:
        """Those of these names' states. With `within`, also of all but the last token of any name that holds it."""
        chosen = self._owned_by(names)
        if within is not None:
            within = within.casefold()
            holding = (name for name, folded in zip(self.names, self._folded, strict=True) if within in folded)
            chosen |= self._owned_by(holding) & ~self.ends
        return chosen.nonzero()[:, 0]

    def _owned_by(self, names: Iterable[str]) -> Tensor:
        chosen = torch.zeros(len(self.names), dtype=torch.bool)
        chosen[[self._places[name] for name in names if name in self]] = True
        return chosen[self.owners]

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    @cached_property
    def words(self) -> Counter[str]:
        """How many subjects have each in a name. A surname is no commoner for being one of its subject's names too."""
        named = {(self.edited.get(name, name), word) for name in self.names for word in WORD.findall(name.casefold())}
        return Counter(word for _, word in named)

    @cached_property
    def _folded(self) -> list[str]:
        return [name.casefold() for name in self.names]


def read_names(profile: Profile, names: Collection[str], edited: Mapping[str, str], seed: int) -> Names:
    """A few mentions of each name."""
    sampler, ordered, states, owners, ends = profile.sampler, sorted(names), ActivationCache(), [], []
    with progress_bar("Reading the names", len(ordered)) as bar:
        for start in range(0, len(ordered), NAMES_AT_ONCE):
            some = range(len(ordered))[start : start + NAMES_AT_ONCE]
            mentions = [(owner, m) for owner in some for m in _mentions(profile, ordered[owner], seed)]
            places = [sampler.span(mention, ordered[owner]) or [mention.place or 0] for owner, mention in mentions]
            states.append(read_states(sampler.scorer, profile.ffns[:1], [m.example for _, m in mentions], places)[0])
            owners += [owner for (owner, _), span in zip(mentions, places, strict=True) for _ in span]
            ends += [place == span[-1] for span in places for place in span]
            bar.update(len(some))
    found = joined(states.parts) if ordered else Names.empty(profile).states
    return Names(ordered, found, torch.tensor(owners).long(), torch.tensor(ends).bool(), dict(edited))


def _mentions(profile: Profile, name: str, seed: int) -> Sequence[Mention]:
    sampler, rng = profile.sampler, seeded(seed, "name", name)
    drawn = (sampler.of_name(sampler.draw_any(rng), name) for _ in range(MENTIONS_PER_NAME))
    return [mention for mention in drawn if mention]
