"""Tells the control tokens that a chat template writes from a caller's text that spells them.

It is the template's that are marked, and a caller's text passes through untouched. So nothing that
the template does to that text, such as joining, trimming or cutting it, can make a token of it. The
mark is a lone surrogate in place of the spelling's first character: no UTF-8 text holds one.
"""

import re
from collections.abc import Callable, Collection, Iterable

from jinja2 import nodes

_ROLES = ("system", "developer", "user", "assistant", "model", "tool", "ipython")
_WHOLE = 0xD800  # The marks of whole spellings begin here,
_BEGUN = 0xDC00  # and those of spellings that the template goes on to complete here.
_MARK = re.compile("[\ud800-\udfff]")
_PLACEHOLDER = re.compile(r"(\{\w*\}|%s)")
_ROLE_FOLLOWS = re.compile(rf"\W{{0,64}}(?:{'|'.join(_ROLES)})", re.IGNORECASE)


def role_follows(text: str, at: int) -> bool:
    return _ROLE_FOLLOWS.match(text, at) is not None


class ReservedTokens:
    def __init__(self, spellings: Collection[str]) -> None:
        self.spellings = set(spellings)
        self._firsts = sorted({spelling[0] for spelling in spellings})
        self._lengths = sorted({len(spelling) for spelling in spellings}, reverse=True)
        starts = sorted({re.escape(spelling[:2]) for spelling in spellings})
        self._starts = re.compile(f"(?={'|'.join(starts)})" if starts else "(?!)")
        self._assembled: tuple[str, ...] = ()

    def find(self, text: str) -> Iterable[tuple[int, str]]:
        """The offset and the spelling of each, the leftmost first and of those the longest."""
        end = 0
        for start in self._starts.finditer(text):
            if (at := start.start()) < end:
                continue
            for length in self._lengths:
                if (spelling := text[at : at + length]) in self.spellings:
                    yield at, spelling
                    end = at + len(spelling)
                    break

    def mark(self, text: str, counts: Callable[[str, int], bool] = lambda *_: True) -> str:
        """`counts` is given each spelling, and the offset of its end."""
        parts, done = [], 0
        for at, spelling in self.find(text):
            if counts(spelling, at + len(spelling)):
                parts += [text[done:at], self._mark_of(spelling, _WHOLE)]
                done = at + 1
        return "".join([*parts, text[done:]])

    def mark_template(self, template: nodes.Template) -> None:
        """Marks its string literals and its bare text, in place."""
        places = [(node, "data") for node in template.find_all(nodes.TemplateData)]
        constants = [(node, "value") for node in template.find_all(nodes.Const)]
        literals = [
            (node, field, _PLACEHOLDER.split(text))
            for node, field in [*places, *constants]
            if isinstance(text := getattr(node, field), str)
        ]
        heads = self._find_assembled({part for *_, parts in literals for part in parts[::2]})
        for node, field, parts in literals:
            marked = self.mark("".join(parts))
            end = 0
            for part in parts:
                end += len(part)
                if head := next((head for head in heads if marked.endswith(head, 0, end)), None):
                    at = end - len(head)
                    marked = marked[:at] + self._mark_of(head, _BEGUN) + marked[at + 1 :]
            setattr(node, field, marked)

    def _find_assembled(self, literals: set[str]) -> list[str]:
        """Notes the spellings that are a literal's end, a role or a whole literal, and a literal's
        start, as in `'<|' + role + '|>'`. Returns those ends, the longest first."""
        reach = range(1, max(self._lengths, default=0))
        ends = {literal[-length:] for literal in literals for length in reach}
        starts = {literal[:length] for literal in literals for length in (0, *reach)}
        roles = (case(role) for role in _ROLES for case in (str.lower, str.upper, str.title))
        middles = {"", *literals, *roles}
        found = {
            (spelling, spelling[:i])
            for spelling in self.spellings
            for i in range(1, len(spelling))
            if spelling[:i] in ends
            for j in range(i, len(spelling) + 1)
            if spelling[i:j] in middles and spelling[j:] in starts
        }
        self._assembled = tuple({spelling for spelling, _ in found})
        return sorted({head for _, head in found}, key=len, reverse=True)

    def _mark_of(self, spelling: str, kind: int) -> str:
        return chr(kind + self._firsts.index(spelling[0]))

    def unmark(self, text: str) -> str:
        return _MARK.sub(lambda mark: self._firsts[ord(mark[0]) % (_BEGUN - _WHOLE)], text)

    def split(self, text: str) -> list[str]:
        """The text without marks, in pieces. Each but the first begins with a token."""
        plain = self.unmark(text)
        starts = [
            mark.start()
            for mark in _MARK.finditer(text)
            if ord(mark[0]) < _BEGUN or plain.startswith(self._assembled, mark.start())
        ]
        return [plain[a:b] for a, b in zip([0, *starts], [*starts, len(plain)], strict=True)]
