"""The rules of docs/architecture.md that import-linter does not check."""

import ast
import re
from collections import Counter

from tests.support import ROOT

PACKAGE = ROOT / "coordinator"
SOURCES = {path: path.read_text() for path in sorted(PACKAGE.rglob("*.py"))}
FOLDERS = Counter(path.parent.relative_to(PACKAGE) for path in SOURCES)
MAP = (ROOT / "docs" / "architecture.md").read_text()


def test_no_folder_has_more_than_16_files():
    assert [folder for folder, files in FOLDERS.items() if files > 16] == []


def test_every_folder_is_on_the_map():
    assert [folder for folder in FOLDERS if folder.name and f"`{folder}/`" not in MAP] == []


def test_every_file_that_the_map_names_exists():
    named = re.findall(r"`([\w/]+\.py)`", MAP)
    assert len(named) > 20
    assert [
        name for name in named if not (PACKAGE / name).exists() and not (ROOT / name).exists()
    ] == []


def test_a_class_name_means_one_thing():
    nodes = (node for text in SOURCES.values() for node in ast.walk(ast.parse(text)))
    names = Counter(node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_one_helper_makes_threads():
    makers = [
        path.name for path, text in SOURCES.items() if re.search(r"\bThread(PoolExecutor)?\(", text)
    ]
    assert makers == ["threads.py"]


def test_an_error_is_suppressed_only_with_a_reason():
    unexplained = [
        f"{path}: {line.strip()}"
        for path, text in SOURCES.items()
        for above, line in re.findall(r"(?m)^(.*)\n(?=(.*\bsuppress\(.*))", text)
        if "#" not in line and not above.strip().startswith("#")
    ]
    assert unexplained == []
