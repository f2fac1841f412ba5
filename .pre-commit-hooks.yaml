- id: stallwatch-lint
  name: stallwatch lint
  description: Check prompts for wording that sends an agent into a loop.
  entry: stallwatch lint
  language: python
  files: (?i)\.(txt|md|markdown|mdc|mdx|prompt|prompty|j2|jinja2?|ya?ml|jsonl?|toml|py)$
