"""One module per detector, run inside that detector's environment by `benchmarks.peers`.

Each has `alarms(events, stopwatch)`. It takes one session's events as dicts, yields the `seq` of every event at which
the detector would stop the agent, and runs only the detector's own work under the stopwatch.
"""
