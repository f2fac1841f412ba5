"""The same invented run in every file format: a request, some calls, and an answer."""

import json
from datetime import UTC, datetime

from stallwatch.events import SessionEnd, SessionStart, ToolCall, Turn
from stallwatch.readers import ReadReport, find_files, read_files
from tests.support.script import MONDAY, Script
from tests.support.spans import Run, otlp_json

TASK = "Find out why the nightly export fails – it’s urgent"  # noqa: RUF001
ANSWER = "The disk is full."
STEPS = [("df -h", "/dev/sda1 100%"), ("du -s /var", "91G /var\u2028mostly logs")]


def read(*paths, **options):
    report = ReadReport()
    return list(read_files(find_files(paths), report, **options)), report


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records).encode()


def save(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(jsonl(records))
    return path


def events_of(folder, records, name="run.jsonl"):
    events, report = read(save(folder / name, records))
    assert (report.dead_letters, report.skipped, report.failed) == ([], [], [])
    return events


def outline(events):
    """Such as `start user assistant bash end:completed`."""

    def word(event):
        if isinstance(event, SessionStart | SessionEnd):
            return f"end:{event.outcome}" if isinstance(event, SessionEnd) else "start"
        return event.role if isinstance(event, Turn) else event.tool

    return " ".join(map(word, events))


def calls(events):
    return [event for event in events if isinstance(event, ToolCall)]


def responses(events):
    return [event for event in events if isinstance(event, Turn) and event.role == "assistant"]


def at(seconds):
    return datetime.fromtimestamp(MONDAY + seconds, UTC).isoformat()


def own_events(steps):
    script = Script().user(TASK)
    for command, output in steps:
        script.step("bash", {"command": command}, output)
    return [json.loads(line) for line in script.say(ANSWER).end().jsonl().split(b"\n")[:-1]]


def chat_call(call_id, name, arguments):
    request = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": None, "tool_calls": [request]}


def openai_chat(steps):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TASK}]
    for n, (command, output) in enumerate(steps):
        messages += [chat_call(f"c{n}", "bash", {"command": command})]
        messages += [{"role": "tool", "tool_call_id": f"c{n}", "content": output}]
    return [{"model": "m", "messages": [*messages, {"role": "assistant", "content": ANSWER}]}]


def response_items(steps):
    items = [{"type": "message", "role": "user", "content": [{"type": "input_text", "text": TASK}]}]
    for n, (command, output) in enumerate(steps):
        arguments = json.dumps({"command": command})
        items += [
            {"type": "reasoning", "id": f"rs{n}", "summary": []},
            {"type": "function_call", "id": f"fc{n}", "call_id": f"c{n}", "name": "bash", "arguments": arguments},
            {"type": "function_call_output", "call_id": f"c{n}", "output": output},
        ]
    return [*items, {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": ANSWER}]}]


def openai_responses(steps):
    return [{"model": "m", "input": response_items(steps)}]


def tool_use(call_id, name="bash", **arguments):
    return {"type": "tool_use", "id": call_id, "name": name, "input": arguments}


def tool_result(call_id, content, **fields):
    return {"type": "tool_result", "tool_use_id": call_id, "content": content, **fields}


def anthropic(steps):
    messages = [{"role": "user", "content": TASK}]
    for n, (command, output) in enumerate(steps):
        messages += [
            {"role": "assistant", "content": [tool_use(f"c{n}", command=command)]},
            {"role": "user", "content": [tool_result(f"c{n}", [{"type": "text", "text": output}])]},
        ]
    return [{"messages": [*messages, {"role": "assistant", "content": [{"type": "text", "text": ANSWER}]}]}]


def claude_line(second, role, content, message=None, **fields):
    line = {"type": role, "sessionId": "s1", "uuid": f"u{second}", "timestamp": at(second), "isSidechain": False}
    return {**line, "message": {"role": role, "content": content, **(message or {})}, **fields}


def claude_code(steps):
    messages = anthropic(steps)[0]["messages"]
    return [claude_line(n, said["role"], said["content"], {"id": f"m{n}"}) for n, said in enumerate(messages)]


def codex_line(second, kind, **payload):
    return {"timestamp": at(second), "type": kind, "payload": payload}


def codex(steps):
    items = [codex_line(n + 1, "response_item", **item) for n, item in enumerate(response_items(steps))]
    return [codex_line(0, "session_meta", id="s1"), *items]


def swe_agent(steps):
    trajectory = [{"action": command, "observation": output, "thought": ""} for command, output in steps]
    history = [{"role": "user", "content": TASK, "agent": "main"}]
    return [{"trajectory": trajectory, "history": history, "info": {"exit_status": "submitted"}}]


def mini_swe_agent(steps):
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": TASK}]
    for command, output in steps:
        messages += [
            {"role": "assistant", "content": f"```bash\n{command}\n```"},
            {"role": "user", "content": f"<returncode>0</returncode>\n<output>\n{output}</output>"},
        ]
    return [{"trajectory_format": "mini-swe-agent-1", "messages": messages, "info": {"exit_status": "Submitted"}}]


def openhands(steps):
    events = [{"source": "user", "action": "message", "args": {"content": TASK}}]
    for command, output in steps:
        events += [
            {"source": "agent", "action": "run", "args": {"command": command, "thought": ""}},
            {"source": "agent", "observation": "run", "cause": len(events), "content": output, "extras": {}},
        ]
    events.append({"source": "agent", "action": "message", "args": {"content": ANSWER}})
    return [{"id": n, "timestamp": at(n), **event} for n, event in enumerate(events)]


def openhands_sdk(steps):
    def message(source, text):
        return {"kind": "MessageEvent", "source": source, "llm_message": {"role": "user", "content": [_text(text)]}}

    events = [message("user", TASK)]
    for n, (command, output) in enumerate(steps):
        call = {"tool_name": "bash", "tool_call_id": f"c{n}"}
        action = {"action": {"command": command, "kind": "TerminalAction"}, "llm_response_id": f"r{n}", "thought": []}
        events += [
            {"kind": "ActionEvent", "source": "agent", **call, **action},
            {"kind": "ObservationEvent", "source": "environment", **call, "observation": {"content": [_text(output)]}},
        ]
    events.append(message("agent", ANSWER))
    return [{"id": f"e{n}", "timestamp": at(n), **event} for n, event in enumerate(events)]


def atif(steps):
    entries = [{"source": "user", "message": TASK}]
    for n, (command, output) in enumerate(steps):
        call = {"tool_call_id": f"c{n}", "function_name": "bash", "arguments": {"command": command}}
        results = [{"source_call_id": f"c{n}", "content": output}]
        entries.append({"source": "agent", "message": "", "tool_calls": [call], "observation": {"results": results}})
    entries.append({"source": "agent", "message": ANSWER})
    numbered = [{"step_id": n + 1, **entry} for n, entry in enumerate(entries)]
    return [{"schema_version": "ATIF-v1.7", "session_id": "s1", "agent": {"name": "a"}, "steps": numbered}]


def otel(steps):
    run = Run()
    for command, output in steps:
        run.chat(prompt=TASK, calls=["bash"]).tool("bash", {"command": command}, output)
    return [otlp_json([span]) for span in run.chat(ANSWER).root().spans]


def langfuse(steps):
    asks = {"role": "assistant", "tool_calls": chat_call(None, "bash", {})["tool_calls"]}
    rows = []
    for command, output in steps:
        rows += [
            {"type": "GENERATION", "input": [{"role": "user", "content": TASK}], "output": asks},
            {"type": "TOOL", "name": "bash", "input": {"command": command}, "output": output},
        ]
    rows.append({"type": "GENERATION", "output": ANSWER})
    rows = [{"startTime": at(2 * n), "endTime": at(2 * n + 1), **row} for n, row in enumerate(rows)]
    rows = [{"id": f"o{n}", "traceId": "t1", "parentObservationId": "root", **row} for n, row in enumerate(rows)]
    root = {"id": "root", "traceId": "t1", "type": "AGENT", "startTime": at(0), "endTime": at(2 * len(rows))}
    return [{"trace": {"id": "t1", "name": "export-doctor", "sessionId": "s1"}, "observations": [root, *rows[::-1]]}]


def _text(text):
    return {"type": "text", "text": text}


# Each writer with the name of the format that should read it.
FORMATS = {
    own_events: "events",
    openai_chat: "messages",
    openai_responses: "messages",
    anthropic: "messages",
    claude_code: "claude-code",
    codex: "codex",
    swe_agent: "swe-agent",
    mini_swe_agent: "mini-swe-agent",
    openhands: "openhands",
    openhands_sdk: "openhands",
    atif: "atif",
    otel: "otel",
    langfuse: "langfuse",
}
