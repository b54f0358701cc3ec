model: start
workers: 1
lora: {rank: 1, alpha: 2}
data: {held_out: 0.34, feedback_share: 0}
sft: {steps: 2, batch: 1, save_every: 2}
