"""Which names hold secrets, and the fingerprints of a job's own. srun loads this: keep it light."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache

from msgspec.structs import replace

from stepwire.schemas.privacy import Fingerprint, Privacy
from stepwire.schemas.runs import MARK, Invocation, mark_of

_MOST_SECRETS = 128
_SHORTEST_BYTES = 4
_SHORTEST_PART_BYTES = 12
_LONGEST_BYTES = 4096

# fmt: off
_SECRET_ENDINGS = (
    b"password", b"passwd", b"passphrase", b"secret", b"secrets", b"credential", b"credentials", b"apikey",
    b"accesskey", b"secretkey", b"privatekey", b"authkey", b"authorization", b"webhook",
)
_SECRET_WORDS = {b"pwd", b"pw", b"pat", b"auth", b"jwt", b"cookie", b"creds"}
_BEFORE_SECRET_KEY = {
    b"api", b"access", b"secret", b"private", b"auth", b"account", b"license", b"licence", b"signing",
    b"encryption", b"master", b"app", b"application", b"client", b"service", b"subscription", b"admin",
    b"deploy", b"ssh", b"wandb", b"openai", b"anthropic", b"hf", b"comet", b"aws", b"azure", b"kaggle",
}
_BEFORE_SECRET_PASS = {
    b"db", b"database", b"user", b"admin", b"root", b"smtp", b"mail", b"ftp", b"proxy", b"redis", b"mysql",
    b"pg", b"postgres", b"mongo", b"docker", b"registry", b"ssh", b"auth",
}
_BEFORE_A_MODELS_TOKEN = {
    b"eos", b"bos", b"pad", b"unk", b"sep", b"cls", b"mask", b"eot", b"eod", b"eom", b"special", b"start",
    b"end", b"stop", b"next", b"last", b"first", b"per", b"max", b"min", b"num", b"n", b"image", b"video",
    b"audio", b"vision", b"prefix", b"suffix", b"middle", b"blank", b"padding", b"unknown", b"new", b"top",
    b"target", b"input", b"output", b"pred", b"predicted", b"current", b"prev", b"placeholder", b"delimiter",
    b"unexpected", b"sentinel", b"class", b"text", b"loss", b"each", b"one", b"single", b"draft", b"decoded",
    b"sos", b"think", b"split", b"query", b"sampled", b"generated", b"chosen", b"best", b"pool", b"register",
}
_VARIANTS = {
    b"value", b"str", b"string", b"b", b"base", b"json", b"prod", b"dev", b"old", b"new", b"read", b"write",
    b"ro", b"rw",
}
_NO_SECRETS = {b"true", b"false", b"none", b"null", b"unset", b"auto", b"default", b"enabled", b"disabled"}
# fmt: on


def _words(name: bytes) -> list[bytes]:
    words = [word.lower() for word in re.findall(rb"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]
    while len(words) > 1 and words[-1] in _VARIANTS:
        words.pop()
    return words


@lru_cache(maxsize=4096)
def names_a_secret(name: bytes, *, variable: bool = False) -> bool:
    """By its last words: HF_TOKEN does, and max_tokens, eos_token and TOKEN_FILE do not.

    Any KEY or PASS of the environment counts. In running text, most keys are those of dictionaries.
    """
    *_, before, last = b"", b"", *_words(name)
    variable = variable or name.isupper()
    if last.endswith(b"token"):
        return (last.removesuffix(b"token") or before) not in _BEFORE_A_MODELS_TOKEN
    if last == b"key":
        return before in _BEFORE_SECRET_KEY or (variable and before != b"public")
    if last in (b"pass", b"sshpass"):
        return before in _BEFORE_SECRET_PASS or (variable and name != b"PASS")
    if (before, last) in ((b"webhook", b"url"), (b"key", b"id")):
        return variable
    return last.endswith(_SECRET_ENDINGS) or (last in _SECRET_WORDS and name != b"PWD")


def is_a_setting(value: bytes) -> bool:
    """A switch or a small number, whatever its name."""
    return value.lower() in _NO_SECRETS or (len(value) < 6 and value.isdigit())


def _spellings(value: bytes) -> Iterator[bytes]:
    """A secret of several lines, or of JSON, may be printed in parts, and any secret in quotes."""
    value = value.strip()
    if len(value) < _SHORTEST_BYTES or is_a_setting(value):
        return
    yield value[:_LONGEST_BYTES]
    if not re.fullmatch(rb"[\w.-]+", value):
        yield re.sub(rb"[^\w.~-]", lambda match: b"%%%02X" % match[0][0], value)[:_LONGEST_BYTES]
        yield value.replace(b"'", b"'\\''")[:_LONGEST_BYTES]
        yield value.replace(b"\\", b"\\\\").replace(b'"', b'\\"')[:_LONGEST_BYTES]
        yield from re.findall(rb"[\w+/=-]{%d,%d}" % (_SHORTEST_PART_BYTES, _LONGEST_BYTES), value)


def _is_a_path(value: bytes) -> bool:
    """A key in base64 may begin with a slash too, but has no folder with a name in small letters."""
    return bool(re.fullmatch(rb"(?:~|\.{0,2}/[a-z][a-z0-9_.-]*)/[\w./-]+", value))


def _secrets_in(variables: Mapping[bytes, bytes], words: Iterable[bytes]) -> Iterator[bytes]:
    named, before = [], b""
    for word in words:
        if before.startswith(b"--") and b"=" not in before and not word.startswith(b"-"):
            named.append((before, word))
        named += re.findall(rb"(?:^|[ ,])([\w.-]{1,64})=([^\s,$`]+)(?![^\s,])", before := word)
    values = [value for name, value in variables.items() if names_a_secret(name, variable=True)]
    values += [value.strip(b"\"';") for name, value in named if names_a_secret(name)]
    yield from (value for value in values if not _is_a_path(value))
    for value in (*variables.values(), *words):
        if b"@" in value:
            yield from re.findall(rb"://[^\s/:@]*:([^\s/$]+)@", value)


def _salt(variables: Mapping[bytes, bytes]) -> bytes:
    """The steps of a job share one, or a report would have to try each of thousands."""
    job = variables.get(b"SLURM_ARRAY_JOB_ID") or variables.get(b"SLURM_JOB_ID")
    return b"%d %b" % (os.getuid(), job[:20]) if job else os.urandom(16)


def with_marks(given: Invocation) -> Invocation:
    """With a mark in the place of each secret that a name gives away, wherever it stands."""
    words = [*given.argv, *given.options.values()]
    found = {each for each in _secrets_in(given.environment, words) if not is_a_setting(each)}
    secrets = sorted(found, key=lambda each: (-len(each), each))[:_MOST_SECRETS]

    def marked(text: bytes, name: bytes = b"") -> bytes:
        if text in found and text and names_a_secret(name, variable=True):
            return text if MARK.fullmatch(text.decode(errors="replace")) else mark_of(text).encode()
        for secret in secrets:
            # A short one may be a common word. The masker finds it where it is a word of its own.
            if len(secret) >= _SHORTEST_PART_BYTES:
                text = text.replace(secret, mark_of(secret).encode())
        return text

    return replace(
        given,
        options={flag: marked(value) for flag, value in given.options.items()},
        argv=tuple(map(marked, given.argv)),
        environment={name: marked(value, name) for name, value in given.environment.items()},
    )


def fingerprints(variables: Mapping[bytes, bytes], words: Iterable[bytes] = ()) -> Privacy:
    """Of the secrets in an environment, and among the words of a command."""
    spellings = [[*_spellings(secret)] for secret in _secrets_in(variables, [*words])]
    wholes_first = [each[0] for each in spellings if each] + [part for each in spellings for part in each]
    secrets = [*dict.fromkeys(wholes_first)][:_MOST_SECRETS]
    salt = _salt(variables) if secrets else b""
    return Privacy(salt=salt, secrets=tuple(Fingerprint.of(secret, salt) for secret in secrets))
