"""Problem classes: each has its evaluation, its termination test and its optimality residual."""
