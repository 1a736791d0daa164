"""Measure what a model says, and return plain dataclasses."""

from calinet_peft.evaluation.evaluation_set import Exam, Metrics, Said, Snapshot, word_f1

__all__ = ["Exam", "Metrics", "Said", "Snapshot", "word_f1"]
