"""What we use of Ray beyond its public interface."""

import re
import sys

import pytest
import ray

import coordinator
from coordinator import CoordinatorError, GroupSpec, Ray
from coordinator.launchers import ray as launchers
from coordinator.launchers.ray import private
from tests.support import ROOT


@pytest.mark.parametrize(
    "name",
    [
        "ray._private.services.canonicalize_bootstrap_address",
        "ray._private.ray_constants.ENABLE_RAY_CLUSTER",
    ],
)
def test_a_ray_that_lacks_one_of_the_names_is_refused_with_its_version(monkeypatch, name):
    monkeypatch.delattr(name)
    monkeypatch.setattr(ray, "__version__", "2.99.0")
    monkeypatch.delattr(launchers, "private")
    for module in ("private", "connection", "actor_pool", "bundles.lease"):
        monkeypatch.delitem(sys.modules, f"{launchers.__name__}.{module}", raising=False)
    with pytest.raises(CoordinatorError) as caught:
        coordinator.start_blocking(GroupSpec(1), launcher=Ray("127.0.0.1:1"))
    assert "Ray 2.99.0, which lacks {}:{}.".format(*name.rsplit(".", 1)) in str(caught.value)


def test_rays_settings_are_put_back_after_an_error(monkeypatch):
    monkeypatch.setattr(constants := ray._private.ray_constants, "ENABLE_RAY_CLUSTER", True)
    with pytest.raises(KeyError), private.settings(private.THIS_HOST_ONLY):
        assert constants.ENABLE_RAY_CLUSTER is False
        raise KeyError
    assert constants.ENABLE_RAY_CLUSTER is True


def test_no_other_module_reaches_into_ray_and_none_uses_mock():
    def modules_with(pattern):
        paths = (ROOT / "coordinator").rglob("*.py")
        return [path.name for path in paths if re.search(pattern, path.read_text())]

    assert modules_with(r"\bray(\.\w+)*\._[a-z]|from ray\b.* import _") == ["private.py"]
    assert modules_with(r"unittest(\.| import )mock") == []
