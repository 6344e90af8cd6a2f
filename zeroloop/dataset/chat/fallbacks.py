"""Fallbacks for what a chat template does not support: a system message, tools, tool calls or tool results.

Such a template would drop them silently. So they are written into the text of ordinary messages, and the dataset report
counts the row.
"""

from zeroloop.dataset.chat.template import ChatTemplate, make_message, to_json
from zeroloop.dataset.formats import Conversation
from zeroloop.dataset.messages import Message, Tool


def adapt_to_template(conversation: Conversation, template: ChatTemplate) -> tuple[list[Message], list[Tool]]:
    """The messages and tools to render. The conversation itself is not changed."""

    def note_fallback(unsupported: str, destination: str) -> None:
        conversation.note(f"have {unsupported}, which the chat template leaves out; written {destination} instead")

    messages = [dict(message) for message in conversation.messages]
    tools = conversation.tools
    if tools and not template.supports_tools:
        note_fallback("tools", "into the system message")
        messages = with_tools_in_system_message(messages, tools)
        tools = []

    adapted: list[Message] = []
    for message in messages:
        if "tool_calls" in message and not template.tool_call_format:
            note_fallback("tool calls", "into the answer as <tool_call>JSON</tool_call>")
            message = with_tool_calls_in_content(message)
        elif message["role"] == "tool" and not template.supports_tool_results:
            note_fallback("tool results", "as user messages")
            message = make_message("user", f"<tool_response>\n{message['content']}\n</tool_response>")
        elif message["role"] == "system" and not template.supports_system_message:
            note_fallback("a system message", "at the start of the first user message")
            message = make_message("user", message["content"])

        # The fallbacks can put two user messages in a row, and templates expect the roles to alternate.
        if adapted and adapted[-1]["role"] == "user" and message["role"] == "user":
            adapted[-1] = with_paragraph(adapted[-1], message["content"])
        else:
            adapted.append(message)
    return adapted, tools


def with_tools_in_system_message(messages: list[Message], tools: list[Tool]) -> list[Message]:
    tool_list = "\n".join(["You can call these tools:", *map(to_json, tools)])
    if messages[0]["role"] == "system":
        return [with_paragraph(messages[0], tool_list), *messages[1:]]
    return [make_message("system", tool_list), *messages]


def with_tool_calls_in_content(message: Message) -> Message:
    pieces = [message["content"]] if message["content"] else []
    for call in message["tool_calls"]:
        pieces.append(f"<tool_call>\n{to_json(call['function'])}\n</tool_call>")
    without_calls = {name: value for name, value in message.items() if name != "tool_calls"}
    return without_calls | {"content": "\n".join(pieces)}


def with_paragraph(message: Message, text: str) -> Message:
    return message | {"content": f"{message['content']}\n\n{text}"}
