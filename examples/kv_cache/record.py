"""Records transformers' greedy tokens for the `kv_cache` example, as JSON lines on stdout."""

import json

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = (
    "You are a careful assistant who works in a small public library. Answer each question in "
    "plain English, in two or three full sentences. Give one example where that helps, and say "
    "so when you are not sure. Never make up the name of a book or of its author."
)
QUESTIONS = [
    "Why is the sky blue?",
    "How do bees make honey?",
    "What is a prime number?",
    "Explain what a compiler does to someone who has never written a program.",
    "Why do we have leap years?",
    "How does bread rise?",
]
NEW_TOKENS = 24


def main() -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    for question in QUESTIONS:
        chat = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt", return_dict=True
        )
        output = model.generate(**inputs, do_sample=False, max_new_tokens=NEW_TOKENS)
        prompt = inputs["input_ids"][0].tolist()
        greedy = output[0, len(prompt) :].tolist()
        row = {"question": question, "answer": tokenizer.decode(greedy)}
        print(json.dumps(row | {"prompt": prompt, "greedy": greedy}))


if __name__ == "__main__":
    main()
