"""Reading and writing a recipe's YAML. No error quotes a line of the file, which may hold a token or a password."""

import re
from pathlib import Path

import yaml

from zeroloop.config.limits import MAX_CONFIG_BYTES, MAX_DEPTH, MAX_VALUES, too_deep
from zeroloop.config.messages import HF_TOKEN, UserError, without_secrets
from zeroloop.config.text import read_text, without_code_fence
from zeroloop.config.values import RawValue, RawValues, SettingValues, check_written_counts

RECIPE_FORMAT = "Write one `setting: value` a line."
SETTING_NAME = re.compile(r"[\w.<]+")
EXPONENT_FORM = re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$")
NO_BREAK_SPACE = re.compile(r"^ *(?:[\w-]+:)?\xa0", re.MULTILINE)  # as in text that was copied from a web page
# PyYAML's messages quote its own tokens, such as '<block end>', single characters, and the user's anchors and tags.
USERS_WORD = re.compile(r"""(?<=alias|nchor|andle|e tag) ['"].*""")


class RecipeLoader(yaml.SafeLoader):
    """YAML's usual types, except that 1e-6 is a number and a date stays text, as in JSON."""


class RecipeDumper(yaml.SafeDumper):
    """Puts quotes around whatever text `RecipeLoader` would take for a number."""


RecipeLoader.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT_FORM, "-+.0123456789")
RecipeDumper.add_implicit_resolver("tag:yaml.org,2002:float", EXPONENT_FORM, "-+.0123456789")
RecipeLoader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def load_recipe(path: Path) -> RawValues:
    return parse_recipe(read_recipe_text(path), path)


def read_recipe_text(path: Path) -> str:
    return read_text(path, "recipe", MAX_CONFIG_BYTES)


def parse_recipe(text: str, path: Path) -> RawValues:
    """A recipe's keys, spelt as settings are, with their values still as text. `path` is only for errors."""
    return read_keys(compose_recipe(text, path), path)


def dump_recipe(values: SettingValues) -> str:
    """The text that reads back as `values`. A mapping keeps its order, which a chat template may write out."""
    return yaml.dump(dict(sorted(values.items())), Dumper=RecipeDumper, allow_unicode=True, sort_keys=False)


def compose_recipe(text: str, path: Path) -> yaml.MappingNode:
    """The recipe's nodes, which keep duplicate keys and line numbers, if it is a YAML mapping within the limits."""
    label = f"The recipe {path}"
    text = without_code_fence(text)
    try:
        check_written_size(text, label)
        root = yaml.compose(text, RecipeLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{label} is not valid YAML: {describe_error(error, text)}. {RECIPE_FORMAT}") from None
    if not isinstance(root, yaml.MappingNode):
        raise UserError(f"{label} holds no settings. {RECIPE_FORMAT}")
    check_expanded_size(root, label)
    return root


def describe_error(error: yaml.YAMLError, text: str) -> str:
    if isinstance(error, yaml.reader.ReaderError):
        line_number = text.count("\n", 0, error.position) + 1
        return f"line {line_number} has a control character"
    assert isinstance(error, yaml.MarkedYAMLError)
    parts = []
    for words, mark in ((error.context, error.context_mark), (error.problem, error.problem_mark)):
        if words:
            place = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
            parts.append(USERS_WORD.sub("", words) + place)
    if match := NO_BREAK_SPACE.search(text):
        line_number = text.count("\n", 0, match.end()) + 1
        parts.append(f"and line {line_number} has a no-break space where YAML needs a plain one")
    return ", ".join(parts)


def too_many_values(label: str) -> UserError:
    return UserError(
        f"{label} is over the limit of {MAX_VALUES:,} values or {MAX_CONFIG_BYTES:,} characters, with its aliases "
        "written out. Is it the right file? Name many data files by their folder, or by a pattern."
    )


def check_written_size(text: str, label: str) -> None:
    """The parser's events come one by one and without recursion, so this stops as soon as a limit is passed."""
    depth = 0
    num_values = 0
    for event in yaml.parse(text, RecipeLoader):
        if isinstance(event, yaml.CollectionStartEvent):
            depth += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            depth -= 1
        if isinstance(event, yaml.NodeEvent):
            num_values += 1
        if depth > MAX_DEPTH:
            raise too_deep(label)
        if num_values > MAX_VALUES:
            raise too_many_values(label)


def check_expanded_size(root: yaml.Node, label: str) -> None:
    """A few lines of aliases can stand for billions of values, or for a list that holds itself."""
    num_values = 0
    num_characters = 0
    pending = [(root, 1)]
    while pending:
        node, depth = pending.pop()
        num_values += 1
        if isinstance(node, yaml.ScalarNode):
            num_characters += len(node.value)
        elif depth > MAX_DEPTH:
            raise too_deep(label)
        elif isinstance(node, yaml.MappingNode):
            pending += [(child, depth + 1) for pair in node.value for child in pair]
        else:
            pending += [(child, depth + 1) for child in node.value]
        if num_values > MAX_VALUES or num_characters > MAX_CONFIG_BYTES:
            raise too_many_values(label)


def read_keys(root: yaml.MappingNode, path: Path) -> RawValues:
    raw_values: RawValues = {}
    for key_node, value_node in root.value:
        where = f"{path}, line {key_node.start_mark.line + 1}"
        name = str(key_node.value).strip().lower().replace("-", "_")
        is_name = SETTING_NAME.fullmatch(name) and without_secrets(name) == name
        if not is_name:
            raise UserError(f"{where}: what stands before the colon is not a setting's name. {RECIPE_FORMAT}")
        if name in raw_values:
            raise UserError(f"{where}: {name} is set twice. Keep one of them.")
        raw_values[name] = raw_value(value_node, f"{where}: {name}")
    return raw_values


def raw_value(node: yaml.Node, label: str) -> RawValue:
    """A scalar stays text, for its setting's type to parse: YAML would read `no` as false, and 007 as 7.

    The values in a mapping have no declared type, so they get YAML's.
    """
    if isinstance(node, yaml.ScalarNode):
        is_run_on = node.style is None and node.end_mark.line > node.start_mark.line
        if is_run_on and HF_TOKEN.search(node.value):  # as a value, it would be printed and saved
            raise UserError(f"{label} runs on into an indented line with a token. Remove it, and export HF_TOKEN.")
        return node.value
    if isinstance(node, yaml.SequenceNode):
        return [raw_value(item, label) for item in node.value]

    keys = [str(key_node.value) for key_node, _ in node.value]
    if len(set(keys)) < len(keys):
        raise UserError(f"{label} has a key twice. Keep one of them.")
    for key, (_, value_node) in zip(keys, node.value, strict=True):
        if isinstance(value_node, yaml.ScalarNode):
            check_written_counts(f"{key}: {value_node.value}", f"({label})")
    try:
        return RecipeLoader("").construct_document(node)
    except (yaml.YAMLError, ValueError, KeyError):
        raise UserError(f"{label} has a value that YAML cannot read. Put it in quotes.") from None
