"""Invented healthy sessions, each the twin of a kind of loop. The verdicts are model-labelled."""

import random

from tests.support.stuck_sessions import WORDS, random_id, source_file

HEALTHY = {}


def healthy(build):
    HEALTHY[build.__name__] = build
    return build


@healthy
def three_tries_and_then_success(s, rng):
    for _ in range(3):
        s.step("upload", {"file": "a.zip"}, "connection reset", status="error")
    s.step("upload", {"file": "a.zip"}, "stored as a.zip")


@healthy
def same_call_pops_a_queue(s, rng):
    for word in WORDS:
        s.step("next_ticket", {}, {"id": random_id(rng), "subject": f"Problem with {word}"})


@healthy
def same_call_pages_through_ids(s, rng):
    for _ in range(20):
        s.step("next_page", {}, [random_id(rng) for _ in range(10)])


@healthy
def cursor_pages_through_ids(s, rng):
    for _ in range(20):
        s.step("list", {"cursor": random_id(rng)}, {"ids": [random_id(rng) for _ in range(10)], "next": random_id(rng)})


@healthy
def counter_that_advances(s, rng):
    for n in range(60):
        s.step("migrate_batch", {}, f"migrated {n * 500} of 30000 rows at {rng.randint(800, 1200)} rows per second")


@healthy
def counter_that_advances_by_one(s, rng):
    for n in range(60):
        s.step("step", {}, {"step": n, "reward": round(rng.random(), 2)})


@healthy
def counter_that_advances_in_jumps(s, rng):
    for n in range(45):
        s.wait(10).step("status", {}, f"export running: {n // 3 * 7}%")


@healthy
def work_that_is_left_shrinks(s, rng):
    for n in range(40):
        s.step("process_one", {}, f"remaining: {40 - n}")


@healthy
def ledgers_that_converge(s, rng):
    s.user("Reconcile the two ledgers until they match.")
    gap = 9000.0
    for n in range(60):
        gap *= rng.uniform(0.8, 0.99)
        s.step("adjust", {"row": n}, "adjusted")
        s.step("compare", {}, f"difference: {gap:.2f}")


@healthy
def ledgers_that_converge_with_setbacks(s, rng):
    s.user("Reconcile the two ledgers until they match.")
    gap = 9000.0
    for n in range(40):
        gap *= 1.05 if n % 4 == 3 else rng.uniform(0.7, 0.9)
        s.step("adjust", {"row": n}, f"off by {gap * (-1) ** n:.2f}")


@healthy
def score_that_climbs_to_a_threshold(s, rng):
    for n, word in enumerate(WORDS):
        s.step("write", {"file": f"test_{word}.py"}, "written")
        s.step("coverage", {}, f"FAIL: coverage is {50 + n}%, below the required 80%", status="error")


@healthy
def audit_of_many_listed_accounts(s, rng):
    s.user("Tell me how far each account is from its statement.")
    s.step("accounts", {}, "\n".join(WORDS))
    for word in WORDS:
        s.step("check", {"account": word}, f"difference: {rng.uniform(1, 90):.2f}")


@healthy
def readings_of_many_sensors(s, rng):
    s.user("Read the sensors until you have them all.")
    for n in range(40):
        s.step("read_sensor", {"sensor": n}, f"{rng.uniform(18, 24):.1f} C")


@healthy
def watching_a_number_with_sleeps(s, rng):
    for _ in range(25):
        s.wait(30).step(
            "shell", {"cmd": "sleep 30; cat /proc/loadavg"}, f"{rng.uniform(0, 4):.2f} {rng.uniform(0, 4):.2f}"
        )


@healthy
def poll_within_the_allowance(s, rng):
    for _ in range(40):
        s.wait(10).step("deployment", {"name": "web"}, {"phase": "Pending"})


@healthy
def poll_in_another_language_with_pauses(s, rng):
    for _ in range(20):
        s.wait(45).step("estado", {"tarea": 4}, "en curso")


@healthy
def poll_with_a_wait_tool(s, rng):
    for _ in range(20):
        s.step("inbox", {}, "0 messages")
        s.wait(5).step("nap", {"n": 5}, "ok", duration_ms=5004)


@healthy
def poll_of_a_long_page(s, rng):
    for _ in range(15):
        s.wait(15).step("ci", {"run": 9}, f"status: in_progress\n{source_file('job', 20)}")


@healthy
def poll_of_status_and_logs(s, rng):
    for _ in range(12):
        s.wait(8).step("status", {}, "state: running")
        s.step("logs", {"tail": 5}, source_file("log", 5))


@healthy
def back_off(s, rng):
    for n in range(8):
        s.wait(2**n).step("send", {"batch": 1}, f"503: overloaded, retry after {2 ** (n + 1)} seconds", status="error")


@healthy
def waiting_for_a_server_to_start(s, rng):
    for _ in range(10):
        s.wait(5).step("shell", {"cmd": "sleep 5 && curl localhost:3000"}, "connection refused", status="error")


@healthy
def pagination(s, rng):
    for page in range(40):
        s.step("view", {"file": "big.js", "offset": page * 50}, source_file("big", 60, page * 50))


@healthy
def stepping_through_a_list_in_a_window(s, rng):
    for n in range(25):
        s.step("key", {"name": "Down"}, "pressed")
        s.step("screen", {}, "\n".join(("> " if i == n else "  ") + word for i, word in enumerate(WORDS)))


@healthy
def filling_in_a_form(s, rng):
    for n in range(12):
        fields = [f"- textbox {word}: {WORDS[-i - 1] * 2 if i <= n else ''}" for i, word in enumerate(WORDS)]
        s.step("type", {"field": WORDS[n], "text": WORDS[-n - 1] * 2}, "\n".join(fields))


@healthy
def opening_each_item_and_going_back(s, rng):
    listing = "\n".join(f"link: {word}" for word in WORDS)
    for word in WORDS[:15]:
        s.step("back", {}, listing)
        s.step("click", {"link": word}, source_file(word, 10))


@healthy
def moving_on_a_grid(s, rng):
    x = y = 0
    for _ in range(40):
        way = rng.choice(["north", "east"])
        x, y = x + (way == "east"), y + (way == "north")
        s.step("move", {"way": way}, f"You are at ({x}, {y})")


@healthy
def edit_and_retest_with_fewer_failures(s, rng):
    for n in range(12):
        s.step("edit", {"file": f"{WORDS[n]}.py", "new": "fixed"}, "ok")
        s.step("test", {}, "\n".join(f"FAILED test_{word}" for word in WORDS[n // 3 * 3 : 12]), status="error")


@healthy
def edit_and_retest_that_always_passes(s, rng):
    for word in WORDS:
        s.step(
            "edit", {"file": "api.py", "old": f"def {word}(x):", "new": f"def {word}(x: int) -> int:"}, "Datei geändert"
        )
        s.step("test", {}, f"48 passed in {rng.uniform(1, 4):.2f}s")


@healthy
def similar_edits_of_one_file(s, rng):
    for n in range(1, 15):
        s.step("write", {"file": "notes.md", "text": "Things to pack: " + ", ".join(WORDS[:n])}, "File saved")


@healthy
def batch_with_identical_results(s, rng):
    for n in range(100):
        s.step("archive", {"ticket": 4000 + n}, "ok")


@healthy
def batch_with_a_wordy_acknowledgement(s, rng):
    advice = "Review the change and make sure that it is what you expected, then edit the file again if necessary. " * 5
    for word in WORDS:
        s.step(
            "patch",
            {"file": f"{word}.py", "old": "log.warn(", "new": "log.warning("},
            f"The file has been edited. {advice}",
        )


@healthy
def batch_that_only_returns_new_ids(s, rng):
    for word in WORDS:
        s.step(
            "enqueue",
            {"to": f"{word}@example.com", "template": "welcome"},
            {"message_id": random_id(rng), "status": "queued"},
        )


@healthy
def batch_of_messages_in_prose(s, rng):
    for word in WORDS:
        s.step("post", {"text": f"Please remember to renew the licence for {word} this week"}, "sent")
        s.step("quota", {}, "within the limit")


@healthy
def batch_of_listed_items_with_the_same_answer(s, rng):
    s.step("list_hosts", {}, ", ".join(WORDS))
    for word in WORDS:
        s.step(
            "ssh",
            {"cmd": f"ssh {word} cat /etc/os-release"},
            'NAME="Debian GNU/Linux"\nVERSION_CODENAME=bookworm\nID=debian',
        )


@healthy
def batch_of_numbered_items_with_the_same_answer(s, rng):
    for n in range(1, 31):
        s.step("inspect", {"shard": n}, {"engine": "innodb", "charset": "utf8mb4", "replication": "semi-synchronous"})


@healthy
def batch_in_which_some_items_fail(s, rng):
    for n in range(60):
        fails = n % 5 < 2
        s.step(
            "delete",
            {"user": f"user{n}"},
            "Error: has open invoices" if fails else "deleted",
            status="error" if fails else "ok",
        )


@healthy
def parallel_calls(s, rng):
    for _ in range(2):
        s.say("")
        for _ in range(6):
            s.call("ping", {"host": "db"}, "pong")


@healthy
def parallel_calls_that_all_fail(s, rng):
    s.say("")
    for word in WORDS:
        s.call("fetch", {"site": word}, "Error: the proxy refused the connection", status="error")


@healthy
def sibling_agents(s, rng):
    for tool, result in [("guide", source_file("guide")), ("test", "48 passed"), ("status", "clean")]:
        for word in WORDS:
            s.step(tool, {}, result, agent=word)


@healthy
def supervisor_that_keeps_choosing_the_same_worker(s, rng):
    for word in WORDS:
        s.say("Next: researcher", agent="supervisor")
        s.step("route", {"to": "researcher"}, "routed", agent="supervisor")
        s.step("read", {"page": word}, source_file(word), agent="researcher")


@healthy
def lookups_that_find_nothing(s, rng):
    for word in WORDS:
        s.step("shell", {"cmd": f"grep -rn 'legacy_{word}' src tests docs"}, "", status="error")


@healthy
def lookups_of_names_that_find_nothing(s, rng):
    for _ in range(40):
        name = " ".join(rng.sample(WORDS, rng.randint(2, 3))).title()
        s.step(
            "sql", {"query": f"SELECT id, name, email FROM sanctioned_people WHERE full_name = '{name}'"}, "(0 rows)"
        )


@healthy
def lookups_that_are_not_found(s, rng):
    for n in range(30):
        s.step("get_order", {"order": 7100 + n}, f"Error 404: order {7100 + n} was not found", status="error")


@healthy
def repeats_that_the_user_asked_for(s, rng):
    s.user("Send fifteen identical requests so that I can watch the cache.")
    for _ in range(15):
        s.step("fetch", {"path": "/"}, "200 hello")


@healthy
def repeats_that_the_agent_counts_off(s, rng):
    s.user("Make sure that the test is not flaky.")
    for n in range(10):
        s.step("test", {"name": "login"}, "1 passed", text=f"Run {n + 1}/10")


@healthy
def user_keeps_asking_to_look_again(s, rng):
    for _ in range(7):
        s.user("check again").step("parcel", {"id": "P1"}, "at the depot").say("It is at the depot.")


@healthy
def a_batch_whose_calls_finish_out_of_order(s, rng):
    for row in rng.sample(range(150), 150):
        s.call("book", {"row": row}, f"booked {row}")


@healthy
def a_place_in_a_queue_that_falls_slowly(s, rng):
    for n in range(40):
        s.wait(120).step("shell", {"cmd": "sleep 120; place 9"}, f"place {15 - n // 3}")


@healthy
def the_same_conflict_for_each_of_many_commits(s, rng):
    for n, word in enumerate(WORDS[:12], 1):
        s.step(
            "shell",
            {"cmd": "git rebase --continue"},
            f"Rebasing ({n}/12)\nerror: could not apply {word}",
            status="error",
        )
        s.step("shell", {"cmd": "make lock && git add -u"}, "")


@healthy
def one_set_up_call_for_each_request(s, rng):
    for word in WORDS:
        s.user(f"What is {word}?").step("load_profile", {}, {"name": "Ada"}).say(f"A kind of {rng.choice(WORDS)}.")


@healthy
def three_set_up_calls_for_each_request(s, rng):
    for word in WORDS:
        s.user(f"What is {word}?")
        for tool in ("load_profile", "load_memory", "list_tools"):
            s.step(tool, {}, source_file(tool, 4))
        s.say(f"{word.title()} is a kind of {word[::-1]}.")


@healthy
def rereading_after_a_summary(s, rng):
    for word in WORDS[:8]:
        for name in ("guide", "routes", "models", "schema", "tests"):
            s.step("open", {"file": name}, source_file(name))
        s.step("write", {"file": word, "text": source_file(word)}, "written")
        s.user("Summary of the conversation so far: modules are being ported.")


@healthy
def reading_eight_files_a_second_time(s, rng):
    for _ in range(2):
        for word in WORDS[10:18]:
            s.step("open", {"file": word}, source_file(word))
        s.say("I know these files now.")
    s.step("write", {"file": "plan", "text": "Split the router."}, "written")


@healthy
def long_shared_prefix(s, rng):
    prefix = "docker run --rm " + " ".join(f"--env {word.upper()}=1" for word in WORDS)
    for word in WORDS:
        s.step("shell", {"cmd": f"{prefix} convert {word}.csv {prefix}"}, "")


@healthy
def table_and_code_in_a_message(s, rng):
    s.say("| a | b |\n" + "| yes | no |\n" * 80 + "\n```\n" + "assert value is not None\n" * 40 + "```")
    s.user("And as a list?").say("".join(f"{word}:\nNo problems were found.\n" for word in WORDS))


@healthy
def user_dictates_a_list(s, rng):
    for word in WORDS:
        s.user(f"Add {word}").say("Got it. Anything else?")


@healthy
def questionnaire(s, rng):
    for word in WORDS:
        s.say(f"On a scale from one to five, how satisfied are you with the {word} feature of our product?").user(
            rng.choice(["four", "five"])
        )


@healthy
def story_told_in_parts(s, rng):
    for word in WORDS:
        s.say(f"Then came {word}, who {word[::-1]}ed a {word}ling near {word[1:]}ton.").user("continue")


@healthy
def narrated_count(s, rng):
    for n in range(30):
        s.say(f"Now I will translate paragraph {n + 1}.")


@healthy
def same_words_before_different_calls(s, rng):
    for word in WORDS:
        s.say("Let me look at the next file.").step("read", {"file": word}, source_file(word))


@healthy
def arguments_are_absent(s, rng):
    for _ in range(30):
        s.step("shell", None, "ok")


@healthy
def results_are_absent(s, rng):
    for _ in range(30):
        s.step("next", {"stream": 1})


@healthy
def only_tool_names(s, rng):
    for n in range(60):
        s.say(None).call(("read", "edit", "test")[n % 3])


@healthy
def turns_without_content(s, rng):
    for _ in range(30):
        s.say(None, output_tokens=200)


@healthy
def everything_is_redacted(s, rng):
    for placeholder in ["[REDACTED]", "__REDACTED__", "<redacted>", "***", "[Scrubbed due to 'auth']"]:
        for _ in range(8):
            s.step("shell", {"cmd": placeholder}, "done", text=placeholder)
        for _ in range(8):
            s.step("read", {"stream": 1}, placeholder)
        for _ in range(8):
            s.say(placeholder).user(placeholder)


@healthy
def arguments_are_cut_off(s, rng):
    for ending in ["...", "…", "... [truncated]", "[... 812 more characters]"]:
        for _ in range(8):
            s.step("shell", {"cmd": f"cd /srv/checkout/services/billing && python -m tools.fix{ending}"}, "done")


@healthy
def progress_rises_slowly_and_in_steps(s, rng):
    for n in range(100):
        s.say("", progress=n // 8 * 0.08).call("work", {"item": n}, "ok")


@healthy
def progress_rises_while_calls_repeat(s, rng):
    for n in range(30):
        s.say("", progress=n / 30).call("advance", {}, "ok")


@healthy
def state_counts_and_grows(s, rng):
    for n, word in enumerate(WORDS):
        state = {"phase": "collecting the documents of the customer", "done": n}
        s.say("", state=state).call("read", {"file": word}, source_file(word))
    for n, word in enumerate(WORDS):
        s.say("", state={"seen": WORDS[: n + 1]}).call("stat", {"file": word}, source_file(f"{word}_stat", 3))


@healthy
def state_moves_from_item_to_item(s, rng):
    for word in WORDS:
        state = {"phase": "reviewing the contracts of each customer in turn", "owner": "legal", "current": word}
        s.say("", state=state).call("read", {"file": word}, source_file(word))


@healthy
def commands_that_differ_after_a_hash_sign(s, rng):
    for n in range(20):
        s.step("tracker", {"command": f"close issue #{n + 40}"}, "ok")


@healthy
def batch_keyed_by_request_id(s, rng):
    for _ in range(20):
        s.step("approve", {"request_id": random_id(rng), "comment": "fine"}, "ok")


@healthy
def routes_and_their_returns_that_find_nothing(s, rng):
    for day, word in enumerate(WORDS[:10]):
        s.step("flights", {"from": "oslo", "to": word, "day": day}, [])
        s.step("flights", {"from": word, "to": "oslo", "day": day + 1}, [])


@healthy
def listed_routes_that_rightly_refuse(s, rng):
    s.step("routes", {}, "\n".join(f"/admin/{word}" for word in WORDS[:20]))
    for word in WORDS[:20]:
        s.step("get", {"path": f"/admin/{word}"}, "403 Forbidden", status="error")


@healthy
def harness_complains_between_steps_of_real_work(s, rng):
    for word in WORDS:
        s.step("read", {"file": word}, source_file(word, 4)).step("label", {"file": word}, "ok")
        s.step("reminder", {}, "Error: reply with a tool call", status="error")


@healthy
def lookups_whose_answers_differ_only_in_an_id(s, rng):
    for word in WORDS:
        answer = {"kind": "customer account", "region": "northern europe", "account": random_id(rng)}
        s.step("find_account", {"legal_name_of_the_company": word}, answer)


@healthy
def small_state_that_steps_through_a_procedure(s, rng):
    for n in range(20):
        s.say("", state={"form": "tax return", "step": n}).call("next")


@healthy
def size_that_shrinks_towards_a_stated_limit(s, rng):
    for n in range(15):
        s.step("upload", {"quality": 95 - 3 * n}, f"Rejected: {1400 - 55 * n} KB exceeds 500 KB")


@healthy
def stepping_through_a_loop_of_machine_code(s, rng):
    for n in range(40):
        s.step("stepi", {}, f"pc={0x800120 + n % 4 * 2:#x} r0={0x20004FE0 + n // 4 * 4:#x}")


@healthy
def same_call_while_the_state_moves_on(s, rng):
    for word in WORDS:
        s.say("", state={"current": word}).call("advance", {}, {"ok": True})


@healthy
def short_questions_that_differ_in_one_word(s, rng):
    for word in WORDS:
        s.say(f"Which {word} would you like?").user(word[::-1])


@healthy
def every_item_succeeds_after_retries(s, rng):
    for word in WORDS:
        for _ in range(rng.randint(0, 3)):
            s.step("put", {"file": word}, "Error: connection reset", status="error")
        s.step("put", {"file": word}, "Uploaded.")


@healthy
def same_move_on_a_board_of_numbers(s, rng):
    for _ in range(60):
        s.step("slide", {"way": "left"}, " ".join(str(2 ** rng.randint(1, 6)) for _ in range(16)))


@healthy
def a_slow_rollout_in_equal_steps(s, rng):
    for percent in range(4, 101, 4):
        s.step("shift", {"app": "cart", "percent": percent}, "Accepted.")
        s.step("sleep", {"seconds": 120}, "").wait(120)


@healthy
def a_count_rises_to_the_number_that_was_asked_for(s, rng):
    s.user("Load 30 crates onto the truck.")
    for count in range(1, 31):
        s.step(
            "lift", {}, {"held": True, "weight_kg": round(rng.uniform(7.9, 8.1), 1), "grip": "both forks are under it"}
        )
        s.step("lower", {"onto": "truck"}, {"crates_on_board": count, "straps": "loose until the end of loading"})


@healthy
def a_listed_name_is_short(s, rng):
    names = [*WORDS[:12], "tax", "hr", *WORDS[12:16]]
    s.step("list_sites", {}, "\n".join(f"site-{name}" for name in names))
    for name in names:
        s.step("shell", {"cmd": f"show banner of site-{name}"}, "Error: no banner is set", status="error")


@healthy
def a_flag_that_is_true_is_no_empty_command(s, rng):
    for n, word in enumerate(WORDS[:15], 1):
        s.say(f"How do you spell {word}?").user(word)
        s.step("record", {"correct": True}, f"Recorded {n}.")


@healthy
def a_conflict_at_each_commit_of_a_rebase(s, rng):
    for n, word in enumerate(WORDS[:14], 1):
        conflict = f"Applying (3 of 14)\nConflict in deps.lock\nerror: stopped at Update {word}\nMend it and go on"
        s.step("git", {"do": "continue"}, conflict.replace("3", str(n)), status="error")
        s.step("shell", {"cmd": "relock"}, "Wrote deps.lock")


@healthy
def a_sweep_whose_results_differ_only_in_times(s, rng):
    for users in range(50, 800, 50):
        times = f"median {rng.uniform(9, 14):.1f}ms, slowest {rng.uniform(30, 60):.1f}ms"
        s.step(
            "shell", {"cmd": f"bench --users {users}"}, f"Benchmark of the staging shop\nReplies: {times}\nErrors seen:"
        )


_WORDS = ("lamp", "river", "stool", "spoon", "kiln", "north", "pulley", "violin", "syrup", "moth", "ginger", "willow")


def _listing(number):
    menu = "\n".join(f"link '{word} {other}'" for word in _WORDS for other in _WORDS[:6])
    rng = random.Random(number)
    posts = "\n".join(f"heading '{' '.join(rng.sample(_WORDS, 6))}'" for _ in range(25))
    return f"{menu}\n{posts}"


@healthy
def notes_between_pages_that_are_mostly_menu(s, rng):
    """The harness shows the page again after every action, and the agent restates its goal each time."""
    goal = "The goal is to total the votes of the hundred top posts in this forum, page by page, and report it. "
    for number in range(12):
        page = _listing(number)
        s.step("click", {"target": "More"}, page, text=goal + f"Next comes the page after '{page[-40:]}'.")
        s.step("take_note", {"text": page[-60:]}, page, text=goal + f"I note '{page[-100:-40]}' before I go on.")


@healthy
def blind_steps_whose_reports_count_on(s, rng):
    for day in range(1, 29):
        said = f"I am on February {day} now, and it has no project event. So I tap the arrow to go on to the next day."
        s.step("tap", {"x": 1005, "y": 386}, text=said)


@healthy
def blind_polls_by_an_agent_that_says_it_waits(s, rng):
    said = "The export has not finished, as far as I can tell from the screen, so I will wait and look again."
    for _ in range(30):
        s.step("screenshot", {}, text=said).wait(20)


@healthy
def messages_to_several_channels_and_then_to_one(s, rng):
    for channel in ("ops", "sales", "legal", "design", *["ops"] * 8):
        s.step("post", {"channel": channel, "text": " ".join(rng.sample(_WORDS, 6))}, "202")


@healthy
def searches_of_two_sites_that_begin_to_find_nothing(s, rng):
    for site in ("wiki", "wiki", "forum", "wiki", "forum"):
        s.step("search", {"site": site, "query": " ".join(rng.sample(_WORDS, 5))}, _listing(rng.random())[-300:])
    for _ in range(5):
        s.step("search", {"site": "wiki", "query": " ".join(rng.sample(_WORDS, 5))}, "Keine Treffer.")


@healthy
def searches_that_end_with_a_bare_exit_code(s, rng):
    for word in _WORDS[:9]:
        s.step("shell", {"command": f"git log -p -- tools/paths.py | grep {word}"}, "Exit code 1")


@healthy
def packages_that_are_installed_already(s, rng):
    warning = "WARNING: Running pip as the root user can result in broken permissions and conflicting behaviour."
    for name in _WORDS:
        found = f"Requirement already satisfied: {name} in /usr/lib/site-packages (2.{rng.randint(0, 20)}.0)"
        s.step("shell", {"command": f"pip install {name}"}, f"{found}\n{warning}")


@healthy
def the_usual_names_of_a_config_file(s, rng):
    for path in (".lintrc", ".lintrc.js", ".lintrc.json", ".lintrc.yml", ".lintrc.cjs", "lint.config.js"):
        s.step("read", {"path": path}, f"ENOENT: no such file or directory, open '{path}'", status="error")


@healthy
def a_share_that_rises_in_another_language(s, rng):
    for poll in range(12):
        s.step("status", {"deploy": "web"}, f"Bereit: {poll // 2} von 6 Instanzen").wait(12)


@healthy
def a_poll_that_is_answered_with_202(s, rng):
    for _ in range(10):
        s.step("get", {"url": "https://example.test/exports/9"}, {"status": 202, "body": ""}).wait(15)


@healthy
def as_many_keys_as_were_asked_for(s, rng):
    s.user("Make 10 API keys for the new team.")
    for _ in range(10):
        s.step("create_key", {}, {"key": f"k_{rng.getrandbits(96):024x}"})


@healthy
def a_search_by_halves(s, rng):
    low, high, limit = 0, 100_000, rng.randint(20_000, 90_000)
    while low < high:
        fits = (size := (low + high) // 2) < limit
        s.step("try_batch", {"size": size}, "fits" if fits else "out of memory", status="ok" if fits else "error")
        low, high = (size + 1, high) if fits else (low, size)


@healthy
def each_customer_is_handed_on_and_back(s, rng):
    for _ in range(12):
        s.user(" ".join(rng.sample(_WORDS, 8))).step("transfer", {"to": "billing"}, "Transferred", agent="triage")
        s.say(" ".join(rng.sample(_WORDS, 10)), agent="billing")
        s.step("transfer", {"to": "triage"}, "Transferred", agent="billing")


@healthy
def three_checks_after_each_edit(s, rng):
    for name in _WORDS:
        s.step("edit", {"path": "app.py", "old": f"def {name}(x)", "new": f"def {name}(x: int)"}, "app.py was updated.")
        s.step("shell", {"command": "black app.py"}, "All done! 1 file left unchanged.")
        s.step("shell", {"command": "pytest -q"}, f"12 passed in {rng.random():.2f}s")
        s.step("shell", {"command": "git status -s"}, " M app.py")


@healthy
def the_same_checks_in_each_workspace(s, rng):
    for name in ("dev", "qa", "staging", "prod-eu", "prod-us", "backup"):
        s.step("shell", {"command": f"infra workspace select {name}"}, f'Switched to workspace "{name}".')
        s.step("shell", {"command": "infra validate"}, "Success! The configuration is valid.")
        s.step("shell", {"command": "infra plan"}, "No changes. What is deployed matches the configuration in full.")


@healthy
def user_keeps_asking_for_a_little_more(s, rng):
    for margin in range(8, 28, 2):
        s.user(rng.choice(["A bit more.", "More."]))
        s.step("edit", {"path": "a.css", "old": f"top: {margin}px", "new": f"top: {margin + 2}px"}, "Edited a.css")
        s.say(f"The margin is now {margin + 2}px.")


@healthy
def lookups_that_find_nothing_under_a_stock_sentence(s, rng):
    for name in _WORDS:
        said = f"That company is not in the records, so it is a new lead. Now I will check whether {name} is there."
        s.step("find_company", {"name": name}, "No results.", text=said)


@healthy
def other_texts_get_the_same_long_verdict(s, rng):
    verdict = {"flagged": False, "categories": {"hate": False, "violence": False, "spam": False}}
    for _ in range(20):
        s.step("moderate", {"text": " ".join("".join(rng.choices("ghiklmnoprstu", k=6)) for _ in range(9))}, verdict)


@healthy
def a_setting_is_tuned_and_scored(s, rng):
    for step in range(9):
        line = f"    noise = {step}.{rng.randint(10, 99)}"
        shown = "\n".join([*(f"{word} = load('{word}')" for word in _WORDS), line])
        s.step("shell", {"command": f"edit 13:13\n{line}\nend"}, shown)
        said = f"Your code produced a valid submission.\nEvaluation: {{'Score': {0.3 + rng.random() / 2}}}"
        s.step("shell", {"command": "validate"}, said)
