"""benchmarks/gpu.py can only be run where there is a GPU, so it must not rot in between."""

import os
import subprocess
import sys
import sysconfig

import pytest

from support.pretend_gpu import PretendGpu
from tune.engine.worker.start import gpu_start
from tune.kernels.gpu import selfcheck
from tune.kernels.gpu.selfcheck_parts import ConvolutionPart
from tune.kernels.quantized.format import Q4_K
from tune.kernels.state_layout import ConvolutionShape

MODEL = {"model_type": "llama", "dtype": "bfloat16", "vocab_size": 64, "hidden_size": 32, "intermediate_size": 32}
MODEL |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.slow
def test_every_part_runs_at_a_tiny_size(repository, monkeypatch, capsys):
    monkeypatch.syspath_prepend(repository / "benchmarks")
    import gpu
    import transformers.models.llama.modeling_llama  # noqa: F401  (its annotations need the real torch.cuda)

    monkeypatch.setattr(gpu_start, "check_kernels", lambda *_: None)  # these two only save time
    monkeypatch.setattr(selfcheck, "_STEPS", ((3, 0), (1, 21)))
    parts = (("a small convolution", ConvolutionPart(shape=ConvolutionShape(channels=8, taps=3))),)
    sizes = gpu.Sizes(8, ((1, 2), (2, 2)), 2, 6, (32,), parts, (Q4_K,), (1,), 1 << 16, square=16, repeats=1)
    with PretendGpu(total_bytes=2 << 30).plugged_in():
        assert gpu.run(gpu.Bench(MODEL, sizes), list(gpu.PARTS)[:-1])
    printed = capsys.readouterr().out
    assert "ok   the whole model against the reference" in printed and "tune is" in printed
    assert "ok   a small convolution, deterministic" in printed


def test_it_needs_no_install_and_no_server_libraries(repository):
    """With -S, the file that points to an editable install is not read."""
    missing = dict.fromkeys(["fastapi", "uvicorn", "uvloop", "zmq", "llguidance", "optuna", "prometheus_client"])
    script = repository / "benchmarks/gpu.py"
    code = f"import sys, runpy; sys.modules.update({missing}); runpy.run_path({str(script)!r}, run_name='__main__')"
    environment = os.environ | {"PYTHONPATH": f"{script.parent}:{sysconfig.get_path('purelib')}"}
    done = subprocess.run([sys.executable, "-S", "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 2 and "no NVIDIA GPU was found" in done.stderr
