"""LAMMPS's input as commands and words."""

import re
from typing import NamedTuple

QUOTED = r'""".*?"""|"[^"]*"|' + r"'[^']*'"


class Command(NamedTuple):
    text: str
    place: str  # the file and the line, for messages

    @property
    def name(self) -> str:
        return next(iter(words_of(self.text)), "")


def commands_of(content: bytes, file: str) -> list[Command]:
    """A command goes on over lines that end in &, and inside triple quotes."""
    commands, text, first = [], "", 1
    for number, line in enumerate(content.decode("utf-8-sig", "replace").split("\n"), 1):
        text += line.rstrip()
        if text.endswith("&"):
            text = text[:-1]
        elif text.count('"""') % 2:
            text += "\n"
        else:
            commands += [Command(text, f"{file}, line {first}")] if text else []
            text, first = "", number + 1
    return [*commands, Command(text, f"{file}, line {first}")] if text else commands


def without_comment(text: str) -> str:
    return re.sub(f"({QUOTED})|#.*", lambda match: match[1] or "", text, flags=re.DOTALL).strip()


def words_of(text: str) -> list[str]:
    """With their quotes, so that they can be joined again."""
    return re.findall(rf"{QUOTED}|\S+", without_comment(text), re.DOTALL)


def unquoted(word: str) -> str:
    for quote in ('"""', '"', "'"):
        if len(word) >= 2 * len(quote) and word.startswith(quote) and word.endswith(quote):
            return word[len(quote) : -len(quote)]
    return word


def has_variables(text: str) -> bool:
    """Those in quotes are left to the command that gets them."""
    return "$" in re.sub(QUOTED, "", text, flags=re.DOTALL)


def formulas_in(text: str) -> str:
    """All that stands inside $( ), joined."""
    inside, depth = [], 0
    for part in re.split(r"(\$\(|[()])", text):
        if part == "$(" or (depth and part == "("):
            depth += 1
        elif depth and part == ")":
            depth -= 1
        elif depth:
            inside.append(part)
    return " ".join(inside)
