"""Every hyperparameter of the editing method. None depends on the model or on the size of the table."""

from dataclasses import dataclass, replace
from typing import Any


@dataclass(frozen=True)
class EditingConfig:
    """Ramps are the scores between which a step goes from silent to fully on."""

    # The background: what the model computes on everything but the facts. It is cached for each model.
    prompts_per_relation: int = 24
    other_prompts: int = 1000
    text_tokens: int = 4000
    trial_subjects: int = 24  # names on which each layer's keys are tried

    # The subject code, which is cached too.
    code_steps: int = 450
    code_batches: int = 56
    code_rate: float = 0.1
    code_hard_weight: float = 0.7  # of prompts that name another subject too
    code_noise_weight: float = 0.5  # against noise in reading the code
    code_change_weight: float = 10.0  # against changing the model's states
    code_relation_weight: float = 0.5  # against blurring which relation is asked
    code_ramp: tuple[float, float] = (0.38, 0.48)

    # A subject's keys. A score is 1 on its name, and -1 on a near miss.
    key_contexts: int = 56
    key_slack: float = 0.45
    key_ramp: tuple[float, float] = (-0.1, 0.1)
    eraser_contexts: int = 10

    # A relation's gate. Its score is a logit.
    gate_prompts: int = 120
    gate_near_misses: int = 64
    gate_decay: float = 0.015
    gate_margin: float = 8.0  # by which other tokens must miss, where the blank is a token of its own
    disturbing_subjects: int = 96  # on which the code's effect on a blank is measured
    gate_damping: float = 6.0  # against leaning on the directions of that effect
    recognition: float = 0.5  # the cosine at which a row's prompt is taken for a built-in relation
    gate_ramp: tuple[float, float] = (-0.45, 0.05)

    # A fact's value.
    value_contexts: int = 40
    value_steps: int = 120
    value_rate: float = 0.7
    value_confidence: float = 0.6  # a value is done when every token is this likely, in one context after another
    value_streak: int = 16

    subjects_per_batch: int = 16

    def quick(self) -> "EditingConfig":
        """About half of the prompts at each step."""
        halved = ["prompts_per_relation", "other_prompts", "text_tokens", "trial_subjects", "key_contexts"]
        halved += ["gate_prompts", "gate_near_misses", "disturbing_subjects"]
        fewer: dict[str, Any] = {name: max(2, getattr(self, name) // 2) for name in halved}
        return replace(self, **fewer, code_steps=self.code_steps * 2 // 3, code_batches=self.code_batches * 2 // 3)


DEFAULT = EditingConfig()
