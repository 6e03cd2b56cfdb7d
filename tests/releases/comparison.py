def drop_new_members(old, new):
    """Return `new` without the object members that `old` lacks, at any depth."""
    if isinstance(old, dict) and isinstance(new, dict):
        return {name: drop_new_members(old[name], new[name]) for name in old if name in new}
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return list(map(drop_new_members, old, new, strict=True))
    return new
