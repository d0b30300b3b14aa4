"""Writes small TOSA modules as text, in the custom or the generic form of earlier releases of MLIR."""

import re

import numpy as np

import lowerdeck

_ELEMENTS = {"b": "i1", "f": "f{}", "i": "i{}", "u": "ui{}"}


def type_of(array):
    element = _ELEMENTS[array.dtype.kind].format(8 * array.itemsize)
    return f"tensor<{''.join(f'{size}x' for size in array.shape)}{element}>"


def load_mlir(folder, text):
    (folder / "model.mlir").write_text(text)
    return lowerdeck.load(folder / "model.mlir")


def results_of(model, *arrays):
    return list(model.evaluate({spec.name: array for spec, array in zip(model.inputs, arrays)}).values())


def module_of(cases, generic=False):
    """A case is (op, operands, attributes, result). Its first operand is an input, and the rest constants."""
    arguments, lines = [], []
    for number, (op, operands, attributes, result) in enumerate(cases):
        names = [f"%v{number}_{position}" for position in range(len(operands))]
        arguments.append(f"{names[0]}: {type_of(operands[0])}")
        for name, array in zip(names[1:], operands[1:]):
            value = f'dense<"0x{array.tobytes().hex()}"> : {type_of(array)}'
            lines.append(f'{name} = "tosa.const"() <{{value = {value}}}> : () -> {type_of(array)}')
        listed, types = ", ".join(names), ", ".join(map(type_of, operands))
        if generic:
            head = f'"tosa.{op}"({listed}) <{{{attributes}}}> {{tool.note = "tosa.add %x :"}}'
        else:
            head = f"tosa.{op} {listed} {{{attributes}}}"
        head = re.sub(r" <?\{\}>?", "", head)
        lines.append(f'%r{number} = {head} : ({types}) -> {type_of(result)} loc("{op}{number}"("m.py":1:2))')
    returned = ", ".join(f"%r{number}" for number in range(len(cases)))
    types = ", ".join(type_of(case[-1]) for case in cases)
    body = "\n".join([*lines, f"return {returned} : {types}"])
    return f"module {{ func.func @forward({', '.join(arguments)}) -> ({types}) {{\n{body}\n}} }}"


def assert_cases(folder, cases, generic=False):
    model = load_mlir(folder, module_of(cases, generic))
    for (op, *_, wanted), got in zip(cases, results_of(model, *(case[1][0] for case in cases)), strict=True):
        np.testing.assert_array_equal(got, wanted, err_msg=op, strict=True)
    return model
