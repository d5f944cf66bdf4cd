"""The exit codes of `tune`."""

DONE = 0
FAILED = 1
BAD_INPUT = 2
SLO_MISSED = 3
INCONCLUSIVE = 4
INTERRUPTED = 130  # as shells report SIGINT

OF_VERDICT = {"pass": DONE, "fail": SLO_MISSED, "inconclusive": INCONCLUSIVE}
