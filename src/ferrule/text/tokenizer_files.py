"""Reads a folder's tokenizer files into a tokenizer of the `tokenizers` library."""

from pathlib import Path
from typing import Any

import tokenizers

from ferrule.core.errors import StartError
from ferrule.core.files import read_text


def load_backend(folder: Path, config: dict[str, Any]) -> Any:
    """`config` is the content of tokenizer_config.json."""
    path = folder / "tokenizer.json"
    if not path.exists():
        raise StartError(
            f"{path.parent} has no tokenizer.json. Name a folder or model that has one with "
            "--tokenizer-path, or send token ids and pass --skip-tokenizer-init."
        )
    text = read_text(path)
    try:
        backend = tokenizers.Tokenizer.from_str(text)
    except Exception as error:  # the library has no narrower type
        raise StartError(f"{path} is not a valid tokenizer: {error}.") from None
    # Training scripts leave these in the file, and they would cut or pad prompts in silence.
    backend.no_truncation()
    backend.no_padding()
    return backend
