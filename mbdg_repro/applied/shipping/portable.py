"""Freeing an exported program from the device that it was traced on.

torch writes that device into the graph wherever a network makes a tensor or converts one, as
transformers' models do. The program then fails once its weights are moved.
"""

import torch
from torch.export import ExportedProgram
from torch.fx import Node

aten = torch.ops.aten
CONVERSIONS = (aten.to.device, aten.to.dtype_layout, aten._to_copy.default)


def follow_the_input(program: ExportedProgram) -> None:
    """Every tensor that the graph makes or holds goes to the device of the images."""
    graph = program.graph
    signature = program.graph_signature
    for check in graph.find_nodes(op="call_function", target=aten._assert_tensor_metadata.default):
        graph.erase_node(check)
    graph.eliminate_dead_code()

    inputs = graph.find_nodes(op="placeholder")
    (images,) = (node for node in inputs if node.name in signature.user_inputs)
    for node in list(graph.nodes):
        if node.name in signature.inputs_to_lifted_tensor_constants:
            _move(node, node, images, after=inputs[-1])
        elif any(isinstance(value, torch.device) for value in (*node.args, *node.kwargs.values())):
            source = node.all_input_nodes[0] if node.target in CONVERSIONS else node
            _move(node, source, images, after=node)
    graph.eliminate_dead_code()
    program.graph_module.recompile()


def _move(node: Node, source: Node, images: Node, after: Node) -> None:
    """What read `node` now reads `source`, in the type of `node` and beside the images."""
    graph = node.graph
    value = node.meta["val"]
    with graph.inserting_after(after):
        example = graph.call_function(aten.new_empty.default, (images, [0]), {"dtype": value.dtype})
    with graph.inserting_after(example):
        moved = graph.call_function(aten.to.other, (source, example))
    example.meta["val"] = value.new_empty(0)
    moved.meta["val"] = value
    node.replace_all_uses_with(moved, lambda user: user is not moved)
