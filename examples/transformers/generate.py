"""Answer the same prompt twice through the paged cache. The second time, nearly all of it is reused."""

from kvcache.transformers import PagedCache
from transformers import AutoModelForCausalLM, AutoTokenizer

name = "HuggingFaceTB/SmolLM2-135M-Instruct"
model, tokenizer = AutoModelForCausalLM.from_pretrained(name), AutoTokenizer.from_pretrained(name)
inputs = tokenizer("The sky is blue on a clear day because", return_tensors="pt")

cache = PagedCache(model)
for _ in range(2):
    output = model.generate(**inputs, cache=cache, max_new_tokens=20)
    print(cache.cached_tokens, tokenizer.decode(output[0]))
