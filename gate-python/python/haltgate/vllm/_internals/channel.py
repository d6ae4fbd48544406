"""What the front end and the engine say to each other, over vLLM's own messages."""

#: The key in a request's `trace_headers`, the one field that reaches the scheduler and that no
#: client sets.
STAMP = "haltgate"

#: An output's error: its code, and the start of its message where a grant was refused.
ERROR_CODE = "haltgate"
REFUSED = "haltgate:"

#: Methods that a gated engine gains, for the front end to call between its steps.
HANDSHAKE = "haltgate_is_gated"
METRICS = "haltgate_metrics"
CHECKPOINT = "haltgate_checkpoint"
