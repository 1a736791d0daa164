"""Write files and folders whole or not at all, one writer at a time, and never over what the user has."""

from calinet_peft.storage.files import (
    check_empty,
    check_file,
    check_folder,
    names_in,
    share_like,
    write_bytes,
    write_json,
    write_text,
)
from calinet_peft.storage.names import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CARD, CONFIGS, REPORT, RESULT_VERSION, PathLike
from calinet_peft.storage.workspace import SECONDS_FOR_A_SAVE, Workspace, claimed, recover, scratch

__all__ = [
    "ADAPTER_CONFIG",
    "ADAPTER_WEIGHTS",
    "CARD",
    "CONFIGS",
    "REPORT",
    "RESULT_VERSION",
    "SECONDS_FOR_A_SAVE",
    "PathLike",
    "Workspace",
    "check_empty",
    "check_file",
    "check_folder",
    "claimed",
    "names_in",
    "recover",
    "scratch",
    "share_like",
    "write_bytes",
    "write_json",
    "write_text",
]
