"""Writes TOSA of any element type and rank, for any importer.

| Module                                | Writes                                                            |
|---------------------------------------|-------------------------------------------------------------------|
| `module`, `attributes`                | The module, `main`, types, constants and attributes               |
| `ops`                                 | Single ops, with their result types worked out                    |
| `activations`, `quantised`, `windows` | Activations and powers; RESCALE and TABLE; convolutions and pools |
| `views`, `view_ops`                   | Deferred layouts, and ops that choose the layout they work in     |
| `composites`, `lstm`                  | Calls that a back end may replace with a kernel                   |
"""
