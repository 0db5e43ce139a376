"""Mistakes that need no cluster to find."""

import math

import pytest

from coordinator import Ray, RayActors, SpecError
from tests.launchers.ray.support import program


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        *(
            ({"address": address}, "address must be")
            for address in (
                "",
                "head",
                "head:",
                ":1",
                "head:0",
                "h:65536",
                "http://h:1",
                "a..b:1",
                6379,
            )
        ),
        ({"address": "ray://head:10001"}, "Ray Client is not supported"),
        ({"address": "http://head:8265"}, "Ray's dashboard"),
        ({"bundles": [1, 2]}, "bundles needs placement_group"),
        *(({"bundles": bundles}, "bundles must be a list") for bundles in (1, "12", [], {1})),
        *(({"bundles": [0, index]}, r"bundles\[1\] must be") for index in (-1, True, 1.0, None)),
        ({"ranks_per_node": 0}, "ranks_per_node"),
        ({"placement_group": "name"}, "placement_group must be"),
        ({"runtime_env": "pip"}, "runtime_env"),
        ({"resources_per_rank": 1}, "resources_per_rank must map"),
        ({"resources_per_rank": {"": 1}}, "not a resource's name"),
        ({"resources_per_rank": {"GPU": 0.5}}, "one whole GPU"),
        *(
            ({"resources_per_rank": {"CPU": amount}}, r"resources_per_rank\['CPU'\]")
            for amount in (-1, 1e-9, math.nan, math.inf, True, "1")
        ),
    ],
)
def test_a_bad_argument_to_ray_is_named(arguments, named):
    with pytest.raises(SpecError, match=named):
        Ray(**arguments)


@pytest.mark.parametrize(
    ("handles", "options", "named"),
    [
        (None, {}, "handles must be a list"),
        (["actor"], {}, r"handles\[0\] must be a Ray actor handle"),
        ([], {"kill": "no"}, "kill must be"),
        ([], {"preload": ["numpy"]}, "preload has no effect"),
    ],
)
def test_a_bad_argument_to_ray_actors_is_named(handles, options, named):
    with pytest.raises(SpecError, match=named):
        RayActors(handles, **options)


def test_making_and_holding_a_launcher_imports_neither_ray_nor_torch():
    source = """
        import sys, coordinator
        with coordinator.Ray("local"), coordinator.RayActors([]):
            print(sorted({"ray", "torch"} & set(sys.modules)))
    """
    with program(source=source) as child:
        assert child.communicate(timeout=60) == ("[]\n", "")
