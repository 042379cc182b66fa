"""Where text gives a secret away by its shape, its place or its name."""

import re
from collections.abc import Iterator
from functools import lru_cache

from stepwire.daemons.host.secrets import is_a_setting, names_a_secret

Span = tuple[int, int]
_Patterns = list[re.Pattern[bytes]]

# Each pattern starts with a literal, which `re` finds much faster than one of many alternatives.
_SHAPES = [
    re.compile(rb"%b(?<![A-Za-z0-9]%b)%b" % (re.escape(start), re.escape(start), rest))
    for start, rest in (
        (b"hf_", rb"[A-Za-z0-9]{20,}"),
        (b"api_org_", rb"[A-Za-z0-9]{20,}"),
        (b"gh", rb"[pousr]_[A-Za-z0-9]{20,}"),
        (b"github_pat_", rb"\w{20,}"),
        (b"gl", rb"(?:pat|dt|rt|cbt|ptt)-[\w.-]{16,}"),
        (b"sk-", rb"(?=[\w-]*[0-9A-Z])(?:(?:proj|ant|svcacct|admin|or)-[\w-]{16,}|[A-Za-z0-9]{20,})"),
        (b"sk_", rb"(?:live|test)_[A-Za-z0-9]{16,}"),
        (b"rk_live_", rb"[A-Za-z0-9]{16,}"),
        (b"gsk_", rb"[A-Za-z0-9]{20,}"),
        (b"xai-", rb"[A-Za-z0-9]{32,}"),
        (b"r8_", rb"[A-Za-z0-9]{30,}"),
        (b"nvapi-", rb"[\w-]{20,}"),
        (b"wandb_v1_", rb"\w{20,}"),
        (b"xox", rb"[a-z]-[A-Za-z0-9-]{10,}"),
        (b"xapp-", rb"[0-9]-[A-Za-z0-9-]{10,}"),
        (b"AKIA", rb"[A-Z0-9]{16}"),
        (b"ASIA", rb"[A-Z0-9]{16}"),
        (b"AIza", rb"[\w-]{30,}"),
        (b"ya29.", rb"[\w.-]{20,}"),
        (b"GOCSPX-", rb"[\w-]{20,}"),
        (b"pypi-", rb"AgE[\w-]{20,}"),
        (b"npm_", rb"[A-Za-z0-9]{30,}"),
        (b"dckr_pat_", rb"[\w-]{20,}"),
        (b"dapi", rb"[0-9a-f]{32}"),
        (b"hvs.", rb"[\w-]{20,}"),
        (b"SG.", rb"[\w-]{16,}\.[\w-]{16,}"),
        (b"AGE-SECRET-KEY-", rb"[A-Z0-9]{20,}"),
        (b"eyJ", rb"[\w-]{8,}(?:\.[\w-]{4,}\.[\w-]*|[\w+/=-]{60,})"),
    )
]
_PLACES = [
    re.compile(pattern)
    for pattern in (
        rb"://[^\s/:@]{0,256}:(?![0-9]{1,5}/)([^\s\"<>]{1,256})@(?=[\w\[])",
        rb"://([\w.~%-]{20,256})@",
        rb"hooks\.slack\.com/\w+/([\w/-]+)",
        rb"/api/webhooks/([\w/-]+)",
        rb"\.webhook\.office\.com/([\w/@-]+)",
        rb"api\.telegram\.org/bot([\w:-]+)",
        rb"sig(?:nature)?=(?:(?<=[?&]sig=)|(?<=[?&-]signature=))([\w%+/=-]{16,})",
        rb"key=(?<=[?&]key=)([\w%-]{16,})",
        rb"bearer[ \t]+(?=[\w.~+/-]{0,64}[0-9]|[\w.~+/-]{20})([\w.~+/=-]{8,})",
        rb"authorization\\?[\"']?[ \t]*[:=,][ \t]*b?\\?[\"']?(?:bearer|basic|token|bot|apikey|negotiate)"
        rb"[ \t]+([^\s\"'\\]+)",
        rb"cookie\\?[\"']?:[ \t]*\\?[\"']?([\w.-]+=[^\r\n\"']+)",
        rb"curl [^\r\n]{0,512}?(?<= )(?:-u ?|--user[ =])[\"']?[^\s:]*:([^\s\"']+)",
        rb"login [^\r\n]{0,256}?(?<= )(?:-p|password) +[\"']?([^\s\"']+)",
        rb"echo +[\"']?([^\s\"'$]+)[\"']? *\| *[^\r\n|]{0,256}?--(?:password-stdin|with-token)",
        rb"sshpass +-p *[\"']?([^\s\"']+)",
        rb"mysql\w* [^\r\n]{0,256}?(?<= )-p[\"']?([^\s\"']+)",
        rb"wandb login (?:--\S+ )*([\w-]{20,})",
        rb"login\(key=[\"']([^\s\"']{8,})",
        rb"auth(?:=\(|\()[\"'][^\r\n\"']{0,256}[\"'], *[\"']([^\r\n\"']+)",
        rb"redis-cli [^\r\n]{0,256}?(?<= )-a +[\"']?([^\s\"']+)",
    )
]
"""In text of small letters. Group 1 is the secret."""

_KEY_START = re.compile(rb"-----BEGIN [A-Z0-9 ]*PRIVATE KEY[A-Z ]*-----")
_KEY_END = re.compile(rb"-----END [A-Z0-9 ]*PRIVATE KEY")
KEY_BYTES = 8192
KEY_LINE = re.compile(rb"(?<![A-Za-z0-9+/])[A-Za-z0-9+/]{40,}")
_BASE64_AS_A = bytes(b" a"[each < 128 and (chr(each).isalnum() or each in b"+/")] for each in range(256))

_NAME_ENDINGS = [
    re.compile(
        word
        + rb"[\w-]{0,16}(?P<link>\\?[\"']?\]?[ \t]*(?:=>|:=|=(?!=)|:(?!:))[ \t]*|[\"'], *"
        + rb"| *(?:\.{3,}|\||\xe2\x94[\x82\x83]) +|[ \t]+|>)"  # as in tables of settings
    )
    for word in (
        rb"token(?!s|iz)",
        b"key",
        b"pass",
        b"secret",
        b"cred",
        b"auth",
        b"pw",
        b"webhook",
        b"_pat",
        b"_jwt",
    )
]
_NAME_CHARACTERS = bytes(each for each in range(128) if chr(each).isalnum()) + b"_-."
_NAME_BYTES = 80
_QUOTED = re.compile(rb"""[b$]?(?:\\"(.*?)(?:\\"|$)|"((?:\\.|[^"\\])*)|'((?:'\\''|\\.|[^'\\])*))""")
_WORD = re.compile(rb"(?:(?![,;&][\w.-]+=|</|[\"'],)\S)+")
_VALUE_BYTES = 4096
_NUMBER = re.compile(rb"[-+]?(?:[0-9]{1,7}|[0-9]*\.[0-9]+)(?:e[-+]?[0-9]+)?[a-zA-Z%/]{0,3}")
_CODE = re.compile(
    rb"\$\{?[A-Z_]+\}?$|\$\(|<.*>$|\{\w*\}?$|\*+$|(?:os|self|args|cfg|config)\.|[a-z_.]+[(\[](?:$|[\"'])"
)
_CREDENTIAL = re.compile(rb"(?=.*[A-Za-z])(?=.*[0-9])(?![0-9]{4}-[0-9]{2}-)[A-Za-z0-9][\w+/=!@#$%^&*-]*")
_AMBIGUOUS_NAMES = set(b"token key credential credentials secrets auth authorization webhook pw pwd".split())
_SCHEMES = {b"bearer", b"basic", b"token"}
"""Of an Authorization header, whose secret follows."""


def _start_of(pattern: re.Pattern[bytes]) -> bytes:
    """The literal that a pattern starts with, in small letters and without digits."""
    literal = re.match(rb"(?:(?:[\w/:@ -]|\\[.(-])(?![?*{]))*", pattern.pattern)
    return literal[0].lower().translate(None, b"\\" + _DIGITS) if literal else b""


_DIGITS = b"0123456789"
_SEARCHES = [_SHAPES, _PLACES, _NAME_ENDINGS]
_STARTS = [[(_start_of(pattern), pattern) for pattern in patterns] for patterns in _SEARCHES]
_SHORT_BYTES = 1024


@lru_cache(maxsize=1024)
def _searches_for(wording: bytes) -> list[_Patterns]:
    """Most lines of a log differ only in their digits. This spares them most searches."""
    return [[pattern for start, pattern in starts if start in wording] for starts in _STARTS]


def has_key_line(text: bytes) -> bool:
    """As KEY_LINE, but far faster."""
    return b"a" * 40 in text.translate(_BASE64_AS_A)


def _private_keys(text: bytes) -> Iterator[Span]:
    """A key may have lost its first or its last line."""
    for start in _KEY_START.finditer(text):
        first = start.end()
        if end := _KEY_END.search(text, first, first + KEY_BYTES):
            yield first, end.start()
        else:
            yield from (line.span() for line in KEY_LINE.finditer(text, first, first + KEY_BYTES))
    for end in _KEY_END.finditer(text):
        first = max(0, end.start() - KEY_BYTES)
        if not _KEY_START.search(text, first, end.start()):
            if line := KEY_LINE.search(text, first, end.start()):
                yield line.start(), end.start()


def _looks_random(value: bytes, letters: int) -> bool:
    mixed = re.search(rb"[0-9]", value) and re.search(rb"[A-Za-z]", value)
    return len(value) >= (6 if mixed else letters)


def _is_credential(name: bytes, value: bytes) -> bool:
    """For a word that only follows the name, as in a table, a sentence, .netrc or `setenv`."""
    shortest = 16 if name.lower() in _AMBIGUOUS_NAMES else 8
    return len(value) >= shortest and bool(_CREDENTIAL.fullmatch(value))


def _value_at(text: bytes, start: int, opening: bytes) -> tuple[Span, bool] | None:
    """With whether it is in quotes. `opening` is a quote before the name, as `set -x` writes it."""
    line = text[start : start + _VALUE_BYTES].partition(b"\n")[0].partition(b"\r")[0]
    if match := _QUOTED.match(line):
        first, stop = match.span(match.lastindex or 0)
        return (start + first, start + stop), True
    if opening and (stop := line.find(opening)) > 0:
        return (start, start + stop), True
    match = _WORD.match(line)
    return ((start, start + len(match[0].rstrip(b",;)]}\"'"))), False) if match else None


def _is_secret(name: bytes, link: bytes, value: bytes, quoted: bool, follows: bytes) -> bool:
    plain_name = name.lower().rpartition(b".")[2]
    is_header = plain_name.endswith(b"authorization") and value.lower().partition(b" ")[0] in _SCHEMES
    if not value or is_header or _CODE.match(value):
        return False
    if not quoted and value == name and value.islower():  # token=token, in a traceback
        return False
    if b"pass" in plain_name:
        return value.isdigit() and len(value) > 1 or not is_a_setting(value)
    if is_a_setting(value) or (b"token" in plain_name and _NUMBER.fullmatch(value)):
        return False
    if b":" in link and not (quoted or name.isupper()) and value.isalpha() and re.match(rb" [a-z]", follows):
        return _looks_random(value, 14)  # or it is a sentence
    if plain_name in _AMBIGUOUS_NAMES and name != b"TOKEN":
        return _looks_random(value, 11 if b":" in link and not quoted else 8) and not value.startswith(b"/")
    return True


def _named_values(text: bytes, lowered: bytes, name_ending: re.Pattern[bytes]) -> Iterator[Span]:
    first = last = 0
    for match in name_ending.finditer(lowered):
        if first < match.end() < last - _NAME_BYTES:  # or a long value would be read again and again
            continue
        link, stop = match["link"], match.start("link")
        before = text[max(0, stop - _NAME_BYTES) : stop]
        head = before.rstrip(_NAME_CHARACTERS)
        name = before[len(head) :]
        if name.lower() == b"key" and head.lower().endswith((b"api ", b"access ", b"secret ", b"license ")):
            name = b"api_key"
        assigned = b"=" in link or b":" in link
        is_element = link == b">" and head.endswith(b"<")
        is_flag = name.startswith(b"--") and not text.startswith(b"-", match.end())
        is_stated = assigned or is_element or is_flag
        if not ((is_stated or link.endswith((b" ", b"\t"))) and names_a_secret(name)):
            continue
        opening = head[-1:] if head.endswith((b"'", b'"')) and link == b"=" else b""
        if found := _value_at(text, match.end(), opening):
            (start, end), quoted = found
            if not (is_stated or _is_credential(name, text[start:end])):
                continue
            if _is_secret(name, link, text[start:end], quoted, text[end : end + 2]):
                first, last = start, end
                yield first, last


def secret_spans(text: bytes) -> list[Span]:
    """In text without escape sequences. They come in no order, and may overlap."""
    lowered = text.lower()
    wording = lowered.translate(None, _DIGITS)
    if len(text) < _SHORT_BYTES:
        shapes, places, names = _searches_for(wording)
    else:
        distinct = b"\n".join(set(wording.split(b"\n")))
        is_repetitive = len(distinct) * 4 < len(text)
        shapes, places, names = _searches_for.__wrapped__(distinct) if is_repetitive else _SEARCHES
    spans = [*_private_keys(text)] if b"-----" in text else []
    for pattern in shapes:
        spans += [match.span() for match in pattern.finditer(text)]
    for pattern in places:
        spans += [match.span(1) for match in pattern.finditer(lowered)]
    for pattern in names:
        if pattern.search(lowered):
            spans += _named_values(text, lowered, pattern)
    return spans
