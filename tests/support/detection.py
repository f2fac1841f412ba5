"""Runs scripted sessions through the detection core."""

from stallwatch.detect import Detector, SessionState


def run(script, config=None, baselines=None):
    """The detector, the final state and every alert."""
    detector, state = Detector(config, baselines), SessionState(session_id=script.session_id)
    alerts = [alert for event in script.events for alert in detector.observe(state, event, event.ts)]
    return detector, state, alerts


def alerts_of(script, config=None, baselines=None):
    return run(script, config, baselines)[2]


def pages_of(script, config=None):
    return [alert for alert in alerts_of(script, config) if alert.severity == "P1"]
