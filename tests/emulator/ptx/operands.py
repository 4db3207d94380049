"""PTX's types and operands, in C++. A register holds bits, and each instruction gives the type."""

import re


class UnknownPtxError(NotImplementedError):
    def __init__(self, text):
        super().__init__(f"The emulator does not know `{text}`. Add it in tests/emulator/ptx/.")


def width(kind):
    return 8 if kind == "pred" else int(kind[1:])


def is_float(kind):
    return kind.startswith("f")


def unsigned(kind):
    return f"uint{width(kind)}_t"


def cpp_type(kind):
    if is_float(kind):
        return {"f32": "float", "f64": "double"}[kind]
    return f"int{width(kind)}_t" if kind.startswith("s") else unsigned(kind)


def identifier(name):
    """The prefix keeps PTX's names apart from those of C++."""
    return "ptx_" + re.sub(r"[%$.]", "_", name)


def bits(operand):
    if re.fullmatch(r"0f[0-9A-F]{8}|0d[0-9A-F]{16}", operand):
        return f"0x{operand[2:]}ULL"
    if re.fullmatch(r"-?(\d+|0x[0-9a-fA-F]+)U?", operand):
        return f"({operand.removesuffix('U')}ULL)"
    if re.fullmatch(r"[%$A-Za-z_][\w$.]*", operand):
        return identifier(operand)
    raise UnknownPtxError(operand)


def read(operand, kind):
    return f"{f'as_{kind}' if is_float(kind) else cpp_type(kind)}({bits(operand)})"


def read_wrapping(operand, kind):
    """Read for arithmetic that may overflow, which C++ allows only to unsigned integers."""
    return read(operand, kind) if is_float(kind) else f"uint64_t({read(operand, kind)})"


def write(operand, kind, value):
    typed = f"static_cast<{cpp_type(kind)}>({value})"
    return f"{bits(operand)} = {f'bits_of({typed})' if is_float(kind) else typed};"


def elements(operand):
    """Split `{a, b}`. A scalar is a vector of one."""
    return [element.strip() for element in operand.strip("{}").split(",")]


def pointer(operand, space, kind, count=1):
    """Point at `[base+offset]`, once the runtime has checked the access."""
    base, _, offset = operand.strip("[]").partition("+")
    address = f"{bits(base.strip())} + {bits(offset.strip() or '0')}"
    element = unsigned(kind) if is_float(kind) else cpp_type(kind)
    return f"static_cast<{element}*>(at_{space}({address}, {count * width(kind) // 8}))"
