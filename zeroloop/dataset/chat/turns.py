"""How a chat template starts and ends the assistant's turns, learned by rendering the probe conversations.

A marker is a control token that the template writes, such as <|im_start|>, <end_of_turn> or [INST]. The examples in the
comments are ChatML's.
"""

import re
from collections.abc import Collection

from zeroloop.config import UserError
from zeroloop.dataset.chat.template import (
    FIRST_ANSWER,
    FIRST_QUESTION,
    LAST_ANSWER,
    SECOND_QUESTION,
    SYSTEM,
    TOOL_CALL,
    TOOL_RESULT,
    TOOLS,
    USE_ANOTHER_TEMPLATE,
    ChatTemplate,
)

LOOKS_LIKE_MARKER = r"<[^<>\s]+>|\[/?[A-Z_]+\]"  # not every marker is a token of its own


class TurnFormat:
    """What masking needs to know about a template. Raises UserError if its answers cannot be masked exactly.

    Attributes:
        optional_prompt_end: the end of the generation prompt that a finished turn may lack, such as "<think>".
        last_turn_is_open: the template writes nothing after the last answer; only the next turn's marker ends one.
        end_of_turn: a pattern that matches any token that ends an answer, such as <|im_end|>.
        stop_tokens: those of them that end an answer of text.
        turn_markers: the added tokens that delimit turns, whether or not the tokenizer flags them as special.
    """

    def __init__(self, template: ChatTemplate, added_tokens: Collection[str], eos_token: str | None) -> None:
        self.template = template
        self.render_probes()

        probe_text = self.two_exchanges + self.with_prompt + self.with_tool_call
        used_tokens = [token for token in added_tokens if token.strip() and token in probe_text]
        self.marker_pattern = re.compile(rf"{any_of(used_tokens)}|{LOOKS_LIKE_MARKER}")
        self.unit_pattern = re.compile(rf"{self.marker_pattern.pattern}|\w+|.", re.S)  # a marker, word or character

        # What the template writes after a message's text:
        self.after_question = text_after(self.question_only, "zqfirst")  # "<|im_end|>\n"
        self.generation_prompt = text_after(self.with_prompt, "zqfirst")  # "<|im_end|>\n<|im_start|>assistant\n"
        self.after_last_answer = text_after(self.one_exchange, "zqlast")  # "<|im_end|>\n"
        self.after_earlier_answer = self.after_last_answer
        if "zqearlier" in self.two_exchanges:  # "<|im_end|>\n<|im_start|>user\n"
            self.after_earlier_answer = text_between(self.two_exchanges, "zqearlier", "zqsecond")

        self.optional_prompt_end = self.find_optional_prompt_end()
        self.last_turn_is_open = not self.after_last_answer.strip()
        self.stop_tokens = self.find_stop_tokens(eos_token)
        stop_tokens = self.stop_tokens | self.find_tool_call_stop_tokens(self.stop_tokens)
        self.end_of_turn = re.compile(any_of(stop_tokens))
        self.turn_markers = self.find_turn_markers(used_tokens, stop_tokens)

    def render_probes(self) -> None:
        """Render the probe conversations. Each is "" if the template fails on it."""
        render = self.template.try_render
        self.question_only = render([FIRST_QUESTION])
        self.with_prompt = render([FIRST_QUESTION], add_generation_prompt=True)
        self.one_exchange = render([FIRST_QUESTION, LAST_ANSWER])
        self.two_exchanges = render([FIRST_QUESTION, FIRST_ANSWER, SECOND_QUESTION, LAST_ANSWER]) or self.one_exchange

        answer_follows_question = 0 <= self.one_exchange.find("zqfirst") < self.one_exchange.find("zqlast")
        if self.one_exchange.count("zqlast") != 1 or not answer_follows_question:
            raise unmaskable_template("it does not write each answer once, after its question")
        if "zqfirst" not in self.with_prompt:
            raise unmaskable_template("it fails when it is asked for a generation prompt")

        self.with_tool_call = ""
        if self.template.tool_call_format:
            self.with_tool_call = render([FIRST_QUESTION, TOOL_CALL, TOOL_RESULT, LAST_ANSWER], TOOLS)

    def common_prefix_length(self, expected: str, text: str, start: int = 0) -> int:
        """How many characters of `expected` match `text[start:]`. A marker or a word counts only if all of it does."""
        if text.startswith(expected, start):
            return len(expected)
        units = self.unit_pattern.finditer(expected)
        first_mismatch = next(unit for unit in units if not text.startswith(unit[0], start + unit.start()))
        return first_mismatch.start()

    def after_common_prefix(self, text: str, other: str) -> str:
        """The rest of `text`, from where it first differs from `other`."""
        return text[self.common_prefix_length(text, other) :]

    def find_optional_prompt_end(self) -> str:
        """The longest end of the generation prompt that is missing before an answer, in any probe."""
        missing_ends = [""]
        for rendered, answer in ((self.one_exchange, "zqlast"), (self.two_exchanges, "zqearlier")):
            if answer in rendered:
                answer_opening = text_after(rendered[: rendered.index(answer)], "zqfirst")
                self.check_answer_opening(answer_opening)
                missing_ends.append(self.after_common_prefix(self.generation_prompt, answer_opening))

        with_reasoning = self.template.try_render([FIRST_QUESTION, LAST_ANSWER | {"reasoning_content": "zqthought"}])
        reasoning_turn = text_after(with_reasoning, "zqfirst")
        if "zqthought" in reasoning_turn:
            missing_ends.append(self.after_common_prefix(self.generation_prompt, reasoning_turn))
        return max(missing_ends, key=len)

    def check_answer_opening(self, answer_opening: str) -> None:
        """Raise unless the generation prompt leads into `answer_opening`, the text between question and answer.

        Otherwise the model would be trained after one prefix, and prompted with another.
        """
        num_shared = self.common_prefix_length(self.generation_prompt, answer_opening)
        only_in_prompt = self.generation_prompt[num_shared:]
        only_in_opening = answer_opening[num_shared:]
        if not only_in_opening.strip():
            return
        prompt_opens_no_turn = num_shared <= self.common_prefix_length(self.after_question, answer_opening)
        prompt_has_other_words = only_in_prompt.strip() and words_in(only_in_prompt) != words_in(only_in_opening)
        if prompt_opens_no_turn or prompt_has_other_words:
            raise unmaskable_template(
                f"its generation prompt is {self.generation_prompt!r}, but it opens an answer with {answer_opening!r}"
            )

    def find_stop_tokens(self, eos_token: str | None) -> set[str]:
        """The tokens that end an answer of text."""
        # The closing is what follows every answer, last or not. Some templates always end with a generation prompt,
        # which is not a closing.
        closing = ""
        if self.after_last_answer != self.generation_prompt:
            num_shared = self.common_prefix_length(self.after_last_answer, self.after_earlier_answer)
            closing = self.after_last_answer[:num_shared].strip()

        if eos_token and eos_token in closing:
            return {eos_token}
        if closing:
            markers = self.marker_pattern.findall(closing)
            return {markers[-1] if markers else closing}

        # With no common closing, the first marker after an answer ends it.
        stop_tokens = self.first_marker(self.after_last_answer) | self.first_marker(self.after_earlier_answer)
        if not stop_tokens:
            raise unmaskable_template(
                "it writes no end-of-turn token after an answer, so the model would never learn to stop"
            )
        return stop_tokens

    def find_tool_call_stop_tokens(self, stop_tokens: set[str]) -> set[str]:
        """The token that ends a tool call, if the template has one that is not among `stop_tokens`."""
        if not self.with_tool_call:
            return set()
        between_call_and_result = text_between(self.with_tool_call, "zqvalue", "zqresult")
        if any(token in between_call_and_result for token in stop_tokens):
            return set()

        after_last_call = text_after(self.template.try_render([FIRST_QUESTION, TOOL_CALL], TOOLS), "zqvalue")
        if self.last_turn_is_open:  # the marker that opens the tool's turn ends the call
            after_earlier_call = text_after(self.with_tool_call, "zqvalue")
            num_shared = self.common_prefix_length(after_last_call, after_earlier_call)
            return self.first_marker(after_earlier_call[num_shared:])
        return set(self.marker_pattern.findall(after_last_call)[-1:])

    def find_turn_markers(self, used_tokens: list[str], stop_tokens: set[str]) -> set[str]:
        """Those of the template's added tokens that start or end a turn."""
        answer_start = self.first_marker(self.after_common_prefix(self.generation_prompt, self.after_question))
        answer_delimiters = answer_start | stop_tokens
        with_system = self.template.try_render([SYSTEM, FIRST_QUESTION]) or self.question_only
        other_turns = with_system + self.after_earlier_answer
        markers = {token for token in used_tokens if token in other_turns or token in answer_delimiters}
        return markers - {"<think>", "</think>"}  # a default system message may mention these

    def first_marker(self, text: str) -> set[str]:
        """A set of the first marker in `text`, which is empty if there is none."""
        return set(self.marker_pattern.findall(text)[:1])


def any_of(strings: Collection[str]) -> str:
    """A regular expression for any of `strings`, which prefers the longest. Given none, it never matches."""
    longest_first = sorted(strings, key=lambda string: (-len(string), string))
    return "|".join(map(re.escape, longest_first)) or "(?!)"


def text_after(text: str, word: str) -> str:
    """What follows the last `word` in `text`, or all of `text` if there is none."""
    return text.rpartition(word)[2]


def text_between(text: str, first_word: str, second_word: str) -> str:
    return text_after(text, first_word).partition(second_word)[0]


def words_in(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def unmaskable_template(problem: str) -> UserError:
    return UserError(f"The chat template cannot be masked exactly: {problem}. {USE_ANOTHER_TEMPLATE}")
