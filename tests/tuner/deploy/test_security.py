"""Who can reach a deployment, and what it gives away."""

import json
import shutil
import ssl
import stat
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest

from support.commands import ENDLESS, eventually, ps, tune, up
from tune.tuner.deploy.registry import records as registry
from tune.tuner.storage.home import home

KEY = "key-4f9a1c"
PROMPT = "words-of-a-user"


def status(url, key):
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    return httpx.post(f"{url}/v1/completions", json={"prompt": PROMPT}, headers=headers).status_code


def test_keys_variables_and_prompts_are_in_no_file_or_process_list(tiny):
    secrets = {"TUNE_API_KEY": KEY, "ALIAS": "alias-77e1"}
    settings = [tiny, "cache.memory=16MiB", "server.port=0", "server.served_model_name=${ALIAS}"]
    result = tune("up", *settings, "-d", env=secrets)
    found = ps()["tiny"]
    assert (status(found["url"], KEY), status(found["url"], KEY[:-1]), status(found["url"], None)) == (200, 401, 401)
    httpx.get(f"{found['url']}/{KEY}?key={KEY}&prompt={PROMPT}")
    eventually(lambda: "status=404" in tune("logs").stdout)

    processes = [psutil.Process(found["pid"]), *psutil.Process(found["pid"]).children(recursive=True)]
    written = "".join(file.read_text() for file in home().rglob("*") if file.is_file()) + result.stderr
    assert "${ALIAS}" in written and not any(secret in written for secret in (*secrets.values(), PROMPT))
    assert KEY not in str([(process.cmdline(), process.environ()) for process in processes])
    folder = Path(registry.running()[0].socket_folder)
    private = [folder, folder / "control", *home().rglob("*")]
    assert [path for path in private if stat.S_IMODE(path.stat().st_mode) & 0o077] == []

    # In a shell without the variables, the deployment's own still hold. Another key replaces the first.
    assert "in place" in tune("up", "scheduler.max_queue=1").stdout and status(found["url"], None) == 401
    assert "in place" in tune("up", env={"TUNE_API_KEY": "another"}).stdout
    assert (status(found["url"], KEY), status(found["url"], "another")) == (401, 200)


@pytest.mark.slow
def test_only_a_server_that_is_exposed_without_a_key_gets_a_warning():
    """It runs in a network namespace of its own, so that nobody can reach it after all."""
    prefix = ["unshare", "-rn"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"]).returncode:
        pytest.skip("needs a network namespace")
    for env, warns in [({}, True), ({"TUNE_API_KEY": KEY}, False)]:
        with up(*ENDLESS, "server.host=0.0.0.0", env=env, prefix=prefix) as server:
            assert ("Set TUNE_API_KEY" in server.output) == warns


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_tls_and_cors(tiny):
    make = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem -subj /CN=test -days 1"
    subprocess.run([*make.split(), "-addext", "subjectAltName=IP:127.0.0.1"], check=True, capture_output=True)
    settings = ["server.ssl_certfile=cert.pem", "server.ssl_keyfile=key.pem", "server.allowed_origins=https://a.test"]
    with up(tiny, "cache.memory=16MiB", *settings, env={"TUNE_API_KEY": KEY}) as server:
        assert server.url.startswith("https://127.0.0.1:") and "TUNE_API_KEY" not in server.output
        with httpx.Client(base_url=server.url, verify=ssl.create_default_context(cafile="cert.pem")) as client:
            asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
            for origin, allowed in [("https://a.test", "https://a.test"), ("https://b.test", None)]:
                response = client.options("/v1/completions", headers=asking | {"Origin": origin})
                assert response.headers.get("access-control-allow-origin") == allowed
        with pytest.raises(httpx.TransportError):
            httpx.get(server.url.replace("https", "http") + "/health")
        trusting = {"TUNE_API_KEY": KEY, "SSL_CERT_FILE": "cert.pem"}
        assert tune("chat", "hello", "--max-tokens", "2", env=trusting).returncode == 0
        result = tune("up", "server.ssl_keyfile=cert.pem")
        assert result.returncode == 2 and "cannot use server.ssl_certfile" in result.stderr


@pytest.mark.slow
def test_a_models_own_code_runs_only_if_the_recipe_asks(tiny, tmp_path):
    shutil.copytree(tiny, "model")
    Path("model/own.py").write_text(
        f"from transformers import PreTrainedTokenizerFast\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Own(PreTrainedTokenizerFast): pass\n"
    )
    file = Path("model/tokenizer_config.json")
    config = json.loads(file.read_text())
    file.write_text(json.dumps(config | {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": [None, "own.Own"]}}))
    for trusted in (False, True):
        settings = ["./model", "server.port=0", "cache.memory=16MiB", f"model.trust_remote_code={trusted}"]
        tune("up", *settings, "-d", env={"HF_MODULES_CACHE": str(tmp_path / "modules")})
        assert Path("ran").exists() == trusted
