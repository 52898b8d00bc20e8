"""Drives redis-py's Lock: takes a port and a key, then reads `try` or `release`, a line each."""

import sys

import redis

lock = redis.Redis(host="127.0.0.1", port=int(sys.argv[1])).lock(sys.argv[2], timeout=600)
for line in sys.stdin:
    if line.strip() == "try":
        print("held" if lock.acquire(blocking=False) else "busy", flush=True)
    else:
        # Raises an error if the key is no longer this lock's.
        lock.release()
        print("released", flush=True)
