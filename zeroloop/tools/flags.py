"""The subcommands' argument parser. A bad flag raises UserError, as a bad setting does."""

import argparse
import math
from typing import NoReturn

from zeroloop.config import UserError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        # An abbreviated flag would stop working as soon as a similar flag is added.
        super().__init__(f"zeroloop {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def add_number(
        self, flag: str, number_type: type[int] | type[float], minimum: float, default: float | None, help: str
    ) -> None:
        """Add a flag that takes a finite number of at least `minimum`."""
        expected = "whole number" if number_type is int else "number"

        def parse(text: str) -> float:
            error = argparse.ArgumentTypeError(f"{text} is not a {expected} of at least {minimum}")
            try:
                value = number_type(text)
            except ValueError:
                raise error from None
            if not minimum <= value < math.inf:  # this also refuses NaN
                raise error
            return value

        if default is not None:
            help += f" Default: {default}."
        self.add_argument(flag, type=parse, default=default, metavar="N", help=help)
