"""From a file's bytes to its text."""

import gzip
import io
import logging
import os
import re
import sys
import zlib
from pathlib import Path
from typing import NamedTuple

from calinet_peft.errors import CaliNetError
from calinet_peft.facts.readers import limits

logger = logging.getLogger(__name__)

_STANDARD_INPUT = "-"
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w-]+")
# Text may hold these, as separators or terminal codes, and chardet takes a few of them for a sign of binary data.
_CONTROLS = bytes.maketrans(b"\x01\x1a\x1b\x1e\x1f", b"     ")
_WORD = re.compile(r"[^\t\n\r ,;|]+")
_SAVE_AS_UTF8 = "Save it as UTF-8 (in Excel: Save As, CSV UTF-8)."


class File(NamedTuple):
    """A file's name, as messages quote it, and its bytes."""

    name: str
    data: bytes


class TextFile(NamedTuple):
    """A file's name, as messages quote it, and its text, in which every line ends in "\\n"."""

    name: str
    text: str

    def place(self, line: int) -> str:
        return f"{self.name}, line {line}"


def read_file(path: str | os.PathLike[str], name: str | None = None) -> File:
    """Read a file, and unpack it if it is gzipped. "-" is standard input."""
    location = os.fspath(path)
    name = name or ("standard input" if location == _STANDARD_INPUT else Path(location).name)
    data = sys.stdin.buffer.read(limits.MAX_FILE_BYTES + 1) if location == _STANDARD_INPUT else _read_bytes(location)
    check_size(len(data), name)
    if data.startswith(b"\x1f\x8b"):
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limits.MAX_FILE_BYTES + 1)
        except (OSError, EOFError, zlib.error):
            raise CaliNetError(f"{name} is a damaged gzip archive. Copy it again.") from None
        check_size(len(data), f"{name}, unpacked,")
    return File(name, data)


def as_text(file: File) -> TextFile:
    """Decode a file in any usual encoding."""
    text = _decode(file.data, file.name).lstrip("\ufeff").removesuffix("\x1a")  # DOS programs end a file with Ctrl-Z
    return TextFile(file.name, _without_fence(text.replace("\r\n", "\n").replace("\r", "\n")))


def _read_bytes(location: str) -> bytes:
    path = os.path.expanduser(location)
    if os.path.isdir(path):
        raise CaliNetError(f"{location} is a folder. Give the path of a file in it.")
    try:
        check_size(os.path.getsize(path), location)
        with open(path, "rb") as file:
            return file.read(limits.MAX_FILE_BYTES + 1)  # a pipe has no size
    except FileNotFoundError:
        hub = f" For a dataset on the Hub, write hf://datasets/{location}." if _HUB_NAME.fullmatch(location) else ""
        raise CaliNetError(f"There is no file {location!r}. Check the path.{hub}") from None
    except OSError as error:
        raise CaliNetError(f"Cannot read {location!r}: {error.strerror}. Check the path and its permissions.") from None


def _without_fence(text: str) -> str:
    """Blank out the Markdown code fence around text that was copied from a chat. Lines keep their numbers."""
    fence = re.match(r"(\s*)```\w* *(?=\n)", text)
    if fence and text.rstrip().endswith("\n```"):
        return fence[1] + text[fence.end() :].rstrip().removesuffix("```")
    return text


def check_size(size: int, name: str) -> None:
    if size > limits.MAX_FILE_BYTES:
        raise CaliNetError(f"{name} is over the limit of {limits.MAX_FILE_BYTES / 1e6:g} MB. Split it.")


def _decode(data: bytes, name: str) -> str:
    import chardet

    encoding = chardet.detect(
        data.translate(_CONTROLS),
        max_bytes=len(data) or 1,
        prefer_superset=True,
        exclude_encodings=["mac-latin2", "cp852", "iso8859-16"],  # rare, and short cp1252 tables are taken for them
    )["encoding"]
    if encoding is None:
        raise CaliNetError(f"{name} is binary data, not text. Save its table as CSV, JSON Lines or xlsx.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise CaliNetError(f"{name}, line {line}: The text is damaged. Retype it. {_SAVE_AS_UTF8}") from None
    if not text.isascii() and not encoding.lower().startswith("utf"):
        example = next(word[0] for word in _WORD.finditer(text) if not word[0].isascii())[:40]
        logger.warning("%s is not UTF-8, so it was read as %s. Is %r wrong? %s", name, encoding, example, _SAVE_AS_UTF8)
    return text
