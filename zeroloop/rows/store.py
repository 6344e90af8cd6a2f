"""Prepared rows."""

import hashlib

import numpy as np


class Rows:
    def __init__(self, rows: list[list[dict[str, np.ndarray]]], stop_ids: set[int]) -> None:
        self.rows, self.stop_ids = rows, stop_ids
        sequences = [sequence for row in rows for sequence in row]
        self.lengths = np.array([sum(len(each["labels"]) for each in row) for row in rows])
        self.trained = np.array([sum((each["labels"][1:] != -100).sum() for each in row) for row in rows])
        self.longest = max(len(each["labels"]) for each in sequences)
        self.largest_id = max(int(each["input_ids"].max()) for each in sequences)
        self.fingerprint = hashlib.sha256(b"".join(v.tobytes() for s in sequences for v in s.values())).hexdigest()

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> list[dict[str, np.ndarray]]:
        return self.rows[index]
