"""A short use of a back end, for tests that need a process of their own. Prints one line of JSON."""

import argparse
import json
from contextlib import closing
from unittest.mock import patch

import numpy as np

from hipfire_cli.backends.devices import open_backend
from hipfire_cli.errors import DeviceError
from hipfire_cli.ops.linear import norm
from hipfire_cli.ops.plan import Plan, Workspace
from tests.emulator.runtime import runtime


def exercise(device, round_trip):
    notes, random = [], np.random.default_rng(0)
    try:
        with closing(open_backend(device, note=notes.append)) as backend:
            data = np.frombuffer(random.bytes(round_trip), np.uint8)
            intact = np.array_equal(backend.download(backend.upload(data)), data)
            x = random.standard_normal((2, 64), np.float32)
            plan = Plan(Workspace(backend), 2)
            y = norm(plan, backend.upload(x), backend.upload(np.ones(64, np.float32)), 0.0)
            plan.compile()()
            close = np.allclose(backend.download(y), x / np.sqrt((x * x).mean(1, keepdims=True)), rtol=1e-3)
            return {"name": backend.name, "notes": notes, "right": intact and close}
    except DeviceError as error:
        return {"error": str(error)}


def fail_each_call(device):
    """Closing is left out: it ignores failures, since whatever caused them has been reported."""
    stand_in = runtime()
    with patch.object(stand_in, "call", wraps=stand_in.call) as spy:
        exercise(device, 16)
    left_behind = len(stand_in.memory.allocations) + len(stand_in.objects) - 1  # less the default stream
    calls = [call.args[0] for call in spy.call_args_list]
    last_copy = max(place for place, name in enumerate(calls) if name == "hipMemcpyAsync")
    errors = {}
    for name in set(calls[:last_copy]):
        runtime.cache_clear()
        runtime().machine.failures = {name: "hipErrorUnknown"}
        errors[name] = exercise(device, 16).get("error", "")
    return {"errors": errors, "left_behind": left_behind}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--round-trip", type=int, default=16, help="bytes to upload and download")
    parser.add_argument("--fail-each-call", action="store_true")
    options = parser.parse_args()
    failing = options.fail_each_call
    print(
        json.dumps(
            fail_each_call(options.device) if failing else exercise(options.device, options.round_trip)
        )
    )
