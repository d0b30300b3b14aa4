"""The places of the greatest values in each row:

    (keys [R, N], f32 without NaN or i32) -> indices [R, K], i32

`lowerdeck.k` is K. The greatest comes first, and equal keys keep their order.
"""
