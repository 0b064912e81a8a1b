"""Taking credentials out of URLs that go into a file."""

import re

from provision.utils.redact import list_inherited_secrets, redact_urls

# Neither ssh's user nor a variable's name is a secret.
_HARMLESS = r"(?<=ssh://)[\w.-]+@|(?<=://)(?:[\w.-]+:)?\$\{\w+\}(?::\$\{\w+\})?@|/t/\$\{\w+\}"


def strip_credentials(text: str) -> str:
    """`text` with no credential in any of its URLs. The value of a secret variable becomes `${NAME}`."""

    def strip_url(match: re.Match[str]) -> str:
        url = match[0]
        for name, value in list_inherited_secrets():
            url = url.replace(value, f"${{{name}}}")
        if url == match[0] and redact_urls(sensitive_part := re.sub(_HARMLESS, "", url)) == sensitive_part:
            return url
        return re.sub(r"(?<=://)\*\*\*@|/t/\*\*\*|\?[^#]*\*\*\*[^#]*", "", redact_urls(url))

    return re.sub(r"\b[a-z][a-z0-9+]{0,20}://\S+", strip_url, text)
