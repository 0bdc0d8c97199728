"""Stock vision-language models that write actions as text: VLA-0, VLA-0-Smol and one's own."""
