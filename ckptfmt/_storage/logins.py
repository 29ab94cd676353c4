"""Keeping the secret parts of URLs out of messages: the login, and the query with its signature."""

import re
from urllib.parse import quote, unquote

# In these, what stands before a lone "@" is a container or a repository, and no login.
_NAMES_WITH_AT = {"hf", "abfs", "abfss", "az", "wasb", "wasbs", "oci"}
# One slash will do, since pathlib makes one of two.
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://?")
_URL_IN_TEXT = re.compile(r"[A-Za-z][A-Za-z0-9+.-]{1,30}:/\S+")
_HOST = re.compile(r"(\[[^\]]*\]|[^:]*)(:\d*)?")
_NEXT_IN_CHAIN = re.compile(r"::(?=[A-Za-z][A-Za-z0-9+.-]+:/)")
# A shorter value of a query is no signature, and may well be an ordinary word.
_SHORTEST_SIGNATURE = 6


def public_url(url: str) -> str:
    """Return a URL, or a chain of them, without logins and queries."""
    return "::".join(_split(link)[0] for link in _NEXT_IN_CHAIN.split(url))


def without_logins(text: str, url: str = "") -> str:
    """Return a text without the login and the query of any URL in it.

    The secrets of `url` are also removed where they stand alone, as in "user 'me' is unknown".
    """
    if url:
        text = text.replace(url, public_url(url))
    text = _URL_IN_TEXT.sub(_public_match, text)
    for secret in sorted(_secrets_of(url), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", "...", text)
    return text


def _public_match(match: re.Match[str]) -> str:
    url = match[0].rstrip("'\",;:.)>")
    return public_url(url) + match[0][len(url) :]


def _secrets_of(url: str) -> set[str]:
    """Return each secret of a URL, in every spelling that a library may give it."""
    secrets = set()
    for link in _NEXT_IN_CHAIN.split(url):
        _, login, query = _split(link)
        values = [field.partition("=")[2] for field in query.split("&")]
        secrets |= {login, query, *re.split(r"[:@/?#]", login)}
        secrets |= {value for value in values if len(value) >= _SHORTEST_SIGNATURE}
    secrets |= {unquote(secret) for secret in secrets}
    secrets |= {quote(secret, safe="", errors="replace") for secret in secrets}
    # What is taken for a host gets lowered.
    secrets |= {secret.lower() for secret in secrets}
    return secrets - {""}


def _split(url: str) -> tuple[str, str, str]:
    """Return what may be shown of one URL, its login and its query."""
    scheme = _SCHEME.search(url)
    if scheme is None:
        return url, "", ""
    rest = url[scheme.end() :]
    host_start = _login_length(scheme[1], rest)
    place, _, query = rest[host_start:].partition("?")
    return url[: scheme.end()] + place, rest[:host_start].removesuffix("@"), query


def _login_length(scheme: str, rest: str) -> int:
    """Count the characters of the login, with its "@", in what follows the scheme."""
    authority = _up_to_path(rest)
    if "@" in authority:
        if scheme in _NAMES_WITH_AT and ":" not in authority:
            return 0
        return authority.rindex("@") + 1
    if _HOST.fullmatch(authority) or "@" not in rest:
        return 0
    # What follows the colon is no port, so it is a password with a "/" or a "?" in it.
    first = rest.index("@")
    return first + _up_to_path(rest[first:]).rindex("@") + 1


def _up_to_path(text: str) -> str:
    return re.split(r"[/?]", text, maxsplit=1)[0]
