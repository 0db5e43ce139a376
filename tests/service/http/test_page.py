"""The status page, in a real browser."""

import contextlib
import http.server
import os
import re
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.harness import PATIENCE, TOKEN, Service, until, write_config

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

pytestmark = pytest.mark.xdist_group("service")

MARKUP = '</pre><img src=x onerror="document.title=1"><script>document.title=1</script>'
OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with playwright.sync_playwright() as driver:
        browser = driver.chromium.launch(executable_path=program, args=OFFLINE)
        yield browser
        browser.close()


def test_the_page_follows_a_start_and_a_failure_and_shows_markup_as_text(browser, tmp_path):
    (tmp_path / "token").write_text("letmein")
    gate = tmp_path / "gate"
    text = f'worker_args.gate = "{gate}"\nhttp.token_file = "token"\nrestart.max_restarts = 1'
    with Service(write_config(tmp_path, text), token="letmein") as service:
        page, asked, crashes = browser.new_page(), set(), []
        page.on("request", lambda request: asked.add(request.url))
        page.on("pageerror", lambda error: crashes.append(error))
        page.goto(service.url)
        for token in ("wrong", "letmein"):
            expect(page.locator("main")).to_be_hidden()
            page.get_by_label("Token").fill(token)
            page.get_by_role("button").click()
            if token == "wrong":
                expect(page.get_by_role("alert")).to_have_text("That token was refused.")

        rows = page.locator("#phases tbody tr")
        expect(rows.nth(1)).to_contain_text("loading <b>shard</b> 1 of 2")
        expect(rows.nth(0).locator(".done")).to_have_count(len(service.status()["phases"]))
        expect(rows.nth(1).locator(".running")).to_have_count(1)
        expect(page.locator("#state")).to_have_text("starting: worker")
        gate.touch()
        expect(page.locator("#state")).to_have_text("ready")

        service.call("crash", MARKUP)
        expect(page.locator("#failures pre")).to_contain_text(MARKUP)
        expect(page.locator("#facts")).to_contain_text("restarts: 1")
        assert page.locator("main img, main script, main b").count() == 0
        service.popen.kill()
        expect(page.locator("#state")).to_have_text("unreachable")
        page.close()
    paths = {url.partition("?")[0].removeprefix(service.url) for url in asked}
    assert paths == {"/", "/status", "/inspect"}
    assert crashes == []


@pytest.fixture
def page(browser, plain):
    """On the shared service, once it shows the ranks."""
    with browser.new_page() as page:
        page.goto(plain.url)
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.insert_text(f" {TOKEN} ")
        page.keyboard.press("Enter")
        expect(page.locator("#ranks tbody tr").nth(0)).to_contain_text("idle")
        yield page


@contextlib.contextmanager
def calling(service, name, *arguments, gate):
    """The call lasts until the block ends."""
    with ThreadPoolExecutor() as pool:
        result = pool.submit(service.results, name, *map(str, arguments))
        try:
            yield
        finally:
            gate.touch()
        result.result()


def lines_of(page):
    """Each line of the chart, as its points."""
    drawn = page.eval_on_selector_all(
        "#lines polyline", "all => all.map(l => l.getAttribute('points'))"
    )
    return [[tuple(map(float, point.split(","))) for point in line.split()] for line in drawn]


def test_the_page_shows_who_is_awaited_and_output_as_plain_text(page, plain, tmp_path):
    gate, row = tmp_path / "gate", page.locator("#ranks tbody tr").nth(1)
    with calling(plain, "late", gate, f"\x1b[1;31m{MARKUP}\x1b[0m\x1b[2K", gate=gate):
        expect(page.locator("#doing")).to_contain_text("In call 'late' for")
        expect(page.locator("#findings")).to_contain_text("for rank 1 in all_reduce")
        expect(row).to_contain_text("awaited")
        expect(row.locator("td").last).to_have_text(MARKUP)
        expect(page.locator("#stacks")).to_contain_text("in wait_for_file")
        assert page.locator("main img, main script").count() == 0
        assert "x1b" not in plain.http.get("/inspect").json()["text"]


def test_a_rank_that_hangs_is_named_in_place_of_an_earlier_straggler(page, plain, tmp_path):
    hang, gate = tmp_path / "hang", tmp_path / "gate"
    with calling(plain, "slow_and_then_hung", hang, gate, gate=gate):
        try:
            expect(page.locator("#doing")).to_contain_text("held back by rank 1")
            expect(page.locator("#ranks tbody tr").nth(1)).to_contain_text("straggler")
        finally:
            hang.touch()

        def inspection():
            found = plain.http.get("/inspect").json()
            return any(wait["seconds"] > 1 for wait in found["waits"]) and found

        assert until(inspection)["doing"].endswith("; waiting for rank 0")
        expect(page.locator("#doing")).to_contain_text("waiting for rank 0")
        expect(page.locator("#live")).not_to_contain_text("straggler")
        assert plain.status()["stragglers"] == {}


def test_an_idle_service_names_nobody(page, plain):
    until(lambda: plain.results("uneven", 10) and plain.status()["stragglers"])
    until(lambda: not plain.status()["stragglers"])
    expect(page.locator("#live")).not_to_contain_text("straggler")
    assert plain.http.get("/inspect").json()["stragglers"] == []


def test_a_selection_an_open_report_and_the_token_stay(page, plain, tmp_path):
    def crash(text):
        restarts = plain.status()["restarts"]
        plain.call("crash", text)
        expect(page.locator("#failures details").first).to_contain_text(text)
        plain.ready(restarts + 1)

    crash("the first")
    crash("the second")
    page.locator("#failures summary").first.click()
    crash("the third")
    assert [each.get_attribute("open") for each in page.locator("#failures details").all()[:3]] == [
        "",
        None,
        "",
    ]
    with calling(plain, "late", gate := tmp_path / "gate", gate=gate):
        expect(page.locator("#findings")).to_contain_text("for rank 1")
        page.locator("#doing").select_text()
        selected = page.evaluate("String(getSelection())")
        expect(page.locator("#findings")).not_to_have_text(page.inner_text("#findings"))
        assert page.evaluate("String(getSelection())") == selected != ""
    page.reload()
    expect(page.locator("#state")).to_have_text("ready")


def test_when_only_inspect_fails_a_message_says_so_and_the_chart_has_a_gap(page):
    until(lambda: page.wait_for_timeout(50) or any(map(len, lines_of(page))))
    page.route("**/inspect*", lambda route: route.fulfill(status=502, body="{}"))
    expect(page.locator("#live-problem")).to_contain_text("could not be inspected (status 502)")
    expect(page.locator("#ranks")).to_be_visible()
    for _ in range(3):
        page.wait_for_event("response", lambda reply: reply.status == 502)
    page.unroute("**/inspect*")
    expect(page.locator("#live-problem")).to_be_hidden()
    assert len(lines_of(page)) >= 4


def test_a_takeover_a_back_off_and_the_gap_that_they_leave_in_the_chart(browser, tmp_path):
    text = "restart = {standby = 1, max_restarts = 9, backoff = 600, max_backoff = 600}"
    text += f'\nworker_args.gate = "{(gate := tmp_path / "gate")}"'
    gate.touch()
    with Service(write_config(tmp_path, text)) as service, browser.new_page() as page:
        page.goto(service.url)
        outlook = page.locator("#outlook")
        expect(outlook).to_have_text("The next standby is ready.")
        service.results("uneven", 10)
        until(lambda: page.wait_for_timeout(50) or any(map(len, lines_of(page))))
        gate.unlink()  # The next standby can't finish its start.
        kill_a_rank(service.status())
        expect(outlook).to_contain_text("A standby took over at")
        expect(outlook).to_contain_text("The next standby is starting (worker).")
        status = service.status()
        assert status["last_takeover"]["group"] == status["group"]
        assert [each["state"] for each in status["standbys"]] == ["starting"]

        kill_a_rank(status)  # That standby takes over, and is the last to come without a back-off.
        expect(page.locator("#state")).to_have_text("starting: worker")
        kill_a_rank(service.status())
        expect(outlook).to_contain_text(re.compile(r"has failed\. The next starts in \d{3} s"))
        expect(page.locator("#state")).to_have_text("failed")
        expect(page.locator("#ranks tbody tr").nth(1)).to_contain_text("was stopped")
        found = service.http.get("/inspect").json()
        assert 0 < found["restart_in"] <= 600
        assert [(bool(row["pid"]), row["waited"]) for row in found["ranks"]] == [(True, None)] * 2
        assert all(8 <= y <= 100 for line in lines_of(page) for _, y in line)


def test_the_last_report_outlives_the_service_and_unrecorded_waits_say_so(browser, tmp_path):
    text = "restart.max_restarts = 0\n[group]\nworld_size = 2\nrecord = false"
    with Service(write_config(tmp_path, text)) as service, browser.new_page() as page:
        with page.expect_request("**/status?after=0"):
            page.goto(service.url)
        expect(page.locator("#state")).to_have_text("ready")
        expect(page.locator("#ranks tbody tr").nth(1)).to_contain_text("not recorded")
        expect(page.locator("figure")).to_be_hidden()
        assert service.status()["recorded"] is False
        assert "ranks 0-1 are not recorded" in service.http.get("/inspect").json()["text"]
        page.route("**/status", lambda route: None)  # As in a hidden tab, whose timers are slow.
        kill_a_rank(service.status())
        assert service.exit_status() == 1
        page.unroute("**/status")
        expect(page.locator("#state")).to_have_text("unreachable")
        expect(page.locator("#failures pre")).to_contain_text("was killed by SIGKILL")
        expect(page.locator("#failures pre")).to_be_visible()


def test_16_ranks_can_be_read_in_a_window_390_px_wide(browser, tmp_path):
    config = write_config(tmp_path, "[group]\nworld_size = 16")
    size = {"width": 390, "height": 800}
    with Service(config) as service, browser.new_page(viewport=size) as page:
        page.goto(service.url)
        service.ready()
        with calling(service, "late", gate := tmp_path / "gate", "word" * 60, gate=gate):
            expect(page.locator("#ranks tbody tr").nth(1)).to_contain_text("awaited")
            edges = "all => all.map(each => each.getBoundingClientRect().right)"
            assert max(page.eval_on_selector_all("main :is(td, p, li, svg)", edges)) <= 390
            rows = [row.bounding_box() for row in page.locator("#ranks tbody tr").all()]
            assert len(rows) == 16 and rows[0]["height"] < 120


def kill_a_rank(status):
    os.kill(status["ranks"][1]["pid"], signal.SIGKILL)


class Blank(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/html")
        self.end_headers()

    def log_message(self, *args):
        pass


def test_another_site_cannot_make_a_call(browser, plain):
    site = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Blank)
    threading.Thread(target=site.serve_forever, args=[0.01], daemon=True).start()
    with site, browser.new_page() as page:
        page.goto(f"http://127.0.0.1:{site.server_port}")
        site.shutdown()
        with page.expect_response(url := f"{plain.url}/call/answer") as reply:
            page.evaluate("url => fetch(url, {method: 'POST', mode: 'no-cors'})", url)
        assert reply.value.status == 403
