"""`stallwatch lint`"""

import os
from pathlib import Path

import click

from stallwatch.cli.options import json_option, with_config
from stallwatch.cli.output import print_json, say, warn
from stallwatch.config import Config
from stallwatch.errors import InputError
from stallwatch.lint import RULE_NAMES, Finding, lint_file, prompt_files


@click.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(path_type=Path, readable=False))
@json_option
@click.option("--github", is_flag=True, help="Print GitHub annotations [default: on in GitHub Actions].")
@click.option("--ignore", multiple=True, type=click.Choice(RULE_NAMES), help="Leave out a rule; may be repeated.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out files or folders; may be repeated.")
@with_config()
def command(
    config: Config, paths: list[Path], as_json: bool, github: bool, ignore: list[str], exclude: list[str]
) -> None:
    """Check prompts for wording that causes loops.

    Reads text, Markdown, YAML, JSON, TOML and Python string literals, in files or folders.
    Exits 1 on findings, and 2 if a file could not be read.
    """
    if as_json and github:
        raise click.UsageError("choose one of --json and --github")
    annotate = github or os.environ.get("GITHUB_ACTIONS") == "true"
    show = print_json if as_json else _print_annotation if annotate else _print_finding
    files = prompt_files(paths, exclude)
    if not files and not exclude:
        raise InputError(f"no text, Markdown, YAML, JSON, TOML or Python files in {', '.join(map(str, paths))}")
    found = unread = 0
    for file in files:
        try:
            findings = [finding for finding in lint_file(file) if finding.rule not in ignore]
        except InputError as error:
            warn(str(error))
            unread += 1
            continue
        for finding in findings:
            show(finding)
        found += len(findings)
    if not as_json:
        say(f"{_count(found, 'finding')} in {_count(len(files) - unread, 'file')}.", "bold")
    raise click.exceptions.Exit(2 if unread else 1 if found else 0)


def _count(number: int, noun: str) -> str:
    return f"{number or 'No'} {noun}{'' if number == 1 else 's'}"


def _print_finding(finding: Finding) -> None:
    say(f"{finding.path}:{finding.line}: {finding.rule}: {finding.message}")
    say(f"    fix: {finding.fix}", "dim")


def _print_annotation(finding: Finding) -> None:
    path = _escape(finding.path).replace(":", "%3A").replace(",", "%2C")
    say(
        f"::error file={path},line={finding.line},title={finding.rule}::" + _escape(f"{finding.message}\n{finding.fix}")
    )


def _escape(text: str) -> str:
    return text.replace("%", "%25").replace("\r", "%0D").replace("\n", "%0A")
