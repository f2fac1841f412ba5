"""Usage: DRIVER SESSIONS RESULTS CPU_SECONDS. Each line of SESSIONS holds one session's events, and gets one line in
RESULTS: the `seq` of the first alarm or null, and the detector's CPU seconds. At the cap SIGPROF ends the process.
"""

import gc
import importlib
import json
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from benchmarks.peer_drivers.sessions import Stopwatch


def refuse_network(*arguments: object, **_: object) -> NoReturn:
    # Not an OSError, which libraries swallow: an attempt must be seen.
    raise SystemExit(f"A peer tried to use the network: {arguments}")


def main(driver: str, sessions: str, results: str, cpu_seconds: str) -> None:
    socket.getaddrinfo = socket.socket.connect = socket.socket.connect_ex = socket.socket.sendto = refuse_network
    alarms = importlib.import_module(f"benchmarks.peer_drivers.{driver}").alarms
    # Otherwise a peer with many imports would pay for them in every full collection.
    gc.freeze()
    signal.setitimer(signal.ITIMER_PROF, float(cpu_seconds))
    with Path(sessions).open("rb") as lines, Path(results).open("w", buffering=1) as out:
        for line in lines:
            stopwatch = Stopwatch()
            first = min(alarms(json.loads(line), stopwatch), default=None)
            out.write(json.dumps([first, stopwatch.seconds]) + "\n")
    signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main(*sys.argv[1:])
