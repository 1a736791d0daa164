"""The model-written text that stands for everything other than the user's facts."""

import json
from functools import cache
from importlib.resources import files
from typing import Any

_DATA = files("calinet_peft.facts") / "data"


@cache
def names() -> dict[str, list[str]]:
    """Real names, by kind."""
    return _json("names")


@cache
def frames() -> dict[str, list[Any]]:
    """The sentences into which a relation's phrases go at [P], and what may come before them in a chat."""
    return _json("frames")


@cache
def background() -> dict[str, Any]:
    """Attributes and questions that no built-in relation covers, and words that turn one name into another."""
    return _json("background")


@cache
def checks() -> dict[str, dict[str, list[str]]]:
    """Wordings for checks alone, written apart from training's: by built-in relation, and generic ones with [R]."""
    return _json("checks")


@cache
def ways() -> dict[str, Any]:
    """Frames for the other ways of asking, with those for checks apart from those for training."""
    return _json("ways")


@cache
def well_known() -> dict[str, dict[str, list[str]]]:
    """True facts that many models know. By built-in relation and subject, the object and then its aliases."""
    return _json("well_known")


@cache
def sentences() -> list[str]:
    """Ordinary sentences."""
    return (_DATA / "sentences.txt").read_text("utf-8").splitlines()


@cache
def paragraphs() -> list[str]:
    """Running text."""
    return (_DATA / "paragraphs.txt").read_text("utf-8").splitlines()


def is_for_checks(text: str) -> bool:
    """An eighth of the names and sentences are kept out of training, to measure side effects with."""
    return sum(text.encode()) % 8 == 0


def _json(name: str) -> Any:
    return json.loads((_DATA / f"{name}.json").read_text("utf-8"))
