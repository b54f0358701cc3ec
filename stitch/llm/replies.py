"""Finds code or JSON in whatever a model wrote. No server is trusted to keep to a format."""

import ast
import json
import re
import textwrap
from itertools import accumulate
from typing import TypeVar

from pydantic import BaseModel, ValidationError

_Schema = TypeVar("_Schema", bound=BaseModel)

_TAGS = "think|thinking|reasoning"
_FENCED = re.compile(r"^[ \t]*```[^\n`]*\n(.*?)^[ \t]*```", re.DOTALL | re.MULTILINE)
_MAX_JSON_STARTS = 2000
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|("(?:\\.|[^"\\\n])*")', re.DOTALL)
# Directives, text that could hide a brace, and whatever keeps state or names code outside.
_LEAVES_THE_FUNCTION = re.compile(
    r"""[#"'\\]|<%|%>|%:|/\*|\b(_*asm_*|_Pragma|extern|static|__attribute__)\b"""
)


class BadReply(Exception):
    """A reply of no use. Its text says why, in words for the user and for the model's next try."""


def without_reasoning(reply: str) -> str:
    # Some chat templates open the tag in the prompt, so only its end is in the reply.
    after = re.split(rf"</(?:{_TAGS})>", reply)[-1]
    return re.split(rf"<(?:{_TAGS})>", after)[0].strip()


def code_in(answer: str) -> tuple[str, str]:
    """The last whole step in the answer, and the name that it gives its strategy."""
    blocks = _FENCED.findall(answer) or [answer]
    text = next((block for block in reversed(blocks) if "STITCH_STEP" in block), None)
    if text is None:
        raise BadReply("the reply holds no CUDA file that ends in STITCH_STEP(...)")
    title = re.search(r"^// *Strategy: *(.+?)\.?$", text, re.MULTILINE)
    return text.strip() + "\n", title[1].strip()[:80] if title else "unnamed"


def json_in(answer: str, schema: type[_Schema]) -> _Schema:
    """The last JSON object in the answer that fits `schema`."""
    found, end, problem = None, 0, "the reply holds no JSON object"
    for start in [match.start() for match in re.finditer(r"\{", answer)][:_MAX_JSON_STARTS]:
        if start < end:
            continue
        try:
            value, end = json.JSONDecoder(strict=False).raw_decode(answer, start)
            found = schema.model_validate(value)
        except ValidationError as error:
            first = error.errors()[0]
            problem = f"the JSON is wrong at {'.'.join(map(str, first['loc']))}: {first['msg']}"
        except (ValueError, RecursionError):
            continue
    if found is None:
        raise BadReply(problem)
    return found


def function_body_in(answer: str) -> str:
    """The statements of a device function, which cannot reach outside it. Its head may be there or not."""
    text = without_comments(_last_block(answer)).strip()
    if whole := re.fullmatch(r"[\w\s]*\bfloat\s+\w+\s*\([^(){}]*\)\s*\{(.*)\}", text, re.DOTALL):
        text = whole[1].strip()
    if found := _LEAVES_THE_FUNCTION.search(text):
        raise BadReply(f"a device function may not hold {found[0]!r}")
    depths = list(accumulate((character == "{") - (character == "}") for character in text))
    if not re.search(r"\breturn\b", text) or min(depths) < 0 or depths[-1]:
        raise BadReply("the reply is not the body of a function that returns a value")
    return text


def forward_body_in(answer: str) -> str:
    text = textwrap.dedent(_last_block(answer)).strip()
    try:
        statements = ast.parse(text).body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        statements = []
    if not statements or not isinstance(statements[-1], ast.Return):
        raise BadReply("the reply is not Python statements that end in a return")
    return text


def module_in(answer: str) -> str:
    blocks = _FENCED.findall(answer) or [answer]
    text = next((block for block in reversed(blocks) if "ModelNew" in block), None)
    if text is None:
        raise BadReply("the reply holds no Python file with a ModelNew")
    return textwrap.dedent(text).strip() + "\n"


def without_comments(source: str) -> str:
    """C++ source with a space for each comment."""
    return _COMMENT_OR_STRING.sub(lambda match: match[1] or " ", source)


def _last_block(answer: str) -> str:
    return str((_FENCED.findall(answer) or [answer])[-1])
