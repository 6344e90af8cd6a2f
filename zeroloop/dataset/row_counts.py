"""Counting the rows that were read, and those that were truncated, dropped or otherwise worth a remark."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

MAX_EXAMPLES = 3  # rows whose location is shown for each remark


@dataclass
class RowCounts:
    num_read: int = 0
    counts: dict[str, int] = field(default_factory=dict)  # by remark
    examples: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # by remark: (source index, location)

    def add_row(self, remarks: Iterable[str], source_index: int, location: str) -> None:
        self.num_read += 1
        for remark in dict.fromkeys(remarks):
            self.add_remark(remark, 1, [(source_index, location)])

    def merge(self, other: "RowCounts") -> None:
        self.num_read += other.num_read
        for remark, count in other.counts.items():
            self.add_remark(remark, count, other.examples[remark])

    def add_remark(self, remark: str, count: int, examples: list[tuple[int, str]]) -> None:
        self.counts[remark] = self.counts.get(remark, 0) + count
        self.examples[remark] = (self.examples.get(remark, []) + examples)[:MAX_EXAMPLES]

    def format_remarks(self, source_labels: Sequence[str]) -> list[str]:
        """A line for each remark, such as "  2 cut to cutoff_len 30 [line 3; line 8]"."""
        lines = []
        for remark, count in self.counts.items():
            locations = []
            for source_index, location in self.examples[remark]:
                if len(source_labels) > 1:
                    location = f"{source_labels[source_index]}, {location}"
                locations.append(location)
            if count > MAX_EXAMPLES:
                locations.append("...")
            lines.append(f"  {count:,} {remark} [{'; '.join(locations)}]")
        return lines
