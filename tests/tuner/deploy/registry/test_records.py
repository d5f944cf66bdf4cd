"""The files through which commands find deployments."""

import json
from contextlib import closing

import pytest

from tune.engine import ConfigError, EngineError
from tune.tuner.deploy.registry import records as registry
from tune.tuner.storage.home import home


def test_a_name_has_one_owner():
    with closing(registry.NameLock("chat")), pytest.raises(EngineError, match="another `tune up`"):
        registry.NameLock("chat")
    registry.NameLock("chat").close()


def test_a_deployment_is_found_by_its_name_or_url_and_counts_as_running_once_it_has_started():
    url = "http://127.0.0.1:1"
    with closing(registry.NameLock("chat")) as name_lock:
        name_lock.publish(url, "name: chat", has_started=False)
        assert registry.running() == []
        assert registry.named(None) == registry.named("chat") == registry.named(url)
        with pytest.raises(ConfigError, match=f"no deployment is called other; .* chat at {url}"):
            registry.named("other")
        name_lock.publish(url, "name: chat")
        assert [record.name for record in registry.running()] == ["chat"]
    assert registry.find("chat") is None


def test_a_record_whose_pid_now_belongs_to_another_process_is_removed():
    with closing(registry.NameLock("chat")) as name_lock:
        name_lock.publish("http://127.0.0.1:1", "name: chat")
        (file,) = home().rglob("*.json")
        record = json.loads(file.read_text())
        with_another_start = json.dumps(record | {"started": record["started"] - 3600})
        file.write_text(with_another_start)
        assert registry.find("chat")  # it holds the lock, so only the clock has been adjusted
    file.write_text(with_another_start)
    assert registry.find("chat") is None
    assert not file.exists()
