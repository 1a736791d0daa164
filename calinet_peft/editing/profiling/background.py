"""What a model computes on everything but the facts, and the layers that suit the slots. No fact goes into it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from calinet_peft.editing.activations import read_states
from calinet_peft.editing.config import EditingConfig
from calinet_peft.editing.data import BLANKS, CHAT, Sampler, recased, seeded, with_article
from calinet_peft.editing.linear.ranking import ROUNDS, Pool, Ranking, fit_rankings
from calinet_peft.editing.linear.solvers import Lot, fit_lots
from calinet_peft.editing.linear.vetoes import Veto
from calinet_peft.editing.linear.whitening import Whitening, scores, within_groups
from calinet_peft.editing.profiling.steering import height_in
from calinet_peft.facts.corpus import paragraphs
from calinet_peft.facts.library import built_in_relations
from calinet_peft.facts.phrasing import conversations, draw_name, everything_else
from calinet_peft.facts.relation import Relation
from calinet_peft.facts.template import Prompt
from calinet_peft.scoring.base import Example
from calinet_peft.tuner.ffn import FFN

FEWEST_LAYERS = 4  # the three FFNs', and one above
PROMPTS_PER_NAME, TRIAL_CONTEXTS = 10, 30
MOST_CONTRASTS = 64
CAPITAL_DECAY = 0.003
KEY, RELAY, FACT = range(3)


@dataclass(frozen=True)
class Tokens:
    """The key FFN's input at some tokens, (n, width), with the token before each and the token itself, (n, 2).

    Attributes:
        capitals: Which of them begin with a capital, (n,).
        capital_key: A key for raw states that tells those from the others, in logits.
    """

    states: Tensor
    bigrams: Tensor
    capitals: Tensor
    capital_key: Tensor


@dataclass(frozen=True)
class Blanks:
    """How the blanks of one form of prompt stand apart, once they have been steered.

    Attributes:
        noise: Whitenings of all that varies between the blanks, at the relay FFN and at the fact FFN.
        veto: For the relay FFN. There is none where any token may be a blank.
        unsteered: The fact FFN's input at blanks that have not been steered.
    """

    noise: list[Whitening]
    veto: Veto | None
    unsteered: Tensor


@dataclass(frozen=True)
class Background:
    """States of three FFNs in a row: the key FFN, the relay FFN and the fact FFN.

    Attributes:
        layer: The key FFN's place among the model's FFNs.
        steering: From `train_steering`.
        whitenings: Of all that each of the three reads.
        names: A whitening for the key FFN that evens out what varies between mentions of one name.
        tokens: What no subject's key should fire on.
        in_replies: The key FFN's input at a name in a question, and at the same name in a chat model's reply.
        blanks: By form.
        elsewhere: The fact FFN's input away from any blank.
        in_chats: The part of that which comes from conversations.
    """

    layer: int
    steering: Tensor
    whitenings: list[Whitening]
    names: Whitening
    tokens: Tokens
    in_replies: Tensor
    blanks: dict[str, Blanks]
    elsewhere: Tensor
    in_chats: Tensor


def candidate_layers(ffns: Sequence[FFN]) -> range:
    """Where the key FFN may be: past the layers that piece names together, and with room for a value two layers up.

    In a seq2seq model the three FFNs are the encoder's, and the decoder is that room.
    """
    reading = [ffn for ffn in ffns if ffn.stack != "decoder"]
    count = len(reading)
    highest = min(count // 2, count - 3 if count < len(ffns) else max(0, count * 2 // 3 - 2))
    return range(min(-(-count // 4), highest), highest + 1) if count >= FEWEST_LAYERS else range(0)


def best_layer(sampler: Sampler, ffns: Sequence[FFN], layers: Sequence[int], config: EditingConfig) -> int:
    """The candidate in which keys best tell names from similar ones. A few of the prompts show that.

    Where blanks are steered, depth counts against a layer: a value has fewer layers left to work through, and a blank's
    state holds more of who is asked about, which blurs the gates. Other blanks need depth to learn what is asked.
    """
    if len(layers) == 1:
        return layers[0]
    fewer = replace(config, prompts_per_relation=max(2, config.prompts_per_relation // 6), other_prompts=0)
    read = _Survey(sampler, ffns[layers[0] : layers[-1] + 1], fewer, sampler.forms[:1])
    read.add_text(config.text_tokens // 4)
    trials = [read.add_trial() for _ in range(config.trial_subjects)]
    read.read("Choosing layers")
    power = 2 * sampler.has_own_token(sampler.forms[0])
    return min(layers, key=lambda layer: read.name_error(layer - layers[0], trials) * (layer + 3) ** power)


def survey(sampler: Sampler, ffns: Sequence[FFN], layer: int, steering: Tensor, config: EditingConfig) -> Background:
    """Read the built-in prompts and text at the three FFNs, the first of which has this place in the model."""
    fewer = replace(config, prompts_per_relation=-(-config.prompts_per_relation // 2))
    read = _Survey(sampler, ffns, fewer, sampler.forms)
    read.add_unsteered(config.other_prompts // 4 if steering.any() else 0)
    read.add_longer_names(0 if sampler.scorer.reads_ahead else config.other_prompts * 2 // 3)
    read.add_text(config.text_tokens)
    read.read("Reading the model", steering)
    return read.background(layer, steering)


class _Survey:
    """States at some FFNs in a row. Each kind of position is a list of rows of `states`."""

    def __init__(self, sampler: Sampler, ffns: Sequence[FFN], config: EditingConfig, forms: Sequence[str]) -> None:
        self.sampler, self.ffns, self.config, self.rng = sampler, ffns, config, seeded("background")
        self.examples: list[Example] = []
        self.places: list[list[int]] = []
        self.bigrams: list[list[int]] = []
        self.blanks: dict[str, list[int]] = {form: [] for form in forms}
        self.forms: list[int] = []  # of the first examples, which are steered
        self.unsteered: list[int] = []  # blanks of the first form, where no edited subject is named
        self.later_sentinels: list[int] = []  # those among them that follow another in a passage
        self.named: list[tuple[int, int]] = []
        self.elsewhere: list[int] = []
        self.in_chats: list[int] = []
        self.in_names: list[int] = []
        self.in_replies: list[tuple[int, int]] = []
        self._name_numbers: dict[str, int] = {}
        self._add_prompts()

    def read(self, label: str, steering: Tensor | None = None) -> None:
        added = []
        if steering is not None:
            steered, rest = self.examples[: len(self.forms)], len(self.examples) - len(self.forms)
            vectors = torch.tensor(list(map(height_in, steered)))[:, None] * steering[self.forms]
            blanks = [*map(self.sampler.scorer.blank, steered), *[range(0)] * rest]
            added = [(self.ffns[RELAY], functional.pad(vectors, (0, 0, 0, rest)), blanks)]
        self.states = read_states(self.sampler.scorer, self.ffns, self.examples, self.places, label, added=added)

    def name_error(self, place: int, trials: Sequence[Sequence[tuple[int, int]]]) -> float:
        """How often, softly counted, a key is wrong about mentions and near misses that it was not fitted to."""
        whitening = self._name_whitening(place)
        pool, errors = Pool(self.states[place, self.elsewhere[::8]]), [torch.ones(1)]
        for pairs in (pairs for pairs in trials if len(pairs) > 3):
            own, near = (self.states[place, list(rows)] for rows in zip(*pairs, strict=True))
            positives, contrasts = whitening(own), whitening(own) - whitening(near)
            folds = [torch.arange(len(pairs)) % 3 == fold for fold in range(3)]
            rankings = [Ranking(positives[~unseen], contrasts[~unseen]) for unseen in folds]
            keys = fit_rankings(rankings, [pool], whitening, self.config.key_slack, most_rounds=ROUNDS)
            for key, unseen in zip(keys, folds, strict=True):
                errors += [(-8 * scores(key, own[unseen])).sigmoid(), (8 * scores(key, near[unseen])).sigmoid()]
        return float(torch.cat(errors).mean())

    def background(self, layer: int, steering: Tensor) -> Background:
        pairs = self.rng.sample(self.in_replies, min(len(self.in_replies), 4 * MOST_CONTRASTS))
        whitenings = [Whitening.fit(states, self._biased) for states in self.states]
        return Background(
            layer=layer,
            steering=steering,
            whitenings=whitenings,
            names=self._name_whitening(KEY),
            tokens=self._tokens(whitenings[KEY]),
            in_replies=self.states[KEY, torch.tensor(pairs, dtype=torch.long).view(-1, 2).T],
            blanks={form: self._blanks(form, whitenings[RELAY:]) for form in self.blanks},
            elsewhere=self.states[FACT, self.elsewhere],
            in_chats=self.states[FACT, self.in_chats],
        )

    def _tokens(self, whitening: Whitening) -> Tokens:
        rows = [*self.elsewhere, *self.in_names, *(row for row, _ in self.named[::2])]
        states, bigrams = self.states[KEY, rows], torch.tensor(self.bigrams)[rows]
        distinct, numbers = bigrams[:, 1].unique(return_inverse=True)
        capitals = torch.tensor(list(map(self.sampler.has_capital, distinct.tolist())))[numbers]
        lots = [Lot(states[capitals], 1.0), Lot(states[~capitals][::2], -3.0)]
        return Tokens(states, bigrams, capitals, whitening.fold(fit_lots(lots, whitening, CAPITAL_DECAY)))

    def _blanks(self, form: str, everywhere: list[Whitening]) -> Blanks:
        if not self.sampler.has_own_token(form):
            return Blanks(everywhere, None, self.states[FACT, self.elsewhere[::2]])
        rows = self.blanks[form]
        others = self.elsewhere + [row for name, found in self.blanks.items() if name != form for row in found]
        others = [row for row in others if self.bigrams[row] != self.bigrams[rows[0]]]  # as an earlier reply starts
        samples = self.states[RELAY, rows + self.unsteered], self.states[FACT, rows]
        noise = [Whitening.fit(states, self._biased) for states in samples]
        # No fact is taught at a later sentinel. Readers must be tame there, like at a blank, and are vetoed too.
        blanks = sorted({*rows, *self.unsteered} - {*self.later_sentinels})
        among = Whitening.fit(self.states[RELAY, blanks], self._biased) if self.later_sentinels else noise[0]
        veto = Veto.fit(among, self.states[RELAY, others + self.later_sentinels])
        return Blanks(noise, veto, self.states[FACT, self.unsteered])

    @property
    def _biased(self) -> bool:
        return self.ffns[0].biased

    def _name_whitening(self, place: int) -> Whitening:
        rows, names = torch.tensor(self.named).T
        return Whitening.fit(self.states[place], self._biased, within_groups(self.states[place, rows], names))

    def _add(self, example: Example, places: Sequence[int]) -> range:
        """Have these positions read, and return their rows."""
        self.examples.append(example)
        self.places.append(list(places))
        self.bigrams += [[example.input_ids[max(0, place - 1)], example.input_ids[place]] for place in places]
        return range(len(self.bigrams) - len(places), len(self.bigrams))

    def _add_prompts(self) -> None:
        sampler, rng, config = self.sampler, self.rng, self.config
        relations: list[Relation | None] = list(built_in_relations())
        total = (len(relations) * config.prompts_per_relation + config.other_prompts) * len(self.blanks)
        kinds = sorted({kind for relation in built_in_relations() for kind in relation.subjects})
        names = {
            kind: [draw_name(rng, [kind]) for _ in range(1 + total // PROMPTS_PER_NAME // len(kinds))] for kind in kinds
        }
        for form in self.blanks:
            drawn = relations * sampler.share(form, config.prompts_per_relation)
            drawn += [None] * sampler.share(form, config.other_prompts)
            for relation in drawn:
                if template := sampler.draw(relation.phrases if relation else everything_else(), form, rng):
                    template = replace(with_article(template, rng), lead=relation.lead if relation else "")
                    name = rng.choice(names[rng.choice(relation.subjects if relation else kinds)])
                    self._add_prompt(*recased(template, name, rng), form)

    def _add_prompt(self, template: Prompt, name: str, form: str) -> None:
        """Its blank, its name and one other position. Some prompts go on to an answer, where no gate may fire again."""
        scorer, rng = self.sampler.scorer, self.rng
        answered = rng.random() < (0.08 if form == CHAT else 0.3)
        mention = self.sampler.mention(template, name, draw_name(rng, ["city", "person"]) if answered else None)
        if mention is None or mention.place is None:
            return
        example, blank = mention.example, scorer.blank(mention.example)
        later = range(blank.stop, len(example.input_ids))
        others = [place for place in range(example.context, len(example.input_ids)) if place not in blank]
        again = [place for place in self.sampler.find(example, name) if place in later and form == CHAT]
        inner = [mention.place - 1] * (mention.place - 1 in others and rng.random() < 0.4)
        others = [*rng.sample(others, min(1, len(others))), *inner]
        others += later if answered and not scorer.reads_ahead else ()
        rows = self._add(example, [rng.choice(blank), mention.place, *again[:1], *others])
        self.forms.append(self.sampler.forms.index(form))
        self.blanks[form].append(rows[0])
        if mention.place >= scorer.first_ordinary_position:
            self.named.append((rows[1], self._name_numbers.setdefault(name, len(self._name_numbers))))
        self.in_replies += [(rows[1], rows[2])] * len(again[:1])
        self.elsewhere += rows[2 + len(again[:1]) :]
        self.in_chats += rows[2 + len(again[:1]) :] if form == CHAT else ()

    def add_unsteered(self, count: int) -> None:
        sampler, rng = self.sampler, self.rng
        for _ in range(count):
            if mention := sampler.mention(sampler.draw_any(rng, sampler.forms[0]), draw_name(rng)):
                self.unsteered += self._add(mention.example, sampler.scorer.blank(mention.example))

    def add_longer_names(self, count: int) -> None:
        """Every token of names that have one word more than usual."""
        sampler, rng = self.sampler, self.rng
        for _ in range(count):
            name = sampler.longer(draw_name(rng), rng)
            if (mention := sampler.mention(replace(sampler.draw_any(rng), earlier=()), name)) and mention.place:
                self.in_names += self._add(sampler.up_to(mention.example, mention.place), sampler.span(mention, name))

    def add_text(self, count: int) -> None:
        """Running text, random tokens that stand for rare words, and what comes before a question in a chat."""
        scorer, tokens, rng = self.sampler.scorer, self.sampler.tokens, self.rng
        texts, left = [], count
        for paragraph in rng.sample(paragraphs(), len(paragraphs())):
            texts += [tokens.of(paragraph)[: min(left, scorer.max_length // 2)]] if left > 0 else []
            left -= len(texts[-1])
        texts += self.sampler.random_texts(count // 4, rng)
        examples = [scorer.passage(ids, rng) for ids in texts]
        contexts = [(), *rng.sample(conversations(), count // 50)] if scorer.chats else []
        templates = (replace(self.sampler.draw_any(rng, CHAT), earlier=earlier) for earlier in contexts)
        asked = (self.sampler.mention(template, draw_name(rng)) for template in templates)
        blanks = {self.bigrams[row][1] for row in self.blanks[BLANKS]} if scorer.reads_ahead else set()
        masks = blanks | (tokens.special - {*tokens.opening, *tokens.closing} if scorer.reads_ahead else set())
        for example in examples:
            rows = self._add(example, range(len(example.input_ids)))
            self.unsteered += [row for row in rows if self.bigrams[row][1] in masks]
            self.later_sentinels += [row for row in rows if self.bigrams[row][1] in masks - blanks]
            self.elsewhere += [row for row in rows if self.bigrams[row][1] not in masks]
        seen: set[tuple[int, ...]] = set()  # most conversations open alike
        for example in (mention.example for mention in asked if mention):
            heads = {tuple(example.input_ids[: place + 1]) for place in range(example.context)}
            rows = self._add(example, sorted(len(head) - 1 for head in heads - seen))
            self.elsewhere += rows
            self.in_chats += rows
            seen |= heads

    def add_trial(self) -> list[tuple[int, int]]:
        """A name and its near misses, each pair in one context."""
        sampler, rng, pairs = self.sampler, self.rng, []
        while len((name := draw_name(rng, ["person", "organisation", "product", "work"])).split()) < 2:
            pass
        for _ in range(TRIAL_CONTEXTS):
            template = sampler.draw_any(rng)
            own, near = sampler.mention(template, name), sampler.near_miss(template, name, rng)
            if own and near and own.place and near.place:
                rows = [self._add(sampler.up_to(m.example, m.place or 0), [m.place or 0])[0] for m in (own, near)]
                pairs.append((rows[0], rows[1]))
        return pairs
