"""Draws a conversation twice over: as people store it, and in the one form that transformers takes."""

import copy
import json
import random
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]

# The reference's normalizer deletes this, after the search for added tokens. So a token with it inside stays text.
HIDDEN = "§"
FRAMES = [
    "{}",
    "{}",
    "{}.",
    " {} ",
    "{}\n",
    "\n{}",
    "{}\n\n1. é 😀",
    'it\'s "{}" <b> & \\',
    "{{{{ {} }}}}",
    "{}\r\n\tx",
]
VALUES = [3, 1e-05, -0.5, True, "é <b> 'x'", "", "two\nlines", [1, "a"], {"deep": {"k": [1.0]}}]


@dataclass
class Drawn:
    draw: random.Random
    # Texts of added tokens, for a tool to reply with.
    controls: list[str]
    # Otherwise most rows with tools or reasoning are refused, so fewer have them.
    may_suit_tools: bool
    messages: list[Message] = field(default_factory=list)
    stored: list[Message] = field(default_factory=list)
    # For each message, a word that only it has in its content, its reasoning, and each of its calls.
    words: list[dict[str, str]] = field(default_factory=list)
    marked_out: set[int] = field(default_factory=set)
    tools: list[Message] | None = None
    variables: dict[str, Any] = field(default_factory=dict)
    columns: dict[str, Any] = field(default_factory=dict)
    # By the index of their message, the ways in which the stored form is not the other.
    departures: dict[int, str] = field(default_factory=dict)
    # A word of the refusal that the row must get.
    fault: str = ""

    def __post_init__(self) -> None:
        roles = ["system"] * self.chance(0.3) + ["assistant"] * self.chance(0.08)
        has_tools = self.chance(0.6 if self.may_suit_tools else 0.1)
        for _ in range(self.draw.randint(1, 3)):
            roles.append("user")
            while has_tools and self.chance(0.45):
                roles.append("call")
            roles.append("assistant")
        if self.chance(0.2):
            odd = self.draw.choice(["system", "user", "assistant", "tool", "developer", "observation"])
            roles.insert(self.draw.randrange(len(roles)), odd)
        for role in roles:
            if role == "call":
                self.add_calls()
            else:
                self.add(role)
        if has_tools and self.chance(0.8):
            self.add_tools()
        if self.chance(0.2):
            self.variables = {"enable_thinking": self.chance(0.3)}
            self.columns["chat_template_kwargs"] = self.draw.choice([self.variables, json.dumps(self.variables)])
        if self.chance(0.03):
            self.columns["images"], self.fault = [{"bytes": None, "path": "a.png"}], "`images`"
        if self.chance(0.15):
            names = {name for message in self.stored for name in message}
            self.stored = [dict.fromkeys(sorted(names)) | message for message in self.stored]

    def chance(self, odds: float) -> bool:
        return self.draw.random() < odds

    def word(self, part: str) -> str:
        self.words[-1][part] = f"w{len(self.words)}{part}w"
        return self.words[-1][part]

    def text(self, part: str) -> str:
        return self.draw.choice(FRAMES).format(self.word(part))

    def depart(self, how: str) -> None:
        self.departures[len(self.words) - 1] = how

    def add(self, role: str, empty_odds: float = 0.06, **more: Any) -> None:
        self.words.append({})
        message = {"role": role, "content": "" if self.chance(empty_odds) else self.text("content"), **more}
        if role == "assistant" and self.chance(0.25):
            if self.chance(0.4 if self.may_suit_tools else 0.15):
                message["reasoning_content"] = self.text("reasoning")
            else:
                message["content"] = f"<think>\n{self.word('inline')}\n</think>\n\n{message['content']}"
        if role in ("tool", "observation") and self.chance(0.4):
            message["content"] += "".join(f"{t[0]}{HIDDEN}{t[1:]} x" for t in self.draw.choices(self.controls, k=3))
            self.depart("a tool's text stays text")
        stored = {**message, "content": message["content"].replace(HIDDEN, "")}
        if "reasoning_content" in stored and self.chance(0.3):
            stored[self.draw.choice(["reasoning", "thinking"])] = stored.pop("reasoning_content")
            self.depart("reasoning goes into the field that the template reads")
        if self.chance(0.05):
            stored["content"] = [{"type": "text", "text": stored["content"]}]
            self.depart("parts of text are joined")
        if role == "assistant" and self.chance(0.15):
            weight = self.draw.choice([0, 1])
            stored[self.draw.choice(["weight", "loss_mask", "step_loss_mask"])] = weight
            if not weight:
                self.marked_out.add(len(self.messages))
                self.depart("a turn of weight 0 is not learned")
        if role == "assistant" and self.chance(0.05):
            stored["tool_calls"] = self.draw.choice([[], "", "[]", "null"])
        self.messages.append(message)
        self.stored.append(stored)

    def add_calls(self) -> None:
        self.add("assistant", empty_odds=0.75)
        calls: list[Message] = []
        for number in range(self.draw.choice([1, 1, 1, 2, 3])):
            arguments = {key: self.draw.choice(VALUES) for key in self.draw.sample("abc", self.draw.randint(0, 3))}
            function = {"name": self.word(f"call{number}"), "arguments": arguments}
            calls.append({"id": f"call{len(self.words):03}{number:02}", "type": "function", "function": function})
        stored = self.stored[-1]
        self.messages[-1]["tool_calls"], stored["tool_calls"] = calls, copy.deepcopy(calls)
        if stored["content"] == "" and self.chance(0.5):
            stored["content"] = None
            self.depart("null content is empty")
        form = self.draw.choice(["list", "list", "list", "text", "arguments as text", "older"])
        is_older = form == "older" and len(calls) == 1
        if form == "text":
            stored["tool_calls"] = json.dumps(calls)
        elif form == "arguments as text":
            for call in stored["tool_calls"]:
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        elif is_older:
            del calls[0]["id"]
            stored["function_call"] = stored.pop("tool_calls")[0]["function"]
        if form.endswith("text") or is_older:
            self.depart("calls are read from JSON text and from `function_call`")
        for call in calls:
            self.add("tool", tool_call_id=call.get("id", "call00000"))
            self.stored[-1]["role"] = "function" if is_older else "tool"

    def add_tools(self) -> None:
        port = {"type": self.draw.choice(["string", ["string", "null"]]), "description": "If < 3 m & it's calm, é"}
        properties = {"a": port, "b": {"type": "number", "default": 1e-05}, "c": {"type": "string", "enum": ["x", "y"]}}
        parameters = {"type": "object", "properties": properties, "required": ["a"]}
        function = {"name": "wtoolw", "description": "Tides.\n", "parameters": parameters}
        self.tools = [{"type": "function", "function": function}]
        self.columns["tools"] = self.draw.choice([self.tools, json.dumps(self.tools)])
