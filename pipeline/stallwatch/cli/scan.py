"""`stallwatch scan`."""

import gc
from contextlib import ExitStack

import click

from stallwatch.cli.options import exit_if_failing, fail_on_option, json_option, with_config
from stallwatch.cli.output import print_json, reading_progress
from stallwatch.cli.reading import exit_if_unread, format_option, paths_argument, print_problems
from stallwatch.config import Config
from stallwatch.readers import ReadReport, find_files
from stallwatch.scan.run import scan_files, total_size
from stallwatch.scan.totals import Totals


@click.command("scan")
@paths_argument
@format_option
@json_option
@fail_on_option
@click.option("--explain", metavar="SESSION", help="Show how each step of this session was judged.")
@with_config()
def command(
    config: Config,
    paths: tuple[str, ...],
    format_name: str | None,
    as_json: bool,
    fail_on: str | None,
    explain: str | None,
) -> None:
    """Find stuck sessions in files, folders or - (standard input). Nothing is stored."""
    files, report, totals = find_files(paths), ReadReport(), Totals()
    if explain is not None:
        from stallwatch.cli.explain import explain_session

        explain_session(explain, files, config, report, format_name=format_name, as_json=as_json)
        return exit_if_unread(report, paths)
    # Detection makes many small objects and no cycles, so the collector would only cost time.
    gc.freeze()
    gc.set_threshold(200_000)
    with ExitStack() as stack:
        with reading_progress("Scanning", total_size(files)) as on_progress:
            scan = scan_files(files, config, report, format_name=format_name, on_progress=on_progress)
            sessions = stack.enter_context(scan)
        for session in sessions:
            totals.add(session)
            if as_json:
                for alert in session.alerts:
                    print_json(alert)
    print_problems(report)
    if not as_json and totals.sessions:
        from stallwatch.cli.scan_summary import print_summary

        print_summary(
            totals, report, sorted(name for name in totals.task_types if not sessions.has_baseline(name)), config
        )
    exit_if_unread(report, paths)
    return exit_if_failing(totals.most_severe(), fail_on)
