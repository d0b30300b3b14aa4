"""MLIR as LLVM printed it from 2023 to early 2025."""

import numpy as np
import pytest
from numpy import float32 as f32
from numpy import int8 as i8
from numpy import int32 as i32

import lowerdeck
from lowerdeck.core.graph import InvalidModel, Unsupported
from support.environment import sample
from support.mlir_text import assert_cases, load_mlir, module_of, results_of


def row(dtype, *values):
    return dtype(values).reshape(1, 1, -1, 1)


X, PAIR, MATRIX = row(i8, 1, 2, 3, 4), row(i8, 3, 4), i8([[1, 2], [3, 4]])
ZERO_POINTS = "quantization_info = #tosa.conv_quant<input_zp = -1, weight_zp = 2>"
WINDOW = "pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 1, 2>"
CONV = f"dilation = array<i64: 1, 1>, {WINDOW}"
POOL = f"kernel = array<i64: 1, 2>, {WINDOW}"
UNARY = "quantization_info = #tosa.unary_quant<input_zp = 1, output_zp = 10>"
RESCALE = "input_zp = 0 : i32, output_zp = 1 : i32, per_channel = false, scale32 = true"
QUARTER = "multiplier = array<i32: 1073741824>, shift = array<i8: 32>"
RESIZE = "scale = array<i64: 1, 1, 2, 1>, offset = array<i64: 0, 0>, border = array<i64: 0, 0>"
PADDING = np.int64([[1, 0]])
CLAMP = "min_int = 2 : i64, max_int = 300 : i64, min_fp = 0.5 : f32, max_fp = 0x7F800000 : f32"


def spread(out_pad, width):
    return f"out_pad = array<i64: 0, 0, {out_pad}>, out_shape = array<i64: 1, 1, {width}, 1>, stride = [1, 2]"


SPREAD = [row(f32, 1, 2), row(f32, 1, 10, 100), f32([0.5])]
CASES = [
    ("conv2d", [X, PAIR, i32([100])], f"{CONV}, {ZERO_POINTS}", row(i32, 108, 114)),
    ("conv2d", [X, PAIR, i32([0]), i8([-1]), i8([2])], f"{CONV}, acc_type = i32", row(i32, 8, 14)),
    ("conv2d", [row(f32, 1, 2, 3), row(f32, 3, 4), f32([1])], CONV, row(f32, 12)),
    ("conv2d", [row(np.float16, 1, 2), row(np.float16, 3, 4), f32([1])], CONV, row(f32, 12)),
    ("depthwise_conv2d", [X, PAIR.reshape(1, 2, 1, 1), i32([0])], f"{CONV}, {ZERO_POINTS}", row(i32, 8, 14)),
    (
        "conv3d",
        [X[None], PAIR[None], i32([0])],
        f"dilation = [1, 1, 1], pad = [0, 0, 0, 0, 0, 0], stride = [1, 1, 2], {ZERO_POINTS}",
        row(i32, 8, 14)[None],
    ),
    ("transpose_conv2d", SPREAD, spread("0, 0", 5), row(f32, 1.5, 10.5, 102.5, 20.5, 200.5)),
    ("transpose_conv2d", SPREAD, spread("-1, 0", -1), row(f32, 10.5, 102.5, 20.5, 200.5)),
    ("transpose_conv2d", SPREAD, spread("0, 1", 4), row(f32, 1.5, 10.5, 102.5, 20.5)),
    ("transpose_conv2d", SPREAD, spread("0, 0", 6), row(f32, 1.5, 10.5, 102.5, 20.5, 200.5, 0.5)),
    ("fully_connected", [MATRIX, i8([[3, 4]]), i32([1])], ZERO_POINTS, i32([[9], [15]])),
    ("fully_connected", [MATRIX, i8([[3, 4]]), i32([0])], "input_zp = -1, weight_zp = 2", i32([[8], [14]])),
    (
        "matmul",
        [MATRIX[None], i8([[[3], [4]]])],
        "quantization_info = #tosa.matmul_quant<a_zp = -1, b_zp = 2>",
        i32([[[8], [14]]]),
    ),
    ("matmul", [f32(MATRIX[None]), f32([[[3], [4]]])], "", f32([[[11], [25]]])),
    ("avg_pool2d", [row(i8, 2, 4)], f"{POOL}, acc_type = i32, {UNARY}", row(i8, 12)),
    ("avg_pool2d", [row(f32, 2, 5)], POOL, row(f32, 3.5)),
    ("max_pool2d", [row(f32, 2, 5, 9)], POOL, row(f32, 5)),
    ("negate", [X], UNARY, row(i8, 10, 9, 8, 7)),
    ("negate", [X], "input1_zp = 1 : i32, output_zp = 2 : i32", row(i8, 2, 1, 0, -1)),
    ("pad", [i8([1]), PADDING], "quantization_info = #tosa.pad_quant<input_zp = -7>", i8([-7, 1])),
    ("pad", [i8([1]), PADDING, np.array(i8(5))], "input_zp = -7 : i32", i8([5, 1])),
    ("pad", [f32([1]), i32([0, 2])], "", f32([1, 0, 0])),
    ("transpose", [MATRIX, i32([1, 0])], "", MATRIX.T),
    ("reshape", [MATRIX], "new_shape = array<i64: -1, 1>", MATRIX.reshape(4, 1)),
    ("reshape", [MATRIX], "new_shape = [-9223372036854775808]", MATRIX.reshape(4)),
    ("reshape", [i8([3])], "new_shape = array<i64>", np.array(i8(3))),
    ("slice", [MATRIX], "start = array<i64: 1, 0>, size = array<i64: 1, -1>", MATRIX[1:]),
    ("tile", [MATRIX], "multiples = [1, 2]", np.tile(MATRIX, (1, 2))),
    ("resize", [row(f32, 1, 3)], f'{RESIZE}, mode = "BILINEAR"', row(f32, 1, 2, 3)),
    ("resize", [PAIR], f'{RESIZE}, mode = "NEAREST_NEIGHBOR"', row(i8, 3, 4, 4)),
    ("mul", [i32([7]), i32([3])], "shift = 1 : i8", i32([11])),
    ("mul", [i8([7]), i8([3])], "shift = 1 : i32", i32([11])),
    ("mul", [f32([7]), f32([3])], "", f32([21])),
    ("rescale", [i32([1, 9])], f"{RESCALE}, {QUARTER}, double_round = false", i8([1, 3])),
    ("rescale", [i32([1, 9])], f"{RESCALE}, {QUARTER}, double_round = true", i8([2, 4])),
    ("rescale", [i32([1]), i32([1 << 30]), i8([32])], f"{RESCALE}, double_round = true", i8([2])),
    ("clamp", [X], CLAMP, row(i8, 2, 2, 3, 4)),
    ("clamp", [f32([0, 999])], f'{CLAMP}, nan_mode = "IGNORE"', f32([0.5, 999])),
    ("table", [X, np.arange(127, -129, -1).astype(i8)], "", row(i8, -2, -3, -4, -5)),
    ("div", [i32([7, -7]), i32([2])], "", i32([3, -3])),
    ("int_div", [i32([7, -7]), i32([2])], "", i32([3, -3])),
    ("reduce_prod", [f32([2, 3])], "axis = 0 : i64", f32([6])),
    ("argmax", [f32([2, 3])], "axis = 0 : i32", np.array(np.int64(1))),
    ("sub", [f32([10, 20]), f32(MATRIX)], "", f32([[9, 18], [7, 16]])),
    ("select", [np.array([True, False]), MATRIX, np.array(i8(0))], "", i8([[1, 0], [3, 0]])),
]


@pytest.mark.parametrize("generic", [False, True], ids=["custom", "generic"])
def test_every_op_whose_form_changed(tmp_path, generic):
    assert_cases(tmp_path, CASES, generic)


CUSTOM = """#loc1 = loc("net.py":3:4)
module attributes {torch.debug_module_name = "Net", tosa.description = "tosa.add %a :"} {
  tosa.variable @calls = dense<5> : tensor<i32>
  func.func private @twice(%a: tensor<i32>) -> tensor<i32> {
    %0 = tosa.add %a, %a : (tensor<i32>, tensor<i32>) -> tensor<i32> loc(#loc1)
    return %0 : tensor<i32>
  }
  // tosa.variable @nothing : tensor<i8>
  func.func @forward(%n: tensor<i32> {ml_program.identifier = "n"}) -> (tensor<?xi32> {tf.note = 1})
      attributes {torch.assume_strict_symbolic_shapes} {
    %one = "tosa.const"() <{value = dense_resource<one> : tensor<i32>}> : () -> tensor<i32>
    %0:2 = tosa.while_loop (%i = %n, %p = %one) : (tensor<i32>, tensor<i32>) -> (tensor<i32>, tensor<i32>) {
      %c = tosa.greater_equal %i, %one : (tensor<i32>, tensor<i32>) -> tensor<i1>
      tosa.yield %c : tensor<i1>
    } do {
    ^bb0(%i: tensor<i32>, %p: tensor<i32>):
      %j = tosa.sub %i, %one : (tensor<i32>, tensor<i32>) -> tensor<i32>
      %q = func.call @twice(%p) : (tensor<i32>) -> tensor<i32>
      tosa.yield %j, %q : tensor<i32>, tensor<i32>
    }
    %big = tosa.greater %n, %one : (tensor<i32>, tensor<i32>) -> tensor<i1>
    %1 = tosa.cond_if %big -> (tensor<i32>) {
      %t = func.call @twice(%0#1) : (tensor<i32>) -> tensor<i32>
      tosa.yield %t : tensor<i32>
    } else {
      tosa.variable.write @calls, %n : tensor<i32>
      tosa.yield %0#1 : tensor<i32>
    }
    %v = tosa.variable.read @calls : tensor<i32>
    %2 = tosa.add %1, %v : (tensor<i32>, tensor<i32>) -> tensor<*xi32>
    %s = tosa.const_shape  {value = dense<1> : tensor<1xindex>} : () -> !tosa.shape<1>
    %3 = tosa.reshape %2, %s : (tensor<*xi32>, !tosa.shape<1>) -> tensor<?xi32>
    return %3 : tensor<?xi32>
  }
}
{-# dialect_resources: { builtin: { one: "0x0400000001000000" } } #-}"""


def test_control_flow_variables_and_calls_in_custom_form(tmp_path):
    model = load_mlir(tmp_path, CUSTOM)
    assert [model.evaluate({"n": i32(n)})["output0"].tolist() for n in (3, 1)] == [[21], [3]]


GENERIC = """"builtin.module"() ({
  "func.func"() ({
  ^bb0(%c: tensor<i1>, %x: tensor<2x!quant.uniform<i8:f32, 0.5:-3>>):
    %w = "tosa.const"() {value = dense<[1, -2]> : tensor<2xi8>}
      : () -> tensor<2x!quant.uniform<i8<-127:127>:f32:0, {0.1,0.2}>>
    %0 = "tosa.cond_if"(%c, %x) ({
    ^bb0(%a: tensor<2x!quant.uniform<i8:f32, 0.5:-3>>):
      %r = "tosa.reverse"(%a) {axis = 0 : i64} : (tensor<2x!quant.uniform<i8:f32, 0.5:-3>>) -> tensor<2xi8>
      "tosa.yield"(%r) : (tensor<2xi8>) -> ()
    }, {
    ^bb0(%a: tensor<2x!quant.uniform<i8:f32, 0.5:-3>>):
      %r = "tosa.cast"(%w) : (tensor<2x!quant.uniform<i8<-127:127>:f32:0, {0.1,0.2}>>) -> tensor<2xi8>
      "tosa.yield"(%r) : (tensor<2xi8>) -> ()
    }) : (tensor<i1>, tensor<2x!quant.uniform<i8:f32, 0.5:-3>>) -> tensor<2xi8>
    "func.return"(%0) : (tensor<2xi8>) -> ()
  }) {function_type = (tensor<i1>, tensor<2x!quant.uniform<i8:f32, 0.5:-3>>) -> tensor<2xi8>,
      sym_name = "main", tf.entry_function = {inputs = "c,x", outputs = "y"}} : () -> ()
}) {tfl.schema_version = 3 : i32} : () -> ()"""


def test_a_wholly_generic_module_with_quantised_types(tmp_path):
    model = load_mlir(tmp_path, GENERIC)
    assert [results_of(model, c, i8([5, 6]))[0].tolist() for c in (True, False)] == [[6, 5], [1, -2]]


@pytest.mark.parametrize(
    ("case", "error", "cause"),
    [
        (("clamp", [f32([1])], "min_int = 0, max_int = 6", f32([1])), InvalidModel, "'min_val' is missing"),
        (("reverse", [X], "", X), InvalidModel, "'axis' is missing"),
        (("tile", [X], 'multiples = "2"', X), InvalidModel, "multiples cannot be '2'"),
        (("negate", [X], "gain = 2", X), InvalidModel, "no attribute 'gain'"),
        (("mul", [f32([1]), f32([1])], "shift = 1", f32([1])), InvalidModel, "only i32 products"),
        (("transpose_conv2d", SPREAD, spread("1, 1", 4), row(f32, 1, 2, 3, 4)), InvalidModel, "size of 4"),
        (("gelu", [X], "", X), Unsupported, "GELU"),
        (("tile", [X], "multiples = [", X), InvalidModel, "not valid MLIR: line 2"),
    ],
    ids=lambda value: value[0] if isinstance(value, tuple) else "",
)
def test_faults_are_named(tmp_path, case, error, cause):
    with pytest.raises(error, match=cause):
        load_mlir(tmp_path, module_of([case]))


@pytest.mark.parametrize("count", [5, 131])
def test_a_mask_stored_as_bits(tmp_path, count):
    mask = np.arange(count) % 3 == 0
    value = f'dense<"0x{np.packbits(mask, bitorder="little").tobytes().hex()}"> : tensor<{count}xi1>'
    text = f"""func.func @main() -> tensor<?xi1> {{
      %0 = "tosa.const"() <{{value = {value}}}> : () -> tensor<?xi1>
      return %0 : tensor<?xi1> }}"""
    assert results_of(load_mlir(tmp_path, text))[0].tolist() == mask.tolist()


def test_mlir_of_1_0_keeps_its_rules(tmp_path):
    text = module_of([("add", [f32([1, 2]), f32(MATRIX)], "", f32(MATRIX))]).replace("value =", "values =")
    with pytest.raises(InvalidModel, match="ranks differ"):
        load_mlir(tmp_path, text)


@pytest.mark.parametrize("name", ["old-conv", "old-generic", "f64-scalar", "unsigned-ops"])
def test_samples(name):
    folder = sample(f"faults/{name}")
    inputs, (wanted,) = (np.load(folder / file).values() for file in ("inputs.npz", "expected.npz"))
    (got,) = results_of(lowerdeck.load(folder / "model.mlir"), *inputs)
    np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-6)
