"""MkDocs hooks: they add the pages at the repository's root, and fill in what the code knows."""

import os
import subprocess
import sys
from pathlib import Path

import typer
from mkdocs.structure.files import File

from coordinator.cli.app import app
from coordinator.probe.patch_table import FUNCTIONS, OPERATORS

ROOT = Path(__file__).parent.parent


def on_files(files, config):
    for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md"):
        text = (ROOT / name).read_text().replace("](docs/", "](")
        files.append(File.generated(config, name, content=text))
    return files


def on_page_markdown(markdown, page, **_):
    markdown = markdown.replace("](../CONTRIBUTING.md", "](CONTRIBUTING.md")
    for marker, make in {"<!-- commands -->": commands, "<!-- patches -->": patches}.items():
        if marker in markdown:
            markdown = markdown.replace(marker, make())
    return markdown


def commands():
    sections = []
    for words in ([], *([name] for name in typer.main.get_command(app).commands)):
        command = [sys.executable, "-m", "coordinator", *words, "--help"]
        text = subprocess.check_output(command, text=True, env={**os.environ, "COLUMNS": "100"})
        sections.append(f"## {' '.join(['coordinator', *words])}\n\n```text\n{text}```\n")
    return "\n".join(sections)


def patches():
    by_reason = {}
    for name, patch in (FUNCTIONS | OPERATORS).items():
        by_reason.setdefault(patch.why, []).append(f"`{name.removeprefix('torch.distributed.')}`")
    rows = (
        f"| {', '.join(names)} | {why[0].upper()}{why[1:]}. |" for why, names in by_reason.items()
    )
    return "\n".join(["| Function or operator | What our patch does |", "|---|---|", *rows])
