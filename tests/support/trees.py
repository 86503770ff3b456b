"""A process tree that is as hard to end as one can be, and a way to see whether any of it is left."""

import fcntl
from pathlib import Path

# Every process shares one lock on the file in argv[1], so the lock is free only when all are dead.
STUBBORN = """
import fcntl, os, signal, sys, time
lock = open(sys.argv[1], "w")
fcntl.flock(lock, fcntl.LOCK_EX)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
    signal.signal(number, signal.SIG_IGN)
if os.fork() == 0:
    os.setsid()
    if os.fork():
        os._exit(0)
    lock.write("up")
    lock.flush()
    time.sleep(200)
    os._exit(0)
while not os.path.getsize(sys.argv[1]):
    time.sleep(0.01)
if sys.argv[2:] != ["exit"]:
    time.sleep(200)
"""


def is_up(lock: Path):
    return lock.exists() and lock.read_text() == "up"


def is_dead(lock: Path):
    assert is_up(lock), "The tree never started."
    with lock.open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True
