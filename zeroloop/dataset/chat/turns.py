"""How a template opens and ends the assistant's turns, learnt from trial conversations."""

import re
from collections.abc import Collection

from zeroloop.config import UserError
from zeroloop.dataset.chat.template import (
    CALL,
    EARLIER,
    FIRST,
    LAST,
    OTHER_TEMPLATE,
    RESULT,
    SECOND,
    SYSTEM,
    TOOLS,
    Template,
)


def any_of(words: Collection[str]) -> str:
    """A pattern for the longest of `words` that fits."""
    return "|".join(map(re.escape, sorted(words, key=lambda word: (-len(word), word)))) or "(?!)"


def between(text: str, before: str, after: str | None = None) -> str:
    rest = text.rpartition(before)[2]
    return rest.partition(after)[0] if after else rest


def refusal(problem: str) -> UserError:
    return UserError(f"The chat template cannot be masked exactly: {problem}. {OTHER_TEMPLATE}")


class Turns:
    def __init__(self, template: Template, added: Collection[str], eos: str | None) -> None:
        whole = template.attempt([FIRST, EARLIER, SECOND, LAST]) or template.attempt([FIRST, LAST])
        single, asked = template.attempt([FIRST, LAST]), template.attempt([FIRST])
        prompted = template.attempt([FIRST], prompt=True)
        if single.count("zqlast") != 1 or not 0 <= single.find("zqfirst") < single.find("zqlast"):
            raise refusal("it does not write each answer once, after its question")
        if "zqfirst" not in prompted:
            raise refusal("it fails when it is asked for a generation prompt")
        called = template.attempt([FIRST, CALL, RESULT, LAST], TOOLS) if template.calls else ""
        used = [token for token in added if token.strip() and token in whole + prompted + called]
        self.marker = re.compile(rf"{any_of(used)}|<[^<>\s]+>|\[/?[A-Z_]+\]")
        self.piece = re.compile(rf"{self.marker.pattern}|\w+|.", re.S)

        prompt, closed = between(prompted, "zqfirst"), between(asked, "zqfirst")
        self.optional = ""  # the end of the generation prompt that finished turns may lack, such as <think>
        for text, answer in ((single, "zqlast"), (whole, "zqearlier")):
            if answer in text:
                self.learn_opening(prompt, closed, between(text[: text.index(answer)], "zqfirst"))
        reasoned = between(template.attempt([FIRST, LAST | {"reasoning_content": "zqthought"}]), "zqfirst")
        if "zqthought" in reasoned:
            self.optional = max(self.optional, prompt[self.shared(prompt, reasoned) :], key=len)

        final = between(single, "zqlast")
        inner = between(whole, "zqearlier", "zqsecond") if "zqearlier" in whole else final
        self.open_ended = not final.strip()  # only the next turn's marker ends an answer
        closing = "" if final == prompt else final[: self.shared(final, inner)].strip()
        if eos and eos in closing:
            self.stops = {eos}
        elif closing:
            self.stops = {(self.marker.findall(closing) or [closing])[-1]}
        else:  # the last turn ends otherwise than the rest, or a generation prompt always follows it
            self.stops = {marker for text in (final, inner) for marker in self.marker.findall(text)[:1]}
        if not self.stops:
            raise refusal("it writes no end-of-turn token after an answer, so the model would never learn to stop")
        if called and not any(stop in between(called, "zqvalue", "zqresult") for stop in self.stops):
            self.learn_call_stop(between(template.attempt([FIRST, CALL], TOOLS), "zqvalue"), between(called, "zqvalue"))
        self.stop = re.compile(any_of(self.stops))

        # Some tokenizers do not flag their turn markers as special.
        opening = self.marker.findall(prompt[self.shared(prompt, closed) :])[:1]
        frame = (template.attempt([SYSTEM, FIRST]) or asked) + inner
        self.turn_markers = {token for token in used if token in frame or token in (*self.stops, *opening)}
        self.turn_markers -= {"<think>", "</think>"}  # a built-in system message may mention them

    def shared(self, expected: str, text: str, start: int = 0) -> int:
        """How much of `expected` stands in `text` at `start`. A marker or word counts only when it is whole."""
        if text.startswith(expected, start):
            return len(expected)
        return next(
            piece.start()
            for piece in self.piece.finditer(expected)
            if not text.startswith(piece[0], start + piece.start())
        )

    def learn_opening(self, prompt: str, closed: str, written: str) -> None:
        """Check that the generation `prompt` leads into what is `written` between a question and its answer."""
        length = self.shared(prompt, written)
        missing, extra = prompt[length:], written[length:]
        adds_nothing = length <= self.shared(closed, written)
        differs = missing.strip() and set(re.findall(r"\w+", missing)) != set(re.findall(r"\w+", extra))
        if extra.strip() and (adds_nothing or differs):
            raise refusal(f"its generation prompt is {prompt!r}, but it opens an answer with {written!r}")
        self.optional = max(self.optional, missing, key=len)

    def learn_call_stop(self, final: str, inner: str) -> None:
        if self.open_ended:
            self.stops.update(self.marker.findall(inner[self.shared(final, inner) :])[:1])
        else:
            self.stops.update(self.marker.findall(final)[-1:])
