import os
import time

PATIENCE = float(os.environ.get("QOS_TEST_PATIENCE", "1"))  # more than 1 on a slow machine, such as the guest


def until(condition, what="the condition", timeout_s=15, every_s=0.05):
    """Waits for a true value, and returns it."""
    deadline = time.monotonic() + timeout_s * PATIENCE
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"timed out waiting for {what() if callable(what) else what}")
        time.sleep(every_s)
    return value


def never(condition, for_s):
    deadline = time.monotonic() + for_s
    while time.monotonic() < deadline:
        assert not condition()
        time.sleep(0.1)
