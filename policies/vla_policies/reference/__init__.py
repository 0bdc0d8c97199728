"""The small vision-language-action policy that ships with the runtime, and its training."""
