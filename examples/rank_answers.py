"""Ranking answers by likelihood. They share the question, so it is computed and scored once."""

from fd_backends import LLM, SamplingParams

question = (
    "The following are questions about geography, each with its answer.\n"
    "Question: What is the capital of Japan?\nAnswer: Tokyo\n"
    "Question: What is the capital of France?\nAnswer:"
)
answers = [" Rome", " Paris", " a kind of cheese", " Berlin"]

with LLM("HuggingFaceTB/SmolLM2-135M-Instruct") as llm:
    tokenizer = llm.get_tokenizer()
    context = tokenizer.encode(question)
    prompts = [context + tokenizer.encode(answer, add_special_tokens=False) for answer in answers]
    results = llm.generate(prompts, SamplingParams(max_tokens=0, prompt_logprobs=0))

ranking = []
for answer, result in zip(answers, results, strict=True):
    scored = list(zip(result.prompt_token_ids, result.prompt_logprobs or (), strict=True))
    total = sum(entry[token].logprob for token, entry in scored[len(context) :] if entry)
    ranking.append((total, answer, result.num_cached_tokens))
for total, answer, cached in sorted(ranking, reverse=True):
    print(f"{total:8.3f} {answer}  ({cached} tokens came from the cache)")
