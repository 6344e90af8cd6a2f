"""Timing a training loop from inside it. Every tool is timed by this one class."""

import json
import os
import sys
import time
from pathlib import Path

import torch
from job import Job
from report import Result
from torch import Tensor

GIB = 2**30


class Stopwatch:
    """Call `step` after every optimizer step. It waits for the GPU only at step 1 and at the edges of the windows."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.result: Result = {"speeds": []}
        self.losses: list[Tensor] = []  # left on the device, since reading one is a host sync
        self.window_tokens: int | Tensor = 0
        self.window_started = 0.0
        self.started = time.time()

    def step(self, tokens: int | Tensor, loss: Tensor) -> None:
        job = self.job
        self.window_tokens += tokens
        self.losses.append(loss)
        step = len(self.losses)
        if step == 1:
            float(loss)  # waits until the GPU has computed it
            self.result["start_up"] = time.time() - self.started

        if step > job.last_timed_step:
            self.profile(step)
        elif step >= job.warmup_steps and (step - job.warmup_steps) % job.window_steps == 0:
            self.start_next_window(step)

        if job.ready_file and step == job.total_steps:  # an orderly exit would keep the next entry waiting
            sys.stdout.flush()
            os._exit(0)

    def start_next_window(self, step: int) -> None:
        """End the warm-up or a timed window. What is done between two windows is not timed."""
        on_gpu = torch.cuda.is_available()
        if on_gpu:
            torch.cuda.synchronize()
        if step == self.job.warmup_steps:
            self.wait_for_turn()
        else:
            self.result["speeds"].append(int(self.window_tokens) / (time.perf_counter() - self.window_started))
        self.result["losses"] = [float(loss) for loss in self.losses]
        self.result["peak_gib"] = torch.cuda.max_memory_allocated() / GIB if on_gpu else 0
        self.result["reserved_gib"] = torch.cuda.max_memory_reserved() / GIB if on_gpu else 0
        self.write_result()
        self.window_tokens = 0
        self.window_started = time.perf_counter()

    def wait_for_turn(self) -> None:
        """Tell speed.py that the warm-up is over, and wait until nothing else is running."""
        if self.job.ready_file:
            Path(self.job.ready_file).touch()
            sys.stdin.readline()

    def profile(self, step: int) -> None:
        """Record each kernel's milliseconds and calls a step, over the steps that follow the last window."""
        start_step = self.job.last_timed_step + 1
        if step == start_step:
            self.profiler = torch.profiler.profile()
            self.profiler.start()
        elif step == self.job.total_steps:
            self.profiler.stop()
            steps = step - start_step
            kernels = [
                (event.device_time_total / steps / 1000, event.count / steps, event.key)
                for event in self.profiler.key_averages()
                # An annotation spans kernels, and would count them twice.
                if event.device_type.name == "CUDA" and not event.is_user_annotation
            ]
            self.result["profile"] = sorted(kernels, reverse=True)
            self.write_result()

    def write_result(self) -> None:
        Path(self.job.result_file).write_text(json.dumps(self.result))
