# A small model that chooses strategies for real steps. Without a GPU, the table's times stand in.
# SFT teaches only which strategies exist. GRPO teaches which is fast.
model: HuggingFaceTB/SmolLM2-135M-Instruct
max_reply_tokens: 28
precision: bf16
lora: {rank: 16, alpha: 32}
data: {form: strategy, table: h100, held_out_families: [qwen2, vit], feedback_share: 0.25}
sft: {every_strategy: true, steps: 120, batch: 8, micro_batch: 4, learning_rate: 2.0e-3, save_every: 50}
grpo: {steps: 100, prompts: 4, rollouts: 6, micro_batch: 12, learning_rate: 4.0e-4, save_every: 20}
eval: {temperature: 0}
