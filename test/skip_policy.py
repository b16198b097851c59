"""Pytest hooks: under CI, a skip fails unless its reason is listed here."""

import os
from collections import Counter

import pytest

ALLOWED_SKIP_REASONS = (
    "No module named 'cv_bridge'",  # It needs NumPy 1, so only `test-oldest` installs it.
    "PyPI's port of cv_bridge lacks this encoding",
    "No module named 'torch'",  # `test-core` installs it, and `test-oldest` does not.
    "the GPU works here",  # The test is of a machine without one.
    "cannot mount a read-only",  # Needs root.
)


def get_skip_reason(report):
    return report.longrepr[2].removeprefix("Skipped: ")


def fail_unlisted_skip(report):
    if os.environ.get("CI") and report.skipped and not hasattr(report, "wasxfail"):
        reason = get_skip_reason(report)
        if not any(allowed in reason for allowed in ALLOWED_SKIP_REASONS):
            report.outcome = "failed"
            report.longrepr = f"CI is set, and this skip is not in ALLOWED_SKIP_REASONS: {reason}"
    return report


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return fail_unlisted_skip((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return fail_unlisted_skip((yield))


def pytest_terminal_summary(terminalreporter):
    if reasons := Counter(map(get_skip_reason, terminalreporter.stats.get("skipped", []))):
        summary = "; ".join(f"{reason} ({count})" for reason, count in reasons.items())
        terminalreporter.write_line(f"Skipped because {summary}.", yellow=True)
