"""The cluster's nodes as they are now, which Ray itself may learn only half a minute later."""

import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal

import ray

from raytrain.runtime import private
from raytrain.runtime.resources import fitting_on

_SECONDS_TO_ANSWER = 1.5

Contact = Literal["answers", "refuses", "silent"]


def alive() -> dict[str, Any]:
    return {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}


def contact(node: Any) -> Contact:
    """The kernel accepts for the node's raylet, so a node answers however busy it is."""
    address = node["NodeManagerAddress"], node["NodeManagerPort"]
    try:
        socket.create_connection(address, _SECONDS_TO_ANSWER).close()
    except ConnectionRefusedError:
        return "refuses"
    except OSError:
        return "silent"
    return "answers"


def unusable() -> set[str]:
    """Nodes that Ray counts as alive, but that are gone or about to go."""
    nodes = alive()
    with ThreadPoolExecutor(64) as threads:
        contacts = dict(zip(nodes, threads.map(contact, nodes.values()), strict=True))
    return {name for name in nodes if contacts[name] != "answers"} | private.draining_nodes()


def room(needs: dict[str, float], held: Counter[str], without: set[str]) -> int:
    """How many workers fit into what is free, and into the places that are `held` by node."""
    free = private.free_resources()
    return sum(
        min(
            fitting_on(node["Resources"], needs), fitting_on(free.get(name, {}), needs) + held[name]
        )
        for name, node in alive().items()
        if name not in without
    )
