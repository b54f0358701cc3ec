"""The passes that give quantised matmuls to the kernels that read their codes."""
