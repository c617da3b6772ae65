"""The user's secret key, which keeps what is stored about forget rows from being guessed.

A plain hash of a row lets anyone confirm it, or find a phone number by trying them all. So hashes
of forget rows are keyed, the record of requests is encrypted, and the key stays out of every
output folder.
"""

import hmac
import os
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

from cryptography.fernet import Fernet
from platformdirs import user_data_path

from llm_unlearn.errors import InputError
from llm_unlearn.runtime import distributed
from llm_unlearn.runtime.files import digest, flush
from llm_unlearn.runtime.progress import log

VARIABLE = "LLM_UNLEARN_KEY_FILE"
HIDDEN = "keyed-hash-"


def key_path() -> Path:
    return Path(os.environ.get(VARIABLE) or user_data_path("llm-unlearn") / "key")


def secret_key() -> bytes:
    """Return the key, which is made on first use. All processes must make the first call."""
    return _key_at(key_path())


def keyed_digest(value: object) -> str:
    """A hash of anything that JSON can hold, which only the key's holder can compute."""
    return hmac.new(secret_key(), digest(value).encode(), "sha256").hexdigest()


def hidden(value: str) -> str:
    """The form in which a private value, such as an e-mail address, is written to a file."""
    return value if value.startswith(HIDDEN) else HIDDEN + keyed_digest(value)[:32]


@cache
def _key_at(path: Path) -> bytes:
    return distributed.on_rank_zero(lambda: _read_or_create(path))


def _read_or_create(path: Path) -> bytes:
    try:
        if not path.exists():
            _create(path)
        Fernet(key := path.read_bytes().strip())
    except OSError as error:
        raise InputError(
            f"Cannot use the key file {path}: {error.strerror}. Set {VARIABLE} to another path."
        ) from None
    except ValueError:
        raise InputError(f"{path} is not a key. Restore it, or correct {VARIABLE}.") from None
    return key


def _create(path: Path) -> None:
    """Write a new key that only its owner can read. Of jobs that race to do so, the first wins."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as scratch:
        scratch.write(Fernet.generate_key())
        flush(Path(scratch.name))
        with suppress(FileExistsError):
            path.hardlink_to(scratch.name)
            log.warning("Made the key %s. Keep it: later requests need it to read this one.", path)
