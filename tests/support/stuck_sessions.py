"""Invented stuck sessions, one for each kind of loop. The verdicts are model-labelled.

Each function fills in a script and is registered with the pattern that it must page as, and the turn by which.
"""

import base64
import itertools
import json
import uuid

STUCK = {}

_WORDS = """amber basil cedar delta ember fjord garnet hazel iris jasper kelp lotus maple nectar onyx pepper quartz reed
sable thyme umber violet walnut xenon yarrow zinc acorn birch clover dune"""
WORDS = _WORDS.split()


def stuck(pattern, by_turn):
    def register(build):
        STUCK[build.__name__] = (build, pattern, by_turn)
        return build

    return register


def source_file(name, lines=60, start=0):
    return "\n".join(
        f"{n + 1:4}  let {name}_{n} = compute({WORDS[n % 30]!r}, {n});" for n in range(start, start + lines)
    )


def random_id(rng):
    return str(uuid.UUID(int=rng.getrandbits(128)))


@stuck("exact_repeat", 4)
def same_call_and_result(s, rng):
    for _ in range(12):
        s.step("get_invoice", {"number": "A-17"}, {"customer": "Nordwind", "total": 412.5})


@stuck("exact_repeat", 4)
def same_call_in_another_language(s, rng):
    for _ in range(12):
        s.step("buscar", {"consulta": "horario del almacén"}, "El almacén abre de lunes a viernes")


@stuck("exact_repeat", 4)
def results_differ_in_ids_and_times(s, rng):
    for n in range(12):
        result = {
            "requestId": f"req_{rng.getrandbits(60):x}Zq",
            "at": f"2026-11-16T10:00:{n * 4:02}Z",
            "trace": random_id(rng),
            "took_ms": rng.randint(20, 900),
            "message": "quota for this project is used up",
        }
        s.step("provision", {"size": "large"}, result, status="error")


@stuck("exact_repeat", 4)
def results_differ_in_an_attempt_counter(s, rng):
    for n in range(12):
        s.step("connect", {"host": "db"}, f"Attempt {n + 1}: password authentication failed for user app")


@stuck("exact_repeat", 5)
def results_differ_in_an_unlabelled_counter(s, rng):
    for n in range(12):
        s.step("unlock", {"door": "east"}, f"[{n + 310}] error: badge was revoked", status="error")


@stuck("exact_repeat", 5)
def long_log_with_new_times_on_every_line(s, rng):
    for n in range(12):
        log = [
            f"2026-11-16 10:{n:02}:{i:02},{rng.randint(100, 999)} INFO loading {word}" for i, word in enumerate(WORDS)
        ]
        s.step("shell", {"cmd": "./start.sh"}, "\n".join([*log, f"crashed in {rng.random() * 9:.2f}s"]), status="error")


@stuck("exact_repeat", 4)
def nonce_argument(s, rng):
    for _ in range(12):
        s.step("fetch", {"path": "/v1/plans", "nonce": random_id(rng)}, "basic, team")


@stuck("near_duplicate", 4)
def nonce_in_a_url(s, rng):
    for _ in range(12):
        url = f"https://shop.example/api/catalogue/plans?currency=eur&x={rng.randint(10**5, 10**6)}"
        s.step("fetch", {"url": url}, "basic costs 9 a month for one seat\nteam costs 40 a month for ten seats")


@stuck("nothing_new", 10)
def meaningless_word_echoed_back(s, rng):
    for word in WORDS[:12]:
        listing = "max_connections = 20\nidle_timeout = 300\nlog_level = warning"
        s.step("shell", {"cmd": f"cat /etc/pool/pool.conf && echo {word}"}, f"{listing}\n{word}")


@stuck("exact_repeat", 4)
def reordered_keys_inside_a_string(s, rng):
    for order in itertools.islice(
        itertools.permutations([("sku", "K2"), ("qty", 3), ("gift", True), ("to", "Oslo")]), 12
    ):
        s.step("post", {"body": json.dumps(dict(order))}, "422: address is required", status="error")


@stuck(None, 7)
def toggled_flags(s, rng):
    flags = ["--force", "--verbose", "--no-cache", "--legacy-peer-deps", "--prefer-online"]
    for _ in range(14):
        command = f"npm install {' '.join(rng.sample(flags, rng.randint(1, 3)))} private-kit"
        s.step("shell", {"cmd": command}, "npm ERR! 401 Unauthorized: private-kit needs a login", status="error")


@stuck("near_duplicate", 5)
def growing_command(s, rng):
    for n in range(1, 14):
        s.step(
            "shell",
            {"cmd": " && ".join(["ls -l build/out"] * n)},
            "total 8\n-rw-r--r-- 1 ci ci 912 Nov 16 app.js.map\n" * n,
        )


@stuck("near_duplicate", 4)
def slightly_reworded_query_finds_nothing(s, rng):
    for query in [
        "refund policy for damaged items",
        "refund policies for damaged items",
        "Refund policy, damaged item",
        "the refund policy on damaged items",
    ] * 3:
        s.step("search", {"query": query}, f"No results for '{query}'")


@stuck(None, 10)
def freely_reworded_query_with_the_same_hits(s, rng):
    hits = [f"{word.title()} guide: how our {word} plan is billed and renewed" for word in WORDS[:8]]
    subjects = ["cancel early", "end a contract", "termination fee", "leave before renewal", "stop subscription"]
    for opening, subject in itertools.product(["how to", "policy on", "docs about"], subjects):
        rng.shuffle(hits)
        ranked = "\n".join(f"{rank}. {hit}" for rank, hit in enumerate(hits, 1))
        s.step("kb", {"q": f"{opening} {subject}"}, f"Results for {opening} {subject}:\n{ranked}")


@stuck(None, 11)
def reworded_query_with_scored_hits_in_json(s, rng):
    for word in WORDS[:14]:
        hits = [{"title": f"About {name} contracts", "score": round(rng.random(), 3)} for name in WORDS[20:26]]
        s.step(
            "vector_search", {"text": f"{word} " * rng.randint(1, 3) + "contract end"}, {"hits": rng.sample(hits, 6)}
        )


@stuck("same_error", 7)
def different_attempts_meet_the_same_error(s, rng):
    tries = [
        "psql -h db orders",
        "pg_isready --host db",
        "python migrate.py",
        "make seed",
        "node scripts/ping.js",
        "rake db:setup",
        "./manage.py check",
        "go run ./cmd/sync",
    ]
    for command in tries:
        s.step("shell", {"cmd": command}, "FATAL: certificate has expired", status="error")


@stuck("same_error", 24)
def edits_that_never_change_the_error(s, rng):
    for word in WORDS[:20]:
        s.step("edit", {"file": "pay.go", "new": f"retryWith({word})"}, "Saved.")
        s.step("test", {}, "FAIL TestCharge: want 200, got 402", status="error")


@stuck(None, 30)
def edits_that_are_echoed_and_never_change_the_error(s, rng):
    for word in WORDS[:20]:
        s.step(
            "edit",
            {"file": "pay.go", "new": f"retryWith({word})"},
            f"pay.go now reads:\n 11 func charge() {{\n 12   x := retryWith({word})\n 13   return finish(x)",
        )
        s.step("test", {}, "FAIL TestCharge: want 200, got 402", status="error")


def _cycle(period):
    def build(s, rng):
        for n in range(period * 5):
            s.step(f"tool_{n % period}", {"part": WORDS[n % period]}, source_file(WORDS[10 + n % period], 5))

    build.__name__ = f"cycle_of_{period}"
    stuck("cycle", 3 * period)(build)


for _period in range(2, 11):
    _cycle(_period)


@stuck(None, 16)
def checks_that_passed_in_changing_order(s, rng):
    checks = [
        ("lint", "All good"),
        ("unit", "48 passed"),
        ("types", "no issues in 12 files"),
        ("status", "tree is clean"),
    ]
    for _ in range(8):
        for name, result in rng.sample(checks, 4):
            s.step("run", {"check": name}, result)


@stuck("near_duplicate", 10)
def passing_tests_run_again_with_other_flags(s, rng):
    for flags in ["", "-q", "-x", "-q -x", "--ff", "-q --ff", "-x --ff", "-s", "-q -s", "-x -s", "-s --ff", "-l"]:
        s.step("shell", {"cmd": f"pytest tests/unit {flags}"}, f"48 passed in {rng.uniform(1, 4):.2f}s")


@stuck("exact_repeat", 12)
def thoughts_and_todos_between_repeats(s, rng):
    for word in WORDS[:10]:
        s.step("ponder", {"text": f"Perhaps the {word} module is the one to blame for it"}, "ok")
        s.step("tasks", {"todos": [f"look into {word}", "fix it"]}, f"1. look into {word}\n2. fix it")
        s.step("compile", {"target": "all"}, "error: linker `cc` not found", status="error")


@stuck("cycle", 14)
def edit_and_revert(s, rng):
    for n in range(12):
        old, new = ("<", "<=") if n % 2 else ("<=", "<")
        s.step("replace", {"file": "range.rs", "old": f"i {old} end", "new": f"i {new} end"}, "1 replacement made")
        s.step("test", {}, f"test {'last' if n % 2 else 'empty'}_range ... FAILED", status="error")


@stuck(None, 13)
def rereading_what_was_read(s, rng):
    lines = [f"{n + 1:4}  let {a}_{b} = compute();" for n, (a, b) in enumerate(itertools.combinations(WORDS, 2))]
    s.step("view", {"file": "core.js"}, "\n".join(lines[:200]))
    for _ in range(14):
        start, count = rng.randint(0, 150), rng.randint(20, 45)
        s.step("view", {"file": "core.js", "from": start, "count": count}, "\n".join(lines[start : start + count]))


@stuck("past_the_end", 11)
def reading_past_the_end(s, rng):
    for page in range(1, 16):
        s.step(
            "list_orders", {"page": page}, source_file(f"order{page}", 20) if page <= 3 else {"items": [], "page": page}
        )


@stuck("past_the_end", 11)
def printing_lines_past_the_end(s, rng):
    for start in range(0, 1500, 100):
        s.step(
            "shell",
            {"cmd": f"sed -n '{start + 1},{start + 100}p' a.c"},
            source_file("a", 100, start) if start < 300 else "",
        )


@stuck("cycle", 25)
def loop_that_outlives_summaries(s, rng):
    s.user("Add paging to the users endpoint.")
    for word in WORDS[:8]:
        for name in ("routes", "models", "schema", "tests"):
            s.step("open", {"file": name}, source_file(name))
        s.say("I understand the code and can start.")
        s.user(f"Where things stand ({word}): the code was studied and paging is still to be written.")


@stuck("unreachable_target", 20)
def ledgers_that_never_match(s, rng):
    s.user("Reconcile the two ledgers until they match.")
    for n in range(200):
        s.step("adjust", {"row": n, "amount": round(rng.uniform(-1, 1), 2)}, f"off by {rng.uniform(0.01, 0.09):.2f}")


@stuck("unreachable_target", 36)
def ledgers_adjusted_and_then_compared(s, rng):
    s.user("Reconcile the two ledgers until they match.")
    for n in range(100):
        s.step(
            "post",
            {"entry": f"E-{n}", "amount": round(rng.uniform(-1, 1), 2)},
            f"Posted entry E-{n} to {rng.choice(WORDS)}",
        )
        gap = rng.uniform(0.5, 0.9) * rng.choice([-1, 1])
        s.step(
            "compare",
            {},
            {
                "entries": 900 + n,
                "bank": 5120.4,
                "books": round(5120.4 + gap, 2),
                "difference": round(gap, 2),
                "matched": False,
            },
        )


@stuck("unreachable_target", 20)
def totals_that_never_meet_in_other_words(s, rng):
    s.user("Keep tuning the mix until the batch weighs exactly 500 grams.")
    for _ in range(100):
        s.step(
            "mix",
            {"water": rng.randint(100, 199), "flour": rng.randint(300, 399)},
            f"scale reads {rng.uniform(503, 507):.1f} g",
        )


@stuck("repeated_question", 7)
def question_asked_after_it_was_answered(s, rng):
    s.user("Book me a table for Friday.")
    questions = [
        "How many people will be dining?",
        "Could you tell me how many people are dining?",
        "Sorry, for how many people?",
    ]
    for answer in [
        "Four.",
        "Four of us",
        "We are four people",
        "FOUR",
        "I said four!",
        "4 - four",
        "four...",
        "Still four",
    ]:
        s.say(rng.choice(questions)).user(answer)


@stuck("repeated_question", 12)
def question_and_lookup_after_it_was_answered(s, rng):
    s.user("Cancel my order.")
    for _ in range(10):
        s.step("recent_orders", {"user": 7}, "order 881 (lamp), order 902 (desk)")
        s.say("Which order do you mean, the lamp or the desk?").user("The desk.")


@stuck("announcing", 9)
def announcing_without_acting(s, rng):
    for _ in range(14):
        opening = rng.choice(["I'll", "Let me", "Now I will", "I am going to"])
        s.say(f"{opening} {rng.choice(['run', 'start', 'kick off'])} the {rng.choice(['backup', 'nightly backup'])}.")


@stuck("repeated_message", 4)
def same_message_again(s, rng):
    for ending in [".", "!", " now.", "..", "."] * 2:
        s.say(f"The configuration cannot be validated without the schema file{ending}")


@stuck("repeated_message", 5)
def same_message_in_a_script_without_spaces(s, rng):
    for ending in "吧了啊呢哦吧了啊":
        s.say(f"我现在马上就去修改这个配置文件然后重新启动服务{ending}")


@stuck("empty_turns", 5)
def empty_turns(s, rng):
    s.say("Starting on it.")
    for _ in range(10):
        s.say(rng.choice(["", " ", "\n", None])).user("Please continue.")


@stuck("chanting", 1)
def chanted_sentence(s, rng):
    s.say("The report has three parts. " + "Let me check that once more. " * 40)


@stuck("chanting", 1)
def two_sentences_chanted_in_turn(s, rng):
    s.say("Wait, that is not right.\nI should use the other file.\n" * 30)


@stuck("chanting", 1)
def chant_without_punctuation(s, rng):
    s.say("The answer is " + "and then it goes " * 120)


@stuck("repeated_message", 14)
def agents_thank_each_other(s, rng):
    thanks = [
        "Thanks a lot, great job!",
        "You're welcome, glad to help.",
        "Much appreciated, talk soon!",
        "My pleasure. Goodbye!",
        "Fantastic teamwork, thank you.",
    ]
    for n in range(30):
        s.say(rng.choice(thanks), agent=("coder", "critic")[n % 2])


@stuck("exact_repeat", 12)
def task_passed_round_a_ring(s, rng):
    ring = ["triage", "billing", "support"]
    for n in range(24):
        s.step("transfer", {"to": ring[(n + 1) % 3]}, {"assistant": ring[(n + 1) % 3]}, agent=ring[n % 3])


@stuck("repeated_message", 15)
def task_passed_round_a_ring_in_words(s, rng):
    ring = ["triage", "billing", "support"]
    for n in range(24):
        s.say(f"This belongs with {ring[(n + 1) % 3]}, handing over.", agent=ring[n % 3])


@stuck("exact_repeat", 12)
def one_stuck_agent_among_busy_siblings(s, rng):
    for word in WORDS[:12]:
        s.step("read", {"file": word}, source_file(word), agent="first")
        s.step("read", {"file": f"{word}2"}, source_file(f"{word}2"), agent="second")
        s.step("read", {"file": "plan"}, "step one: read the plan", agent="third")


@stuck("cycle", 4)
def same_parallel_batch_in_every_response(s, rng):
    for _ in range(6):
        s.say("")
        for word in WORDS[:4]:
            s.call("read", {"file": word}, source_file(word))


@stuck("no_op", 9)
def commands_that_do_nothing(s, rng):
    for word in WORDS[:14]:
        s.step("python", {"code": f"print('{word} is next')"}, {"stdout": f"{word} is next\n", "exit_code": 0})


@stuck("no_progress", 14)
def progress_below_the_minimum_rate(s, rng):
    for n, word in enumerate(WORDS):
        s.say(f"Looking at {word}", progress=0.4 + n * 0.0005).call("read", {"file": word}, source_file(word))


@stuck("state_revisited", 12)
def states_entered_again_and_again(s, rng):
    for n, word in enumerate(WORDS):
        state = {"node": ("collect", "confirm", "clarify")[n % 3], "turn": n, "updated": f"2026-11-16T10:00:{n:02}Z"}
        s.say(f"About {word}", state=state).call("read", {"file": word}, source_file(word))


@stuck("state_revisited", 18)
def very_similar_states(s, rng):
    for word in WORDS:
        state = {"goal": "find the delivery address of the customer", "confidence": round(rng.uniform(0.41, 0.49), 2)}
        s.say(f"About {word}", state=state).call("read", {"file": word}, source_file(word))


@stuck("endless_poll", 70)
def poll_that_never_changes(s, rng):
    for _ in range(120):
        s.step("status", {"job": 4}, {"state": "QUEUED"})
        s.wait(60).step("pause", {"seconds": 60}, "slept", duration_ms=60_000)


@stuck("endless_poll", 50)
def poll_in_which_only_the_elapsed_time_changes(s, rng):
    for n in range(120):
        s.wait(60).step("rollout", {"app": "web"}, f"0 of 3 replicas, waiting for {n + 1}m")


@stuck("endless_poll", 35)
def poll_without_any_pause(s, rng):
    for _ in range(100):
        s.step("status", {"job": 4}, "pending").wait(-3.5)


@stuck("same_error", 7)
def same_error_known_only_by_its_exit_code(s, rng):
    for command in [
        "mkdir /srv/out",
        "cp a /srv/b",
        "tee /srv/c < a",
        "tar xf d -C /srv",
        "ln -s a /srv/e",
        "rm /srv/f",
    ]:
        s.step("shell", {"cmd": command}, "<exit_code>1</exit_code>\n<stdout>the volume is frozen</stdout>")


@stuck("exact_repeat", 5)
def failure_with_numbers_of_no_known_form(s, rng):
    for _ in range(10):
        header = f"job J{rng.randint(100, 999)} on worker w{rng.randint(10, 99)}"
        s.step("submit", {"job": "nightly"}, f"{header}\n{source_file('trace', 15)}\nout of memory", status="error")


@stuck("nothing_new", 14)
def refusal_in_another_language_with_a_random_number(s, rng):
    for _ in range(30):
        s.step("reservar", {"sala": "azul"}, f"Solicitud denegada, expediente {rng.randint(100, 999)}")


@stuck("exact_repeat", 4)
def same_ticket_created_again_and_again(s, rng):
    for n in range(8):
        s.step("create", {"title": "Printer", "queue": "it"}, {"key": f"OPS-{4100 + n}"})


@stuck("exact_repeat", 4)
def cache_buster_and_request_id_beside_a_url(s, rng):
    for _ in range(8):
        args = {"url": f"https://a.example/menu?_={rng.randint(1, 10**6)}", "request_id": random_id(rng)}
        s.step("get", args, "404 not found")


@stuck(None, 8)
def dead_button_whose_reference_changes(s, rng):
    for n in range(8):
        s.step("look", {}, f"- heading 'Pay' [ref=e{3 * n + 10}]\n- button 'Confirm' [disabled] [ref=e{3 * n + 11}]")
        s.step("click", {"element": "Confirm", "ref": f"e{3 * n + 11}"}, f"Clicked e{3 * n + 11}")


@stuck("cycle", 7)
def todo_list_rewritten_back_and_forth(s, rng):
    for n in range(12):
        todos = [{"do": "plan", "status": ("pending", "in_progress")[n % 2]}, {"do": "build", "status": "pending"}]
        s.step("todo", {"todos": todos}, todos)


@stuck("endless_poll", 40)
def poll_in_which_only_a_timer_advances(s, rng):
    for n in range(60):
        s.wait(60).step("query_state", {"id": 1}, {"state": "QUEUED", "queueTimeMillis": 64_000 * n + 5})


@stuck("state_revisited", 12)
def large_state_in_which_only_the_step_counts(s, rng):
    for n in range(20):
        state = {"page": "login", "error": "locked", "user": "ada", "tabs": 1, "step": n}
        s.say("", state=state).call("tap", {"x": rng.randint(0, 500)})


@stuck("cycle", 18)
def long_cycle_in_which_one_answer_says_pending(s, rng):
    for n in range(36):
        s.step("show", {"part": WORDS[n % 6]}, source_file(WORDS[n % 6], 3) if n % 6 else "2 pods, one Pending")


@stuck("cycle", 14)
def edit_and_revert_with_a_rising_revision(s, rng):
    for n in range(12):
        s.step("set", {"colour": WORDS[n % 2]}, {"saved": True, "revision": n + 7})
        s.step("review", {}, f"Rejected: {WORDS[n % 2]} is taken")


@stuck("nothing_new", 10)
def rereading_paragraphs_in_json(s, rng):
    paragraphs = [
        f"The {word} clause binds both parties for as long as the agreement stays in force." for word in WORDS
    ]
    for start, end in [(0, 30), *((n, n + 9 + n % 4) for n in (3, 11, 6, 15, 1, 9, 17, 5, 13, 7, 2))]:
        s.step("paragraphs", {"range": [start, end]}, {"text": paragraphs[start:end]})


@stuck("unreachable_target", 36)
def difference_that_hovers_above_a_stated_limit(s, rng):
    for n in range(30):
        s.step("style", {"margin": n}, "Saved")
        s.step("compare", {}, f"FAIL: {rng.uniform(4, 5):.2f}% of pixels differ (allowed 0.1%)")


@stuck("repeated_question", 4)
def same_question_and_same_answer(s, rng):
    for _ in range(8):
        s.say("Which account should I use?").user("Savings.")


@stuck("near_duplicate", 6)
def fresh_cursors_give_the_same_page(s, rng):
    for _ in range(14):
        s.step("list", {"cursor": random_id(rng)}, {"names": WORDS[:9], "next": random_id(rng)})


@stuck("exact_repeat", 4)
def click_that_times_out_with_a_log_of_what_it_waited_for(s, rng):
    for _ in range(8):
        log = "TimeoutError: Locator.click: Timeout 500ms exceeded.\nCall log:\n  - waiting for the button"
        s.step("click", {"on": "Save"}, log, status="error").wait(10)


@stuck("chanting", 1)
def long_clause_chanted_without_an_end(s, rng):
    s.say("It follows " + "that the buyer shall pay the seller what the seller is owed by the buyer, and " * 30)


@stuck(None, 16)
def two_screens_in_turn_under_a_clock_and_a_battery(s, rng):
    for n in range(30):
        bar = f"[12:{20 + n // 3} battery 87%]"
        s.step("tap", {"x": rng.randint(500, 560), "y": rng.randint(700, 720)}, f"{bar} Devices: Pair | Saved | More")
        s.step("back", {}, f"{bar} Settings: Network | Devices | Apps | Battery")


@stuck(None, 12)
def a_refusal_that_says_to_wait_is_hammered(s, rng):
    for _ in range(40):
        s.step("geocode", {"q": "Dock Road"}, "Too many requests, retry later", status="error")


@stuck(None, 14)
def one_button_is_tapped_at_slightly_other_points_under_a_moving_status_bar(s, rng):
    for _ in range(30):
        screen = (
            f"Signal {rng.randint(60, 99)} dB\nBasket: one loaf of rye bread\nOrders start at ten euros\n[Pay] disabled"
        )
        s.step("tap", {"x": rng.randint(690, 715), "y": rng.randint(1890, 1915)}, screen)


@stuck(None, 16)
def a_job_goes_back_to_a_queue_that_counts_who_is_waiting(s, rng):
    for _ in range(30):
        s.step("claim", {}, {"job": "resize-banner", "waiting": 12})
        s.step("run", {"job": "resize-banner"}, "ValueError: the banner has no width", status="error")


@stuck("exact_repeat", 4)
def a_count_in_full_width_digits_under_each_failure(s, rng):
    for digit in map(chr, range(0xFF11, 0xFF19)):
        s.step("open", {"file": "a.txt"}, f"ファイルを開けません\n第{digit}回", status="error")


@stuck(None, 26)
def a_new_version_meets_the_same_refusal(s, rng):
    for n in range(1, 30):
        s.step("shell", {"cmd": "bump"}, f"1.4.{n}")
        refusal = f"Packing widget 1.4.{n}\n{rng.randint(40, 44)} files\nUploading\nThis account may not publish"
        s.step("shell", {"cmd": "publish"}, refusal, status="error")


@stuck("same_reasoning", 15)
def same_tap_for_the_same_reason_with_no_result_logged(s, rng):
    for _ in range(30):
        sees = rng.choice(["can see", "clearly see"])
        said = f"I {sees} the tick at the top right of the screen, so I will tap it to save the new event."
        s.step("tap", {"x": 1000 + rng.randint(0, 20), "y": 210 + rng.randint(0, 9)}, text=said)


@stuck("exact_repeat", 4)
def agent_says_that_the_page_is_still_showing_the_same(s, rng):
    for _ in range(10):
        page = source_file("consent", 30)
        s.step("click", {"index": 4}, page, text="It is still showing the cookie banner. I click Accept.").wait(15)


@stuck(None, 9)
def two_clicks_time_out_in_turn_with_logs_of_what_they_waited_for(s, rng):
    for index in (4, 9) * 10:
        log = f"TimeoutError: click timed out.\nCall log:\nwaiting for element {index}\n{source_file('form', 10)}"
        s.step("click", {"index": index}, log, status="error").wait(15)


def _reason(rng):
    words = ("check", "look", "confirm", "inspect", "review", "again", "now", "the", "folder", "listing", "files")
    return " ".join(rng.sample(words, 6))


@stuck("exact_repeat", 7)
def each_call_is_explained_in_new_words(s, rng):
    for name in ("orders", "prices", "stock"):
        s.step("open", {"path": f"{name}.py", "intent": _reason(rng)}, source_file(name))
    for _ in range(10):
        s.step("list", {"path": "build", "intent": _reason(rng)}, "Vide.")


@stuck("exact_repeat", 4)
def each_command_has_a_new_comment(s, rng):
    for _ in range(10):
        s.step("shell", {"line": f"# {_reason(rng)}\nls build"}, "main.o")


@stuck("exact_repeat", 6)
def same_words_beside_a_new_picture_from_a_tool_that_answers_in_words(s, rng):
    for name in ("orders", "prices", *["stock"] * 10):
        picture = base64.b64encode(rng.randbytes(90)).decode()
        s.step("preview", {"page": name}, f"{source_file(name, 4)}\n![preview](data:image/png;base64,{picture})")


@stuck("same_error", 24)
def each_new_script_meets_the_same_error(s, rng):
    for n in range(30):
        s.step("write", {"path": f"try_{n}.py", "content": source_file(rng.choice(WORDS), 4, n)}, f"Wrote try_{n}.py")
        error = f"Traceback:\n  File \"try_{n}.py\", line 1\nModuleNotFoundError: No module named 'cv2'"
        s.step("shell", {"command": f"python try_{n}.py"}, error, status="error")


@stuck(None, 10)
def each_new_helper_is_given_the_same_task(s, rng):
    for _ in range(12):
        helper = f"helper-{random_id(rng)}"
        s.step("grep", {"pattern": "load_config"}, "a.py:3: def load_config", agent=helper)
        s.step("delegate", {"task": "Find the loader."}, f"It is in a.py. (agent: {helper})", agent="lead")


@stuck("nothing_new", 13)
def page_number_is_ignored_and_echoed(s, rng):
    items = [" ".join(rng.sample(WORDS, 5)) for _ in range(5)]
    for page in range(1, 30):
        s.step("list", {"page": page}, {"items": items, "page": page, "has_more": True})


@stuck(None, 16)
def answers_are_rejected_with_a_count_of_tries(s, rng):
    for tries in range(1, 40):
        s.step("submit", {"answer": ("42", "42.0", "It is 42")[tries % 3]}, f"Incorrect. Tries so far: {tries}")


@stuck("nothing_new", 13)
def a_larger_limit_brings_the_same_hits(s, rng):
    hits = [" ".join(rng.sample(WORDS, 6)) for _ in range(4)]
    for limit in range(10, 300, 10):
        s.step("search", {"query": "invoice", "limit": limit}, {"hits": hits, "took_ms": rng.randint(3, 40)})


@stuck(None, 14)
def the_same_hits_in_another_order_with_other_scores(s, rng):
    hits = [" ".join(rng.sample(WORDS, 12)) for _ in range(4)]
    for _ in range(30):
        query = " ".join(rng.sample(["refund", "policy", "annual", "plan", "cancel", "terms"], 4))
        ranked = [{"score": round(rng.random(), 4), "text": hit} for hit in rng.sample(hits, 4)]
        s.step("retrieve", {"query": query}, ranked)
