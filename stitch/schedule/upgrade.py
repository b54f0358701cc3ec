"""Reads the strategies that format 1 stored, in plans, tunings and data sets."""

from typing import Any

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


def upgrade_strategy(stored: Any) -> Any:
    """A stored strategy under today's names. Any other value comes back as it is."""
    if not isinstance(stored, dict) or not isinstance(name := stored.get("name"), str):
        return stored
    fields = _FIELDS.get(name, {})
    return {fields.get(key, key): value for key, value in stored.items()} | {"name": _NAMES.get(name, name)}
