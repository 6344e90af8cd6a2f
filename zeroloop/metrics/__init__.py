"""The training log, monitors, throughput and the profiler."""

# What they write in the run folder.
LOG = "trainer_log.jsonl"
PLOT = "training_loss.png"
TENSORBOARD = "tensorboard"
