"""Names for all that a measurement depends on, so that a change in any of it can be noticed."""

import contextlib
import functools
import hashlib
import importlib.metadata
import json
import os
import shutil
import subprocess
from pathlib import Path

from tune.engine.errors import ConfigError
from tune.engine.models.drafts import files as draft_files
from tune.engine.models.loading import checkpoint_files, hub
from tune.kernels import host
from tune.kernels.gpu import driver
from tune.tuner.recipe.schema import Fingerprints, Recipe

_SAMPLED_BYTES = 1 << 18  # from the start, the middle and the end of a file
_VERSION_TIMEOUT_S = 60


def of(recipe: Recipe) -> Fingerprints:
    """Defaults are left out, so that a later version's new knobs change no fingerprint."""
    given = recipe.model_dump(mode="json", exclude_defaults=True)
    settings = {name: given.get(name) or {} for name in ("model", "device", "cache", "scheduler")}
    if recipe.speculative.method != "none":
        settings["speculative"] = [given["speculative"], _draft(recipe)]
    layout = {"parallel": given.get("parallel"), "api_servers": given.get("server", {}).get("api_servers")}
    layout |= {"machines": None if recipe.cluster.is_one_machine else [recipe.cluster.launcher, recipe.cluster.nodes]}
    layout |= {name: given.get(name) for name in ("disaggregation", "autoscaling")} | {"lora": recipe.lora.slots}
    layout |= {
        "kv_store": {
            name: bool(value) if name in ("url", "path") else value for name, value in given.get("kv_store", {}).items()
        }
    }
    settings |= {name: value for name, value in layout.items() if value}
    if recipe.external:
        settings["external"] = recipe.external.filled("", "", 0)
    workload = given.get("workload") or {}
    if recipe.workload.dataset != "random":
        workload["dataset"] = _file_digest(Path(recipe.workload.dataset).expanduser())
    return Fingerprints(
        settings=digest(settings),
        slo=digest(sorted((slo.name, round(slo.limit_s, 9)) for slo in recipe.slos)),
        model=model(recipe),
        server=server(recipe),
        workload=digest(workload),
        hardware=hardware(),
    )


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def model(recipe: Recipe) -> str:
    """Returns a hub model's commit, or else a hash of its files. What an external server fetches itself is unknown."""
    if recipe.external:
        path = Path(recipe.model.name).expanduser()
        return _file_digest(path) if os.path.isfile(path) else f"{recipe.model.name}@{recipe.model.revision}"
    if (folder := hub.locate(recipe.model, weights=False)) is None:
        return digest(recipe.model.config)
    return of_folder(folder)


def of_folder(folder: Path) -> str:
    return hub.commit_of(folder) or digest(
        [_file_digest(file) for file in (folder / "config.json", *checkpoint_files.weight_files(folder))]
    )


def _draft(recipe: Recipe) -> object:
    if not (folder := draft_files.locate(recipe, weights=False)):
        return None
    return hub.commit_of(folder) or [_file_digest(file) for file in draft_files.weight_files(folder)]


def server(recipe: Recipe) -> str:
    if not (external := recipe.external):
        return f"tune {importlib.metadata.version('tune-serve')}"
    command, env = external.filled(recipe.model.name, "", 0)
    environment, program = os.environ | env, next(iter(command), "")
    if not external.version_command:
        file = shutil.which(program, path=environment.get("PATH"))
        return f"{Path(program).name} {_file_digest(Path(file)) if file else 'missing'}"
    return f"{Path(program).name} {_version(tuple(external.version_command), tuple(env.items())):.200}"


@functools.cache
def _version(command: tuple[str, ...], env: tuple[tuple[str, str], ...]) -> str:
    try:
        asked = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            env=os.environ | dict(env),
            timeout=_VERSION_TIMEOUT_S,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ConfigError(f"external.version_command failed: {error}. Is {command[0]} on the PATH?") from error
    lines = list(filter(None, map(str.strip, (asked.stdout + asked.stderr).decode(errors="replace").splitlines())))
    if asked.returncode or not lines:
        raise ConfigError(f"external.version_command exited with code {asked.returncode}: {' '.join(lines[-3:]):.300}")
    # Servers log other things too, some of them with the time.
    return next((line for line in lines if line.lower().startswith("version")), lines[-1])


def hardware() -> str:
    cores = host.usable_cores()
    parts = [
        f"{cores} core{'s' * (cores != 1)} of {host.processor_name()}",
        f"{host.total_memory_bytes() / 2**30:.0f} GiB",
    ]
    return ", ".join([*parts, *(gpu.name for gpu in driver.gpus())])


def _file_digest(path: Path) -> str:
    with contextlib.suppress(OSError), path.open("rb") as file:
        size = path.stat().st_size
        hashed = hashlib.sha256(str(size).encode())
        for start in (0, size // 2, max(0, size - _SAMPLED_BYTES)):
            file.seek(start)
            hashed.update(file.read(_SAMPLED_BYTES))
        return hashed.hexdigest()[:16]
    return "missing"


def mismatches(recipe: Recipe) -> list[str]:
    """Says what has changed since the recipe's certificate was written."""
    assert recipe.certificate
    then, now = recipe.certificate.fingerprints.model_dump(), of(recipe).model_dump()
    hashed = {"settings": "the settings have", "slo": "the SLOs have", "workload": "the workload has"}
    return [
        f"{hashed[name]} changed" if name in hashed else f"the {name} was {then[name]} and is {now[name]}"
        for name in then
        if then[name] != now[name]
    ]
