"""Steps that call cuDNN. They are candidates for tuning, on a machine that has it."""
