# A tiny model that chooses strategies for real steps. The table's times stand in for a GPU.
# SFT teaches only to name one of the options. GRPO teaches which is fast.
model: from-scratch
max_reply_tokens: 3
lora: null
rubric: table
data: {form: strategy, table: h100, held_out_families: [qwen2, vit], answer: any, starts: 50, listed_share: 0.8}
sft: {steps: 300, batch: 32, micro_batch: 32, learning_rate: 5.0e-3, save_every: 300}
# Without the KL penalty, it settles on one safe strategy before it has tried the others.
grpo:
  {steps: 550, prompts: 24, rollouts: 8, micro_batch: 192, learning_rate: 3.0e-3, decays: true, beta: 0.4, save_every: 275}
eval: {temperature: 0, batch: 256}
