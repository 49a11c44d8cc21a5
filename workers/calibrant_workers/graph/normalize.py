"""Bring any model into the one form that the later stages work on."""

from collections.abc import Sequence
from functools import partial

import onnx_ir as ir
from onnx_ir.passes import common

from calibrant.spec.shapes import Profile
from calibrant_workers.graph.rewrites import old_prelu
from calibrant_workers.graph.rewrites.attention_cache import join_attention_caches
from calibrant_workers.graph.rewrites.batch_norm import fold_batch_norm
from calibrant_workers.graph.rewrites.bfloat16 import widen_bfloat16
from calibrant_workers.graph.rewrites.constants import fold_constants, lift_constants
from calibrant_workers.graph.rewrites.decided_branches import fold_branches
from calibrant_workers.graph.rewrites.eight_bit import widen_eight_bit
from calibrant_workers.graph.rewrites.einsum import multiply_einsums
from calibrant_workers.graph.rewrites.grid_sample import respell_grid_samples
from calibrant_workers.graph.rewrites.loops import complete_loops
from calibrant_workers.graph.rewrites.names import name_nodes
from calibrant_workers.graph.rewrites.opset import convert_opset, mark_converted, opset_of
from calibrant_workers.graph.rewrites.outer_products import multiply_outer_products
from calibrant_workers.graph.rewrites.quantized_bias import dequantize_biases
from calibrant_workers.graph.rewrites.sequence_lengths import remove_lengths
from calibrant_workers.graph.rewrites.sequences import unroll_sequences
from calibrant_workers.graph.rewrites.shapes import forget_shapes, infer_shapes
from calibrant_workers.graph.rewrites.slice_defaults import complete_slices
from calibrant_workers.graph.rewrites.softmax import unwrap_softmax
from calibrant_workers.graph.validity import check_structure


def normalize(
    model: ir.Model,
    *,
    keep_activations: bool = False,
    without_bfloat16: bool = False,
    profiles: Sequence[Profile] = (),
) -> ir.Model:
    """Rewrite a model in place, keeping its results and the names of its tensors and nodes.

    Afterwards it has opset 19 or later, no functions, every weight as an initializer, uniquely named
    nodes, and inferred types and shapes. `keep_activations` forbids the rewrites that remove an activation.
    """
    check_structure(model)
    common.RemoveInitializersFromInputsPass()(model)
    if model.functions:
        common.InlinePass()(model)
    common.RemoveUnusedNodesPass()(model)
    name_nodes(model)
    lift_constants(model)
    model.ir_version = max(model.ir_version, 4)  # Before 4, every initializer has to be an input too.
    forget_shapes(model)
    if without_bfloat16:
        widen_bfloat16(model)
    source_opset = opset_of(model)
    convert_opset(model)
    lift_constants(model)
    name_nodes(model)
    infer_shapes(model)
    if source_opset <= old_prelu.LAST_OPSET:
        old_prelu.keep_slopes_on_channels(model)
    fold_constants(model)
    infer_shapes(model)
    for rewrite in (
        partial(fold_branches, profiles=profiles),
        unroll_sequences,
        remove_lengths,
        multiply_einsums,
        join_attention_caches,
    ):
        nodes = {*model.graph.all_nodes()}
        rewrite(model)
        if nodes != {*model.graph.all_nodes()}:
            mark_converted(model)
            infer_shapes(model)
            fold_constants(model)
            infer_shapes(model)
    complete_slices(model)
    respell_grid_samples(model)
    unwrap_softmax(model)
    multiply_outer_products(model)
    complete_loops(model)
    dequantize_biases(model)
    widen_eight_bit(model)
    common.RemoveUnusedNodesPass()(model)
    if not keep_activations:
        fold_batch_norm(model)
    common.RemoveUnusedNodesPass()(model)
    common.RemoveUnusedOpsetsPass()(model)
    infer_shapes(model)
    return model
