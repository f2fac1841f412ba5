"""Runs traffic through real processes while things go wrong, and compares the outcome with a calm run."""
