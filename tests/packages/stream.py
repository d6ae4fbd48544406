"""Streams under a new grant until it is denied, with nothing installed but the package."""

import json
import time

import haltgate

grant = haltgate.Client().create_grant("agent", owner="tests")
with (
    open("data/gate.token") as token,
    haltgate.Gate.connect(token=token.read().strip(), timeout=30) as gate,
    gate.admit(grant.key, model="m") as permit,
):
    tokens, allowed_ns = 0, None
    while True:
        began_ns = time.monotonic_ns()
        if verdict := permit.spend(1):
            tokens, allowed_ns = tokens + 1, began_ns
            if tokens == 3:
                print("flowing", flush=True)
        elif verdict.final:
            break
        else:
            permit.wait()
print(json.dumps({"reason": verdict.reason, "allowed_ns": allowed_ns, "from": haltgate.__file__}))
