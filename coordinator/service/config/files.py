"""Reads the operator's files, however their editor saved them."""

import json
import re
import tomllib
from pathlib import Path
from typing import Any

from ...model.errors import SpecError

_MAX_BYTES = 1 << 20
#: What to suggest for a line that TOML refuses and that matches.
_COMMON_MISTAKES = {
    "[\u201c\u201d\u2018\u2019]": "replace the curly quotes with straight ones",
    "[\u00a0\u200b\ufeff]": "the line has an invisible or non-breaking space; retype it",
    r"=\s*(True|False|TRUE|FALSE)\b": "write true or false in lower case",
    r"=\s*[\w./][^\"']*$": 'text needs quotes, as in "30s" or "cpu"',
    r"^\s*[\w-]+\s*:": "this is TOML: write key = value",
    r"^\s*```": "remove the Markdown fences",
    r"^\s*(;|//)": "a comment starts with #",
}


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise SpecError(f"can't read {path}: {error.strerror}") from None
    if len(data) > _MAX_BYTES:
        raise SpecError(f"{path} is over 1 MiB; is it the right file?")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SpecError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        fix = _suggest_fix(text, str(error))
        raise SpecError(f"{path} is not valid TOML: {error}{fix}") from None


def _suggest_fix(text: str, complaint: str) -> str:
    """A likely fix. The line itself is not shown, since it may hold a secret."""
    number = re.search(r"at line (\d+)", complaint)
    line = text.split("\n")[int(number[1]) - 1 if number else -1]
    if "overwrite" in complaint:
        return "; that key is set twice"
    return next((f"; {fix}" for slip, fix in _COMMON_MISTAKES.items() if re.search(slip, line)), "")


def read_token(path: Path) -> str:
    token = read_text(path).strip()
    if not re.fullmatch(r"[!-~]{1,4096}", token):
        raise SpecError(f"{path} must hold one token of printable ASCII, without spaces")
    return token
