"""What a command's exit code means."""

DONE, FAILED, BAD_INPUT, SLO_MISSED, INCONCLUSIVE, INTERRUPTED = 0, 1, 2, 3, 4, 130
OF_VERDICT = {"pass": DONE, "fail": SLO_MISSED, "inconclusive": INCONCLUSIVE}
