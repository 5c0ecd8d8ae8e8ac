"""A pytest plugin that turns a skip into a failure, so that no test goes unrun without anyone noticing.

`.ci/run` loads it. Elsewhere tests may skip.
"""

import pytest

# How the reasons start for which a skip is allowed: what no installation can give a machine.
UNAVOIDABLE = (
    "JPD_REAL_DATA does not name the folder of real files",
    "this machine does not let a test make namespaces",
    "this machine does not let a test mount FUSE",
)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport():
    return _fail_if_skipped((yield))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_make_collect_report():
    return _fail_if_skipped((yield))


def _fail_if_skipped(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        path, line, message = report.longrepr
        if not message.removeprefix("Skipped: ").startswith(UNAVOIDABLE):
            report.outcome = "failed"
            report.longrepr = (
                f"{path}:{line}: {message}\nCI allows no such skip. Install what the test needs, in the "
                "extra `dev` or in .ci/run. If that cannot help, list the reason in tests/no_skips.py."
            )
    return report
