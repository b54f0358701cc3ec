"""Steps for the ops that the code generator has no kernel for."""
