"""Lets any column's name stand in text that Python's parser reads, as in formulas and filters.

A name is bare if it is one word, and otherwise in backticks, where two backticks stand for one.
Python would refuse some names, such as `yield` and `2nd`, and would change the letters of others.
Each of those is swapped for a plain identifier, its stand-in.
"""

import keyword
import re
from collections.abc import Container

BACKTICKED = r"`(?:[^`]|``)*+`"
STRING = r"""[rRuU]?(?:"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')"""
CONSTANTS = ("True", "False", "None")

_LETTER = r"(?:[\w.]|[^\x00-\x7f\s])"  # \w alone lacks the vowel marks of many scripts
_DIGITS = r"[0-9]++(?:_[0-9]++)*+"
_NUMBER = rf"(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][+-]?[0-9]+)?"
_TOKEN = re.compile(
    rf"(?P<backticked>{BACKTICKED})|(?P<literal>{STRING}|(?:{_NUMBER}|\.)(?!{_LETTER}))"
    rf"|%in%|not\s+in\b|not(?=\s*[(`]|\s+{_LETTER})|(?P<word>{_LETTER}+)|\S"
)


def backticked(name: str) -> str:
    """Quote a name."""
    return "`" + name.replace("`", "``") + "`"


def unquoted(spelling: str) -> str:
    """Give the name that is spelt, bare or in backticks."""
    return spelling[1:-1].replace("``", "`") if re.fullmatch(BACKTICKED, spelling) else spelling


def _is_plain(name: str) -> bool:
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name)


class StandIns:
    """Some text as Python's parser must see it, which is `plain`, and the way back.

    A keyword is a name wherever it cannot be an operator. `True`, `False` and `None` are names
    only if they are among `columns`, and do not follow an equals sign or `is`.
    """

    def __init__(self, text: str, columns: Container[str] = ()) -> None:
        self._columns, self._prefix = columns, "fastols_name_"
        while self._prefix in text:
            self._prefix += f"{len(self._prefix)}x"
        self._stand_ins: dict[str, str] = {}
        self._previous, self._follows_operand = "", False
        self.plain = _TOKEN.sub(self._replace, text)
        self._spellings = {stand_in: spelling for spelling, stand_in in self._stand_ins.items()}

    def _is_name(self, word: str) -> bool:
        if word in CONSTANTS:
            return word in self._columns and self._previous not in ("=", "is", "not")
        return not (keyword.iskeyword(word) and self._follows_operand)

    def _stand_in(self, spelling: str) -> str:
        return self._stand_ins.setdefault(spelling, f"{self._prefix}{len(self._stand_ins)}_")

    def _replace(self, match: re.Match[str]) -> str:
        token = plain = match[0]
        is_name = bool(match["backticked"] or (match["word"] and self._is_name(token)))
        if match["backticked"]:
            plain = token[1:-1] if _is_plain(token[1:-1]) else self._stand_in(token)
        elif is_name and not all(map(_is_plain, token.split("."))):
            plain = self._stand_in(token)
        joint = match.string[max(match.start() - 1, 0) : match.start() + 1]
        if re.fullmatch(rf"`{_LETTER}|{_LETTER}`", joint):
            plain = " " + plain  # two words must not merge when their backticks go
        self._previous = token
        self._follows_operand = is_name or bool(match["literal"]) or token in (*")]}", *CONSTANTS)
        return plain

    def column_name(self, identifier: str) -> str:
        """Give the column that an identifier in the plain text means."""
        return unquoted(self._spellings.get(identifier, identifier))

    def restored(self, text: str) -> str:
        """Give part of the plain text, or a message about it, with the names as they were spelt."""
        return re.sub(rf"{self._prefix}\d+_", lambda found: self._spellings[found[0]], text)
