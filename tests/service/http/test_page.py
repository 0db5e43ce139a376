"""The status page, in a real browser."""

import http.server
import shutil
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
    assert asked == {f"{service.url}/{path}" for path in ("", "status", "inspect?evidence=0")}
    assert crashes == []


def test_the_page_shows_who_is_awaited_and_who_straggles(browser, plain, tmp_path):
    with browser.new_page() as page, ThreadPoolExecutor() as pool:
        gate = tmp_path / "gate"
        page.goto(plain.url)
        page.get_by_label("Token").fill(TOKEN)
        page.get_by_role("button").click()
        rows = page.locator("#ranks tbody tr")
        expect(rows.nth(0)).to_contain_text("idle")
        result = pool.submit(plain.results, "late", str(gate), MARKUP)
        try:
            expect(page.locator("#doing")).to_contain_text("In call 'late' for")
            expect(page.locator("#findings")).to_contain_text("for rank 1 in all_reduce")
            expect(rows.nth(1)).to_contain_text("awaited")
            expect(rows.nth(1)).to_contain_text(MARKUP)
            expect(page.locator("#stacks")).to_contain_text("in wait_for_file")
            assert page.locator("main img, main script").count() == 0
        finally:
            gate.touch()
        result.result()

        until(lambda: plain.results("uneven", 10) and plain.status()["stragglers"])
        expect(rows.nth(1)).to_contain_text("straggler")
        expect(page.locator("#lines polyline")).to_have_count(2)
        assert len(page.locator("#lines .late").get_attribute("points").split()) > 1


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
