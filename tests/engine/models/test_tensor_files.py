"""Tensors that are mapped from safetensors files, against the library's own reader."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from tune.engine import ConfigError
from tune.engine.models.loading import tensor_files


def test_tensors_of_every_type_and_shape_are_the_librarys(tmp_path):
    dtypes = [torch.float64, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.int8, torch.bool]
    shapes = [(), (0, 3), (3,), (2, 3, 5)]
    tensors = {f"{dtype}{shape}": (9 * torch.rand(shape)).to(dtype) for dtype in dtypes for shape in shapes}
    save_file(tensors, file := tmp_path / "model.safetensors", metadata={"format": "pt"})
    got = {name: read() for name, read in tensor_files.readers([file]).items()}
    expected = load_file(file)
    assert got.keys() == expected.keys()
    assert all(
        got[name].dtype == each.dtype and got[name].double().equal(each.double()) for name, each in expected.items()
    )


def test_a_tensor_need_not_be_aligned(tmp_path):
    values = torch.tensor([1.5, -2.0])
    header = json.dumps({"x": {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}}).encode().ljust(81)
    file = tmp_path / "model.safetensors"
    file.write_bytes(len(header).to_bytes(8, "little") + header + values.numpy().tobytes())
    assert tensor_files.readers([file])["x"]().equal(values)


def test_a_file_that_is_cut_short_is_refused_also_after_it_was_opened(tmp_path):
    save_file({"x": torch.ones(100)}, file := tmp_path / "model.safetensors")
    readers = tensor_files.readers([file])
    file.write_bytes(file.read_bytes()[:-4])
    with pytest.raises(ConfigError, match="has changed while it was being loaded"):
        readers["x"]()
    with pytest.raises(ConfigError, match="download it again"):
        tensor_files.readers([file])
