"""Element types that MLIR's dialect accepts and TOSA lacks: unsigned integers and f64."""

import numpy as np
import pytest
from numpy import int8 as i8
from numpy import int32 as i32
from numpy import uint8 as u8

import lowerdeck
from lowerdeck.core.graph import Unsupported
from support.mlir_text import assert_cases, load_mlir, module_of, results_of

WINDOW = "pad = array<i64: 0, 0, 0, 0>, stride = array<i64: 1, 1>"
POOL = f"kernel = array<i64: 1, 4>, {WINDOW}"
CONV = f"dilation = array<i64: 1, 1>, {WINDOW}"
RESIZE = "scale = [1, 1, 1, 1], offset = [0, 0], border = [0, 0]"


def image(values):
    return np.reshape(values, (1, 1, -1, 1))


def cases_for(dtype):
    half = np.iinfo(dtype).max // 2 + 1
    a, b, shifts = (
        dtype([1, half - 1, half, 2 * half - 1]),
        dtype([half + 2, half, 3, 2]),
        dtype([0, 1, 2, 7]),
    )
    element = f"ui{np.iinfo(dtype).bits}"
    binary = {
        "add": a + b,
        "sub": a - b,
        "mul": a * b,
        "int_div": a // b,
        "maximum": np.maximum(a, b),
        "minimum": np.minimum(a, b),
        "greater": a > b,
        "greater_equal": a >= b,
        "equal": a == b,
        "bitwise_and": a & b,
        "bitwise_or": a | b,
        "bitwise_xor": a ^ b,
    }
    clamped = a.clip(5, half + 9)
    return [
        *((op, [a, b], "", result) for op, result in binary.items()),
        ("mul", [a, shifts], "shift = 0 : i8", i32(a) * shifts),
        ("logical_right_shift", [a, shifts], "", a >> shifts),
        ("logical_left_shift", [a, shifts], "", a << shifts),
        ("bitwise_not", [a], "", ~a),
        ("abs", [a], "", a),
        ("clamp", [a], f"min_val = 5 : {element}, max_val = {half + 9} : {element}", clamped),
        ("clamp", [a], f"min_int = 5, max_int = {half + 9}, min_fp = 0.0, max_fp = 0.0", clamped),
        ("argmax", [b], "axis = 0 : i32", np.array(i32(0))),
        ("reduce_max", [b], "axis = 0 : i32", b[:1]),
        ("reduce_min", [b], "axis = 0 : i32", b[3:]),
        ("reduce_sum", [a], "axis = 0 : i32", a.sum(keepdims=True, dtype=dtype)),
        ("max_pool2d", [image(b)], POOL, image(b[:1])),
        ("resize", [image(a)], f'{RESIZE}, mode = "NEAREST_NEIGHBOR"', image(a)),
        ("cast", [a], "", np.float32(a)),
        ("cast", [a], "", i32(a)),
        ("cast", [np.float32([-3, 2.5, half + 1, 1e6])], "", dtype([0, 2, half + 1, 2 * half - 1])),
        ("gather", [np.arange(200, dtype=i32).reshape(1, -1, 1), dtype([[3, 199]])], "", i32([[[3], [199]]])),
    ]


def cases_with_zero_points():
    a, b = u8([1, 127, 128, 255]), u8([130, 128, 3, 2])
    dot = i32([(i32(a) - 200) @ (i32(b) - 7)])
    quantised = "quantization_info = #tosa.conv_quant<input_zp = 200, weight_zp = 7>"
    same = "multiplier = array<i32: 1073741824>, shift = array<i8: 30>, scale32 = true, per_channel = false"
    return [
        ("conv2d", [image(a), image(b), i32([0])], f"{CONV}, {quantised}", image(dot)),
        ("conv2d", [image(a), image(b), i32([0]), u8([200]), u8([7])], f"{CONV}, acc_type = i32", image(dot)),
        ("fully_connected", [a[None], b[None], i32([0])], quantised, dot[None]),
        ("matmul", [image(a)[..., 0], image(i8([1, -1, 2, 1]))[0]], "", i32([[[385]]])),
        ("avg_pool2d", [image(a)], POOL, image(u8([128]))),
        ("rescale", [a], f"{same}, input_zp = 128, output_zp = 0", i8([-127, -1, 0, 127])),
        ("rescale", [a], f"{same}, input_zp = 200, output_zp = 0", i32(a) - 200),
        ("rescale", [a], f"{same}, input_zp = 3, output_zp = 130", u8([128, 254, 255, 255])),
        (
            "rescale",
            [i32([-300, -1, 50, 300])],
            f"{same}, input_zp = 0, output_zp = 128",
            u8([0, 127, 178, 255]),
        ),
    ]


def test_unsigned_values_on_both_sides_of_the_sign_bit(tmp_path):
    cases = cases_for(u8) + cases_for(np.uint16) + cases_with_zero_points()
    assert_cases(tmp_path, cases)


def test_unsigned_values_compile(tmp_path):
    cases = [case for case in cases_for(u8) if case[0] in ("greater", "max_pool2d", "int_div")]
    model = assert_cases(tmp_path, cases)
    results = lowerdeck.Session(lowerdeck.compile(model)).run(
        {spec.name: case[1][0] for spec, case in zip(model.inputs, cases)}
    )
    assert [result.tolist() for result in results.values()] == [case[-1].tolist() for case in cases]


@pytest.mark.parametrize(
    "case",
    [
        ("arithmetic_right_shift", [u8([200]), u8([1])], "round = false", u8([0])),
        ("table", [u8([200]), np.zeros(256, i8)], "", i8([0])),
        ("avg_pool2d", [image(np.uint16([1, 2, 3, 4]))], POOL, image(np.uint16([0]))),
    ],
    ids=lambda case: case[0],
)
def test_other_unsigned_ops_are_unsupported(tmp_path, case):
    with pytest.raises(Unsupported, match=f"{case[0].upper()}.*unsigned tensor"):
        load_mlir(tmp_path, module_of([case]))


DOUBLES = """func.func @main(%x: tensor<2xf32>) -> (tensor<2xf32>, tensor<2xbf16>, tensor<2xi32>) {
  %n = "tosa.const"() <{value = dense<16777217> : tensor<i64>}> : () -> tensor<i64>
  %c = "tosa.const"() <{value = dense<[16777216.0, 16777219.5]> : tensor<2xf64>}> : () -> tensor<2xf64>
  %t = "tosa.const"() <{value = dense_resource<t> : tensor<1xf64>}> : () -> tensor<1xf64>
  %0 = tosa.cast %n : (tensor<i64>) -> tensor<f64>
  %1 = tosa.reshape %0 {new_shape = array<i64: 1>} : (tensor<f64>) -> tensor<?xf64>
  %2 = tosa.sub %c, %1 : (tensor<2xf64>, tensor<?xf64>) -> tensor<2xf64>
  %3 = tosa.cast %2 : (tensor<2xf64>) -> tensor<2xf32>
  %4 = tosa.mul %x, %3 {shift = 0 : i8} : (tensor<2xf32>, tensor<2xf32>) -> tensor<2xf32>
  %5 = tosa.tile %t {multiples = array<i64: 2>} : (tensor<1xf64>) -> tensor<2xf64>
  %6 = tosa.cast %5 : (tensor<2xf64>) -> tensor<2xbf16>
  %7 = tosa.cast %2 : (tensor<2xf64>) -> tensor<2xi32>
  return %4, %6, %7 : tensor<2xf32>, tensor<2xbf16>, tensor<2xi32>
}
{-# dialect_resources: { builtin: { t: "0x08000000010000000010F03F" } } #-}"""


def test_doubles_fold_in_f64_and_round_once(tmp_path):
    # The resource is 1 + 2**-8 + 2**-52, which f32 would round to a tie of bf16.
    results = results_of(load_mlir(tmp_path, DOUBLES), np.float32([1, 2]))
    assert [result.tolist() for result in results] == [[-1, 5], [1 + 2**-7] * 2, [-1, 2]]


def test_f64_at_run_time_is_unsupported(tmp_path):
    x = np.float64([1])
    with pytest.raises(Unsupported, match="element type 'f64'"):
        load_mlir(tmp_path, module_of([("add", [x, x], "", x)]))
