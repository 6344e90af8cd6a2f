"""The tools' own flags, whose mistakes read like those in a setting."""

import argparse
import math
from typing import Any, NoReturn

from zeroloop.config import UserError


class Parser(argparse.ArgumentParser):
    def __init__(self, command: str, description: str | None) -> None:
        # An abbreviation would stop working on the day that a similar flag is added.
        super().__init__(f"zeroloop {command}", description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. See {self.prog} --help.")

    def add_number(self, flag: str, kind: type, least: float, default: float | None, help: str) -> None:
        def read(text: str) -> Any:
            try:
                if least <= (value := kind(text)) < math.inf:
                    return value
            except ValueError:
                pass
            raise argparse.ArgumentTypeError(f"{text} is not a {'whole ' * (kind is int)}number of at least {least}")

        shown = "" if default is None else f" Default: {default}."
        self.add_argument(flag, type=read, default=default, metavar="N", help=help + shown)
