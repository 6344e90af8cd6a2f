"""The training log, monitors, throughput and the profiler."""
