"""Reads the tokenizer files in a model's folder."""

from __future__ import annotations

import codecs
from pathlib import Path
from typing import Any, Final

from fd_backends.contract import ModelError
from fd_backends.support.checkpoint_files import is_gguf
from fd_backends.support.folder_version import FolderVersion
from fd_backends.support.gguf.file import GgufFile
from fd_backends.tokenizer.gguf_vocabulary import load_gguf_tokenizer
from fd_backends.tokenizer.kimi import RANKS_FILE, load_kimi_tokenizer

_FILES: Final = ("tokenizer.json", "tokenizer.model", "vocab.json", RANKS_FILE)


def load_tokenizer(folder: Path) -> Any:
    """Load the transformers tokenizer in a model's folder or GGUF file, or return None."""
    if is_gguf(folder):
        return _load_from_gguf(GgufFile(FolderVersion(folder)))
    if not (names := [name for name in _FILES if (folder / name).exists()]):
        return None
    import transformers

    try:
        # `tokenizer.json` describes the whole tokenizer. A model's class may rebuild parts of it,
        # and leave out a stage that the model was trained with.
        loader: Any = (
            transformers.TokenizersBackend
            if (folder / "tokenizer.json").exists()
            else transformers.AutoTokenizer
        )
        if names == [RANKS_FILE]:
            tokenizer = load_kimi_tokenizer(folder)
        else:
            tokenizer = loader.from_pretrained(folder, trust_remote_code=False)
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:  # tokenizers raises plain exceptions.
        cause = _cause(folder) or " ".join(str(error).split())
        raise ModelError(f"cannot read the tokenizer files in {folder}: {cause}") from error
    template = folder / "chat_template.jinja"
    if template.exists() and isinstance(tokenizer.chat_template, str):
        tokenizer.chat_template = template.read_text(encoding="utf-8-sig")
    return tokenizer


def _load_from_gguf(file: GgufFile) -> Any:
    try:
        return load_gguf_tokenizer(file)
    except Exception as error:  # tokenizers raises plain exceptions.
        cause = f"it lacks tokenizer.ggml.{error.args[0]}" if type(error) is KeyError else error
        raise ModelError(f"cannot read the tokenizer in {file.name}: {cause}") from error


def sentencepiece_model(folder: Path) -> Any:
    """The parsed `tokenizer.model`, if that is the folder's tokenizer and is SentencePiece's."""
    path = folder / "tokenizer.model"
    if (folder / "tokenizer.json").exists() or not path.exists():
        return None
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    try:
        model = sentencepiece_model_pb2.ModelProto.FromString(path.read_bytes())
    except DecodeError:  # tiktoken's files have the same name.
        return None
    return model if model.pieces else None


def _cause(folder: Path) -> str | None:
    """Explain the failures for which transformers gives a misleading message."""
    files = folder.glob("*token*.json")
    if marked := [path.name for path in files if path.read_bytes().startswith(codecs.BOM_UTF8)]:
        return f"save {', '.join(marked)} without a byte order mark"
    names = [name for name in _FILES if (folder / name).exists()]
    if names == ["tokenizer.model"] and sentencepiece_model(folder) is None:
        return "tokenizer.model is not a SentencePiece model; add the model's tokenizer.json"
    return None
