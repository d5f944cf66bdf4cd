"""GGUF files that llama.cpp's own tools made of tiny random models, and ways to make changed copies of them.

gguf_samples.tar.xz has NAME.gguf for each sample, and a folder NAME with the original's config and tokenizer. The
original's weights are drawn again from their names. make_gguf_samples.py writes the archive.
"""

import tarfile
import zlib
from pathlib import Path

import numpy as np

ARCHIVE = Path(__file__).with_name("gguf_samples.tar.xz")
SPLIT = "experts-Q4_K_M-{:05}-of-00003.gguf"
TEXTS = [
    "The quick brown fox says hello, world! It's 12345 o'clock.",
    "def f(x):\n\tif x  >=  10_000:\n        return {'a': [1.5e-3]}  # done\r\n\n\n",
    "Größe, déjà vu, Ελληνικά, русский язык, العربية, हिन्दी, ภาษาไทย",
    "日本語のテキスト、中文。한국어 🦙👩‍👩‍👧 ½²",
    " leading and trailing  ",
    "de\u0301compose\u0301",
    "",
]


def unpack_samples(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")


def original(folder):
    """Returns transformers' model for a sample's folder. Its weights have few values, all exact in 16 bits."""
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    kind = transformers.AutoModel if config.model_type == "bert" else transformers.AutoModelForCausalLM
    model = kind.from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    step = 1 / 8 if config.hidden_size < 256 else 1 / 32
    for name, parameter in model.named_parameters():
        is_gain = parameter.dim() == 1 and name.endswith("weight") and "gemma" not in config.model_type
        steps = np.random.RandomState(zlib.crc32(name.encode())).randint(-3, 4, parameter.shape)
        parameter.data = is_gain + step * torch.from_numpy(steps).float()
    return model


def write(path, metadata, tensors=()):
    """Writes a file with the gguf package. `tensors` maps names to arrays, or to pairs of bytes and their type."""
    import gguf

    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in dict(tensors).items():
        if tensor is not None:
            content, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(name, content, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    """Returns a file's metadata and tensors as `write` takes them, by the gguf package's reader."""
    import gguf

    reader = gguf.GGUFReader(path)
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return metadata, {tensor.name: (np.array(tensor.data), tensor.tensor_type) for tensor in reader.tensors}


def changed(source, path, metadata=(), tensors=()):
    """Writes a copy with other keys or tensors. None removes one."""
    own_metadata, own_tensors = read(source)
    return write(Path(path), own_metadata | dict(metadata), own_tensors | dict(tensors))
