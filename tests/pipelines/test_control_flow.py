import numpy as np
import pytest

import lowerdeck
from support.tools import assert_same
from support.tosa_graphs import GraphBuilder


def counting(g, step, inside=lambda body: None):
    """A loop that adds `step` until it reaches 5."""
    carried = [g.constant(np.int32([0])), step]
    test, (count, _) = g.subgraph(*carried)
    test.output(test.op("GREATER", np.int32([5]), count))
    body, (count, step) = g.subgraph(*carried)
    inside(body)
    body.output(body.op("ADD", count, step), body.op("IDENTITY", step))
    return g.while_loop(carried, test, body)[0]


def test_variables_are_read_and_written_in_order_around_loops_and_branches():
    """IREE moves loads and stores of globals past a loop or a branch that uses them too."""
    g = GraphBuilder()
    one, chosen = g.input(np.int32([1])), g.input(np.array([True]))
    total, other = g.variable(np.int32([100])), g.variable(np.int32([7]))
    g.write(total, g.op("ADD", g.op("IDENTITY", total), one))
    counting(g, one, lambda body: body.write(total, body.op("ADD", *[body.op("IDENTITY", total)] * 2)))
    g.output(g.op("ABS", g.op("IDENTITY", total)))
    (then, (x,)), (otherwise, (y,)) = g.subgraph(one), g.subgraph(one)
    then.write(other, then.output(then.op("ADD", then.op("IDENTITY", total), x)))
    otherwise.output(otherwise.op("ABS", y))
    g.output(*g.cond_if(chosen, [one], then, otherwise), g.op("ABS", g.op("IDENTITY", other)))
    given = g.variable(np.int32([0]))
    g.write(given, one)
    (then, (x,)), (otherwise, (y,)) = g.subgraph(one), g.subgraph(one)
    then.output(then.op("ADD", then.op("IDENTITY", given), x))
    otherwise.output(otherwise.op("ABS", y))
    g.output(*g.cond_if(chosen, [one], then, otherwise))
    model = g.model()
    session = lowerdeck.Session(lowerdeck.compile(model))
    assert_same(session.run(g.arrays), model.evaluate(g.arrays))
    assert [int(value[0]) for value in session.run(g.arrays).values()] == [103456, 103457, 103457, 2]


def test_loops_share_one_limit_in_each_call_and_in_the_oracle(monkeypatch):
    monkeypatch.setenv("LOWERDECK_MAX_LOOP_ITERATIONS", "29")
    g = GraphBuilder()
    step, sink = g.input((1,), "i32", "step"), g.variable(np.int32([0]))
    g.output(counting(g, step, lambda body: body.write(sink, counting(body, body.constant(np.int32([1]))))))
    model = g.model()
    for run in (lowerdeck.Session(lowerdeck.compile(model)).run, model.evaluate):
        for step in (0, 1):
            with pytest.raises(lowerdeck.Error, match=r"29 iterations \(LOWERDECK_MAX_LOOP_ITERATIONS"):
                run({"step": [step]})
        for _ in range(3):
            assert [value.item() for value in run({"step": [2]}).values()] == [6]
