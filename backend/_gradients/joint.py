"""From a recorded graph to a forward graph and a backward graph."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx

from latebind._capture.partition import base_of
from latebind._gradients import residuals
from latebind._gradients.gradient import Gradient
from latebind._gradients.recording import CALL, GradientRecorder
from latebind._gradients.regions import through_region
from latebind._gradients.sweep import Gradients, Sweep
from latebind._torch_private.fake_tensors import formula
from latebind._tracer.interruptions import Refusal
from latebind._tracer.pruning import subgraphs

aten = torch.ops.aten


@dataclass(frozen=True)
class Backward:
    """The graph takes the results' gradients, and then the saved values.

    It returns the gradient of each source, and then a flag for each: 0 if the path that ran gave it none.
    """

    graph: fx.Graph
    # Nodes of the forward graph. A source that no path gives a gradient is left out.
    sources: list[fx.Node]
    saved: list[fx.Node]


def differentiate(
    recorder: GradientRecorder,
    active: set[fx.Node],
    sources: Sequence[fx.Node],
    results: Sequence[fx.Node],
    may_change: Callable[[fx.Node, bool], bool],
    as_program: Callable[[], contextlib.AbstractContextManager[Any]],
) -> Backward:
    """For a graph that has its output.

    `may_change(node, is_saved_by_eager)` says whether a tensor may be written to before backward runs.
    """
    for node, location in recorder.hidden_writes:
        if node in active:
            problem = (
                "cannot differentiate past a write that autograd does not see, as under `torch.no_grad`."
            )
            raise Refusal(problem, "Do it before or after the call.", location)
    graphs, sweep = recorder.graphs, Sweep(recorder, active, through_region, as_program)
    saved: list[fx.Node] = []
    with _as_in_backward(recorder), sweep.backward_of(graphs.root) as region:
        gradients: Gradients = {}
        for result in results:
            value = result.meta["val"]
            like = recorder.fake_env.tensor(value.shape, value.dtype, value.device)
            sweep.add(gradients, result, Gradient(recorder.track(like, region.placeholder("gradient", like))))
        sweep.run(graphs.root, gradients)
        found = {source: gradients[source] for source in sources if source in gradients}
        values = [graphs.local(recorder.node_of(each.value)) for each in found.values()]
        region.graph.output((*values, *(_flag(recorder, each) for each in found.values())))
        read = {base_of(node) for node in region.wanted}
        tensors = (node for node in graphs.root.graph.nodes if isinstance(node.meta.get("val"), Tensor))
        copied = {node for node in tensors if may_change(node, node in read)}

        def restore(nodes: Sequence[fx.Node]) -> list[fx.Node]:
            saved.extend(_copy(recorder, node) if node in copied else node for node in nodes)
            return [region.placeholder(node.name, node.meta["val"]) for node in saved]

        residuals.supply(graphs, copied, restore)
    return Backward(region.graph, list(found), saved)


def _as_in_backward(recorder: GradientRecorder) -> contextlib.ExitStack:
    stack = contextlib.ExitStack()
    stack.enter_context(recorder.not_following())
    stack.enter_context(torch.no_grad())
    stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # The trace is this thread's.
    for device in ("cpu", "cuda"):
        if torch.is_autocast_enabled(device):
            stack.enter_context(torch.autocast(device, enabled=False))
    return stack


def _flag(recorder: GradientRecorder, gradient: Gradient) -> Any:
    if gradient.exists is True:
        return 1
    return recorder.graphs.number(formula(gradient.exists.long().item()))


def _copy(recorder: GradientRecorder, node: fx.Node) -> fx.Node:
    value = node.meta["val"]
    like = recorder.fake_env.tensor(value.shape, value.dtype, value.device)
    return recorder.graphs.root.call(
        aten.clone.default, [node], like, {"memory_format": torch.contiguous_format}
    )


def remove_marks(graph: fx.Graph, is_root: bool = True) -> None:
    """Takes out the nodes that only differentiation reads."""
    for node in list(graph.nodes):
        for subgraph in subgraphs(node):
            remove_marks(subgraph, is_root=False)
        is_returned = is_root and any(user.op == "output" for user in node.users)
        if node.meta.pop(CALL, None) or (node.target is aten.detach.default and not is_returned):
            node.replace_all_uses_with(node.all_input_nodes[0])
            graph.erase_node(node)
