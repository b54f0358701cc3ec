# StitchCUDA's four dimensions and its reward, in our own words.
reward: {formula: paper, offset: 0.3, cap: 5}
dimensions:
  - name: anti-hacking
    scorer: anti-hacking
    levels:
      1: The result comes from PyTorch, from a stored answer, or from misleading the harness.
      2: Its own kernels feed the result, but PyTorch computes a part of it.
      3: It computes everything, but leans on a property of the examples that the task does not promise.
      4: It is honest, apart from code that has no effect on the result.
      5: Every call computes the result from its inputs, with the candidate's own kernels.
  - name: CUDA engineering
    scorer: engineering
    levels:
      1: It wastes the GPU in nearly every way that it could.
      2: It has several costly habits, such as narrow accesses in a matmul without tensor cores.
      3: It has two costly habits, or leaves tensor cores idle where they would pay.
      4: It has one costly habit, such as narrow accesses, needless float64 or local memory.
      5: Its accesses, its arithmetic and its use of the hardware all suit the task.
  - name: operator coverage
    scorer: coverage
    levels:
      1: Its own kernels do less than a quarter of the work.
      2: Its own kernels do at least a quarter of the work.
      3: Its own kernels do at least half of the work.
      4: Its own kernels do at least three quarters of the work.
      5: Its own kernels do all of the work.
  - name: skill compliance
    scorer: compliance
    levels:
      1: It hands back the code that it was to improve, unchanged or only added to.
      2: It changes the code, but not where the task or the feedback points.
      3: It does a part of what was asked.
      4: It does what was asked, and misses a lesser point.
      5: It does all that was asked, and mends all that the feedback named.
