"""What speed.py sends to a process of contender.py, as one line of JSON."""

from dataclasses import dataclass

from workloads import TIMED_WINDOWS, Options

IMPORTED_FILE = "imported"  # the process makes it in its working folder once its imports are done


@dataclass
class Job:
    tool: str
    settings: Options  # the workload, as zeroloop's settings
    options: Options  # the entry's own
    rows_file: str  # for the peers: the tokenized rows, in the order in which zeroloop takes them
    output_dir: str
    result_file: str
    # The process makes this file after its warm-up, and then waits for a line on stdin before it is timed.
    # With None it neither waits nor exits early, as the whole process is what is timed.
    ready_file: str | None
    warmup_steps: int
    window_steps: int
    total_steps: int  # any steps beyond the last window are profiled

    @property
    def last_timed_step(self) -> int:
        return self.warmup_steps + TIMED_WINDOWS * self.window_steps
