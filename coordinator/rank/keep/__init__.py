"""`ctx.keep`: tensors that outlive the ranks of a supervisor's group."""
