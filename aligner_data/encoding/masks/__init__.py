"""Which text of a conversation carries loss, and which samples it takes to train each reply after its own prompt."""
