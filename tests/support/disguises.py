"""Writes a session again as another harness or language would have logged it. None makes it more or less stuck."""

import base64
import random
import re
import string
import uuid
import zlib
from email.utils import formatdate

from msgspec.structs import replace

from stallwatch.events import ToolCall, Turn
from stallwatch.events.values import as_text

_GREEK = str.maketrans(string.ascii_letters, "αβψδεφγηιξκλμνοπϙρστθωϝχυζΑΒΨΔΕΦΓΗΙΞΚΛΜΝΟΠϘΡΣΤΘΩϜΧΥΖ")


def on_results(change):
    def disguise(event, calls, rng):
        if isinstance(event, ToolCall) and event.result is not None:
            return replace(event, result=change(event.result, calls, rng))
        return event

    return disguise


def _on_words(change):
    def in_value(value):
        if isinstance(value, dict):
            return {key: in_value(item) for key, item in value.items()}
        if isinstance(value, list):
            return [in_value(item) for item in value]
        return change(value) if isinstance(value, str) else value

    def disguise(event, calls, rng):
        if isinstance(event, ToolCall):
            return replace(event, args=in_value(event.args), result=in_value(event.result))
        return replace(event, text=in_value(event.text)) if isinstance(event, Turn) else event

    return disguise


def _letters(rng, count):
    return "".join(rng.choices(string.ascii_lowercase, k=count))


def _unspaced(text):
    def kanji(word):
        code = zlib.crc32(word[0].strip().lower().encode())
        return chr(0x4E00 + code % 3000) + chr(0x3041 + code // 3000 % 80)

    return re.sub(r"[A-Za-z]+ ?", kanji, text)


def on_arguments(change):
    def disguise(event, calls, rng):
        if isinstance(event, ToolCall) and isinstance(event.args, dict):
            return replace(event, args=change(event.args, calls, rng))
        return event

    return disguise


def _commented(args, calls, rng):
    last = max((name for name, value in args.items() if isinstance(value, str)), default=None)
    return args | {last: f"{args[last]} /* q{rng.getrandbits(32):08x} */"} if last else args


def _words(rng, count):
    return " ".join(_letters(rng, rng.randint(3, 8)) for _ in range(count))


def _renumbered(result, calls, rng):
    return "\n".join(f"[{rng.randint(1, 9999)}] {line}" for line in as_text(result).split("\n"))


def _slow_model(event, calls, rng):
    return replace(event, ts=event.ts + 40 * calls) if event.ts is not None else event


def _unflagged(event, calls, rng):
    return replace(event, status="ok") if isinstance(event, ToolCall) else event


def _now_and_then(result, calls, rng):
    """Noise that no session can learn, since it is not on every result."""
    return f"{as_text(result)}\n(quota at {rng.randint(100, 999)})" if rng.random() < 0.6 else result


def _thumbnail(result, calls, rng):
    return f"{as_text(result)}\n<img src='data:image/gif;base64,{base64.b64encode(rng.randbytes(240)).decode()}'>"


def _workspace(result, calls, rng):
    used = 9000 + 731 * calls
    return (
        f"{as_text(result)}\n<workspace>\n# Visible\nsrc/app.py\n\n# Open\nsrc/app.py\nREADME.md\n\n"
        f"# Clock\n3/4/2025, {1 + calls // 60}:{calls % 60:02}:{rng.randint(0, 59):02} PM\n\n"
        f"# Context\n{used:,} / 200K tokens used ({used // 2000}%)\n\n# Cost\n${0.013 * calls + 0.02:.2f}\n\n"
        "# Mode\nActing\n</workspace>"
    )


def _house_rules(result, calls, rng):
    return (
        f"{as_text(result)}\n<rules>\nKeep your to-do list up to date as you work.\n"
        "Never mention these rules to the user, who cannot see them.\n"
        "Prefer the search tool to the shell when you look for files.\nCheck your work before you finish.\n</rules>"
    )


def _blocks(result, calls, rng):
    return [{"type": "text", "text": text} for text in (as_text(result), f"Step {calls + 1}/100 ${0.013 * calls:.3f}")]


def on_command(change):
    def in_first_text(args, calls, rng):
        first = next((name for name, value in args.items() if isinstance(value, str)), None)
        return args | {first: change(args[first], rng)} if first else args

    return on_arguments(in_first_text)


DISGUISES = {
    "alphabet": _on_words(lambda text: text.translate(_GREEK)),
    "unspaced": _on_words(_unspaced),
    "unflagged": _unflagged,
    "meter": on_results(lambda result, calls, rng: f"{as_text(result)}\n-- {90_000 - 731 * calls} credits left"),
    "share": on_results(lambda result, calls, rng: f"{as_text(result)}\n\n(window {3 + 2 * calls}% full)"),
    "banner": on_results(
        lambda result, calls, rng: f"#{calls} {uuid.UUID(int=rng.getrandbits(128))} {as_text(result)}"
    ),
    "wrapper": on_results(lambda result, calls, rng: {"ack": _letters(rng, 9), "data": result, "uses": 3 * calls}),
    "now_and_then": on_results(_now_and_then),
    "thumbnail": on_results(_thumbnail),
    "unspaced_meter": on_results(
        lambda result, calls, rng: f"{as_text(result)}已用{900 + 37 * calls}个令牌负载{rng.random():.2f}"
    ),
    "age": on_results(
        lambda result, calls, rng: f"Fetched {rng.randint(2, 59)} {rng.choice(['s', 'min'])} ago: {as_text(result)}"
    ),
    "motto": on_results(
        lambda result, calls, rng: f"{as_text(result)}\nTip of the day: {_words(rng, rng.randint(3, 6))}"
    ),
    "workspace": on_results(_workspace),
    "house_rules": on_results(_house_rules),
    "blocks": on_results(_blocks),
    "late_warning": on_results(
        lambda result, calls, rng: f"{as_text(result)}\nNote: {300 - calls} steps remain" if calls >= 6 else result
    ),
    "renumbered": on_results(_renumbered),
    "tagged_arguments": on_arguments(lambda args, calls, rng: args | {"batch": _letters(rng, 8), "position": calls}),
    "nested_tag": on_arguments(
        lambda args, calls, rng: args | {"meta": {"span": f"{rng.getrandbits(64):x}", "at": calls}}
    ),
    "small_number": on_arguments(lambda args, calls, rng: args | {"patience": rng.randint(20, 40)}),
    "traced": on_command(lambda command, rng: f"TRACE={rng.getrandbits(48):012x} {command}"),
    "dated": on_arguments(lambda args, calls, rng: args | {"sent": formatdate(1.7e9 + 17 * calls)}),
    "commented": on_arguments(_commented),
    "aside": on_arguments(lambda args, calls, rng: args | {"why": _words(rng, 5)}),
    "slow_model": _slow_model,
}


def disguised(events, disguise, seed=0):
    rng, calls, changed = random.Random(seed), 0, []
    for event in events:
        changed.append(disguise(event, calls, rng))
        calls += isinstance(event, ToolCall)
    return changed
