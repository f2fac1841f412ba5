"""Runs a stream of events through the detection core, on the events' own clock."""

import time
from collections import OrderedDict
from collections.abc import Iterable
from pathlib import Path

from stallwatch.config.detection import DetectionConfig
from stallwatch.detect import Detector, SessionState, StepEvidence
from stallwatch.events import Event, SessionEnd
from stallwatch.scan.spool import POINT, Judged, write_session

# Ended sessions stay this long, so that a late event or a duplicated stretch still finds them.
_ENDED_KEPT = 2000
# Past this many events the timeline keeps one in every hundredth of the session's length.
_EXACT_POINTS = 2000


def first_pass(events: Iterable[Event], config: DetectionConfig, spool_path: Path, *, with_peaks: bool) -> float:
    """Write each session to the spool, and return the latest time in the input."""
    steps: list[StepEvidence] = []
    observe = Detector(config, on_step=steps.append if with_peaks else None).observe
    sessions: dict[str, Judged] = {}
    ended: OrderedDict[str, None] = OrderedDict()
    # Remembering only a hash keeps a second copy of a whole file from counting twice.
    written: dict[int, int] = {}
    now, latest = time.time(), 0.0
    with spool_path.open("wb") as spool:
        for event in events:
            session = sessions.get(event.session_id)
            if session is None:
                if (event.seq or 0) <= written.get(hash(event.session_id), -1):
                    continue
                session = sessions[event.session_id] = Judged(SessionState(session_id=event.session_id))
            state = session.state
            if event.ts is not None and event.ts > latest:
                latest = event.ts
            counted = state.events
            if alerts := observe(state, event, event.ts or state.last_event_at or now):
                session.alerts += alerts
                if state.stuck and session.usage_at_page is None:
                    session.usage_at_page = state.usage()
            if steps:
                step = steps.pop()
                session.peaks[step.limit] = max(session.peaks.get(step.limit, 0.0), step.score)
            if type(event) is SessionEnd:
                ended[event.session_id] = None
                if len(ended) > _ENDED_KEPT and (oldest := sessions[ended.popitem(last=False)[0]]).state.ended:
                    write_session(spool, sessions.pop(oldest.state.session_id))
                    written[hash(oldest.state.session_id)] = oldest.state.last_seq
            elif state.events > counted and not state.ended:
                _add_point(session, event.seq or 0)
        for session in sessions.values():
            session.state.loops = None
            write_session(spool, session)
    return latest


def _add_point(session: Judged, seq: int) -> None:
    state = session.state
    if state.events <= _EXACT_POINTS or state.events % (1 << (state.events // 100).bit_length()) == 0:
        session.timeline += POINT.pack(
            seq,
            state.last_event_at,
            state.assistant_turns,
            state.tool_calls,
            state.retries,
            state.tokens,
            state.cost_usd,
        )
