"""Read the assembly of a kernel for an AMD GPU."""

import re

_EXEC = ("exec", "exec_lo")


def divergent_matrix_instructions(assembly):
    """Those that may run with some lanes off. They read every lane's registers, which is then undefined.

    Follows every branch, and counts the `if`s that are open.
    """
    lines = [text for line in assembly.splitlines() if (text := line.partition(";")[0].strip())]
    labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
    found, seen, pending = [], set(), [(0, 0, {})]
    while pending:
        number, depth, saved = pending.pop()
        while number < len(lines) and number not in seen and lines[number] != "s_endpgm":
            seen.add(number)
            name, *operands = re.split(r",? ", lines[number])
            if depth and name.startswith(("v_mfma", "v_wmma")):
                found.append(lines[number])
            if operands:
                depth = _depth_after(name, operands, depth, saved)
            if name.startswith("s_cbranch"):
                pending.append((labels[operands[0]], depth, dict(saved)))
            number = labels[operands[0]] if name == "s_branch" else number + 1
    return found


def _depth_after(name, operands, depth, saved):
    """`saved` has, for each register that holds a mask of lanes, the depth that restoring it returns to."""
    operation, target, source = name.rpartition("_")[0], operands[0], operands[-1]
    if operation == "s_and_saveexec":  # if
        saved[target] = depth
        return depth + 1
    if operation == "s_or_saveexec":  # between an `if` and its `else`, which starts with an s_xor
        saved[target] = max(depth - 1, 0)
        return saved[target]
    if name.startswith("v_cmpx") or (operation in ("s_and", "s_xor") and target in _EXEC):
        return depth + 1
    if operation == "s_mov" and target in _EXEC:
        return saved.get(source, depth + 1)
    if operation == "s_or" and target in _EXEC:  # the end of one `if`, or of several at once
        return saved.get(source, max(depth - 1, 0))
    if operation == "s_mov" and source in _EXEC:
        saved[target] = depth
    else:
        saved.pop(target, None)
    return depth
