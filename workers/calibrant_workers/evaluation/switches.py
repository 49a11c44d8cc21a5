"""Float graphs in which single nodes can be switched to 8 or 16 bits, so that one session measures many."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from calibrant_workers.evaluation.rounding import rounded
from calibrant_workers.quantization.fp16 import FLOAT, convertible
from calibrant_workers.quantization.layers import Layer
from calibrant_workers.quantization.optional_pairs import OptionalPairs
from calibrant_workers.quantization.placement import Edge, skip_edges
from calibrant_workers.quantization.product_factors import factor_products
from calibrant_workers.quantization.rewriter import Rewriter, input_of, name_of, nodes_by_name
from calibrant_workers.quantization.scheme import Quantizer

FP16_SWITCHES = "calibrant/fp16_switches"


def switchable_graph(quantizer: Quantizer, layers: list[Layer]) -> tuple[ir.Model, dict[str, str]]:
    """Return the graph, and for each layer the name of the boolean input that quantizes it.

    A skip connection's pair goes with the convolution that takes in the Add, since it is there only for that.
    """
    model, placement = quantizer.model.clone(), quantizer.placement
    rewriter, skips = Rewriter(model), skip_edges(model.graph, placement.layers)
    switches, edges = {}, []
    for layer in layers:
        node = rewriter.nodes[layer.name]
        result, readers = node.outputs[0], list(node.outputs[0].uses())
        operands = [value for value in node.inputs if value is not None]
        attributes = {name: attribute.value for name, attribute in node.attributes.items()}
        exact = rewriter.add(node.op_type, operands, f"{layer.output}_float", result.dtype, **attributes)
        switch = ir.val(rewriter.unique(f"{layer.name}_switch"), ir.DataType.BOOL, [])
        model.graph.inputs.append(switch)
        switches[layer.name] = name_of(switch)
        chosen = rewriter.add("Where", [switch, result, exact], f"{layer.output}_chosen", result.dtype)
        rewriter.take_over(result, chosen, readers)
        if (skip := skips.get(layer.name)) and skip in placement.edges:
            value = input_of(rewriter.nodes[skip.node], skip.index)
            chosen = rewriter.add("Where", [switch, value, value], f"{skip.tensor}_skip", result.dtype)
            rewriter.nodes[skip.node].replace_input_with(skip.index, chosen)
            edges.append(Edge(name_of(chosen.producer()), 1, skip.tensor))
    edges += [edge for edge in placement.edges if edge.node in switches]
    quantizer.correct(model, layers)
    quantizer.quantize(model, replace(placement, layers=layers, edges=edges))
    return model, switches


def switchable_pairs(quantizer: Quantizer, groups: list[OptionalPairs]) -> tuple[ir.Model, list[str]]:
    """Return the float graph, and for each group the name of the boolean input that turns its pairs on."""
    extended = quantizer.with_pairs(groups)
    model, edges = extended.model, [edge for group in groups for edge in group.edges]
    nodes = nodes_by_name(model)
    exact = {edge: input_of(nodes[edge.node], edge.index) for edge in edges}
    extended.quantize(model, replace(extended.placement, layers=[], edges=edges))
    rewriter, switches = Rewriter(model), []
    for group in groups:
        model.graph.inputs.append(switch := ir.val(rewriter.unique("pairs_switch"), ir.DataType.BOOL, []))
        switches.append(name_of(switch))
        for edge in group.edges:
            operands = [switch, nodes[edge.node].inputs[edge.index], exact[edge]]
            chosen = rewriter.add("Where", operands, f"{edge.tensor}_chosen", exact[edge].dtype)
            nodes[edge.node].replace_input_with(edge.index, chosen)
    rewriter.finish()
    return model, switches


def switchable_rounding(
    model: ir.Model, peaks: Mapping[str, float], fp32_nodes: Collection[str]
) -> tuple[ir.Model, list[ir.Node]]:
    """Each returned node rounds its inputs and outputs to FP16 if its entry in FP16_SWITCHES is true."""
    model, opset = model.clone(), model.opset_imports[""]
    factor_products(model, peaks)
    rewriter = Rewriter(model)
    nodes = [node for node in model.graph if node.name not in fp32_nodes and convertible(node, opset)[0]]
    model.graph.inputs.append(switches := ir.val(FP16_SWITCHES, ir.DataType.BOOL, [len(nodes)]))

    def either(switch: ir.Value, value: ir.Value) -> ir.Value:
        """An If, since a Where would round every value in every run."""
        on, off = (ir.Graph([], [], nodes=[], name=name) for name in ("on", "off"))
        on.outputs.append(rounded(rewriter, value, on))
        off.outputs.append(rewriter.add("Identity", [value], f"{value.name}_exact", FLOAT, off))
        return rewriter.add("If", [switch], f"{value.name}_chosen", FLOAT, then_branch=on, else_branch=off)

    for number, node in enumerate(nodes):
        inputs, outputs = convertible(node, opset)
        position = rewriter.constant(f"switch_{number}_number", np.int64(number))
        switch = rewriter.add("Gather", [switches, position], f"switch_{number}", ir.DataType.BOOL)
        for index in inputs:
            node.replace_input_with(index, either(switch, input_of(node, index)))
        for value in outputs:
            readers = list(value.uses())
            rewriter.take_over(value, either(switch, value), readers)
    rewriter.finish()
    return model, nodes
