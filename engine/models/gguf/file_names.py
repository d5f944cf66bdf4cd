"""What the names of GGUF files say: which are parts of one model, and their quantization type."""

import contextlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

MAGIC = b"GGUF"

_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
# UD-Q4_K_M and Q4_K_M are different mixes, which a repository may have side by side.
_TYPE = re.compile(
    r"(?<![a-z0-9])(?:UD-)?(?:[IT]?Q\d(?:_(?:[KSML\d]|X+[SL]|NL))*|B?FP?16|FP?32|(?:MX|NV)FP4(?:_MOE)?)(?![a-z0-9])",
    re.IGNORECASE,
)
_IMPORTANCE_MATRIX = re.compile(r"(^|[._-])imatrix\.gguf$")


def has_suffix(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_gguf(path: Path) -> bool:
    """Whether a path names a GGUF file, which need not exist. One without the suffix is known by its first bytes."""
    if has_suffix(path.name):
        return not os.path.isdir(path)
    with contextlib.suppress(OSError):
        if os.path.isfile(path):
            with path.open("rb") as file:
                return file.read(len(MAGIC)) == MAGIC
    return False


def parts_of(name: str) -> list[str]:
    """Returns the names of all files of a split set, given any of them. Any other file is its own only part."""
    found = _PART.search(name)
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        return [name]
    return [_PART.sub(f"-{number:05}-of-{found[2]}", name) for number in range(1, int(found[2]) + 1)]


def first_part(name: str) -> str:
    found = _PART.search(name)
    return _PART.sub(f"-00001-of-{found[2]}", name) if found and 1 <= int(found[1]) <= int(found[2]) else name


def stem_of(name: str) -> str:
    """Returns a name without its suffix and its part's number."""
    return _PART.sub("", name)[: -len(".gguf")] if has_suffix(name) else name


def type_of(name: str) -> str | None:
    """Returns the type, such as Q4_K_M, in a path. A file's own beats its folder's."""
    types = _TYPE.findall(stem_of(name))
    return str(types[-1]).upper() if types else None


def without_type(name: str) -> str:
    """Returns a file's or repository's name as the original model would have it."""
    return re.sub(r"(?i)[._:-]+(gguf[._:-]*)?$", "", _TYPE.sub("", stem_of(name)))


def models_among(names: Iterable[str]) -> list[str]:
    """Returns the first part of each model. Projectors for images and importance matrices are no models."""
    return sorted({first_part(name) for name in names if has_suffix(name) and _is_model(Path(name).name.lower())})


def _is_model(name: str) -> bool:
    """With a type in it, a name that ends in `imatrix` is that of a model which was made with one."""
    return "mmproj" not in name and (type_of(name) is not None or not _IMPORTANCE_MATRIX.search(name))
