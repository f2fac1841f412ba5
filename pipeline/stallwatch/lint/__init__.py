"""Checks prompts for wording that sends an agent into a loop."""

from stallwatch.lint.files import Finding, lint_file, lint_text, prompt_files
from stallwatch.lint.rules import RULE_NAMES

__all__ = ["RULE_NAMES", "Finding", "lint_file", "lint_text", "prompt_files"]
