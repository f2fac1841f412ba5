"""Disguises that took no part in the design of any rule. One that is studied moves to `disguises.py`."""

import uuid

from stallwatch.events.values import as_text
from tests.support.disguises import on_arguments, on_command, on_results


def _framed(before, after):
    return on_results(lambda result, calls, rng: f"{before(calls, rng)}{as_text(result)}{after(calls, rng)}")


def _under(after):
    return _framed(lambda calls, rng: "", after)


def _element(result, calls, rng):
    text = as_text(result)
    return (
        f'<result seq="{calls}" bytes="{len(text) + rng.randint(0, 40)}">\n{text}\n</result>\n'
        f'<usage in="{2000 + calls * 613}" out="{rng.randint(20, 400)}"/>'
    )


def _plan(calls, rng):
    explored, acted = ("x" if calls > at else " " for at in (3, 9))
    items = f"[x] understand the task\n[{explored}] explore\n[{acted}] act\n[ ] verify"
    return f"\n\nYour plan:\n{items}\nTurn {calls + 1} of 50"


def _response(result, calls, rng):
    headers = {"etag": f"W/{rng.getrandbits(40):x}", "x-ratelimit-remaining": str(5000 - calls), "server": "edge"}
    return {"status": 200, "headers": headers, "body": as_text(result)}


def _crlf(result, calls, rng):
    return f"{as_text(result)}\n(rc=0, {rng.randint(1, 4000)} bytes read)".replace("\n", "\r\n")


def _spend(calls, rng):
    row = f"| {calls + 1} | {1500 * calls + rng.randint(0, 900)} | {0.02 * calls:.2f} |"
    return f"\n\n| step | tokens | spend |\n|---|---|---|\n{row}"


def _front_matter(calls, rng):
    return f"---\ntool_call: {calls + 1}\nsandbox: sb-{rng.getrandbits(20):05x}\nload: {rng.random():.2f}\n---\n"


def _picked_up(calls, rng):
    return f"INFO worker-{rng.randint(1, 6)} picked up job {4400 + calls}\nDEBUG pool size {rng.randint(3, 30)}\n"


def _region(calls, rng):
    return f"\nregion {rng.choice(['eu-west', 'us-east', 'ap-south'])}, cache {rng.choice(['hit', 'miss'])}"


def _headers(args, calls, rng):
    return args | {"headers": {"X-Trace": str(uuid.UUID(int=rng.getrandbits(128))), "Accept": "any"}}


HELD_OUT_DISGUISES = {
    "front_matter": _framed(_front_matter, lambda calls, rng: ""),
    "element": on_results(_element),
    "log_lines": _framed(_picked_up, lambda calls, rng: f"\nINFO job {4400 + calls} released"),
    "spend_table": _under(_spend),
    "shell_prompt": _under(lambda calls, rng: f"\nuser@box:~ [{calls + 500}] ({rng.randint(1, 99)}% battery)$"),
    "chinese_frame": _framed(
        lambda calls, rng: f"【系统】第{calls + 1}步\n",
        lambda calls, rng: f"\n【剩余额度】{50000 - calls * 321}\n【提示】请继续完成任务。不要停止。",
    ),
    "plan": _under(_plan),
    "http_response": on_results(_response),
    "every_fifth": _under(
        lambda calls, rng: f"\n\nReminder: you have used {calls} of your 100 steps." * (calls % 5 == 4)
    ),
    "crlf": on_results(_crlf),
    "fenced": _framed(
        lambda calls, rng: f"Observation {calls + 1}:\n```\n",
        lambda calls, rng: (
            f"\n```\nYou have {60 - calls} actions left. Think step by step and then choose your next action."
        ),
    ),
    "region": _under(_region),
    "headers": on_arguments(_headers),
    "deadline": on_arguments(
        lambda args, calls, rng: args | {"deadline": f"2026-01-05T10:{calls % 60:02}:{rng.randint(0, 59):02}Z"}
    ),
    "step_label": on_arguments(lambda args, calls, rng: args | {"label": f"step {calls + 1} of the run"}),
    "end_marker": on_command(lambda command, rng: f"{command}; echo __END_{rng.getrandbits(32):08x}__"),
}
