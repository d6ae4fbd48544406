"""Gates SGLang, with no fork of it.

    python -m haltgate.sglang --model-path MODEL

That takes the arguments of `sglang.launch_server`. It is no plugin, since SGLang only logs a plugin
that fails. Each process sets its own hooks before it serves, and exits if it cannot.
`_internals` has every use of SGLang's private names.
"""

__all__: list[str] = []
