"""The `optimizer.params` of a DeepSpeed config whose optimizer is Muon."""

import math

from zeroloop.config.ds_config import Section
from zeroloop.config.messages import UserError

UPPER_LIMITS = {"momentum": 1, "muon_lr": math.inf, "adam_lr": math.inf}  # each is at least 0, and below this
NS_METHODS = ("gram", "standard")  # DeepSpeed's two forms of the Newton-Schulz iteration


def split_muon_params(params: Section, path: str) -> tuple[Section, Section]:
    """The keys that only Muon has, checked, and those that it shares with Adam."""
    muon_params = {key: value for key, value in params.items() if key in UPPER_LIMITS or key == "ns_method"}
    for key, limit in UPPER_LIMITS.items():
        value = params.get(key, 0)
        if type(value) not in (int, float) or not 0 <= value < limit:
            allowed = "of 0 or more" if limit == math.inf else f"of at least 0 and below {limit}"
            raise UserError(f"optimizer.params.{key} in {path} is {value!r}. Write a number {allowed}.")
    if params.get("ns_method", "gram") not in NS_METHODS:
        raise UserError(f"optimizer.params.ns_method in {path} is {params['ns_method']!r}. Choose gram or standard.")
    if not params.get("adam_w_mode", True):
        raise UserError(f"optimizer.params.adam_w_mode in {path} is false, but Muon runs only with AdamW. Remove it.")
    return muon_params, {key: value for key, value in params.items() if key not in muon_params}
