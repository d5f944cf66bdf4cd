"""A store in a Valkey or Redis server."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from tune.engine.config.knobs import parse_duration_s
from tune.engine.config.kv_store import KvStoreConfig
from tune.engine.kv_transfer.interface import STORE_IS_FULL, StoreUsage

# Gives any server a size limit, an LRU and leases for tune's keys alone, whatever its own settings are.
# Its first argument names a method of `Store`. Under the prefix, whose 1 is the version of this layout, it keeps:
#   KEY        an entry                         used     a sorted set of keys, by the ms of their last use
#   size       the bytes of all entries         sizes    a hash of each key's bytes
#   lease:ID   a set of that lease's keys       leases   a sorted set of leases, by the ms of their expiry
#   holds      a hash of how many leases have each key
# The keys of one call are used a microsecond apart, which keeps their order.
_SCRIPT = """
local p, op, call = 'tune:kv1:', ARGV[1], redis.call
local time = call('TIME')
local now = time[1] * 1000 + time[2] / 1000
local function touch(key, at) return call('ZADD', p .. 'used', 'XX', now + at / 1000, key) end
local function drop(key)
  call('DECRBY', p .. 'size', call('HGET', p .. 'sizes', key) or 0)
  call('HDEL', p .. 'sizes', key) call('ZREM', p .. 'used', key) call('DEL', p .. key)
end
local function release(lease)
  for _, key in ipairs(call('SMEMBERS', p .. 'lease:' .. lease)) do
    if call('HINCRBY', p .. 'holds', key, -1) <= 0 then call('HDEL', p .. 'holds', key) end
  end
  call('DEL', p .. 'lease:' .. lease) call('ZREM', p .. 'leases', lease)
end
local function size() return tonumber(call('GET', p .. 'size') or 0) end
for _, lease in ipairs(call('ZRANGEBYSCORE', p .. 'leases', 0, now)) do release(lease) end
local out = {}
if op == 'get' then
  for i = 2, #ARGV do touch(ARGV[i], i) out[i - 1] = call('GET', p .. ARGV[i]) end
elseif op == 'hold' then
  local lease = ARGV[2]
  if lease ~= '' then call('ZADD', p .. 'leases', now + ARGV[3], lease) end
  for i = 4, #ARGV do
    if lease ~= '' and call('SADD', p .. 'lease:' .. lease, ARGV[i]) == 1 then
      call('HINCRBY', p .. 'holds', ARGV[i], 1)
    end
    touch(ARGV[i], i) out[i - 3] = call('EXISTS', p .. ARGV[i])
  end
elseif op == 'put' then
  local skipped = 0
  for i = 3, #ARGV, 2 do
    local key, length = ARGV[i], #ARGV[i + 1]
    if length > tonumber(ARGV[2]) then return {0} end
    drop(key)
    while size() + length > tonumber(ARGV[2]) do
      local oldest = call('ZRANGE', p .. 'used', skipped, skipped)[1]
      if not oldest then return {0} end
      if call('HEXISTS', p .. 'holds', oldest) == 1 then skipped = skipped + 1 else drop(oldest) end
    end
    call('SET', p .. key, ARGV[i + 1]) call('ZADD', p .. 'used', now + i / 1000, key)
    call('HSET', p .. 'sizes', key, length) call('INCRBY', p .. 'size', length)
  end
  out = {1}
elseif op == 'delete' then
  for i = 2, #ARGV do drop(ARGV[i]) end
elseif op == 'release' then
  release(ARGV[2])
else
  out = {size(), call('ZCARD', p .. 'leases')}
end
return out
"""


class RedisStore:
    """A `Store` in a Valkey or Redis server. Each call is one run of the script, and so is atomic."""

    def __init__(self, settings: KvStoreConfig) -> None:
        self._max_bytes = settings.max_bytes
        self._lease_ms = round(1000 * parse_duration_s(settings.lease))
        timeout_s = parse_duration_s(settings.timeout)
        self._client = redis.Redis.from_url(
            re.sub("^valkey", "redis", settings.url or ""),
            protocol=2,
            socket_timeout=timeout_s,
            socket_connect_timeout=timeout_s,
            socket_read_size=1 << 20,
            retry=Retry(NoBackoff(), 0),  # recomputing is quicker than waiting
        )
        self._script = self._client.register_script(_SCRIPT)

    def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return self._call("get", *keys)

    def hold(self, keys: Sequence[str], lease: str | None) -> list[bool]:
        return list(map(bool, self._call("hold", lease or "", self._lease_ms, *keys)))

    def put(self, entries: Mapping[str, bytes]) -> None:
        keys_and_entries = [part for pair in entries.items() for part in pair]
        (had_room,) = self._call("put", self._max_bytes, *keys_and_entries)
        if not had_room:
            raise OSError(STORE_IS_FULL)

    def delete(self, keys: Sequence[str]) -> None:
        self._call("delete", *keys)

    def release(self, lease: str) -> None:
        self._call("release", lease)

    def usage(self) -> StoreUsage:
        return StoreUsage(*self._call("usage"))

    def _call(self, *arguments: str | bytes | int) -> list[Any]:
        try:
            return list(self._script(args=arguments))
        except redis.TimeoutError as error:
            raise TimeoutError(str(error)) from None
        except redis.RedisError as error:
            raise OSError(f"{error!s:.200}") from None
