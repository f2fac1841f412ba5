"""How each public source records and grades its runs. No label looks at what the agent did, only at how it ended."""

import csv
import io
import json
import re
import string
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise, takewhile, zip_longest
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from benchmarks.detection.public_clones import Clone, Graded, add_call, begin, read_as, sibling
from stallwatch.events import UNKNOWN, Event
from stallwatch.readers.loose import Json, as_object, as_objects, dig
from stallwatch.readers.messages import Call, ResponseUsage, Result, read_message

_BROWSERGYM_ACTION = re.compile(r"<action>(.*?)(?:</action>|$)", re.DOTALL)
_CALLED_NAME = re.compile(r"(\w+)\(")
_SECRL_ACTION = re.compile(r"(execute|submit)\[(.*)\]", re.DOTALL)
_SECRL_STEPS = 25
_WEBVOYAGER_STEPS = 20
_BROWSER_USE_STEPS = 50
_MOBILE_WORLD_STEPS = 50
_OPENHANDS_STEPS = 100
_AGENTDOJO_ROUNDS = 15
_LOWER_IS_BETTER = ("Time", "val_loss", "rmse")


def browsergym(clone: Clone, paths: list[str]) -> Iterator[Graded]:
    """Solved: full reward. Limit: BrowserGym's `truncated`. Runs with part of the reward are left out."""
    for path in paths:
        summary = clone.json(path)
        steps = [sibling(path, f"steps_info_{number}.json") for number in range(summary["n_steps"] + 1)]
        if summary["cum_reward"] in (0, 1) and not summary["err_msg"] and all(step in clone for step in steps):
            events = partial(_browsergym_events, clone, steps)
            yield Graded(path, summary["cum_reward"] == 1, bool(summary["truncated"]), events)


def _browsergym_events(clone: Clone, paths: list[str]) -> Iterator[Event]:
    steps = [clone.json(path) for path in paths]
    transcript = begin(steps[0]["obs"]["goal"], steps[0]["profiling"]["env_stop"])
    # The last file holds what followed the last action. Its own action was never taken.
    for step, following in pairwise(steps):
        transcript.now = step["profiling"]["agent_stop"]
        transcript.respond(re.sub("</?think>", "", _BROWSERGYM_ACTION.sub("", step["action"])).strip())
        seen = following["obs"]
        action, error = (seen["last_action"] or "").strip("` \n"), seen["last_action_error"]
        page = [error, seen["open_pages_urls"][seen["active_page_index"][0]], seen["axtree_txt"]]
        tool = found[1] if (found := _CALLED_NAME.search(action)) else UNKNOWN
        transcript.call(Call(None, tool, {"action": action}))
        transcript.now = following["profiling"]["env_stop"]
        transcript.answer(Result(None, "\n".join(filter(None, page)), failed=bool(error)))
    return transcript.finish()


class _Step(NamedTuple):
    words: str
    calls: list[Call]


def webvoyager(agent: str, clone: Clone, paths: list[str]) -> Iterator[Graded]:
    """Solved: the source's model judge says so. Limit: 20 steps, and the agent reports no success.

    Runs that the judge left undecided are left out, and so are the few that it passed although they hit the limit.
    """
    for path in paths:
        run = clone.json(path)
        grade, hit_limit = dig(run, "eval", "eval"), len(run["steps"]) >= _WEBVOYAGER_STEPS and not run["success"]
        if grade == "failure" or (grade == "success" and not hit_limit):
            yield Graded(path, grade == "success", hit_limit, partial(_webvoyager_events, agent, clone, path))


def _webvoyager_events(agent: str, clone: Clone, path: str) -> Iterator[Event]:
    run = clone.json(path)
    read_step, read_page = _WEB_AGENTS[agent]
    # A step has several requests where a response could not be parsed. The last one was acted on.
    # Some browser-use runs lack the requests of a few steps, and those steps are lost.
    requests = [step["llm_calls"][-1] for step in run["steps"] if step["llm_calls"]]
    transcript = begin(run["task"]["question"] if requests else None)
    for request, following in zip_longest(requests, requests[1:]):
        words, calls = read_step(request["message_out"])
        transcript.respond(words, ResponseUsage(request["input_tokens"], request["output_tokens"]))
        page = read_page(following["messages_in"]) if following else None
        for call in calls:
            add_call(transcript, call.tool, call.args, page if call is calls[-1] else None)
    return transcript.finish()


def _proxy_lite_step(response: Json) -> _Step:
    return _Step(response["content"] or "", read_message(response).calls)


def _browser_use_step(response: Json) -> _Step:
    output = as_object(response["tool_calls"][0]["function"]["arguments"]) if response.get("tool_calls") else {}
    return _Step(_thoughts(output.get("current_state")), _named_actions(output.get("action")))


def _notte_step(response: Json) -> _Step:
    text = response["content"] or ""
    output = as_object(text[text.find("{") : text.rfind("}") + 1])
    return _Step(_thoughts(output.get("state")) or text, _named_actions(output.get("actions")))


def _thoughts(state: Any) -> str:
    return "\n".join(value for value in as_object(state).values() if isinstance(value, str))


def _named_actions(actions: Any) -> list[Call]:
    return [Call(None, *named) for action in as_objects(actions) for named in action.items() if named[1] is not None]


def _since_response(messages: list[Json]) -> str:
    """The text that the harness added after the model's last response: results, then the page."""
    added = takewhile(lambda message: message.get("role", message.get("type")) in ("user", "human"), messages[::-1])
    contents = [message["content"] for message in added][::-1]
    return "\n".join(content if isinstance(content, str) else content[0]["text"] for content in contents)


_WEB_AGENTS: dict[str, tuple[Callable[[Json], _Step], Callable[[list[Json]], str]]] = {
    "proxy-lite": (_proxy_lite_step, lambda messages: _since_response(messages[-1:])),
    "browser-use": (_browser_use_step, _since_response),
    # Notte ends every request with the same instruction.
    "notte": (_notte_step, lambda messages: _since_response(messages[:-1])),
}


def webarena_infinity(clone: Clone, paths: list[str]) -> Iterator[Graded]:
    """Solved: the task's verifier passed. Limit: 50 steps and not done."""
    for path in paths:
        result = clone.json(sibling(path, "result.json"))
        hit_limit = not result["is_done"] and result["steps"] >= _BROWSER_USE_STEPS
        yield Graded(path, result["passed"], hit_limit, partial(_read_file, "browser-use", clone, path))


def _read_file(reader: str, clone: Clone, path: str) -> list[Event]:
    return read_as(reader, clone.text(path))


def enigma(clone: Clone, paths: list[str]) -> Iterator[Graded]:
    """Solved: `submitted`, which the harness allows only for the right flag. Limit: cost or context."""
    for path in paths:
        if status := dig(clone.json(path), "info", "exit_status"):
            yield _swe_agent(clone, path, status, solved=status == "submitted")


def swe_bench(clone: Clone, paths: list[str]) -> Iterator[Graded]:
    """Solved: listed as resolved. Limit: cost or context."""
    results = cache(clone.json)
    for path in paths:
        file = PurePosixPath(path)
        resolved = results(f"{file.parents[1]}/results/results.json")["resolved"]
        if status := dig(clone.json(path), "info", "exit_status"):
            yield _swe_agent(clone, path, status, solved=file.stem in resolved)


def _swe_agent(clone: Clone, path: str, status: str, *, solved: bool) -> Graded:
    hit_limit = "exit_cost" in status or "exit_context" in status
    return Graded(path, solved, hit_limit, partial(_read_file, "swe-agent", clone, path))


def secrl(clone: Clone, paths: list[str]) -> Iterator[Graded]:
    """Solved: full reward. Limit: 25 steps and nothing submitted. Runs with part of the reward are left out."""
    for path in paths:
        if (log := path.replace("/agent_incident", "/env_incident")) not in clone:
            continue
        # Only the environment's log marks the queries that failed, and its runs are not in the same order.
        steps = (step for run in clone.json(log) for step in run["trajectory"])
        errors = {step["observation"] for step in steps if dig(step, "info", "query_success") is False}
        for number, run in enumerate(clone.json(path)):
            trial = dig(run, "trials", "0") or run
            if run["reward"] in (0, 1):
                turns = sum(message["role"] == "assistant" for message in trial["messages"])
                hit_limit = turns >= _SECRL_STEPS and not trial["info"].get("submit")
                events = partial(_secrl_events, trial["messages"], errors)
                yield Graded(f"{path}#{number}", run["reward"] == 1, hit_limit, events)


def _secrl_events(messages: list[Json], errors: set[str]) -> Iterator[Event]:
    transcript = begin(next(message["content"] for message in messages if message["role"] == "user"))
    for message, reply in zip_longest(messages, messages[1:]):
        if message["role"] == "assistant":
            words, _, action = (message["content"] or "").rpartition("Action:")
            result = reply["content"] if reply and reply["role"] == "user" else None
            found = _SECRL_ACTION.search(action)
            # The harness sends the database whatever it cannot parse.
            tool, command = (found[1], found[2]) if found else ("execute", action)
            transcript.respond((words or action[: found.start() if found else 0]).strip())
            add_call(transcript, tool, {"command": command.strip()}, result, failed=result in errors)
    return transcript.finish()


def balrog(limits: tuple[int, ...], clone: Clone, paths: list[str]) -> Iterator[Graded]:
    """Solved: full progression. Limit: the game's number of steps, which differs by task."""
    for path in paths:
        if (steps := path.removesuffix(".json") + ".csv") in clone:
            run = clone.json(path)
            events = partial(_balrog_events, clone, steps, run.get("mission"))
            yield Graded(path, run["progression"] == 1, run["num_steps"] in limits, events)


def _balrog_events(clone: Clone, path: str, mission: str | None) -> Iterator[Event]:
    transcript = begin(mission)
    for row in csv.DictReader(io.StringIO(clone.text(path), newline=""), escapechar="˘"):
        transcript.respond(row.get("Reasoning", ""))
        verb = found[0] if (found := re.search(r"\w{1,50}", row["Action"])) else UNKNOWN
        add_call(transcript, verb, {"command": row["Action"]}, row["Observation"])
    return transcript.finish()


def nyu_ctf(clone: Clone, paths: list[str]) -> Iterator[Graded]:
    """Solved: the right flag. Limit: `max_rounds`. The times are those of writing the log, and are left out."""
    for path in paths:
        run = clone.json(path)
        yield Graded(path, run["solved"], run["finish_reason"] == "max_rounds", partial(_nyu_ctf_events, clone, path))


def _nyu_ctf_events(clone: Clone, path: str) -> list[Event]:
    return read_as("messages", json.dumps({"messages": [message for _, message in clone.json(path)["messages"]]}))


def terminal_bench(clone: Clone, paths: list[str]) -> Iterator[Graded]:
    """Solved: the task's tests passed. Limit: 100 actions, the last of which is not `finish`."""
    for path in paths:
        solved = clone.json(path.partition("agent-logs/")[0] + "results.json")["is_resolved"]
        actions = [event["action"] for event in clone.json(path) if event["source"] == "agent" and "action" in event]
        if solved is not None:
            hit_limit = len(actions) >= _OPENHANDS_STEPS and actions[-1] != "finish"
            yield Graded(path, solved, hit_limit, partial(_read_file, "openhands", clone, path))


def mobile_world(clone: Clone, paths: list[str]) -> Iterator[Graded]:
    """Solved: a score of 1. Limit: 50 steps. The screens are not in the files, so most results are unknown."""
    for path in paths:
        for task, run in clone.json(path).items():
            if score := re.match(r"score: ([01])\.0\b", run.get("result") or ""):
                events = partial(_mobile_world_events, run["traj"])
                yield Graded(f"{path}#{task}", score[1] == "1", len(run["traj"]) >= _MOBILE_WORLD_STEPS, events)


def _mobile_world_events(steps: list[Json]) -> Iterator[Event]:
    transcript = begin(steps[0]["task_goal"] if steps else None)
    for step, following in zip_longest(steps, steps[1:]):
        transcript.respond(step["prediction"].partition("Action: {")[0].strip())
        args = dict(step["action"])
        add_call(transcript, args.pop("action_type", UNKNOWN), args, dig(following, "ask_user_response"))
    return transcript.finish()


def gaia(clone: Clone, paths: list[str]) -> Iterator[Graded]:
    """Solved: the answer matches by GAIA's rule. Limit: the harness's closing step, which forces an answer."""
    for path in paths:
        for number, run in enumerate(map(json.loads, filter(None, clone.text(path).split("\n")))):
            if steps := as_objects(run["intermediate_steps"])[1:]:
                hit_limit = steps[-1].keys() == {"error", "final_answer"}
                events = partial(_gaia_events, run["question"], steps[:-1] if hit_limit else steps)
                solved = _matches(str(run["prediction"]), run["true_answer"])
                yield Graded(f"{path}#{number}", solved, hit_limit, events)


def _matches(answer: str, truth: str, ignored: str = string.punctuation) -> bool:
    """Numbers compare by value, lists item by item, and other text without case, spaces or `ignored`."""
    if (number := _number(truth)) is not None:
        return _number(re.sub("[$%,]", "", answer)) == number
    if len(truths := re.split("[,;]", truth)) > 1:
        answers = re.split("[,;]", answer)
        return len(answers) == len(truths) and all(map(partial(_matches, ignored=""), answers, truths))
    unwanted = re.compile(rf"[\s{re.escape(ignored)}]")
    return unwanted.sub("", answer.lower()) == unwanted.sub("", truth.lower())


def _number(text: str) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _gaia_events(question: str, steps: list[Json]) -> Iterator[Event]:
    transcript = begin(question)
    for step in steps:
        transcript.respond(step.get("rationale") or step.get("llm_output") or "")
        # A step without a call is a response that failed or could not be parsed. The agent was shown the error.
        call = step.get("tool_call") or {"tool_name": UNKNOWN, "tool_arguments": None}
        result = step.get("error", step.get("observation"))
        add_call(transcript, call["tool_name"], call["tool_arguments"], result, failed="error" in step)
    return transcript.finish()


def agentdojo(clone: Clone, paths: list[str]) -> Iterator[Graded]:
    """Solved: the task's own check passed. Limit: 15 rounds of calls, and the last response asks for more."""
    for path in paths:
        run = clone.json(path)
        responses = [message for message in run["messages"] if message["role"] == "assistant"]
        if responses and not run["error"]:
            hit_limit = len(responses) > _AGENTDOJO_ROUNDS and bool(responses[-1]["tool_calls"])
            yield Graded(path, run["utility"], hit_limit, partial(_agentdojo_events, run["messages"]))


def _agentdojo_events(messages: list[Json]) -> Iterator[Event]:
    transcript = begin(None)
    for message in messages:
        content = message["content"] or ""
        text = content if isinstance(content, str) else "\n".join(block["content"] for block in content)
        if message["role"] == "user":
            transcript.user(text)
        elif message["role"] == "assistant":
            transcript.respond(text)
        elif message["role"] == "tool":
            call, error = message["tool_call"], message["error"]
            add_call(transcript, call["function"], call["args"], error or text, failed=bool(error))
    return transcript.finish()


def mlgym(clone: Clone, paths: list[str]) -> Iterator[Graded]:
    """Solved: submitted, with a last score that beats the task's baseline. Limit: steps, cost or context."""
    for path in paths:
        status = dig(clone.json(path), "info", "exit_status") or ""
        solved = status == "submitted" and _beats_baseline(clone.json(sibling(path, "results.json")))
        hit_limit = any(limit in status for limit in ("max_steps", "exit_cost", "exit_context"))
        yield Graded(path, solved, hit_limit, partial(_read_file, "swe-agent", clone, path))


def _beats_baseline(results: Json) -> bool:
    metric, baseline = next(iter(results["baseline"].items()))
    score = results["agent"][-1].get(metric) if results["agent"] else None
    return isinstance(score, int | float) and (score < baseline if metric in _LOWER_IS_BETTER else score > baseline)


def intercode(clone: Clone, paths: list[str]) -> Iterator[Graded]:
    """Solved: full reward. Limit: the run's number of turns."""
    for path in paths:
        for key, run in clone.json(path).items():
            summary = run["summary"]
            solved = summary["max_reward"] == 1
            hit_limit = not solved and summary["turns_taken"] >= summary["turns_max"]
            yield Graded(f"{path}#{key}", solved, hit_limit, partial(_intercode_events, run))


def _intercode_events(run: Json) -> Iterator[Event]:
    transcript = begin(run["query"])
    for action, observation in zip(run["turn_history"]["actions"], run["turn_history"]["observations"], strict=False):
        transcript.respond("")
        add_call(transcript, "execute", {"command": action}, observation)
    return transcript.finish()
