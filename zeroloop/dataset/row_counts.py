"""Counting what became of the rows: those that were read, cut, dropped or worth a remark, and their unused fields."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from zeroloop.dataset.record import WARNING

MAX_EXAMPLES = 3  # rows whose location is shown for each remark
MAX_UNUSED_FIELDS = 100  # a dataset whose keys are its data would otherwise fill the memory and the screen
OTHER_FIELDS = "further fields"


@dataclass
class RowCounts:
    """Its rows are those of the sources. `encode` may make several training rows of one."""

    num_read: int = 0
    num_kept: int = 0
    counts: dict[str, int] = field(default_factory=dict)  # by remark
    examples: dict[str, list[tuple[int, str]]] = field(default_factory=dict)  # by remark: (source index, location)
    unused: dict[str, int] = field(default_factory=dict)  # by field, such as "column id": the rows that have it
    num_tokens_cut: int = 0
    longest_cut: int = 0  # the length of the longest row that was cut, before the cut

    def add_row(self, remarks: Iterable[str], source_index: int, location: str) -> None:
        self.num_read += 1
        for remark in dict.fromkeys(remarks):
            self.add_remark(remark, 1, [(source_index, location)])

    def merge(self, other: "RowCounts") -> None:
        self.num_read += other.num_read
        self.num_kept += other.num_kept
        for remark, count in other.counts.items():
            self.add_remark(remark, count, other.examples[remark])
        for name, count in other.unused.items():
            self.add_unused(name, count)
        self.add_cut(other.num_tokens_cut, other.longest_cut)

    def add_remark(self, remark: str, count: int, examples: list[tuple[int, str]]) -> None:
        self.counts[remark] = self.counts.get(remark, 0) + count
        self.examples[remark] = (self.examples.get(remark, []) + examples)[:MAX_EXAMPLES]

    def add_unused(self, name: str, count: int = 1) -> None:
        if name not in self.unused and len(self.unused) >= MAX_UNUSED_FIELDS:
            name = OTHER_FIELDS
        self.unused[name] = self.unused.get(name, 0) + count

    def add_cut(self, num_tokens_cut: int, full_length: int) -> None:
        self.num_tokens_cut += num_tokens_cut
        self.longest_cut = max(self.longest_cut, full_length)

    def format_remarks(self, source_labels: Sequence[str]) -> list[str]:
        """A line for each remark, such as "  2 cut to cutoff_len 30 [line 3; line 8]", and one for unused fields."""
        lines = []
        for remark, count in self.counts.items():
            locations = []
            for source_index, location in self.examples[remark]:
                if len(source_labels) > 1:
                    location = f"{source_labels[source_index]}, {location}"
                locations.append(location)
            if count > MAX_EXAMPLES:
                locations.append("...")
            if remark.startswith(WARNING):
                line = f"{WARNING}{count:,} of {self.num_read:,} rows {remark.removeprefix(WARNING)}"
            else:
                line = f"  {count:,} {remark}"
            lines.append(f"{line} [{'; '.join(locations)}]")

        if self.unused:
            fields = [f"{name} ({count:,})" for name, count in self.unused.items()]
            lines.append(f"  Not used (in how many rows): {', '.join(fields)}")
        return lines
