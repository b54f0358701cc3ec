"""The emitters that kernels share: C++ spelling, expressions, epilogues and the frame of a step."""
