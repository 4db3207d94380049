"""What each instruction does.

A rule matches the whole opcode, so that a modifier which would change the result, such as `.sat`,
`.ftz` or another rounding, is refused and never ignored. It gets the pattern's groups, and then the
operands.
"""

import inspect
import re

from tests.emulator.ptx.operands import (
    UnknownPtxError,
    bits,
    elements,
    is_float,
    pointer,
    read,
    read_wrapping,
    unsigned,
    width,
    write,
)

INTEGER = "[bsu](?:8|16|32|64)"
FLOAT = "f(?:32|64)"
NUMBER = f"{INTEGER}|{FLOAT}"
SIGNS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%"}
SIGNS |= {"and": "&", "or": "|", "xor": "^"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
ROUNDINGS = {"rmi": "floor", "rpi": "ceil", "rzi": "trunc", "rni": "rint"}

_rules = []


def statement(opcode, operands):
    for pattern, emit, signature in _rules:
        if match := pattern.fullmatch(opcode):
            try:
                signature.bind(*match.groups(), *operands)
            except TypeError:  # a form with other operands
                break
            return emit(*match.groups(), *operands)
    raise UnknownPtxError(f"{opcode} {', '.join(operands)}".strip())


def rule(pattern):
    def register(emit):
        _rules.append((re.compile(pattern), emit, inspect.signature(emit)))
        return emit

    return register


def builtin(function, kind, *operands):
    arguments = ", ".join(read(operand, kind) for operand in operands)
    return f"__builtin_{function}{'f' if kind == 'f32' else ''}({arguments})"


# Control


@rule("ret")
def leave():
    return "return;"


@rule(r"bra(?:\.uni)?")
def branch(label):
    return f"goto {bits(label)};"


@rule(r"(?:bar|barrier)\.sync")
def block_barrier(number):
    if number != "0":
        raise UnknownPtxError(f"bar.sync {number}")
    return "wait_for_block();"


@rule(r"bar\.warp\.sync")
def warp_barrier(lanes):
    return f"wait_for_warp({bits(lanes)});"


@rule(r"shfl\.sync\.down\.b32")
def shuffle_down(out, value, delta, last_lane, lanes):
    arguments = ", ".join(map(bits, (value, delta, last_lane, lanes)))
    return write(out, "b32", f"shuffle_down({arguments})")


# Memory


@rule(rf"ld(?:\.volatile)?\.(global|shared|local|param|const)(?:\.nc)?(?:\.v[24])?\.({NUMBER})")
def load(space, kind, out, address):
    registers = elements(out)
    moves = (f"{bits(name)} = at[{i}];" for i, name in enumerate(registers) if name != "_")
    return f"{{ auto* at = {pointer(address, space, kind, len(registers))}; {' '.join(moves)} }}"


@rule(rf"st(?:\.volatile)?\.(global|shared|local)(?:\.v[24])?\.({NUMBER})")
def store(space, kind, address, value):
    registers = elements(value)
    moves = (f"at[{i}] = {bits(name)};" for i, name in enumerate(registers))
    return f"{{ auto* at = {pointer(address, space, kind, len(registers))}; {' '.join(moves)} }}"


@rule(rf"atom\.(global|shared)\.(add|and|or|xor)\.({INTEGER})")
def atomic(space, operation, kind, out, address, value):
    """Only one thread runs at a time, so a plain update is atomic."""
    return (
        f"{{ auto* at = {pointer(address, space, kind)}; const auto old = *at; "
        f"*at = old {SIGNS[operation]} {read_wrapping(value, kind)}; {write(out, kind, 'old')} }}"
    )


@rule(r"cvta(?:\.to)?\.global\.u64")
def convert_address(out, address):
    return write(out, "u64", bits(address))


# Moves and conversions


@rule(rf"mov\.({NUMBER})")
def move(kind, out, value):
    outs, values = elements(out), elements(value)
    step = width(kind) // max(len(outs), len(values))
    whole = " | ".join(
        f"uint64_t({read(part, f'u{step}')}) << {i * step}" for i, part in enumerate(values)
    )
    whole = whole if len(values) > 1 else bits(value)
    return " ".join(
        f"{bits(part)} = ({whole}) >> {i * step};" for i, part in enumerate(outs) if part != "_"
    )


@rule(r"mov\.pred")
def move_predicate(out, value):
    return write(out, "pred", f"{bits(value)} != 0")


@rule(rf"selp\.(?:{NUMBER})")
def select(out, if_true, if_false, predicate):
    return f"{bits(out)} = {bits(predicate)} ? {bits(if_true)} : {bits(if_false)};"


@rule(rf"cvt\.({INTEGER})\.({INTEGER})")
@rule(rf"cvt\.rn\.({FLOAT})\.({NUMBER})")
@rule(r"cvt\.(f64)\.(f32)")
def convert(to, kind, out, value):
    return write(out, to, read(value, kind))


@rule(rf"cvt\.({'|'.join(ROUNDINGS)})\.({FLOAT}|s64)\.({FLOAT})")
def round_to_whole(rounding, to, kind, out, value):
    whole = builtin(ROUNDINGS[rounding], kind, value)
    return write(out, to, whole if is_float(to) else f"saturated({whole})")


# Comparisons


@rule(rf"setp\.({'|'.join(COMPARISONS)})\.({INTEGER})")
def compare_integers(comparison, kind, out, a, b):
    return write(out, "pred", f"{read(a, kind)} {COMPARISONS[comparison]} {read(b, kind)}")


@rule(rf"setp\.({'|'.join(COMPARISONS)})(u?)\.({FLOAT})")
def compare_floats(comparison, true_for_nan, kind, out, a, b):
    a, b = read(a, kind), read(b, kind)
    ordered = f"{a} {COMPARISONS[comparison]} {b}"
    return write(
        out, "pred", f"__builtin_isunordered({a}, {b}) ? {int(bool(true_for_nan))} : {ordered}"
    )


@rule(rf"setp\.(nan|num)\.({FLOAT})")
def find_nan(wanted, kind, out, a, b):
    unordered = f"__builtin_isunordered({read(a, kind)}, {read(b, kind)})"
    return write(out, "pred", unordered if wanted == "nan" else f"!{unordered}")


@rule(rf"(min|max)\.({NUMBER})")
def extreme(which, kind, out, a, b):
    if is_float(kind):
        return write(out, kind, builtin(f"f{which}", kind, a, b))
    a, b = read(a, kind), read(b, kind)
    return write(out, kind, f"{a} {'<' if which == 'min' else '>'} {b} ? {a} : {b}")


# Arithmetic


@rule(rf"(add|sub|and|or|xor)\.({INTEGER}|pred)")
@rule(rf"(mul)\.lo\.({INTEGER})")
@rule(rf"(add|sub|mul|div)\.rn\.({FLOAT})")
def combine(operation, kind, out, a, b):
    return write(out, kind, f"{read_wrapping(a, kind)} {SIGNS[operation]} {read_wrapping(b, kind)}")


@rule(rf"(div|rem)\.({INTEGER})")
def divide(operation, kind, out, a, b):
    return write(out, kind, f"{read(a, kind)} {SIGNS[operation]} {read(b, kind)}")


@rule(r"add(c?)(\.cc)?\.([su](?:32|64))")
def add_with_carry(takes_carry, gives_carry, kind, out, a, b):
    terms = [f"{unsigned(kind)}({bits(operand)})" for operand in (a, b)]
    total = " + ".join(["__uint128_t(0)", *terms, *(["carry"] if takes_carry else [])])
    carry = f"carry = total >> {width(kind)};" if gives_carry else ""
    return f"{{ const auto total = {total}; {write(out, kind, 'total')} {carry} }}"


@rule(r"(?:mul|mad)\.(lo|hi|wide)\.([su](?:16|32|64))")
def multiply(part, kind, out, a, b, addend="0"):
    product = f"{read_wrapping(a, kind)} * {read_wrapping(b, kind)}"
    if part == "hi":
        product = f"__uint128_t({read(a, kind)}) * __uint128_t({read(b, kind)}) >> {width(kind)}"
    to = f"{kind[0]}{2 * width(kind)}" if part == "wide" else kind
    return write(out, to, f"({product}) + {read_wrapping(addend, to)}")


@rule(rf"neg\.({NUMBER})")
def negate(kind, out, value):
    return write(out, kind, f"-{read_wrapping(value, kind)}")


@rule(rf"abs\.({FLOAT})")
def absolute(kind, out, value):
    return write(out, kind, builtin("fabs", kind, value))


@rule(rf"(sqrt|fma)\.rn\.({FLOAT})")
def float_function(function, kind, out, *values):
    return write(out, kind, builtin(function, kind, *values))


@rule(rf"rcp\.rn\.({FLOAT})")
def reciprocal(kind, out, value):
    return write(out, kind, f"1 / {read(value, kind)}")


# Bits


@rule(rf"not\.({INTEGER}|pred)")
def invert(kind, out, value):
    return write(out, kind, f"{'!' if kind == 'pred' else '~'}{bits(value)}")


@rule(rf"sh([lr])\.({INTEGER})")
def shift(direction, kind, out, value, count):
    """Unlike in C++, a count may exceed the width."""
    count, size = read(count, "u32"), width(kind)
    if direction == "r" and kind.startswith("s"):
        return write(out, kind, f"{read(value, kind)} >> ({count} < {size} ? {count} : {size - 1})")
    shifted = f"{read_wrapping(value, kind)} {'<<' if direction == 'l' else '>>'} {count}"
    return write(out, kind, f"{count} < {size} ? {shifted} : 0")


def runtime_function(pattern, function):
    """Add a rule for an instruction that runtime/arithmetic.h defines."""

    @rule(pattern)
    def call(kind, out, *values):
        return write(out, kind, f"{function}({', '.join(read(value, kind) for value in values)})")


runtime_function(r"prmt\.(b32)", "permute_bytes")
runtime_function(r"dp4a\.u32\.(u32)", "add_byte_products")
runtime_function(r"shf\.l\.wrap\.(b32)", "funnel_left")
runtime_function(r"shf\.r\.wrap\.(b32)", "funnel_right")
runtime_function(r"bfe\.(u32|u64)", "extract_bits")
runtime_function(r"bfi\.(b32|b64)", "insert_bits")
