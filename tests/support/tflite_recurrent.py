"""TFLite's recurrent and selecting ops, with their options."""

import itertools

import numpy as np
from flatbuffers import flexbuffers

from support.tflite_cases import floats, levels, random
from support.tflite_models import case, fed, op, result, state, stored

BATCH, STEPS, FEATURES, UNITS, PROJECTED = 2, 5, 3, 4, 6
NEAR = {"slack": 2e-6}


def _weights(*shape):
    return stored(floats(*shape) * 0.7)


def _lstm_parts(features="", weights=_weights, peephole=_weights, bias=_weights, inputs=FEATURES):
    """The 17 weights and biases, and the width of the hidden state."""
    width = PROJECTED if "projection" in features else UNITS

    def gates(make, *shape, count=4):
        return [None if "coupled" in features and not gate else make(*shape) for gate in range(count)]

    recurrent = gates(weights, UNITS) if "diagonal" in features else gates(weights, UNITS, width)
    peepholes = gates(peephole, UNITS, count=3) if "peephole" in features else [None] * 3
    projection = [weights(width, UNITS), bias(width)] if "projection" in features else [None] * 2
    return [*gates(weights, UNITS, inputs), *recurrent, *peepholes, *gates(bias, UNITS), *projection], width


def _sequence(is_time_major, features=FEATURES):
    return floats(*((STEPS, BATCH) if is_time_major else (BATCH, STEPS)), features)


def float_lstm(features="", x=None, **options):
    parts, width = _lstm_parts(features)
    norms = [_weights(UNITS) if "norm" in features and part else None for part in parts[:4]]
    options = {"fusedActivationFunction": 4, "diagonalRecurrentTensors": "diagonal" in features} | options
    x = x or fed(_sequence(options.get("timeMajor")))
    operands = [x, *parts, state((BATCH, width)), state((BATCH, UNITS)), *norms]
    return op("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, table="UnidirectionalSequenceLSTM", **options)


def integer_lstm(features="", reach=1.0, sum_scale=2**-12, **options):
    parts, width = _lstm_parts(
        features,
        lambda *shape: stored(levels("INT8", *shape).clip(-127), random.uniform(0.003, 0.006)),
        lambda *shape: stored(levels("INT16", *shape), 2**-15),
        lambda *shape: stored(levels("INT16", *shape).astype(np.int32) // 8, 1e-4),
    )
    has_norm = "norm" in features
    norms = [stored(levels("INT16", UNITS), 2**-15) if has_norm and part else None for part in parts[:4]]
    hidden = (reach / 127, -1)
    inner = [*(result("INT16", sum_scale) for _ in range(4)), result("INT8", *hidden)]
    x = fed(levels("INT8", *_sequence(options.get("timeMajor")).shape), 0.02, 5)
    operands = [
        x,
        *parts,
        state((BATCH, width), "INT8", *hidden),
        state((BATCH, UNITS), "INT16", 2**-12),
        *norms,
    ]
    options |= {"table": "UnidirectionalSequenceLSTM", "fusedActivationFunction": 4}
    return op("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, to=result("INT8", *hidden), inner=inner, **options)


def lstms():
    for features in (
        "",
        "coupled",
        "peephole",
        "projection",
        "norm",
        "diagonal",
        "coupled peephole projection norm",
    ):
        yield case(float_lstm(features), slack=2e-5)
        yield case(float_lstm(features, timeMajor=True, cellClip=0.4, projClip=0.2), slack=2e-5)
    for function in (1, 2, 3):
        yield case(float_lstm(fusedActivationFunction=function), slack=2e-5)
    for features in ("", "coupled", "peephole", "projection"):
        yield case(integer_lstm(features), steps=2)
    yield case(integer_lstm(timeMajor=True, cellClip=0.5), steps=2)
    yield case(integer_lstm("norm"), steps=3)
    yield case(integer_lstm("norm", sum_scale=2**-15), steps=3)
    # A narrow range saturates the state, which then feeds back.
    yield case(integer_lstm(reach=0.2), steps=2)
    parts, _ = _lstm_parts(weights=lambda *shape: stored(levels("INT8", *shape).clip(-127), 0.005))
    operands = [fed(_sequence(False)), *parts, state((BATCH, UNITS)), state((BATCH, UNITS))]
    options = {"table": "UnidirectionalSequenceLSTM", "fusedActivationFunction": 4}
    yield case(op("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, **options), slack=0.01)
    parts, width = _lstm_parts("projection")
    operands = [fed(floats(BATCH, FEATURES)), *parts, state((BATCH, width)), state((BATCH, UNITS))]
    yield case(op("LSTM", *operands, table="LSTM", fusedActivationFunction=4), **NEAR)
    for is_time_major, aux in ((True, ""), (False, ""), (True, "linked"), (False, "stacked")):
        sides = [part for features in ("", "peephole") for part in _lstm_parts(features)[0]]
        extra = [_weights(UNITS, FEATURES) if aux == "linked" else None for _ in range(8)]
        second = fed(_sequence(is_time_major)) if aux else None
        operands = [
            fed(_sequence(is_time_major)),
            *sides,
            *(state((BATCH, UNITS)) for _ in range(4)),
            second,
            *extra,
        ]
        options = {"timeMajor": is_time_major, "mergeOutputs": is_time_major, "fusedActivationFunction": 4}
        name, table = "BIDIRECTIONAL_SEQUENCE_LSTM", "BidirectionalSequenceLSTM"
        yield case(op(name, *operands, results=2 - is_time_major, table=table, **options), **NEAR)


def rnns():
    def parts():
        return [_weights(UNITS, FEATURES), _weights(UNITS, UNITS), _weights(UNITS), state((BATCH, UNITS))]

    yield case(
        op("RNN", fed(floats(BATCH, FEATURES)), *parts(), table="RNN", fusedActivationFunction=1), **NEAR
    )
    for is_time_major in (False, True):
        options = {"timeMajor": is_time_major, "fusedActivationFunction": 4}
        x = fed(_sequence(is_time_major))
        yield case(op("UNIDIRECTIONAL_SEQUENCE_RNN", x, *parts(), table="SequenceRNN", **options), **NEAR)
        for aux in (
            [None] * 3,
            [fed(_sequence(is_time_major)), *(_weights(UNITS, FEATURES) for _ in range(2))],
        ):
            options |= {"table": "BidirectionalSequenceRNN", "mergeOutputs": is_time_major}
            yield case(
                op(
                    "BIDIRECTIONAL_SEQUENCE_RNN",
                    x,
                    *parts(),
                    *parts(),
                    *aux,
                    results=2 - is_time_major,
                    **options,
                ),
                **NEAR,
            )
    for rank, memory in ((1, 1), (2, 3)):
        filters, options = UNITS * rank, {"table": "SVDF", "rank": rank, "fusedActivationFunction": 1}
        operands = [
            _weights(filters, FEATURES),
            _weights(filters, memory),
            _weights(UNITS),
            state((BATCH, filters * memory)),
        ]
        yield case(op("SVDF", fed(floats(BATCH, FEATURES)), *operands, **options), **NEAR)
        operands = [
            fed(levels("INT8", BATCH, FEATURES), 0.02, 5),
            stored(levels("INT8", filters, FEATURES), 0.01),
            stored(levels("INT16", filters, memory) // 4, 1e-4),
            stored(levels("INT16", UNITS).astype(np.int32) * 99, 1e-7),
            state((BATCH, filters * memory), "INT16", 1e-3),
        ]
        yield case(op("SVDF", *operands, to=result("INT8", 0.05, -9), **options))


def detection(operands, **options):
    options = {
        **{"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3, "nms_score_threshold": 0.3},
        **{"nms_iou_threshold": 0.3, "y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0},
    } | options
    results = [result() for _ in range(4)]
    return op("TFLite_Detection_PostProcess", *operands, to=results, custom=bytes(flexbuffers.Dumps(options)))


def detections():
    """LiteRT's fast form leaves empty places unwritten, so only the regular one has any here."""
    anchors = random.uniform(0.2, 0.7, (40, 4)).astype(np.float32)
    for columns, is_quantised in itertools.product((3, 4), (False, True)):
        operands = [fed(floats(1, 40, 6)), fed(random.random((1, 40, columns), np.float32)), anchors]
        if is_quantised:
            # Few levels make many ties.
            scores = fed(levels("UINT8", 1, 40, columns) & 0xE0, 1 / 256)
            operands = [
                fed(levels("UINT8", 1, 40, 4), 0.02, 120),
                scores,
                stored((anchors * 255).astype(np.uint8), 1 / 255),
            ]
        yield case(detection(operands))
        for options in ({}, {"detections_per_class": 1}, {"nms_score_threshold": 0.95, "max_detections": 30}):
            yield case(detection(operands, use_regular_nms=True, **options))
        yield case(detection(operands, use_regular_nms=True, nms_score_threshold=2.0))
        if not is_quantised:
            yield case(detection(operands, max_classes_per_detection=2))
    boxes, scores = fed(random.random((30, 4), np.float32)), fed(random.random(30, np.float32))
    for count, limit, least in ((5, 0.3, 0.1), (40, 0.1, 0.5)):
        yield case(
            op(
                "NON_MAX_SUPPRESSION_V4",
                boxes,
                scores,
                count,
                limit,
                least,
                to=[result("INT32"), result("INT32")],
            )
        )
        to = [result("INT32"), result(), result("INT32")]
        yield case(op("NON_MAX_SUPPRESSION_V5", boxes, scores, count, limit, least, 0.0, to=to))


FAMILIES = [lstms, rnns, detections]
