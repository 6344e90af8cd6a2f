"""Getting between `engine.save_checkpoint` and the files that it writes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from deepspeed import DeepSpeedEngine


@contextmanager
def wrap_checkpoint_writes(engine: DeepSpeedEngine, wrapper: Callable[..., object]) -> Iterator[None]:
    """Write each file by `wrapper(write, *arguments)`, which may try again.

    `save_checkpoint` as a whole cannot be tried again, since the ranks that succeeded wait in its barrier.
    """
    writer = engine.checkpoint_engine
    save = writer.save
    writer.save = lambda state_dict, path: wrapper(save, state_dict, path)
    engine._copy_recovery_script = lambda folder: None  # it bypasses the writer, and its scripts cannot read our files
    try:
        yield
    finally:
        del writer.save, engine._copy_recovery_script
