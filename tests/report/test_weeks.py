from datetime import UTC, datetime
from zoneinfo import ZoneInfo

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stallwatch.config import load_config
from stallwatch.errors import ConfigError, InputError
from stallwatch.report import Week

# Clocks change on a Sunday night, at midnight, by half an hour, and a day is skipped.
ZONES = [UTC, *map(ZoneInfo, ["Europe/Paris", "Asia/Tehran", "Australia/Lord_Howe", "Pacific/Apia"])]


@pytest.mark.parametrize(
    ("text", "week", "previous"),
    [
        ("2027-W01", "2027-W01", "2026-W53"),
        ("2026-W01", "2026-W01", "2025-W52"),
        ("2027-01-03", "2026-W53", "2026-W52"),
        ("2025-12-29", "2026-W01", "2025-W52"),
        (" 2026w7 ", "2026-W07", "2026-W06"),
    ],
)
def test_names_across_year_ends(text, week, previous):
    parsed = Week.parse(text, UTC)
    assert (str(parsed), str(parsed.shifted(-1))) == (week, previous)


@pytest.mark.parametrize(
    ("text", "reason"),
    [("2025-W53", "2025 has weeks 1 to 52"), ("2026-W00", "1 to 53"), ("47", "like 2026-W47"), ("0001-W01", "not a")],
)
def test_a_week_that_does_not_exist(text, reason):
    with pytest.raises(InputError, match=reason):
        Week.parse(text, UTC)


def test_a_week_follows_the_local_clock():
    week = Week.parse("2026-W43", ZoneInfo("Europe/Paris"))
    assert datetime.fromtimestamp(week.start, UTC) == datetime(2026, 10, 18, 22, tzinfo=UTC)
    assert week.end - week.start == 169 * 3600


@given(st.integers(10**9, 4 * 10**9), st.sampled_from(ZONES))
def test_every_moment_is_in_exactly_its_week(moment, zone):
    week = Week.containing(moment, zone)
    assert week.start <= moment < week.end
    assert Week.containing(week.start, zone) == week == Week.parse(str(week), zone)
    assert Week.containing(week.start - 1, zone) == week.shifted(-1)


def test_an_unknown_time_zone_is_a_config_error():
    with pytest.raises(ConfigError, match="Europe/Paris"):
        load_config(overrides={"report.timezone": "Mars/Olympus"})
