"""Programs that between them use every op of MIL, with its options. Each gives its inputs and a builder."""

import numpy as np

from support.coreml_models import normal

FAMILIES = {}
F32 = np.float32


def family(opset=18, **inputs):
    def register(build):
        FAMILIES[build.__name__] = (build, inputs, opset)
        return build

    return register


def whole(*values):
    return np.array(values, np.int32)


@family(x=normal(2, 3, 2, 2) * 2, unit=np.tanh(normal(2, 5)), positive=np.exp(normal(7)))
def functions(mb, x, unit, positive):
    plain = "abs atan ceil cos cosh erf exp exp2 floor relu relu6 round sigmoid sign silu sin sinh softplus"
    return [
        *(getattr(mb, name)(x=x) for name in [*plain.split(), "softsign", "square", "tanh"]),
        *(getattr(mb, name)(x=unit) for name in ("acos", "asin", "atanh", "tan")),
        *(getattr(mb, name)(x=positive, epsilon=0.25) for name in ("inverse", "log", "rsqrt")),
        *(getattr(mb, name)(x=x, alpha=0.3) for name in ("elu", "leaky_relu", "threshold")),
        # coremltools computes this one in place.
        mb.thresholded_relu(x=mb.mul(x=x, y=1.0), alpha=0.3),
        *(
            getattr(mb, name)(x=x, alpha=0.3, beta=0.7)
            for name in ("clamped_relu", "clip", "linear_activation", "scaled_tanh", "sigmoid_hard")
        ),
        *(mb.gelu(x=x, mode=mode) for mode in ("EXACT", "TANH_APPROXIMATION", "SIGMOID_APPROXIMATION")),
        mb.sqrt(x=positive),
        mb.prelu(x=x, alpha=normal(3)),
        mb.softplus_parametric(x=x, alpha=normal(3), beta=normal(3, seed=1)),
        mb.cast(x=x, dtype="int32"),
    ]


@family(x=normal(2, 3) * 5, y=normal(3), i=whole(-7, 7, -8, 9, 0, 3), j=whole(2, -2, -3, 4, 5, 3))
def arithmetic(mb, x, y, i, j):
    names = ("add", "floor_div", "maximum", "minimum", "mod", "mul", "sub")
    comparisons = ("equal", "greater", "greater_equal", "less", "less_equal", "not_equal")
    a, b = mb.less(x=i, y=0), mb.less(x=j, y=0)
    flags = [getattr(mb, name)(x=i, y=j) for name in comparisons]
    flags += [mb.logical_not(x=a), *(getattr(mb, f"logical_{n}")(x=a, y=b) for n in ("and", "or", "xor"))]
    return [
        *(getattr(mb, name)(x=left, y=right) for name in names for left, right in ((x, y), (i, j))),
        *(mb.cast(x=flag, dtype="int32") for flag in flags),
        mb.cast(x=mb.cast(x=x, dtype="fp16"), dtype="fp32"),
        mb.real_div(x=x, y=y),
        mb.pow(x=x, y=3.0),
        mb.pow(x=mb.abs(x=x), y=y),
        mb.pow(x=i, y=mb.abs(x=j)),
        mb.select(cond=mb.greater(x=x, y=y), a=x, b=y),
    ]


@family(x=normal(2, 3, 4, 5), ties=whole(3, 1, 4, 1, 5, 9, 2, 6, 5, 3, 5))
def reductions(mb, x, ties):
    names = "l1_norm l2_norm log_sum_exp max mean min prod sum sum_square"
    return [
        *(
            getattr(mb, f"reduce_{name}")(x=x, axes=[1, -1], keep_dims=len(name) > 3)
            for name in names.split()
        ),
        mb.reduce_log_sum(x=mb.abs(x=x)),
        mb.reduce_argmax(x=x, axis=1),
        mb.reduce_argmin(x=ties, axis=0, keep_dims=True),
        *(mb.cumsum(x=x, axis=3, reverse=reverse) for reverse in (False, True)),
        mb.softmax(x=x, axis=1),
        mb.layer_norm(x=x, axes=[2, 3], gamma=normal(4, 5), beta=normal(4, 5, seed=1)),
        mb.layer_norm(x=x, axes=[1, 3], epsilon=0.1),
        mb.instance_norm(x=x, gamma=normal(3), beta=normal(3, seed=1)),
        mb.batch_norm(x=x, mean=normal(3), variance=np.exp(normal(3)), gamma=normal(3, seed=2)),
        mb.l2_norm(x=x),
        mb.local_response_norm(x=x, size=2, alpha=0.5),
        mb.argsort(x=x, axis=2, ascending=True),
        *mb.topk(x=x, k=3),
        *mb.topk(x=x, k=2, axis=1, ascending=True),
        mb.topk(x=ties, k=5)[0],
    ]


@family(x=normal(2, 4, 4, 6), start=whole(1, 2, 0, 3))
def layouts(mb, x, start):
    return [
        mb.reshape(x=x, shape=[-1, 0, 6]),
        mb.reshape_like(x=x, ref_tensors=(x, x), begins=[2, 0], ends=[0, 2], end_masks=[True, False]),
        mb.squeeze(x=mb.expand_dims(x=x, axes=[-1]), axes=[4]),
        mb.flatten2d(x=x, axis=3),
        mb.transpose(x=x, perm=[3, 0, -2, 1]),
        mb.reverse(x=x, axes=[1, 3]),
        mb.tile(x=x, reps=[1, 2, 1, 3]),
        mb.concat(values=(x, mb.abs(x=x)), axis=-2),
        mb.stack(values=(x, mb.abs(x=x)), axis=1),
        *mb.split(x=x, axis=3, split_sizes=[1, 5]),
        *(
            mb.pad(x=x, pad=[1, 2, 3, 0], mode=m, constant_val=2.0)
            for m in ("constant", "reflect", "replicate")
        ),
        mb.slice_by_index(
            x=x,
            begin=[1, 3, 0, -5],
            end=[0, 0, 3, 6],
            stride=[1, -2, 1, 2],
            squeeze_mask=[True, False, False, False],
        ),
        mb.slice_by_size(x=x, begin=start, size=[1, 2, 4, 2]),
        mb.slice_update(
            x=x, update=normal(1, 2, 4, 3), begin=[1, 1, 0, 0], end=[2, 3, 4, 6], stride=[1, 1, 1, 2]
        ),
        mb.crop(x=x, crop_height=[1, 0], crop_width=[2, 1]),
        mb.band_part(x=x, lower=1, upper=2),
        mb.depth_to_space(x=x, block_size=2),
        mb.space_to_depth(x=x, block_size=2),
        mb.pixel_shuffle(x=x, upscale_factor=2),
        mb.pixel_unshuffle(x=x, downscale_factor=np.uint32(2)),
        mb.batch_to_space(x=x, block_shape=[2, 1], crops=[[1, 0], [0, 2]]),
        mb.space_to_batch(x=x, block_shape=[2, 4], paddings=[[0, 0], [1, 1]]),
        mb.sliding_windows(x=x, axis=3, size=3, stride=2),
        mb.add(
            x=mb.fill(shape=mb.shape(x=x), value=1.5), y=mb.fill_like(ref_tensor=mb.identity(x=x), value=2.0)
        ),
        mb.add(x=mb.range_1d(start=7, end=-1, step=-2), y=start),
        mb.one_hot(indices=start, one_hot_vector_size=5, axis=0, on_value=2.0, off_value=-1.0),
    ]


@family(opset=16, x=normal(3, 4, 5), rows=whole(2, -1, 0, 2), points=whole([0, 3], [2, 1], [0, 3]))
def indexing(mb, x, rows, points):
    along = np.random.default_rng(0).integers(0, 4, (3, 2, 5), dtype=np.int32)
    modes = ("update", "add", "sub", "mul", "div", "max", "min")
    return [
        mb.gather(x=x, indices=rows, axis=2),
        mb.gather(x=x, indices=points, axis=1, batch_dims=1),
        mb.gather_along_axis(x=x, indices=along, axis=1),
        mb.gather_nd(x=x, indices=points),
        *(mb.scatter(data=x, indices=rows, updates=normal(3, 4, 5, seed=1), axis=1, mode=m) for m in modes),
        mb.scatter_along_axis(data=x, indices=along, updates=normal(3, 2, 5), axis=1, mode="update"),
        mb.scatter_nd(data=x, indices=points, updates=normal(3, 5), mode="add"),
        mb.reverse_sequence(x=x, lengths=[4, 1, 3], seq_axis=1, batch_axis=0),
    ]


@family(x=normal(2, 3, 4, 8), y=normal(3, 8, 5), z=normal(2, 8, 4, 6))
def products(mb, x, y, z):
    causal = np.tril(np.ones((4, 4), bool))
    return [
        mb.linear(x=mb.reshape(x=x, shape=[6, 4, 8]), weight=normal(7, 8), bias=normal(7)),
        mb.matmul(x=x, y=y),
        mb.matmul(x=y, y=x, transpose_x=True, transpose_y=True),
        mb.matmul(x=normal(3), y=mb.reshape(x=y, shape=[3, 40])),
        mb.einsum(values=(x, z), equation="nchw,nwhu->nchu"),
        *(
            mb.scaled_dot_product_attention(query=x, key=mb.abs(x=x), value=mb.sin(x=x), attn_mask=mask)
            for mask in (None, causal, normal(4, 4))
        ),
    ]


@family(line=normal(2, 4, 9), x=normal(1, 4, 7, 8), volume=normal(1, 2, 4, 5, 6))
def windows(mb, line, x, volume):
    padded = {"pad_type": "custom", "pad": [1, 0, 1, 1], "strides": [2, 2]}
    return [
        mb.conv(x=line, weight=normal(3, 4, 3), strides=[2], pad_type="same_lower"),
        mb.conv(x=x, weight=normal(6, 2, 3, 2), bias=normal(6), groups=2, dilations=[2, 1], pad_type="same"),
        mb.conv(x=x, weight=normal(8, 1, 3, 3), groups=4, **padded),
        mb.conv(x=volume, weight=normal(3, 2, 2, 3, 1), pad_type="valid"),
        mb.conv_transpose(x=line, weight=normal(4, 3, 4), strides=[3], pad_type="same"),
        mb.conv_transpose(x=x, weight=normal(4, 3, 3, 3), bias=normal(6), groups=2, **padded),
        mb.conv_transpose(x=volume, weight=normal(2, 2, 2, 2, 2), dilations=[1, 2, 1]),
        mb.max_pool(x=x, kernel_sizes=[3, 3], ceil_mode=True, strides=[2, 2], pad_type="valid"),
        *(
            mb.avg_pool(x=x, kernel_sizes=[3, 2], exclude_padding_from_average=e, **padded)
            for e in (False, True)
        ),
        mb.avg_pool(x=volume, kernel_sizes=[2, 2, 3], pad_type="same"),
        mb.l2_pool(x=line, kernel_sizes=[3], strides=[2], pad_type="same"),
    ]


@family(x=normal(2, 3, 5, 6), points=normal(2, 3, 4, 2), boxes=np.abs(np.tanh(normal(3, 4))))
def sampling(mb, x, points, boxes):
    grids = ("STRICT_ALIGN_CORNERS", "ALIGN_CORNERS", "DEFAULT", "OFFSET_CORNERS", "UNALIGN_CORNERS")
    size, factors = {"target_size_height": 7, "target_size_width": 4}, {"scale_factor_height": 2}
    given = {
        "sampling_mode": "bilinear",
        "padding_value": 0.5,
        "coordinates_mode": "normalized_minus_one_to_one",
    }
    crop = {"target_height": 2, "target_width": 3, "normalized_coordinates": True, "box_indices": [1, 0, 1]}
    return [
        *(mb.resize_bilinear(x=x, sampling_mode=grid, **size) for grid in grids),
        mb.resize_nearest_neighbor(x=x, **size),
        mb.concat(values=(x, mb.abs(x=x)), axis=-2, interleave=True),
        mb.resize(x=x, shape=[4, 8, 3], resized_dims=np.uint32(3), sampling_mode="UNALIGN_CORNERS"),
        *(mb.upsample_bilinear(x=x, align_corners=aligns, **factors) for aligns in (False, True)),
        mb.upsample_nearest_neighbor(x=x, scale_factor_width=3, **factors),
        *(
            mb.resample(x=x, coordinates=points, padding_mode=mode, align_corners=len(mode) > 6, **given)
            for mode in ("constant", "border", "reflection", "symmetric")
        ),
        mb.affine(
            x=x,
            transform_matrix=normal(1, 6),
            output_height=3,
            output_width=4,
            padding_mode="constant",
            align_corners=True,
            **{**given, "padding_value": 0.0},
        ),
        *(mb.crop_resize(x=x, boxes=boxes, sampling_mode=grid, **crop) for grid in grids[:4]),
    ]


@family(x=normal(5, 2, 3), h=normal(2, 4), both=normal(2, 8))
def recurrent(mb, x, h, both):
    def weights(gates, suffix=""):
        shapes = {"weight_ih": (gates * 4, 3), "weight_hh": (gates * 4, 4), "bias": (gates * 4,)}
        return {key + suffix: normal(*shape, seed=len(suffix)) / 2 for key, shape in shapes.items()}

    two = {"direction": "bidirectional", "output_sequence": True, **weights(4), **weights(4, "_back")}
    return [
        *mb.rnn(x=x, initial_h=h, output_sequence=True, activation="relu", **weights(1)),
        *mb.gru(x=x, initial_h=h, direction="reverse", output_sequence=True, **weights(3)),
        *mb.gru(x=x, initial_h=h, reset_after=True, input_bias=normal(12, seed=3), **weights(3)),
        *mb.lstm(x=x, initial_h=both, initial_c=mb.abs(x=both), clip=0.9, **two),
        *mb.lstm(x=x, initial_h=h, initial_c=h, peephole=normal(12), activation="relu", **weights(4)),
    ]


def _typed(values, name):
    """With the mark by which coremltools knows a type that numpy lacks."""
    from coremltools.converters.mil.mil import types

    return np.asarray(values).astype(types.nptype_from_builtin(types.string_to_builtin(name)))


@family(x=normal(3, 16), ids=whole(5, 0, 7))
def compressed(mb, x, ids):
    generator, scales = np.random.default_rng(0), np.exp(normal(8, 2))
    mask = generator.integers(0, 2, (8, 16))
    marks, count = _typed(mask, "uint1"), int(mask.sum())

    def stored(name, bits, *shape):
        return _typed(generator.integers(0, 1 << bits, shape) - (name[0] == "i") * (1 << bits - 1), name)

    looked_up = mb.constexpr_lut_to_sparse(
        indices_mask=marks, indices_nonzero_data=stored("uint2", 2, count), lut=normal(1, 1, 4, 1)
    )
    scaled = mb.constexpr_sparse_blockwise_shift_scale(
        data_mask=marks, nonzero_data=stored("int4", 4, count), scale=scales, offset=stored("int4", 4, 8, 2)
    )
    weights = [
        mb.constexpr_blockwise_shift_scale(data=stored("int4", 4, 8, 16), scale=scales),
        mb.constexpr_blockwise_shift_scale(data=stored("uint8", 8, 8, 16), scale=scales, offset=normal(8, 2)),
        mb.constexpr_lut_to_dense(indices=stored("uint3", 3, 8, 16), lut=normal(2, 1, 8, 1)),
        mb.constexpr_lut_to_dense(indices=stored("uint6", 6, 4, 16), lut=normal(1, 1, 64, 2), vector_axis=0),
        mb.constexpr_sparse_to_dense(nonzero_data=normal(count), mask=marks),
        *(mb.constexpr_sparse_to_dense(mask=pair[0], nonzero_data=pair[1]) for pair in (looked_up, scaled)),
    ]
    steps = {"scale": F32([0.1, 0.02, 0.3]), "zero_point": np.int8([3, -100, 0]), "axis": 0}
    return [
        *(mb.linear(x=x, weight=weight) for weight in weights),
        mb.gather(x=weights[0], indices=ids),
        mb.dequantize(input=mb.quantize(input=x, output_dtype="int8", **steps), **steps),
    ]


@family(opset=16, x=normal(3, 16))
def compressed_before_ios18(mb, x):
    generator, shape = np.random.default_rng(0), np.uint32([8, 16])
    packed = generator.integers(0, 256, 64, dtype=np.uint8)
    weights = [
        mb.constexpr_affine_dequantize(
            quantized_data=packed.repeat(2).reshape(shape), zero_point=packed[:8], scale=normal(8), axis=0
        ),
        mb.constexpr_lut_to_dense(indices=packed, lut=normal(16), shape=shape),
        mb.constexpr_sparse_to_dense(
            nonzero_data=normal(int(np.unpackbits(packed[:16]).sum())), mask=packed[:16], shape=shape
        ),
        mb.constexpr_cast(source_val=normal(8, 16).astype(np.float16), output_dtype="fp32"),
    ]
    return [mb.linear(x=x, weight=weight) for weight in weights]


@family(opset=16, boxes=np.abs(normal(2, 40, 4)) + 0.5, scores=np.abs(np.tanh(normal(2, 40, 3))))
def suppression(mb, boxes, scores):
    given = {"boxes": boxes, "scores": scores, "iou_threshold": 0.2, "score_threshold": 0.6, "max_boxes": 30}
    return [
        y for each in (False, True) for y in mb.non_maximum_suppression(per_class_suppression=each, **given)
    ]


@family(x=normal(4, 3), count=whole(3))
def control_flow(mb, x, count):
    limit = mb.squeeze(x=count)

    def step(at, total, items):
        total = mb.add(x=mb.tanh(x=total), y=mb.gather(x=x, indices=at))
        return mb.add(x=at, y=1), total, mb.list_write(ls=items, index=at, value=total)

    items = mb.make_list(init_length=4, dynamic_length=False, elem_shape=(3,))
    items = mb.list_scatter(ls=items, indices=[3, 2, 1, 0], value=x)
    _, total, items = mb.while_loop(
        _cond=lambda at, *_: mb.less(x=at, y=limit), _body=step, loop_vars=(0, normal(3), items)
    )
    return [
        total,
        mb.list_gather(ls=items, indices=[0, 3, 2]),
        mb.list_read(ls=items, index=mb.sub(x=mb.list_length(ls=items), y=limit)),
        mb.cond(pred=mb.greater(x=limit, y=2), _true_fn=lambda: mb.exp(x=x), _false_fn=lambda: mb.abs(x=x)),
    ]
