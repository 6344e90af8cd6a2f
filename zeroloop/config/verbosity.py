"""Keeping the libraries' own logging out of the run's output."""

import logging
import os
import warnings


def silence_libraries() -> None:
    """Keep their errors and the download progress bars. Setting TRANSFORMERS_VERBOSITY brings the rest back."""
    import huggingface_hub.utils
    import transformers

    # Torch warns about how DeepSpeed calls it, which no user can change.
    warnings.filterwarnings("ignore", r"`torch\.distributed\.", FutureWarning)
    if "TRANSFORMERS_VERBOSITY" in os.environ:
        return
    for library in ("DeepSpeed", "bitsandbytes"):
        logging.getLogger(library).setLevel(logging.ERROR)
    transformers.logging.set_verbosity_error()

    download_bars_were_on = not huggingface_hub.utils.are_progress_bars_disabled()
    transformers.logging.disable_progress_bar()  # this turns off the Hub's bars too
    if download_bars_were_on:
        huggingface_hub.utils.enable_progress_bars()
