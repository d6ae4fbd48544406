"""Every use of SGLang's private names.

`launch` and `front_end` run in the server's process, and `scheduler` in each rank's. There, only
the leading rank has a `leader`, which decides, and `outputs`, which sends. Both use `channel`.

To support a new release, read these files beside its source, add it to the window here, and run
`make test-sglang SGLANG=...`.
"""

from haltgate._kit.expected import Engine

SGLANG = Engine("SGLang", window=("1.0",))
SGLANG.check_version()
