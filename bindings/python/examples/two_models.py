"""Two models take turns under a limit that fits only one. The other sleeps in a file meanwhile.

    python two_models.py

Each model is loaded once. On a GPU, the pool would be on "cuda:0" and the shelf on the CPU.
"""

import argparse
import tempfile

import transformers

import device_arena.torch

PROMPTS = ["The capital of France is", "Water boils at"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--models",
        nargs=2,
        default=["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M"],
    )
    parser.add_argument("--limit", default="400MiB")
    parser.add_argument("--folder", default=tempfile.gettempdir(), help="best on a disk")
    options = parser.parse_args()

    pool = device_arena.Pool("cpu", limit=options.limit)
    device_arena.torch.use(pool)
    shelf = device_arena.Pool(f"file:{options.folder}")

    def answer(name: str, prompt: str) -> str:
        inputs = tokenizers[name](prompt, return_tensors="pt")
        tokens = models[name].generate(**inputs, max_new_tokens=6, do_sample=False)
        return tokenizers[name].decode(tokens[0])

    children, models, tokenizers, alone = {}, {}, {}, {}
    for name in options.models:
        with pool.child() as children[name]:  # The weights are this child's, and sleep with it.
            models[name] = transformers.AutoModelForCausalLM.from_pretrained(name)
        tokenizers[name] = transformers.AutoTokenizer.from_pretrained(name)
        alone[name] = [answer(name, prompt) for prompt in PROMPTS]
        children[name].sleep(shelf)

    for turn, prompt in enumerate(PROMPTS):
        for name, child in children.items():
            child.wake()
            reply = answer(name, prompt)
            slept = child.sleep(shelf)
            assert reply == alone[name][turn]
            print(f"{name}: {reply!r}, and then {slept.freed_bytes >> 20} MiB freed")
    stats = pool.stats()
    print(f"{stats.live_bytes >> 20} MiB of models in at most {stats.held_peak >> 20} MiB")


if __name__ == "__main__":
    main()
