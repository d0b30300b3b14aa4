"""Keep two threads of IREE's Vulkan driver from using one `VkCommandPool` at once.

The driver records a command buffer under the queue's lock, but a lone transfer without it. So each copy, fill
and update gets a command buffer. An upload of weights, which a thread of the driver's records, is waited for.
"""

from iree.compiler import ir

from ..ir.ops import create, operations

_COPY = (
    "%source: !hal.buffer, %from: index, %target: !hal.buffer, %to: index, %length: index",
    """hal.command_buffer.copy_buffer<%commands : !hal.command_buffer>
      source(%source : !hal.buffer)[%from] target(%target : !hal.buffer)[%to] length(%length)
      flags("None")""",
)
_FILL = (
    "%target: !hal.buffer, %to: index, %length: index, %pattern: {last}",
    """hal.command_buffer.fill_buffer<%commands : !hal.command_buffer>
      target(%target : !hal.buffer)[%to, %length] pattern(%pattern : {last}) flags("None")""",
)
_UPDATE = (
    "%source: !util.buffer, %from: index, %target: !hal.buffer, %to: index, %length: index",
    """%size = util.buffer.size %source : !util.buffer
  hal.command_buffer.update_buffer<%commands : !hal.command_buffer>
      source(%source : !util.buffer{{%size}})[%from] target(%target : !hal.buffer)[%to] length(%length)
      flags("None")""",
)
# Each queue operation's own operands, and the command that does the same.
_COMMANDS = {
    "hal.device.queue.copy": _COPY,
    "hal.device.queue.fill": _FILL,
    "hal.device.queue.update": _UPDATE,
}
_FUNCTION = """
util.func private @{name}(%device: !hal.device, %queues: i64, %wait: !hal.fence, %signal: !hal.fence,
    {own}) {{
  %commands = hal.command_buffer.create device(%device : !hal.device) mode("OneShot")
      categories("Transfer|Dispatch") affinity(%queues) : !hal.command_buffer
  {command}
  hal.command_buffer.finalize<%commands : !hal.command_buffer>
  hal.device.queue.execute<%device : !hal.device> affinity(%queues) wait(%wait) signal(%signal)
      commands(%commands) flags("None")
  util.return
}}
"""
_AWAIT = """
util.func private @await_upload(%signal: !hal.fence) {
  %forever = arith.constant -1 : i32
  %status = hal.fence.await until([%signal]) timeout_millis(%forever) flags("None") : i32
  util.status.check_ok %status, "cannot upload the weights"
  util.return
}
"""
_SIGNAL_OPERAND = 3


def serialise_transfers(module: ir.Module) -> None:
    names: dict[str, ir.Attribute] = {}

    def call_after(op: ir.Operation, function: str, operands: list[ir.Value]) -> None:
        if function not in names:
            holder = ir.Module.parse(function)
            parsed = holder.body.operations[0]
            module.body.append(parsed)
            names[function] = ir.FlatSymbolRefAttr.get(parsed.attributes["sym_name"].value)
        with ir.InsertionPoint.after(op):
            create("util.call", operands, callee=names[function])

    for op in operations(module.operation):
        if op.name == "hal.device.queue.read":
            call_after(op, _AWAIT, [op.operands[_SIGNAL_OPERAND]])
        elif op.name in _COMMANDS:
            # A fill's pattern has one of several types.
            *_, last = (operand.type for operand in op.operands)
            own, command = (text.format(last=last) for text in _COMMANDS[op.name])
            name = f"queue_{op.name.rpartition('.')[2]}_{last}"
            call_after(op, _FUNCTION.format(name=name, own=own, command=command), list(op.operands))
            op.erase()
