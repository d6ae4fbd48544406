"""A support agent whose refunds need approval. Kill it while it waits, and `--resume` it.

It needs HALTGATE_URL, and its grant's key in HALTGATE_TOKEN. Without `--model` a script stands in
for the model, so that it runs offline.
"""

import argparse
import asyncio
import sys
import uuid
from pathlib import Path

from agents import Agent, function_tool, set_tracing_disabled
from agents.testing import ScriptedModel, assistant_message, function_call

import haltgate
from haltgate.client import Approval, ClientError
from haltgate.openai_agents import Approvals

LEDGER = Path("refunds.txt")


@function_tool
def refund(order: str, amount: int) -> str:
    """Pays an amount back for an order."""
    with LEDGER.open("a") as ledger:
        print(order, amount, file=ledger)
    return f"Refunded {amount} for {order}."


def script(options: argparse.Namespace) -> ScriptedModel:
    arguments = {"order": options.order, "amount": options.amount}
    ask = [function_call("refund", arguments, call_id=uuid.uuid4().hex)]
    answer = [assistant_message("That is all.")]
    return ScriptedModel([answer] if options.resume else [ask, answer])


def announce(approval: Approval) -> None:
    print(f"waiting for {approval.id}", flush=True)


async def main(options: argparse.Namespace) -> None:
    environment = {"workspace": options.workspace, "model": options.model or "script"}
    approvals = Approvals(haltgate.AsyncClient(), environment=environment, on_pending=announce)
    agent: Agent[None] = Agent(
        name="support",
        instructions="Help with refunds.",
        model=options.model or script(options),
        tools=[approvals.guard(refund, effect="Money leaves the shop's account.")],
    )
    if options.resume:
        result = await approvals.resume(agent, options.resume)
    else:
        result = await approvals.run(agent, f"Refund {options.amount} for {options.order}.")
    for item in result.new_items:
        if item.type == "tool_call_output_item":
            print(f"tool: {item.output!r}")
    print(f"agent: {result.final_output!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--order", default="ORD-1007")
    parser.add_argument("--amount", type=int, default=120)
    parser.add_argument("--workspace", default="shop")
    parser.add_argument("--model", help="a real model, reached as the Agents SDK is configured")
    parser.add_argument("--resume", metavar="ID", help="go on from the run stored with a request")
    set_tracing_disabled(True)
    try:
        asyncio.run(main(parser.parse_args()))
    except (haltgate.Denied, ClientError) as error:
        sys.exit(f"stopped: {error}")
