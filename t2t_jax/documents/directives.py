"""One message of a gettext catalogue: its format directives and its keyboard shortcut stay what they were."""

import re
from collections.abc import Collection, Sequence

import polib

from t2t_jax.documents.pieces import Job, Piece, PieceKind, scan, translate_pieces, write
from t2t_jax.text.elements import names
from t2t_jax.text.protecting import number_in

_MAY_NUMBER_ARGUMENTS = names("c objc php perl awk ruby tcl java-printf javascript boost elisp librep gcc-internal")
_PRINTF = (
    r"%(?:\d+\$|\([^()]*\)|<\w+>)?[-+ #0'I]*+(?:\d+|\*(?:\d+\$)?)?(?:\.(?:\*(?:\d+\$)?|\d*+))?"
    r"(?:hh|ll|[hlLqjzZt](?=[A-Za-z]))?(?:<PRI\w+>|\{\w+\}|[A-Za-z@%<>])"
)
_BRACES = r"\{(?>(?:[^{}]|\{[^{}]*\})*)\}"
_DIRECTIVES = {
    **dict.fromkeys(_MAY_NUMBER_ARGUMENTS | names("python lua go d object-pascal gfc-internal"), _PRINTF),
    **dict.fromkeys(("python-brace", "perl-brace", "csharp", "rust", "c++"), _BRACES),
    **dict.fromkeys(("qt", "qt-plural", "kde", "ycp", "smalltalk"), r"%L?(?:\d\d?|n)"),
    **dict.fromkeys(("lisp", "scheme"), r"~[\d,#':@]*+\S"),
    "java": rf"'[{{}}][^']*'|{_BRACES}",
    "sh": r"\$\w+|\$\{\w+\}",
}
_IN_ORDER = re.compile(r"%(?![%m<>({]|\d+\$|\d\d?$|L?n$)|\{[:!}]|~")  # those that take the next argument
_LAYOUT = (
    r"(?P<newline>\n)(?=\w)|(?P<layout>[\0-\x1f]+| {3,})"
    r"|\\(?:[0-7]{1,3}|x[0-9A-Fa-f]+|a)(?:\[[\d;]*m)?"  # the escapes that polib does not undo
)
_MARKED_WORD = re.compile(
    r"(?<![^\s(])(?P<before>[^\W\d_]*+)(?P<mark>[&_])(?P<after>[^\W\d_]++)(?=[-.:…?!,)]*+(?:\s|$))"
)
_WORDS_FOR_ONE = names("1 one a an the this")
MAX_LABEL_WORDS = 8


def translate_message(
    message: str, written: str, flags: Collection[str], count: int | None, line: int, job: Job
) -> str | None:
    """The translation with its escapes, or None if it would not be the same format string.

    Args:
        message: A msgid or a msgid_plural.
        written: The entry as the file has it, which tells the escape \\a from a backslash and an a.
        flags: The entry's, such as c-format.
        count: For a plural form, a number that takes it.
        line: The entry's.
        job: The catalogue's.
    """
    formats = {flag.removesuffix("-format").removeprefix("possible-") for flag in flags if flag.endswith("-format")}
    directive = "|".join(_DIRECTIVES[name] for name in sorted(formats & _DIRECTIVES.keys())) or "(?!)"
    shortcut = _shortcut(message)
    text = message[: shortcut.start("mark")] + message[shortcut.end("mark") :] if shortcut else message
    source = _with_count(_pieces(text, written, directive, "java" in formats), count)
    pieces = _numbered(source, translate_pieces(source, line, job), directive, formats)
    if pieces is None:
        return None
    if shortcut:
        pieces = _with_shortcut(pieces, shortcut["mark"], shortcut["after"][0])
    output = write(pieces, lambda text: polib.escape(text.replace("'", "''") if "java" in formats else text))
    signs = "%{}" + "$" * ("sh" in formats) + "~" * bool(formats & {"lisp", "scheme"})
    is_format = any(not name.startswith("no-") for name in formats)
    return None if is_format and any(output.count(sign) != message.count(sign) for sign in signs) else output


def singular_with_count(singular: str, plural: str) -> str:
    """The message for a plural form that 1 shares with other numbers: "%d file" for "One file" and "%d files".

    It is the plural if we cannot tell where the count belongs.
    """
    if _count_directives(singular) == _count_directives(plural):
        return singular
    one, many = singular.split(" "), plural.split(" ")
    counts = [at for at, word in enumerate(many) if _count_directives(word) and word not in one]
    if len(counts) != 1:
        return plural
    [at] = counts
    if len(one) == len(many) and one[at].lower() in _WORDS_FOR_ONE:
        return " ".join([*one[:at], many[at], *one[at + 1 :]])
    if len(one) == len(many) - 1 and one[:at] == many[:at] and not _WORDS_FOR_ONE.intersection(map(str.lower, one)):
        return " ".join([*one[:at], many[at], *one[at:]])
    return plural


def _count_directives(message: str) -> int:
    return sum(map(message.count, "%{$"))


def _pieces(message: str, written: str, directive: str, doubles_apostrophes: bool) -> list[Piece]:
    """A message's pieces, with their sources escaped. Each run of directives has its offset as its label."""

    def as_piece(match: re.Match[str]) -> Piece:
        if match["directives"]:
            return Piece(
                PieceKind.WORD, match[0], label=str(match.start()), number=number_in(match[0].removesuffix("%%"))
            )
        if match["newline"] and message[match.end()].islower():
            return Piece(PieceKind.WRAP, match[0])
        return Piece(PieceKind.WALL if match.lastgroup else PieceKind.WORD, match[0])

    def escaped(piece: Piece) -> Piece:
        source = polib.escape(piece.source)
        is_escape = piece.kind is PieceKind.WORD and not piece.label and source not in written
        return piece if is_escape else piece._replace(source=source)

    markup = re.compile(f"(?P<directives>(?>(?:{directive})+))|{_LAYOUT}")
    unescape = (lambda text: text.replace("''", "'")) if doubles_apostrophes else str
    return list(map(escaped, scan(message, markup, as_piece, unescape)))


def _with_count(pieces: list[Piece], count: int | None) -> list[Piece]:
    """The model is shown this number for the first directive that holds one, or for the only directive."""
    directives = [at for at, piece in enumerate(pieces) if piece.label]
    numbers = [at for at in directives if pieces[at].number] or directives * (len(directives) == 1)
    if count is not None and numbers:
        pieces[numbers[0]] = pieces[numbers[0]]._replace(number=str(count))
    return pieces


def _numbered(source: Sequence[Piece], pieces: list[Piece], directive: str, formats: set[str]) -> list[Piece] | None:
    """The translation, with `%2$d` and `%1$s` if it has changed their order. None if the format has no such form."""

    def in_order(pieces: Sequence[Piece]) -> list[tuple[str, int]]:
        found = ((each.label, match) for each in pieces if each.label for match in re.finditer(directive, each.source))
        return [(label, match.start()) for label, match in found if _IN_ORDER.match(match[0])]

    order = in_order(source)
    if in_order(pieces) == order:
        return pieces
    if not formats & _MAY_NUMBER_ARGUMENTS or any(piece.label and "*" in piece.source for piece in source):
        return None
    numbers = {place: number for number, place in enumerate(order, 1)}

    def with_numbers(piece: Piece) -> Piece:
        signs = (
            f"%{numbers[piece.label, at]}$" if (piece.label, at) in numbers else c for at, c in enumerate(piece.source)
        )
        return piece._replace(source="".join(signs)) if piece.label else piece

    return list(map(with_numbers, pieces))


def _shortcut(message: str) -> re.Match[str] | None:
    """The word of a label that marks a key, as `E&xit` and `Pre_ferences` do, and `R&D` and `max_size` do not."""
    found = _MARKED_WORD.search(message)
    if not found or message.count(found["mark"]) > 1 or len(message.split()) > MAX_LABEL_WORDS:
        return None
    word = found["before"] + found["after"]
    is_acronym = found["before"] and word.isupper()
    is_name = found["mark"] == "_" and not word.istitle() and (len(found["before"]) > 2 or not message[0].isupper())
    return None if is_acronym or is_name else found


def _with_shortcut(pieces: list[Piece], mark: str, key: str) -> list[Piece]:
    """The mark goes before the same letter, or else before the first. Other scripts get it in brackets."""
    prose = [at for at, piece in enumerate(pieces) if piece.is_prose]
    for letter in (re.escape(key), r"[A-Za-z\u0370-\u052f]"):
        for at in prose:
            text = pieces[at].text
            if found := re.search(rf"(?<![^\s(])[^\W\d_]*?(?={letter})", text, re.IGNORECASE):
                pieces[at] = Piece(PieceKind.TRANSLATION, "", text[: found.end()] + mark + text[found.end() :])
                return pieces
    pieces.insert(prose[-1] + 1 if prose else 0, Piece(PieceKind.TRANSLATION, "", f"({mark}{key.upper()})"))
    return pieces
