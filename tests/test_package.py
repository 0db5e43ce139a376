"""The public surface, and the manual's examples."""

import dataclasses
import inspect
import re
import subprocess
import sys
from types import FunctionType

import pytest

import coordinator
import coordinator.testing
from tests.support import PATIENCE, ROOT, run_caller

PAGES = [ROOT / "docs/embedding.md", ROOT / "docs/tutorial.md"]
EXAMPLES = [
    pytest.param(code, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, code in enumerate(re.findall(r"(?s)```python\n(.*?)```", page.read_text()))
]


def test_every_export_exists_and_is_in_the_reference():
    reference = (ROOT / "docs/reference/python.md").read_text()
    for package in (coordinator, coordinator.testing):
        for name in set(package.__all__) - {"__version__"}:
            assert getattr(package, name).__name__ == name
            assert f"::: {package.__name__}.{name}\n" in reference


@pytest.mark.parametrize("package", [coordinator, coordinator.testing], ids=lambda p: p.__name__)
def test_help_explains_every_export_with_its_fields_and_methods(package):
    for name in set(package.__all__) - {"__version__"}:
        export = getattr(package, name)
        # dataclass makes one up from the signature.
        assert export.__doc__ and not export.__doc__.startswith(f"{name}("), name
        ours = [c for c in getattr(export, "__mro__", ()) if c.__module__.startswith("coordinator")]
        text = " ".join(each.__doc__ or "" for each in ours)
        fields = dataclasses.fields(export) if dataclasses.is_dataclass(export) else ()
        for field in (field.name for field in fields if not field.name.startswith("_")):
            assert re.search(rf"`[^`]*\b{field}\b|  {field}: ", text), f"{name}.{field}"
        for method, value in (item for each in ours for item in vars(each).items()):
            if not method.startswith("_") and isinstance(value, FunctionType | property):
                assert inspect.getdoc(getattr(export, method)), f"{name}.{method}"


def test_importing_every_export_loads_neither_torch_nor_ray():
    out, _ = run_caller("""
        import sys
        from coordinator import *
        print({"torch", "ray", "starlette", "pydantic"} & set(sys.modules))
    """)
    assert out == "set()\n"


def test_another_platform_gets_a_clear_error():
    out, _ = run_caller("""
        import sys
        sys.platform = "darwin"
        try:
            coordinator.start
        except coordinator.CoordinatorError as error:
            print(error)
    """)
    assert "needs Linux" in out


def test_a_kernel_without_pidfds_gets_a_clear_error():
    out, _ = run_caller("""
        from coordinator.system import syscalls
        syscalls._PIDFD_OPEN = 9999  # Like one that an old kernel does not know.
        try:
            coordinator.start_blocking(coordinator.GroupSpec(1))
        except coordinator.CoordinatorError as error:
            print(error)
    """)
    assert "needs pidfd_open: Linux 5.3 or newer" in out


@pytest.mark.parametrize("code", EXAMPLES)
def test_an_example_in_the_manual_runs_without_a_warning(code, tmp_path):
    (script := tmp_path / "example.py").write_text(code)
    command = [sys.executable, "-W", "error", script]
    done = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == re.findall(r"print\(.*\)  # (.*)", code)
