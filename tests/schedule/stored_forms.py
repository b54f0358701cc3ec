def domain_in_format_1(domain):
    """A step's dumped iteration space, as format 1 stored it."""
    if domain is None:
        return None
    old = {"rows": domain["rows"], "cols": domain["cols"], "places": domain["indices"], "lanes": "cols"}
    match domain["kind"]:
        case "loop_nest":
            return old | {"lanes": domain["contiguous"]}
        case "pooled_epilogue":
            spans = dict.fromkeys(domain["indices"], (0, domain["cols"]))
            return old | {"spans": spans, "window": domain["column_window"], "pooled": domain["pooling"]}
    columns = {"spans": domain["column_ranges"], "ratio": domain["column_ratio"]}
    return old | columns | {"window": domain["column_window"], "cropped": domain["cropped"], "pooled": []}
