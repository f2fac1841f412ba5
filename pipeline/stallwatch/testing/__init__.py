"""Assertions for an agent's own test suite. They raise `AssertionError`, so any test runner will do."""

from stallwatch.testing.first_message import RISKY_TOOLS, SAFE_TOOLS, acheck_first_message, check_first_message
from stallwatch.testing.transcripts import assert_no_loop

__all__ = ["RISKY_TOOLS", "SAFE_TOOLS", "acheck_first_message", "assert_no_loop", "check_first_message"]
