"""The code on the manual's pages about messages, the all-reduce and failover."""

import re

import pytest

from coordinator import GroupSpec
from tests.support import ROOT, run_caller


def blocks(page):
    return re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / f"{page}.md").read_text())


@pytest.mark.parametrize(
    ("page", "fragments"),
    [("messages", 1), ("all-reduce", 0), pytest.param("failover", 0, marks=pytest.mark.long)],
)
def test_a_pages_program_prints_what_its_comments_say(page, fragments):
    program, *rest = blocks(page)
    assert len(rest) == fragments, "each further block needs a test of its own"
    promised = re.findall(r"print\(.*\)  # (.*)", program)
    assert promised
    assert run_caller(program) == ("".join(f"{line}\n" for line in promised), "")


async def test_the_retry_on_the_messages_page_holds_up_the_drain(start_group):
    script = {"__name__": "__main__"}
    exec(f"import threading\n{blocks('messages')[1]}", script)

    class Worker:
        retry_later = script["retry_later"]

        def __init__(self, ctx):
            self.ctx, self.done = ctx, []

        def run(self, job):
            self.done.append(job)

    group = await start_group(GroupSpec(2, process_group="none"), worker=Worker)
    await group.call("retry_later", "job")
    await group.drain()
    assert await group.call(lambda ctx: ctx.worker.done) == [["job", "job"], []]
