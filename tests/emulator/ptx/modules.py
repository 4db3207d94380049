"""The structure of a PTX module: its variables, its kernels, and their declarations and labels."""

import re

from tests.emulator.ptx.instructions import statement
from tests.emulator.ptx.operands import UnknownPtxError, bits, identifier, unsigned

PRELUDE = '#include "kernel.h"\nusing namespace emulator;'

# Grids and blocks have one dimension.
SPECIAL_REGISTERS = {
    "%tid.x": "place.thread",
    "%ntid.x": "place.threads",
    "%ctaid.x": "place.block",
    "%nctaid.x": "place.blocks",
    "%laneid": "place.thread % kWarpSize",
    "WARP_SZ": "kWarpSize",
}

HEADER = re.compile(r"\.(?:version|target|address_size) .*")
DYNAMIC_SHARED = re.compile(r"\.extern \.shared \.align \d+ \.b8 (\S+)\[\];")
VARIABLE = re.compile(r"\.(?:global|const) \.align (\d+) \.b8 (\S+)\[(\d+)\](?: = (\{.*\}))?;")
KERNEL = re.compile(r"(?:\.visible |\.weak )?\.entry (\S+)\(([^)]*)\)([^{]*)\{")

# In a kernel's body: a scope's brace, a label, or anything else up to its semicolon.
PIECE = re.compile(r"\s*([{}]|[\w$]+:(?!:)|[^;]+;)")
REGISTERS = re.compile(r"\.reg \.(pred|[bsuf](?:8|16|32|64))\s+([%\w]+)(?:<(\d+)>)?;")
LOCAL_MEMORY = re.compile(r"\.local \.align (\d+) \.b8\s+(\w+)\[(\d+)\];")
INSTRUCTION = re.compile(r"(?:@(!?)(\S+)\s+)?([^\s;]+)\s*([^;]*);")
OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")


def translate(ptx):
    """Return C++ with a function for each kernel. Raise UnknownPtxError rather than guess."""
    lines, rest = [PRELUDE], re.sub(r"//.*", "", ptx)
    while rest := rest.lstrip():
        if match := KERNEL.match(rest):
            body, rest = split_body(rest[match.end() :])
            lines += kernel(*match.groups(), body)
            continue
        line, _, rest = rest.partition("\n")
        if not HEADER.fullmatch(line):
            lines.append(variable(line.strip()))
    return "\n".join(lines)


def split_body(text):
    """Return the pieces up to the brace that closes a kernel, and the text after it."""
    pieces, depth, at = [], 1, 0
    while depth:
        match = PIECE.match(text, at)
        pieces.append(match[1])
        depth += {"{": 1, "}": -1}.get(match[1], 0)
        at = match.end()
    return pieces[:-1], text[at:]


def variable(line):
    if match := DYNAMIC_SHARED.fullmatch(line):
        return f"constexpr uint64_t {identifier(match[1])} = kSharedAddress;"
    if match := VARIABLE.fullmatch(line):
        alignment, name, size, values = match.groups()
        name = identifier(name)
        return (
            f"alignas({alignment}) static uint8_t bytes_{name}[{size}] = {values or '{}'};\n"
            f"static const uint64_t {name} = uint64_t(bytes_{name}) | kModuleVariable;"
        )
    raise UnknownPtxError(line)


def kernel(name, parameters, limits, body):
    yield f'extern "C" void {name}(void** arguments, const Place& place) {{'
    yield "uint8_t carry = 0;"
    for register, value in SPECIAL_REGISTERS.items():
        yield f"const uint32_t {identifier(register)} = {value};"
    for i, parameter in enumerate(re.findall(r"\w+_param_\d+", parameters)):
        yield f"const uint64_t {identifier(parameter)} = uint64_t(arguments[{i}]);"
    for limit in filter(None, map(str.strip, limits.splitlines())):
        if most := re.fullmatch(r"\.maxntid (\d+)(?:, 1, 1)?", limit):
            yield f'if (place.threads > {most[1]}) fault("too many threads", place.threads);'
        elif not limit.startswith(".minnctapersm"):
            raise UnknownPtxError(limit)
    yield from translate_body(body)
    yield "}"


def translate_body(body):
    used = set(re.findall(r"%[\w.]+", " ".join(p for p in body if not p.startswith(".reg"))))
    declared = set(SPECIAL_REGISTERS)
    for piece in body:
        if piece in ("{", "}"):
            yield piece
        elif piece.endswith(":"):
            yield f"{identifier(piece[:-1])}:;"
        elif match := REGISTERS.fullmatch(piece):
            kind, name, count = match.groups()
            names = [f"{name}{i}" for i in range(int(count))] if count else [name]
            declared.update(names)
            yield f"{unsigned(kind)} {', '.join(map(identifier, names))};"
        elif match := LOCAL_MEMORY.fullmatch(piece):
            alignment, name, size = match[1], identifier(match[2]), match[3]
            yield f"alignas({alignment}) uint8_t bytes_{name}[{size}];"
            yield f"const uint64_t {name} = uint64_t(bytes_{name});"
        elif not piece.startswith(".pragma"):
            yield instruction(piece)
    if unknown := used - declared:
        raise UnknownPtxError(min(unknown))


def instruction(text):
    negation, guard, opcode, operands = INSTRUCTION.fullmatch(text).groups()
    code = statement(opcode, [operand.strip() for operand in OPERAND.findall(operands)])
    return f"if ({negation}{bits(guard)}) {{ {code} }}" if guard else code
