"""CommonMark, with GitHub's extensions and mathematics, by markdown-it-py.

Whether a character is markup depends on all around it, so a translation is parsed again before it is accepted.
"""

import collections
import functools
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.helpers import parseLinkLabel
from markdown_it.parser_inline import RuleFuncInlineType
from markdown_it.rules_block import StateBlock
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin

from t2t_jax.documents.html import Page
from t2t_jax.documents.pieces import SPACE, UNCHANGED, Job, Piece, PieceKind, translate_pieces
from t2t_jax.documents.templates import template_ends, template_piece
from t2t_jax.text.protecting import is_statement

MAX_DEPTH = 40  # A quotation counts once, and a list twice.

_FRONT_MATTER = re.compile(r"(?:--- *\n(?!\n)(?:.*\n)*?(?:---|\.\.\.)|\+\+\+ *\n(?:.*\n)*?\+\+\+) *$", re.MULTILINE)
_INDENTS_PROSE = re.compile(r"(?:!!!|\?\?\?\+?|===[!+]{0,2})[ \t]*[\w\"].*")  # an admonition or a tab
_OPTION = r":[a-z][\w-]*+:"
_FOREIGN_LINES = re.compile(  # of syntaxes that we do not know, or that hold no prose
    rf"""
    (?: import\s++(?:[{{'"]|\S++.*?\sfrom\s++['"]) | export\s++(?:const|default|function|async|let|var|class|[{{*])
      | -+8<-+[ \t]*+$ ) .*+ (?>(?:\n.++)*)                        # MDX's code and a list of snippets, to a blank line
  | (?: ::: | /// ) .*+ (?>(?:\n[ \t]*+(?:{_OPTION}|[a-z]+:[ ](?=\S+$)).*+)*)     # a directive with its options
  | {_OPTION} (?:[ ]++[a-z\d][\w%/.-]*+(?<!\.))? $                  # an option alone
  | (?: -+8<-+ | <<< | @@@ | \{{! | \.\.[ ][\w-]+:: | \([\w:.-]+\)=$ | \*\[[^\]\n]+\]: | @(?:include|import)\b ) .*+
    """,
    re.VERBOSE | re.MULTILINE,
)
_ATTRIBUTES = r"\{(?:[\#:.]|[ ]++[\#.]|[ ]*+[\w-]++=)[^{}\n]{0,200}+\}"
_EXTENSION = re.compile(  # what common renderers add to a paragraph's syntax
    rf"""
    (?P<WALL> \A\[(?:[ xX]|![A-Z]+|TOC)\](?!\S)                 # a task's box, an alert, a table of contents
      | ^:[ ]                                                   # a definition
      | ^\[[^\[\]\n]{{1,200}}+\]:[ ]++[^\s/\#]*+[/\#]\S*+(?:[ ]++["'(].*)?$   # a link's target, right after a paragraph
      | {_ATTRIBUTES} )
  | (?P<GAP> \[\^[^\s\[\]]{{1,100}}+\](?!\() )                  # a footnote's mark
  | (?P<WORD> \[\[[^\[\]\n]{{1,200}}+\]\](?![(\[])              # a wiki's link
      | (?<!\w):[a-z_+-][a-z0-9_+-]{{0,40}}+:(?!\w)             # an emoji
      | \{{[\w:-]{{1,40}}+\}}`[^`\n]++` | \[-?@[^\[\]\n]{{1,200}}+\](?!\()   # a role, a citation
      | \\\([^\n]{{1,200}}?\\\) )                               # mathematics
    """,
    re.VERBOSE | re.MULTILINE,
)
_MAY_BE_MARKUP = re.compile(
    r"""
    (?P<link> https?://[^\s\\`*\[\]<&$]+ )
  | [\\`*\[\]<~$] | (?<![^\W_])_ | _(?![^\W_]) | &(?=\#?\w+;) | \{(?=[{%\#:.]) | (?<!\S)[\#:] | !$
    """,
    re.VERBOSE,
)
_STARTS_A_BLOCK = re.compile(r"^(?:\d+(?=[.)])|(?=[-+=>|(!:]))")  # or, after ], a link's target
_KINDS = {"softbreak": PieceKind.WRAP, "math_inline_double": PieceKind.WALL}


class _Block(NamedTuple):
    """A paragraph, a heading, a cell or some raw HTML, without the marks around it."""

    token: Token
    content: str
    line: int
    start: int  # in the document
    end: int
    is_inside_line: bool  # so that its first characters cannot start another kind of block
    is_cell: bool = False
    margin: str = ""  # what the lists and quotations around it put before its later lines

    def written(self, content: str) -> str:
        if self.is_cell:
            return content.replace("|", r"\|") + " " * content.endswith("\\")
        return content.replace("\n", "\n" + self.margin)


def translate_markdown(document: str, job: Job) -> str:
    front_matter = match[0] if (match := _FRONT_MATTER.match(document)) else ""
    environment: dict[str, Any] = {}
    tokens = _parser().parse("\n" * front_matter.count("\n") + document[len(front_matter) :], environment)
    for token in tokens:
        if token.map and token.level + token.nesting >= MAX_DEPTH:  # The parser skips what is deeper.
            raise job.error(token.map[0] + 1, f"lists and quotations are nested past the limit of {MAX_DEPTH} levels")
    prose = _Prose(job, environment.get("references", {}))
    parts, position = [], 0
    for block in _blocks(tokens, document):
        if (translation := prose.translate(block)) != block.content:
            parts += [document[position : block.start], block.written(translation)]
            position = block.end
    return "".join([*parts, document[position:]])


def _blocks(tokens: Sequence[Token], document: str) -> Iterator[_Block]:
    """The parser tells only on which lines a block is, so its content is looked for there."""
    lines = document.split("\n")
    line_starts = [0, *itertools.accumulate(len(line) + 1 for line in lines)]
    end = 0
    for before, token in itertools.pairwise([Token("", "", 0), *tokens]):
        content = token.content.strip(" \t\n")
        if token.type not in ("inline", "html_block") or not token.map or not content:
            continue
        if before.type in ("th_open", "td_open"):
            written, after = content.replace("|", r"\|"), max(end, line_starts[token.map[0]])
            start = document.index(written, after)
            end = start + len(written)
            yield _Block(token, content, token.map[0] + 1, start, end, "|" in document[after:start], is_cell=True)
            continue
        own_lines = content.split("\n")
        first = next(index for index in range(*token.map) if own_lines[0] in lines[index])
        last, ending = first + len(own_lines) - 1, own_lines[-1].lstrip(" ")
        start = line_starts[first] + lines[first].rindex(own_lines[0])
        end = line_starts[last] + lines[last].rindex(ending) + len(ending)
        margin = _margin(own_lines[1:], lines[first + 1 : last + 1])
        is_after_hashes = before.type == "heading_open" and before.markup.startswith("#")
        yield _Block(token, content, first + 1, start, end, is_after_hashes, margin=margin)


def _margin(own_lines: Sequence[str], lines: Sequence[str]) -> str:
    for own, line in zip(own_lines, lines, strict=True):
        if own.strip():
            text = own.lstrip(" ")  # The parser may have turned a part of a tab into spaces.
            margin = line[: line.rindex(text)].expandtabs(4)
            return margin[: len(margin) - (len(own) - len(text))]
    return ""


class _Prose:
    """Translates the blocks of one document, in order."""

    def __init__(self, job: Job, references: dict[str, Any]) -> None:
        self._job, self._references, self._page = job, references, Page(job)

    def translate(self, block: _Block) -> str:
        if block.token.type == "html_block":
            return self._page.translate(block.content, block.line)
        with self._page.elements.paragraph():
            frame = "# " if block.is_inside_line else ""
            return self._translate_inline(block.token.children or [], block.line, frame) or block.content

    def _translate_inline(self, tokens: Sequence[Token], line: int, frame: str, is_label: bool = False) -> str | None:
        """The translation in Markdown, which is parsed again as a check. None if no spelling of it passes.

        `frame` goes before it for that check. After "# ", it cannot start a list or another block.
        """
        pieces = translate_pieces(_with_attributes(self._read(tokens, line)), line, self._job)
        if all(piece.kind is not PieceKind.TRANSLATION for piece in pieces):
            return _write(pieces, escapes=False, uses_html=False)
        if is_label:  # It becomes an attribute, in which tags would show.
            pieces = [piece for piece in pieces if piece.name not in ("em", "strong", "s")]
        needs_escapes = is_label or not any(piece.is_prose for piece in pieces)
        for escapes, uses_html in ((needs_escapes, False), (True, False), (True, True)):
            output = _write(pieces, escapes, uses_html)
            if self._parsed_outline(frame + output) == _outline(pieces):
                return output
        self._job.warn(line, "is left as it is, since Markdown cannot express its translation")
        return None

    def _parsed_outline(self, markdown: str) -> str | None:
        tokens = _parser().parse(markdown, {"references": collections.ChainMap({}, self._references)})
        is_one_block = len(tokens) == 3  # its opening, its text and its closing
        if not is_one_block or (tokens[0].type == "heading_open") != markdown.startswith("# "):
            return None
        return _outline(_with_attributes(_Prose(UNCHANGED, self._references)._read(tokens[1].children or [], 1)))

    def _read(self, tokens: Sequence[Token], line: int) -> Iterator[Piece]:
        for token in tokens:
            source = token.meta.get("source", token.markup or token.content)
            if token.type in ("text", "text_special"):
                yield from [self._page.hide(Piece(PieceKind.TEXT, source, token.content))] if source else []
            elif token.type == "html_inline":
                yield from self._page.read(source, line)
            elif token.type == "hardbreak":
                yield from (Piece(PieceKind.GAP, source, name="br"), SPACE)
            elif token.type == "image":
                label = self._translate_inline(token.children or [], line, "# ", is_label=True) or token.content
                end = _link_end(source[2 + len(token.content) :], token.content, label)
                yield Piece(PieceKind.GAP, f"![{label}{end}", name="img")
            elif token.type == "link_open":
                yield Piece(PieceKind.OPEN, "[", name="link")
            elif token.type == "link_close":
                yield Piece(PieceKind.CLOSE, source, name="link", label=token.meta["label"])
            elif token.nesting:
                yield Piece(PieceKind.OPEN if token.nesting > 0 else PieceKind.CLOSE, source, name=token.tag)
            else:
                yield token.meta.get("piece") or Piece(_KINDS.get(token.type, PieceKind.WORD), source)
            line += source.count("\n")


def _with_attributes(pieces: Iterable[Piece]) -> list[Piece]:
    """Attributes such as `{ .big }` become a part of the link, the image or the code that they follow."""
    joined: list[Piece] = []
    for piece in pieces:
        has_owner = joined and (joined[-1].kind in (PieceKind.CLOSE, PieceKind.WORD) or joined[-1].name == "img")
        if has_owner and piece.kind is PieceKind.WALL and re.fullmatch(_ATTRIBUTES, piece.source):
            joined[-1] = joined[-1]._replace(source=joined[-1].source + piece.source)
        else:
            joined.append(piece)
    return joined


def _outline(pieces: Sequence[Piece]) -> str:
    """What is equal for two spellings of the same text and markup."""
    marks = (
        piece.text or f"\0{piece.kind.name} {piece.name}\0" for piece in pieces if piece.kind is not PieceKind.WRAP
    )
    return "".join("".join(marks).split())


def _write(pieces: Sequence[Piece], escapes: bool, uses_html: bool) -> str:
    """`uses_html` is for where Markdown's own marks fail, as `*` does between a letter and a comma."""
    parts: list[str] = []
    link_start, before = 0, "\n"  # `before` is the last character but for spaces
    for piece in pieces:
        source = piece.source
        if piece.kind is PieceKind.TRANSLATION:
            source = piece.text.lstrip(" ") if before == "\n" else piece.text
            source = _escape(source, is_at_start=before in "\n]") if escapes else source
        elif piece.name == "link" and piece.kind is PieceKind.OPEN:
            link_start = len(parts) + 1
        elif piece.name == "link":
            source = _link_end(source, piece.label, "".join(parts[link_start:]))
        elif uses_html and piece.name in ("em", "strong", "s", "br") and not source.startswith("<"):
            source = f"</{piece.name}>" + source.lstrip("*_~") if piece.kind is PieceKind.CLOSE else f"<{piece.name}>"
        parts.append(source)
        before = source.rstrip(" \t")[-1:] or before
    return "".join(parts)


def _escape(text: str, is_at_start: bool) -> str:
    text = _MAY_BE_MARKUP.sub(lambda found: found["link"] or f"\\{found[0]}", text)
    return _STARTS_A_BLOCK.sub(r"\g<0>\\", text) if is_at_start else text


def _link_end(end: str, label: str, text: str) -> str:
    """`[label]` and `[label][]` find their target by their text, so they become `[text][label]`."""
    return re.sub(r"\A\](?:\[\])?(?![(\[])", lambda _: f"][{label}]", end) if text != label else end


@functools.cache
def _parser() -> MarkdownIt:
    """A parser whose inline tokens tell their source, which markdown-it's own do not."""
    parser = MarkdownIt("commonmark", {"maxNesting": MAX_DEPTH, "strikethrough_single_tilde": True})
    parser.enable(["table", "strikethrough"]).use(footnote_plugin, inline=False, move_to_end=False)
    parser.use(dollarmath_plugin, allow_space=False, allow_digits=False, allow_blank_lines=False, double_inline=True)
    parser.disable(["text_join", "footnote_ref"])
    parser.block.ruler.before("fence", "foreign", _foreign_block, {"alt": ["paragraph", "reference", "blockquote"]})
    ruler = parser.inline.ruler
    ruler.before("escape", "extension", _extension)
    for name, rule in zip(ruler.get_active_rules(), ruler.getRules(""), strict=True):
        if name not in ("text", "emphasis", "strikethrough"):
            ruler.at(name, _noting_source(rule))
    return parser


def _foreign_block(state: StateBlock, line: int, last_line: int, silent: bool) -> bool:
    """Skips lines of other syntaxes. The indented text under an admonition or a tab is read as Markdown."""
    start, line_end = state.bMarks[line] + state.tShift[line], state.eMarks[line]
    if state.is_code_block(line):
        return False
    container = _INDENTS_PROSE.match(state.src, start, line_end)
    found = container or _FOREIGN_LINES.match(state.src, start)
    end = found.end() if found else _template_ends(state).get(start, 0)
    if not found and (end <= line_end or not is_statement(state.src[start:end])):
        return False
    if silent:
        return True
    state.line = min(last_line, line + 1 + state.src.count("\n", start, end))
    if container:
        indent, outer, end_line = state.sCount[line] + 4, (state.blkIndent, state.lineMax), state.line
        while end_line < last_line and (state.isEmpty(end_line) or state.sCount[end_line] >= indent):
            end_line += 1
        state.push("container_open", "div", 1).map = [line, end_line]
        state.blkIndent, state.lineMax = indent, end_line
        state.md.block.tokenize(state, line + 1, end_line)
        state.push("container_close", "div", -1)
        (state.blkIndent, state.lineMax), state.line = outer, end_line
    return True


def _template_ends(state: StateBlock | StateInline) -> dict[int, int]:
    known = state.env.setdefault("template_ends", {})
    if state.src not in known:
        known[state.src] = template_ends(state.src)
    return known[state.src]


def _extension(state: StateInline, silent: bool) -> bool:
    end = _template_ends(state).get(state.pos)
    if end and end <= state.posMax:
        piece = template_piece(state.src[state.pos : end])
    elif match := _EXTENSION.match(state.src, state.pos, state.posMax):
        piece = Piece(PieceKind[str(match.lastgroup)], match[0], name="note" * (match.lastgroup == "GAP"))
    else:
        return False
    if not silent:
        state.push("extension", "", 0).meta["piece"] = piece
    state.pos += len(piece.source)
    return True


def _noting_source(rule: RuleFuncInlineType) -> RuleFuncInlineType:
    def noting(state: StateInline, silent: bool) -> bool:
        start, count = state.pos, len(state.tokens)
        if not rule(state, silent):
            return False
        if len(state.tokens) == count:
            return True
        token = state.tokens[-1]
        if token.markup == "autolink":
            state.tokens[-3:] = [token := Token("autolink", "", 0)]
        elif token.type == "link_close":
            end = parseLinkLabel(state, start)
            token.meta["label"], start = state.src[start + 1 : end], end
        elif state.src[start] == "\n":  # The parser has dropped the spaces before it.
            while start and state.src[start - 1] == " ":
                start -= 1
        token.meta["source"] = state.src[start : state.pos]
        return True

    return noting
