"""Every hyperparameter of the editing method. None depends on the model or on the size of the table."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class EditingConfig:
    """Ramps are the scores between which a step goes from silent to fully on."""

    # The background: what the model computes on everything but the facts. It is cached for each model.
    prompts_per_relation: int = 20
    other_prompts: int = 1200
    text_tokens: int = 4000
    trial_subjects: int = 24  # names on which each layer's keys are tried

    # The steering vector, which is cached with it.
    steering_prompts: int = 1200
    steering_steps: int = 40
    steering_change_weight: float = 0.1

    # The maps of codes, which are cached too.
    code_steps: int = 960
    relay_steps: int = 320
    code_batches: int = 72
    code_rate: float = 0.1
    code_hard_weight: float = 0.7  # of prompts that name another subject too
    code_noise_weight: float = 0.5  # against noise in reading the code
    code_change_weight: float = 10.0  # against changing the model's states
    relay_change_weight: float = 0.8  # the same for the relay
    code_ramp: tuple[float, float] = (0.38, 0.48)

    # A subject's keys. A score is 1 on its name, and -1 on a near miss.
    key_contexts: int = 84
    longer_contexts: int = 12  # in which the name goes on as another
    key_slack: float = 0.3
    key_ramp: tuple[float, float] = (-0.1, 0.1)
    key_lenience: float = 0.2  # the ramp is this much lower where a name's state also holds the words after it
    eraser_contexts: int = 8  # of each form

    # A relation's gate. Its score is a logit.
    gate_prompts: int = 180
    gate_near_misses: int = 80
    gate_hunt: int = 56  # fresh wordings about each subject, and as many questions among which leaks are looked for
    gate_decay: float = 0.015
    recognition: float = 0.5  # the cosine at which a row's prompt is taken for a built-in relation
    gate_ramp: tuple[float, float] = (-0.6, -0.2)
    causal_caution: float = 0.3  # the ramp is this much higher in a causal model, which has more chances to leak
    text_caution: float = 0.5  # and higher again in running text, where each token is one

    # A fact's slot, and its value.
    value_contexts: int = 48
    value_steps: int = 120
    value_rate: float = 2.5  # a fact's values in several FFNs share it
    shared_value_rate: float = 0.7  # for a value at several masks. A larger one drowns what tells the masks apart
    value_confidence: float = 0.75  # a value is done when every token is this likely, in one context after another
    value_streak: int = 14
    later_interval: int = 3  # at one step in so many, a chat goes on after the answer
    later_weight: float = 1.0  # against changing the next reply

    subjects_per_batch: int = 16

    def quick(self) -> "EditingConfig":
        """About half of the prompts at each step."""
        halved = ["prompts_per_relation", "other_prompts", "text_tokens", "trial_subjects", "key_contexts"]
        halved += ["gate_prompts", "gate_near_misses", "gate_hunt", "longer_contexts", "steering_prompts"]
        fewer: dict[str, Any] = {name: max(2, getattr(self, name) // 2) for name in halved}
        return replace(self, **fewer, code_steps=self.code_steps * 2 // 3, code_batches=self.code_batches * 2 // 3)


DEFAULT = EditingConfig()
