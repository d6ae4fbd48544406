"""What every engine's adapter needs. Nothing here imports an engine, or knows its types.

| In the process that | Use | To |
| --- | --- | --- |
| takes requests | `middleware` | admit each call, and export the gates' `metrics` |
| | `calls`, `stamps` | carry a call's grant to the scheduler, and a refusal back |
| | `media` | fetch nothing for a call that will be refused |
| | `salts`, `stores` | keep grants out of each other's caches and stored responses |
| schedules them | `scheduler_gate` | decide which requests run, and which outputs leave |
| | `bills` | pay for tokens before they are released |
| either | `expected` | refuse a release of the engine whose private names have moved |

Import the module that you need, so that a scheduler loads no server code.
"""
