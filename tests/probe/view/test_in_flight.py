"""What a look at a rank makes of the exception that it has in flight."""

import contextlib
import sys

import pytest

from coordinator.probe.view.in_flight import glimpse, is_handled


def in_finally(look):
    try:
        raise KeyError
    finally:
        for _ in range(2):
            with contextlib.suppress(OSError):
                look()


def in_an_exit(look):
    with contextlib.ExitStack() as stack:
        stack.callback(look)
        raise KeyError


def in_a_generators_finally(look):
    @contextlib.contextmanager
    def scope():
        try:
            yield
        finally:
            look()

    with scope():
        raise KeyError


def before_raising_again(look):
    try:
        raise KeyError
    except KeyError:
        look()
        raise


def in_a_fallback(look):
    try:
        raise KeyError
    except KeyError:
        return look()


def before_a_retry(look):
    for attempt in range(2):
        try:
            raise KeyError
        except KeyError:
            look()
            if attempt:
                raise


def in_an_endless_loop(look):
    try:
        raise KeyError
    except KeyError:
        while True:
            {}[look()]


@pytest.mark.parametrize(
    ("program", "handled"),
    [
        *((each, False) for each in (in_finally, in_an_exit, in_a_generators_finally)),
        (before_raising_again, False),
        *((each, True) for each in (in_a_fallback, before_a_retry, in_an_endless_loop)),
    ],
)
def test_it_is_handled_unless_every_way_on_raises(program, handled):
    seen = set()
    with contextlib.suppress(KeyError):
        program(lambda: seen.add(is_handled(sys.exception())))
    assert seen == {handled}


class Touchy(RuntimeError):
    def __str__(self):
        pytest.fail("it ran the user's code")

    __repr__ = __reduce__ = __str__


def test_a_glimpse_runs_none_of_the_users_code():
    wrapped = RuntimeError("gloo/transport")
    wrapped.__cause__ = Touchy()
    errors = Touchy("retry", 3), ValueError("bad", Touchy()), wrapped, KeyError("shard")
    texts = [glimpse(error).message for error in errors]
    assert texts == ["retry, 3", "bad", "gloo/transport", "'shard'"]
