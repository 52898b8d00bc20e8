"""Usage: worker.py kazoo HOSTS, or worker.py redis-py URL. Speaks the lines of src/worker/job.rs."""

import os
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from threading import Event

import redis
from kazoo.client import KazooClient

Lock = AbstractContextManager[object]


def connect(library: str, address: str, cleanup: ExitStack) -> Callable[[str], Lock]:
    """Opens one client, and returns what makes its locks."""
    if library == "kazoo":
        zookeeper = KazooClient(address, timeout=30)
        zookeeper.start(timeout=60)
        cleanup.callback(zookeeper.close)
        cleanup.callback(zookeeper.stop)
        return lambda name: zookeeper.Lock(f"/kazoo/{name}")
    cache = redis.Redis.from_url(address)
    cache.ping()
    cleanup.callback(cache.connection_pool.disconnect)
    return lambda name: cache.lock(name)


@dataclass
class Race:
    counters: int
    work: float
    start: int = 0
    end: int = 0
    go: Event = field(default_factory=Event)

    def compete(self, lock: Lock, slot: int) -> tuple[int, int, list[int]]:
        grants, in_span, waits = 0, 0, []
        self.go.wait()
        while (asked := time.monotonic_ns()) < self.end:
            with lock:
                granted = time.monotonic_ns()
                count = int.from_bytes(os.pread(self.counters, 8, 8 * slot), "big")
                if self.work:
                    time.sleep(self.work)
                os.pwrite(self.counters, (count + 1).to_bytes(8, "big"), 8 * slot)
            grants += 1
            if granted >= self.start:
                in_span += granted < self.end
                waits.append(min(granted, self.end) - asked)
        return grants, in_span, waits


def run(library: str, address: str, job: str) -> list[int]:
    *numbers, prefix, path = job.split(" ", 8)
    clients, tasks, first, step, lead, span, work = map(int, numbers)
    with ExitStack() as cleanup:
        race = Race(cleanup.enter_context(open(path, "r+b")).fileno(), work / 1e6)
        makers = [connect(library, address, cleanup) for _ in range(clients)]
        pool = cleanup.enter_context(ThreadPoolExecutor(clients * tasks))
        futures = []
        for task in range(clients * tasks):
            slot = first + task * step
            futures.append(pool.submit(race.compete, makers[task // tasks](f"{prefix}-{slot}"), slot))
        print("ready", flush=True)
        sys.stdin.readline()
        race.start = time.monotonic_ns() + lead * 1000
        race.end = race.start + span * 1000
        race.go.set()
        grants, in_span, waits = zip(*(future.result() for future in futures), strict=True)
    return [sum(grants), sum(in_span), *(wait for some in waits for wait in some)]


for line in sys.stdin:
    print(" ".join(map(str, run(sys.argv[1], sys.argv[2], line.rstrip("\n")))), flush=True)
