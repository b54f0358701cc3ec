"""Reads the plans and strategies that format 1 stored, in builds, tunings, results and data sets."""

from typing import Any

from stitch.ir import ops
from stitch.ir.graph import Node

_NAMES = {
    "streaming": "cluster_split_k",
    "split": "split_k",
    "few_rows": "skinny",
    "warp_attention": "sm80_flash_attention",
    "hopper_attention": "sm90_flash_attention",
}
_TILED = {
    "share": "multicast",
    "band": "group_m",
    "parts": "epilogue_subtiles",
    "warps": "epilogue_warps",
    "split": "split_k",
    "slabs": "k_tiles_per_stage",
    "late": "late_pdl",
}
_FIELDS = {
    **dict.fromkeys(("persistent", "streaming", "split", "few_rows", "sliding"), _TILED),
    "direct": {"box": "tile"},
    "loops": {"vector": "vector_width", "team": "threads_per_row", "block": "block_size"},
    "warp_attention": {"few_rows": "decode", "splits": "kv_splits"},
    "resident_recurrent": {"cluster": "cluster_size", "team": "threads_per_unit"},
    "tensor_recurrent": {"run": "sync_steps"},
}
# What `loops` stood for on a step with a heavy op, and the settings of it that mattered there.
_THREADS = ("threads_per_row", "block_size")
_FORMERLY_LOOPS: dict[type, tuple[str, tuple[str, ...]]] = {
    ops.Scan: ("scan", _THREADS),
    ops.Argsort: ("sort", _THREADS),
    ops.Recurrent: ("generic_recurrent", _THREADS),
    ops.Foreign: ("coded", ()),
}
_DOMAIN_DEFAULTS: dict[str, Any] = {"spans": {}, "ratio": 1, "window": 1, "cropped": False, "pooled": ()}
_KERNEL_FIELDS = ("strategy", "reason")


def upgrade_strategy(stored: Any) -> Any:
    """A stored strategy under today's names. Any other value comes back as it is."""
    if not isinstance(stored, dict) or not isinstance(name := stored.get("name"), str):
        return stored
    fields = _FIELDS.get(name, {})
    return {fields.get(key, key): value for key, value in stored.items()} | {"name": _NAMES.get(name, name)}


def upgrade_loops(settings: dict[str, Any], heavy_op: Node | None) -> dict[str, Any]:
    """The kernel that `settings` mean on a step with `heavy_op`, since `loops` once named four."""
    if settings["name"] != "loops" or heavy_op is None or type(heavy_op.op) not in _FORMERLY_LOOPS:
        return settings
    name, kept = _FORMERLY_LOOPS[type(heavy_op.op)]
    return {"name": name} | {key: settings[key] for key in kept if key in settings}


def _upgrade_domain(old: dict[str, Any] | None) -> dict[str, Any] | None:
    """Format 1 had one type for the three kinds of iteration space."""
    if old is None:
        return None
    grid = {"rows": old["rows"], "cols": old["cols"], "indices": old["places"]}
    old = _DOMAIN_DEFAULTS | old
    if not old["spans"]:
        return grid | {"kind": "loop_nest", "contiguous": old["lanes"]}
    if old["pooled"]:
        return grid | {"kind": "pooled_epilogue", "pooling": old["pooled"], "column_window": old["window"]}
    columns = {"column_ranges": old["spans"], "column_ratio": old["ratio"], "column_window": old["window"]}
    return grid | columns | {"kind": "gemm_epilogue", "cropped": old["cropped"]}


def _without_kernel(old: dict[str, Any]) -> dict[str, Any]:
    fields = {key: value for key, value in old.items() if key not in _KERNEL_FIELDS}
    return fields | {"domain": _upgrade_domain(old.get("domain"))}


def upgrade_plan(stored: Any) -> Any:
    """A stored plan with today's fields. Any other value comes back as it is.

    Format 1 called the target `machine`. It held neither variants nor waits, which were derived later.
    """
    if not isinstance(stored, dict) or "machine" not in stored:
        return stored
    # These modules import this one.
    from stitch.schedule.memory.streams import arena_users, propose_streams
    from stitch.schedule.plan import FusedPlan
    from stitch.schedule.strategy import read_strategy

    fields = {"target" if key == "machine" else key: value for key, value in stored.items()}
    try:
        phases = {phase: fields[phase] for phase in ("packing", "steps")}
        fused = {phase: list(map(_without_kernel, steps)) for phase, steps in phases.items()}
        plan = FusedPlan.model_validate(fields | fused)

        def with_kernel(old: dict[str, Any]) -> dict[str, Any]:
            step = plan.by_name[old["name"]]
            strategy = read_strategy(upgrade_loops(upgrade_strategy(old["strategy"]), plan.heavy_op(step)))
            variants = strategy.variants_in(plan, plan.by_source[step.source])
            return dict(step) | {"strategy": strategy, "variants": variants, "reason": old["reason"]}

        upgraded = {phase: list(map(with_kernel, steps)) for phase, steps in phases.items()}
        # Its steps ran side by side if its arena was packed for that.
        schedule = propose_streams(plan)
        lifetimes = schedule.lifetimes(arena_users(plan, plan.steps))
        is_packed_for_them = all(plan.storages[name].last >= last for name, (_, last) in lifetimes.items())
    except (KeyError, TypeError) as error:
        raise ValueError(f"the plan is incomplete: {error!r}") from None
    return plan.fields() | upgraded | {"waits": schedule.by_name(plan.steps) if is_packed_for_them else {}}
