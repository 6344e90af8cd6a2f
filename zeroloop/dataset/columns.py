"""Which column of a row holds which part of an example: the prompt, the response, the messages and so on."""

from zeroloop.config import Settings
from zeroloop.dataset.record import ColumnMap, Record, normalize_name

# The usual column names for each part, in order of preference. The parts are named as in dataset_info.json.
DEFAULT_COLUMNS = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "problem", "query", "input"),
    "query": ("input", "context"),  # appended to the prompt, after a newline
    "response": ("output", "response", "completion", "answer", "solution"),
    "system": ("system", "system_prompt"),
    "history": ("history",),
    "tools": ("tools", "functions"),
    "text": ("text",),
}
PARTS_WITH_SETTING = ("messages", "prompt", "query", "response", "system", "text")  # such as prompt_column
OPTIONAL_PARTS = ("query", "system", "history", "tools")


def columns_from_settings(settings: Settings) -> dict[str, str]:
    """The columns that the user has named, by part."""
    columns = {}
    for part in PARTS_WITH_SETTING:
        if name := getattr(settings, f"{part}_column"):
            columns[part] = normalize_name(name)
    return columns


def known_columns(settings: Settings) -> set[str]:
    """Every name that a column with a part may have."""
    default_names = {name for names in DEFAULT_COLUMNS.values() for name in names}
    return default_names | {"input_ids"} | set(columns_from_settings(settings).values())


def find_columns(record: Record, column_map: ColumnMap) -> dict[str, str]:
    """The column for each part that this row has.

    A required column that `column_map` names is returned even if the row lacks it, so that reading it fails clearly.
    """
    columns = {part: name for part, name in column_map.items() if part in DEFAULT_COLUMNS}
    for part, default_names in DEFAULT_COLUMNS.items():
        if part in column_map:
            if part in OPTIONAL_PARTS and column_map[part] not in record:
                del columns[part]
            continue
        candidates = [name for name in default_names if name in record and name not in columns.values()]
        if candidates:
            columns[part] = choose_column(record, part, candidates)
    return columns


def choose_column(record: Record, part: str, candidates: list[str]) -> str:
    """The first candidate that is not empty. The report mentions another whose content is thereby ignored."""
    non_empty = [name for name in candidates if record.peek(name) not in ("", [])]
    if not non_empty:
        return candidates[0]
    chosen, *others = non_empty
    # Alpaca's `input` is not ignored when it loses to `instruction`: it becomes the query.
    ignored = [name for name in others if name != "input" and record.peek(name) != record.peek(chosen)]
    if ignored:
        record.note(f"have both {chosen} and {ignored[0]}; {chosen} is used, unless {part}_column is set")
    return chosen
