"""Launches the decode kernel in the form that suits its pack, and then the merge of its splits."""

import functools

from pallas_kernels.backends.mosaic.common.launch import launch, scratch_bytes
from pallas_kernels.core.chip import Chip
from pallas_kernels.core.padding import align_rows
from pallas_kernels.core.problem import Arrays
from pallas_kernels.ops.attention import cache
from pallas_kernels.ops.attention.hopper.decode import latent, mainloop, merge, pack_gqa, stream_k
from pallas_kernels.ops.attention.hopper.decode.mainloop import DecodeConfig
from pallas_kernels.ops.attention.problem import AttentionProblem

_MERGE_READS = ("sinks", "query_rows", "query_lengths")


def shared_bytes(problem: AttentionProblem, config: DecodeConfig) -> int:
    if latent.takes(problem, config):
        return scratch_bytes(latent.allocate(problem, config))
    return scratch_bytes(mainloop.allocate(problem, config)) + mainloop.reduction_bytes(config)


def decode(problem: AttentionProblem, config: DecodeConfig, chip: Chip, inputs: Arrays) -> Arrays:
    """With `query_rows`, `inputs` has the outputs too, and the kernels fill in their sequences' rows."""
    is_wide, splits = latent.takes(problem, config), config.all_splits(problem)
    arrays = {name: align_rows(inputs[name]) for name in cache.stored_names(problem)}
    arrays |= stream_k.tables(problem, inputs)
    arrays |= {name: inputs[name].ravel() for name in ("query", "key_scale", "value_scale") if name in inputs}
    arrays |= pack_gqa.flat_auxiliaries(problem, inputs)
    if is_wide:
        arrays["query"] = align_rows(inputs["query"].reshape(-1, problem.dim))
    if problem.has("page_table"):
        arrays["page_table"] = inputs["page_table"]
    results = {name: inputs[name].ravel() for name in problem.outputs if problem.has("query_rows")}
    partials = merge.partial_specs(problem, splits) if splits else {}
    finishes = is_wide or not splits

    found = launch(
        functools.partial(latent.run if is_wide else mainloop.run, problem, config),
        arrays,
        {**partials, **(pack_gqa.flat_specs(problem.outputs) if finishes and not results else {})},
        latent.allocate(problem, config) if is_wide else mainloop.allocate(problem, config),
        name="attention_decode",
        chip=chip,
        blocks=(splits or problem.batch) * pack_gqa.count_packs(problem, config.pack),
        warpgroups=3 if is_wide else 2,
        updates=results if finishes else None,
        scatters=True,
        reduction_bytes=0 if is_wide else mainloop.reduction_bytes(config),
    )
    results |= {name: found[name] for name in problem.outputs if finishes}
    if splits:
        read = {name: found[name] for name in partials}
        read |= {name: arrays[name] for name in _MERGE_READS if name in arrays}
        results = dict(merge.merge(problem, splits, chip, read, results, skips_whole=is_wide))
    like = inputs if problem.has("query_rows") else problem.outputs
    return {name: results[name].reshape(like[name].shape) for name in problem.outputs}
