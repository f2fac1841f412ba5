"""The dashboard in Chromium, against a real `serve`. Every test also watches for outside requests and violations."""

import json
import shutil
import subprocess
import time
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from stallwatch.events import Budget
from tests.support.browser import watched_page
from tests.support.commands import eventually
from tests.support.pager import Pager
from tests.support.script import Script
from tests.support.serve import Serve
from tests.support.shared import missing_program

pytestmark = pytest.mark.browser

MARKUP = """"'></pre></title><script>alert(1)</script><img src=x onerror=alert(2)><a href=//x.test>{{ 7*7 }}&amp;"""
TIMES = "\N{MULTIPLICATION SIGN}"
PHONE = {"width": 360, "height": 740}


@pytest.fixture(scope="module")
def pager():
    with Pager() as running:
        yield running


@pytest.fixture(scope="module")
def server(tmp_path_factory, pager):
    config = f'[[destinations]]\ntype = "webhook"\nname = "on-call"\nurl = "{pager.url}"\n'
    with Serve(tmp_path_factory.mktemp("serve"), config=config) as running:
        yield running


@pytest.fixture
def page(chromium, server):
    with watched_page(chromium, server.url) as opened:
        yield opened


def begin(session_id, task_type="refund", **start):
    return Script(session_id, task_type, at=time.time() - 30_000, **start).user("Refund order 7")


def repeat(script, tool, times=14):
    for _ in range(times):
        script.step(tool, {"order": 7}, f"{tool} is unavailable", status="error")
    return script


def send_loop(server, session_id, tool):
    server.send(repeat(begin(session_id), tool).events)
    eventually(lambda: control(server, session_id)["control"] == "paused")


def control(server, session_id):
    return server.get(f"/v1/sessions/{quote(session_id, safe='')}/control")


def refresh(page):
    """Have the page update itself now, as it does when its tab is shown again."""
    with page.expect_request_finished():
        page.evaluate("document.dispatchEvent(new Event('visibilitychange'))")


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def confirm(page, name):
    button(page.get_by_role("dialog"), name).click()
    expect(page.get_by_role("dialog")).to_be_hidden()


def incident(page, tool):
    return page.locator(".incident", has_text=tool)


def test_an_operator_resumes_a_paused_session_with_a_note_and_more_budget(page, server):
    server.send(repeat(begin("to-resume", budget=Budget(turns=40)), "charge").events)
    page.goto("/")
    page.locator("#stuck").get_by_role("link", name="to-resume").click()
    page.wait_for_url("**/to-resume")
    expect(page.locator("#state")).to_have_text("Paused")
    expect(page.locator("#budget")).to_contain_text("14 of 40")
    button(page, "Resume").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Note for the model").fill("Use the other gateway")
    refresh(page)
    dialog.get_by_text("Add to the budget").click()
    dialog.get_by_label("Turns").fill("10")
    dialog.get_by_label("Your name").fill("Ana")
    confirm(page, "Resume")
    state = control(server, "to-resume")
    assert state["control"] == "running"
    assert (state["decision"]["by"], state["decision"]["note"]) == ("Ana", "Use the other gateway")
    assert state["decision"]["extra_budget"] == {"turns": 10}
    expect(page.locator("#state")).to_have_text("Running")
    expect(page.locator("#budget")).to_contain_text("14 of 50")
    expect(page.locator("#transcript")).to_contain_text("Resumed by Ana")


def test_a_failed_decision_keeps_its_dialog_and_note(page, server):
    send_loop(server, "unreachable", "ping")
    page.goto("/sessions/unreachable")
    button(page, "Stop").click()
    dialog = page.get_by_role("dialog")
    dialog.get_by_label("Reason").fill("A long explanation")
    page.context.set_offline(True)
    button(dialog, "Stop").click()
    expect(dialog.get_by_role("alert")).to_have_text("The server cannot be reached.")
    expect(page.locator("#live")).to_have_text("Not updating")
    page.context.set_offline(False)
    confirm(page, "Stop")
    assert control(server, "unreachable")["decision"]["note"] == "A long explanation"
    expect(page.locator("#live")).to_have_text("Live")


def test_an_outage_is_one_incident_to_acknowledge_silence_and_stop(page, server):
    for number in range(3):
        send_loop(server, f"outage-{number}", "payments")
    page.goto("/incidents")
    card = incident(page, "payments")
    expect(card).to_contain_text("3 sessions in this loop")
    expect(card).to_contain_text("Delivered to on-call")
    card.focus()
    page.keyboard.press("a")
    expect(card).to_contain_text("Acknowledged by operator")
    expect(card).to_be_focused()

    button(card, "Silence").click()
    confirm(page, "Silence")
    expect(card).to_contain_text("Silenced")
    (silence,) = server.get("/v1/silences")["silences"]
    assert silence["match"]["signature"] == server.alerts("session_id=outage-0")[0]["evidence"]["signature"]
    button(page.locator("#silences"), "Remove").click()
    expect(page.locator("#silences")).to_be_hidden()

    card.locator("summary").click()
    button(card.get_by_role("row", name="outage-1"), "Not a loop").click()
    confirm(page, "Mark as wrong")
    expect(card).to_contain_text("2 still waiting")
    button(card, "Stop all").click()
    confirm(page, "Stop")
    expect(card).to_be_hidden()
    assert [control(server, f"outage-{n}")["control"] for n in range(3)] == ["stopped", "running", "stopped"]


def test_a_p1_comes_before_a_newer_p2_and_a_refused_page_is_shown(page, server, pager):
    pager.status = 400
    send_loop(server, "unheard", "lookup")
    page.goto("/incidents")
    expect(incident(page, "lookup")).to_contain_text("on-call refused it")
    pager.status = 200
    server.send(begin("spent").step("read", {}, "half").end("budget_exhausted", "Half of the rows").events)
    server.send(begin("hung").step("read", {}, "half").wait(2000).step("write", {}, "done").events)
    page.reload()
    severities = page.locator(".incident .top .pill:first-child").all_inner_texts()
    assert severities == sorted(severities)
    assert {"P1", "P2"} <= set(severities)
    page.goto("/health")
    expect(page.locator("#failed-deliveries")).to_contain_text("400")


def test_a_transcript_full_of_markup_stays_text_on_every_page(page, server):
    script = begin(MARKUP, MARKUP, labels={MARKUP: MARKUP}).user(MARKUP)
    for number in range(6):
        script.step(MARKUP, {MARKUP: f"{MARKUP} {number % 2}"}, MARKUP * 9, text=MARKUP, agent=MARKUP, status="error")
    server.send(script.events)
    server.request("POST", "/v1/events", MARKUP)
    name = quote(MARKUP, safe="")
    eventually(lambda: control(server, MARKUP)["control"] == "paused")
    server.post(f"/v1/alerts/{server.alerts(f'session_id={name}')[0]['alert_id']}/ack", {"by": MARKUP, "note": MARKUP})
    paths = [f"/?task_type={name}&label=a={name}", "/incidents", "/health", "/task-types", f"/task-types/{name}"]
    for path in [*paths, f"/sessions?tool={name}", f"/sessions/x{name}", f"/sessions/{name}"]:
        page.goto(path)
        expect(page.locator("main")).to_contain_text(MARKUP[:30])
        assert page.locator("main :is(script, img, [href*='//x.test'])").count() == 0
    page.locator(".fold summary").click()
    button(page, "Show in full").first.click()
    expect(page.locator(".fold .step").first).to_contain_text(MARKUP)
    expect(page.locator("#step-3")).to_contain_text(MARKUP * 9)
    # A live refresh can replace the mark under the pointer.
    eventually(lambda: page.locator(".strip .mark").nth(2).hover() or MARKUP in page.locator("#tooltip").text_content())
    button(page, "Resume").click()
    expect(page.get_by_role("dialog")).to_contain_text(MARKUP)
    assert page.locator("body :is(script, img)").count() == 2  # Our own script and logo.


def test_the_policy_stops_inline_code_even_if_some_got_in(page):
    page.goto("/health")
    page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.ran = 1'}))")
    assert page.evaluate("window.ran") is None
    eventually(lambda: page.title() and page.faults)
    assert "Content Security Policy" in page.faults.pop()


def test_sessions_with_awkward_ids_open_and_resume(page, server):
    awkward = ["a/b/../c", "50%25 ?x=1&y#z", "{id} 'q' \\", "会話 🙂", "two\nlines", "-", "é" * 500]
    for number, session_id in enumerate([*awkward, ".."]):
        server.send(repeat(begin(session_id, "awkward"), f"tool_{'abcdefgh'[number]}", 5).events)
    page.goto("/sessions?task_type=awkward")
    opened = []
    for href in page.locator(".session-link").evaluate_all("links => links.map(link => link.href)"):
        page.goto(href)
        opened.append(page.locator("h1").text_content())
        if opened[-1] != "..":
            button(page, "Resume").click()
            confirm(page, "Resume")
            assert control(server, opened[-1])["control"] == "running"
    assert sorted(opened) == sorted([*awkward, ".."])
    page.goto("/incidents")
    button(incident(page, "tool_h"), "Resume").click()
    confirm(page, "Resume")
    assert control(server, "..")["control"] == "running"


def test_a_5000_step_session_opens_at_its_loop_and_loads_the_rest_on_demand(page, server):
    script = begin("long")
    for number in range(2, 4001):
        script.step("read", {"row": number}, f"row {number} belongs to customer {number * 7919}")
    server.send(repeat(script, "export", 1000).end("error").events)
    page.goto("/sessions/long")
    expect(page.locator("#step-4001")).to_be_in_viewport()
    expect(page.locator(".fold summary")).to_contain_text(f"{TIMES} 1,000")
    assert page.locator(".step").count() < 60
    expect(page.locator("[data-unfinished]")).to_be_hidden()

    page.locator(".fold summary").click()
    button(page, "959 more repeats").click()
    expect(page.locator("#step-4081")).to_be_attached()
    button(page, "3,985 earlier steps").click()
    expect(page.locator("#step-3946")).to_be_attached()
    expect(page.locator("#step-3986")).to_be_in_viewport()
    page.locator(".strip .mark").first.click()
    page.wait_for_url("**step=1")
    expect(page.locator("#step-1")).to_be_in_viewport()
    button(page, "4,960 later steps").click()
    expect(page.locator("#step-41")).to_be_focused()


def test_updates_come_by_themselves_and_keep_what_was_unfolded(page, server):
    script = repeat(begin("growing"), "poll")
    server.send(script.events)
    page.goto("/sessions/growing")
    summary = page.locator(".fold summary")
    expect(summary).to_contain_text(f"{TIMES} 14")
    expect(page.locator("#step-15")).to_be_hidden()
    summary.press("Enter")
    expect(page.locator("#step-15")).to_be_visible()
    page.evaluate("scrollTo(0, 300)")
    server.send(repeat(script, "poll", 2).events)
    expect(summary).to_contain_text(f"{TIMES} 16")
    expect(page.locator("#step-17")).to_be_visible()
    expect(summary).to_be_focused()
    assert page.evaluate("scrollY") == 300


def test_filters_live_in_the_address_and_charts_answer_the_keyboard(page, server):
    server.send(begin("labelled", labels={"model": "m=1 & co"}).step("read", {}, "ok").end().events)
    page.goto(f"/?label={quote('model=m=1 & co')}")
    page.get_by_label("Task type").select_option("refund")
    page.wait_for_url("**task_type=refund*")
    page.get_by_role("link", name="24h").click()
    page.wait_for_url("**since=24h*")
    expect(page.locator("#metrics")).to_contain_text("0 of 1 sessions")
    chart = page.get_by_role("group", name="Loop trigger rate")
    chart.press("Home")
    expect(page.locator("#tooltip")).to_contain_text("No data")
    for _ in range(chart.locator(".mark").evaluate_all("marks => marks.findIndex(mark => mark.matches('a'))")):
        chart.press("ArrowRight")
    expect(page.locator("#tooltip")).to_contain_text("0% · 0 of 1 sessions")
    chart.press("Enter")
    page.wait_for_url("**/sessions?*")
    expect(page.locator(".session-link")).to_have_text(["labelled"])
    page.keyboard.press("j")
    expect(page.locator(".session-link")).to_be_focused()
    page.keyboard.type("gh")
    expect(page.locator("h1")).to_have_text("Health")


def test_the_theme_follows_the_system_until_it_is_switched(page):
    def brightness():
        return page.evaluate("Number(getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0])")

    page.emulate_media(color_scheme="dark")
    page.goto("/health")
    assert brightness() < 40
    button(page, "Switch between light and dark").click()
    page.reload()
    assert brightness() > 200


def test_no_page_is_wider_than_a_phone(page, server):
    wide = "w" * 300
    script = begin(wide, wide, labels={wide: wide})
    server.send(repeat(script.user(wide), wide).events)
    send_loop(server, f"{wide}2", wide)
    page.set_viewport_size(PHONE)
    lists = ("/", "/incidents", "/sessions", "/task-types", "/report", "/health")
    for path in (*lists, f"/sessions/{wide}", f"/task-types/{wide}"):
        page.goto(path)
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["width"], path


def test_signing_in_and_sending_the_first_event_as_the_page_says(chromium, tmp_path):
    if not shutil.which("curl"):
        missing_program("curl is not on PATH")
    tokens = {"STALLWATCH_OPERATOR_TOKEN": "operator-secret", "STALLWATCH_INGEST_TOKEN": "ingest-secret"}
    with Serve(tmp_path, env=tokens) as server, watched_page(chromium, server.url) as page:
        page.goto("/?since=24h")
        page.get_by_label("Operator token").fill("ingest-secret")
        button(page, "Sign in").click()
        expect(page.get_by_role("alert")).to_contain_text("not an operator token")
        page.get_by_label("Operator token").fill("operator-secret")
        button(page, "Sign in").click()
        page.wait_for_url(f"{server.url}/?since=24h")

        command = page.locator(".snippet pre").first.text_content()
        environment = server.env | {"STALLWATCH_TOKEN": "ingest-secret", "no_proxy": "127.0.0.1"}
        sent = subprocess.run(["sh", "-c", command], env=environment, capture_output=True, check=True)
        assert json.loads(sent.stdout)["accepted"] == 1
        refresh(page)
        expect(page.locator("h1")).to_have_text("Fleet")

        button(page, "Sign out").click()
        page.wait_for_url("**/sign-in")
        page.goto("/sessions/hello")
        expect(page.locator("h1")).to_have_text("Sign in")
        for elsewhere in ("//x.test", "/\\x.test", "https://x.test", "/\t/x.test"):
            reply = server.request("POST", f"/sign-in?next={quote(elsewhere)}", "token=operator-secret")
            assert reply.headers["Location"] == "/"
