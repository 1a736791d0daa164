"""The hyperparameters of editing. They are the same for every model and every table.

They give the amounts of data and of training, and the thresholds and weights that trade one kind of error for another.
A constant that only concerns how one solver or sampler works stands beside its code.
"""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class EditingConfig:
    """Ramps are the scores between which a step goes from silent to fully on."""

    # The background: what the model computes on everything but the facts. It is cached for each model.
    prompts_per_relation: int = 20
    other_prompts: int = 1200
    flagged_prompts: int = 500  # of all those are read again with a flag, for the vetoes
    text_tokens: int = 4000
    trial_subjects: int = 24  # names on which each layer's keys are tried
    stranger_names: int = 3000  # that subjects' keys are fitted against
    stranger_paragraphs: int = 120  # that those are too, and the vetoes of facts' keys

    # The steering vector, which is cached with it.
    steering_prompts: int = 1200
    steering_steps: int = 40
    steering_rate: float = 0.05
    steering_change_weight: float = 0.1

    # The maps of codes, which are cached too.
    code_steps: int = 1400
    relay_steps: int = 480
    code_batches: int = 72
    code_rate: float = 0.15
    code_hard_weight: float = 0.7  # of prompts that name another subject too
    code_noise_weight: float = 1.0  # against noise in reading the code
    flag_noise_weight: float = 10.0  # by which that in reading the flag counts more
    faint_weight: float = 15.0  # against a code or a flag that arrives faint
    code_change_weight: float = 8.0  # against changing the model's states
    relay_change_weight: float = 0.8  # the same for the relay
    relay_misread_weight: float = 0.05  # against reading a relayed code on tokens that have none

    # The slots that read a code.
    code_ramp: tuple[float, float] = (0.36, 0.46)
    flag_ramp: tuple[float, float] = (0.25, 0.45)
    eraser_caution: float = 0.12  # the ramp is this much higher for erasers, whose codes are always equally loud
    relay_text_caution: float = 0.11  # and this much for a chat model's relays in running text
    code_caution: float = 0.04  # and at blanks, by this with the logarithm of the number of codes in use
    crowded_eraser: float = 0.7  # the share of its own code from which a name's eraser fires, among thousands of codes
    eraser_contexts: int = 8  # of each form
    relay_name_veto: float = 2.0  # by which a relay's score is lowered on a flag, where it would read anything
    code_lead: float = 0.75  # by which a subject's own relayed code is sure to outscore any other's
    relay_ceiling: float = -0.3  # the most that a relay may score away from its blanks, before any code arrives there

    # A subject's keys. A score is 1 on its name, and -1 on a near miss.
    key_contexts: int = 84  # in a causal model, each with two near misses
    whole_contexts: int = 40  # in any other, with none
    brief_contexts: int = 14  # and more there,
    brief_misses: int = 6  # each with so many
    longer_contexts: int = 12  # in which the name goes on as another
    key_slack: float = 0.3
    key_margin: float = 6.0  # an ordinary token must be this many times as far off as a near miss
    key_ramp: tuple[float, float] = (-0.1, 0.1)
    key_lenience: float = 0.2  # the ramp is this much lower where a name's state also holds the words after it,
    key_caution: float = 0.04  # less this with the logarithm of the subject's number, since all keys' mistakes add up
    opening_ceiling: float = -0.6  # on other tokens, for a key that reads a name from the token after it

    # The key that cancels a code where the name goes on as another. Its score is a logit.
    cancel_decay: float = 0.02
    capital_weight: float = 0.7  # of the token's having a capital
    cancel_clearance: float = 1.5  # above the scores of all that is no longer name
    cancel_text_margin: float = 11.0  # by which a chat model's is lower in running text than in a conversation
    few_subjects: int = 16
    cancel_caution: float = 1.2  # past so many, the threshold rises by this with the logarithm of the subject's number

    # A relation's gate. Its score is a logit.
    gate_prompts: int = 180
    gate_near_misses: int = 80
    derived_near_misses: int = 200
    gate_hunt: int = 56  # fresh wordings about each subject, and as many questions among which leaks are looked for
    lone_hunt: int = 32  # the same for a subject that has one question, and so no others to tell it from
    peers_hunt: int = 128  # that such subjects share, where a batch has several with the same question,
    least_hunt: int = 10  # and the fewest that one of them gets
    offer_prompts: int = 96  # with the right object for a yes, and as many with wrong ones for a no
    confused_relations: int = 6  # the built-in ones that supply some of those questions
    gate_own_share: float = 0.15  # of the positives are in the user's own wordings
    gate_scrambled_share: float = 0.45  # are scrambled, for a relation that the library lacks
    gate_answered_share: float = 0.6  # of a causal model's statements go on past their blank
    gate_decay: float = 0.015
    recognition: float = 0.5  # the cosine at which a row's prompt is taken for a built-in relation
    gate_ramp: tuple[float, float] = (-0.6, -0.2)
    causal_caution: float = 0.3  # the ramp is this much higher in a causal model, which has more chances to leak
    text_caution: float = 0.5  # and higher again in running text, where each token is one
    open_gate: float = 4.0  # what the gate of a slot that abstains scores on any question
    derived_caution: float = 0.8  # the ramp is this much higher for a question that no row asks
    gate_ceiling: float = 7.0  # the higher a gate can score, the louder a code must count, and its noise with it
    veto_margin: float = 16.0  # by which a fact's key must miss on tokens that are no steered blanks
    gate_clearance: float = 3.5  # for wordings that open a gate wider than any that it was fitted to
    text_clearance: float = 2.5  # more for running text, which varies most
    gate_refits: int = 3  # for the wordings that must work, and the subject's others that must not
    gate_correction: float = 5.0  # the most by which a finished key's score is then moved on one of them
    gate_closeness: float = 1.0  # a wording this near the ramp is fitted again
    confused_share: float = 0.05  # and so is a gate that comes this near on more of a new question's wordings

    # The weight of each lot of a gate's states, where that of its positives is 1.
    other_relations_weight: float = 2.0
    near_misses_weight: float = 0.5
    other_positions_weight: float = 0.5  # in its own wordings
    elsewhere_weight: float = 2.0  # tokens that are no blanks
    too_high_weight: float = 1.0  # blanks that score above the ceiling
    subject_weight: float = 0.4  # each lot of prompts about the fact's own subject
    peers_weight: float = 2.0  # times that, for the same lots about all its peers
    siblings_weight: float = 2.0  # for a row's question, those of the subject's other rows together
    against_rows_weight: float = 1.0  # for a derived question, each of the subject's rows' questions
    against_derived_weight: float = 0.3  # for a row's question, each of the subject's derived ones
    confirmed_weight: float = 0.15  # but for each yes and each no. Its own count among its positives
    offer_weight: float = 4.0  # for a yes and a no, their own wordings and each other's
    derived_misses_weight: float = 2.0  # the near misses of a derived question, which alone are asked in its way

    # A fact's slot, and its value.
    value_contexts: int = 48
    value_steps: int = 120
    value_rate: float = 2.5  # a fact's values in several FFNs share it
    value_confidence: float = 0.75  # a value is done when every token is this likely, in one context after another
    value_heights: tuple[float, float] = (0.8, 1.15)  # a step's varies with the state and with rounding
    value_streak: int = 14
    blank_streak: int = 6  # for an answer in a blank that one value carries alone
    borrowing_contexts: int = 3  # in which another fact's value for that answer must hold. One is a promised wording
    common_answers: int = 32  # whose mean value is cached, for such values to start from
    common_weight: float = 1.5  # of that mean
    held_weight: float = 8.0  # for keeping the thresholds of repeaters where they belong
    later_interval: int = 3  # at one step in so many, a chat goes on after the answer
    later_weight: float = 1.0  # against changing the next reply

    # The surprisals, in nats, above which a name is new to the model.
    rare_name: float = 20.0
    unfinished_name: float = 3.0  # of the second half of its tokens, as well
    rare_word: float = 15.0  # for a surname or a short name to stand for its subject

    # The slots for the masks of an answer of several tokens. Their scores are logits.
    tag_size: float = 0.7  # of a typical state's length
    tag_weight: float = 70.0  # what the tag adds to a score
    tag_slack: float = 0.35  # the share of the tag without which the first slot still fires
    contexts_per_mask: int = 16
    most_mask_contexts: int = 256
    mask_decay: float = 0.3
    mask_ramp: tuple[float, float] = (-1.0, 1.0)  # a narrower one would make the scores overflow float16
    mask_rate: float = 0.6

    # Token slots. Their scores are logits.
    token_contexts: int = 12  # of a value's
    token_ramp: tuple[float, float] = (-0.1, 0.7)  # a narrower one would make the scores overflow float16
    token_rounds: int = 4  # one for all wordings, and the others for what is still unsaid in those that must work
    token_unsure: float = -0.6  # the log-probability below which a token is unsaid
    token_other_subjects: int = 6  # for each wording
    token_neighbours: int = 6  # more for the first wording: the table's, on each side of the subject in sorted order
    token_other_questions: int = 24  # for each edit
    token_near_misses: int = 12
    token_other_names: int = 48  # of the table, from which some of those subjects are drawn
    token_mining: int = 3  # rounds, in which a key is fitted again to the answers on which it scores highest
    token_decay: float = 0.3
    token_prior: float = 40.0  # a key decays towards one that rises by this much on the way to its positives
    token_near: float = 0.85  # and fires from this share of the way
    least_change: float = 0.3  # of a state's length, at which a fact's value counts as present

    # Both of those.
    insistence: float = 10.0  # the weight of a wording that must work
    clearance: float = 12.0  # of a threshold above ordinary states, in standard deviations
    clearance_share: float = 0.43  # or this share of a typical state's length, if that is less

    subjects_per_batch: int = 16  # in a causal model, which holds keys and values for each of a value's contexts
    uncached_factor: int = 3  # any other takes so many times as many

    # The paper's recipe.
    paper_rate: float = 0.01  # relative to the size of what a weight reads or writes
    paper_epochs: int = 30
    paper_fewest_steps: int = 300

    def hunt_for(self, questions: int, peers: int) -> int:
        """`gate_hunt`, for a subject that has so many questions. If it has one, so many `peers` have it, itself too."""
        return self.gate_hunt if questions > 1 else min(self.lone_hunt, max(self.least_hunt, self.peers_hunt // peers))

    def for_blanks(self) -> "EditingConfig":
        """For values that carry an answer alone."""
        return replace(self, value_streak=self.blank_streak)

    def batch_size(self, reads_ahead: bool) -> int:
        return self.subjects_per_batch * (self.uncached_factor if reads_ahead else 1)


DEFAULT = EditingConfig()
