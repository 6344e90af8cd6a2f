"""How a start of train.py can end. Ranks, status.json and the supervisor all use these words."""

RUNNING = "running"  # also what a crash leaves behind
STOPPED = "stopped"
FINISHED = "finished"
REFUSED = "refused"  # a user error
OUT_OF_MEMORY = "out of memory"

EXIT_STATUS = {STOPPED: 0, FINISHED: 0, REFUSED: 2, OUT_OF_MEMORY: 3}
