"""Records a decoder of 30 layers whose cache grows by concatenation, as transformers' does.

Usage: PYTHONPATH=benches/traces python benches/traces/growing/record.py OUT_DIR [NAME ...]
Needs: pip install torch transformers
"""

import functools

import record_traces
import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(*requests: tuple[int, int, int]) -> record_traces.Run:
    """Greedy `generate` for each (batch, prompt length, new tokens)."""
    model = record_traces.load(transformers.AutoModelForCausalLM, MODEL)

    def handle(request: tuple[int, int, int]) -> None:
        batch, length, new = request
        prompts = record_traces.tokens(batch, length)
        model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            do_sample=False,
            min_new_tokens=new,
            max_new_tokens=new,
        )

    return record_traces.serve(handle, requests)


WORKLOADS = {
    "smollm2-long-prompt": functools.partial(generate, (1, 1000, 10)),
    "smollm2-batch": functools.partial(generate, (8, 48, 12)),
    "smollm2-requests": functools.partial(generate, (1, 150, 4), (2, 260, 4), (4, 60, 4)),
}

if __name__ == "__main__":
    record_traces.main(WORKLOADS, __doc__)
