coder:
  compact: true
  max_tokens: 96
planner: built-in
verifier: built-in
